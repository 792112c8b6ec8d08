"""An error says what happened, where each type arose, why it matters, and what to write."""

# ruff: noqa: E501

import re
import textwrap

import pytest
import torch
import torch.nn.functional as F

from regent import I, P, R, S, SpmdTypeError, V, spmd
from regent.spmd import assert_type


def assert_says(caught, expected):
    message = re.sub(r"test_messages.py:\d+ *", "train.py  ", str(caught.value))
    assert re.sub(r"(?<=\S) {2,}", "  ", message) == textwrap.dedent(expected).strip()


def empty(*shape, grad=False):
    return torch.empty(shape).fill_(1).requires_grad_(grad)


def test_a_nonlinear_use_of_a_sum(typed):
    x, w = typed((4, 4), tp=S(1)), typed((4, 4), tp=S(0))
    with spmd.typecheck(local=False), pytest.raises(SpmdTypeError) as caught:
        h = x @ w
        torch.relu(h)
    assert_says(
        caught,
        """
        torch.relu(h) needs finished values, but h is Partial on axis "tp".
          train.py  h = x @ w  sums over a dimension sharded over "tp": h is P
          train.py  torch.relu(h)
        Each rank holds one term of a sum, and relu(a) + relu(b) is not relu(a + b).
        Write one of these first:
          h = all_reduce(h, "tp", dst=R)  every rank gets all of it
          h = reduce_scatter(h, "tp", dst=S(0))  each rank gets its rows
        Operands of relu, on the mesh (dp, tp):
          h: float32[4, 4] {dp: R, tp: P}
        """,
    )


def test_an_invariant_parameter_inside_a_module(typed):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False))
    x = assert_type(empty(3, 2), {"tp": V}, R)
    assert_type(model[0].weight, {"tp": I}, R)
    with pytest.raises(SpmdTypeError) as caught:
        model(x)
    assert_says(
        caught,
        """
        mm, inside model(x), mixes a view of model[0].weight, which is Invariant on axis "tp", with x, which is Varying.
          train.py  assert_type(model[0].weight, {"tp": I}, R)  declares it: model[0].weight is I
          train.py  x = assert_type(empty(3, 2), {"tp": V}, R)  declares it: x is V
          train.py  model(x)
        Each rank would get only its own part of the gradient of a view of model[0].weight, and nothing would add the parts up.
        Write this first:
          convert(model[0].weight, "tp", src=I, dst=R)  ranks may then use it differently (forward: nothing, backward: all-reduce)
        Operands of mm, on the mesh (dp, tp):
          x: float32[3, 2] {dp: R, tp: V}
          a view of model[0].weight: float32[2, 2] {dp: R, tp: I}, needs a gradient
        """,
    )


def test_a_step_on_an_unreduced_gradient(typed):
    w = assert_type(empty(2, grad=True), {"tp": I}, R)
    optimizer = torch.optim.SGD([w], foreach=True)
    loss = spmd.convert(w.sum(), "dp", src=R, dst=P)
    loss.backward()
    with pytest.raises(SpmdTypeError) as caught:
        optimizer.step()
    assert_says(
        caught,
        """
        add_, inside optimizer.step(), updates w with w.grad, which is Partial on axis "dp".
          train.py  loss.backward()  makes it as a gradient: w.grad is P
          train.py  w = assert_type(empty(2, grad=True), {"tp": I}, R)  declares it: w is R
          train.py  optimizer.step()
        Each rank would apply only its own term of the sum, and the replicas would drift apart.
        Write this first:
          w.grad = all_reduce(w.grad, "dp", dst=R)  every rank gets all of it
        Operands of add_, on the mesh (dp, tp):
          w: float32[2] {dp: R, tp: I}, needs a gradient
          w.grad: float32[2] {dp: P, tp: I}
        """,
    )


def test_a_loss_that_would_count_once_for_each_rank(typed):
    terms = typed((), grad=True, dp=I, tp=P)
    loss = spmd.all_reduce(terms, "tp", dst=R)
    with pytest.raises(SpmdTypeError) as caught:
        loss.backward()
    assert_says(
        caught,
        """
        loss.backward() needs a loss that is I or P on axis "tp", not Replicate.
          train.py  loss = spmd.all_reduce(terms, "tp", dst=R)  calls all_reduce: loss is R
          train.py  loss.backward()
        Every rank would start from a gradient of one, and those would be added up.
        Write this first:
          loss = convert(loss, "tp", src=R, dst=P)  the first rank alone keeps it (forward: nothing, backward: nothing)
        Reduce it with dst=I instead, or call backward before reducing it.
        Operands of backward, on the mesh (dp, tp):
          loss: float32[] {dp: I, tp: R}, needs a gradient
        """,
    )


def test_reading_a_sum(typed):
    loss = assert_type(empty(grad=True), P)
    with pytest.raises(SpmdTypeError) as caught:
        loss.item()
    assert_says(
        caught,
        """
        loss cannot be read, because it is Partial on axis "dp".
          train.py  loss = assert_type(empty(grad=True), P)  declares it: loss is P
          train.py  loss.item()
        Each rank holds one term of a sum, and none of them is its value.
        Write this first:
          loss = all_reduce(all_reduce(loss, "dp", dst=R), "tp", dst=R)  every rank gets all of it
        Operands of item, on the mesh (dp, tp):
          loss: float32[] {dp: P, tp: P}, needs a gradient
        """,
    )


