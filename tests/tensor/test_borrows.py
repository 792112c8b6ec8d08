"""The rules of lending memory to another stream, in both views and on both kinds of worker."""

import gc
import warnings

import pytest
import torch

import regent
from regent import I, P, R, S, V, errors, spmd
from regent._tensor.tensor import is_global
from tests.launch.support import PATIENCE, Gate, error_of, everywhere, fail_on, hold_rank
from tests.tensor.stream_support import held_tensors, value_of

DATA = torch.arange(16.0).view(4, 4)


@pytest.fixture(scope="module")
def side():
    return regent.Stream("side")


@pytest.fixture(scope="module")
def third():
    return regent.Stream("third")


@pytest.fixture(params=["grid", "threads"])
def mesh(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["per-rank", "global", "mirror"])
def x(request, mesh):
    """`DATA`. A mirror is a view of a global tensor that took communication."""
    if request.param == "per-rank":
        with mesh.activate():
            return torch.arange(16.0).view(4, 4).clone()
    whole = regent.distribute(DATA, mesh, tp=S(1))
    return whole if request.param == "global" else whole.view(16).view(4, 4)


def holds(tensor, expected):
    return torch.equal(value_of(tensor), expected)


def spoil(tensor):
    """Make `tensor` depend on a call that fails on one rank."""
    mesh = tensor.mesh
    zeros = fail_on(mesh.rank() * 0.0, mesh, dp=1, tp=1)
    return tensor.add_(regent.from_local(zeros, dp=P, tp=P) if is_global(tensor) else zeros)


def test_both_sides_read_and_neither_writes_during_a_read_only_borrow(x, side):
    x.add_(0)  # A plan for the write exists.
    alias, borrow = side.borrow(x)
    with borrow:
        assert alias.stream is side and alias.mesh == x.mesh
        assert holds(x * 2, DATA * 2)
        with pytest.raises(errors.BorrowedWriteError) as caught:
            x.add_(0)
        with side.activate():
            assert holds(alias * 3, DATA * 3)
            with pytest.raises(errors.BorrowedWriteError):
                alias.add_(0)
    assert "alias, borrow = side.borrow(x)" in str(caught.value)
    assert holds(x.add_(1), DATA + 1)


def test_writing_resumes_after_the_last_of_several_borrows(x, side, third):
    borrows = [stream.borrow(x)[1] for stream in (side, side, third)]
    for borrow in borrows:
        with pytest.raises(errors.BorrowedWriteError):
            x.zero_()
        borrow.drop()
    assert holds(x.zero_(), DATA * 0)


def test_only_the_borrower_reads_and_writes_during_a_mutable_borrow(x, side):
    x.neg()
    alias, borrow = side.borrow(x, mutable=True)
    with borrow:
        for use in (x.neg, x.zero_, x.t, lambda: value_of(x), lambda: x + 1):
            with pytest.raises(errors.BorrowedError) as caught:
                use()
            assert "side.borrow(x, mutable=True)" in str(caught.value)
        assert "lent" in repr(x)
        with side.activate():
            alias.mul_(2)[1].add_(1)
    assert holds(x, DATA * 2 + torch.tensor([[0], [1], [0], [0]]))


@pytest.mark.parametrize(("first", "second"), [(False, True), (True, True), (True, False)])
def test_a_mutable_borrow_excludes_all_others(x, side, first, second):
    view = x.t()
    with side.borrow(x, mutable=first)[1]:
        for tensor in (x, view):
            with pytest.raises(RuntimeError, match=r"(?s)cannot be borrowed.*mutable=first"):
                side.borrow(tensor, mutable=second)
    assert holds(x.add_(1), DATA + 1)


