"""Run a reference implementation on meta tensors, for the types of its results alone."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from regent._spmd.ambient import CurrentMesh, changed, unchecked
from regent._spmd.calls import watching
from regent._spmd.plain import PLAIN
from regent._spmd.settings import Setting, setting_of
from regent._torch import tree_leaves, tree_map_only
from regent._typecheck.operands import Typed


def typed_by_reference(
    reference: Callable[..., Any], args: Sequence[Any], setting: Setting
) -> list[tuple[int, Typed]]:
    """The number of dimensions and the types of each tensor that `reference` returns."""
    model = next(t for t in tree_leaves(args) if torch.is_tensor(t) and setting_of(t) is setting)
    mesh = CurrentMesh(setting.axes(model), setting.setup(model).local_axes)

    def stand_in(tensor: Tensor) -> Tensor:
        with unchecked():
            twin = torch.empty_strided(
                tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta"
            )
        PLAIN.assign(twin, setting_of(tensor).operand(tensor).typed, "passes it", [tensor])
        return twin.requires_grad_(tensor.requires_grad)

    twins = tree_map_only(Tensor, stand_in, tuple(args))
    ambient = {"mesh": mesh, "strict": False, "model": model} if setting.gradual else {}
    with changed(checking=True, debug=False, **ambient), watching(), torch.device("meta"):
        outputs = [leaf for leaf in tree_leaves(reference(*twins)) if isinstance(leaf, Tensor)]
        return [(output.dim(), PLAIN.typed(output)) for output in outputs]
