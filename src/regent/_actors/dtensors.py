"""Make DTensors of the shards of global tensors that an actor is given."""

from __future__ import annotations

import torch

from regent._actors.hosting import running
from regent._actors.process_groups import DefaultGroup, checked_timeout, default_group_of
from regent._comm.dtensors import to_dtensor
from regent._common.grid import Grid
from regent._ir.layout import Sharding


def arrive(shard: torch.Tensor, sharding: Sharding, slots: Grid) -> torch.Tensor:
    """Called as the arguments are unpickled. `slots` is the mesh of the global tensor."""
    runner = running("as_dtensor")
    name, grid = runner.identity.name, runner.identity.grid
    if slots != grid:
        order = " with its ranks in another order" * (slots.sizes == grid.sizes)
        raise ValueError(
            f"a tensor on Mesh({slots}) cannot arrive as a DTensor, because {name} was spawned on "
            f"Mesh({grid}){order}. Move it to that mesh with to_mesh()."
        )
    if (world := default_group_of(runner)) is None:
        if runner.instance is not None:
            raise RuntimeError(
                f"a DTensor needs a DeviceMesh, and {name} has none. Call "
                "regent.init_process_group() on every rank first, as in its constructor."
            )
        # A constructor's arguments exist before it can ask for the group.
        world = DefaultGroup(runner, None, checked_timeout(None))
        world.is_implicit = True
    strides = torch.empty(sharding.shape, device="meta").stride()
    return to_dtensor(shard.contiguous(), sharding, strides, world.mesh)
