"""Plan a Llama 3 8B shape for 64 simulated GPUs, and compare with plans written by hand.

Run it with ``python -m benchmarks.planning``.
"""

import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import regent
from benchmarks.report import target
from regent import Plan, S
from regent._autoplan.trial import PlanningJob
from regent._simulator import hardware

TARGET_SECONDS = 15
SIZES = {"dp": 8, "tp": 8}
ROWS, TOKENS = 64, 2048


def llama_8b():
    config = LlamaConfig(
        vocab_size=128_256,
        hidden_size=4096,
        intermediate_size=14_336,
        num_hidden_layers=32,
        num_attention_heads=32,
        num_key_value_heads=8,
        use_cache=False,
    )
    with torch.device("meta"):
        return LlamaForCausalLM(config).to(torch.bfloat16)


def step(model, tokens):
    return model(tokens, labels=tokens).loss


def by_hand():
    rows, all_rows = {"dp": S(0)}, {"dp": S(0), "tp": S(0)}
    return {
        "data-parallel": Plan(batch=all_rows),
        "fully sharded": Plan(fully_shard=("dp", "tp"), batch=all_rows),
        "tensor-parallel": Plan(regent.plans.llama(), batch=rows),
        "tensor-parallel, fully sharded": Plan(regent.plans.llama(), "dp", rows),
        "sequence-parallel": Plan(regent.plans.llama(sequence_parallel=True), batch=rows),
    }


def main(rows=ROWS):
    model, batch = llama_8b(), torch.zeros(rows, TOKENS, dtype=torch.int64)
    with regent.Simulator(), regent.proc_mesh(**SIZES) as mesh:
        wall, cpu = time.perf_counter(), time.process_time()
        plan = regent.plan(model, step, mesh, batch=batch)
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    target(f"planning, with {cpu:.1f} s of CPU", wall, "<=", TARGET_SECONDS, "s")
    predicted = plan.predicted
    print(f"  its plan: {predicted.step_seconds:.3f} s a step, {predicted.peak / 1e9:.1f} GB")
    job = PlanningJob(model, step, batch, torch.optim.AdamW, SIZES, hardware.load("h100"))
    fitting = []
    for name, written in by_hand().items():
        report = job.simulate(written)
        fitting += [report.step_seconds] * report.fits
        note = "" if report.fits else ", does not fit"
        print(f"  {name}: {report.step_seconds:.3f} s a step, {report.peak / 1e9:.1f} GB{note}")
    target("its plan, over the best that fits", plan.predicted.step_seconds / min(fitting), "<=", 1)


if __name__ == "__main__":
    main()
