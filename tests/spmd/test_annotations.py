"""Declarations, modes, numbers and random operators."""

import copy
import logging
import math
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import regent
from regent import I, P, R, S, SpmdTypeError, V, spmd
from regent._spmd import generator_types
from regent.spmd import PartitionSpec, Scalar, assert_type


def on_tp(tensor):
    return spmd.maybe_get_axis_local_type(tensor, "tp")


def spec(tensor):
    entries = spmd.get_partition_spec(tensor) or ()
    return [entry and str(entry) for entry in entries]


@pytest.fixture
def plain(fake_mesh, monkeypatch):
    monkeypatch.setattr(generator_types, "_declared", {})
    with spmd.typecheck():
        yield lambda kind, grad=False: assert_type(
            torch.empty(4).fill_(0.75).requires_grad_(grad), {"tp": kind}, R
        )


# In both settings


def test_assert_type_sets_missing_axes_and_verifies_the_others(typed):
    tensor = torch.empty(2)
    assert assert_type(tensor, {"tp": I}) is tensor
    assert_type([tensor], spmd.SpmdType({"dp": V, "tp": I}))
    with pytest.raises(SpmdTypeError, match='said to be Replicate on axis "dp"'):
        assert_type(tensor, R)


def test_asserting_partial_on_varying_retypes_it(typed):
    assert on_tp(assert_type(typed(2, tp=V), {"tp": P})) is P
    with pytest.raises(SpmdTypeError):
        assert_type(typed(2, tp=P), {"tp": V})


def test_a_shard_is_varying_with_a_spec_entry(typed):
    tensor = typed((2, 2), tp=S(-1))
    assert (on_tp(tensor), spec(tensor)) == (V, [None, "tp"])
    assert_type(tensor, PartitionSpec(None, None))  # None asserts nothing.
    with pytest.raises(SpmdTypeError, match=r"S\(0\)"):
        assert_type(tensor, {"tp": S(0)})


@pytest.mark.parametrize(
    "types",
    [
        [{"dp": S(0), "tp": S(0)}],
        [{"dp": S(0)}, PartitionSpec(None, "tp")],
        [{"tp": S(2)}],
        [PartitionSpec("tp")],
        [PartitionSpec("tp", "tp")],
        [{"tp": R}, PartitionSpec("tp", None)],
        [{"tp": R}, {"tp": V}],
    ],
    ids=str,
)
def test_a_contradictory_declaration_is_refused(typed, types):
    with pytest.raises(SpmdTypeError):
        assert_type(torch.empty(2, 2), *types)


def test_a_type_can_be_taken_from_another_tensor(typed):
    source = typed((2, 2), dp=I, tp=S(1))
    like = spmd.assert_type_like(torch.empty(2, 2), source, {"dp": P})
    assert (spmd.get_axis_local_type(like, "dp"), spec(like)) == (P, [None, "tp"])
    local = spmd.assert_local_type_like(torch.empty(3), source)
    assert (on_tp(local), spec(local)) == (V, [])


def test_mutate_type_verifies_and_then_overwrites(typed):
    tensor = typed((2, 2), tp=S(0))
    with pytest.raises(SpmdTypeError, match="expects"):
        spmd.mutate_type(tensor, "tp", src=R, dst=I)
    assert spec(spmd.mutate_type(tensor, "tp", src=S(0), dst=S(1))) == [None, "tp"]
    assert on_tp(spmd.mutate_type(tensor, "tp", src=V, dst=R)) is R
    assert spec(tensor) == []


def test_reinterpret_no_grad_swaps_only_equal_types_without_gradients(typed):
    assert on_tp(spmd.reinterpret_no_grad(typed(2), "tp", dst=I)) is I
    for tensor in (typed(2, grad=True), typed(2, tp=V)):
        with pytest.raises(SpmdTypeError):
            spmd.reinterpret_no_grad(tensor, "tp", dst=I)


