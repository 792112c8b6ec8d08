"""The current mesh, and retyping a tensor in terms of another mesh."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from regent._common.errors import SpmdTypeError
from regent._ir.specs import contiguous_strides
from regent._spmd import type_errors
from regent._spmd.adapters import adapter_of
from regent._spmd.axis_groups import axes_in, normalize_axis
from regent._spmd.context import NO_MESH, CurrentMesh, checker, is_type_checking, override
from regent._spmd.type_annotations import PartitionSpec, axes_of, has_local_type, spec_of
from regent._typecheck import axes as mesh_axes
from regent._typecheck.axes import MeshAxis
from regent._typecheck.operands import Violation


def normalize_mesh(axes: object) -> frozenset[MeshAxis]:
    """The axes of a mesh, without those of size 1. Raises if any two overlap."""
    listed = [axis for axis in axes_in(axes) if axis.size() > 1]
    if len(listed) > 1 and not listed[0].isorthogonal(*listed[1:]):
        raise SpmdTypeError(f"the axes {listed} overlap, so they are no dimensions of one mesh")
    return frozenset(listed)


def normalize_partition_spec(spec: PartitionSpec) -> PartitionSpec:
    """`spec` in terms of `MeshAxis` objects, without those of size 1."""
    entries = [[normalize_axis(axis) for axis in axes_of(entry)] for entry in spec]
    return spec_of([[axis for axis in entry if axis.size() > 1] for entry in entries])


def _read(mesh: Any) -> CurrentMesh:
    if hasattr(mesh, "activate"):  # Regent's own, of which only the names and the order matter.
        steps = zip(mesh.sizes.items(), contiguous_strides(list(mesh.sizes.values())), strict=True)
        mesh = {name: MeshAxis.of(size, stride) for (name, size), stride in steps}
    elif getattr(mesh, "mesh_dim_names", None):
        mesh = {name: mesh.get_group(name) for name in mesh.mesh_dim_names}
    elif hasattr(mesh, "get_all_groups"):
        mesh = mesh.get_all_groups()
    elif isinstance(mesh, set | frozenset):
        mesh = sorted(mesh, key=lambda axis: [-stride for _, stride in normalize_axis(axis).layout])
    elif isinstance(mesh, Iterator):
        mesh = list(mesh)
    axes = axes_in(mesh)
    kept = normalize_mesh(axes)
    given = list(mesh.values() if isinstance(mesh, Mapping) else mesh)
    names = list(mesh) if isinstance(mesh, Mapping) else []
    layouts = [axis.layout for axis in axes]
    pairs = [*zip(names, given, strict=False), *zip(layouts, given, strict=True)]
    return CurrentMesh(
        tuple(axis for axis in axes if axis in kept),
        by_name=dict(zip(names, axes, strict=False)),
        groups={key: group for key, group in pairs if isinstance(group, ProcessGroup)},
    )


@contextlib.contextmanager
def set_current_mesh(axes: object = None, *, local_axes: Iterable[object] = ()) -> Iterator[None]:
    """Make a mesh current in this thread. Remote tensors need this only for `local_axes`.

    Args:
        axes: A `Mesh`, a ``DeviceMesh``, ``{name: axis}``, or a collection of axes or process
            groups. By default, the current one.
        local_axes: Outermost axes along which global mode does not follow shards.
    """
    if axes is None and checker.mesh is NO_MESH:
        raise SpmdTypeError("no mesh is current, so set_current_mesh needs one")
    mesh = checker.mesh if axes is None else _read(axes)
    mesh_axes.names.update({axis: name for name, axis in mesh.by_name.items() if axis.layout})
    with override(mesh=mesh):
        keys = [local_axes] if isinstance(local_axes, str) else local_axes
        local = {axis for axis in map(normalize_axis, keys) if axis.size() > 1}
        if local != set(mesh.axes[: len(local)]):
            raise SpmdTypeError(f"local_axes must be the outermost of {mesh.axes}, got {local}")
        with override(mesh=mesh._replace(local_axes=frozenset(local))):
            yield


def current_mesh() -> frozenset[MeshAxis] | None:
    """The axes of the current mesh, without those of size 1. None if there is none."""
    return None if checker.mesh is NO_MESH else frozenset(checker.mesh.axes)


def current_mesh_all_names() -> dict[str, MeshAxis] | None:
    """The named axes of the current mesh. None if there is none."""
    return None if checker.mesh is NO_MESH else dict(checker.mesh.by_name)


def current_mesh_names() -> dict[str, MeshAxis] | None:
    """`current_mesh_all_names`, without the axes of size 1."""
    named = current_mesh_all_names()
    return named and {name: axis for name, axis in named.items() if axis.size() > 1}


@type_errors.boundary
def reinterpret_mesh(tensor: Tensor, type: object, *, inplace: bool = False) -> Tensor:
    """Express the types of `tensor` in terms of another mesh of the same ranks. No data moves.

    Axes that both meshes have keep their types. The others must form groups that cover the same
    ranks, with one type each: ``{dp: V, cp: V}`` becomes ``{dp_cp: V}``.

    Args:
        type: For a remote tensor, a `Mesh`. For a plain one, what `set_current_mesh` takes, or the
            expected ``{axis: type}``.
    """
    if torch.compiler.is_compiling():
        return tensor
    adapter = adapter_of(tensor)
    if not (adapter.is_remote or is_type_checking() or has_local_type(tensor)):
        return tensor
    try:
        return adapter.regrouped(tensor, type, inplace)
    except Violation as violation:
        raise type_errors.error(violation, "reinterpret_mesh", [tensor]) from None
