"""Uneven pieces, dtypes, layouts and writes in place."""

import functools

import pytest
import torch

import regent
from regent import I, P, R, S, SpmdTypeError, V, spmd
from tests.spmd.ranks import BOTH, collect, on_plain_tensors, spread

bf16, f32, f64 = torch.bfloat16, torch.float32, torch.float64
SIZES = [3, 0, 1, 2]
WHOLE = torch.arange(12.0).view(2, 6)
PIECES = WHOLE.split(SIZES, 1)
#: How many rows each rank sends to each.
SENT = [[1, 1, 1, 1], [0, 2, 0, 1], [3, 0, 0, 0], [0, 0, 0, 0]]


def equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def with_gradient(call, x, src, dy):
    x = spmd.assert_type(x.clone().requires_grad_(), src)
    with spmd.typecheck():
        y = call(x)
    return y.detach(), torch.autograd.grad(y, x, dy)[0]


def rows_of(rank):
    return 10.0 * rank + torch.arange(sum(SENT[rank]))[:, None]


def uneven(rank, groups):
    own, scaled, five = PIECES[rank], WHOLE * (rank + 1), WHOLE[:, :5]
    gather = functools.partial(spmd.all_gather, axis=BOTH, src=S(-1), split_sizes=SIZES)
    scatter = functools.partial(spmd.reduce_scatter, axis=BOTH, dst=S(1), split_sizes=SIZES)
    keep = functools.partial(spmd.convert, axis=groups[BOTH], dst=S(1))
    received = [sent[rank] for sent in SENT]
    sizes = {"input_split_sizes": SENT[rank], "output_split_sizes": received}
    fifth = five.split([2, 2, 1, 0], 1)[rank]
    return {
        "gather R": with_gradient(lambda x: gather(x, dst=R), own, V, scaled),
        "gather I": with_gradient(lambda x: gather(x, dst=I), own, V, WHOLE),
        "scatter": with_gradient(scatter, scaled, P, own),
        "keep R": with_gradient(lambda x: keep(x, src=R), five, R, fifth),
        "keep I": with_gradient(lambda x: keep(x, src=I), five, I, fifth),
        "exchange": with_gradient(
            lambda x: spmd.all_to_all(x, BOTH, src=S(0), dst=S(0), **sizes),
            rows_of(rank),
            V,
            torch.full((sum(received), 1), float(rank)),
        ),
    }


def test_uneven_pieces_have_their_values_and_gradients_on_plain_tensors(grid):
    ranks = on_plain_tensors(grid, uneven)
    five = WHOLE[:, :5]
    equal(sum(found["keep R"][1] for found in ranks), five)
    for rank, found in enumerate(ranks):
        equal(found["gather R"], (WHOLE, PIECES[rank] * 10))
        equal(found["gather I"], (WHOLE, PIECES[rank]))
        equal(found["scatter"], (PIECES[rank] * 10, WHOLE))
        equal(found["keep I"], (five.split([2, 2, 1, 0], 1)[rank], five))
        equal(found["keep R"][0], found["keep I"][0])
        arrived = torch.cat([rows_of(k).split(SENT[k])[rank] for k in range(4)])
        receivers = torch.arange(4.0).repeat_interleave(torch.tensor(SENT[rank]))
        equal(found["exchange"], (arrived, receivers[:, None]))


def test_uneven_pieces_raise_on_remote_tensors(threads):
    with threads.activate():
        x = torch.ones(4, 3)
    for call in (
        lambda: spmd.all_gather(x, "tp", src=S(0), dst=R, split_sizes=[4, 1]),
        lambda: spmd.reduce_scatter(x, "tp", dst=S(0), split_sizes=[3, 1]),
        lambda: spmd.all_to_all(x, "tp", input_split_sizes=[3, 1], output_split_sizes=[3, 3]),
        lambda: spmd.convert(x, "tp", src=R, dst=S(1)),
    ):
        with pytest.raises(ValueError, match="one shape on all ranks"):
            call()
    assert spmd.all_gather(x, "tp", src=S(0), dst=R, split_sizes=[4, 4]).shape == (8, 3)


