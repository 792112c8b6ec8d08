"""Pack and pad sequences.

Packing interleaves the sequences step by step, so no sharding gives each rank the rows of its own.
The packed form of a split batch is therefore left pending, beside the padded form. Padding it
again, as a recurrent layer does, takes that and moves nothing. Any other use fills it in.

Each operator is the other's backward, so gradients travel in the same way.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from regent import _torch
from regent._ir.layout import Factor, Sharding, join
from regent._session import captures
from regent._spmd.adapters import SelfTypedFunction
from regent._tensor.layers.rows import on_controller, scatter_partial, sharding_axes
from regent._tensor.pending import defer, ready
from regent._tensor.sharded import explain
from regent._tensor.sharded.redistribution import allocate, assign
from regent._tensor.tensor import WrapperTensor, place_of
from regent._torch import Op
from regent._torch.device import is_on_gpu

aten = torch.ops.aten
_REASON = "a packed sequence"


def _occupied(batch_sizes: Tensor) -> Tensor:
    """``[time, batch]``: where a sequence has not ended. Packing keeps these, in order."""
    with _torch.no_dispatch():
        return torch.arange(int(batch_sizes[0]), device="cpu") < batch_sizes[:, None]


def lengths_of(batch_sizes: Tensor) -> Tensor:
    return _occupied(batch_sizes).sum(0)


def _pad_with(padded: Tensor, occupied: Tensor, value: float) -> Tensor:
    empty = (~occupied).view(*occupied.shape, *[1] * (padded.dim() - 2))
    return padded.masked_fill(_beside(padded, empty), value)


def _beside(tensor: Tensor, plain: Tensor) -> Tensor:
    if not is_on_gpu(tensor):
        return plain
    return tensor.new_empty(plain.shape, dtype=plain.dtype).copy_(plain)


@dataclass
class _Unpacked:
    """What a pending packed tensor stands for."""

    padded: Tensor
    occupied: Tensor

    def rows(self) -> Any:
        return self.padded[self.occupied.nonzero(as_tuple=True)]

    def __call__(self, data: WrapperTensor) -> None:
        explain.permit(f"communication here: the rows of {_REASON} come from every rank", ())
        with torch.no_grad():
            rows = self.rows()
        ready(data._ref.storage)
        assign(data, rows, _REASON, notify=False)


def pack(padded: Any, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    """``_pack_padded_sequence``, beneath autograd. The batch sizes stay on the controller."""
    padded, lengths = padded.transpose(0, 1) if batch_first else padded, on_controller(lengths)
    with _torch.no_dispatch():  # PyTorch checks the lengths, on a batch with no features.
        blank = torch.empty(padded.shape[:2], dtype=torch.bool, device="cpu")
        kept, batch_sizes = aten._pack_padded_sequence(blank, lengths, False)
    if len(batch_sizes) > len(padded):
        raise RuntimeError(f"a length of {len(batch_sizes)} exceeds the {len(padded)} steps given")
    occupied, axes = _occupied(batch_sizes), sharding_axes(padded, 1)
    if not axes or captures.current():
        return scatter_partial(_Unpacked(padded, occupied).rows(), 0, axes, _REASON), batch_sizes
    padded = _pad_with(padded[: len(occupied)], occupied, 0)
    place, spec = place_of(padded), padded._ref.spec.with_shape((len(kept), *padded.shape[2:]))
    cut = join([Factor(len(kept), tuple(axes))], place.grid.shape)
    sharding = Sharding.replicated(place.grid.shape, spec.shape).with_cut(0, cut)
    data = allocate(place, spec.with_sharding(sharding))
    defer(data._ref.storage, _Unpacked(padded, occupied))
    return data, batch_sizes


class _Pad(SelfTypedFunction):
    @staticmethod
    def forward(ctx: Any, data: WrapperTensor, batch_sizes: Tensor) -> Tensor:
        occupied = _occupied(batch_sizes)
        ctx.lengths, pending = occupied.sum(0), data._ref.storage.prepare
        if isinstance(pending, _Unpacked) and torch.equal(pending.occupied, occupied):
            return pending.padded.clone()
        positions = occupied.flatten().cumsum(0).view_as(occupied) - 1
        return _pad_with(
            scatter_partial(data[positions], 1, sharding_axes(data, 0), _REASON), occupied, 0
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> object:
        return aten._pack_padded_sequence(grad, ctx.lengths, False)[0], None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return _Pad.apply(tangent, lengths_of(ctx.lengths))  # The two are each other's transpose.


def pad(
    data: Tensor, batch_sizes: Tensor, batch_first: bool, value: float, total_length: int
) -> tuple[Tensor, Tensor]:
    """``_pad_packed_sequence``."""
    batch_sizes = on_controller(batch_sizes)
    if not isinstance(data, WrapperTensor):
        arguments = (data, batch_sizes, batch_first, value, total_length)
        return _torch.decompose(aten._pad_packed_sequence.default, arguments, {})
    if 0 < total_length < len(batch_sizes):
        raise RuntimeError(
            f"total_length is {total_length}, and the longest sequence has {len(batch_sizes)} steps"
        )
    if len(data) != int(batch_sizes.sum()):
        raise RuntimeError(
            f"the batch sizes add up to {batch_sizes.sum()}, not to {len(data)} rows"
        )
    padded = _Pad.apply(data, batch_sizes)
    if value != 0:
        padded = _pad_with(padded, _occupied(batch_sizes), value)
    if (spare := total_length - len(padded)) > 0:
        padded = aten.constant_pad_nd(padded, [0, 0] * (padded.dim() - 1) + [0, spare], value)
    return padded.transpose(0, 1) if batch_first else padded, lengths_of(batch_sizes)


def _pack_backward(
    grad: Tensor, shape: list[int], batch_sizes: Tensor, batch_first: bool
) -> Tensor:
    if not isinstance(grad, WrapperTensor):
        arguments = (grad, shape, on_controller(batch_sizes), batch_first)
        return _torch.decompose(aten._pack_padded_sequence_backward.default, arguments, {})
    return pad(grad, batch_sizes, batch_first, 0, shape[batch_first])[0]


FORMULAS: dict[Op, Callable[..., object]] = {
    aten._pad_packed_sequence.default: pad,
    aten._pack_padded_sequence_backward.default: _pack_backward,
}
