"""Views, and their backward, ``_scatter`` and ``_copy`` forms.

A dimension that a view only moves keeps its label. One that it cuts into stays whole, except
in the forms of a slice that make a new tensor.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial

import torch

from regent._ir.schemas import NamedArgs
from regent._ir.specs import Spec
from regent._sharding.ops._shifts import read_slice, write_slice
from regent._sharding.rank_context import Shard
from regent._sharding.rule import Call, Dim, DimFactor, Factors, Rule, RuleFunction, labels, rule

LINEAR = [(0,)]


def view_rule(*names: str) -> Callable[[RuleFunction], RuleFunction]:
    """Register a function for views and for their ``_copy`` forms."""
    parsed = [name.partition(".") for name in names]
    return rule(*names, *(f"{name}_copy{dot}{overload}" for name, dot, overload in parsed))


def local_shape(argument: str, shard: Shard) -> dict[str, object]:
    return {argument: shard.shape()}


view_rule("_conj", "_neg_view")(Rule("... -> ...", linear=LINEAR))
view_rule("view_as_real")(Rule("... -> ... _", linear=LINEAR))
view_rule("view_as_complex")(Rule("... _ -> ...", linear=LINEAR))


def _spans(shape: Sequence[int]) -> list[tuple[int, int]]:
    """For each dimension, the product of the sizes before it, and through it."""
    return list(itertools.pairwise(math.prod(shape[:end]) for end in range(len(shape) + 1)))


def _common_factors(before: Sequence[int], after: Sequence[int]) -> list[list[Dim]]:
    """Labels for two shapes of the same elements, of which there is at least one.

    Two dimensions share the factor that runs from the least common multiple of their spans'
    starts to the greatest common divisor of their ends, if the one divides the other.
    """
    sides = _spans(before), _spans(after)
    shared: list[tuple[int, int, tuple[int, int]]] = []
    for i, (start, end) in enumerate(sides[0]):
        overlaps = [
            (math.lcm(start, other_start), math.gcd(end, other_end), (i, j))
            for j, (other_start, other_end) in enumerate(sides[1])
        ]
        overlaps = [(low, high, pair) for low, high, pair in overlaps if high % low == 0]
        if start < end:
            shared += [(low, high, pair) for low, high, pair in overlaps if low < high]
        elif overlaps:  # A batch of one can be split too. It goes to a dimension like it, if any.
            taken = {j for _, _, (_, j) in shared}
            in_order = [o for o in overlaps if o[2][1] >= max(taken, default=0)]
            shared += sorted(in_order, key=lambda o: (after[o[2][1]] > 1, o[2][1] in taken))[:1]

    def parts(side: int, dim: int) -> list[DimFactor]:
        (reached, end), found = sides[side][dim], []
        for low, high, pair in shared:
            if pair[side] == dim:
                found += [DimFactor(None, low // reached), DimFactor(pair, high // low)]
                reached = high
        found.append(DimFactor(None, end // reached))
        return [part for part in found if part != (None, 1)] or [DimFactor(None, 1)]

    return [[parts(side, dim) for dim in range(len(sides[side]))] for side in (0, 1)]


def _view_as_shard(shard: Shard, args: NamedArgs) -> torch.Tensor:
    return args["self"].view(shard.shape())


@view_rule("view")
@rule("_unsafe_view", "_reshape_alias", "_reshape_copy")
def _reshape(call: Call) -> Factors:
    source, output = call["self"], call.output
    if not source.numel:
        return Factors([], [None], LINEAR)
    before, after = _common_factors(source.shape, output.shape)
    if call.name == "_reshape_alias":  # Its strides are those of the whole tensor.
        return Factors([before], [after], LINEAR, local=_view_as_shard)
    return Factors([before], [after], LINEAR, rewrite=partial(local_shape, "size"))


@view_rule("view.dtype")
def _reinterpret(call: Call) -> Factors:
    source = call["self"]
    dims = labels(source, without=[] if source.itemsize == call.output.itemsize else [-1])
    return Factors([dims], [dims])


@view_rule("t")
def _reverse(call: Call) -> Factors:
    dims = labels(call["self"])
    return Factors([dims], [dims[::-1]], LINEAR)


@view_rule("transpose.int")
def _transpose(call: Call) -> Factors:
    dims, a, b = labels(call["self"]), call["dim0"], call["dim1"]
    swapped = list(dims)
    if dims:
        swapped[a], swapped[b] = dims[b], dims[a]
    return Factors([dims], [swapped], LINEAR)


@view_rule("permute")
def _permute(call: Call) -> Factors:
    dims = labels(call["self"])
    return Factors([dims], [[dims[dim] for dim in call["dims"]]], LINEAR)


@view_rule("unsqueeze")
def _unsqueeze(call: Call) -> Factors:
    dims = labels(call.output, without=[call["dim"]])
    return Factors([labelled(dims)], [dims], LINEAR)


def labelled(dims: Sequence[Dim]) -> list[Dim]:
    return [dim for dim in dims if dim is not None]


def _squeeze_only(dims: list[int], copy: bool, shard: Shard, args: NamedArgs) -> torch.Tensor:
    squeeze = torch.ops.aten.squeeze_copy if copy else torch.ops.aten.squeeze
    return squeeze.dims(args["self"], dims)


@view_rule("squeeze")
def _squeeze(call: Call) -> Factors:
    """A shard may have size 1 where the whole tensor does not, and must keep that dimension."""
    source = call["self"]
    asked = call.get("dim", range(len(source.shape)))
    asked = [asked] if isinstance(asked, int) else list(asked)
    gone = [dim for dim in asked if not source.shape or source.shape[dim] == 1]
    dims = labels(source, without=gone)
    local = None if gone == asked else partial(_squeeze_only, gone, call.name != "squeeze")
    return Factors([dims], [labelled(dims)], LINEAR, local=local)


@view_rule("expand")
def _expand(call: Call) -> Factors:
    source, output = call["self"], call.output
    dims = [
        dim if source.shape[dim] == output.shape[dim] else None
        for dim in range(-len(source.shape), 0)
    ]
    new = [None] * (len(output.shape) - len(dims))
    return Factors([dims], [[*new, *dims]], LINEAR, rewrite=partial(local_shape, "size"))


#: Labels for a tensor and for a window on it, given the call and their two specs.
_Window = Callable[[Call, Spec, Spec], tuple[list[Dim], list[Dim]]]


def _select(call: Call, base: Spec, view: Spec) -> tuple[list[Dim], list[Dim]]:
    dims = labels(base, without=[call["dim"]])
    return dims, labelled(dims)


def _slice(call: Call, base: Spec, view: Spec) -> tuple[list[Dim], list[Dim]]:
    """Bounds that cover a whole dimension are clamped to cover any shard of it."""
    covers = base.shape == view.shape and call["step"] == 1
    dims = labels(base, without=[] if covers else [call["dim"]])
    return dims, dims


def _diagonal(call: Call, base: Spec, view: Spec) -> tuple[list[Dim], list[Dim]]:
    dims = labels(base, without=[call["dim1"], call["dim2"]])
    return dims, [*labelled(dims), None]


def _unfold(call: Call, base: Spec, view: Spec) -> tuple[list[Dim], list[Dim]]:
    dims = labels(base, without=[call.get("dimension", call.get("dim"))])
    return dims, [*dims, None]


def _read(window: _Window, call: Call) -> Factors:
    base, view = window(call, call["self"], call.output)
    return Factors([base], [view], LINEAR)


def _embed(window: _Window, call: Call) -> Factors | None:
    gradient = call.operands[0]
    base, view = window(call, call.output, gradient)
    if len(view) != len(gradient.shape):  # It is broadcast.
        return None
    return Factors([view], [base], LINEAR, rewrite=partial(local_shape, "input_sizes"))


def _write(window: _Window, call: Call) -> Factors:
    base, view = window(call, call["self"], call["src"])
    return Factors([base, view], [base], [(0, 1)])


for _name, _overload, _window in (
    ("select", ".int", _select),
    ("diagonal", "", _diagonal),
    ("unfold", "", _unfold),
):
    view_rule(_name + _overload)(partial(_read, _window))
    rule(f"{_name}_backward")(partial(_embed, _window))
    if _window is not _unfold:
        rule(f"{_name}_scatter")(partial(_write, _window))

rule("slice.Tensor")(partial(_read, _slice))


@rule("diag_embed")
def _diag_embed(call: Call) -> Factors:
    base, diagonal = _diagonal(call, call.output, call["self"])
    return Factors([diagonal], [base], LINEAR)


def _indices(call: Call, base: Spec) -> range | None:
    """Those that a slice takes, unless it takes all."""
    every = range(base.shape[call["dim"]])
    indices = every[call["start"] : call["end"] : call["step"]]
    return None if indices == every else indices


@rule("slice_copy.Tensor")
def _slice_copy(call: Call) -> Factors:
    indices = _indices(call, call["self"])
    return read_slice(call, indices) if indices else _read(_slice, call)


@rule("slice_backward")
def _slice_backward(call: Call) -> Factors | None:
    shape, indices = list(call.output.shape), _indices(call, call.output)
    shape[call["dim"]] = len(indices or ())
    is_exact = indices and call["grad_output"].shape == tuple(shape)
    return write_slice(call, indices) if indices and is_exact else _embed(_slice, call)


@rule("slice_scatter")
def _slice_scatter(call: Call) -> Factors:
    indices = _indices(call, call["self"])
    return write_slice(call, indices) if indices else _write(_slice, call)
