"""The benchmark's sections: who runs which workload how often, and the targets."""

import contextlib
import json
import math
import statistics
import subprocess
import sys

from benchmarks import report
from benchmarks.contestants import ROOT, Contestant, medians
from benchmarks.report import headline, ratio, target

MB = 1e6
#: Relative differences between contestants' losses: from rounding, and from other dropout masks.
SAME_LOSS, SIMILAR_LOSS = 1e-5, 0.05


def _scaled(scale, **counts):
    return {name: max(round(count * scale), 1) for name, count in counts.items()}


def _wall_ratio(results, top, bottom):
    return ratio(results, (top, "wall"), (bottom, "wall"))


def op(field, rounds, scale):
    counts = _scaled(scale, plain=50_000, regent=20_000, dtensor=5_000, monarch=200)
    wall, cpu = ("regent", "wall"), ("regent", "cpu")

    print("a = a + b on 8x8, per operator, including the final fetch")
    results = field.race("add_operator", counts, rounds)
    report.times(results)
    target("end to end, over plain", ratio(results, wall, ("plain", "wall")), "<=", 10)
    target("Monarch, over end to end", ratio(results, ("monarch", "wall"), wall), ">=", 100)
    target("controller CPU, over plain", ratio(results, cpu, ("plain", "cpu")), "<=", 4)
    target("controller CPU, over DTensor's", ratio(results, cpu, ("dtensor", "cpu")), "<=", 0.5)
    headline("A small operator, against Monarch", _wall_ratio(results, "monarch", "regent"))
    headline("A small operator, against DTensor", _wall_ratio(results, "dtensor", "regent"))

    print("\na = torch.add(a, b), which goes through PyTorch's dispatcher (no targets)")
    report.times(field.race("add_function", counts, rounds))


def fetch(field, rounds, scale):
    print("Fetching one 8x8 tensor")
    results = field.race("fetch", _scaled(scale, regent=500, monarch=60), rounds)
    report.times(results)
    target("Monarch, over Regent", ratio(results, ("monarch", "wall"), ("regent", "wall")), ">=", 7)


def global_view(field, rounds, scale):
    counts = _scaled(scale, **{"per-rank": 20_000, "global": 20_000})
    for workload, spelling in ("add_operator", "a + b"), ("add_function", "torch.add(a, b)"):
        print(f"a = {spelling}, warm, with 8x8 on each rank, per operator")
        results = field.race(workload, counts, rounds)
        report.times(results)
        target("global, over per-rank", _wall_ratio(results, "global", "per-rank"), "<=", 1.1)


def hosts(field, rounds, scale):
    print("a = a + b on 8x8, per operator: 2 workers on one host, and 32 across 4")
    results = field.race(
        "add_operator", _scaled(scale, **{"regent-2": 20_000, "regent-32": 20_000}), rounds
    )
    report.times(results)
    growth = ratio(results, ("regent-32", "cpu"), ("regent-2", "cpu"))
    target("controller CPU, 32 over 2", growth, "<=", 1.2)


def types(field, rounds, scale):
    counts = _scaled(scale, undeclared=20_000, declared=20_000)
    for workload, spelling in ("add_operator", "a + b"), ("add_function", "torch.add(a, b)"):
        print(f"a = {spelling} on remote tensors, per operator")
        results = field.race(workload, counts, rounds)
        report.times(results)
        relative = _wall_ratio(results, "declared", "undeclared")
        target("declared, over undeclared", relative, "<=", 1.05)
    for mode, suffix, peers, least in ("local", "", 2_000, 5), ("global", "-global", 200, 40):
        print(f"a = a + b on plain tensors sharded over two axes, checked in {mode} mode")
        ours, theirs = f"checked{suffix}", f"spmd_types{suffix}"
        counts = _scaled(scale, plain=50_000, **{ours: 10_000, theirs: peers})
        results = field.race("add_operator", counts, rounds)
        report.times(results)
        target("spmd_types, over Regent", _wall_ratio(results, theirs, ours), ">=", least)


