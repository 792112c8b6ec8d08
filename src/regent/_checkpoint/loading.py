"""Put saved state back. All of it is matched, and can be read through, before anything changes."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from regent._checkpoint import chunks, optimizers, rng_state, trees
from regent._checkpoint.chunks import AtHand, CheckpointError, Saved, StoredTensor
from regent._checkpoint.saving import is_stateful, refuse_nested_objects, stacked
from regent._checkpoint.weight_matching import (
    are_identical,
    has_memory,
    memory_of,
    some,
    tie_conflict,
)
from regent._ir.calls import LocalMesh
from regent._ir.layout import Sharding
from regent._ir.types import View
from regent._launch.engine import engine_of
from regent._rpc import payload
from regent._sharding.placements import nearest
from regent._tensor.calls import Request
from regent._tensor.checks import check_call
from regent._tensor.constants import upload
from regent._tensor.mesh import Mesh
from regent._tensor.places import Place
from regent._tensor.tensor import WrapperTensor, place_of, sharding_of, state_of
from regent._tensor.uninitialised import overlooking

_NAME = "loading"


class _Fill(NamedTuple):
    tensor: Any
    key: str
    stored: StoredTensor
    #: The mesh axes along which each rank takes its own entry of the saved stack.
    axes: tuple[int, ...]


class Putting:
    """Making one matches `state` with `saved`, and changes nothing."""

    def __init__(self, saved: Saved, state: Mapping[str, Any], is_mesh_active: bool) -> None:
        refuse_nested_objects(state)
        self._saved, self._state, self._is_mesh_active = saved, state, is_mesh_active
        self._problems: list[str] = []
        #: Of new tensors, and of the script's own.
        self._fresh: list[_Fill] = []
        self._in_place: list[_Fill] = []
        #: Objects that may refuse what they are given, so they come before any write.
        self._objects: list[tuple[Any, Any]] = []
        self._last: list[Callable[[], object]] = []
        self.returned: dict[str, Any] = {}
        for name in dict.fromkeys([*state, *saved.plain]):
            if name in saved.trees:
                self._match(name, saved.trees[name], state.get(name))
            else:
                self._problems.append(f"missing: {name}.{nearest(name, list(saved.trees))}")
        if not self._problems:
            self._merge_tied()
        if self._problems:
            lines = "".join(f"\n  {problem}" for problem in self._problems[:12])
            more = f"\n  and {len(self._problems) - 12} more" if self._problems[12:] else ""
            raise CheckpointError(
                f"{saved.title} does not fit this state:{lines}{more}\nNothing was loaded."
            )
        tensors = (fill.tensor for fill in self._fresh + self._in_place)
        self.places = [*{place_of(t): None for t in tensors if isinstance(t, WrapperTensor)}]

    # Matching

    def _match(self, name: str, tree: Any, target: Any) -> None:
        if isinstance(target, nn.Module):
            self._match_module(name, tree, target)
        elif isinstance(target, Optimizer):
            self._match_optimizer(name, tree, target)
        elif isinstance(target, torch.Generator):
            drawn = self._rebuild(name, tree, target.get_state(), self._new_leaf)
            self._last.append(lambda: target.set_state(drawn))
        elif is_stateful(target):
            content = self._rebuild(name, tree, target.state_dict(), self._new_leaf)
            self._objects.append((target, content))
        else:
            value = self._rebuild(name, tree, target, self._own_leaf)
            if not isinstance(target, torch.Tensor):
                self.returned[name] = value

    def _merge_tied(self) -> None:
        """Fill each tensor once, however many names it has."""
        firsts: dict[Hashable, _Fill] = {}
        for fill in self._in_place:
            first = firsts.setdefault(memory_of(fill.tensor), fill)
            if first is not fill and not _hold_the_same(first, fill):
                self._problems.append(tie_conflict(first.key, fill.key))
        self._in_place = list(firsts.values())

    def _rebuild(self, name: str, tree: Any, model: Any, leaf: Callable[[str, Any], Any]) -> Any:
        leaves: dict[str, Any] = {}
        if trees.holds(model, torch.Tensor):
            trees.flatten(model, (name,), leaves)
        tensors = (key for key, (_, value) in leaves.items() if isinstance(value, torch.Tensor))
        if missing := [key for key in tensors if key not in self._saved.tensors]:
            self._problems.append(f"missing: {some(missing)}.")
        return trees.rebuild(tree, model, leaf)

    def _match_module(self, name: str, tree: Any, module: nn.Module) -> None:
        if not isinstance(tree, Mapping):
            return self._problems.append(f"{name} was not saved from a module.")
        current = module.state_dict(keep_vars=True)
        own = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
        filled, others = set[int](), {}
        for key, value in current.items():
            if key in tree and id(value) not in own:
                others[key] = self._rebuild(f"{name}.{key}", tree[key], value, self._new_leaf)
            elif key in tree:
                filled.add(id(value))  # Any name of a tied weight will do.
                self._rebuild(f"{name}.{key}", tree[key], value, self._own_leaf)
        missing = [f"{name}.{k}" for k, v in current.items() if not (k in tree or id(v) in filled)]
        unexpected = [f"{name}.{key}" for key in tree if key not in current]
        if missing:
            self._problems.append(f"missing: {some(missing)}.{nearest(missing[0], unexpected)}")
        if unexpected:
            self._problems.append(f"unexpected: {some(unexpected)}.")
        if others:  # Extra state, or what a hook made: only the module knows where it goes.
            current.update(others)
            self._last.append(lambda: module.load_state_dict(current))

    def _match_optimizer(self, name: str, tree: Any, optimizer: Optimizer) -> None:
        if not isinstance(tree, Mapping) or "param_groups" not in tree:
            return self._problems.append(f"{name} was not saved from an optimizer.")
        rest = {key: branch for key, branch in tree.items() if key != "state"}
        content = trees.rebuild(rest, {"param_groups": optimizer.param_groups}, self._new_leaf)
        groups, entries = content["param_groups"], tree.get("state", {})
        try:
            labels = optimizers.match(name, optimizer, self._state, [g["params"] for g in groups])
        except CheckpointError as error:
            return self._problems.append(f"{error}.")
        entries, content["state"] = {str(label): entry for label, entry in entries.items()}, {}
        for group, live, listed in zip(groups, optimizer.param_groups, labels, strict=True):
            group["params"] = list(listed)
            if "param_names" in live:
                group["param_names"] = live["param_names"]
            for label, parameter in zip(listed, live["params"], strict=True):
                if (entry := entries.pop(str(label), None)) is not None:
                    content["state"][label] = self._state_of(optimizer, parameter, entry)
        content["state"].update(trees.rebuild(entries, None, self._new_leaf))
        self._last.append(lambda: optimizer.load_state_dict(content))

    def _state_of(self, optimizer: Optimizer, parameter: torch.Tensor, entry: Any) -> Any:
        """What has the parameter's shape is spread as it is, and the rest is replicated."""

        def leaf(key: str, _: object) -> Any:
            stored = self._saved.tensors.get(key)
            if stored is None:
                return self._new_leaf(key, None)
            form = stored.form
            shape = form.shape[len(form.rank_axes) :]
            if shape == parameter.shape and not key.endswith(".step"):
                return self._add(self._fresh, torch.empty_like(parameter, dtype=form.dtype), key)
            if not optimizers.could_belong(shape, parameter, optimizer):
                self._problems.append(
                    f"wrong shape: {key} was saved {list(shape)}, and its parameter is "
                    f"{list(parameter.shape)}."
                )
            if not isinstance(parameter, WrapperTensor):
                return self._new_leaf(key, None)
            if form.shape:
                return self._add(self._fresh, parameter.new_empty(shape, dtype=form.dtype), key)
            # A counter: the controller has to know its value, or each step would wait for it.
            value = payload.plain_empty((), form.dtype)
            chunks.read_into(value, key, stored, ())
            is_remote = form.was_remote or self._is_mesh_active
            return upload(value, place_of(parameter)) if is_remote else value

        return trees.rebuild(entry, None, leaf)

    def _own_leaf(self, key: str, model: Any) -> Any:
        if isinstance(model, torch.Tensor) and key in self._saved.tensors:
            return self._add(self._in_place, model, key)
        return self._new_leaf(key, None)

    def _new_leaf(self, key: str, model: Any) -> Any:
        if key not in self._saved.tensors:
            return self._saved.values[key]()
        form = self._saved.tensors[key].form
        if isinstance(model, WrapperTensor):
            return self._add(self._fresh, torch.empty_like(model), key)
        device = model.device if isinstance(model, torch.Tensor) else "cpu"
        return self._add(self._fresh, torch.empty(form.shape, dtype=form.dtype, device=device), key)

    def _add(self, fills: list[_Fill], tensor: torch.Tensor, key: str) -> torch.Tensor:
        stored = self._saved.tensors[key]
        shape, names, axes = stored.form.shape, stored.form.rank_axes, tuple[int, ...]()
        sizes, own = dict(zip(names, shape, strict=False)), tuple(tensor.shape)
        if isinstance(tensor, WrapperTensor):
            state = state_of(tensor)
            grid = state.place.grid
            with overlooking([tensor]):
                check_call(_NAME, [(key, tensor)], state.place, [0])
            fits = sizes.items() <= grid.sizes.items() and state.view is not View.GLOBAL
            if names and fits and own == shape[len(names) :]:
                axes, own = grid.axes(names), shape
        if not has_memory(tensor):
            self._problems.append(f"{key} has no memory. Call regent.parallelize first.")
        elif own != shape and names:
            self._problems.append(
                f"{key} was saved as a per-rank {list(shape[len(names) :])} that varies over "
                f"{sizes}. It fits only such a tensor, or their stack, which is {list(shape)}."
            )
        elif own != shape:
            self._problems.append(f"wrong shape: {key} is {list(own)} and was saved {list(shape)}.")
        fills.append(_Fill(tensor, key, stored, axes))
        return tensor

    # Writing

    def carry_out(self, verify: bool) -> None:
        """With `verify`, what goes into the script's own tensors is first read and checked."""
        if verify:
            _fill(self._in_place, write=False)
        _fill(self._fresh)
        with contextlib.ExitStack() as undo:
            for target, content in self._objects:
                undo.callback(_restore, target, copy.deepcopy(target.state_dict()))
                target.load_state_dict(content)
            _fill(self._in_place)
            undo.pop_all()
        for finish in self._last:
            finish()
        if self._saved.random is not None:
            rng_state.install(self._saved.random, self.places)


