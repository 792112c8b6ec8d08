"""Turn captured commands into programs that the workers keep, and run those."""

from __future__ import annotations

import dataclasses
import itertools
import pickle
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from regent._common.call_sites import Site
from regent._common.limits import BATCH_COMMANDS
from regent._protocol import messages
from regent._protocol.failures import Effects, Entry, RecordedCommand, by_flags
from regent._protocol.messages import Bind, Export, Extend, Replay, SeedSlot
from regent._session.routes import HOUSEKEEPING, Route
from regent._tensor import flags
from regent._tensor.places import Resident, new_id
from regent._tensor.rng import Seed
from regent._tensor.tensor import StorageMeta


def tensors_of(entry: Entry) -> tuple[Sequence[int], Sequence[int]]:
    """The ids that a command uses, and those that it makes."""
    _, command, effects, _, _ = entry
    if type(command) is tuple:
        made = command[1]
        return command[2 : 2 + effects.operands], made if type(made) is list else [made]
    if type(command) is messages.CallFunction:
        return command.operands, command.outputs
    if type(command) is messages.Put or (type(command) is messages.Collect and command.makes):
        return (), [command.id]
    return [command.id], ()


def is_step(entry: Entry) -> bool:
    """Frees are placed anew, and notes to the ledger are summed up with all the other effects."""
    return type(entry[1]) not in (int, list, messages.Drop, messages.EndStream)


def _with_slots(command: Any) -> Any:
    if type(command) is tuple and type(command[-1]) is Seed:
        return (*command[:-1], SeedSlot(command[-1].slot))
    if type(command) is messages.CallFunction and type(seed := command.settings.seed) is Seed:
        return command._replace(settings=command.settings._replace(seed=SeedSlot(seed.slot)))
    return command


class _Segment(NamedTuple):
    """Consecutive steps on one stream, under the same flags."""

    route: Route
    flags: flags.Flags | None
    program: Resident
    steps: list[RecordedCommand]
    collectives: Counter[str]


class Program:
    """Commands that run with new `inputs` each time, and leave `outputs`.

    Both are ids of the recording's own, and `homes` says where each such id lives. Any other id
    is a tensor that the program captured.
    """

    def __init__(
        self,
        entries: Sequence[Entry],
        inputs: Sequence[int],
        outputs: Sequence[int],
        homes: Mapping[int, Route],
        options: Any,
    ) -> None:
        steps = self._with_lifetimes(entries, inputs, outputs, homes)
        #: Workers look templates and groups up by id, so those must last.
        self._kept = {effects.keeps for _, _, effects, _, _ in entries}
        runs = itertools.groupby(steps, lambda entry: entry[0].stream)
        self._parts = [_define(*part, options) for _, run in runs for part in by_flags(run)]
        self._outer_flags = flags.current
        self._output_count = len(outputs)
        self._effects: list[Effects] = []

    @staticmethod
    def _with_lifetimes(
        entries: Sequence[Entry],
        inputs: Sequence[int],
        outputs: Sequence[int],
        homes: Mapping[int, Route],
    ) -> list[Entry]:
        """Bind each input at its first use, and free or export each tensor at its last."""
        mentions = [
            [i for ids in tensors_of(entry) for i in ids if i in homes] for entry in entries
        ]
        last = {id_: at for at, ids in enumerate(mentions) for id_ in ids}
        unbound = {id_: slot for slot, id_ in enumerate(inputs)}
        exports = {id_: slot for slot, id_ in enumerate(outputs, len(inputs))}
        steps: list[Entry] = []
        for at, (entry, ids) in enumerate(zip(entries, mentions, strict=True)):
            route, command, effects, _, site = entry
            for id_ in ids:
                if id_ in unbound:
                    steps.append((homes[id_], Bind(id_, unbound.pop(id_)), HOUSEKEEPING, (), site))
            steps.append((route, _with_slots(command), effects, (), site))
            for id_ in dict.fromkeys(ids):
                if last[id_] == at:
                    if id_ in exports:
                        steps.append(
                            (homes[id_], Export(id_, exports[id_]), HOUSEKEEPING, (), site)
                        )
                    steps.append((homes[id_], id_, HOUSEKEEPING, (), site))
        return steps

    def declare(self, name: str, reads: Collection[int], writes: Collection[int]) -> None:
        """Say what a run does to the storages that it will be given, by position.

        A failure anywhere spoils all that is written, so each part reads what the others wrote.
        """
        for index, part in enumerate(self._parts):
            grid = next((step.grid for step in part.steps if step.grid), None)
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
                    flags=part.flags,
                )
            )

    def make_room(self) -> None:
        for part in self._parts:
            if part.route.blocked or len(part.route.queue) >= BATCH_COMMANDS:
                part.route.wait()

    def run(
        self, ids: Sequence[int], seeds: Sequence[int], storages: list[StorageMeta], site: Site
    ) -> None:
        """`ids` are the inputs' and then the outputs'. All parts enter the queue, or none."""
        if self._parts:
            number = new_id()
            flags.enqueue(
                [
                    (
                        part.route,
                        Replay(part.program.id, number, ids, seeds),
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


def _define(under: flags.Flags | None, entries: Sequence[Entry], options: Any) -> _Segment:
    first, mask = entries[0][0], 0
    collectives: Counter[str] = Counter()
    for route, _, effects, _, _ in entries:
        mask |= route.mask
        collectives.update(effects.collectives)
    route = first.to(mask)
    program = Resident(route)
    for start in range(0, len(entries), BATCH_COMMANDS):
        if start:
            route.wait()
        piece = [(entry[0].mask, entry[1]) for entry in entries[start : start + BATCH_COMMANDS]]
        steps = pickle.dumps(piece, pickle.HIGHEST_PROTOCOL)
        route.send(Extend(program.id, steps, options), HOUSEKEEPING)
    steps_ = [RecordedCommand(e.name, e.grid, site, e.whole) for _, _, e, _, site in entries]
    return _Segment(route, under, program, steps_, collectives)