def test_a_cast_to_integers_on_the_line_that_made_the_type(typed):
    with pytest.raises(SpmdTypeError) as caught:
        assert_type(empty(3), {"tp": P}, R).long()
    assert_says(
        caught,
        """
        assert_type(empty(3), {"tp": P}, R).long() needs finished values, but the input is Partial on axis "tp".
          train.py  assert_type(empty(3), {"tp": P}, R).long()  declares it: the input is P
        Each rank holds one term of a sum, and to(a) + to(b) is not to(a + b).
        Write this first:
          all_reduce(..., "tp", dst=R)  of the input: every rank gets all of it
        Operands of to, on the mesh (dp, tp):
          the input: float32[3] {dp: R, tp: P}
        """,
    )


def test_a_global_rejection(typed):
    logits = assert_type(empty(2, 4), {"tp": S(1)}, R)
    with spmd.typecheck(local=False), pytest.raises(SpmdTypeError) as caught:
        F.softmax(logits, 1)
    assert_says(
        caught,
        """
        F.softmax(logits, 1) needs dimension 1 of logits whole, but it is sharded over "tp".
          train.py  logits = assert_type(empty(2, 4), {"tp": S(1)}, R)  declares it: logits is S(1)
          train.py  F.softmax(logits, 1)
        Running it on the shards would not give the shards of running it on full tensors.
        Write this first:
          logits = all_gather(logits, "tp", src=S(1), dst=R)  every rank gets the whole
        To work on the shards as they are, use local_map.
        Operands of softmax, on the mesh (dp, tp):
          logits: float32[2, 4] {dp: R, tp: S(1)}
        """,
    )


def test_a_branch_on_a_varying_value(fake_mesh):
    done = assert_type(empty(), V)
    with spmd.typecheck(), pytest.raises(SpmdTypeError) as caught:
        bool(done)
    assert_says(
        caught,
        """
        done is Varying on axis "dp", and a Python bool cannot say so.
          train.py  done = assert_type(empty(), V)  declares it: done is V
          train.py  bool(done)
        The ranks could take different paths, and what they compute would pass for equal.
        item() keeps the type of a number. Use torch.where, reduce it first, or do this under no_typecheck().
        Operands of bool, on the mesh (dp, tp):
          done: float32[] {dp: V, tp: V}
        """,
    )


def test_tracebacks_end_near_the_users_line_unless_told_otherwise(typed):
    def depth():
        with pytest.raises(SpmdTypeError) as caught:
            typed(2, tp=P).relu()
        return len(caught.traceback)

    short = depth()
    with spmd.traceback_filtering("off"):
        assert depth() > short
    assert short <= 3


WRONG = [
    "p.relu()",
    "p.relu_()",
    "pg.exp()",
    "p + r",
    "pg + rg",
    "p * p",
    "p * pg",
    "r / pg",
    "p * v",
    "p + v",
    "p + 1",
    "p.long()",
    "p.tolist()",
    "ig * v",
    "ig * rg",
    "torch.cat([p, r])",
    "torch.addmm(r, p, r)",
    "torch._foreach_mul([r, p], [r, p])",
    "r.add_(p)",
    "loss.backward()",
    "ig.backward(p)",
    "both.relu()",
    "both.tolist()",
    "pg.t().exp()",
    "spmd.all_reduce(r, 'tp', dst=I)",
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("program", WRONG)
def test_every_fix_that_is_offered_makes_the_call_valid(typed, program, dtype):
    def fresh_scope():
        scope = {name: getattr(spmd, name) for name in dir(spmd)} | {"torch": torch, "spmd": spmd}
        for name, kind in {"r": R, "i": I, "v": V, "p": P}.items():
            scope[name] = typed(torch.empty(2, 2, dtype=dtype), dp=I, tp=kind)
            scope[name + "g"] = typed(torch.empty(2, 2, dtype=dtype), grad=True, dp=I, tp=kind)
        return scope | {"loss": scope["rg"].sum(), "both": typed(2, dp=P, tp=P)}

    with pytest.raises(SpmdTypeError) as caught:
        exec(program, fresh_scope())
    offered = re.findall(r"^  (\w+ = \w+\(.*?\))  ", str(caught.value), re.M)
    assert offered, caught.value
    for fix in offered:
        exec(f"{fix}\n{program}", fresh_scope())


@pytest.mark.parametrize(
    ("program", "absurd"),
    [
        (lambda p, r, s: r.add_(p), "r = "),
        (lambda p, r, s: p + s, "reinterpret"),
        (lambda p, r, s: p.relu(), "reduce_scatter"),
        (lambda p, r, s: p.relu(), "dst=I"),
    ],
    ids=["a copy of the target", "shards as terms", "odd rows", "I without a gradient"],
)
def test_no_fix_is_offered_that_only_silences_the_checker(typed, program, absurd):
    with pytest.raises(SpmdTypeError, match="all_reduce") as caught:
        program(typed(3, tp=P), typed(3), typed(3, tp=S(0)))
    assert not re.search(rf"^  (?!test_).*{absurd}", str(caught.value), re.M)
