import pytest
import torch
from torch import tensor

from regent._ir.layout import Factor, Sharding, whole
from tests.sharding.options import first_rank, problem_of, randn, splits

aten = torch.ops.aten
ROWS, COLUMN = tensor([2, -1, 0, -3]), tensor([[1], [-1], [0]])
MASK = tensor([[1, 0, 1, 1], [0, 0, 0, 0], [0, 1, 0, 0]]).bool()
SLOTS = tensor([[4, 0, 4, 1], [2, 2, 3, 0], [1, 0, 3, 4]])

#: Indices into a [3, 4, 5] tensor, and the dimensions of it that can be split.
SELECTIONS = [
    ([ROWS], {0, 1, 2}),
    ([None, ROWS.int()], {0, 1, 2}),
    ([None, COLUMN, ROWS], {0, 1, 2}),
    ([COLUMN, None, ROWS], {0, 1, 2}),
    ([None, tensor(-1)], {0, 1, 2}),
    ([MASK], {2}),
    ([MASK, ROWS], {2}),
    ([MASK[:, 0], None, COLUMN], {1, 2}),
    ([None, MASK[0]], {0, 2}),
]


@pytest.mark.parametrize(("indices", "dims"), SELECTIONS)
def test_advanced_indexing_reads_from_a_split_source(indices, dims):
    assert splits(aten.index.Tensor, randn(3, 4, 5), indices) == dims


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize(("indices", "dims"), SELECTIONS)
def test_advanced_indexing_writes_to_a_split_destination(indices, dims, accumulate):
    x = randn(3, 4, 5)
    values = randn(*aten.index(x, indices).shape)
    assert splits(aten.index_put.default, x, indices, values, accumulate) == dims


@pytest.mark.parametrize(
    "op", [aten.index_put_.default, aten._index_put_impl_.default, aten._unsafe_index_put.default]
)
@pytest.mark.parametrize("shape", [(), (5,), (1, 5)])
@pytest.mark.parametrize("index", [MASK, COLUMN])
def test_broadcast_values_leave_every_dimension_free(op, shape, index):
    assert splits(op, randn(3, 4, 5), [index], randn(*shape)) == {0, 1, 2}


@pytest.mark.parametrize(
    ("op", "args", "dims"),
    [
        (aten.index.Tensor, [[COLUMN, ROWS]], {0}),
        (aten._unsafe_index.Tensor, [[ROWS]], {0}),
        (aten.index_select.default, [1, SLOTS[0]], {0}),
        (aten.gather.default, [1, SLOTS], {0, 1}),
        (aten.gather.default, [1, SLOTS[:1]], {1}),
        (aten.take.default, [SLOTS], {0, 1}),
        (aten.index_put.default, [[ROWS], randn(4, 5), True], {0}),
        (aten.index_put.default, [[ROWS], randn(1, 5), True], {0}),
        (aten.index_put.default, [[ROWS], randn(4, 5), False], set()),
        (aten.index_add.default, [1, SLOTS[0], randn(3, 4)], {0}),
        (aten.index_copy.default, [1, SLOTS[2], randn(3, 4)], set()),
        (aten.scatter_add.default, [1, SLOTS, randn(3, 4)], {0, 1}),
        (aten.scatter_add.default, [1, SLOTS, randn(3, 5)], {0}),
        (aten.scatter_add.default, [1, SLOTS, randn(4, 4)], {1}),
        (aten.scatter.src, [1, SLOTS, randn(3, 4)], {0}),
    ],
)
def test_indices_split_for_reads_and_for_accumulating_writes(op, args, dims):
    assert splits(op, randn(3, 5), *args, operand=1) == dims


@pytest.mark.parametrize(
    ("op", "args", "kwargs"),
    [
        (aten.index_select.default, [-1, SLOTS[0]], {}),
        (aten.index_select.default, [0, tensor(2)], {}),
        (aten.index_select.out, [1, SLOTS[0]], {"out": randn(3, 4)}),
        (aten.gather.default, [-1, SLOTS], {}),
        (aten.index_add_.default, [1, SLOTS[0], randn(3, 4)], {"alpha": 2}),
        (aten.index_add.out, [1, SLOTS[0], randn(3, 4)], {"out": randn(3, 5)}),
        (aten.index_copy_.default, [1, SLOTS[2], randn(3, 4)], {}),
        (aten.index_reduce.default, [1, SLOTS[0], randn(3, 4), "mean"], {}),
        (aten.index_fill_.int_Scalar, [1, ROWS, 2.0], {}),
        (aten.index_fill.int_Tensor, [0, ROWS, randn()], {}),
        (aten.scatter_.value, [1, SLOTS, 1], {}),
        (aten.scatter.value, [1, SLOTS, 0], {}),
        (aten.scatter.value_reduce, [1, SLOTS, 2], {"reduce": "add"}),
        (aten.scatter.reduce, [1, SLOTS, randn(3, 4)], {"reduce": "multiply"}),
        (aten.scatter_reduce.two, [1, SLOTS, randn(3, 4), "amax"], {}),
        (aten.scatter_reduce.two, [1, SLOTS, randn(3, 4), "sum"], {"include_self": False}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*(beta|deprecated)")
def test_the_indexed_dimension_can_be_split(op, args, kwargs):
    assert splits(op, randn(3, 5), *args, **kwargs) == {0, 1}


@pytest.mark.parametrize("size", [1, 5])
@pytest.mark.parametrize("below", [False, True])
@pytest.mark.parametrize(
    ("op", "wraps", "rest"),
    [
        (aten.index_select.default, False, []),
        (aten.gather.default, False, []),
        (aten.scatter.value, False, [1]),
        (aten.index_add.default, False, [randn(1)]),
        (aten.index_fill.int_Scalar, True, [1]),
    ],
)
def test_an_index_out_of_range_raises_on_a_split_dimension(op, wraps, rest, below, size):
    run = first_rank(op, [randn(size), 0, tensor([0]), *rest], dim=0)
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        run(index=tensor([-1 - size * wraps if below else size]))


def test_searches_split_what_is_searched_for():
    edges, x = randn(3, 5).sort().values, randn(3, 4)

    assert splits(aten.searchsorted.Tensor, edges, x) == {0}
    assert splits(aten.searchsorted.Tensor, edges, x, sorter=edges.argsort(), operand=1) == {0, 1}
    assert splits(aten.searchsorted.Tensor, edges[0], x, operand=1) == {0, 1}


@pytest.mark.parametrize(
    ("op", "rest"),
    [
        (aten.index_select.default, []),
        (aten.gather.default, []),
        (aten.scatter_add.default, [randn()]),
        (aten.index_add.default, [randn()]),
    ],
)
def test_a_scalar_can_be_indexed(op, rest):
    assert splits(op, randn(), 0, tensor([0]), *rest) == set()


@pytest.mark.parametrize(("updates", "stays_partial"), [(2, True), (1, False)])
def test_a_partial_base_is_finished_first_if_a_rank_has_no_updates(updates, stays_partial):
    args = [randn(3), 0, torch.arange(updates), randn(updates)]
    base = Sharding((2,), (whole(3),), ((0, "sum"),))
    split = Sharding((2,), ((Factor(updates, (0,)),),))

    strategy = next(problem_of(aten.index_add.default, args, (2,)).candidates([base, split, split]))

    assert bool(strategy.inputs[0].partial) == stays_partial
