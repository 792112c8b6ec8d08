"""Compare PyTorch's OpInfo entries on sharded and partial tensors with plain eager.

python -m tests.sweeps.sharded [--samples N] [--seed N] [--report PATH] [GLOB ...]
"""

from __future__ import annotations

import argparse
import contextlib
import random
import sys
import textwrap
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import regent
from regent._tensor.sharded.fallbacks import Decomposition
from regent._tensor.sharded.planner import GlobalCall
from tests.sweeps.cases import Case
from tests.sweeps.compare import Subject, Verdict, judge
from tests.sweeps.opinfo import entries, summarise
from tests.sweeps.spreading import laid_out, placements_for, spread

SHAPES = [(1,), (2,), (3,), (4,), (2, 2), (2, 3), (1, 2)]
WEIGHTS = [1, 10, 10, 3, 8, 1, 1]
KINDS = ("rule", "decomposition", "fallback")


class Meshes(contextlib.AbstractContextManager):
    """In-process meshes by shape, started when first wanted."""

    def __init__(self) -> None:
        self._open: dict[tuple[int, ...], regent.Mesh] = {}

    def __call__(self, shape: tuple[int, ...]) -> regent.Mesh:
        if shape not in self._open:
            self._open[shape] = regent.local_proc_mesh(**dict(zip("ab", shape, strict=False)))
        return self._open[shape]

    def __exit__(self, *exception: object) -> None:
        while self._open:
            with contextlib.suppress(regent.RemoteError):  # A verdict has reported it.
                self._open.popitem()[1].close()


def on_mesh(mesh: regent.Mesh, seed: str, draws_like: Subject | None = None) -> Subject:
    """Global tensors. Each run places them alike, so the second finds the plans of the first."""
    rng, chosen = random.Random(), []

    @contextlib.contextmanager
    def context() -> Iterator[None]:
        rng.seed(seed)
        chosen.clear()
        with mesh.activate(global_view=True):
            yield

    def place(tensor: torch.Tensor) -> Any:
        chosen.append(placements_for(tensor, mesh.sizes, rng))
        return spread(tensor, mesh, chosen[-1], rng)

    return Subject(
        context,
        lambda tensor: laid_out(tensor, place),
        regent.gather,
        lambda tensor: laid_out(tensor, lambda dense: dense),
        draws_like,
        lambda: f" on {dict(mesh.sizes)} as {chosen}",
    )


def judge_sharded(
    entry: Any, meshes: Callable[[tuple[int, ...]], regent.Mesh], cap: int, seed: int = 0
) -> Verdict:
    """Each case gets its own mesh and placements. Double precision tells rounding from a bug."""
    rng = random.Random(f"{entry.full_name} {seed}")

    def subject(case: Case) -> Subject:
        (shape,), salt = rng.choices(SHAPES, WEIGHTS), str(rng.random())
        alone = None if shape == (1,) else on_mesh(meshes((1,)), salt)
        return on_mesh(meshes(shape), salt, alone)

    wide = torch.float64 in entry.supported_dtypes("cpu")
    return judge(entry, subject, cap, seed, torch.float64 if wide else torch.float32)


@contextlib.contextmanager
def recording_coverage() -> Iterator[dict[str, set[str]]]:
    """The overloads that the planner sees on sharded operands, by how it handles them."""
    seen: dict[str, set[str]] = {kind: set() for kind in KINDS}
    plan, without_rule = GlobalCall.plan, GlobalCall._without_rule

    def noting_the_lack(call: Any) -> Any:
        detour = without_rule(call)
        call.kind = "decomposition" if isinstance(detour, Decomposition) else "fallback"
        return detour

    def noting_the_plan(call: Any, random: bool) -> Any:
        call.kind = "rule"
        if (choice := plan(call, random)) is not None:
            seen[call.kind].add(str(call._schema).removeprefix("aten.").removesuffix(".default"))
        return choice

    with mock.patch.multiple(GlobalCall, plan=noting_the_plan, _without_rule=noting_the_lack):
        yield seen


def report(summary: str, seen: dict[str, set[str]]) -> str:
    lines = [textwrap.fill(summary, 100)]
    for kind, names in seen.items():
        listed = textwrap.fill(" ".join(sorted(names)), 100, break_long_words=False)
        lines.append(f"### {kind.capitalize()}: {len(names)} overloads\n\n```text\n{listed}\n```")
    return "\n\n".join(lines) + "\n"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="Compare OpInfo entries on global tensors.")
    parser.add_argument("globs", nargs="*", default=["*"], help="entry names, as in 'linalg.*'")
    parser.add_argument("--samples", type=int, default=1, help="the most samples of one entry")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--report", type=Path, help="write the coverage here, as Markdown")
    parser.add_argument("--verbose", action="store_true", help="list the passing entries too")
    options = parser.parse_args(argv)

    with Meshes() as meshes, recording_coverage() as seen:
        verdicts = (
            (entry, judge_sharded(entry, meshes, options.samples, options.seed))
            for entry in entries(options.globs)
        )
        summary, passed = summarise(verdicts, options.verbose)
    print(summary, *(f"{kind}: {len(names)} overloads" for kind, names in seen.items()), sep="\n")
    if options.report:
        options.report.write_text(report(summary, seen), encoding="utf-8")
    return int(not passed)


if __name__ == "__main__":
    torch.set_num_threads(1)  # The samples are small, and the workers are threads already.
    sys.exit(main())
