"""Run a collective or a cast, forward and backward, on the ranks of a `AxisGroup`.

A dimension is cut into one row for each rank, the team works on rows, and rows are joined
again. So each kind of step is written once for V and ``S(i)``, in both settings.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from regent._spmd.settings import AxisGroup, Trusted
from regent._typecheck.conversions import EXCHANGE, FIRST, GATHER, KEEP, PICK, PLACE, SCATTER, SUM


class ShardLayout(NamedTuple):
    """How the ranks' pieces make up a whole."""

    dim: int = 0
    #: Whether they are stacked along a dimension that they lack, and not concatenated.
    stacked: bool = False
    #: The length of each, if they differ.
    sizes: tuple[int, ...] | None = None


class CollectiveStep(NamedTuple):
    action: str
    adjoint: str
    #: How the input is cut, and how the output is joined.
    cut: ShardLayout = ShardLayout()
    joined: ShardLayout = ShardLayout()
    op_dtype: torch.dtype | None = None
    out_dtype: torch.dtype | None = None
    backward_options: Mapping[str, Any] | None = None

    def backward(self, dtype: torch.dtype) -> CollectiveStep:
        """The step for the gradient of an input of `dtype`."""
        options = self.backward_options or {}
        dtypes = options.get("op_dtype"), options.get("out_dtype") or dtype
        deeper = options.get("backward_options")
        return CollectiveStep(self.adjoint, self.action, self.joined, self.cut, *dtypes, deeper)

    def dtypes(self, dtype: torch.dtype) -> tuple[torch.dtype, torch.dtype]:
        """The dtype that an input of `dtype` is processed in, and that of the result."""
        if self.op_dtype is not None:
            return self.op_dtype, self.out_dtype or self.op_dtype
        out = self.out_dtype or dtype
        narrows = self.action not in (SUM, SCATTER, PICK) and out.itemsize < dtype.itemsize
        return out if narrows else dtype, out

    def is_identity(self, dtype: torch.dtype) -> bool:
        return self.action == KEEP and self.dtypes(dtype) == (dtype, dtype)


def run(step: CollectiveStep, team: AxisGroup, tensor: Tensor) -> Tensor:
    """The result has memory of its own, unless the step `is_identity`."""
    if step.is_identity(tensor.dtype):
        return tensor
    working, out = step.dtypes(tensor.dtype)
    return _act(step, team, tensor.to(working)).to(out).detach()


def _act(step: CollectiveStep, team: AxisGroup, x: Tensor) -> Tensor:
    action, cut, joined = step.action, step.cut, step.joined
    if action == KEEP:
        return x
    if action == SUM:
        return team.sum(x)
    if action == FIRST:
        index = team.index(x)
        if isinstance(index, int):
            return torch.zeros_like(x) if index else x.clone()
        return x.masked_fill(index != 0, 0)
    if action == GATHER:
        return _join(team.gather(_padded(x, joined)), joined)
    if action == SCATTER:
        return _trimmed(team.scatter(_rows(x, cut, team.size)), cut, team)
    if action == PICK:
        return _pick(x, cut, team)
    if action == PLACE:
        own, index = _padded(x, joined), team.index(x)
        rows = own.new_zeros(team.size, *own.shape)
        if isinstance(index, int):
            rows[index] = own
        else:
            rows = rows.to(own.device).index_copy(0, index.view(1), own[None])
        return _join(rows, joined)
    assert action == EXCHANGE
    if cut.sizes is not None and joined.sizes is not None:
        return team.exchange_uneven(x, cut.sizes, joined.sizes)
    return _join(team.exchange(_rows(x, cut, team.size)), joined)


def _pick(x: Tensor, cut: ShardLayout, team: AxisGroup) -> Tensor:
    index = team.index(x)
    if not isinstance(index, int):
        return _rows(x, cut, team.size).index_select(0, index.view(1))[0]
    if cut.sizes is None:
        piece = _rows(x, cut, team.size)[index]
    else:
        piece = x.split(list(cut.sizes), cut.dim)[index]
    return piece.clone(memory_format=torch.contiguous_format)


def _rows(x: Tensor, cut: ShardLayout, count: int) -> Tensor:
    if cut.sizes is not None:
        return torch.stack([_padded(piece, cut) for piece in x.split(list(cut.sizes), cut.dim)])
    if not cut.stacked:
        x = x.unflatten(cut.dim, (count, x.shape[cut.dim] // count))
    return x.movedim(cut.dim, 0) if cut.dim else x


def _join(rows: Tensor, joined: ShardLayout) -> Tensor:
    dim = joined.dim
    if joined.sizes is not None:
        return torch.cat([rows[k].narrow(dim, 0, n) for k, n in enumerate(joined.sizes)], dim)
    whole = rows.movedim(0, dim).contiguous() if dim else rows
    return whole if joined.stacked else whole.flatten(dim, dim + 1)


def _padded(piece: Tensor, pieces: ShardLayout) -> Tensor:
    """Backends want equal pieces, so shorter ones travel with zeros after them."""
    if pieces.sizes is None:
        return piece
    spare = max(pieces.sizes) - piece.shape[pieces.dim]
    return torch.nn.functional.pad(piece, [0, 0] * (piece.dim() - 1 - pieces.dim) + [0, spare])


def _trimmed(piece: Tensor, cut: ShardLayout, team: AxisGroup) -> Tensor:
    if cut.sizes is None:
        return piece
    return piece.narrow(cut.dim, 0, cut.sizes[team.index(piece)]).contiguous()


class Stepper(NamedTuple):
    """Runs steps on one team, and keeps their results' types up to date."""

    team: AxisGroup
    #: ``run(step, team, tensor)``, with whatever the setting wants around it.
    run: Callable[[CollectiveStep, AxisGroup, Tensor], Tensor]


class Differentiable(Trusted):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, step: CollectiveStep, stepper: Stepper) -> Tensor:
        ctx.step, ctx.stepper = step.backward(tensor.dtype), stepper
        result = stepper.run(step, stepper.team, tensor)
        return tensor.view_as(tensor) if result is tensor else result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        if torch.is_grad_enabled() and grad.requires_grad:
            return Differentiable.apply(grad, ctx.step, ctx.stepper), None, None
        return ctx.stepper.run(ctx.step, ctx.stepper.team, grad), None, None
