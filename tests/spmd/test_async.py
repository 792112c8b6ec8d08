"""``async_op``: a collective on plain tensors returns at once, and its result waits when used."""

import contextlib
import copy
import functools
import io
import threading

import pytest
import torch
from torch.testing import assert_close

from regent import I, P, R, S, SpmdTypeError, V, spmd
from tests.spmd.ranks import BOTH, on_plain_tensors

SIZES = [3, 0, 1, 4]
#: The function, its operand's type, and its options.
CALLS = [
    (spmd.all_reduce, P, {"dst": R}),
    (spmd.all_reduce, P, {"dst": I, "op_dtype": torch.float64, "out_dtype": torch.float32}),
    (spmd.all_gather, V, {"dst": R, "gather_dim": 1}),
    (spmd.all_gather, V, {"src": S(1), "dst": R}),
    (spmd.reduce_scatter, P, {"dst": S(0)}),
    (spmd.reduce_scatter, P, {"dst": S(1), "split_sizes": SIZES}),
    (spmd.all_to_all, V, {"src": S(0), "dst": S(1)}),
    (spmd.convert, I, {"src": I, "dst": R}),
    (spmd.redistribute, I, {"src": I, "dst": S(1)}),
]


def values_and_gradients(asynchronous, checked, rank, groups):
    options = {"async_op": asynchronous, "backward_options": {"async_op": asynchronous}}
    found = []
    for function, typ, given in CALLS:
        leaf = (torch.arange(32.0).view(4, 8) + (typ is not I) * rank).requires_grad_()
        with spmd.typecheck() if checked else contextlib.nullcontext():
            y = function(spmd.assert_type(leaf, typ) * 2, BOTH, **given, **options)
        y.backward(torch.arange(float(y.numel())).view_as(y))
        found.append((y.detach(), leaf.grad, checked and spmd.get_axis_local_type(y, "tp").name))
    return [(y, grad, torch.tensor([*map(ord, name or "")])) for y, grad, name in found]


@pytest.mark.parametrize("checked", [False, True])
def test_values_types_and_gradients_are_those_of_a_call_that_waits(grid, checked):
    waited, deferred = (
        on_plain_tensors(grid, functools.partial(values_and_gradients, flag, checked))
        for flag in (False, True)
    )
    assert_close(deferred, waited, rtol=0, atol=0)


def test_a_call_returns_before_its_peers_make_it_and_frees_its_operand(threads):
    RETURNED.clear()
    assert_close(on_plain_tensors(threads, join_late), [torch.arange(4.0)[None]] * 4)


RETURNED = threading.Event()


def join_late(rank, groups):
    x = torch.full((1, 1), float(rank))
    assert not rank or RETURNED.wait(60)
    whole = spmd.all_gather(x, BOTH, src=S(1), dst=R, async_op=True)
    x.fill_(-1)
    RETURNED.set()
    return whole.wait()


def saved(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def with_data(tensor, data):
    tensor.data = data
    return tensor


USES = {
    "tolist": lambda y: torch.tensor(y.tolist()),
    "numpy": lambda y: torch.from_numpy(y.numpy()),
    "a list": lambda y: torch.cat([y, y])[:2],
    "a write": lambda y: y.mul_(2) / 2,
    "a new shape": lambda y: y.unsqueeze_(0)[0],
    "a view of it": lambda y: (y[:1].mul_(1), y.detach().view(2))[1],
    "a copy": copy.deepcopy,
    "a file": saved,
    "DLPack": torch.from_dlpack,
    "a parameter": lambda y: torch.nn.Parameter(y) * 1,
    "the data of another": lambda y: with_data(torch.zeros(5), y) * 1,
    "other data": lambda y: with_data(y, torch.full((2,), 5.0)) * 2,
    "a collective": lambda y: spmd.all_reduce(y, BOTH, dst=R, async_op=True) / 4,
}


def use_each(rank, groups):
    start = functools.partial(spmd.all_reduce, torch.full((2,), rank + 1.0), BOTH, async_op=True)
    return {name: use(start(dst=R)).detach() for name, use in USES.items()}


def test_every_first_use_waits(grid):
    expected = {name: torch.full((2,), 10.0) for name in USES}
    assert_close(on_plain_tensors(grid, use_each), [expected] * 4)


def test_the_result_has_its_type_and_history_before_and_after_the_wait(fake_mesh):
    x = spmd.assert_type(torch.ones(2, requires_grad=True), P)
    with spmd.typecheck():
        y = spmd.all_reduce(x, "tp", dst=I, async_op=True)
        assert spmd.get_local_type(y) == spmd.get_local_type(y.wait())
        with pytest.raises(SpmdTypeError, match='Partial on axis "dp"'):
            y.relu()
        y.wait().sum().backward()
    assert x.grad.tolist() == [1, 1]


def test_a_compiled_function_makes_and_takes_such_a_result(fake_mesh):
    def start(x):
        return spmd.all_reduce(x * 2, "tp", dst=R, async_op=True)

    compiled = torch.compile(start, backend="aot_eager", fullgraph=True)
    assert compiled(start(torch.ones(2))).tolist() == [4, 4]
