"""What a program of global mode means: the same calls on full tensors, in one process.

Collectives and casts only move a tensor between layouts, so nothing here reads a type, except to
cut a full tensor into the ranks' tensors and to put those together again.
"""

import itertools
from typing import NamedTuple

import torch

from tests.sweeps.meanings import DUAL, RANKS, TOLERANCE, Backward, Leaf, Undefined, function_of

NAMES = ("dp", "tp")
#: What a step along each axis adds to a rank.
STRIDES = {"dp": 2, "tp": 1}


class Mismatch(Exception):
    """The ranks' tensors are not what their layout says."""


class Layout(NamedTuple):
    types: str
    #: The axes that shard each dimension, outermost first.
    spec: tuple[tuple[str, ...], ...]

    def on(self, axis):
        """R, I or P, or the dimension that `axis` shards. V is each rank's own mean."""
        dims = [dim for dim, entry in enumerate(self.spec) if axis in entry]
        kind = self.types[NAMES.index(axis)].upper()
        return dims[0] if dims and kind == "V" else kind

    @property
    def has_means(self):
        return any(self.on(axis) == "V" for axis in NAMES)

    @property
    def dual(self):
        return self._replace(types=self.types.upper().translate(DUAL))

    def __str__(self):
        return f"{self.types} {self.spec}"


class Dim(NamedTuple):
    """One dimension: the axes that shard it, and its length on each rank."""

    axes: tuple[str, ...]
    lengths: tuple[int, ...]

    def holders(self, rank):
        """The ranks that have its shards, in order, among those that `rank` works with."""
        first = rank & ~sum(STRIDES[axis] for axis in self.axes)
        offsets = itertools.product(*[(0, STRIDES[axis]) for axis in self.axes])
        return [first + sum(offset) for offset in offsets]

    @property
    def length(self):
        return sum(self.lengths[rank] for rank in self.holders(0))

    @property
    def swapped(self):
        """With dp and tp in each other's places."""
        axes = tuple(NAMES[1 - NAMES.index(axis)] for axis in self.axes)
        return Dim(axes, tuple(self.lengths[rank] for rank in (0, 2, 1, 3)))

    def span(self, rank):
        holders = self.holders(rank)
        start = sum(self.lengths[peer] for peer in holders[: holders.index(rank)])
        return slice(start, start + self.lengths[rank])


def dims_of(spec, tensors):
    lengths = zip(*[own.shape for own in tensors], strict=False)
    return [Dim(*pair) for pair in zip(spec, lengths, strict=False)]


def random_leaf(rng, types, dims, requires_grad):
    generator, shape = torch.Generator().manual_seed(rng.getrandbits(32)), [d.length for d in dims]
    terms = torch.randn(4, *shape, generator=generator, dtype=torch.float64)
    summed = sum(STRIDES[axis] for axis, kind in zip(NAMES, types, strict=True) if kind == "P")
    data = [terms[(rank & summed, *[dim.span(rank) for dim in dims])].clone() for rank in RANKS]
    return Leaf(data, types, requires_grad, tuple(dim.axes for dim in dims))


def is_close(found, wanted):
    if found.shape != wanted.shape or not wanted.numel():
        return found.shape == wanted.shape
    return bool((found - wanted).abs().max() <= TOLERANCE * (1 + wanted.abs().max()))


def joined(held, layout):
    """The full tensor that the ranks' tensors stand for."""
    if any(own.dim() != len(layout.spec) for own in held):
        raise Mismatch(f"has the shapes {[list(own.shape) for own in held]}")
    held = dict(enumerate(held))
    for axis in ("dp", "tp") if ("tp", "dp") in layout.spec else ("tp", "dp"):
        kind, stride = layout.on(axis), STRIDES[axis]
        held = {r: _pair(held[r], held[r + stride], kind) for r in held if not r & stride}
    return held[0]


def _pair(first, second, kind):
    shapes = [[n for dim, n in enumerate(own.shape) if dim != kind] for own in (first, second)]
    if shapes[0] != shapes[1]:
        raise Mismatch(f"has the shapes {list(first.shape)} and {list(second.shape)}")
    if kind in ("R", "I"):
        if not is_close(second, first):
            raise Mismatch("its replicas differ")
        return first
    if kind in ("P", "V"):
        return (first + second) / (1 if kind == "P" else 2)
    return torch.cat([first, second], kind)


def fault(layout, held, meant):
    """What is wrong with the tensors that the ranks hold, if anything."""
    try:
        found = joined(held, layout)
    except Mismatch as mismatch:
        return f"is {layout}, and {mismatch}"
    if is_close(found, meant):
        return None
    shown = [f"{list(t.shape)} {t.flatten()[:4].tolist()}" for t in (found, meant)]
    return f"is {layout}, and holds {shown[0]} for {shown[1]}"


def results(step, operands):
    with step.mode():
        match action := step.action:
            case Leaf(data, types, requires_grad, spec):
                return [joined(data, Layout(types, spec)).clone().requires_grad_(requires_grad)]
            case Backward(accumulates, seeded, create_graph):
                loss, seed = operands[0], operands[1].clone() if seeded else None
                if accumulates:
                    return loss.backward(seed, retain_graph=True) or []
                inputs = operands[1 + seeded :]
                return torch.autograd.grad(
                    loss, inputs, seed, True, create_graph, materialize_grads=True
                )
        return [function_of(step.meaning or action)(*operands)]


def interpret(steps, noise=0.0):
    """Every tensor and gradient by name. `noise` stands for rounding, and is added at each step."""
    values, generator = {}, torch.Generator().manual_seed(0)
    for step in steps:
        made = results(step, [values[name] for name in step.operands])
        if noise and not isinstance(step.action, Leaf):
            made = [t + noise * torch.randn(t.shape, generator=generator) for t in made]
        values.update(zip(step.results, made, strict=True))
    for name, w in list(values.items()):
        if name.startswith("w"):
            values[f"{name}.grad"] = torch.zeros_like(w) if w.grad is None else w.grad
    return values


def faults(steps, layouts, held):
    """Where the tensors that the ranks hold, taken as `layouts` say, are not one process's."""
    values, found = interpret(steps), {}
    with torch.no_grad():
        for name, layout in layouts.items():
            if wrong := fault(layout, [own[name] for own in held], values[name]):
                found[name] = f"{name} {wrong}"
            gradient = f"{name}.grad"
            if gradient in values and gradient not in held[0] and values[gradient].any():
                found[gradient] = f"{name} has no gradient"
    if found:  # At a tie, or the norm of zero, rounding decides the result in one process too.
        rounded = interpret(steps, noise=1e-14)
        if not any(is_close(rounded[name], values[name]) for name in found):
            raise Undefined
    return list(found.values())