@pytest.mark.parametrize(
    ("function", "options", "error", "message"),
    [
        ("all_gather", {"dst": R, "split_sizes": [4, 4]}, ValueError, "needs S"),
        ("all_gather", {"src": S(0), "dst": R, "split_sizes": [4]}, ValueError, "each of 2"),
        ("all_gather", {"src": S(0), "dst": R, "split_sizes": [3, 3]}, ValueError, "it has 4"),
        ("all_gather", {"src": S(0), "dst": R, "gather_dim": 1}, ValueError, "beside S"),
        ("all_gather", {"src": S(2), "dst": R}, IndexError, "out of range"),
        ("all_gather", {"src": S(0, groups=2), "dst": R}, ValueError, "src must be"),
        ("reduce_scatter", {}, ValueError, "has to be 2"),
        ("reduce_scatter", {"dst": S(1)}, ValueError, "a multiple of 2"),
        ("reduce_scatter", {"dst": S(0), "split_sizes": [1, 1]}, ValueError, "add up to 4"),
        ("reduce_scatter", {"dst": S(0), "split_sizes": [5, -1]}, ValueError, "each of 2"),
        ("all_to_all", {"dst": S(1), "input_split_sizes": [2, 1]}, ValueError, "dimension 0"),
        ("all_to_all", {"input_split_sizes": [2, 1]}, ValueError, "add up to 4"),
        ("all_reduce", {"dst": "R"}, ValueError, "dst must be"),
        ("all_reduce", {"dst": R, "inplace": True, "op_dtype": f32}, ValueError, "in-place"),
        ("all_reduce", {"dst": R, "inplace": True, "out_dtype": f32}, ValueError, "in-place"),
        ("all_reduce", {"dst": R, "op_dtype": "cpu"}, TypeError, "op_dtype"),
        ("all_reduce", {"dst": R, "backward_options": {"out_dtype": 3}}, TypeError, "out_dtype"),
        ("all_reduce", {"dst": R, "backward_options": {"dtype": f32}}, ValueError, "'dtype'"),
        (
            "all_reduce",
            {"dst": R, "backward_options": {"backward_options": {"dtype": f32}}},
            ValueError,
            "'dtype'",
        ),
    ],
)
def test_bad_options_are_named(typed, function, options, error, message):
    with pytest.raises(error, match=message):
        getattr(spmd, function)(typed((4, 3), tp=V), "tp", **options)


#: A sum of the two is exact in float32, and loses the second in bfloat16.
TERMS = [torch.tensor([256.0, 1.0]), torch.tensor([1.0, 256.0])] * 2
FINE = torch.tensor([257.0, 257.0])


def dtypes_and_layouts(make, axis):
    """`make` gives this rank's entry of a list, as a new tensor."""
    half = [term.bfloat16() for term in TERMS]
    grids = [torch.arange(6.0).view(2, 3) * (k + 1) for k in range(4)]
    found = {
        "plain sum": spmd.all_reduce(make(half), axis, dst=R),
        "op_dtype": spmd.all_reduce(make(half), axis, dst=R, op_dtype=f32, async_op=True),
        "wide out_dtype": spmd.all_reduce(make(half), axis, dst=R, out_dtype=f32),
        "both": spmd.reduce_scatter(make(TERMS), axis, op_dtype=bf16, out_dtype=f64),
        "narrow out_dtype": spmd.all_reduce(
            make([FINE, -TERMS[0]] * 2), axis, dst=R, out_dtype=bf16
        ),
        "cast": spmd.convert(make([FINE] * 4), axis, src=I, dst=R, op_dtype=bf16, out_dtype=f32),
        "integers": spmd.all_gather(make([t.long() for t in TERMS]), axis, dst=R, out_dtype=f32),
        "booleans": spmd.all_gather(make([t > 1 for t in TERMS]), axis, dst=R),
        "scalars": spmd.all_gather(make([t[0] for t in TERMS]), axis, dst=R),
        "empty": spmd.all_to_all(make(grids)[:, :0], axis, src=S(0), dst=S(1)),
        "transposed": spmd.all_reduce(make(grids).T, axis, dst=R),
        "expanded": spmd.all_reduce(make(TERMS).expand(2, 2), axis, dst=R),
        "in place": (x := make(grids)),
        "strided in place": (y := make(grids)),
    }
    view = x.T
    assert spmd.all_reduce(view, axis, dst=R, inplace=True) is view
    with spmd.no_typecheck():
        spmd.all_reduce(y[:, ::2], axis, dst=R, inplace=True)

    weight = make([FINE] * 4).requires_grad_()
    options = {"out_dtype": bf16, "backward_options": {"op_dtype": f32}}
    spmd.convert(weight, axis, src=I, dst=R, **options).backward(make(half))
    found["wide backward"] = weight.grad
    weight = make([FINE] * 4).requires_grad_()
    options = {"backward_options": {"op_dtype": bf16}}
    spmd.convert(weight, axis, src=I, dst=R, **options).backward(make(TERMS))
    found["narrow backward"] = weight.grad

    weight = spmd.assert_type(make(TERMS).requires_grad_(), {axis: P})
    view = (total := weight * 2)[:1]
    assert spmd.all_reduce(total, axis, dst=R, inplace=True) is total
    view.backward(make(TERMS)[:1])
    return found | {"view of a sum": view.detach(), "through a write": weight.grad}


