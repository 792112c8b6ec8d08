"""Collectives and transfers, against one tensor that holds every rank's piece."""

import functools

import pytest
import torch
from torch.testing import assert_close

import regent
from regent import R, V, errors
from regent._comm.collectives import _ONE_ROUND_BYTES

FOLDS = {
    "sum": lambda t: t.sum(0, dtype=t.dtype),
    "avg": lambda t: t.mean(0),
    "product": lambda t: t.prod(0, dtype=t.dtype),
    "min": lambda t: t.amin(0),
    "max": lambda t: t.amax(0),
    "band": lambda t: functools.reduce(torch.bitwise_and, t),
    "bor": lambda t: functools.reduce(torch.bitwise_or, t),
    "bxor": lambda t: functools.reduce(torch.bitwise_xor, t),
    "stack": lambda t: t,
}
#: The ranks of each group of the dp=2 by tp=2 mesh.
GROUPS = {"dp": [[0, 2], [1, 3]], (): [[0, 1, 2, 3]], ("tp", "dp"): [[0, 2, 1, 3]]}


def deal(mesh, whole):
    """Give each rank its row of `whole`."""
    with mesh.activate():
        rows = torch.empty(whole.shape, dtype=whole.dtype).copy_(whole.detach())
    return rows.index_select(0, mesh.rank().view(1))[0].clone().requires_grad_(whole.requires_grad)


def collect(tensor):
    return torch.stack(regent.fetch_shards(tensor).result())


def oracle(whole, dims, reduction, scatter):
    results = {}
    for group in GROUPS[dims]:
        for index, rank in enumerate(group):
            results[rank] = FOLDS[reduction](whole[group, index] if scatter else whole[group])
    return torch.stack([results[rank] for rank in range(4)])


def check_gradients(source, whole, program, expected_program):
    """Compare values and two derivatives of a loss that weights every rank differently."""
    piece, expected = deal(source, whole.requires_grad_()), expected_program(whole)
    result, weights = program(piece), torch.randn_like(expected)
    assert_close(collect(result), expected)
    losses = (
        (result.square() * deal(result.mesh, weights)).sum(),
        (expected.square() * weights).sum(),
    )
    slopes = [
        torch.autograd.grad(loss, leaf, create_graph=True)[0]
        for loss, leaf in zip(losses, (piece, whole), strict=True)
    ]
    assert_close(collect(slopes[0]), slopes[1])
    for slope in slopes:
        slope.square().sum().backward()
    assert_close(collect(piece.grad), whole.grad)


@pytest.mark.parametrize("scatter", [False, True])
@pytest.mark.parametrize("dims", GROUPS)
@pytest.mark.parametrize("reduction", FOLDS)
def test_every_reduction(grid, reduction, dims, scatter):
    whole = torch.randint(1, 9, (4, len(GROUPS[dims][0]), 3))
    whole = whole.double() if reduction == "avg" else whole
    piece = deal(grid, whole)
    result = piece.reduce(dims, reduction, scatter)
    assert_close(collect(result), oracle(whole, dims, reduction, scatter))
    assert_close(collect(piece), whole)
    assert regent.type_of(result)["dp"] is (V if scatter else R)


@pytest.mark.parametrize("scatter", [False, True])
@pytest.mark.parametrize("dims", ["dp", ("tp", "dp")])
@pytest.mark.parametrize("reduction", ["sum", "avg", "product", "min", "max", "stack"])
def test_every_gradient(grid, reduction, dims, scatter):
    whole = torch.randn(4, len(GROUPS[dims][0]), 3, dtype=torch.float64)
    call = (dims, reduction, scatter)
    check_gradients(grid, whole, lambda t: t.reduce(*call), lambda t: oracle(t, *call))


@pytest.mark.parametrize("reduction", ["sum", "stack"])
@pytest.mark.parametrize(
    "piece",
    [
        *(lambda t: t[..., 0, 0], lambda t: t[..., :0], lambda t: t.mT, lambda t: t[..., ::2]),
        *(lambda t: t > 4, lambda t: t.short(), lambda t: t.bfloat16(), lambda t: (t * 1j).conj()),
        lambda t: t[..., :1].expand_as(t),
    ],
)
def test_any_layout_and_dtype(grid, piece, reduction):
    whole = torch.randint(9, (4, 2, 3)).float()
    result = piece(deal(grid, whole)).reduce("dp", reduction)
    assert_close(collect(result), oracle(piece(whole), "dp", reduction, False))


