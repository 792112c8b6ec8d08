"""Every pair of types of every collective and cast, against its definition in one process."""

import contextlib
import functools
import itertools
from typing import NamedTuple

import pytest
import torch

from regent import I, P, R, S, V, spmd
from tests.spmd.ranks import BOTH, TEAMS, collect, on_plain_tensors, spread

SHARDS = [S(0), S(1), S(-1)]
X = [V, *SHARDS]
TYPES = [R, I, P, *X]
DUAL = {R: P, P: R}


# What a group computes, from a list with each rank's input.


def joined(xs, src, dim=0):
    return torch.stack(xs, dim) if src is V else torch.cat(xs, src.dim)


def pieces(x, dst, count, dim=0):
    return x.unbind(dim) if dst is V else x.chunk(count, dst.dim)


def identity(xs, src, dst):
    return xs


def summed(xs, src, dst):
    return [sum(xs)] * len(xs)


def gathered(xs, src, dst, gather_dim=0):
    return [joined(xs, src, gather_dim)] * len(xs)


def scattered(xs, src, dst, scatter_dim=0):
    return pieces(sum(xs), dst, len(xs), scatter_dim)


def exchanged(xs, src, dst, split_dim=0, concat_dim=0):
    if (src, dst) != (V, V):
        src, dst = (S(0) if side is V else side for side in (src, dst))
    sent = [pieces(x, dst, len(xs), split_dim) for x in xs]
    return [joined([row[k] for row in sent], src, concat_dim) for k in range(len(xs))]


def own_piece(xs, src, dst):
    return [pieces(x, dst, len(xs))[k] for k, x in enumerate(xs)]


def first_only(xs, src, dst):
    return [x * (k == 0) for k, x in enumerate(xs)]


def placed(xs, src, dst):
    return [joined([x * (j == k) for j in range(len(xs))], src) for k, x in enumerate(xs)]


EXPERT = True
#: The function, its sources and destinations, what it computes, and whether it is gated.
TABLE = [
    ("all_reduce", [P, V], [R, I], summed, False),
    ("all_gather", X, [R, I], gathered, False),
    ("reduce_scatter", [P, V], X, scattered, False),
    ("all_to_all", X, X, exchanged, False),
    ("convert", [I], [R], identity, False),
    ("convert", [R], [I], identity, EXPERT),
    ("convert", [R, I], X, own_piece, False),
    ("convert", [R], [P], first_only, False),
    ("convert", [I], [P], first_only, EXPERT),
    ("convert", X, [P], placed, EXPERT),
    ("convert", [V], SHARDS, identity, False),
    ("convert", SHARDS, [V], identity, False),
    *[("convert", [kind], [kind], identity, False) for kind in TYPES],
    ("reinterpret", [V], [P], identity, False),
    ("reinterpret", [I], [V], identity, False),
    ("reinterpret", [R], [V, P, I], identity, EXPERT),
    ("reinterpret", [I], [P, R], identity, EXPERT),
    *[("reinterpret", [kind], [kind], identity, False) for kind in (R, I, V, P)],
    ("redistribute", X, [R, I], gathered, False),
    ("redistribute", [P], [R, I], summed, False),
    ("redistribute", [P], X, scattered, False),
    ("redistribute", SHARDS, SHARDS, exchanged, False),
    ("redistribute", [R, I], [R, I], identity, False),
    ("redistribute", [R, I], X, own_piece, False),
    ("redistribute", [R, I], [P], first_only, False),
    ("redistribute", X, [P], placed, False),
    ("redistribute", [V], SHARDS, identity, False),
    ("redistribute", SHARDS, [V], identity, False),
    *[("redistribute", [kind], [kind], identity, False) for kind in TYPES],
    ("shard", [R, I], SHARDS, own_piece, False),
    ("shard", [V], SHARDS, identity, False),
    *[("shard", [kind], [kind], identity, False) for kind in SHARDS],
    ("unshard", SHARDS, [R, I], gathered, False),
]