@pytest.mark.parametrize("lent", range(3))
def test_restrictions_cover_views_from_before_and_during_the_borrow(x, side, lent):
    family = [x, x.t(), x[:, 1]]
    for member in family:
        member.add_(0)
    with side.borrow(family[lent])[1]:
        family += [x[1], x[:, 2]]
        for member in family:
            with pytest.raises(errors.BorrowedWriteError):
                member.add_(5)
        assert holds(family[2], DATA[:, 1]) and holds(x, DATA)
    with side.borrow(family[lent], mutable=True)[1]:
        for member in family:
            with pytest.raises(errors.BorrowedError):
                member.neg()
    expected = DATA.clone()
    plain = [expected, expected.t(), expected[:, 1], expected[1], expected[:, 2]]
    for member in family + plain:
        member.add_(1)
    assert all(map(holds, family, plain))


def test_a_write_through_a_borrowed_view_reaches_its_base_and_the_other_views(x, side):
    row = x[1]
    column, borrow = side.borrow(x[:, 2], mutable=True)
    with borrow, side.activate():
        column.zero_()
    expected = DATA * torch.tensor([1, 1, 0, 1])
    assert holds(row, expected[1]) and holds(x, expected)


def test_an_alias_keeps_its_layout_and_its_placement(x, side):
    view = x[1:, ::2].t()
    alias, borrow = side.borrow(view)
    with borrow:
        assert (alias.shape, alias.stride()) == (view.shape, view.stride())
        assert alias.storage_offset() == view.storage_offset()
        assert regent.type_of(alias) == regent.type_of(view)
        assert holds(alias, DATA[1:, ::2].t())


def test_an_alias_is_the_same_memory_with_the_same_strides_on_the_workers(mesh, side):
    def layout(tensor):
        return regent.call_on_shard_and_fetch(lambda t: (t.data_ptr(), t.stride()), tensor).result()

    with mesh.activate():
        view = torch.ones(4, 6)[1:, ::2].t()
    owned = layout(view)
    alias, borrow = side.borrow(view)
    with borrow, side.activate():
        assert layout(alias) == owned


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(0, 3),
        lambda: torch.tensor(3),
        lambda: torch.tensor([1 + 2j, 3j]).conj(),
        lambda: torch.tensor([True, False]).expand(3, 2),
    ],
)
def test_odd_tensors_can_be_lent(mesh, side, make):
    with mesh.activate():
        tensor = make()
    alias, borrow = side.borrow(tensor)
    with borrow, side.activate():
        assert holds(alias.clone(), make())


def test_a_number_that_the_controller_knew_follows_the_borrowers_write(mesh, side):
    with mesh.activate():
        count = torch.tensor(3)
    alias, borrow = side.borrow(count, mutable=True)
    with borrow, side.activate():
        with pytest.raises(errors.BorrowedError):
            count.item()
        alias += 1
    assert count.item() == 4


def test_nested_borrows_restore_the_exact_permissions(x, side, third):
    alias, outer = side.borrow(x, mutable=True)
    with side.activate():
        inner_alias, inner = third.borrow(alias, mutable=True)
        with inner, third.activate():
            inner_alias.add_(1)
        with third.borrow(alias)[1], pytest.raises(errors.BorrowedWriteError):
            alias.add_(1)
        alias.add_(1)
    with pytest.raises(errors.BorrowedError):
        x.neg()
    outer.drop()
    assert holds(x, DATA + 2)

    alias, outer = side.borrow(x)
    with outer, side.activate():
        with pytest.raises(RuntimeError, match="cannot be borrowed mutably"):
            third.borrow(alias, mutable=True)
        third.borrow(alias)[1].drop()
        with pytest.raises(errors.BorrowedWriteError):
            alias.add_(1)


def test_ending_a_borrow_ends_those_made_from_it(x, side, third):
    alias, outer = side.borrow(x, mutable=True)
    with side.activate():
        column, inner = third.borrow(alias[:, 1], mutable=True)
    with third.activate():
        column.zero_()
    outer.drop()
    assert column.dropped and "ended" in repr(inner)
    assert holds(x, DATA * torch.tensor([1, 0, 1, 1]))