def replay(field, rounds, scale):
    print("a = a + b on 8x8, replayed 1,000 at a time, per operator, including the final fetch")
    counts = _scaled(scale, plain=100, replayed=100, monarch=1)
    results = field.race("add_replayed", counts, rounds, length=1_000)
    report.times(results)
    target("end to end, over plain", _wall_ratio(results, "replayed", "plain"), "<=", 1.5)

    print("\nThe controller's CPU for one replay, by the length of the recording")
    counts = _scaled(scale, replayed=100)
    results = {
        f"{length:,}": field.race("replay_call", counts, rounds, length=length)["replayed"]
        for length in (100, 1_000, 10_000)
    }
    report.times(results)
    target(
        "10,000 operators, over 100", ratio(results, ("10,000", "cpu"), ("100", "cpu")), "<=", 1.1
    )


def all_reduce(field, rounds, scale):
    sizes = ("4 B", 4, 500, 5), ("64 KB", 1 << 16, 300, 5), ("1 MB", 1 << 20, 60, 2)
    for label, nbytes, count, least in (*sizes, ("64 MB", 1 << 26, 3, 2)):
        print(f"An all-reduce of {label}, in place, on two ranks")
        counts = _scaled(scale, **{"torchrun": count, "per-rank": count})
        results = field.race("all_reduce", counts, rounds, nbytes=nbytes)
        report.times(results)
        speedup = _wall_ratio(results, "torchrun", "per-rank")
        target("gloo, over Regent", speedup, ">=", least)
        if label in ("64 KB", "64 MB"):
            headline(f"All-reduce of {label}, against gloo", speedup)


def scaling(field, rounds, scale):
    print("Ten times the work, in new processes: time, and the peak memory that it adds")
    for what, small in ("ops", 30_000), ("tensors", 10_000), ("bytes", 40_000_000):
        runs = [
            _in_new_process("regent", "scaled", what=what, amount=round(n * scale), rounds=rounds)
            for n in (small, 10 * small)
        ]
        for figure, floor in ("wall", 0), ("memory", 2 * MB):  # Less than that is noise.
            before, after = (max(run[figure], floor) for run in runs)
            target(f"{what}, {'time' if figure == 'wall' else figure}", after / before, "<=", 11)


def mlp(field, rounds, scale):
    print("A tensor-parallel MLP 64-256-64, batch 32, per SGD step; torchrun is hand-written gloo")
    counts = _scaled(scale, torchrun=300, dtensor=300, regent=300, replayed=300)
    results = field.race("mlp_step", counts, rounds, loss_tolerance=SAME_LOSS)
    report.times(results)
    target("Regent, over DTensor", _wall_ratio(results, "regent", "dtensor"), "<=", 0.6)
    target("replayed, over hand-written", _wall_ratio(results, "replayed", "torchrun"), "<=", 0.5)
    headline("Tensor-parallel MLP step, against DTensor", _wall_ratio(results, "dtensor", "regent"))
    by_hand = _wall_ratio(results, "torchrun", "replayed")
    headline("The same, replayed, against hand-written gloo", by_hand)


def gpt2(field, rounds, scale):
    length, counts = max(round(96 * scale), 2), {"torchrun": 2, "regent": 2, "replayed": 2}
    print(f"A GPT-2 of 4 layers and width 384, on 8 rows of {length} tokens, per AdamW step")

    def race(peer, rounds, tolerance, **settings):
        results = field.race("gpt2_step", counts, rounds, tolerance, length=length, **settings)
        for name, label in ("torchrun", peer), ("regent", "Regent"), ("replayed", "replayed"):
            figures = results[name]
            print(f"  {label:<10}{figures['wall'] * 1e3:>9.0f} ms, loss {figures['loss']:.5f}")
        relative = (_wall_ratio(results, name, "torchrun") for name in ("regent", "replayed"))
        return results["torchrun"]["wall"], *relative

    for peer, fully_shard in ("DDP", False), ("FSDP2", True):
        print(f"\n{'Fully sharded' if fully_shard else 'Data parallel'}, without dropout")
        step, relative, replayed = race(
            peer, rounds, SAME_LOSS, fully_shard=fully_shard, dropout=0.0
        )
        target(f"{peer}'s step", step * 1e3, ">=", 200, "ms")
        target(f"Regent, over {peer}", relative, "<=", 1.1)
        target(f"replayed, over {peer}", replayed, "<=", 0.95)
        headline(f"GPT-2 step, replayed, against {peer}", 1 / replayed)
        print("With dropout 0.1, whose masks differ between the two")
        _, relative, _ = race(
            peer, min(rounds, 3), SIMILAR_LOSS, fully_shard=fully_shard, dropout=0.1
        )
        print(f"  {f'Regent, over {peer}':<44}{relative:>10.2f} x   no target")