class Case(NamedTuple):
    function: str
    src: object
    dst: object
    definition: object
    expert: bool = False
    options: dict = {}

    def __str__(self):
        return f"{self.function} {self.src} to {self.dst} {self.options}"

    def call(self, x, axis):
        if self.function == "invariant_to_replicate":
            return spmd.invariant_to_replicate(x, axis)
        options = self.options | ({"expert_mode": True} if self.expert else {})
        return getattr(spmd, self.function)(x, axis, src=self.src, dst=self.dst, **options)

    def define(self, xs):
        return self.definition(xs, self.src, self.dst, **self.options)


LEGAL = {
    (function, src, dst): Case(function, src, dst, definition, expert)
    for function, sources, destinations, definition, expert in TABLE
    for src, dst in itertools.product(sources, destinations)
}
CASES = [
    *LEGAL.values(),
    Case("invariant_to_replicate", I, R, identity),
    *[Case("all_gather", V, R, gathered, options={"gather_dim": d}) for d in (1, 3, -1)],
    *[Case("reduce_scatter", P, V, scattered, options={"scatter_dim": d}) for d in (1, -1)],
    *[
        Case("all_to_all", V, V, exchanged, options={"split_dim": a, "concat_dim": b})
        for a, b in [(0, 1), (1, 0), (2, 2), (-1, 0), (1, -1)]
    ],
]
ILLEGAL = [
    key
    for key in itertools.product(dict.fromkeys(row[0] for row in TABLE), TYPES, TYPES)
    if key not in LEGAL
]


def local(kind):
    return V if isinstance(kind, S) else kind


def drawn(shape, kind, teams, generator):
    """Whole numbers, so that sums are exact."""
    values = list(torch.randint(-99, 99, (4, *shape), generator=generator).double())
    for team, k in itertools.product(teams, range(4)):
        if k in team and kind in (R, I):
            values[k] = values[team[0]]
    return values


def data(case, axis):
    """For each rank, an input, a gradient of the result, and one of the input's gradient."""
    teams, generator = TEAMS[axis], torch.Generator().manual_seed(0)
    count = len(teams[0])
    shape = [2 * count] * 3
    if case.dst is V and case.definition is not identity:
        shape[case.options.get("scatter_dim", case.options.get("split_dim", 0))] = count
    out_shape = case.define([torch.zeros(shape)] * count)[0].shape
    return (
        drawn(shape, case.src, teams, generator),
        drawn(out_shape, DUAL.get(case.dst, case.dst), teams, generator),
        drawn(shape, case.src, teams, generator),
    )


def differentiated(case, axis, x, dy, ddx):
    """The result and its first two derivatives, and their types along `axis`."""
    for tensor, kind in ((x, case.src), (dy, DUAL.get(case.dst, case.dst)), (ddx, case.src)):
        spmd.assert_type(tensor, {axis: kind}, V)
    y = case.call(x.requires_grad_(), axis)
    (dx,) = torch.autograd.grad(y, x, dy.requires_grad_(), create_graph=True)
    (ddy,) = torch.autograd.grad(dx, dy, ddx)
    types = [spmd.maybe_get_axis_local_type(tensor, axis) for tensor in (y, dx, ddy)]
    return [y.detach(), dx.detach(), ddy], types


