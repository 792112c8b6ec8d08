"""Place a module on a mesh, by a plan that stands beside the model instead of in it."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import TypeVar

from torch import nn

from regent._base.grid import Dims
from regent._rules.sharding import placements as placing
from regent._tensor.activation import Activation
from regent._tensor.mesh import Mesh
from regent._tensor.places import Place
from regent._tensor.sharded.placing import place_of_mesh
from regent._train.conversion import convert, release_derived_weights
from regent._train.decoding import generate_in_full
from regent._train.fully_sharded import gather_on_use
from regent._train.initialisation import initialise, survey
from regent._train.plan_reading import Plan, resolve, shardings_of, stored_axes
from regent._train.surrounding import surround

M = TypeVar("M", bound=nn.Module)


def parallelize(
    module: M, mesh: Mesh, plan: Plan | None = None, fully_shard: Dims | None = None
) -> M:
    """Turn the parameters and buffers of `module` into global tensors on `mesh`, in place.

    Tied weights stay tied, and an optimizer made earlier stays valid if it has not stepped.
    A model from `deferred_init` is initialised on the workers, each rank making only its own
    shard. For data parallelism, give the module a batch split with `distribute`. The module's
    ``generate`` method, if it has one, runs with `mesh` active.

    Args:
        plan: Maps globs to ``{axis: placement}``. A glob names parameters or buffers, which
            replicate over the axes that it leaves out, or ends in ``:input`` or ``:output`` and
            names modules, whose first tensor argument or result is then redistributed.
        fully_shard: Mesh axes over which to store every parameter split, and so its gradient
            and optimizer state. Each layer is gathered for its forward and backward alone.
            By default, those of the plan, if it is a `regent.Plan`.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"parallelize takes an nn.Module, got {type(module).__name__}")
    if getattr(plan, "pipeline", None):
        raise ValueError(
            "this plan has stages. Write Pipeline(module, mesh, plan=plan, **plan.pipeline)."
        )
    place = place_of_mesh(mesh)
    place.route.check()
    names = place.grid.names
    stored = stored_axes(plan, fully_shard)
    axes = [placing.axis_of(name, names) for name in stored]
    tensors = dict(module.named_parameters(remove_duplicate=False))
    tensors |= dict(module.named_buffers(remove_duplicate=False))  # type: ignore[arg-type]
    chosen, boundaries = resolve(plan, tensors, module, place)
    shardings = shardings_of(tensors, chosen, stored, place)

    distinct = dict({id(tensor): (name, tensor) for name, tensor in tensors.items()}.values())
    release_derived_weights(module)
    sources = survey(module, distinct, place)
    convert(distinct, shardings, place)
    initialise(module, distinct, sources)
    for target, boundary in boundaries:
        boundary.attach(target)
    if callable(getattr(module, "generate", None)):
        if place.session.is_simulated and hasattr(module, "generation_config"):
            vars(module)["generate"] = functools.partial(generate_in_full, module)
        surround(module, "generate", _OnMesh(place))
    if axes:
        gather_on_use(module, axes)
    return module


@dataclass(frozen=True)
class _OnMesh:
    """Hugging Face's decoding loop writes to tensors that it makes, so they must be remote."""

    place: Place

    def __deepcopy__(self, memo: object) -> _OnMesh:
        return self

    def __call__(self) -> Activation:
        return Activation(self.place)
