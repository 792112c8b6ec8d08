"""Turn tensors, and values that hold them, into bytes and back."""

from __future__ import annotations

import copyreg
import ctypes
import io
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from regent._ir.specs import CPU, Spec
from regent._rpc.buffers import MAPPED_BYTES
from regent._rpc.pickling import CodePickler, by_name
from regent._torch import no_dispatch


class Payload(NamedTuple):
    """A tensor's elements, and the dense layout that they are in."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device_type: str
    strides: tuple[int, ...]
    data: bytes

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, self.strides, self.dtype, torch.device(self.device_type))


def elements(tensor: torch.Tensor) -> tuple[tuple[int, ...], bytes]:
    """Dense strides, and the tensor's values laid out by them."""
    if not tensor.is_cpu or tensor.is_conj() or tensor.is_neg() or not tensor.is_contiguous():
        tensor = torch.empty_like(tensor, device=CPU).copy_(tensor.detach())
    # Autograd's stand-in for a gradient of zeros has no memory behind it.
    address, size = tensor.data_ptr(), tensor.nbytes
    data = bytes((ctypes.c_char * size).from_address(address)) if address else bytes(size)
    return tensor.stride(), data


def pack(tensor: torch.Tensor) -> Payload:
    return Payload(tuple(tensor.shape), tensor.dtype, tensor.device.type, *elements(tensor))


def unpack(payload: tuple[Any, ...]) -> torch.Tensor:
    """The tensor, on the CPU, from the fields of a `Payload`."""
    shape, dtype, _, strides, data = payload
    with no_dispatch():
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device=CPU)
    if len(data) != tensor.nbytes:
        raise RuntimeError(f"got {len(data)} bytes for a tensor of shape {list(shape)} and {dtype}")
    ctypes.memmove(tensor.data_ptr(), data, len(data))
    return tensor


class _Pickler(CodePickler):
    def __init__(self, file: io.BytesIO, reference: Callable[[Any], Any]) -> None:
        self._reference = reference
        super().__init__(file, pickle.HIGHEST_PROTOCOL)

    def persistent_id(self, obj: Any) -> Any:
        return self._reference(obj)


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, resolve: Callable[[Any], Any]) -> None:
        self._resolve = resolve
        super().__init__(io.BytesIO(data))

    def persistent_load(self, reference: Any) -> Any:
        return self._resolve(reference)


def dumps(value: Any, reference: Callable[[Any], Any]) -> bytes:
    """Pickle `value`, putting ``reference(x)`` in place of each object for which it is not None."""
    buffer = io.BytesIO()
    _Pickler(buffer, reference).dump(value)
    return buffer.getvalue()


def loads(data: bytes, resolve: Callable[[Any], Any]) -> Any:
    return _Unpickler(data, resolve).load()


def _is_ordinary(tensor: torch.Tensor) -> bool:
    exotic = tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested
    return type(tensor) is torch.Tensor and not (exotic or tensor.is_meta)


def split_tensors(value: Any, only_ordinary: bool = False) -> tuple[bytes, list[torch.Tensor]]:
    """Pickle `value` without its tensors, wherever they are. Each is listed once.

    With `only_ordinary`, parameters, sparse tensors and the like pickle in their own way,
    and the tensors that they are made of are listed.
    """
    found: dict[int, tuple[int, torch.Tensor]] = {}

    def reference(item: Any) -> int | None:
        if isinstance(item, torch.Tensor) and (not only_ordinary or _is_ordinary(item)):
            return found.setdefault(id(item), (len(found), item))[0]
        return None

    return dumps(value, reference), [tensor for _, tensor in found.values()]


@dataclass(frozen=True)
class _Gap:
    """Where a skeleton's n-th tensor goes."""

    position: int


def same_skeleton(a: bytes, b: bytes) -> bool:
    """Equal values can pickle differently: bytes show which strings are one object, for one."""
    try:
        return a == b or bool(loads(a, _Gap) == loads(b, _Gap))
    except Exception:
        return False


def plain_empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """On this process's CPU, whichever mesh is active."""
    with no_dispatch():
        return torch.empty(tuple(shape), dtype=dtype, device=CPU)


def plain_zeros(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    with no_dispatch():
        return plain_empty(shape, dtype).zero_()


def settled_copies(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Copies that another thread may use at once, whatever its CUDA stream."""
    copies = [tensor.detach().clone() for tensor in tensors]
    if any(tensor.is_cuda for tensor in tensors):
        torch.cuda.current_stream().synchronize()
    return copies


def reduce_to_buffer(tensor: torch.Tensor) -> Any:
    """Pickle a tensor's own elements, not its whole storage, as an out-of-band buffer."""
    if not _is_ordinary(tensor):
        return NotImplemented
    with no_dispatch():
        data = tensor.detach()
        if not data.is_cpu or data.is_conj() or data.is_neg() or not data.is_contiguous():
            data = torch.empty_like(data, device=CPU).copy_(data)
    address, size = data.data_ptr(), data.nbytes
    memory: Any = (ctypes.c_char * size).from_address(address) if address else bytearray(size)
    if address:
        memory.owner = data
    layout = (tuple(data.shape), data.stride(), data.dtype)
    extras = (tensor.is_cuda, tensor.requires_grad)
    return _from_buffer, (pickle.PickleBuffer(memory), *layout, *extras)


def _from_buffer(
    memory: Any,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: torch.dtype,
    was_on_gpu: bool,
    requires_grad: bool,
) -> torch.Tensor:
    with no_dispatch():
        if len(memory) >= MAPPED_BYTES:
            storage = torch.frombuffer(memory, dtype=dtype).untyped_storage()
            tensor = Spec(shape, strides, dtype, CPU).view_of(storage)
        else:  # A copy, so that keeping a small tensor does not keep the whole message.
            tensor = torch.empty_strided(shape, strides, dtype=dtype, device=CPU)
            if size := len(memory):
                memoryview((ctypes.c_char * size).from_address(tensor.data_ptr())).cast("B")[:] = (
                    memory
                )
        if was_on_gpu and torch.cuda.is_available():
            tensor = tensor.cuda()
    return tensor.requires_grad_(requires_grad)


class _PlainPickler(pickle.Pickler):
    dispatch_table = {**copyreg.dispatch_table, torch.memory_format: by_name}


def dump_plain(value: Any) -> bytes:
    """Pickle data that holds no code of the script's."""
    _PlainPickler(buffer := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
    return buffer.getvalue()
