"""Take state apart into plain values and chunks, and have the ranks hand over their chunks."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from regent._checkpoint import optimizers, rng_state, trees
from regent._checkpoint.chunks import Box, Chunk, Readable, StoredTensor, TensorForm, cpu_copy
from regent._checkpoint.members import Member, members_of
from regent._checkpoint.weights import blocks
from regent._common.future import Future
from regent._ir.calls import LocalMesh
from regent._ir.layout import Factor, Sharding
from regent._ir.types import P, V, View
from regent._launch.engine import engine_of
from regent._tensor.calls import Request
from regent._tensor.checks import check_call
from regent._tensor.mesh import Mesh
from regent._tensor.places import Place, WorkerLease
from regent._tensor.sharded.redistribution import finished
from regent._tensor.tensor import WrapperTensor, place_of, ref_of, sharding_of, state_of

_NAME = "saving"
Numbered = Iterable[tuple[int, torch.Tensor]]


def is_stateful(value: Any) -> bool:
    return all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))


def refuse_nested_objects(state: Mapping[str, Any]) -> None:
    """One inside a container would pass for a plain value, and so never be filled."""

    def find(value: Any) -> Any:
        if is_stateful(value) or isinstance(value, torch.Generator):
            return value
        items = value.values() if isinstance(value, Mapping) else value
        found = map(find, items if isinstance(value, Mapping | list | tuple) else ())
        return next((each for each in found if each is not None), None)

    for name, value in state.items():
        if (inner := find(value)) is not None and inner is not value:
            raise TypeError(
                f"{name} is a {type(value).__name__} that holds a {type(inner).__name__}, which "
                "could not be loaded in place. Pass each such object under a name of its own."
            )


def stacked(sharding: Sharding, axes: Sequence[int]) -> Sharding:
    """Per-rank tensors as the pieces of one, which has a leading dimension for each of `axes`."""
    leading = [(Factor(sharding.mesh[axis], (axis,)),) for axis in axes]
    return Sharding(sharding.mesh, (*leading, *sharding.cuts), sharding.partial)


class LiveChunk(NamedTuple):
    """A chunk that is still part of a live tensor."""

    number: int
    tensor: int
    #: Where it is in the piece, and in the whole.
    here: Box
    there: Box


class SavedShard(NamedTuple):
    """Elements that each of `holders` has. With no holders, the controller has them."""

    holders: Sequence[Member]
    cuts: Sequence[LiveChunk]
    nbytes: int


class Taken:
    """State as of now. Tensors are not copied until `hand_over` or `own_chunks`."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        refuse_nested_objects(state)
        leaves: dict[str, tuple[trees.Path, Any]] = {}
        contents = {name: _content(value, state) for name, value in state.items()}
        self.trees = {name: trees.flatten(c, (name,), leaves) for name, c in contents.items()}
        self.plain = [
            name
            for name, value in state.items()
            if contents[name] is value and not trees.holds(value, torch.Tensor)
        ]
        self.paths = {key: path for key, (path, _) in leaves.items()}
        self.random = rng_state.capture()
        self.values: dict[str, Any] = {}
        self.pieces: list[SavedShard] = []
        self._tensors: list[Any] = []
        self._forms: list[TensorForm] = []
        self._positions: dict[str, int] = {}
        self._numbers = itertools.count()
        self._places: dict[Place, list[Member]] = {}
        seen: dict[Any, int] = {}
        for key, (_, value) in leaves.items():
            if not isinstance(value, torch.Tensor):
                self.values[key] = value
                continue
            if (identity := _identity(key, value)) not in seen:
                seen[identity] = len(self._tensors)
                self._add(key, value)
            self._positions[key] = seen[identity]
        self.members = list(dict.fromkeys(m for listed in self._places.values() for m in listed))

    def _add(self, key: str, tensor: Any) -> None:
        was_remote, position = isinstance(tensor, WrapperTensor), len(self._tensors)
        if was_remote:
            engine_of(place_of(tensor)).require_values(key)
            check_call(_NAME, [(key, tensor)], place_of(tensor))
            if state_of(tensor).known and tensor.numel() == 1:
                tensor = ref_of(tensor).known_value()
        tensor = tensor.detach()
        names: tuple[str, ...] = ()
        shares: list[tuple[tuple[int, ...], list[Member]]] = []
        if isinstance(tensor, WrapperTensor):
            tensor = finished(tensor, "a checkpoint")
            state, place = state_of(tensor), place_of(tensor)
            axes = state.positions(V, P) if state.view is View.PER_RANK else ()
            sharding, grid = stacked(sharding_of(tensor), axes), place.grid
            names, split = tuple(grid.names[axis] for axis in axes), sharding.split_axes
            if place not in self._places:
                self._places[place] = members_of(place)
            replicas: dict[int, list[Member]] = {}
            for member in self._places[place]:
                replicas.setdefault(grid.index(member.worker, split), []).append(member)
            shares = [(grid.point(holders[0].worker), holders) for holders in replicas.values()]
        else:
            sharding, shares = Sharding.replicated((), tensor.shape), [((), [])]
        self._tensors.append(tensor)
        self._forms.append(TensorForm(sharding.shape, tensor.dtype, names, was_remote))
        for point, holders in shares:
            boxes = itertools.chain.from_iterable(blocks(sharding, point))
            if cuts := [LiveChunk(next(self._numbers), position, *box) for box in boxes]:
                count = torch.Size(sharding.local_shape(point)).numel()
                self.pieces.append(SavedShard(holders, cuts, count * tensor.dtype.itemsize))

    def own_chunks(self) -> Numbered:
        """Copies of the chunks that the controller has, each made when it is asked for."""
        cuts = [cut for piece in self.pieces if not piece.holders for cut in piece.cuts]
        return _copies(dict(enumerate(self._tensors)), cuts)

    def hand_over(
        self, shares: Mapping[Member, Sequence[LiveChunk]], receive: Callable[[Numbered], Any]
    ) -> list[Future[list[Any]]]:
        """Queue ``receive(its chunks)`` on each rank, to run if the tensors are clean on all.

        Each future has the results of one mesh's ranks.
        """
        futures = []
        for place, members in self._places.items():
            tensors = {
                at: tensor
                for at, tensor in enumerate(self._tensors)
                if isinstance(tensor, WrapperTensor) and place_of(tensor) is place
            }
            orders = [[c for c in shares.get(m, ()) if c.tensor in tensors] for m in members]
            arguments = (Mesh._of(place), tensors, orders, receive)
            request = Request(_NAME, _hand_over, arguments, {}, place, False, any_view=True)
            futures.append(request.fetch_from_each(place.grid.workers))
        return futures

    def leases(self) -> set[WorkerLease]:
        return {lease for place in self._places for lease in place.leases}

    def release(self) -> None:
        """Let go of the live tensors, whose chunks have been handed over."""
        self._tensors, self._places = [], {}

    def stored(self, where: Callable[[int], Readable]) -> dict[str, StoredTensor]:
        """Every tensor by key, given where each chunk went. Tied ones share their entry."""
        entries = [StoredTensor(form, []) for form in self._forms]
        chunks: list[Any] = [entry.chunks for entry in entries]
        for piece in self.pieces:
            for number, at, _, there in piece.cuts:
                sizes = tuple(span.stop - span.start for span in there)
                chunks[at].append(Chunk(tuple(span.start for span in there), sizes, where(number)))
        return {key: entries[at] for key, at in self._positions.items()}


