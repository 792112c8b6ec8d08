"""Rewrite a recording's commands to do the same in less time.

This happens once, on the controller, so that all ranks agree on the collectives that are left.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from regent._ir.layout import Sharding
from regent._ir.outputs import fresh
from regent._ir.specs import Spec
from regent._ir.templates import OpTemplate, ReduceTemplate
from regent._ir.writes import schema_of
from regent._protocol.failures import Entry
from regent._replay.programs import tensors_of
from regent._session.routes import Route
from regent._sharding.costs import GPU_COSTS
from regent._sharding.redistribution import COLLECTIVES, Move
from regent._sharding.templates import AllocateTemplate, MoveTemplate
from regent._tensor.places import Place, new_id
from regent._tensor.plans import OpPlan
from regent._tensor.sharded import buckets
from regent._tensor.tensor import StorageMeta

#: Collectives are merged up to this size, for all their ranks together. Within it, sums on CPUs
#: fold in the order of the ranks whatever their size, so merging changes no bit.
_MERGED_BYTES = 512 << 10
#: How many steps a collective may start early, and finish late. Its buffers last that long.
_REACH = 256
#: Like views and arithmetic on floats, these raise for no value. So no error goes with them.
_INFALLIBLE = {
    *("mm", "bmm", "addmm", "sum", "mean", "amax", "amin", "clone", "cat", "_to_copy"),
    *("_softmax", "_log_softmax", "native_layer_norm", "_unsafe_view", "arange"),
    *("zeros", "ones", "full", "empty", "zeros_like", "ones_like", "full_like", "empty_like"),
}


def improve(
    entries: Sequence[Entry], outputs: Collection[int], homes: dict[int, Route]
) -> list[Entry]:
    """`homes` gains the tensors that this adds."""
    schedule = _CollectiveScheduler(homes)
    for entry in _without_dead(entries, outputs):
        schedule.add(entry)
    return schedule.finish()


def _can_go(template: Any) -> bool:
    if template is None or template.writes or not template.outputs:
        return False
    if not isinstance(template, OpTemplate):
        return isinstance(template, MoveTemplate | ReduceTemplate)
    namespace, name, overload = template.name.split(".")
    if namespace != "aten" or template.seeding is not None:
        return False
    op = getattr(getattr(torch.ops.aten, name), overload)
    floats = all(output.spec.dtype.is_floating_point for output in template.outputs)
    return name in _INFALLIBLE or op.is_view or (floats and schema_of(op).pointwise)


def _may_overflow(entry: Entry) -> bool:
    """Kernels raise if they have to convert a number that their result's dtype cannot hold."""
    _, command, effects, _, _ = entry
    numbers = [n for n in command[2 + effects.operands :] if type(n) in (int, float)]
    for output in effects.template.outputs if numbers else ():
        if (dtype := output.spec.dtype) is not torch.bool:
            is_exact = not (dtype.is_floating_point or dtype.is_complex)
            limits = torch.iinfo(dtype) if is_exact else torch.finfo(dtype)
            if not all(limits.min <= number <= limits.max for number in numbers):
                return True
    return False


def _without_dead(entries: Sequence[Entry], outputs: Collection[int]) -> list[Entry]:
    needed, kept = set(outputs), []
    for entry in reversed(entries):
        used, made = tensors_of(entry)
        if not needed.isdisjoint(made) or not _can_go(entry[2].template) or _may_overflow(entry):
            needed.update(used)
            kept.append(entry)
    return kept[::-1]


def _storages(entry: Entry, positions: Sequence[int]) -> set[Any]:
    return {entry[3][at].root or entry[3][at] for at in positions}


class _Collective(NamedTuple):
    entry: Entry
    move: Move
    #: Of its result.
    spec: Spec
    place: Place

    @property
    def weight(self) -> int:
        return self.move.nbytes(self.spec.itemsize) * self.move.ranks

    @property
    def source(self) -> int:
        return int(self.entry[1][2])

    @property
    def target(self) -> int:
        return int(self.entry[1][1] or self.source)


def _collective(entry: Entry) -> _Collective | None:
    """`entry`, if it is one collective that a bucket could do."""
    template = entry[2].template
    if isinstance(template, MoveTemplate) and template.outputs:
        if len(template.moves) != 1 or template.moves[0].kind not in COLLECTIVES:
            return None
        move, spec = template.moves[0], template.outputs[0].spec
    elif isinstance(template, ReduceTemplate) and not template.scatter:
        grid, spec = template.grid, entry[2].whole
        if template.reduction != "sum" or grid.size(template.axes) == 1:
            return None
        whole = Sharding.replicated(grid.shape, spec.shape)
        terms = whole._replace(partial=tuple((axis, "sum") for axis in template.axes))
        move = Move("all_reduce", template.axes, terms, whole)
    else:
        return None
    return _Collective(entry, move, spec, entry[3][0].state.place) if spec.numel else None


