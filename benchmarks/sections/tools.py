"""Sections on the simulator and the planner."""

import json
import subprocess
import sys

from benchmarks.contestants import ROOT
from benchmarks.report import target


def simulator(field, options):
    from benchmarks import predictions

    print("Training steps on CPU workers, against the calibrated simulator's predictions")
    predictions.main(options.rounds)

    print(
        "\nTwo steps of Llama 3 70B on simulated GPUs, from the interpreter's start to the report"
    )
    command = [sys.executable, "-m", "benchmarks.large_simulation"]
    large = json.loads(subprocess.check_output(command, cwd=ROOT))
    target("on 4,096", large["wall"], "<=", 60, "s")
    target("its peak memory", large["peak"] / 1e9, "<=", 4, "GB")
    label = f"CPU per op, {large['cpu'] * 1e6:.0f} us, over that on 8"
    target(label, large["cpu"] / large["cpu_on_8"], "<=", 1.2)


def planner(field, options):
    print("Planning Llama 3 8B for 64 simulated GPUs, in a new interpreter")
    subprocess.run([sys.executable, "-m", "benchmarks.planning"], cwd=ROOT, check=True)