def verify(case, axis, results):
    """An I value counts once in the product with its gradient, and any other on each rank."""
    xs, dys, ddxs = data(case, axis)
    for team in TEAMS[axis]:
        ys, dxs, ddys = zip(*(results[k] for k in team), strict=True)
        free = [xs[k].clone().requires_grad_() for k in team[: 1 if case.src in (R, I) else None]]
        defined = case.define(free * (len(team) // len(free)))
        terms = [(y * dys[k]).sum() for y, k in zip(defined, team, strict=True)]
        adjoint = torch.autograd.grad(terms[0] if case.dst is I else sum(terms), free)
        if case.src is R:
            dxs = [sum(dxs)]
        expected = [
            defined,
            adjoint * (len(dxs) // len(free)),
            case.define([ddxs[k] for k in team]),
        ]
        found = [ys, dxs, ddys]
        torch.testing.assert_close(found, expected, rtol=0, atol=0, msg=lambda m: f"{case}: {m}")


def verify_types(case, types):
    src, dst = local(case.src), local(case.dst)
    assert types == [dst, DUAL.get(src, src), dst], str(case)


@pytest.mark.parametrize("axis", ["tp", ("tp", "dp")], ids=str)
def test_every_legal_pair_has_its_values_and_adjoints_on_remote_tensors(grid, axis):
    tensors = []
    for case in CASES:
        inputs = [spread(grid, values) for values in data(case, axis)]
        results, types = differentiated(case, axis, *inputs)
        verify_types(case, types)
        tensors.append(results)
    for case, *results in zip(CASES, *collect(tensors), strict=True):
        verify(case, axis, results)


def run_every_case(axis, checked, rank, groups):
    inputs = [[values[rank].clone() for values in data(case, axis)] for case in CASES]
    with spmd.typecheck() if checked else contextlib.nullcontext():
        pairs = zip(CASES, inputs, strict=True)
        return [differentiated(case, groups[axis], *tensors) for case, tensors in pairs]


@pytest.mark.parametrize(("axis", "checked"), [("dp", False), (BOTH, True)], ids=str)
def test_every_legal_pair_has_its_values_and_adjoints_on_plain_tensors(grid, axis, checked):
    ranks = on_plain_tensors(grid, functools.partial(run_every_case, axis, checked))
    for case, *outcomes in zip(CASES, *ranks, strict=True):
        verify(case, axis, [results for results, _ in outcomes])
        for _, types in outcomes * checked:
            verify_types(case, types)


def test_every_other_pair_raises(typed):
    for function, src, dst in ILLEGAL:
        expert = {"expert_mode": True} if function in ("convert", "reinterpret") else {}
        with pytest.raises(ValueError, match=r"cannot turn|needs (src|dst)=S"):
            getattr(spmd, function)(typed((2, 2, 2), tp=src), "tp", src=src, dst=dst, **expert)
            pytest.fail(f"{function} took {src} to {dst}")


def test_rare_casts_need_expert_mode(typed):
    for case in filter(lambda case: case.expert, CASES):
        with pytest.raises(ValueError, match="requires expert_mode=True"):
            case._replace(expert=False).call(typed((2, 2, 2), tp=case.src), "tp")


def test_src_has_to_be_the_type_of_a_tensor_that_needs_a_gradient(typed):
    for case, actual in itertools.product(LEGAL.values(), (R, I, V, P)):
        takes_terms = case.definition in (summed, scattered) or case[:3] == ("reinterpret", V, P)
        if actual is local(case.src) or (takes_terms and actual in (V, P)):
            continue
        if case.function in ("redistribute", "shard", "unshard") or {S(1), S(-1)} & {*case[1:3]}:
            continue
        with pytest.raises(spmd.SpmdTypeError, match=f"but it is {actual.value}"):
            case.call(typed((2, 2, 2), grad=True, tp=actual), "tp")


@pytest.mark.parametrize(("actual", "src"), [(R, I), (I, R)])
def test_r_and_i_stand_for_each_other_without_a_gradient(typed, actual, src):
    y = spmd.convert(typed(4, tp=actual), "tp", src=src, dst=S(0))
    assert spmd.get_axis_local_type(y, "tp") is V


@pytest.mark.parametrize("cast", [spmd.convert, spmd.reinterpret, spmd.redistribute])
@pytest.mark.parametrize("kind", [R, I, V, P])
def test_a_cast_to_the_same_type_returns_its_input(typed, cast, kind):
    x = typed(4, grad=True, tp=kind)
    assert cast(x, "tp", src=kind, dst=kind) is x