def test_dropping_drops_the_alias_and_its_views_and_is_harmless_twice(x, side):
    alias, borrow = side.borrow(x)
    with side.activate():
        views, copy = [alias, alias.t(), alias[:, 1]], alias.clone()
        borrow.drop()
        borrow.drop()
        for view in views:
            assert view.dropped
            with pytest.raises(errors.DroppedError) as caught:
                view.neg()
            assert "borrow.drop()" in str(caught.value)
            view.drop()
    assert holds(copy, DATA) and holds(x, DATA)


def test_a_dropped_or_plain_tensor_cannot_be_borrowed(x, side):
    x.drop()
    with pytest.raises(errors.DroppedError):
        side.borrow(x)
    with pytest.raises(TypeError, match="only a remote tensor"):
        side.borrow(DATA)


def test_neither_side_of_a_borrow_can_be_dropped(x, side):
    alias, borrow = side.borrow(x)
    with borrow:
        for tensor in (x, alias):
            with pytest.raises(RuntimeError, match="part of a borrow"):
                tensor.drop()
        assert holds(alias, DATA)


def test_the_first_use_waits_for_the_owner_and_nothing_earlier_does(x, side):
    mesh = x.mesh
    with Gate() as gate:
        hold_rank(gate, mesh)
        alias, borrow = side.borrow(x.add_(1))
        with borrow, side.activate():
            assert everywhere(mesh.rank()) == [0, 1, 2, 3]
            copy = alias.clone()
    assert holds(copy, DATA + 1)


def test_the_owner_waits_for_the_borrower_only_from_the_drop(x, side):
    with Gate() as gate:
        alias, borrow = side.borrow(x)
        with side.activate():
            hold_rank(gate, x.mesh)
            copy = alias.t().clone()
        assert holds(x + 1, DATA + 1)
        borrow.drop()
        zeroed = regent.fetch_shard(x.zero_())
        gate.await_arrival(4)
        assert not zeroed.done()
    assert holds(copy, DATA.t()) and not zeroed.result(PATIENCE).any()


def test_the_borrower_does_not_wait_for_what_the_owner_is_given_later(mesh, side):
    with Gate() as gate:
        with regent.coalescing():
            alias, borrow = side.borrow(mesh.rank() + 1)
            hold_rank(gate, mesh)
            with borrow, side.activate():
                doubled = alias * 2
        assert everywhere(doubled) == [2, 4, 6, 8]


def test_memory_lasts_until_the_borrow_ends_and_no_longer(mesh, side, third):
    gc.collect()
    before = mesh.stats()["live_tensors"], held_tensors(mesh, [side, third])
    alias, borrow = side.borrow(regent.distribute(DATA, mesh, tp=S(0)) + 1)
    unused = side.borrow(mesh.rank(), mutable=True)
    with borrow, unused[1], side.activate():
        view = alias.t()
        assert holds(view, DATA.t() + 1)
    assert everywhere(mesh.rank()) == [0, 1, 2, 3]
    assert (mesh.stats()["live_tensors"], held_tensors(mesh, [side, third])) == before


def test_a_collected_borrow_drops_itself_and_warns_of_its_origin(x, side):
    row = x[1]
    column, borrow = side.borrow(x[:, 2], mutable=True)
    with side.activate():
        column.zero_()
    with pytest.warns(RuntimeWarning, match=r"garbage-collected.*side.borrow\(x\[:, 2\]"):
        del borrow
    expected = DATA * torch.tensor([1, 1, 0, 1])
    assert column.dropped and holds(row, expected[1]) and holds(x, expected)


def test_a_borrow_that_was_dropped_does_not_warn(x, side):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        side.borrow(x)[1].drop()
    assert not seen


