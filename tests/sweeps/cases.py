"""Turn an OpInfo entry into cases: calls that can be made on plain and on remote tensors alike."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

Place = Callable[[torch.Tensor], torch.Tensor]


def copy_with_layout(tensor: torch.Tensor) -> torch.Tensor:
    """A copy of the whole storage, viewed alike. It is remote if a mesh is active."""
    if tensor.layout != torch.strided:
        return tensor.clone()
    length = tensor.untyped_storage().nbytes() // tensor.itemsize
    flat = torch.empty(length, dtype=tensor.dtype, device=tensor.device)
    flat.copy_(tensor.as_strided((length,), (1,), 0))
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


@dataclass
class Case:
    entry: Any
    sample: Any
    #: "forward", "backward", "in-place" or "out=".
    variant: str

    def __str__(self) -> str:
        def brief(tensor: torch.Tensor) -> str:
            return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"

        call = (self.sample.input, *self.sample.args, self.sample.kwargs)
        return f"{self.variant} {tree_map_only(torch.Tensor, brief, call)}"

    def run(self, place: Place) -> dict[str, list[Any]]:
        """Make the call on copies of the sample, and return all that a script could then see."""
        call = (self.sample.input, self.sample.args, self.sample.kwargs)
        with_grad = self.variant == "backward" or (
            self.variant == "in-place" and self.entry.supports_inplace_autograd
        )
        copies = {
            id(t): place(t.detach()).requires_grad_(with_grad and t.requires_grad)
            for t in _tensors(call)
        }
        first, args, kwargs = tree_map_only(torch.Tensor, lambda t: copies[id(t)], call)
        seen: dict[str, list[Any]] = {"inputs": list(copies.values())}
        if self.variant == "in-place":
            target = first.clone() if first.requires_grad else first
            result = self.entry.inplace_variant(target, *args, **kwargs)
            seen["target"] = [target, result is target]
        elif self.variant == "out=":
            model = self.entry(first, *args, **kwargs)
            out = tree_map_only(torch.Tensor, lambda t: t.new_empty(0), model)
            result = self.entry(first, *args, **kwargs, out=out)
            seen["out"] = tree_leaves(out)
        else:
            result = self.entry(first, *args, **kwargs)
        seen["results"] = tree_leaves(result)
        if with_grad:
            seen["gradients"] = self._gradients(result, seen["inputs"], place)
        return seen

    def _gradients(self, result: Any, inputs: list[torch.Tensor], place: Place) -> list[Any]:
        outputs = _tensors(self.sample.output_process_fn_grad(result))
        outputs = [output for output in outputs if output.requires_grad]
        leaves = [tensor for tensor in inputs if tensor.requires_grad]
        if not outputs or not leaves:
            return []
        weights = [place(_weights(output)) for output in outputs]
        return list(torch.autograd.grad(outputs, leaves, weights, materialize_grads=True))


def _weights(output: torch.Tensor) -> torch.Tensor:
    """Unequal, so that a gradient sent to the wrong element shows. Plain under any mesh."""
    with torch._C._DisableTorchDispatch():
        steps = torch.arange(output.numel(), dtype=torch.float64)
        return (steps * 2.4).cos().reshape(output.shape).to(output.device, output.dtype)


def cases_of(
    entry: Any, cap: int, seed: int, dtype: torch.dtype = torch.float32, device: str = "cpu"
) -> Iterator[Case]:
    """Every variant of at most `cap` samples. About half are made non-contiguous."""
    differentiable = entry.supports_autograd and dtype in entry.supported_backward_dtypes(device)
    torch.manual_seed(seed)
    samples = list(entry.sample_inputs(device, dtype, requires_grad=differentiable, set_seed=False))
    chooser = random.Random(f"{entry.full_name} {seed}")
    for sample in chooser.sample(samples, min(cap, len(samples))):
        if chooser.random() < 0.5:
            with contextlib.suppress(RuntimeError):  # A sparse tensor has no strides.
                sample = sample.noncontiguous()
        yield Case(entry, sample, "forward")
        if differentiable:
            yield Case(entry, sample, "backward")
        if entry.inplace_variant and not sample.broadcasts_input:
            yield Case(entry, sample, "in-place")
        if entry.supports_out:
            yield Case(entry, sample, "out=")