@pytest.mark.parametrize("setting", ["plain", "remote"])
def test_dtypes_and_layouts_give_the_values_that_they_describe(grid, setting):
    if setting == "plain":
        ranks = on_plain_tensors(
            grid, lambda rank, groups: dtypes_and_layouts(lambda v: v[rank].clone(), "tp")
        )
    else:
        ranks = collect(dtypes_and_layouts(functools.partial(spread, grid), "tp"))
    rounded = torch.tensor([256.0, 256.0])
    for rank, found in enumerate(ranks):
        own, total = (torch.arange(6.0).view(2, 3) * k for k in (rank + 1, 3 if rank < 2 else 7))
        expected = {
            "plain sum": rounded.bfloat16(),
            "op_dtype": FINE,
            "wide out_dtype": rounded,
            "both": rounded[0].double(),
            "narrow out_dtype": torch.tensor([1.0, 256.0], dtype=bf16),
            "cast": rounded,
            "integers": torch.stack(TERMS[:2]),
            "booleans": torch.eye(2).bool(),
            "scalars": TERMS[0],
            "empty": torch.empty(4, 0),
            "transposed": total.T,
            "expanded": FINE.expand(2, 2),
            "in place": total,
            "strided in place": torch.where(torch.arange(3) == 1, own, total),
            "wide backward": FINE,
            "narrow backward": rounded,
            "view of a sum": FINE[:1] * 2,
            "through a write": torch.tensor([514.0, 0.0]),
        }
        equal(found, expected)


@pytest.mark.parametrize(
    ("function", "src", "dst", "sums"),
    [
        ("convert", I, R, True),
        ("reinterpret", I, V, True),
        ("all_reduce", P, R, True),
        ("all_gather", V, R, True),
        ("redistribute", S(0), R, True),
        ("all_reduce", P, I, False),
        ("all_gather", V, I, False),
        ("reduce_scatter", P, V, False),
    ],
)
def test_a_backward_that_sums_narrow_gradients_needs_its_dtype(typed, function, src, dst, sums):
    def call(dtype, grad=True, **options):
        x = typed(torch.randn(2, dtype=dtype), grad=grad, tp=src)
        return getattr(spmd, function)(x, "tp", src=src, dst=dst, **options).dtype

    narrow = [(bf16, {}), (f32, {"op_dtype": bf16}), (f32, {"out_dtype": bf16})]
    for dtype, options in narrow:
        assert call(dtype, grad=False, **options) is bf16
        assert call(dtype, backward_options={"op_dtype": f32}, **options) is bf16
        with torch.no_grad():
            assert call(dtype, **options) is bf16
        if sums:
            with pytest.raises(ValueError, match="Choose the dtype of that sum"):
                call(dtype, **options)
        else:
            assert call(dtype, **options) is bf16


def test_a_sum_in_place_retypes_views_and_cannot_be_repeated(typed):
    x = typed((2, 2), tp=P)
    row = x[0]
    with pytest.raises(SpmdTypeError, match="a part of a larger tensor"):
        spmd.all_reduce(row, "tp", dst=R, inplace=True)
    spmd.all_reduce(x, "tp", dst=I, inplace=True)
    assert spmd.get_axis_local_type(row, "tp") is I
    with pytest.raises(SpmdTypeError, match="once for each rank"):
        spmd.all_reduce(row, "tp", dst=R)


def test_a_leaf_and_an_expanded_tensor_are_not_summed_in_place(typed):
    with pytest.raises(RuntimeError, match="leaf"):
        spmd.all_reduce(typed(2, grad=True, tp=P), "tp", dst=R, inplace=True)
    with pytest.raises(RuntimeError, match=r"single memory location|a part of a larger"):
        spmd.all_reduce(typed(2, tp=P).expand(2, 2), "tp", dst=R, inplace=True)


def test_autograd_notices_a_sum_in_place_of_what_it_saved(typed):
    x, weight = typed(2, tp=P), typed(2, grad=True)
    product = x * weight
    spmd.all_reduce(x, "tp", dst=R, inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward(typed(2, dp=P))


@pytest.mark.parametrize(
    ("src", "dst"), [(P, R), (S(0), R), (P, S(0)), (S(0), S(1)), (R, S(1)), (R, P)], ids=str
)
def test_a_result_can_be_written_and_leaves_its_input_alone(threads, src, dst):
    with threads.activate():
        x = spmd.assert_type(torch.ones(2, 2, requires_grad=True), {"tp": src}, V)
        spmd.redistribute(x, "tp", src=src, dst=dst).mul_(3)
    equal(regent.inspect(x), torch.ones(2, 2))
