"""The contestants, behind the few calls that a workload needs.

Each imports its library only when started, because the peers' environment has no Regent and
Regent's has no Monarch.
"""

from functools import partial

from benchmarks.engines import checkers, monarch, plain, regent, torchrun

ENGINES = {
    "plain": plain.Plain,
    "regent": regent.Regent,
    "replay-off": partial(regent.Regent, replay=False),
    "compiled": regent.Compiled,
    "cuda-graph": regent.Graphed,
    "per-rank": regent.PerRank,
    "declared": regent.Declared,
    "undeclared": regent.Undeclared,
    "global": regent.Global,
    "regent-3d": regent.RegentCube,
    "checked": checkers.Checked,
    "checked-global": checkers.CheckedGlobally,
    "spmd_types": checkers.SpmdTypes,
    "spmd_types-global": checkers.SpmdTypesGlobally,
    "torchrun": torchrun.Torchrun,
    "dtensor": torchrun.DTensor,
    "dtensor-compiled": torchrun.CompiledDTensor,
    "dtensor-3d": torchrun.DTensorCube,
    "monarch": monarch.Monarch,
}


def start(name, stack):
    """The engine called `name`. One such as ``regent:cuda`` has a single device of that type."""
    kind, _, device = name.partition(":")
    return ENGINES[kind](stack, device=device) if device else ENGINES[kind](stack)
