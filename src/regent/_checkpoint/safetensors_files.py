"""Find the tensors in safetensors files, and read slices of them."""

from __future__ import annotations

import functools
import json
import os
import re
import socket
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from regent._checkpoint import chunks
from regent._checkpoint.chunks import abbreviate
from regent._common.boxes import Box, blocks, whole_runs
from regent._common.machine import this_host
from regent._common.roles import on_a_worker
from regent._parallel.deferred.tensor import DeferredTensor, from_source
from regent._parallel.sources import ChunkReader

DTYPE_NAMES = {
    torch.bool: "BOOL",
    torch.bfloat16: "BF16",
    torch.complex64: "C64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float8_e8m0fnu: "F8_E8M0",
    **{getattr(torch, f"float{bits}"): f"F{bits}" for bits in (16, 32, 64)},
    **{getattr(torch, f"int{bits}"): f"I{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): f"U{bits}" for bits in (8, 16, 32, 64)},
}
_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}


class _Version(NamedTuple):
    """What changes when a file is rewritten. It holds for one host, as others may have copies."""

    host: str
    size: int
    modified: int

    @staticmethod
    def of(file: str) -> _Version:
        status = os.stat(file)
        return _Version(this_host(), status.st_size, status.st_mtime_ns)


class StoredWeight(NamedTuple):
    """A `TensorSource` in a safetensors file."""

    file: str
    key: str
    shape: tuple[int, ...]
    #: In the words of safetensors, such as ``"BF16"``.
    dtype: str
    #: Of the file, when its header was read.
    version: _Version

    @property
    def is_quantised(self) -> bool:
        is_narrow = re.fullmatch(r"F[468](_.*)?|[IU]8|[IU]32", self.dtype)
        return bool(is_narrow) and len(self.shape) > 1

    def deferred(self) -> DeferredTensor:
        if self.dtype not in _DTYPES:
            raise ValueError(f"{self.key} in {self.file} is {self.dtype}, which cannot be loaded")
        return from_source(self, _DTYPES[self.dtype])

    def readers(self) -> Iterator[tuple[Box, ChunkReader]]:
        is_here = self.version.host == this_host() and os.path.isfile(self.file)
        if is_here and _Version.of(self.file) != self.version:
            raise ValueError(
                f"{self.file} has changed since it was opened, and {self.key} had not been read. "
                "Load it again, and place the model before anything overwrites its files."
            )
        for _, chunk in blocks(self.shape, whole_runs(self.shape), chunks.CHUNK_ELEMENTS):
            yield chunk, functools.partial(self._read, [span.start for span in chunk])

    def _read(self, offsets: Sequence[int], boxes: Sequence[Box]) -> Iterator[torch.Tensor]:
        """Mapped pages stay in memory until the file is closed, so each chunk opens it anew."""
        with _open(self.file) as opened:
            stored = opened.get_slice(self.key)
            if tuple(stored.get_shape()) != self.shape:
                raise ValueError(f"{self.file} changed while it was being loaded")
            for box in boxes:
                spans = [slice(o + s.start, o + s.stop) for o, s in zip(offsets, box, strict=True)]
                yield stored[tuple(spans)] if spans else opened.get_tensor(self.key)


def _open(file: str) -> Any:
    try:
        import safetensors
    except ImportError as error:
        raise ImportError(
            "load_weights needs the safetensors package: pip install 'torchregent[safetensors]'"
        ) from error
    if not os.path.isfile(file):
        hint = f" on {socket.gethostname()}. Every host must see it there, as on a shared disk."
        raise FileNotFoundError(f"there is no file {file}{hint * on_a_worker()}")
    try:
        return safetensors.safe_open(file, framework="pt")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{file} is truncated, or is not a safetensors file: {error}") from None


def _header(file: Path) -> dict[str, StoredWeight]:
    with _open(str(file)) as opened:
        keys, version = opened.keys(), _Version.of(str(file))
        slices = {key: opened.get_slice(key) for key in keys}
        return {
            key: StoredWeight(str(file), key, tuple(each.get_shape()), each.get_dtype(), version)
            for key, each in slices.items()
        }


def _choose(folder: Path) -> Path:
    for pattern in ("model.safetensors", "*.safetensors.index.json", "*.safetensors"):
        found = sorted(file for file in folder.iterdir() if file.match(pattern))
        if len(found) == 1:
            return found[0]
        if found:
            names = abbreviate([file.name for file in found])
            raise ValueError(f"{folder} has {names}, and no one index of them. Name the file.")
    raise FileNotFoundError(f"{folder} has no .safetensors file")


def read_headers(path: Path) -> dict[str, StoredWeight]:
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


def check_readable(files: Sequence[str]) -> None:
    for file in files:
        with _open(file):
            pass
