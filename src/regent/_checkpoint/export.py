"""Write a model's weights as one safetensors file, a few rows at a time."""

from __future__ import annotations

import contextlib
import json
import math
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import torch
from torch import nn

from regent._checkpoint import chunks, disk, folders, index
from regent._checkpoint.chunks import CheckpointError, SavedState, StoredTensor
from regent._checkpoint.records import writing
from regent._checkpoint.saving import skips_saving
from regent._common.boxes import blocks, whole_runs
from regent._rpc import payload
from regent._sharding.placements import nearest

#: The most elements that are in memory at a time.
_SLAB_ELEMENTS = 1 << 24
_DTYPES = {
    torch.bool: "BOOL",
    torch.bfloat16: "BF16",
    torch.complex64: "C64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    **{getattr(torch, f"float{bits}"): f"F{bits}" for bits in (16, 32, 64)},
    **{getattr(torch, f"int{bits}"): f"I{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): f"U{bits}" for bits in (8, 16, 32, 64)},
}


def export(
    source: nn.Module | str | os.PathLike[str], path: str | os.PathLike[str], name: str = "model"
) -> None:
    """Write the weights of a module, or of the one saved as `name` in a checkpoint, to safetensors.

    A tied weight is stored once, under its first name. No process holds the whole model.

    Args:
        path: A file that ends in ``.safetensors``, or else a folder. That gets
            ``model.safetensors`` and, from a Hugging Face model, its ``config.json``.
    """
    if skips_saving(source, path):
        return
    target = Path(path).expanduser().absolute()
    is_file = target.suffix == ".safetensors"
    file = target if is_file else target / "model.safetensors"
    with disk.on_the_controller(), contextlib.ExitStack() as stack:
        if not isinstance(source, nn.Module):
            saved = index.read(disk.folder_after_saves(source))[0]
        stack.enter_context(writing(file))
        folders.make(file.parent)
        with tempfile.TemporaryDirectory(prefix=".regent-export-", dir=file.parent) as scratch:
            if isinstance(source, nn.Module):
                weights = {k: v for k, v in source.state_dict().items() if torch.is_tensor(v)}
                disk.save(scratch, **{name: weights})
                saved = index.read(Path(scratch))[0]
            with open(draft := Path(scratch, file.name), "wb") as stream:
                _write(stream, _weights(saved, name))
                stream.flush()
                os.fsync(stream.fileno())
            os.replace(draft, file)
        if not is_file and hasattr(config := getattr(source, "config", None), "save_pretrained"):
            config.save_pretrained(target)  # type: ignore[union-attr]
        folders.sync(file.parent)


def _weights(saved: SavedState, name: str) -> dict[str, StoredTensor]:
    if not isinstance(tree := saved.trees.get(name), Mapping):
        hint = nearest(name, list(saved.trees))
        raise CheckpointError(f"{saved.title} has no module named {name}.{hint}")
    distinct: dict[object, tuple[str, StoredTensor]] = {}
    for label, key in tree.items():
        if isinstance(key, str) and (stored := saved.tensors.get(key)) is not None:
            if stored.dtype not in _DTYPES:
                raise CheckpointError(f"{key} is {stored.dtype}, which safetensors lacks")
            distinct.setdefault(tuple(stored.chunks) or key, (str(label), stored))
    # The widest first, so that every tensor is aligned.
    return dict(sorted(distinct.values(), key=lambda pair: -pair[1].dtype.itemsize))


def _write(stream: BinaryIO, weights: Mapping[str, StoredTensor]) -> None:
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for key, (_, shape, dtype, *_) in weights.items():
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[key] = {"dtype": _DTYPES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    stream.write(len(text).to_bytes(8, "little") + text)
    for stored in weights.values():
        for _, box in blocks(stored.shape, whole_runs(stored.shape), _SLAB_ELEMENTS):
            stream.write(payload.elements(chunks.read_box(stored, box, stored.dtype))[1])
