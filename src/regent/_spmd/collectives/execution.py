"""Run a collective or a cast, forward and backward, on the ranks of an `AxisGroup`.

A dimension is cut into one row for each rank, the group works on rows, and rows are joined
again. So each step is written once for V and ``S(i)``, on plain and remote tensors.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from regent import _torch
from regent._spmd.adapters import SelfTypedFunction
from regent._spmd.axis_groups import AxisGroup, C10dAxisGroup
from regent._typecheck.conversions import EXCHANGE, FIRST, GATHER, KEEP, PICK, PLACE, SCATTER, SUM

_COMMUNICATING = (SUM, GATHER, SCATTER, EXCHANGE)


class ShardLayout(NamedTuple):
    """How the ranks' shards make up the full tensor."""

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
    async_op: bool = False
    backward_options: Mapping[str, Any] | None = None

    def backward(self, dtype: torch.dtype) -> CollectiveStep:
        """The step for the gradient of an input of `dtype`."""
        options = self.backward_options or {}
        options = {**options, "out_dtype": options.get("out_dtype") or dtype}
        return CollectiveStep(self.adjoint, self.action, self.joined, self.cut, **options)

    def dtypes(self, dtype: torch.dtype) -> tuple[torch.dtype, torch.dtype]:
        """The dtype that an input of `dtype` is processed in, and that of the result."""
        if self.op_dtype is not None:
            return self.op_dtype, self.out_dtype or self.op_dtype
        out = self.out_dtype or dtype
        narrows = self.action not in (SUM, SCATTER, PICK) and out.itemsize < dtype.itemsize
        return out if narrows else dtype, out

    def is_identity(self, dtype: torch.dtype) -> bool:
        return self.action == KEEP and self.dtypes(dtype) == (dtype, dtype)


def run(step: CollectiveStep, group: AxisGroup, tensor: Tensor) -> Tensor:
    """The result has memory of its own, unless the step `is_identity`."""
    if step.is_identity(tensor.dtype):
        return tensor
    working, out = step.dtypes(tensor.dtype)
    if step.async_op and step.action in _COMMUNICATING and isinstance(group, C10dAxisGroup):
        return _start(step, group, tensor, working, out)
    return _unpack(step, group, _act(step, group, tensor.to(working))).to(out).detach()


def _start(
    step: CollectiveStep, group: C10dAxisGroup, x: Tensor, working: torch.dtype, out: torch.dtype
) -> Tensor:
    """A compiler places its own waits, and another subclass cannot be wrapped."""
    if torch.compiler.is_compiling() or _torch.simulates_ranks():
        return run(step._replace(async_op=False), group, x)
    from regent._spmd.collectives.async_results import AsyncResult

    if type(x) not in (Tensor, torch.nn.Parameter, AsyncResult):
        return run(step._replace(async_op=False), group, x)
    # The script may write to `x` while it is being sent. A sum works on a copy anyway.
    started = group.asynchronous()
    received = _act(step, started, x.to(working, copy=step.action != SUM))

    def finish() -> Tensor:
        started.wait()
        return _unpack(step, group, received).to(out).detach()

    like = _unpack(step, group, torch.empty_like(received, device="meta")).to(out)
    return AsyncResult(like, received.device, finish)


def _act(step: CollectiveStep, group: AxisGroup, x: Tensor) -> Tensor:
    """All of the step up to its collective, whose result it does not read."""
    action, cut, joined = step.action, step.cut, step.joined
    if action == KEEP:
        return x
    if action == SUM:
        return group.all_reduce(x)
    if action == FIRST:
        index = group.rank(x)
        if isinstance(index, int):
            return torch.zeros_like(x) if index else x.clone()
        return x.masked_fill(index != 0, 0)
    if action == GATHER:
        return group.all_gather(_padded(x, joined))
    if action == SCATTER:
        return group.reduce_scatter(_rows(x, cut, group.size))
    if action == PICK:
        return _pick(x, cut, group)
    if action == PLACE:
        own, index = _padded(x, joined), group.rank(x)
        rows = own.new_zeros(group.size, *own.shape)
        if not isinstance(index, int):
            return rows.to(own.device).index_copy(0, index.view(1), own[None])
        rows[index] = own
        return rows
    assert action == EXCHANGE
    if cut.sizes is not None and joined.sizes is not None:
        return group.all_to_all(x, cut.sizes, joined.sizes)
    ones = [1] * group.size
    return group.all_to_all(_rows(x, cut, group.size), ones, ones)


def _unpack(step: CollectiveStep, group: AxisGroup, received: Tensor) -> Tensor:
    action, cut = step.action, step.cut
    if action in (GATHER, PLACE) or (action == EXCHANGE and cut.sizes is None):
        return _join(received, step.joined)
    if action == SCATTER and cut.sizes is not None:
        return received.narrow(cut.dim, 0, cut.sizes[group.rank(received)]).contiguous()
    return received


def _pick(x: Tensor, cut: ShardLayout, group: AxisGroup) -> Tensor:
    index = group.rank(x)
    if not isinstance(index, int):
        return _rows(x, cut, group.size).index_select(0, index.view(1))[0]
    if cut.sizes is None:
        shard = _rows(x, cut, group.size)[index]
    else:
        shard = x.split(list(cut.sizes), cut.dim)[index]
    return shard.clone(memory_format=torch.contiguous_format)


def _rows(x: Tensor, cut: ShardLayout, count: int) -> Tensor:
    if cut.sizes is not None:
        widest, shards = max(cut.sizes), x.split(list(cut.sizes), cut.dim)
        zeros = x.new_zeros((*x.shape[: cut.dim], widest - min(cut.sizes), *x.shape[cut.dim + 1 :]))
        padding = (zeros.narrow(cut.dim, 0, widest - size) for size in cut.sizes)
        x = torch.cat([*itertools.chain(*zip(shards, padding, strict=True))], cut.dim)
    if not cut.stacked:
        x = x.unflatten(cut.dim, (count, x.shape[cut.dim] // count))
    return x.movedim(cut.dim, 0) if cut.dim else x


def _join(rows: Tensor, joined: ShardLayout) -> Tensor:
    dim = joined.dim
    if joined.sizes is not None:
        return torch.cat([rows[k].narrow(dim, 0, n) for k, n in enumerate(joined.sizes)], dim)
    full = rows.movedim(0, dim).contiguous() if dim else rows
    return full if joined.stacked else full.flatten(dim, dim + 1)


def _padded(shard: Tensor, layout: ShardLayout) -> Tensor:
    """Backends want equal shards, so shorter ones travel with zeros after them."""
    if layout.sizes is None:
        return shard
    spare = max(layout.sizes) - shard.shape[layout.dim]
    return torch.nn.functional.pad(shard, [0, 0] * (shard.dim() - 1 - layout.dim) + [0, spare])


#: `run`, or a wrapper of it that types the result.
Run = Callable[[CollectiveStep, AxisGroup, Tensor], Tensor]


class Differentiable(SelfTypedFunction):
    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, step: CollectiveStep, group: AxisGroup, run: Run
    ) -> Tensor:
        ctx.step, ctx.group, ctx.run = step.backward(tensor.dtype), group, run
        if tensor.is_leaf:  # Its gradient is used at once, and ``.grad`` stays a plain tensor.
            ctx.step = ctx.step._replace(async_op=False)
        result = run(step, group, tensor)
        return tensor.view_as(tensor) if result is tensor else result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        if torch.is_grad_enabled() and grad.requires_grad:
            return Differentiable.apply(grad, ctx.step, ctx.group, ctx.run), None, None, None
        return ctx.run(ctx.step, ctx.group, grad), None, None, None