def cuda(field, rounds, scale):
    print("That GPT-2 on one GPU, where launching its kernels takes longer than running them")
    if field.get("plain-cuda"):
        names = ("plain-cuda", "regent-cuda", "replayed-cuda", "cuda-graph")
        counts = _scaled(scale, **dict.fromkeys(names, 20))
        settings = {"length": 96, "fully_shard": False, "dropout": 0.0}
        report.times(field.race("gpt2_step", counts, rounds, SAME_LOSS, **settings))


def miss(field, rounds, scale):
    print("A call that misses the plan cache, on a 2x2x2 mesh")
    for op in ("mm", "add", "view"):
        for case in (op, f"{op}, redistributing"):
            counts = _scaled(scale, **{"regent-3d": 8, "dtensor-3d": 1})
            if case == "view, redistributing":
                del counts["dtensor-3d"]  # DTensor refuses a view that needs communication.
            results = field.race("plan_miss", counts, rounds, case=case)
            peer = results.get("dtensor-3d")
            beside = f"DTensor {peer['wall'] * 1e3:.1f} ms" if peer else "DTensor refuses"
            target(f"{case} ({beside})", results["regent-3d"]["wall"] * 1e3, "<", 5, "ms")


def lengths(field, rounds, scale):
    print("The controller's CPU for a data-parallel step of that GPT-2, by its sequence length")
    counts = _scaled(scale, regent=3)
    span = {"shortest": 16, "longest": 16 + (rounds + 1) * counts["regent"]}
    results = field.race("new_lengths", counts, rounds, **span)
    new, warm = (results["regent"][figure] * 1e3 for figure in ("new", "warm"))
    target(f"new ({new:.0f} ms), over warm ({warm:.0f} ms)", new / warm, "<=", 3)


def generation(field, rounds, scale):
    print("Greedy decoding by a tensor-parallel Llama of 4 layers and width 256, per token")
    counts = _scaled(scale, dtensor=24, regent=24)
    print("At lengths that neither has seen")
    results = field.race("generation", counts, rounds, loss_tolerance=0, repeat=False)
    report.times(results)
    target("Regent, over DTensor", _wall_ratio(results, "regent", "dtensor"), "<", 1)
    speedup = _wall_ratio(results, "dtensor", "regent")
    headline("Tensor-parallel generation, against DTensor", speedup)
    print("At lengths that both have seen (no targets)")
    report.times(field.race("generation", counts, rounds, loss_tolerance=0, repeat=True))


def startup(field, rounds, scale):
    print("Start-up, from the proc_mesh call to a fetched result")
    command = [sys.executable, "-m", "benchmarks.startup"]
    runs = range(min(rounds, 3))
    seconds = medians([json.loads(subprocess.check_output(command, cwd=ROOT)) for _ in runs])
    print(f"  import torch {seconds['import']:.2f} s, first mesh {seconds['first']:.2f} s")
    target("first mesh, less one import torch", seconds["extra"], "<=", 1, "s")
    target("second mesh", seconds["second"], "<=", 0.5, "s")


