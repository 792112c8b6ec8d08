"""Ask spmd_types for its verdict on each step of a program, as one rank of a 2 by 2 mesh."""

import contextlib

import spmd_types
import torch.distributed as dist
from spmd_types.checker import typecheck

from tests.sweeps import ranks
from tests.sweeps.meanings import group_of
from tests.sweeps.programs import REFUSALS


class Peer(ranks.Setting):
    """Its values mean nothing, because as its ``dist`` this object moves no data."""

    library = spmd_types

    def __init__(self, mesh):
        self.axes = {"dp": mesh.get_group("dp"), "tp": mesh.get_group("tp")}
        self.axes["both"] = dist.group.WORLD
        self.keys = tuple(spmd_types.MeshAxis.of(self.axes[axis]) for axis in ("dp", "tp"))

    def is_checked(self, rank):
        return True

    def own(self, leaf, rank):
        with spmd_types.no_typecheck():
            return leaf.data[rank].clone()

    def verdicts(self, program):
        """Each attempt, with None if it is refused here, or the layouts after it if only there.

        A step that only Regent accepts is run unchecked, and its results are declared, so that the
        program can go on. It ends where the checkers differ on a write.
        """
        self.names, self._rank, verdicts = {}, program.seed % 4, []
        with typecheck(local=program.local):
            for attempt in program.log:
                if attempt.error and not issubclass(attempt.error, REFUSALS):
                    continue
                verdicts.append((attempt, layouts := self._attempt(attempt)))
                if (layouts is None) == bool(attempt.error):
                    continue
                if not (attempt.step.results and (attempt.error or self._bypass(attempt))):
                    break
        return verdicts

    def _attempt(self, attempt):
        # A write cannot change what a parameter was declared to be.
        declared = self._layouts(name for name in self.names if name[0] == "w" and attempt.error)
        try:
            self.execute(attempt.step, self.names, self._rank)
        except Exception:  # Some of its refusals are ValueError, and some AssertionError.
            return None
        layouts = self._layouts(self.names) | declared if attempt.error else {}
        for name in attempt.step.results if attempt.error else ():
            del self.names[name]
        return layouts

    def _bypass(self, attempt):
        try:
            with spmd_types.no_typecheck():
                self.execute(attempt.step, self.names, self._rank)
            for name, layout in attempt.layouts.items():
                self.declare(self.names[name], *layout)
        except Exception:
            return False
        return True

    def _layouts(self, names):
        return {n: self.layout_of(self.names[n]) for n in names if self.names[n] is not None}

    def parts_of(self, axis):
        return super().parts_of(axis) if axis in self.keys else ("dp", "tp")

    def types_of(self, tensor):
        kinds = [spmd_types.maybe_get_axis_local_type(tensor, axis) for axis in self.keys]
        letters = {getattr(spmd_types, letter): letter for letter in "RIVP"}
        return "".join(letters.get(kind, "?") for kind in kinds)

    def get_rank(self, group):
        axis = next(axis for axis, known in self.axes.items() if known is group)
        return group_of(self._rank, axis).index(self._rank)

    def _move_nothing(self, output, *args, **options):
        with spmd_types.no_typecheck():
            for tensor in output if isinstance(output, list) else [output]:
                tensor.fill_(1)

    all_reduce = all_gather = all_gather_into_tensor = all_to_all = _move_nothing
    reduce_scatter = reduce_scatter_tensor = _move_nothing

    def __getattr__(self, name):
        return getattr(dist, name)


@contextlib.contextmanager
def opened_peer(setting):
    peer = Peer(setting.mesh)
    spmd_types.set_dist(peer)
    try:
        with spmd_types.set_current_mesh(setting.mesh):
            yield peer
    finally:
        spmd_types.set_dist(None)