def test_no_typecheck_suspends_the_rules_and_can_declare_results(typed):
    terms = typed(2, tp=P)
    with spmd.typecheck():
        with spmd.no_typecheck():
            assert not spmd.is_type_checking()
            assert on_tp(terms.relu()) is not P
        assert spmd.is_type_checking()
    declared = spmd.no_typecheck(out_types={"dp": R, "tp": P})(torch.relu)
    assert on_tp(declared(terms)) is P
    with pytest.raises(SpmdTypeError):
        terms.relu()


def test_trace_logs_each_line_with_its_types(typed, caplog):
    left, right = typed(2, tp=P), typed(2)
    with caplog.at_level(logging.INFO, "regent.spmd"):
        with spmd.trace():
            left * right
        left + left
    (message,) = caplog.messages
    assert message.endswith("left * right    mul({dp: R, tp: P}, {dp: R, tp: R}) -> {dp: R, tp: P}")


# Plain tensors


def test_a_declared_number_passes_its_type_on(plain):
    assert on_tp(plain(R) * Scalar(2.0, {"tp": V})) is V
    assert on_tp(plain(P) + Scalar(2.0, {"tp": P})) is P
    with pytest.raises(SpmdTypeError):
        plain(P) * Scalar(2.0, {"tp": V})


def test_strict_mode_wants_every_operand_typed_and_permissive_does_not(plain):
    for untyped in (torch.empty(4), torch.randn(4), torch.from_numpy(np.ones(4))):
        assert not spmd.has_local_type(untyped)
        with pytest.raises(SpmdTypeError, match="has none"):
            plain(R) + untyped
        with spmd.typecheck("permissive"):
            assert on_tp(plain(R) + untyped) is R


def test_nothing_is_checked_outside_typecheck(fake_mesh):
    assert not spmd.has_local_type(assert_type(torch.ones(2), P).relu())


def test_a_varying_loss_has_to_be_called_a_sum(plain):
    with pytest.raises(SpmdTypeError, match="different losses"):
        assert_type(torch.empty(2, requires_grad=True), V).sum().backward()


@pytest.mark.parametrize(
    "number",
    [
        lambda v: v.sum().item(),
        lambda v: v.tolist()[0],
        lambda v: 1 / (abs(v.sum().item()) + 1) ** 2,
        lambda v: +v.sum().item(),
        lambda v: copy.deepcopy([copy.copy(v.sum().item())])[0],
        lambda v: round(v.sum().item()),
        lambda v: math.floor(v.sum().item()),
        lambda v: math.trunc(v.sum().item()),
        lambda v: divmod(v.long().sum().item(), 2)[0],
        lambda v: ~v.long().sum().item() ^ 1,
        lambda v: v.long().sum().item() + 1e-6,
    ],
)
def test_a_number_read_from_a_varying_tensor_stays_varying(plain, number):
    value = number(plain(V))
    assert on_tp(plain(R) * value) is V
    assert on_tp(torch.full((2,), value)) is on_tp(torch.tensor([value])) is V
    assert type(pickle.loads(pickle.dumps(value))) in (int, float)


READS = """bool(v) | float(v) | int(v) | v.item() > 0 | (v > 0).item() | int(v.item())
    | float(v.item()) | complex(v.item()) | math.exp(v.long().item()) | v.numpy() | np.asarray(v)
    | torch.equal(r, v) | v.equal(r) | torch.allclose(input=r, other=v) | v in r | 0 in v
    | v.item() in r | spmd.Scalar(1, {}) < v.item()"""


@pytest.mark.parametrize("read", [program.strip() for program in READS.split("|")])
def test_a_varying_value_cannot_become_an_untyped_one(plain, read):
    scope = {**globals(), "np": np, "r": plain(R).sum()}
    assert eval(read, {**scope, "v": plain(R).sum()}) is not None
    with pytest.raises(SpmdTypeError, match="different paths"):
        eval(read, {**scope, "v": plain(V).sum()})