@pytest.mark.parametrize("scatter", [False, True])
@pytest.mark.parametrize("reduction", ["avg", "stack"])
def test_a_group_of_one_copies(grid, reduction, scatter):
    piece = deal(grid.slice(dp=slice(1), tp=0), torch.ones(1, 1, 2))
    result = piece.reduce("dp", reduction, scatter)
    piece.zero_()
    assert_close(regent.inspect(result), FOLDS[reduction](torch.ones((1, 1, 2)[scatter:])))


@pytest.mark.parametrize(
    ("reduction", "scatter"), [("sum", False), ("max", False), ("stack", True)]
)
def test_reducing_a_view_in_place(grid, reduction, scatter):
    def in_place(t):
        t = t * 1
        t[:, 1].reduce_("dp", reduction, scatter)
        return t

    def expected(t):
        return torch.stack([t[..., 0], oracle(t[..., 1], "dp", reduction, scatter)], -1)

    whole = torch.randn(4, 2, 2, dtype=torch.float64)
    result = in_place(deal(grid, whole))
    assert_close(collect(result), expected(whole))
    assert regent.type_of(result) == {"dp": V, "tp": V}
    check_gradients(grid, whole, in_place, expected)


def test_reducing_in_place_counts_as_a_write(pair):
    with pair.activate():
        factor, weight = torch.ones(1), torch.ones(1, requires_grad=True)
    loss = (factor * weight).sum()
    assert factor.reduce_("dp") is factor
    assert factor.item() == 2
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with pytest.raises(RuntimeError, match="leaf"):
        weight.reduce_("dp")


def test_out_receives_the_result(pair):
    out = deal(pair, torch.zeros(2, 2, dtype=torch.int64))
    assert pair.rank("dp").reduce("dp", "stack", out=out) is out
    assert out.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda t: t.reduce("pp"), KeyError, "no dimension 'pp'"),
        (lambda t: t.reduce(0), TypeError, "by name"),
        (lambda t: t.reduce(("dp", "dp")), ValueError, "repeated"),
        (lambda t: t.reduce("dp", "mean"), ValueError, "unknown reduction"),
        (lambda t: t.reduce("dp", scatter=True), TypeError, "first dimension must be 2"),
        (lambda t: t.reduce("dp", "band"), TypeError, "integers"),
        (lambda t: t.long().reduce("dp", "avg"), TypeError, "cannot average"),
        (lambda t: t.to(torch.float8_e5m2).reduce("dp"), TypeError, "little arithmetic"),
        (lambda t: t.reduce("dp", out=t[0]), ValueError, "out must be"),
        (lambda t: t.reduce("dp", out=[0]), TypeError, "out must be"),
        (lambda t: t.reduce("dp", out=torch.ones(3)), errors.PlainTensorError, None),
        (lambda t: t.reduce_("dp", out=t), ValueError, "itself"),
        (lambda t: t.reduce_("dp", "stack"), ValueError, "changes the shape"),
        (lambda t: t.expand(2, 3).reduce_("dp"), RuntimeError, "single memory location"),
        (lambda t: regent.reduce_([t, torch.ones(1)], "dp"), errors.PlainTensorError, None),
        (lambda t: regent.reduce_([t, t.long()], "dp", "avg"), TypeError, "cannot average"),
        (lambda t: t.to_mesh("dp"), TypeError, "must be a Mesh"),
        (lambda t: t.to_mesh(t.mesh.slice(dp=0)), ValueError, "slice_mesh"),
        (lambda t: t.to_mesh(t.mesh.slice(dp=slice(1))), ValueError, "dp=2"),
        (lambda t: regent.inspect(t.slice_mesh(dp=1)), TypeError, "follow it with to_mesh"),
        (lambda t: t.slice_mesh(dp=2), IndexError, "out of range"),
    ],
)
def test_a_bad_call_raises_and_changes_nothing(grid, call, error, text):
    whole = torch.randn(4, 3)
    piece = deal(grid, whole)
    with pytest.raises(error, match=text):
        call(piece)
    assert_close(collect(piece), whole)


