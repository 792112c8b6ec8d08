"""What a typed program means, computed in one process with none of Regent's rules.

A value is a list with one tensor for each rank of a 2 by 2 mesh. Along a V axis these are the
ranks' own values. Along any other they are copies of the one logical value, which for P is the
finished sum. So an operator, a view or a write means itself, done to each copy, whatever the
types are. Only collectives and the ends of backward have to be spelled out.

Types are strings, with a letter for each axis. A small letter is an undeclared axis.
"""

import contextlib
import functools
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

RANKS = range(4)
AXES = {"dp": (0,), "tp": (1,), "both": (0, 1)}
GROUPS = {"dp": [[0, 2], [1, 3]], "tp": [[0, 1], [2, 3]], "both": [[0, 1, 2, 3]]}
#: Which operand is the bias, in an expression that has one and does not write to it.
BIAS = 2
#: Relative to the largest element. Every tensor is float64.
TOLERANCE = 1e-7
DUAL = str.maketrans("RP", "PR")


class Undefined(Exception):
    """The program divides by almost nothing, so that rounding decides its values."""


class Call(NamedTuple):
    """A collective or a cast. `src` and `dst` are letters, or the dimension of an ``S``."""

    function: str
    axis: str
    src: str | int
    dst: str | int
    inplace: bool = False
    #: For each rank, its ``split_sizes``, or for ``all_to_all`` its ``input_split_sizes``.
    sizes: tuple[tuple[int, ...], ...] | None = None

    def options(self, rank):
        if self.inplace or self.function in ("convert", "reinterpret"):
            return {"inplace" if self.inplace else "expert_mode": True}
        if self.sizes is None:
            return {}
        if self.function != "all_to_all":
            return {"split_sizes": list(self.sizes[rank])}
        group = group_of(rank, self.axis)
        received = [self.sizes[peer][group.index(rank)] for peer in group]
        return {"input_split_sizes": list(self.sizes[rank]), "output_split_sizes": received}

    def __str__(self):
        options = ", inplace" * self.inplace + f", {self.sizes}" * bool(self.sizes)
        return f"{self.function}({self.axis}, {self.src} to {self.dst}{options})"

    @property
    def shares_memory(self):
        if self.function == "convert":
            return {self.src, self.dst} <= {"R", "I"} or not {self.src, self.dst} & {*"RIP"}
        return self.function == "reinterpret"


class Backward(NamedTuple):
    """Its operands are the loss, its seed if it has one, and the tensors to differentiate."""

    accumulates: bool
    seeded: bool = False
    create_graph: bool = False


class Leaf(NamedTuple):
    """`data` has the ranks' own tensors. Without `types` it is an undeclared constant."""

    data: list[torch.Tensor]
    types: str | None
    requires_grad: bool
    #: In global mode, the axes that shard each dimension, outermost first.
    spec: tuple[tuple[str, ...], ...] | None = None

    def __str__(self):
        if self.spec is None:
            return f"Leaf({self.types})"
        shapes = dict.fromkeys(str(list(own.shape)) for own in self.data)
        return f"Leaf({self.types}, {self.spec}, {' '.join(shapes)})"


class Step(NamedTuple):
    #: One of the above, or an expression in ``a``, ``b``, ``c`` and ``d``. None deletes `operands`.
    action: str | Call | Backward | Leaf | None
    operands: tuple[str, ...] = ()
    results: tuple[str, ...] = ()
    grad_mode: bool = True
    #: What the checker said of the operands, where the meaning depends on it.
    types: tuple[str, ...] = ()
    #: In global mode, the expression on full tensors, where that is not `action`.
    meaning: str | None = None

    def mode(self):
        return contextlib.nullcontext() if self.grad_mode else torch.no_grad()


@functools.cache
def function_of(expression):
    return eval(f"lambda a=None, b=None, c=None, d=None: {expression}", {"torch": torch, "F": F})


def summed(value, axis):
    groups = [[value[peer] for peer in group_of(rank, axis)] for rank in RANKS]
    return [sum(others, first) for first, *others in groups]


def summed_over(value, chosen):
    for axis, is_chosen in zip(("dp", "tp"), chosen, strict=True):
        value = summed(value, axis) if is_chosen else value
    return value


@functools.cache
def group_of(rank, axis):
    return next(group for group in GROUPS[axis] if rank in group)


def interpret(steps):
    values = {}
    for step in steps:
        operands = [values[name] for name in step.operands]
        with step.mode():
            results = _results(step, operands)
        values.update(zip(step.results, results, strict=False))
    return values


def _results(step, operands):
    match action := step.action:
        case Leaf(data, types, requires_grad):
            copies = summed_over(data, [kind == "P" for kind in types or "RR"])
            return [[copy.clone().requires_grad_(requires_grad) for copy in copies]]
        case Call():
            return [_communicate(action, operands[0], step.types[0])]
        case Backward():
            return _differentiate(action, operands, step.types)
        case str():
            if "/ b" in action and torch.stack(operands[1]).abs().min() < 1e-3:
                raise Undefined
            function = function_of(action)
            if step.types:
                return [_biased(function, operands, step.types, in_place=not step.results)]
            return [[function(*[value[rank] for value in operands]) for rank in RANKS]]
    return []