def test_errors_flow_to_the_borrower(x, side):
    alias, borrow = side.borrow(spoil(x))
    with borrow, side.activate():
        result = alias + 1
        assert everywhere(x.mesh.rank()) == [0, 1, 2, 3]
    assert "injected" in str(error_of(result))


def test_errors_flow_back_from_a_mutable_borrow_and_an_overwrite_clears_them(x, side):
    alias, borrow = side.borrow(x, mutable=True)
    with borrow, side.activate():
        spoil(alias)
    error = error_of(x)
    assert "injected" in str(error) and error.coords == {"dp": 1, "tp": 1}

    alias, borrow = side.borrow(x, mutable=True)
    with borrow, side.activate():
        alias.zero_()
    assert holds(x, DATA * 0)


def test_no_error_flows_back_from_a_read_only_borrow(mesh, side):
    def view_or_raise(tensor):
        raise ValueError("injected")

    rank = mesh.rank()
    alias, borrow = side.borrow(rank)
    with borrow, side.activate():
        view = regent.remote(view_or_raise, propagate=lambda tensor: tensor.view(1))(alias)
        assert "injected" in str(error_of(view))
    assert everywhere(rank) == [0, 1, 2, 3]


def test_the_owner_waits_even_for_a_borrower_whose_value_failed(mesh, side):
    with Gate() as gate:
        failed = fail_on(mesh.rank(), mesh, dp=0, tp=0)
        with side.borrow(failed)[1], side.activate():
            hold_rank(gate, mesh)
        later = regent.fetch_shard(mesh.rank())
        gate.await_arrival(4)
        assert not later.done()
    assert later.result(PATIENCE) == 0 and "injected" in str(error_of(failed))


# Blocks


def test_an_abandoned_block_undoes_its_borrows_and_keeps_those_from_outside(mesh, side):
    outer, inner = mesh.rank(), mesh.rank()
    alias, borrow = side.borrow(outer, mutable=True)
    with pytest.raises(ZeroDivisionError), regent.coalescing():
        undone, still_open = side.borrow(inner, mutable=True)
        with side.activate():
            undone.add_(alias.add_(100))
        raise ZeroDivisionError
    with borrow, side.activate():
        alias.add_(1)
    assert undone.dropped and "ended" in repr(still_open)
    assert everywhere(outer) == everywhere(inner.add_(1)) == [1, 2, 3, 4]


def test_onward_loans_end_in_the_same_order_in_every_run(threads, side, third):
    @regent.compile
    def step(tensor):
        alias, borrow = side.borrow(tensor)
        with borrow, side.activate():
            loans = [stream.borrow(alias) for stream in (side, third) * 4]
            return loans[0][0] + 1

    for _ in range(3):
        assert everywhere(step(threads.rank())) == [1, 2, 3, 4]


# Types


@pytest.mark.parametrize("kind", [R, I, V, P])
@pytest.mark.parametrize("mutable", [False, True])
def test_types_are_the_same_on_both_sides(mesh, side, kind, mutable):
    with mesh.activate():
        tensor = torch.ones(2) * (mesh.rank("tp") if kind in (V, P) else 1)
    tensor = spmd.reinterpret(tensor, "tp", src=V, dst=P) if kind is P else tensor
    spmd.assert_type(tensor, {"tp": kind})
    alias, borrow = side.borrow(tensor, mutable)
    with borrow, side.activate():
        assert regent.type_of(alias)["tp"] is kind
        if kind is P:
            with pytest.raises(regent.SpmdTypeError):
                alias.relu()
    assert regent.type_of(tensor)["tp"] is kind


def test_the_owner_gets_the_types_that_the_borrower_wrote(mesh, side):
    with mesh.activate():
        tensor = torch.zeros(())
    alias, borrow = side.borrow(tensor, mutable=True)
    with borrow, side.activate():
        alias += mesh.rank("tp")
    assert regent.type_of(tensor) == {"dp": R, "tp": V}
    with pytest.raises(regent.RankMismatchError):
        tensor.item()