def _hold_the_same(first: _Fill, second: _Fill) -> bool:
    """What was saved tied is stored once. Anything else is compared a chunk at a time."""

    def part(fill: _Fill, chunk: chunks.Chunk) -> torch.Tensor:
        values = payload.plain_empty(chunk.sizes, fill.stored.form.dtype)
        runs = [[(0, *span)] for span in zip(chunk.offsets, chunk.sizes, strict=True)]
        chunks.read_into(values, fill.key, fill.stored, runs)
        return values

    def address(chunk: chunks.Chunk) -> object:
        return id(chunk.where) if isinstance(chunk.where, AtHand) else chunk

    if [*map(address, first.stored.chunks)] == [*map(address, second.stored.chunks)]:
        return True
    pairs = ((part(first, chunk), part(second, chunk)) for chunk in first.stored.chunks)
    is_alike = first.stored.form.shape == second.stored.form.shape
    return is_alike and are_identical(pairs, first.tensor.dtype)


def _restore(target: Any, content: Any) -> None:
    with contextlib.suppress(Exception):  # The error that called for this is the one to report.
        target.load_state_dict(content)


def _fill(fills: Sequence[_Fill], write: bool = True) -> None:
    groups: dict[tuple[Place, bool, tuple[int, ...]], list[_Fill]] = {}
    for fill in fills:
        tensor, key, stored, axes = fill
        is_remote, runs = isinstance(tensor, WrapperTensor), chunks.whole_runs(stored.form.shape)
        if is_remote and not any(isinstance(chunk.where, AtHand) for chunk in stored.chunks):
            state = state_of(tensor)
            groups.setdefault((state.place, state.view is View.PER_RANK, axes), []).append(fill)
        elif is_remote and write:
            chunks.read_into(whole := payload.plain_empty(*stored.form[:2]), key, stored, runs)
            tensor.copy_(whole)
        else:
            _read(tensor if write else None, key, stored, runs)
    for (place, _, axes), group in groups.items():
        for fill in group if write else ():
            fill.tensor.zero_()  # Only a whole overwrite revives a tensor that a failure spoiled.
        jobs = [
            (tensor if write else None, key, stored, stacked(sharding_of(tensor), axes))
            for tensor, key, stored, _ in group
        ]
        arguments = (Mesh._of(place), jobs)
        request = Request(_NAME, _read_pieces, arguments, {}, place, False, takes_global=True)
        read = functools.partial(
            request.observe, place.joined([], axes), range(len(request.tensors))
        )
        engine_of(place).fill(read)


def _read(piece: torch.Tensor | None, key: str, stored: StoredTensor, runs: chunks.Runs) -> None:
    if piece is not None:
        return chunks.read_into(piece[(None,) * (len(runs) - piece.dim())], key, stored, runs)
    for _ in chunks.parts(key, stored, runs):
        pass


def _read_pieces(
    mesh: LocalMesh, jobs: Sequence[tuple[torch.Tensor | None, str, StoredTensor, Sharding]]
) -> None:
    point = tuple(mesh.ranks.values())
    for piece, key, stored, sharding in jobs:
        if not any(point[axis] for axis in sharding.partial_axes):
            runs = [list(sharding.runs(dim, point)) for dim in range(len(sharding.cuts))]
            _read(piece, key, stored, runs)
