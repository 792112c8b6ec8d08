"""Place a module on a mesh, by a plan that stands beside the model instead of in it."""

from __future__ import annotations

import fnmatch
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import nn

from regent._base.grid import Dims, as_names
from regent._base.torch_private import tree_flatten, tree_unflatten
from regent._rules.sharding import placements as placing
from regent._rules.sharding.layout import Sharding
from regent._rules.sharding.placements import Placement, Placements, S
from regent._rules.specs import CPU, CUDA, Spec
from regent._rules.types import P
from regent._tensor.activation import Activation
from regent._tensor.mesh import Mesh
from regent._tensor.places import Place
from regent._tensor.sharded.placing import (
    is_global,
    pin,
    place_of_mesh,
    placed_copy,
    require_global,
    scatter,
    sharding_for,
    track_leaf,
)
from regent._tensor.sharded.redistribution import allocate, copy_spec
from regent._tensor.tensor import Link, RemoteTensor, needs_grad
from regent._train.fully_sharded import gather_on_use

M = TypeVar("M", bound=nn.Module)
Plan = Mapping[str, Placements]


def parallelize(
    module: M, mesh: Mesh, plan: Plan | None = None, fully_shard: Dims | None = None
) -> M:
    """Turn the parameters and buffers of `module` into global tensors on `mesh`, in place.

    Tied weights stay tied, and an optimizer made earlier stays valid if it has not stepped.
    Tensors on the meta device are initialised on the workers, each rank making only its own
    piece. For data parallelism, give the module a batch split with `distribute`.

    Args:
        plan: Maps globs to ``{axis: placement}``. A glob names parameters or buffers, which
            replicate over the axes that it leaves out, or ends in ``:input`` or ``:output`` and
            names modules, whose first tensor argument or result is then redistributed.
        fully_shard: Mesh axes over which to store every parameter split, and so its gradient
            and optimizer state. Each layer is gathered for its forward and backward alone.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"parallelize takes an nn.Module, got {type(module).__name__}")
    place = place_of_mesh(mesh)
    place.route.check()
    names = place.grid.names
    stored = as_names(fully_shard)
    axes = [placing.axis_of(name, names) for name in stored]
    tensors = dict(module.named_parameters(remove_duplicate=False))
    tensors |= dict(module.named_buffers(remove_duplicate=False))  # type: ignore[arg-type]
    chosen, boundaries = _resolve(plan, tensors, module, place)
    shardings = _shardings(tensors, chosen, stored, place)

    distinct = {id(tensor): (name, tensor) for name, tensor in tensors.items()}
    blank = {name: tensor for name, tensor in distinct.values() if tensor.is_meta}
    _check_convertible(distinct.values())
    copies = {key: _copy(t, place, shardings[key]) for key, (_, t) in distinct.items()}
    for key, (_, tensor) in distinct.items():
        _become(tensor, copies.pop(key))
    if blank:
        _initialise(module, blank, [t for n, t in distinct.values() if n not in blank], place)
    for target, boundary in boundaries:
        if boundary.side == "input":
            target.register_forward_pre_hook(boundary.before, with_kwargs=True)
        else:
            target.register_forward_hook(boundary.after)
    if axes:
        gather_on_use(module, axes)
    return module


# Reading the plan


def _matches(glob: str, names: Iterable[str], what: str, suffix: str = "") -> list[str]:
    names = list(names)
    # The dot lets ``*.mlp`` match a child of the root too.
    found = [n for n in names if fnmatch.fnmatchcase(n, glob) or fnmatch.fnmatchcase(f".{n}", glob)]
    if not found:
        depth = glob.count(".") or 1
        tails = [f"*.{'.'.join(name.split('.')[-depth:])}" for name in names]
        choices = [name + suffix for name in (*names, *(tails if glob.startswith("*") else ()))]
        hint = placing.nearest(glob + suffix, choices)
        raise ValueError(f"the plan's {glob + suffix!r} matches no {what}.{hint}")
    return found


def _resolve(
    plan: Plan | None, tensors: Mapping[str, Any], module: nn.Module, place: Place
) -> tuple[dict[int, dict[str, Placement]], list[tuple[nn.Module, _Boundary]]]:
    if not isinstance(plan, Mapping | None):
        raise TypeError(f"a plan maps globs to placements, and this is a {type(plan).__name__}")
    chosen: dict[int, dict[str, Placement]] = {}
    sources: dict[tuple[int, str], str] = {}
    boundaries = []
    modules = dict(module.named_modules())
    for key, placements in (plan or {}).items():
        if not (isinstance(key, str) and isinstance(placements, Mapping)):
            raise TypeError(
                f"a plan maps 'glob' to {{axis: placement}}, got {key!r}: {placements!r}"
            )
        glob, colon, side = key.partition(":")
        if colon:
            if side not in ("input", "output"):
                raise ValueError(f"{key!r} must end in ':input' or ':output'")
            for axis, placement in placements.items():
                placing.axis_of(axis, place.grid.names)
                if not isinstance(placement, S):
                    sharding_for(place, (), {axis: placement})
            found = _matches(glob, modules, "module", colon + side)
            boundaries += [(modules[n], _Boundary(side, dict(placements), place, n)) for n in found]
            continue
        for name in _matches(glob, tensors, "parameter or buffer"):
            mine = chosen.setdefault(id(tensors[name]), {})
            for axis, placement in placements.items():
                earlier = sources.setdefault((id(tensors[name]), axis), key)
                if mine.setdefault(axis, placement) != placement:
                    raise ValueError(
                        f"{earlier!r} and {key!r} place {name}, or a tensor tied to it, differently "
                        f"over {axis!r}: {mine[axis]} and {placement}"
                    )
    return chosen, boundaries


def _shardings(
    tensors: Mapping[str, Any],
    chosen: Mapping[int, Placements],
    stored: Sequence[str],
    place: Place,
) -> dict[int, Sharding]:
    shardings = {}
    for name, tensor in tensors.items():
        placements = dict(chosen.get(id(tensor), {}))
        if isinstance(tensor, nn.Parameter) and tensor.dim():
            if taken := [axis for axis in stored if isinstance(placements.get(axis), S)]:
                raise ValueError(
                    f"the plan splits {name} over {taken[0]!r}, which fully_shard uses"
                )
            placements |= {axis: S(0) for axis in stored if axis not in placements}
        if P in placements.values():
            raise ValueError(f"{name} cannot be stored as a pending sum. Use R or S(dim).")
        try:
            shardings[id(tensor)] = sharding_for(place, tensor.shape, placements)
        except (TypeError, ValueError) as error:
            raise type(error)(f"cannot place {name}: {error}") from None
    return shardings


@dataclass
class _Boundary:
    """Redistributes the first tensor that a module takes or gives."""

    side: str
    placements: dict[str, Placement]
    place: Place
    name: str

    def __deepcopy__(self, memo: object) -> _Boundary:
        return self

    def before(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        return self.after(module, None, (args, kwargs))

    def after(self, module: nn.Module, args: Any, value: Any) -> Any:
        leaves, structure = tree_flatten(value)
        at = next((at for at, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)), None)
        if at is None:
            raise TypeError(
                f"the plan places the {self.side} of {self.name!r}, which has no tensor"
            )
        if isinstance(leaves[at], RemoteTensor):
            leaves[at] = pin(leaves[at], self.placements)
        elif needs_grad(leaves[at]):
            raise TypeError(
                f"LOCAL_TENSOR: the {self.side} of {self.name!r} is a controller's tensor that "
                "needs a gradient. Use regent.distribute, or detach it."
            )
        else:
            sharding = sharding_for(self.place, leaves[at].shape, self.placements)
            leaves[at] = scatter(leaves[at], self.place, sharding)
        return tree_unflatten(leaves, structure)


# Converting the tensors


def _check_convertible(tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
    owners: dict[int, str] = {}
    for name, tensor in tensors:
        if is_global(tensor):
            raise ValueError(f"{name} is on a mesh already. Call parallelize once, on the root.")
        if isinstance(tensor, RemoteTensor):
            require_global(tensor, "parallelize")
        elif (address := tensor.data_ptr()) and owners.setdefault(address, name) != name:
            raise ValueError(
                f"{owners[address]} and {name} share memory without being one tensor, and would "
                "come apart. Tie them by assigning the same Parameter."
            )
        Spec.of(tensor)
        try:  # Only swapping tells whether anything else holds on to it.
            stand_in = torch.empty(0, device="meta")
            torch.utils.swap_tensors(tensor, stand_in)
            torch.utils.swap_tensors(tensor, stand_in)
        except RuntimeError as error:
            raise RuntimeError(
                f"{name} cannot be converted in place while a view of it, or an autograd graph, is "
                f"alive. Delete earlier outputs of the module first. ({error})"
            ) from None


def _copy(tensor: torch.Tensor, place: Place, sharding: Sharding) -> torch.Tensor:
    if tensor.is_meta:
        spec = Spec(tensor.shape, tensor.stride(), tensor.dtype, CUDA if place.has_gpus else CPU)
        copy = allocate(place, copy_spec(spec, sharding))
    else:
        copy = placed_copy(tensor, place, sharding)
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(copy, tensor.requires_grad)
    return copy.requires_grad_(tensor.requires_grad)


def _become(tensor: Any, copy: Any) -> None:
    grad = tensor.grad if tensor.is_leaf else None
    vars(copy).update({k: v for k, v in vars(tensor).items() if k not in vars(copy)})
    torch.utils.swap_tensors(tensor, copy)
    track_leaf(tensor)
    if grad is not None and not grad.is_meta:
        place = tensor._handle.cell.state.place
        sharding = tensor._handle.spec.sharding or sharding_for(place, tensor.shape, {})
        tensor.grad = placed_copy(grad, place, sharding)


class _Untouched(Link):
    """Marks a storage until its first write."""

    def written(self, view: RemoteTensor) -> None:
        view._handle.cell.link = None


def _initialise(
    module: nn.Module, blank: Mapping[str, Any], kept: Sequence[torch.Tensor], place: Place
) -> None:
    """Run the module's own initialisers on the global tensors, sparing those that had values."""
    saved = [tensor.detach().clone() for tensor in kept]
    for tensor in blank.values():
        _Untouched(tensor._handle.cell)
    with Activation(place), torch.no_grad():
        for child in reversed(list(module.modules())):  # A parent may refine its children's.
            if callable(reset := getattr(child, "reset_parameters", None)):
                reset()
        if callable(initialise := getattr(module, "initialize_weights", None)):  # Hugging Face.
            initialise()
        for tensor, value in zip(kept, saved, strict=True):
            tensor.copy_(value)
        missed = {n: t for n, t in blank.items() if t._handle.cell.link is not None and t.numel()}
        for tensor in missed.values():
            tensor.fill_(float("nan") if tensor.is_floating_point() else 0)
    if missed:
        warnings.warn(
            f"no reset_parameters() initialises {', '.join(missed)}, so they hold NaN, or 0, "
            "until you load or fill them",
            stacklevel=3,
        )
