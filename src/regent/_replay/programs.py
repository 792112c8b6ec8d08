"""Turn captured commands into programs that the workers keep, and run those."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import pickle
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from regent._common.call_sites import Site
from regent._common.limits import BATCH_COMMANDS
from regent._ir.calls import Settings
from regent._protocol import messages
from regent._protocol.effects import Effects, Entry, Flags, by_flags
from regent._protocol.messages import Bind, Export, Extend, Replay, ReplayOptions, SeedSlot
from regent._session.routes import HOUSEKEEPING, Route
from regent._tensor import flags
from regent._tensor.graph import Fetch, Free, Node, Run, ids
from regent._tensor.places import Resident, new_id
from regent._tensor.rng import Seed
from regent._tensor.tensor import StorageMeta


def is_step(node: Node) -> bool:
    """Frees are placed anew, and notes to the ledger are summed up with all the other effects."""
    return not isinstance(node.op, Free | Fetch | messages.Drop | messages.EndStream)


def _with_seed_slot(node: Node) -> Node:
    match op := node.op:
        case Run(scalars=(*scalars, Seed(slot=slot))):
            op = op._replace(scalars=(*scalars, SeedSlot(slot)))
        case messages.CallFunction(settings=Settings(seed=Seed(slot=slot)) as settings):
            op = op._replace(settings=settings._replace(seed=SeedSlot(slot)))  # type: ignore[arg-type]
    return dataclasses.replace(node, op=op)


class _Segment(NamedTuple):
    """Consecutive steps on one stream, under the same flags."""

    route: Route
    flags: Flags | None
    program: Resident
    steps: Sequence[Entry]
    collectives: Counter[str]


class Program:
    """Commands that run with new `inputs` each time, and leave `outputs`.

    `homes` lists those and the temporaries, each with where it lives. The program gives them ids of
    its own, so the recorded tensors may live on. Any other id is a tensor that it captured.

    One that `holds_inputs` is given them by `holding`, and only its outputs by `run`.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        inputs: Sequence[int],
        outputs: Sequence[int],
        homes: Mapping[int, Route],
        options: ReplayOptions,
        holds_inputs: bool = False,
    ) -> None:
        own = {id_: new_id() for id_ in homes}
        nodes = [node.renamed(own) for node in nodes]
        inputs, outputs = [own[id_] for id_ in inputs], [own[id_] for id_ in outputs]
        homes = {own[id_]: route for id_, route in homes.items()}
        self._binding: _Segment | None = None
        if holds_inputs:
            used = {value.id for node in nodes for value in node.inputs}
            slots = [(id_, slot) for slot, id_ in enumerate(inputs) if id_ in used]
            binds = [(homes[id_], Bind(id_, at), HOUSEKEEPING, (), None) for id_, at in slots]
            self._binding, inputs = _define(None, binds, ReplayOptions()), []
        runs = itertools.groupby(_steps(nodes, inputs, outputs, homes), _stream)
        self._parts = [_define(*part, options) for _, run in runs for part in by_flags(run)]
        self._outer_flags = flags.current
        self._output_count = len(outputs)
        self._effects: list[Effects] = []

    def declare(self, name: str, reads: Collection[int], writes: Collection[int]) -> None:
        """Say what a run does to the storages that it will be given, by position.

        A failure anywhere poisons all that is written, so each part reads what the others wrote.
        """
        for index, part in enumerate(self._parts):
            grid = next((effects.grid for _, _, effects, _, _ in part.steps if effects.grid), None)
            self._effects.append(
                Effects(
                    name,
                    grid,
                    tuple({*reads, *(writes if index else ())}),
                    tuple(writes),
                    creates=0 if index else self._output_count,
                    collectives=part.collectives,
                    uses_groups=True,
                    steps=part.steps,
                    replays=sum(effects.grid is not None for _, _, effects, _, _ in part.steps),
                    flags=part.flags,
                )
            )

    def make_room(self) -> None:
        for part in self._parts:
            if part.route.blocked or len(part.route.queue) >= BATCH_COMMANDS:
                part.route.wait()

    @contextlib.contextmanager
    def holding(self, inputs: Sequence[int], site: Site) -> Iterator[None]:
        """A block that ends with `run`, in which `inputs` may be freed.

        The program frees each at its last use, so memory falls as it would command by command.
        """
        assert self._binding is not None
        route, _, program, steps, _ = self._binding
        route.send(Replay(program.id, 0, inputs, ()), Effects("hold", steps=steps), (), site)
        try:
            yield
        except BaseException:
            for _, bind, _, _, _ in steps:
                route.release((route, bind.id, HOUSEKEEPING, (), None))  # type: ignore[union-attr]
            raise

    def run(
        self, tensors: Sequence[int], seeds: Sequence[int], storages: list[StorageMeta], site: Site
    ) -> None:
        """`tensors` are the inputs' and then the outputs'. All parts enter the queue, or none."""
        if self._parts:
            number = new_id()
            flags.enqueue(
                [
                    (
                        part.route,
                        Replay(part.program.id, number, tensors, seeds),
                        effects,
                        storages,
                        site,
                    )
                    for part, effects in zip(self._parts, self._effects_now(), strict=True)
                ]
            )

    def _effects_now(self) -> list[Effects]:
        """A backward is recorded with its forward, and may be run under other flags."""
        if (now := flags.current) is self._outer_flags:
            return self._effects
        return [
            dataclasses.replace(effects, flags=now)
            if effects.flags is self._outer_flags
            else effects
            for effects in self._effects
        ]


def _steps(
    nodes: Sequence[Node], inputs: Sequence[int], outputs: Sequence[int], homes: Mapping[int, Route]
) -> Iterator[Entry]:
    """Bind each input at its first use, and free or export each tensor at its last."""
    mentions = [[i for i in ids([*n.inputs, *n.outputs]) if i in homes] for n in nodes]
    last = {id_: at for at, mentioned in enumerate(mentions) for id_ in mentioned}
    unbound = {id_: slot for slot, id_ in enumerate(inputs)}
    exports = {id_: slot for slot, id_ in enumerate(outputs, len(inputs))}
    for at, (node, mentioned) in enumerate(zip(nodes, mentions, strict=True)):
        for id_ in mentioned:
            if id_ in unbound:
                yield homes[id_], Bind(id_, unbound.pop(id_)), HOUSEKEEPING, (), node.site
        # Its effects keep the templates and groups that workers look up by id.
        yield node.route, _with_seed_slot(node).encode(), node.effects, (), node.site
        for id_ in dict.fromkeys(mentioned):
            if last[id_] == at:
                if id_ in exports:
                    yield homes[id_], Export(id_, exports[id_]), HOUSEKEEPING, (), node.site
                yield homes[id_], id_, HOUSEKEEPING, (), node.site


def _stream(entry: Entry) -> int:
    route, *_ = entry
    return route.stream


def _define(under: Flags | None, steps: Sequence[Entry], options: ReplayOptions) -> _Segment:
    mask, collectives, commands = 0, Counter[str](), []
    for route, command, effects, _, _ in steps:
        mask |= route.mask
        collectives.update(effects.collectives)
        commands.append((route.mask, command))
    route = route.to(mask)
    program = Resident(route)
    for start in range(0, len(steps), BATCH_COMMANDS):
        if start:
            route.wait()
        pickled = pickle.dumps(commands[start : start + BATCH_COMMANDS], pickle.HIGHEST_PROTOCOL)
        route.send(Extend(program.id, pickled, options), HOUSEKEEPING)
    return _Segment(route, under, program, steps, collectives)
