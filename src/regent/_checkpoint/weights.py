"""Load safetensors files into a module, with each worker reading only what it holds.

The controller reads headers alone, and checks them all before anything is written. Only if a tied
weight is stored twice does it read values, to compare them.
"""

from __future__ import annotations

import functools
import itertools
import json
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from regent._checkpoint.weight_matching import StoredWeight, Unmatched, has_memory, match, some
from regent._ir.calls import LocalMesh
from regent._ir.layout import Point, Sharding
from regent._ir.types import View
from regent._launch.engine import engine_of
from regent._tensor.activation import Activation
from regent._tensor.calls import Request
from regent._tensor.checks import check_call
from regent._tensor.mesh import Mesh
from regent._tensor.places import Place
from regent._tensor.tensor import WrapperTensor, sharding_of, state_of
from regent._tensor.uninitialised import overlooking

_NAME = "load_weights"
#: Roughly how many elements of a file a reader has in memory at a time.
BLOCK_ELEMENTS = 1 << 22


def load_weights(module: nn.Module, path: str | os.PathLike[str], strict: bool = True) -> Unmatched:
    """Fill the parameters and buffers of `module` from safetensors files, and wait for that.

    Values are converted to the module's dtypes. A tied weight may be stored under any one of its
    names, and a Hugging Face model's ``base_model_prefix`` may be present or absent.

    Args:
        path: A file, an index of several, or a folder that has either. The workers must see it
            at the same absolute path.
        strict: Whether missing and unexpected names are errors. Wrong shapes always are, and so
            are different values for one tied weight, and quantisation scales that have no place.

    Returns:
        The names that were skipped, as ``missing_keys`` and ``unexpected_keys``.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"{_NAME} takes an nn.Module, got {type(module).__name__}")
    with torch.no_grad(), Activation(None):
        found = _catalogue(Path(path).expanduser().absolute())
        loads = match(module, found, strict, path, _contents)
    plain: list[tuple[torch.Tensor, StoredWeight]] = []
    groups: dict[tuple[Place, bool], list[tuple[Any, StoredWeight]]] = {}
    for tensor, stored in loads.pairs:
        if isinstance(tensor, WrapperTensor):
            state = state_of(tensor)
            group = groups.setdefault((state.place, state.view is View.PER_RANK), [])
            group.append((tensor, stored))
        elif not has_memory(tensor):
            raise ValueError(
                f"{stored.key} would go to a tensor that has no memory. "
                "Call regent.parallelize first."
            )
        else:
            plain.append((tensor, stored))
    with torch.no_grad(), Activation(None):
        for (place, _), group in groups.items():
            with overlooking(tensor for tensor, _ in group):
                check_call(_NAME, [(s.key, t) for t, s in group], place, range(len(group)))
            files = sorted({stored.file for _, stored in group})
            probe = Request(_NAME, _probe, (files,), {}, place, random=False)
            engine_of(place).fill(functools.partial(probe.observe, place.constant))
        for (place, _), group in groups.items():
            _load_on(place, group)
        for tensor, stored in plain:
            _read(tensor, stored, Sharding.replicated((), stored.shape), ())
        if loads.derived:
            module.load_state_dict(loads.derived, strict=False)
    return loads.unmatched


def _load_on(place: Place, group: Sequence[tuple[WrapperTensor, StoredWeight]]) -> None:
    for tensor, _ in group:
        tensor.zero_()  # Only a whole overwrite revives a tensor that an earlier failure spoiled.
    jobs = [(tensor, stored, sharding_of(tensor)) for tensor, stored in group]
    arguments = (Mesh._of(place), jobs)
    request = Request(_NAME, _read_pieces, arguments, {}, place, random=False, takes_global=True)
    engine_of(place).fill(lambda: request.observe(place.constant, range(len(jobs))))


# What the files hold


def _open(file: str) -> Any:
    try:
        import safetensors
    except ImportError as error:
        raise ImportError(
            f"{_NAME} needs the safetensors package: pip install 'torchregent[safetensors]'"
        ) from error
    if not os.path.isfile(file):
        raise FileNotFoundError(f"there is no file {file}")
    try:
        return safetensors.safe_open(file, framework="pt")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{file} is truncated, or is not a safetensors file: {error}") from None


def _header(file: Path) -> dict[str, StoredWeight]:
    with _open(str(file)) as opened:
        keys = opened.keys()
        slices = {key: opened.get_slice(key) for key in keys}
        return {
            key: StoredWeight(str(file), key, tuple(each.get_shape()), each.get_dtype())
            for key, each in slices.items()
        }


def _contents(stored: StoredWeight) -> Iterator[torch.Tensor]:
    for boxes in blocks(Sharding.replicated((), stored.shape), ()):
        with _open(stored.file) as opened:
            for _, box in boxes:
                yield opened.get_slice(stored.key)[box] if box else opened.get_tensor(stored.key)


def _choose(folder: Path) -> Path:
    for pattern in ("model.safetensors", "*.safetensors.index.json", "*.safetensors"):
        found = sorted(file for file in folder.iterdir() if file.match(pattern))
        if len(found) == 1:
            return found[0]
        if found:
            names = some([file.name for file in found])
            raise ValueError(f"{folder} has {names}, and no one index of them. Name the file.")
    raise FileNotFoundError(f"{folder} has no .safetensors file")


def _catalogue(path: Path) -> dict[str, StoredWeight]:
    path = _choose(path) if path.is_dir() else path
    if path.suffix != ".json":
        return _header(path)
    try:
        files = {k: path.parent / v for k, v in json.loads(path.read_bytes())["weight_map"].items()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{path} is not an index, whose 'weight_map' gives each tensor's file: {error!r}"
        ) from None
    headers = {file: _header(file) for file in dict.fromkeys(files.values())}
    for key, file in files.items():
        if key not in headers[file]:
            raise ValueError(f"{path} says that {key} is in {file.name}, and it is not")
    found = {key: headers[file][key] for key, file in files.items()}
    for stored in (stored for header in headers.values() for stored in header.values()):
        first = found.setdefault(stored.key, stored)
        if first is not stored and stored.key not in files:
            raise ValueError(
                f"{stored.key} is in {first.file} and in {stored.file}. Name one in {path}."
            )
    return found


# On the workers


def _probe(files: Sequence[str]) -> None:
    for file in files:
        with _open(file):
            pass


def _read_pieces(
    mesh: LocalMesh, jobs: Sequence[tuple[torch.Tensor, StoredWeight, Sharding]]
) -> None:
    point = tuple(mesh.ranks.values())
    for piece, stored, sharding in jobs:
        if not any(point[axis] for axis in sharding.partial_axes):
            _read(piece, stored, sharding, point)


def _read(piece: torch.Tensor, stored: StoredWeight, sharding: Sharding, point: Point) -> None:
    """Mapped pages stay in memory until the file is closed, so each block opens it anew."""
    for boxes in blocks(sharding, point):
        with _open(stored.file) as opened:
            source = opened.get_slice(stored.key)
            if tuple(source.get_shape()) != stored.shape:
                raise ValueError(f"{stored.file} changed while it was being loaded")
            for here, there in boxes:
                piece[here].copy_(source[there] if there else opened.get_tensor(stored.key))
            del source


Box = tuple[slice, ...]


def blocks(sharding: Sharding, point: Point) -> Iterator[list[tuple[Box, Box]]]:
    """Lists of ``(where in the piece, where in the whole)`` that together cover the piece."""
    shape = sharding.shape
    if 0 in sharding.local_shape(point):
        return
    if not shape:
        yield [((), ())]
        return
    # A block is one index of each dimension before `cut`, and as many of `cut` as fit.
    cut = next(dim for dim in range(len(shape)) if math.prod(shape[dim + 1 :]) <= BLOCK_ELEMENTS)
    limits = [*[1] * cut, BLOCK_ELEMENTS // math.prod(shape[cut + 1 :]), *shape[cut + 1 :]]
    runs = [list(_runs(sharding, dim, point, limit)) for dim, limit in enumerate(limits)]
    for outer in itertools.product(*runs[: cut + 1]):
        boxes = (outer + inner for inner in itertools.product(*runs[cut + 1 :]))
        yield [(tuple(run[0] for run in box), tuple(run[1] for run in box)) for box in boxes]


def _runs(sharding: Sharding, dim: int, point: Point, limit: int) -> Iterator[tuple[slice, slice]]:
    for here, there, size in sharding.runs(dim, point):
        for start in range(0, size, limit):
            stop = min(start + limit, size)
            yield slice(here + start, here + stop), slice(there + start, there + stop)