def actors(field, rounds, scale):
    ours, peers = "regent-actor", ("monarch-actor", "ray-actor")

    def judge(results, least, label=None):
        report.times(results)
        best = min((results[peer]["wall"] for peer in peers if peer in results), default=None)
        speedup = best and best / results[ours]["wall"]
        target("the better peer, over Regent", speedup, ">=", least)
        headline(f"Actors, {label}, against the better of Monarch and Ray", label and speedup)

    for title, workload, count, least in (
        ("A call of an actor and its reply, one at a time", "round_trip", 300, 3),
        ("The same, with all the calls made before any is awaited", "pipelined", 2_000, 5),
        (
            "A call with a tensor of 64 MB, of which the actor reads every page",
            "large_argument",
            4,
            5,
        ),
    ):
        print(f"\n{title}" if workload != "round_trip" else title)
        counts = _scaled(scale, **dict.fromkeys((ours, *peers), count))
        judge(field.race(workload, counts, rounds), least, workload.replace("_", " "))

    print("\nFrom the library's import to an actor's first reply, in a new interpreter")
    firsts = {name: [] for name in (ours, *peers) if field.get(name)}
    for name in list(firsts) * min(rounds, 3):
        with contextlib.closing(Contestant(name)) as contestant:
            firsts[name].append(contestant.greeting | {"cpu": math.nan})
    judge({name: medians(rows) for name, rows in firsts.items()}, 1)


def simulator(field, rounds, scale):
    from benchmarks import predictions

    print("Training steps on CPU workers, against the calibrated simulator's predictions")
    predictions.main(rounds)

    print(
        "\nTwo steps of Llama 3 70B on simulated GPUs, from the interpreter's start to the report"
    )
    command = [sys.executable, "-m", "benchmarks.large_simulation"]
    large = json.loads(subprocess.check_output(command, cwd=ROOT))
    target("on 4,096", large["wall"], "<=", 60, "s")
    target("its peak memory", large["peak"] / 1e9, "<=", 4, "GB")
    label = f"CPU per op, {large['cpu'] * 1e6:.0f} us, over that on 8"
    target(label, large["cpu"] / large["cpu_on_8"], "<=", 1.2)


def planner(field, rounds, scale):
    print("Planning Llama 3 8B for 64 simulated GPUs, in a new interpreter")
    subprocess.run([sys.executable, "-m", "benchmarks.planning"], cwd=ROOT, check=True)


def _in_new_process(name, workload, **arguments):
    """Memory is measured in a process that earlier workloads have not grown."""
    with contextlib.closing(Contestant(name)) as contestant:
        return contestant.run(workload, **arguments)


def memory(field, rounds, scale):
    steps = max(round(2_000 * scale), 20)
    print(f"Resident memory over {steps:,} training steps, second quarter against last")
    samples = _in_new_process("regent", "resident_memory", steps=steps)["samples"]
    for index, series in enumerate(zip(*samples, strict=True)):
        quarter = len(series) // 4
        early = statistics.median(series[quarter : 2 * quarter]) / MB
        late = statistics.median(series[-quarter:]) / MB
        name = f"worker {index - 1}" if index else "controller"
        target(f"growth of {name}, from {early:.0f} MB", late - early, "<=", 2, "MB")

    width = max(round(4096 * scale**0.5), 8)
    print(f"\nPeak memory, training eight layers of {width}x{width} with AdamW")
    results = {
        name: _in_new_process(name, "peak_memory", steps=3, width=width)
        for name in ("plain", "regent")
    }
    for name, figures in results.items():
        figures["rise"] = max(figures["peak"] - figures["idle"], 1)
        print(f"  {name:<10}{figures['peak'] / MB:>8.0f} MB, from {figures['idle'] / MB:.0f} idle")
    peaks = ratio(results, ("regent", "peak"), ("plain", "peak"))
    target("a worker's peak, over plain", peaks, "<=", 1.15)
    rises = ratio(results, ("regent", "rise"), ("plain", "rise"))
    target("the same, less each one's idle size", rises, "<=", 1.15)


SECTIONS = {
    "op": op,
    "fetch": fetch,
    "global": global_view,
    "hosts": hosts,
    "types": types,
    "replay": replay,
    "all-reduce": all_reduce,
    "scaling": scaling,
    "mlp": mlp,
    "gpt2": gpt2,
    "cuda": cuda,
    "miss": miss,
    "lengths": lengths,
    "generation": generation,
    "startup": startup,
    "actors": actors,
    "simulator": simulator,
    "planner": planner,
    "memory": memory,
}