def _biased(function, operands, types, in_place):
    """A bias that is P makes the ranks' products terms of its sum. The result's types are last."""
    at = 0 if in_place else BIAS
    columns = zip(types[-1], *types[:at], *types[at + 1 : -1], strict=True)
    terms = [result == "P" and "V" in others for result, *others in columns]
    if not any(terms):
        return [function(*[value[rank] for value in operands]) for rank in RANKS]
    products, biases = [], []
    for rank in RANKS:
        own = [value[rank] for value in operands]
        factors, zeros = list(own), torch.zeros_like(own[at])
        factors[at] = zeros
        product = function(*factors)
        products.append(zeros if in_place else product)
        if not in_place:
            own = [t if index == at else torch.zeros_like(t) for index, t in enumerate(own)]
        biases.append(own[at] if in_place else function(*own))
    add = torch.Tensor.add_ if in_place else torch.add
    return list(map(add, biases, summed_over(products, terms)))


def _communicate(call, x, types):
    function, axis, src, dst, inplace, sizes = call
    size = len(GROUPS[axis][0])

    def piece(tensor, rank, sender=None):
        index, dim = group_of(rank, axis).index(rank), 0 if dst == "V" else dst
        if sizes:
            return tensor.split(sizes[rank if sender is None else sender], dim)[index]
        if src == dst == "V" or (dst == "V" and src in ("R", "I", "P")):
            return tensor[index]
        return [*tensor.chunk(size, dim), *[tensor.narrow(dim, 0, 0)] * size][index]

    def joined(pieces):
        stacks = src == "V" and isinstance(dst, str) and not sizes
        return torch.stack(pieces) if stacks else torch.cat(pieces, 0 if src == "V" else src)

    # P is its sum already, and so is anything else that is declared to be one value.
    terms = [at in AXES[axis] and kind not in "RIP" for at, kind in enumerate(types)]
    if function in ("all_reduce", "reduce_scatter"):
        total, src = summed_over(x, terms), "P"
        if inplace:
            return [own.copy_(new.clone()) for own, new in zip(x, total, strict=True)]
        return [
            (t if function == "all_reduce" else piece(t, r)).clone() for r, t in enumerate(total)
        ]
    if function == "all_to_all":
        return [joined([piece(x[peer], r, peer) for peer in group_of(r, axis)]) for r in RANKS]
    if function == "reinterpret" and dst == "P":
        total = summed_over(x, terms) if src == "V" else summed(x, axis)
        return [copy.clone() for copy in total]
    if call.shares_memory:
        return [
            t.view_as(t) if t.requires_grad and torch.is_grad_enabled() else t.detach() for t in x
        ]
    if src not in ("R", "I"):
        return [joined([x[peer] for peer in group_of(rank, axis)]) for rank in RANKS]
    return [(t if dst == "P" else piece(t, rank)).clone() for rank, t in enumerate(x)]


def _differentiate(backward, operands, types):
    first = 1 + backward.seeded
    loss, inputs = operands[0], operands[first:]
    seeds = operands[1] if backward.seeded else [torch.ones_like(copy) for copy in loss]
    # Different values add up. The copies of one value count once between them.
    copies = 2 ** sum("V" not in column for column in zip(*types[:first], strict=True))
    flat = torch.autograd.grad(
        loss,
        [copy for value in inputs for copy in value],
        [seed / copies for seed in seeds],
        retain_graph=True,
        create_graph=backward.create_graph,
        allow_unused=True,
    )
    results = []
    for at, (value, kinds) in enumerate(zip(inputs, types[first:], strict=True)):
        parts = flat[4 * at : 4 * at + 4]
        is_used = any(part is not None for part in parts)
        parts = [torch.zeros_like(value[0]) if part is None else part.clone() for part in parts]
        results.append(total := summed_over(parts, [kind != "V" for kind in kinds]))
        for copy, gradient in zip(value, total, strict=True):
            if backward.accumulates and (is_used or copy.grad is None):
                copy.grad = gradient if copy.grad is None else copy.grad.add_(gradient)
    return results


def fault(types, held, meant):
    """What is wrong with the tensors that the ranks hold, if anything. `meant` may be unknown."""
    tensors = [*held, *(meant or held)]
    shapes = [list(tensor.shape) for tensor in tensors]
    if shapes[:4] != shapes[4:]:
        return f"is {types}, and has the shapes {shapes[:4]} for {shapes[4:]}"
    grid = np.zeros((8, max(1, *(tensor.numel() for tensor in tensors))))
    for row, tensor in zip(grid, tensors, strict=True):
        row[: tensor.numel()] = np.ravel(tensor.tolist())
    grid, wanted = grid.reshape(2, 2, 2, -1)
    tolerance = TOLERANCE * (1 + abs(grid).max())
    for kind, flip in zip(types.upper(), (np.s_[::-1], np.s_[:, ::-1]), strict=True):
        if kind in "RI" and not abs(grid - grid[flip]).max() <= tolerance:
            return f"is {types}, and its replicas differ"
        if kind == "P":
            grid = grid + grid[flip]
    if meant and not abs(grid - wanted).max() <= tolerance:
        return f"is {types}, and holds {grid[..., 0].tolist()} for {wanted[..., 0].tolist()}"
    return None
