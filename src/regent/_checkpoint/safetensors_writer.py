"""Write safetensors files a few rows at a time, so that the controller holds no whole tensor."""

from __future__ import annotations

import functools
import io
import json
import math
import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

from regent._checkpoint import disk
from regent._checkpoint.chunks import CheckpointError
from regent._checkpoint.live_tensors import source_of
from regent._checkpoint.safetensors_files import DTYPE_NAMES
from regent._checkpoint.saving import skips_saving
from regent._common.boxes import blocks, whole_runs
from regent._common.imports import when_imported
from regent._parallel.deferred.tensor import DeferredTensor
from regent._parallel.sources import TensorSource, read_box
from regent._rpc import payload
from regent._tensor.tensor import WrapperTensor
from regent._torch import patches

#: The most elements that are in memory at a time.
_SLAB_ELEMENTS = 1 << 20
_Metadata = Mapping[str, str] | None


class Entry(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    #: Called when its turn comes, since a source may keep what it has computed.
    open: Callable[[], TensorSource]


def entries_of(tensors: Mapping[str, torch.Tensor]) -> dict[str, Entry]:
    for key, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
            raise ValueError(f"{key} is not a dense tensor, which is all that safetensors stores")
    return {
        key: Entry(tuple(tensor.shape), tensor.dtype, functools.partial(source_of, key, tensor))
        for key, tensor in tensors.items()
    }


def write_file(file: Path, entries: Mapping[str, Entry], metadata: _Metadata) -> None:
    """A failure leaves an earlier file as it was."""
    with tempfile.TemporaryDirectory(prefix=".regent-export-", dir=file.parent) as scratch:
        with open(draft := Path(scratch, file.name), "wb") as stream:
            _write(stream, entries, metadata)
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(draft, file)


def _write(stream: BinaryIO, entries: Mapping[str, Entry], metadata: _Metadata) -> None:
    if not all(isinstance(text, str) for pair in (metadata or {}).items() for text in pair):
        raise TypeError(f"metadata must map strings to strings, got {metadata!r}")
    # The widest first, so that every tensor is aligned.
    entries = dict(sorted(entries.items(), key=lambda pair: -pair[1].dtype.itemsize))
    header: dict[str, object] = {} if metadata is None else {"__metadata__": metadata}
    end = 0
    for key, (shape, dtype, _) in entries.items():
        if dtype not in DTYPE_NAMES:
            raise CheckpointError(f"{key} is {dtype}, which safetensors lacks")
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[key] = {"dtype": DTYPE_NAMES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    stream.write(len(text).to_bytes(8, "little") + text)
    with disk.on_the_controller():
        for shape, dtype, open_source in entries.values():
            source = open_source()
            for _, box in blocks(shape, whole_runs(shape), _SLAB_ELEMENTS):
                stream.write(payload.elements(read_box(source, box, dtype))[1])


def _lacks_memory(tensors: object) -> bool:
    values = tensors.values() if isinstance(tensors, dict) else ()
    return any(isinstance(value, WrapperTensor | DeferredTensor) for value in values)


def _save_file(
    original: Callable[..., object], tensors: Any, filename: Any, metadata: _Metadata = None
) -> None:
    if not _lacks_memory(tensors):
        original(tensors, filename, metadata)
    elif not skips_saving(tensors, filename):
        write_file(Path(filename), entries_of(tensors), metadata)


def _save(original: Callable[..., object], tensors: Any, metadata: _Metadata = None) -> object:
    if not _lacks_memory(tensors):
        return original(tensors, metadata)
    _write(stream := io.BytesIO(), entries_of(tensors), metadata)
    return stream.getvalue()


def install() -> None:
    """The library's own savers read a tensor's memory by its address."""

    def patch(module: Any) -> None:
        patches.around_function(module.save_file, lambda f: functools.partial(_save_file, f))
        patches.around_function(module.save, lambda f: functools.partial(_save, f))

    when_imported("safetensors.torch", patch)