def test_a_varying_number_can_be_printed(plain):
    number = spmd.Scalar(3, {"tp": V})
    assert f"{number} {number:.1f} {number!r}" == "3 3.0 3"


def test_an_untyped_tensor_takes_no_type_from_a_number(fake_mesh):
    with spmd.typecheck("permissive"):
        assert not spmd.has_local_type(torch.randn(2) + 1)


def test_a_varying_int_cannot_be_compared_with_a_float(plain):
    with pytest.raises(SpmdTypeError, match="different paths"):
        assert plain(V).long().sum().item() < 0.5


@pytest.mark.parametrize(
    "use",
    [
        lambda x, k: x[k],
        lambda x, k: x[:k],
        lambda x, k: x[:: k.item()],
        lambda x, k: x.roll(k),
        lambda x, k: x.tensor_split(k[None])[0],
        lambda x, k: torch.add(x, x, alpha=k),
        lambda x, k: F.pad(x, (1, 1), value=k),
        lambda x, k: x[:2] * torch.tensor([k, k]),
    ],
)
def test_a_varying_tensor_that_stands_for_a_number_stays_varying(plain, use):
    k, x = plain(V).sum().long(), plain(R)
    assert on_tp(use(x, k)) is V
    assert on_tp(x * 2) is on_tp(use(x, x.sum().long())) is R
    with pytest.raises(SpmdTypeError, match="Invariant"):
        use(plain(I, grad=True), k)


def test_a_list_of_partial_tensors_cannot_be_read(plain):
    with pytest.raises(SpmdTypeError, match="cannot be read"):
        torch.tensor([plain(P).sum()])


def test_a_bare_shard_is_told_to_name_its_axis(typed):
    with pytest.raises(TypeError, match="needs the axis"):
        assert_type(torch.ones(2), S(0))


def test_a_partial_number_is_only_scaled_and_added(plain):
    term = Scalar(1.0, {"tp": P})
    assert spmd.get_local_type(2 * term - term / 3) == spmd.get_local_type(term)
    for wrong in (lambda: term + 1, lambda: term * term, lambda: 1 / term):
        with pytest.raises(SpmdTypeError, match="one term of a sum"):
            wrong()


DRAWS = [F.dropout, torch.randn_like, lambda t: t.clone().uniform_()]


@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize("kind", [R, I])
def test_equal_draws_need_a_generator_that_is_declared_shared(plain, draw, kind):
    with pytest.raises(SpmdTypeError, match="generator"):
        draw(plain(kind))
    assert_type(torch.default_generator, R)
    assert on_tp(draw(plain(kind))) is kind


@pytest.mark.parametrize("draw", DRAWS)
def test_varying_draws_need_distinct_streams(plain, draw):
    assert_type(torch.default_generator, R)
    with pytest.raises(SpmdTypeError, match="same numbers"):
        draw(plain(V))
    spmd.mutate_type(torch.default_generator, "tp", src=R, dst=V)
    assert on_tp(draw(plain(V))) is on_tp(draw(plain(R))) is V
    with pytest.raises(SpmdTypeError, match="Invariant"):
        F.dropout(plain(I, grad=True))


def test_dropout_that_draws_nothing_needs_no_generator(plain):
    assert on_tp(F.dropout(plain(I), training=False)) is I


def test_checking_changes_no_value(fake_mesh, monkeypatch):
    monkeypatch.setattr(generator_types, "_declared", {})

    def train():
        torch.manual_seed(0)
        assert_type(torch.default_generator, {"dp": V, "tp": R})
        weight = assert_type(torch.eye(4).requires_grad_(), {"dp": R, "tp": R})
        optimizer = torch.optim.AdamW([weight])
        for _ in range(2):
            hidden = F.dropout(torch.randn(3, 4) @ weight).sin()
            loss = spmd.convert((hidden * hidden.sum().item()).sum(), "tp", src=R, dst=P)
            spmd.reinterpret(loss, "dp", src=V, dst=P).backward()
            for axis in ("dp", "tp"):
                spmd.all_reduce(weight.grad, axis, dst=R, inplace=True)
            optimizer.step()
            optimizer.zero_grad()
        return weight, loss, torch.get_rng_state()

    with spmd.typecheck():
        checked = train()
    assert_close(checked, train(), rtol=0, atol=0)


