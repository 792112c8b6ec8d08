"""Clip gradients by their joint norm, wherever they are.

Each rank takes the norm of the shards that it holds, and one collective per mesh shares
those numbers. Of the ranks that hold copies of a shard, only the first counts it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from regent._common.errors import SpmdTypeError
from regent._ir.axis_types import P, V, View
from regent._ir.calls import LocalMesh, Signature
from regent._ir.layout import Sharding
from regent._ir.outputs import fresh
from regent._ir.specs import Spec
from regent._tensor.activation import Activation
from regent._tensor.function_calls import ONE_TENSOR, Request
from regent._tensor.mesh import Mesh
from regent._tensor.places import Place, State
from regent._tensor.sharded.distribute import gather
from regent._tensor.sharded.global_tensors import to_mesh
from regent._tensor.sharded.local_map import from_local
from regent._tensor.sharded.redistribution import moved, reduce_partial
from regent._tensor.spmd_adapter import REMOTE
from regent._tensor.tensor import WrapperTensor, place_of, spec_of, state_of

_NAME = "clip_grad_norm_"


def clip_grad_norm_(
    parameters: torch.Tensor | Iterable[torch.Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> torch.Tensor:
    """`torch.nn.utils.clip_grad_norm_` for any mix of placements, meshes and plain tensors.

    Each element counts once, however many ranks hold it and however often its parameter is
    listed. The call waits for the workers only with `error_if_nonfinite`, or to scale plain
    gradients by a norm that remote ones share in.

    Returns:
        The norm before clipping, on the first remote gradient's mesh if there is one.
    """
    max_norm, order = float(max_norm), float(norm_type)
    if order == 0 or math.isnan(order):
        raise ValueError(f"norm_type={norm_type} is no norm to clip by. Use 2, 1 or inf.")
    plain, groups = _grouped([parameters] if isinstance(parameters, torch.Tensor) else parameters)
    with torch.no_grad(), Activation(None):
        total = _total_norm([p.grad for p in plain], groups, order)
        if error_if_nonfinite and not math.isfinite(total.item()):
            raise RuntimeError(
                f"the gradients' total norm of order {order} is non-finite, so they cannot be "
                "clipped. Pass error_if_nonfinite=False to scale them by it anyway."
            )
        for (place, _), group in groups.items():
            clip_grads_with_norm_(group, max_norm, _constant_on(place, total))
        if plain:
            clip_grads_with_norm_(plain, max_norm, gather(total))
    return total


#: The parameters whose gradients one call can take: those of one mesh and one view.
Groups = dict[tuple[Place, bool], list[Any]]


def _grouped(parameters: Iterable[torch.Tensor]) -> tuple[list[Any], Groups]:
    plain = []
    groups: Groups = {}
    seen: set[int] = set()
    for index, parameter in enumerate(parameters):
        if not isinstance(parameter, torch.Tensor):
            raise TypeError(f"{_NAME} takes tensors, and item {index} is {type(parameter)}")
        grad = parameter.grad
        if grad is None or id(grad) in seen:
            continue
        seen.add(id(grad))
        if not isinstance(grad, WrapperTensor):
            plain.append(parameter)
            continue
        state = state_of(grad)
        per_rank = state.view is View.PER_RANK
        if per_rank:
            _require_one_norm(grad, index)
        groups.setdefault((state.place, per_rank), []).append(parameter)
    return plain, groups


def _require_one_norm(grad: WrapperTensor, index: int) -> None:
    """Along each axis, a per-rank gradient has to be copies or declared shards."""
    typed = REMOTE.typed(grad)
    if names := tuple(typed.types.axes(P)):
        raise SpmdTypeError(
            f"the gradient of parameter {index} is Partial along {names}, and the norm of a sum "
            "does not follow from those of its terms. Finish the sum first:\n"
            f"  p.grad = all_reduce(p.grad, {names}, dst=R)"
        )
    if names := tuple(axis for axis in typed.types.axes(V) if axis not in typed.shards()):
        raise TypeError(
            f"the gradient of parameter {index} is per-rank and may differ along {names}, and "
            "nothing says whether the ranks hold terms or shards of it, so it has no one norm. "
            f"Combine terms first, as with p.grad.reduce_({names}, 'avg'). Declare shards with "
            "assert_type(p, {axis: S(dim)}), or make the parameters global with regent.parallelize."
        )


def _split_axes(grad: WrapperTensor) -> set[int]:
    if sharding := spec_of(grad).sharding:
        return set(sharding.split_axes)
    return {place_of(grad).grid.axis(str(name)) for name in REMOTE.typed(grad).shards()}


def _total_norm(plain: list[torch.Tensor], groups: Groups, order: float) -> torch.Tensor:
    if not groups:
        return get_total_norm(plain, order)
    home, _ = next(iter(groups))
    vectors = (_rank_norms([p.grad for p in group], order) for group in groups.values())
    norms: list[torch.Tensor] = [_moved_to(vector, home) for vector in vectors]
    if plain:
        norms.append(get_total_norm(plain, order).cpu())
    spec = _norm_spec(norms, ())
    return _call(_norm, (norms, order, spec), spec, home.constant)


def _rank_norms(grads: Sequence[WrapperTensor], order: float) -> WrapperTensor:
    """A replicated vector, whose norm is that of all of `grads`."""
    place = place_of(grads[0])
    grid, grads = place.grid, [reduce_partial(grad, _NAME) for grad in grads]
    split = [_split_axes(grad) for grad in grads]
    axes = sorted(set().union(*split))
    names = [grid.names[axis] for axis in axes]
    copied = [[grid.names[axis] for axis in axes if axis not in own] for own in split]
    spec = _norm_spec(grads, (grid.size(axes),))
    arguments = (Mesh._of(place), names, grads, copied, order, spec)
    if not axes:
        return _call(_own_norm, arguments, spec, place.constant)
    # Each rank fills its own slot, because a sum over several axes is one collective.
    own = _call(_own_norm, arguments, spec, place.joined([], axes))
    norms = from_local(own, **dict.fromkeys(names, P))
    return moved(norms, Sharding.replicated(grid.shape, norms.shape), _NAME)


def _norm_spec(tensors: Sequence[torch.Tensor], shape: tuple[int, ...]) -> Spec:
    dtype = functools.reduce(torch.promote_types, {tensor.dtype for tensor in tensors})
    return Spec(shape, None, dtype.to_real(), tensors[0].device)


def _moved_to(tensor: WrapperTensor, place: Place) -> WrapperTensor:
    if place_of(tensor) is place:
        return tensor
    source: Any = tensor if place.has_gpus else tensor.cpu()
    return to_mesh(source, Mesh._of(place), {})


def _constant_on(place: Place, total: Any) -> WrapperTensor:
    """A constant, because that scales gradients of either view and leaves them in it."""
    if place_of(total) is place:
        return total
    copy = _moved_to(total, place)
    return _call(torch.clone, (copy,), _norm_spec([copy], ()), place.constant)


def _call(
    function: Callable[..., torch.Tensor], args: Sequence[object], result: Spec, state: State
) -> WrapperTensor:
    request = Request(_NAME, function, args, {}, state.place, random=False, takes_global=True)
    signature = Signature((fresh(result, len(request.tensors)),), (), paths=("",))
    return request.send(signature, ONE_TENSOR, state)


# On the workers


def _own_norm(
    mesh: LocalMesh,
    axes: Sequence[str],
    shards: Sequence[torch.Tensor],
    copied: Sequence[Sequence[str]],
    order: float,
    result: Spec,
) -> torch.Tensor:
    """`copied` has, for each shard, the axes along which other ranks hold the same."""
    ranks = mesh.ranks
    pairs = zip(shards, copied, strict=True)
    counted = [shard for shard, along in pairs if not any(ranks[axis] for axis in along)]
    slots = result.empty().zero_()
    slots[mesh.rank(axes) if axes else 0] = _norm(counted, order, result.with_shape(()))
    return slots


def _norm(tensors: Sequence[torch.Tensor], order: float, result: Spec) -> torch.Tensor:
    tensors = [tensor for tensor in tensors if tensor.numel()]
    if not tensors:
        return result.empty().fill_(0 if order > 0 else math.inf)
    return result.empty().copy_(get_total_norm(tensors, order))