def _content(value: Any, state: Mapping[str, Any]) -> Any:
    if isinstance(value, nn.Module):
        return value.state_dict()
    if isinstance(value, Optimizer):
        return optimizers.named_state(value, state)
    if isinstance(value, torch.Generator):
        return value.get_state()
    return value.state_dict() if is_stateful(value) else value


def _identity(key: str, tensor: torch.Tensor) -> Any:
    if isinstance(tensor, WrapperTensor):
        ref = ref_of(tensor)
        return ref.storage, ref.offset, ref.spec
    if tensor.is_meta or tensor.layout != torch.strided or tensor.is_quantized:
        raise TypeError(f"{key} cannot be saved, because it is not a dense tensor with data")
    flags = tensor.is_conj(), tensor.is_neg()
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), flags


def _copies(
    tensors: Mapping[int, torch.Tensor], cuts: Sequence[LiveChunk]
) -> Iterator[tuple[int, torch.Tensor]]:
    for number, at, here, _ in cuts:
        piece = tensors[at]
        yield number, cpu_copy(piece[(None,) * (len(here) - piece.dim())][here])


def _hand_over(
    mesh: LocalMesh,
    tensors: Mapping[int, torch.Tensor],
    orders: Sequence[Sequence[LiveChunk]],
    receive: Callable[[Numbered], Any],
) -> Any:
    cuts = orders[mesh.rank()]
    return receive(_copies(tensors, cuts)) if cuts else None
