"""Bring values back from the workers."""

from __future__ import annotations

import functools
import itertools
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from regent import _torch
from regent._comm.reductions import needs_widening
from regent._common.call_sites import full_site
from regent._common.errors import RankMismatchError
from regent._common.future import Future
from regent._common.grid import Grid, format_coords, mask_of
from regent._common.limits import check_message_size
from regent._ir.axis_types import P, V, View
from regent._ir.specs import CPU, Spec
from regent._protocol.effects import Cause, Effects
from regent._protocol.messages import Command
from regent._rpc import payload
from regent._session import captures, reports
from regent._sharding.templates import shard_spec
from regent._spmd.context import enforcing
from regent._spmd.typed_scalars import partial_read
from regent._tensor import data_assignment, known_values
from regent._tensor.checks import check_call
from regent._tensor.places import Place
from regent._tensor.tensor import StorageMeta, WrapperTensor, place_of, state_of

T = TypeVar("T")


class _CapturedFuture(Future[T]):
    """Its command leaves only when the enclosing block ends."""

    def _wait(self, timeout: float | None) -> None:
        if not self._done:
            captures.forbid_waiting("a value")
        super()._wait(timeout)


def ask(
    place: Place,
    workers: Sequence[int],
    command: Command,
    effects: Effects,
    storages: Sequence[StorageMeta],
    decode: Callable[[list[Any]], T],
) -> Future[T]:
    """Send `command` to `workers` now. The future decodes their replies, in that order."""
    session, capture = place.session, captures.current()
    if capture is not None and not capture.holds:
        captures.forbid_waiting("a value" if effects.name == "fetch" else effects.name)
    data_assignment.require_unwritten()
    future: Future[T] = _CapturedFuture() if capture else Future()

    def answer(cause: Cause | None, replies: dict[int, bytes]) -> None:
        def produce() -> T:
            if cause is not None:
                raise reports.error_for(cause, session.group_of)
            return decode([pickle.loads(replies[worker]) for worker in workers])

        future._complete(produce)

    effects.answer = answer
    route = place.route.to(mask_of(workers))
    route.send(command, effects, storages, full_site())
    session.post(functools.partial(route.count, "round_trips"))
    return future


def fetch(
    place: Place,
    workers: Sequence[int],
    tensors: Sequence[WrapperTensor],
    decode: Callable[[list[list[torch.Tensor]]], T],
) -> Future[T]:
    """Fetch `tensors` from each of `workers`."""
    ids, specs, storages, size, in_order = [], [], [], 0, not place.route.blocked
    for tensor in tensors:
        ref = tensor._ref
        spec, state = ref.spec, ref.storage.state
        ids.append(ref.id)
        specs.append(spec)
        storages.append(ref.storage)
        size += spec.itemsize * (spec.sharding.largest_shard if spec.sharding else spec.numel)
        in_order &= state.place is place and not state.pending and state.dropped_at is None
        in_order &= state.access is None
    if not in_order:
        named = [(f"tensor{i}", tensor) for i, tensor in enumerate(tensors)]
        with place.stream.activate():
            for operand in named:  # One at a time, because a fetch may mix the two views.
                check_call("fetch", [operand], place)
        place.route.check()
    check_message_size(size, "this fetch", "Fetch it in pieces.")

    def unpack(worker: int, reply: list[Any]) -> list[torch.Tensor]:
        values = []
        for spec, data in zip(specs, reply, strict=True):
            shard = shard_spec(spec, place.grid.point(worker)) if spec.sharding else spec
            if data is None:  # A reply may leave out zeros.
                values.append(payload.plain_zeros(shard.shape, shard.dtype))
            else:
                values.append(payload.unpack((shard.shape, shard.dtype, "cpu", *data)))
        return values

    effects = Effects("fetch", place.grid, range(len(ids)))
    return ask(
        place, workers, ids, effects, storages, lambda rows: decode([*map(unpack, workers, rows)])
    )


def whole_value(tensor: WrapperTensor) -> Future[torch.Tensor]:
    """A global tensor, put together here from one holder of each shard."""
    return whole_values([tensor], lambda values: values[0])