def seeded_by_rank(rank):
    return torch.randn(2, generator=assert_type(torch.Generator().manual_seed(rank), R))


@pytest.mark.parametrize(
    "program", [torch.tensor, lambda rank: torch.ones(2) * rank, seeded_by_rank]
)
def test_only_debug_mode_sees_that_a_plain_number_differs_by_rank(pair, program):
    @regent.remote
    def is_refused(group, debug):
        with spmd.set_current_mesh({"dp": group}), spmd.typecheck(debug=debug):
            try:
                program(group.rank())
            except SpmdTypeError:
                return True
        return False

    with pair.activate():
        group = pair.process_group("dp")
        assert [is_refused(group, debug) for debug in (False, True)] == [False, True]


# Remote tensors


def shards(tensor):
    return [piece.tolist() for piece in regent.fetch_shards(tensor).result()]


def test_an_undeclared_leaf_belongs_to_each_rank(threads):
    with threads.activate():
        weight = torch.ones((), requires_grad=True)
    (weight * threads.rank("dp", "tp")).backward()
    assert regent.type_of(weight) == regent.type_of(weight.grad) == {"dp": V, "tp": V}
    torch.optim.SGD([weight], lr=1).step()
    assert shards(weight) == [1, 0, -1, -2]


def test_a_leaf_cannot_be_declared_after_it_was_differentiated(threads):
    with threads.activate():
        weight = torch.ones((), requires_grad=True)
    weight * threads.rank("dp")
    with pytest.raises(SpmdTypeError, match="each rank owns its copy"):
        assert_type(weight, R)


def test_a_program_of_constants_stays_equal_on_all_ranks(threads):
    with threads.activate():
        layer = torch.nn.Linear(4, 4)
        F.dropout(layer(torch.randn(8, 4))).sum().backward()
        torch.optim.SGD(layer.parameters()).step()
    first, *others = shards(layer.weight)
    assert others == [first] * 3


@pytest.mark.parametrize("paused", [False, True])
@pytest.mark.parametrize("kind", [R, I, V])
def test_ranks_draw_alike_except_where_the_operand_varies(threads, kind, paused):
    with threads.activate():
        ones = assert_type(torch.ones(64), {"dp": R, "tp": kind})
    mask = (spmd.no_typecheck(F.dropout) if paused else F.dropout)(ones)
    first, across_tp, across_dp, _ = shards(mask)
    assert first == across_dp
    assert (first == across_tp) is (kind is not V)


def test_draws_for_each_rank_are_varying(threads):
    with threads.activate(), regent.random.per_rank("tp"):
        assert regent.type_of(torch.randn(2)) == {"dp": R, "tp": V}


def test_a_varying_value_is_read_only_if_the_ranks_agree(threads):
    rank = threads.rank("tp")
    assert (rank * 0).item() == 0
    with pytest.raises(regent.RankMismatchError):
        rank.item()


@pytest.mark.parametrize("kind", [I, V, S(0)], ids=str)
def test_what_a_factory_made_takes_its_first_declaration(fake_mesh, kind):
    with spmd.typecheck():
        x = spmd.assert_type(torch.ones(2) * 2, {"tp": kind})
        assert spmd.get_axis_local_type(x, "tp") is (I if kind is I else V)
        used = torch.ones(2, requires_grad=True)
        used * 2
        for settled in spmd.assert_type(torch.ones(2), R), used:
            with pytest.raises(SpmdTypeError, match="but it is Replicate"):
                spmd.assert_type(settled, {"tp": kind})
        with pytest.raises(SpmdTypeError, match="but it is Replicate"):
            spmd.assert_type(torch.ones(2), {"tp": P})