@dataclass(eq=False)
class _Group:
    """Collectives that nothing has needed yet."""

    members: list[_Collective] = field(default_factory=list)
    reads: set[Any] = field(default_factory=set)
    writes: set[Any] = field(default_factory=set)
    age: int = 0


def _overlaps(place: Place) -> bool:
    """Whether a collective can run beside other work. In shared memory it takes the same cores."""
    is_spread = any(
        f.launch and f.launch.per_host < len(f.current) for f in place.route.worker_groups
    )
    return place.has_gpus or is_spread or place.session.engine.costs is GPU_COSTS


class _CollectiveScheduler:
    """Each collective stays open until a step depends on it. Small ones that are open together are
    merged. They start once their operands are there, and are waited for just before that step.
    """

    def __init__(self, homes: dict[int, Route]) -> None:
        self._homes = homes
        self._steps: list[Entry] = []
        self._open: list[_Group] = []
        #: Nothing moves to before this step.
        self._fence: Entry | None = None

    def add(self, entry: Entry) -> None:
        route, command, effects, _, _ = entry
        switches = bool(self._steps) and self._steps[-1][0].stream != route.stream
        if switches or type(command) is not tuple:
            self.finish()
            self._fence = self._steps[-1] if type(command) is tuple else entry
        is_op = type(command) is tuple
        reads = _storages(entry, range(effects.operands)) if is_op else set()
        writes = _storages(entry, effects.writes) if is_op else set()
        for group in self._open[:]:
            group.age += 1
            if group.writes & (reads | writes) or group.reads & writes or group.age > _REACH:
                self._close(group)
        self._steps.append(entry)
        if is_op and (collective := _collective(entry)):
            group = self._group_for(collective)
            group.members.append(collective)
            group.reads |= reads
            group.writes |= writes

    def _group_for(self, new: _Collective) -> _Group:
        def kind(each: _Collective) -> Any:
            return each.place, buckets.kind_of(each.move, each.spec), each.move.reduction

        for group in self._open:
            weight = new.weight + sum(member.weight for member in group.members)
            if kind(group.members[0]) == kind(new) and weight <= _MERGED_BYTES:
                return group
        self._open.append(_Group())
        return self._open[-1]

    def finish(self) -> list[Entry]:
        while self._open:
            self._close(self._open[0])
        return self._steps

    def _close(self, group: _Group) -> None:
        self._open.remove(group)
        members, steps = group.members, self._steps
        own, sources = {id(m.entry) for m in members}, {member.source for member in members}
        first = next(at for at in reversed(range(len(steps))) if steps[at] is members[0].entry)
        earliest = max(first - _REACH, 0)
        window = [step for step in steps[earliest:] if id(step) not in own]
        start = len(window)
        while start and not self._precedes(window[start - 1], group, sources):
            start -= 1
        place, site = members[0].place, members[0].entry[4]
        if len(members) == 1 and not (start < len(window) and _overlaps(place)):
            return

        def step(
            plan: OpPlan, made: Any, operands: Sequence[int], storages: Sequence[Any]
        ) -> Entry:
            return place.route, (plan.id, made, *operands), plan.effects, storages, site

        ticket, name = new_id(), members[0].entry[2].name
        self._homes[ticket] = place.route
        sent, targets = [m.entry[3][0] for m in members], [m.entry[3][-1] for m in members]
        starting = buckets.start_plan(place, name, tuple(member.move for member in members))
        receipt = StorageMeta(place.global_state, 0)
        window.insert(start, step(starting, ticket, [m.source for m in members], [*sent, receipt]))
        for member, storage in zip(members, targets, strict=True):
            if member.target != member.source:
                window.append(step(_allocation(place, member.spec), member.target, (), [storage]))
        finishing = buckets.finish_plan(place, name, len(members))
        operands = [ticket, *(member.target for member in members)]
        window.append(step(finishing, [], operands, [receipt, *targets]))
        steps[earliest:] = window

    def _precedes(self, step: Entry, group: _Group, sources: set[int]) -> bool:
        """Whether the group's start has to come after `step`."""
        if step is self._fence or type(step[1]) is not tuple or step[2].collectives:
            return True
        made, changed = tensors_of(step)[1], _storages(step, step[2].mutates or ())
        return not (sources.isdisjoint(made) and group.reads.isdisjoint(changed))


def _allocation(place: Place, spec: Spec) -> OpPlan:
    outputs = (fresh(spec, 0),)
    template = AllocateTemplate(
        name="empty", operand_count=0, outputs=outputs, reads=(), writes=(), grid=place.grid
    )
    return OpPlan(template, place.global_state)
