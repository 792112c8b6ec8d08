"""The benchmark's sections: who runs which workload how often, and the targets."""

import contextlib
import json
import statistics
import subprocess
import sys

from benchmarks import report
from benchmarks.contestants import ROOT, Contestant, medians
from benchmarks.report import ratio, target

MB = 1e6


def _scaled(scale, **counts):
    return {name: max(round(count * scale), 1) for name, count in counts.items()}


def op(field, rounds, scale):
    counts = _scaled(scale, plain=50_000, regent=20_000, dtensor=5_000, monarch=200)
    wall, cpu = ("regent", "wall"), ("regent", "cpu")

    print("a = a + b on 8x8, per operator, including the final fetch")
    results = field.race("add_operator", counts, rounds)
    report.times(results)
    target("end to end, over plain", ratio(results, wall, ("plain", "wall")), "<=", 10)
    target("Monarch, over end to end", ratio(results, ("monarch", "wall"), wall), ">=", 50)
    target("controller CPU, over plain", ratio(results, cpu, ("plain", "cpu")), "<=", 7)
    target("controller CPU, over DTensor's time", ratio(results, cpu, ("dtensor", "wall")), "<", 1)

    print("\na = torch.add(a, b), which goes through PyTorch's dispatcher (no targets)")
    report.times(field.race("add_function", counts, rounds))


def fetch(field, rounds, scale):
    print("Fetching one 8x8 tensor")
    results = field.race("fetch", _scaled(scale, regent=500, monarch=60), rounds)
    report.times(results)
    target("Monarch, over Regent", ratio(results, ("monarch", "wall"), ("regent", "wall")), ">=", 7)


def startup(field, rounds, scale):
    print("Start-up, from the proc_mesh call to a fetched result")
    command = [sys.executable, "-m", "benchmarks.startup"]
    runs = range(min(rounds, 3))
    seconds = medians([json.loads(subprocess.check_output(command, cwd=ROOT)) for _ in runs])
    print(f"  import torch {seconds['import']:.2f} s, first mesh {seconds['first']:.2f} s")
    target("first mesh, less one import torch", seconds["extra"], "<=", 1, "s")
    target("second mesh", seconds["second"], "<=", 0.5, "s")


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


SECTIONS = {section.__name__: section for section in (op, fetch, startup, memory)}
