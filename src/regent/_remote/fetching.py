"""Fetch values: whole, from one rank, or from all."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from regent._common.future import Future
from regent._remote.functions import Remote, function_name
from regent._rpc import payload
from regent._session import captures
from regent._tensor import reads
from regent._tensor.activation import active_place
from regent._tensor.function_calls import Request
from regent._tensor.places import Place
from regent._tensor.sharded.redistribution import replicated
from regent._tensor.tensor import WrapperTensor, place_of

Unflatten = Callable[[Sequence[torch.Tensor]], object]


def _flatten(obj: object) -> tuple[Place | None, list[WrapperTensor], Unflatten]:
    """The remote tensors in `obj`, and a function that rebuilds it around their values."""
    if isinstance(obj, WrapperTensor):
        return place_of(obj), [obj], lambda values: values[0]
    try:
        skeleton, tensors = payload.split_tensors(obj)
    except Exception as error:
        raise TypeError(f"cannot fetch this value: {error}. Fetch its tensors alone.") from error
    remote = {index: t for index, t in enumerate(tensors) if isinstance(t, WrapperTensor)}
    plain = {index: t.detach().clone() for index, t in enumerate(tensors) if index not in remote}
    positions = list(remote)

    def unflatten(values: Sequence[torch.Tensor]) -> object:
        return payload.loads(skeleton, (plain | dict(zip(positions, values, strict=True))).get)

    place = next((place_of(t) for t in remote.values()), None)
    return place or active_place(), list(remote.values()), unflatten


def _coordinates(shard: Mapping[str, int] | None, coords: Mapping[str, int]) -> Mapping[str, int]:
    if shard is not None and coords:
        raise ValueError("give the coordinates either as shard={...} or as keywords, not as both")
    if shard is not None and not isinstance(shard, Mapping):
        raise TypeError(f"shard must map dimensions to coordinates, got {shard!r}")
    return shard or coords


def fetch_shard(
    obj: object, /, shard: Mapping[str, int] | None = None, **coords: int
) -> Future[Any]:
    """A future for the value of `obj` as of now, with plain detached CPU tensors in it.

    Without coordinates, a global tensor comes whole, and a per-rank one from the first rank. With
    all of a rank's coordinates, each tensor is that rank's shard. The fetch fails if what it
    depends on failed on any rank.
    """
    place, tensors, unflatten = _flatten(obj)
    if place is None:
        future: Future[object] = Future()
        future._complete(lambda: unflatten([]))
        return future
    coordinates = _coordinates(shard, coords)
    if tensors and not coordinates:
        return captures.fetching(functools.partial(reads.whole_values, decode=unflatten), tensors)
    start = functools.partial(reads.fetch, place, [place.grid.worker_at(coordinates)])
    return captures.fetching(lambda each: start(each, lambda rows: unflatten(rows[0])), tensors)


def fetch_shards(obj: object) -> Future[list[Any]]:
    """A future for the list of every rank's copy of `obj`, row-major."""
    place, tensors, unflatten = _flatten(obj)
    if place is None:
        raise ValueError("this value holds no remote tensor, and no mesh is active")
    start = functools.partial(reads.fetch, place, place.grid.workers)
    return captures.fetching(
        lambda each: start(each, lambda rows: [*map(unflatten, rows)]), tensors
    )


def inspect(obj: object, /, shard: Mapping[str, int] | None = None, **coords: int) -> Any:
    """`fetch_shard`, and wait for the value."""
    return fetch_shard(obj, shard, **coords).result()


def show(obj: object, /, shard: Mapping[str, int] | None = None, **coords: int) -> None:
    """`inspect`, and print the value."""
    print(inspect(obj, shard, **coords))


def call_on_shard_and_fetch(
    function: Callable[..., object] | str,
    /,
    *args: object,
    shard: Mapping[str, int] | None = None,
    **kwargs: object,
) -> Future[Any]:
    """Run `function` on one rank alone, and return a future for whatever it returns.

    Without `shard` it runs on the first rank, and gets global tensors whole. With it, it gets that
    rank's shards. It runs only if its tensors are clean on every rank, and must not write to them.
    """
    function = function.function if isinstance(function, Remote) else function
    request = Request(function_name(function), function, args, kwargs, takes_global=True)
    return fetch_from_shard(request, shard)


def fetch_from_shard(request: Request, shard: Mapping[str, int] | None) -> Future[Any]:
    if request.dtensors:
        raise TypeError(
            "this call runs on one rank, and a DTensor needs all of them. Pass the global tensor "
            "itself to get that rank's shard, or use regent.remote."
        )
    if request.groups:
        raise TypeError(
            "this call runs on one rank, so a collective in it would wait for ever. "
            "Use regent.remote to run on all ranks."
        )
    coordinates = _coordinates(shard, {})
    worker = request.place.grid.worker_at(coordinates)
    if not coordinates:
        request.replace_sharded(replicated)
    return request.fetch_from(worker)