def invariant(mesh):
    with mesh.activate():
        tensor = torch.ones(2)
    spmd.assert_type(tensor, {"tp": I})
    return tensor


def cast(tensor):
    return spmd.convert(tensor, "tp", src=I, dst=R)


def test_restrictions_cover_casts_from_before_and_during_the_borrow(mesh, side):
    tensor = invariant(mesh)
    family = [tensor, cast(tensor)]
    with side.borrow(family[1])[1]:
        family += [cast(tensor), spmd.reinterpret_mesh(tensor, mesh.rename(dp="rows"))]
        for member in family:
            with pytest.raises(errors.BorrowedWriteError):
                member.mul_(2)
    with side.borrow(tensor, mutable=True)[1]:
        for member in family:
            with pytest.raises(errors.BorrowedError):
                member.neg()
    for member in family:
        member.mul_(2)
    assert everywhere(tensor) == [[16, 16]] * 4


def test_casts_of_an_alias_and_their_loans_end_with_it(mesh, side, third):
    alias, borrow = side.borrow(tensor := invariant(mesh), mutable=True)
    with borrow, side.activate():
        converted = cast(alias)
        onward, inner = third.borrow(converted, mutable=True)
        with third.activate():
            onward.mul_(3)
    assert converted.dropped and onward.dropped and "ended" in repr(inner)
    assert everywhere(tensor) == [[3, 3]] * 4 and regent.type_of(tensor)["tp"] is I


def test_the_pieces_of_a_global_tensor_share_its_restrictions(mesh, side):
    whole = regent.distribute(DATA, mesh, tp=S(0))
    pieces = whole.to_local()
    with side.borrow(pieces)[1], pytest.raises(errors.BorrowedWriteError):
        whole.zero_()
    alias, borrow = side.borrow(whole, mutable=True)
    with borrow:
        with pytest.raises(errors.BorrowedError):
            pieces.neg()
        with side.activate():
            theirs = alias.add_(1).to_local()
    assert theirs.dropped and holds(pieces, DATA[:2] + 1)


# Autograd


def test_gradients_return_to_the_owners_stream(x, side):
    weight, plain = x.clone().requires_grad_(), DATA.clone().requires_grad_()
    alias, borrow = side.borrow(weight * 2)
    with borrow, side.activate():
        (alias @ alias).sum().backward()
    ((plain * 2) @ (plain * 2)).sum().backward()
    assert weight.grad.stream is weight.stream and holds(weight.grad, plain.grad)


def test_autograd_notices_a_write_through_a_mutable_borrow(x, side):
    weight = x.clone().requires_grad_()
    with pytest.raises(errors.RequiresGradError):
        side.borrow(weight, mutable=True)
    loss = (weight * x).sum()
    alias, borrow = side.borrow(x, mutable=True)
    with borrow, side.activate():
        alias.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_tensor_can_be_lent_in_inference_mode(mesh, side):
    with torch.inference_mode():
        alias, borrow = side.borrow(rank := mesh.rank(), mutable=True)
        with borrow, side.activate():
            alias += 1
    assert everywhere(rank) == [1, 2, 3, 4]


@pytest.mark.parametrize("inner_ends_first", [False, True])
def test_a_collected_borrow_keeps_a_write_through_a_mirror_of_its_alias(
    mesh, side, third, inner_ends_first
):
    x = regent.distribute(DATA, mesh, dp=S(0))
    alias, outer = side.borrow(x, mutable=True)
    with side.activate():
        piece, inner = third.borrow(alias.view(-1)[1:7], mutable=True)
    with third.activate():
        piece.zero_()
    with pytest.warns(RuntimeWarning, match="garbage-collected"):
        if inner_ends_first:
            del inner
        del outer
    expected = DATA.clone()
    expected.view(-1)[1:7] = 0
    assert torch.equal(regent.gather(x + 0), expected)
    assert alias.dropped and piece.dropped
