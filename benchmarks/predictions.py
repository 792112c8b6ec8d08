"""Hold the simulator's predictions against real workers, after calibrating on this machine."""

import gc
import itertools
import re
import statistics
import time
from pathlib import Path

import torch
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

import regent
from benchmarks.report import target
from regent import S
from regent._simulator.calibration.fitting import calibrate

ONE_THREAD = {"OMP_NUM_THREADS": "1"}
#: Memory is filled when it is allocated and returned when it is freed, so resident means in use.
EXACT_MEMORY = {
    "MALLOC_MMAP_THRESHOLD_": "4096",
    "MALLOC_PERTURB_": "1",
    "MKL_DISABLE_FAST_MM": "1",
}


def mlp(rows):
    pairs = [(nn.Linear(768, 3072), nn.GELU(), nn.Linear(3072, 768)) for _ in range(3)]
    model = nn.Sequential(*(nn.Sequential(*pair) for pair in pairs))
    plan = {"?.0.*": {"k": S(0)}, "?.2.weight": {"k": S(1)}, "?.2:output": {"k": regent.R}}
    return model, plan, torch.randn(rows, 768), lambda x: model(x).square().mean()


def _language_model(model, plan, rows):
    model.loss_type = "ForCausalLM"
    tokens = torch.randint(4096, (rows, 128))
    return model, plan, tokens, lambda x: model(x, labels=x, use_cache=False).loss


def gpt2(rows):
    off = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 0, "eos_token_id": 0}
    config = GPT2Config(vocab_size=4096, n_positions=128, n_embd=384, n_layer=4, n_head=6, **off)
    return _language_model(GPT2LMHeadModel(config), regent.plans.gpt2("k"), rows)


def llama(rows):
    sizes = {"hidden_size": 448, "intermediate_size": 1280, "num_hidden_layers": 3}
    config = LlamaConfig(vocab_size=4096, num_attention_heads=8, num_key_value_heads=4, **sizes)
    return _language_model(LlamaForCausalLM(config), regent.plans.llama("k"), rows)


#: ``(model, rows, plan)``. The plan "one" has one worker, and the others two.
CASES = [
    *((mlp, 64, plan) for plan in ("one", "data", "tensor", "sharded")),
    *((gpt2, 8, plan) for plan in ("one", "data", "tensor")),
    *((llama, 4, plan) for plan in ("data", "tensor", "sharded")),
]


def trainer(pair, make, rows, kind):
    mesh = pair.slice(k=slice(0, 1)) if kind == "one" else pair
    model, plan, batch, loss_of = make(rows)
    sharded = "k" if kind == "sharded" else None
    regent.parallelize(model, mesh, plan if kind == "tensor" else None, fully_shard=sharded)
    batch = regent.distribute(batch, mesh, **({} if kind == "tensor" else {"k": S(0)}))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

    def steps(count):
        for _ in range(count):
            optimizer.zero_grad()
            loss_of(batch).backward()
            optimizer.step()
        regent.fetch_shards(next(model.parameters()).detach().new_zeros(())).result()

    return steps


def _status(pid, field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def peak_memory(mesh, case):
    """The first run loads the kernels' code, which is no tensor."""
    trainer(mesh, *case)(1)
    gc.collect()
    regent.fetch_shards(mesh.rank()).result()
    pid = mesh.pids[0]
    idle, steps = _status(pid, "VmRSS"), trainer(mesh, *case)
    steps(0)
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    steps(2)
    return _status(pid, "VmHWM") - idle


def predict(hardware, case):
    simulator = regent.Simulator(hardware=hardware)
    with simulator, regent.proc_mesh(k=1 if case[2] == "one" else 2) as mesh:
        trainer(mesh, *case)(3)
    return simulator.report()


def main(rounds):
    with regent.proc_mesh(k=2, device="cpu", env=ONE_THREAD) as mesh:
        trainers, times = [trainer(mesh, *case) for case in CASES], [[] for _ in CASES]
        for round_ in range(-1, rounds):
            if round_ == rounds // 2:  # This machine's speed may drift.
                hardware = calibrate()
            for steps, own in zip(trainers, times, strict=True):
                started = time.perf_counter()
                steps(2)
                own += [(time.perf_counter() - started) / 2] * (round_ >= 0)
        del trainers, steps
    with regent.proc_mesh(k=2, device="cpu", env=EXACT_MEMORY | ONE_THREAD) as mesh:
        peaks = [peak_memory(mesh, case) for case in CASES]

    print(f"  {'':<20}{'step, ms':>10}{'predicted':>11}{'':>7}{'peak, MB':>10}{'predicted':>11}")
    seconds, reports = [*map(statistics.median, times)], [predict(hardware, c) for c in CASES]
    errors = []
    for (make, rows, plan), step, peak, report in zip(CASES, seconds, peaks, reports, strict=True):
        errors.append((report.step_seconds / step - 1, report.peak / peak - 1))
        print(
            f"  {f'{make.__name__} x {rows}, {plan}':<20}"
            f"{step * 1e3:>10.0f}{report.step_seconds * 1e3:>11.0f}{errors[-1][0]:>+7.0%}"
            f"{peak / 1e6:>10.0f}{report.peak / 1e6:>11.0f}{errors[-1][1]:>+7.1%}"
        )
    target("the worst error in time", max(abs(error) for error, _ in errors) * 100, "<=", 25, "%")
    target("the worst error in memory", max(abs(error) for _, error in errors) * 100, "<=", 5, "%")
    pairs = [
        (a, b)
        for a, b in itertools.permutations(range(len(CASES)), 2)
        if CASES[a][:2] == CASES[b][:2] and seconds[a] > 1.25 * seconds[b]
    ]
    wrong = sum(reports[a].step_seconds <= reports[b].step_seconds for a, b in pairs)
    target(f"plans misranked, of {len(pairs)} clear pairs", wrong, "<=", 0, "")