@pytest.mark.parametrize(
    ("move", "senders"),
    [
        (lambda t, m: t.to_mesh(m), [0, 1, 2, 3]),
        (lambda t, m: t.to_mesh(m.rotate(tp=1)), [0, 1, 2, 3]),
        (lambda t, m: t.to_mesh(m.rename(dp="tp", tp="dp")), [0, 2, 1, 3]),
        (lambda t, m: t.slice_mesh(dp=0).to_mesh(m.slice(dp=1)), [0, 1]),
        (lambda t, m: t.slice_mesh(tp=1).to_mesh(m), [1, 1, 3, 3]),
        (lambda t, m: t.slice_mesh(tp=1).to_mesh(m.rotate(dp=1)), [1, 1, 3, 3]),
        (lambda t, m: t.slice_mesh(dp=1).slice_mesh(tp=0).to_mesh(m), [2, 2, 2, 2]),
        (lambda t, m: t.slice_mesh(dp=0, tp=0).to_mesh(m.slice(dp=1)), [0, 0]),
    ],
)
def test_transfers_and_their_gradients(grid, move, senders):
    whole = torch.randn(4, 3, dtype=torch.float64)
    check_gradients(grid, whole, lambda t: move(t, grid), lambda t: t[senders])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex64])
def test_the_gradient_of_a_broadcast_in_other_dtypes(pair, dtype):
    piece = deal(pair, torch.ones(2, 1, dtype=dtype, requires_grad=True))
    result = piece.slice_mesh(dp=1).to_mesh(pair)
    result.backward(torch.ones_like(result) + pair.rank("dp"))
    assert collect(piece.grad).tolist() == [[0], [3]]


def test_a_rotated_mesh_shifts_around_a_ring(grid):
    ring = grid.flatten("ring")
    shifted = ring.rotate(ring=1)
    pairs = torch.stack([shifted.process_idx(), ring.process_idx().to_mesh(shifted)])
    assert collect(pairs).tolist() == [[1, 0], [2, 1], [3, 2], [0, 3]]


def test_a_transfer_never_aliases_and_a_broadcast_is_one_collective(grid):
    source, before = grid.process_idx(), grid.stats()["collectives"]
    same, spread = source.to_mesh(grid), source.slice_mesh(dp=1, tp=1).to_mesh(grid)
    source.zero_()
    assert (collect(same).tolist(), spread.item()) == ([0, 1, 2, 3], 3)
    assert grid.stats()["collectives"]["broadcast"] == before.get("broadcast", 0) + 1


def test_reducing_to_another_mesh(grid):
    row, whole = grid.slice(dp=1), torch.randn(4, 3, dtype=torch.float64)
    check_gradients(grid, whole, lambda t: t.reduce("dp", mesh=row), lambda t: t[:2] + t[2:])


def test_free_functions_map_over_containers(grid):
    tree = {"a": [grid.process_idx(), None], "b": "text"}
    assert regent.inspect(regent.reduce(tree, "dp")) == {"a": [2, None], "b": "text"}
    moved = regent.to_mesh(regent.slice_mesh(tree, dp=1), grid)
    assert collect(moved["a"][0]).tolist() == [2, 3, 2, 3]


def test_tied_weights_are_reduced_once(pair):
    with pair.activate():
        model = torch.nn.Sequential(torch.nn.LayerNorm(2), torch.nn.LayerNorm(2))
    model[1].weight = model[0].weight
    regent.reduce_(model.state_dict(), "dp")
    assert model[0].weight.tolist() == [2, 2]


def test_threads_communicate_but_not_with_processes(grid, threads):
    assert threads.process_idx().reduce(()).item() == 6
    with pytest.raises(ValueError, match="local mesh"):
        threads.process_idx().to_mesh(grid)


@pytest.mark.parametrize("reduction", ["sum", "max", "stack"])
@pytest.mark.parametrize("extra", [0, 1], ids=["one round", "ring"])
def test_both_algorithms_agree_at_the_size_between_them(grid, reduction, extra):
    whole = torch.randn(4, _ONE_ROUND_BYTES // 16 + extra)
    result = deal(grid, whole).reduce((), reduction)
    assert_close(collect(result), oracle(whole, (), reduction, False))
