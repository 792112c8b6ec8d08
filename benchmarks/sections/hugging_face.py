"""Sections on published models."""

import contextlib
import tempfile
from pathlib import Path

import torch

from benchmarks import report
from benchmarks.chart import EAGER
from benchmarks.contestants import Contestant, medians
from benchmarks.engines.plain import WORKERS
from benchmarks.report import bar, target, wall_ratio
from benchmarks.workloads.pretrained import save_llama

#: Each with its title and the peer that does the same under torchrun.
PARALLELISMS = {
    "fsdp": ("fully sharded", "Accelerate's FSDP2"),
    "tp": ("tensor parallel", "Transformers' TP"),
}


def trainer(field, options):
    length = max(round(96 * options.scale), 2)
    print(
        f"Trainer, on a Llama of 4 layers and width 384, with 8 rows of {length} tokens, per step"
    )
    with tempfile.TemporaryDirectory() as folder:
        save_llama(folder, 384, 4)
        for parallelism, (how, peer) in PARALLELISMS.items():
            print(f"\n{how.capitalize()}")
            settings = {"folder": folder, "parallelism": parallelism, "length": length}
            counts, rounds = {"regent": 6, "torchrun": 6}, min(options.rounds, 5)
            results = field.race("trainer_step", counts, rounds, 1e-4, **settings)
            report.steps(results, torchrun=peer)
            target(f"over {peer}", wall_ratio(results, "regent", "torchrun"), "<=", 0.9)
            bar(EAGER, f"Trainer, {how}", peer, wall_ratio(results, "torchrun", "regent"))
            field.stop("torchrun")  # Accelerate's state is global.


def files(field, options):
    with tempfile.TemporaryDirectory() as scratch:
        folders = {name: str(Path(scratch, name)) for name in ("folder", "small")}
        save_llama(folders["small"], 64, 1, torch.bfloat16)
        size = save_llama(
            folders["folder"], 2048, max(round(40 * options.scale), 1), torch.bfloat16
        )
        print(
            f"Loading and exporting a Llama of {size / 1e9:.1f} GB, fully sharded, in new processes"
        )
        rows = {"plain": [], "regent": []}
        for name in [*rows] * min(options.rounds, 3):
            with contextlib.closing(Contestant(name)) as contestant:
                rows[name].append(contestant.run("load_and_export", **folders))
    if len({row["loss"] for turns in rows.values() for row in turns}) > 1:
        return report.failure("regent", "WRONG: it loaded other weights", "")
    results = {name: medians(turns) for name, turns in rows.items()}
    for name, figures in results.items():
        print(f"  {name:<10}loads in {figures['load']:.1f} s, exports in {figures['export']:.1f} s")
    plain, regent = results.values()
    target("rise of the controller's peak", regent["script"] / 1e6, "<", 300, "MB")
    target("rise of a worker's, over its share", regent["worker"] * WORKERS / size, "<", 1.2)
    target("loading, over one process", regent["load"] / plain["load"], "<=", 1)