def whole_values(
    tensors: Sequence[WrapperTensor], decode: Callable[[list[torch.Tensor]], T]
) -> Future[T]:
    """The whole of each global tensor, and the first rank's copy of any other."""
    states = [state_of(tensor) for tensor in tensors]
    # "The first rank" has to mean one rank, so per-rank tensors share a mesh.
    home = next((state.place for state in states if state.view is View.PER_RANK), None)
    by_holders: dict[tuple[Place, tuple[int, ...]], list[int]] = {}
    for at, (tensor, state) in enumerate(zip(tensors, states, strict=True)):
        place = home if home and state.view is View.PER_RANK else state.place
        sharding = tensor._ref.spec.sharding
        axes = [*sharding.partial_axes, *sharding.split_axes] if sharding else []
        holders = tuple(place.grid.group(place.grid.workers[0], axes))
        by_holders.setdefault((place, holders), []).append(at)

    def start(
        place: Place, holders: Sequence[int], members: list[int]
    ) -> Future[dict[int, torch.Tensor]]:
        specs = [tensors[at]._ref.spec for at in members]

        def assemble(rows: list[list[torch.Tensor]]) -> dict[int, torch.Tensor]:
            return {
                at: _assembled(spec, place.grid, dict(zip(holders, shards, strict=True)))
                for at, spec, *shards in zip(members, specs, *rows, strict=True)
            }

        return fetch(place, holders, [tensors[at] for at in members], assemble)

    parts = [start(*key, members) for key, members in by_holders.items()]

    def finish() -> T:
        values = {at: value for part in parts for at, value in part.result().items()}
        return decode([values[at] for at in range(len(values))])

    return _after(parts, finish)


def _after(parts: Sequence[Future[Any]], produce: Callable[[], T]) -> Future[T]:
    future: Future[T] = _CapturedFuture() if captures.current() else Future()
    finished = itertools.count(1)

    def count() -> None:
        if next(finished) == len(parts):
            future._complete(produce)

    for part in parts:
        part._listen(count)
    return future


def _assembled(spec: Spec, grid: Grid, shards: Mapping[int, torch.Tensor]) -> torch.Tensor:
    if (sharding := spec.sharding) is None:
        return next(iter(shards.values()))
    is_narrow = sharding.partial_axes and needs_widening(spec.dtype, len(shards))
    with _torch.no_dispatch():
        whole = torch.empty(
            spec.shape, dtype=torch.float32 if is_narrow else spec.dtype, device=CPU
        )
        for worker, shard in shards.items():
            box = sharding.box(whole, grid.point(worker))
            is_first_term = not grid.index(worker, sharding.partial_axes)
            (box.copy_ if is_first_term else box.add_)(shard.reshape(box.shape))
        return whole.to(spec.dtype)


def distinct_values(tensor: WrapperTensor) -> tuple[dict[int, torch.Tensor], bool]:
    """The value on one worker of each set that is known to agree, and whether all do."""
    if capture := captures.current():
        capture.see([tensor])
    ref = tensor._ref
    state = ref.storage.state
    grid = state.place.grid
    if (known := known_values.value_of(tensor)) is not None:
        with _torch.no_dispatch():
            return {grid.workers[0]: known.clone()}, True
    if ref.spec.sharding is not None:
        return {grid.workers[0]: whole_value(tensor).result()}, True
    workers = grid.group(grid.workers[0], state.positions(V, P))
    values = fetch(state.place, workers, [tensor], lambda rows: [v for (v,) in rows]).result()
    with _torch.no_dispatch():
        same = all(_identical(values[0], value) for value in values[1:])
    return dict(zip(workers, values, strict=True)), same


def _identical(a: torch.Tensor, b: torch.Tensor) -> bool:
    return bool(((a == b) | ((a != a) & (b != b))).all())


def agreed_value(tensor: WrapperTensor) -> torch.Tensor:
    """The plain value of `tensor`, which must be the same on every rank."""
    if (types := tensor._ref.storage.types).partial and enforcing():
        raise partial_read(tensor, types, "item" if tensor.numel() == 1 else "tolist")
    values, same = distinct_values(tensor)
    first = next(iter(values.values()))
    if same:
        return first
    grid = place_of(tensor).grid
    with _torch.no_dispatch():
        shown = "".join(
            f"\n  {format_coords(grid.coords(worker))}: {_preview(value)}"
            for worker, value in list(values.items())[:8]
        )
    example = format_coords(grid.coords(grid.workers[0]))
    raise RankMismatchError(
        f"this line needs one value, and the ranks hold different ones:{shown}\n"
        f"Combine them with t.reduce({grid.names!r}, ...), or read one with "
        f"regent.inspect(t, {example}). To index by a per-rank number, use index_select."
    )


def _preview(value: torch.Tensor) -> str:
    if value.numel() == 1:
        return repr(value.item())
    return repr(value.flatten()[:6].tolist()) + (" ..." if value.numel() > 6 else "")


def item(tensor: WrapperTensor) -> Any:
    ref = tensor._ref
    if ref.spec.numel != 1:
        raise RuntimeError(f"a Tensor with {ref.spec.numel} elements cannot be converted to Scalar")
    if ref.storage.state.known is True and not (
        ref.storage.state.place.route.blocked or captures.open_captures
    ):
        value = ref.storage.value
    else:
        value = agreed_value(tensor)
    with _torch.no_dispatch():
        return value.item()
