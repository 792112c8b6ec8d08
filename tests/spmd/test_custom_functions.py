"""Custom autograd functions are typed by what is declared about them, in both settings."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import regent
from regent import I, P, R, S, SpmdTypeError, V, spmd
from regent.spmd import rules
from tests.spmd.ranks import on_plain_tensors


def on_tp(tensor):
    return spmd.get_axis_local_type(tensor, "tp")


def sharded_dims(tensor):
    return [dim for dim, entry in enumerate(spmd.get_partition_spec(tensor) or ()) if entry]


def function(forward, backward=None, **members):
    """A new class, since registrations last. `forward` takes ctx, and `backward` does not."""
    members |= {"forward": forward, "backward": lambda ctx, *grads: backward(*grads)}
    statics = {name: staticmethod(m) if callable(m) else m for name, m in members.items()}
    return type("Custom", (torch.autograd.Function,), statics)


def double(**members):
    return function(lambda ctx, x: x * 2, lambda grad: grad * 2, **members)


def like_x(y, *, x):
    spmd.assert_type_like(y, x)


def loss_of(y):
    """A loss that is P on both axes."""
    loss = y.sum()
    for axis in ("dp", "tp"):
        kind = spmd.get_axis_local_type(loss, axis)
        loss = spmd.reinterpret(loss, axis, src=kind, dst=P, expert_mode=True)
    return loss


# Undeclared


def test_an_undeclared_function_is_refused_in_strict_mode(typed):
    with spmd.typecheck(), pytest.raises(SpmdTypeError, match="Custom is an autograd function"):
        double().apply(typed(3))


def test_an_undeclared_function_leaves_plain_outputs_untyped_in_permissive_mode(fake_mesh):
    with spmd.typecheck("permissive"):
        x = spmd.assert_type(torch.ones(3), R)
        assert not spmd.has_local_type(double().apply(x))
        assert not spmd.has_local_type(function(lambda ctx, x: x).apply(x))
        assert on_tp(x) is R


def test_an_undeclared_function_on_remote_tensors_is_checked_like_any_code(threads):
    with threads.activate():
        p = spmd.assert_type(torch.ones(3) * threads.rank("tp"), {"tp": P})
        assert on_tp(double().apply(p)) is P
        with pytest.raises(SpmdTypeError, match="relu"):
            function(lambda ctx, x: x.relu()).apply(p)


def test_nothing_is_checked_under_no_typecheck(typed):
    with spmd.no_typecheck():
        assert double(spmd_typecheck=3).apply(typed(3)).shape == (3,)


# Local functions


@pytest.mark.parametrize(("a", "b", "result"), [(R, R, R), (I, I, I), (R, V, V)])
def test_a_local_function_is_typed_as_an_operator(typed, a, b, result):
    cls = spmd.register_local_autograd_function(function(lambda ctx, x, y: (x + y, None, x * y)))
    total, _, product = cls.apply(typed(3, grad=True, tp=a), typed(3, grad=True, tp=b))
    assert on_tp(total) is on_tp(product) is result


@pytest.mark.parametrize(("a", "b"), [(P, P), (P, R), (I, V)])
def test_a_local_function_is_not_linear_and_does_not_mix_i(typed, a, b):
    cls = spmd.register_local_autograd_function(function(lambda ctx, x, y: x + y))
    with pytest.raises(SpmdTypeError, match="Custom"):
        cls.apply(typed(3, grad=True, tp=a), typed(3, grad=True, tp=b))


def test_a_local_function_sees_tensors_inside_a_list(typed):
    cls = spmd.register_local_autograd_function(function(lambda ctx, x, others: x + others[0]))
    assert on_tp(cls.apply(typed(3), [typed(3, tp=V)])) is V


@pytest.mark.parametrize("grad", [False, True])
def test_returning_an_argument_does_not_retype_it(typed, grad):
    cls = spmd.register_local_autograd_function(function(lambda ctx, x, y: x))
    x = typed(3, grad=grad)
    assert (on_tp(cls.apply(x, typed(3, tp=V))), on_tp(x)) == (V, R)


@pytest.mark.parametrize("grad", [False, True])
def test_an_argument_that_is_written_takes_the_new_type_with_its_views(typed, grad):
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return spmd.all_reduce(x, "tp", dst=I, inplace=True)

    cls = function(forward, spmd_typecheck=lambda *, x: rules.all_reduce(x, "tp", dst=I))
    x = typed(3, grad=grad, tp=P) * 1
    view = x.view(1, 3)
    assert cls.apply(x) is x
    assert on_tp(x) is on_tp(view) is I


def test_terms_that_a_function_sums_in_place_cannot_be_summed_again(fake_mesh):
    def forward(ctx, x):
        dist.all_reduce(x, group=fake_mesh.get_group("tp"))
        return x

    cls = function(forward, spmd_typecheck=lambda *, x: rules.all_reduce(x, "tp", dst=I))
    with spmd.typecheck():
        x = spmd.assert_type(torch.randn(3), {"dp": R, "tp": P})
        total = cls.apply(x)
        assert on_tp(total) is I
        with pytest.raises(SpmdTypeError, match="sums it in place"):
            spmd.all_reduce(x, "tp", dst=I)


def test_a_function_without_tensor_arguments_is_still_typed_by_its_hook(typed):
    cls = function(lambda ctx, n: torch.ones(n), spmd_typecheck=lambda y: spmd.assert_type(y, V))
    assert on_tp(cls.apply(3)) is V


# Hooks


def test_a_hook_gets_the_very_result_and_the_arguments_it_names_with_defaults(typed):
    seen = []

    def hook(outputs, *, scale, x, absent=7):
        seen.append((outputs, scale, absent))
        spmd.assert_type_like(outputs[0], x)

    cls = function(lambda ctx, x, unasked, scale=3: (x * scale, "text"), spmd_typecheck=hook)
    result = cls.apply(typed(3, tp=P), None)
    assert [(seen[0][0] is result, *seen[0][1:])] == [(True, 3, 7)]
    assert on_tp(result[0]) is P


def test_a_keyword_only_hook_returns_the_types(typed):
    def hook(*, x):
        return rules.einsum("mn->nm", x), None, x

    cls = function(lambda ctx, x: (x.t() * 1, 3, x * 1), spmd_typecheck=hook)
    with spmd.typecheck(local=False):
        transposed, _, same = cls.apply(typed((2, 3), tp=S(0)))
    assert (sharded_dims(transposed), sharded_dims(same)) == ([1], [0])


def test_a_hook_is_inherited_and_found_through_an_apply_that_was_bound_early(typed):
    assert on_tp(EARLY(typed(3, tp=V))) is V
    assert on_tp(type("Child", (double(spmd_typecheck=like_x),), {}).apply(typed(3, tp=I))) is I


EARLY = double(spmd_typecheck=like_x).apply


def test_a_forward_with_setup_context_has_no_ctx(typed):
    def hook(y, *, x, scale):
        assert scale == 2
        spmd.assert_type_like(y, x)

    members = {"setup_context": lambda ctx, inputs, output: None, "spmd_typecheck": hook}
    cls = function(lambda x, scale=2: x * scale, lambda grad: (grad * 2, None), **members)
    x = typed(3, grad=True, tp=V)
    loss_of(cls.apply(x)).backward()
    assert on_tp(x.grad) is V


@pytest.mark.parametrize(
    ("hook", "expected"),
    [
        (lambda y: spmd.assert_type(y, R), "says nothing about the argument x"),
        (lambda y, *, x: rules.ignore(x), "leaves output 0 without a type"),
        (lambda *, x: rules.ignore(x), "the hook gives no type for it"),
        (lambda *, x: rules.einsum("m->", x), "has 1 dimensions, and its type has 0"),
        (lambda y, *, x: spmd.assert_type(x, {"tp": V}), "said to be Varying"),
    ],
)
def test_a_hook_has_to_account_for_everything(typed, hook, expected):
    with pytest.raises(SpmdTypeError, match=expected):
        double(spmd_typecheck=hook).apply(typed(3))


def test_an_argument_that_is_returned_does_not_count_as_a_typed_output(typed):
    cls = function(lambda ctx, x: x, spmd_typecheck=lambda y, *, x: rules.ignore(x))
    with pytest.raises(SpmdTypeError, match="leaves output 0"):
        cls.apply(typed(3))


@pytest.mark.parametrize(
    ("misuse", "expected"),
    [
        (lambda x: double(spmd_typecheck=3).apply(x), "must be a static method"),
        (lambda x: double(spmd_typecheck=lambda y, *, z: None).apply(x), "asks for 'z'"),
        (lambda x: double(spmd_typecheck=like_x).apply(x=x), "keyword arguments"),
        (lambda x: spmd.register_autograd_function(double()), "neither"),
        (lambda x: spmd.register_local_autograd_function(len), "expected a subclass"),
        (lambda x: spmd.register_decomposition(double(), 3), "must be callable"),
        (
            lambda x: spmd.register_autograd_function(
                double(spmd_typecheck=like_x, typecheck_forward=like_x)
            ),
            "both",
        ),
    ],
)
def test_a_malformed_declaration_is_a_type_error(typed, misuse, expected):
    with pytest.raises(TypeError, match=expected):
        misuse(typed(3))


# Rules


@pytest.mark.parametrize(
    ("name", "src", "dst"),
    [
        *(("all_reduce", P, dst) for dst in (R, I)),
        *(("all_gather", src, R) for src in (V, S(1), S(-1))),
        *(("reduce_scatter", P, dst) for dst in (V, S(1))),
        *(("all_to_all", *pair) for pair in ((V, V), (S(0), S(1)))),
        *(("convert", *pair) for pair in ((I, R), (R, V), (I, S(1)), (R, P))),
        ("reinterpret", V, P),
    ],
)
def test_a_rule_gives_the_type_that_its_collective_gives(typed, name, src, dst):
    x = typed((2, 4), dp=S(1) if S(1) not in (src, dst) and src != S(-1) else R, tp=src)
    with spmd.typecheck(local=V in (src, dst)):
        real, derived = (getattr(where, name)(x, "tp", src=src, dst=dst) for where in (spmd, rules))
    assert derived.ndim == real.dim()
    assert spmd.get_local_type(derived) == spmd.get_local_type(real)
    assert spmd.get_partition_spec(derived) == spmd.get_partition_spec(real)


def test_rules_compose_and_refuse_as_operators_do(typed):
    x, w, p, r = (typed((2, 2), tp=kind) for kind in (S(1), S(1), P, R))
    with spmd.typecheck(local=False):
        product = rules.einsum("...k,nk->...n", x, w)
        assert on_tp(rules.all_reduce(product, "tp", dst=I, out=torch.ones(2, 2))) is I
        assert on_tp(rules.einsum("mk,nk->mn", p, r, linear_in=(0, 1), out=torch.ones(2, 2))) is P
        assert on_tp(rules.einsum("mn,mn->mn", p, p, linear_in=((0, 1),), out=r * 1)) is P
        for refused in (
            lambda: rules.einsum("m_->m_", x),
            lambda: rules.einsum("mk,nk->mn", x, r),
            lambda: rules.einsum("mk,nk->mn", p, r),
            lambda: rules.einsum("mk,nk->mn", p, p, linear_in=(0, 1)),
            lambda: rules.all_reduce(r, "tp", dst=R),
        ):
            with pytest.raises(SpmdTypeError, match="rules"):
                refused()


# Replacements and decompositions


def test_typecheck_forward_runs_in_place_of_apply_and_may_recurse(typed):
    def replacement(x):
        return spmd.assert_type(cls.apply(spmd.assert_type(x, {"tp": I})), R)

    cls = spmd.register_autograd_function(double(typecheck_forward=replacement))
    assert on_tp(cls.apply(typed(3, tp=I))) is R
    with pytest.raises(SpmdTypeError, match="said to be Invariant"):
        cls.apply(typed(3, tp=V))


def test_a_decomposition_gives_types_and_specs_without_data(typed):
    cls = function(lambda ctx, x, w: (x @ w, x.t() * 1))

    @spmd.register_decomposition(cls)
    def reference(x, w):
        assert x.is_meta
        return spmd.all_reduce(x @ w, "tp", dst=I), x.t() * torch.ones(())

    with spmd.typecheck(local=False):
        product, transposed = cls.apply(typed((2, 3), tp=S(1)), typed((3, 2), grad=True, tp=S(0)))
        assert (on_tp(product), sharded_dims(transposed)) == (I, [0])
        with pytest.raises(SpmdTypeError):
            cls.apply(typed((2, 3), tp=P), typed((3, 2), tp=P))


def test_a_decomposition_has_to_return_as_many_tensors(typed):
    spmd.register_decomposition(cls := double(), lambda x: (x, x))
    with pytest.raises(SpmdTypeError, match="return different tensors"):
        cls.apply(typed(3))


# Backward


def entering(backward):
    def hook(*, x):
        return rules.convert(x, "tp", src=I, dst=R)

    return function(lambda ctx, x: x, backward, spmd_typecheck=hook)


def test_a_backward_without_its_sum_is_refused(typed):
    y = entering(lambda grad: grad).apply(typed(3, grad=True, tp=I))
    with pytest.raises(SpmdTypeError, match=r"Custom.backward returns a gradient for x that is P"):
        loss_of(y * typed(3, tp=V)).backward()


def test_a_backward_with_its_sum_passes(typed):
    x = typed(3, grad=True, tp=I)
    y = entering(lambda grad: spmd.all_reduce(grad, "tp", dst=I)).apply(x)
    loss_of(y * typed(3, tp=V)).backward()
    assert on_tp(x.grad) is I


def test_a_backward_with_a_sum_too_many_is_refused(typed):
    cls = function(lambda ctx, x: x * 1, lambda grad: spmd.all_reduce(grad, "tp", dst=R))
    y = spmd.register_local_autograd_function(cls).apply(typed(3, grad=True))
    with pytest.raises(SpmdTypeError, match="Leave the sum out"):
        loss_of(y * typed(3, tp=V)).backward()


def test_backward_is_checked_against_a_type_that_only_the_hook_declares(typed):
    def hook(y, *, x):
        spmd.assert_type(x, {"dp": R, "tp": I})
        spmd.assert_type(y, R)

    with spmd.no_typecheck():
        x = torch.randn(3, requires_grad=True)
    y = function(lambda ctx, x: x * 1, lambda grad: grad, spmd_typecheck=hook).apply(x)
    assert on_tp(x) is I
    with pytest.raises(SpmdTypeError, match="Sum it over the axis"):
        loss_of(y * typed(3, tp=V)).backward()


@pytest.mark.parametrize("debug", [False, True])
def test_a_megatron_block_with_raw_collectives_in_place_matches_one_process(grid, debug):
    x, up, down = torch.randn(3, 4), torch.randn(4, 6), torch.randn(6, 4)

    def on_rank(rank, groups):
        def reduced(tensor):
            dist.all_reduce(tensor, group=groups["tp"])
            return tensor

        def hook(y, *, x):
            spmd.assert_type(x, {"tp": P})
            spmd.assert_type_like(y, x, {"tp": I})

        leaving = function(lambda ctx, x: reduced(x), lambda grad: grad, spmd_typecheck=hook)
        pieces = x, up.chunk(2, 1)[rank % 2], down.chunk(2)[rank % 2]
        leaves = [piece.clone().requires_grad_() for piece in pieces]
        with spmd.typecheck(debug=debug):
            for leaf, kind in zip(leaves, (I, S(1), S(0)), strict=True):
                spmd.assert_type(leaf, {"dp": I, "tp": kind})
            y = leaving.apply((entering(reduced).apply(leaves[0]) @ leaves[1]).tanh() @ leaves[2])
            y.square().sum().backward()
            assert [on_tp(leaf.grad) for leaf in leaves] == [I, V, V]
        return [leaf.grad for leaf in leaves]

    found = on_plain_tensors(grid, on_rank)
    leaves = [whole.requires_grad_() for whole in (x, up, down)]
    dx, d_up, d_down = torch.autograd.grad(((x @ up).tanh() @ down).square().sum(), leaves)
    for rank, grads in enumerate(found):
        expected = [dx, d_up.chunk(2, 1)[rank % 2], d_down.chunk(2)[rank % 2]]
        torch.testing.assert_close(grads, expected)


# Module hooks and checkpointing


@pytest.mark.parametrize(
    "install", ["register_full_backward_hook", "register_full_backward_pre_hook"]
)
def test_a_module_backward_hook_has_to_be_declared_and_then_keeps_types(typed, install):
    module, calls = nn.Tanh(), []

    def hook(*grads):
        calls.append(None)

    getattr(module, install)(hook)
    x = typed((2, 3), grad=True, tp=S(1))
    with spmd.typecheck(local=False):
        with pytest.raises(SpmdTypeError, match="the backward hook hook"):
            module(x)
        spmd.register_local_backward_hook(hook)
        y = module(x)
    assert sharded_dims(y) == [1]
    loss_of(y).backward()
    assert (on_tp(x.grad), len(calls)) == (V, 1)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_keeps_the_types_of_results_and_gradients(typed, reentrant):
    x, w = typed((2, 3), grad=True, tp=I), typed((3, 3), grad=True, tp=V)
    cls = entering(lambda grad: spmd.all_reduce(grad, "tp", dst=I))

    def block(x):
        return spmd.all_reduce((cls.apply(x) @ w).tanh(), "tp", src=V, dst=I)

    y = checkpoint(block, x, use_reentrant=reentrant)
    assert on_tp(y) is I
    spmd.convert(y.sum(), "dp", src=R, dst=P).backward()
    assert (on_tp(x.grad), on_tp(w.grad)) == (I, V)
    assert spmd.get_axis_local_type(w.grad, "dp") is P


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_hides_no_error(typed, reentrant):
    x, w = typed((2, 3), grad=True, tp=I), typed((3, 3), grad=True, tp=V)
    with pytest.raises(SpmdTypeError, match="Invariant"):
        checkpoint(lambda x: x.sin() @ w, x, use_reentrant=reentrant)
    cls = entering(lambda grad: grad)
    y = checkpoint(lambda x: cls.apply(x) @ w, x, use_reentrant=reentrant)
    with pytest.raises(SpmdTypeError, match="backward returns"):
        loss_of(y).backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_remote_gradients_match_one_process(threads, reentrant):
    x, w = torch.randn(2, 3), torch.randn(3, 3)
    cls = entering(lambda grad: spmd.all_reduce(grad, "tp", dst=I))
    with threads.activate():
        leaf = spmd.assert_type(torch.tensor(x.tolist(), requires_grad=True), I)
        own = torch.tensor(w.tolist()) * (threads.rank("tp") + 1)
        y = checkpoint(lambda x: (cls.apply(x) @ own).tanh(), leaf, use_reentrant=reentrant)
        spmd.reinterpret(y.sum(), "tp", src=V, dst=P).backward()
    x.requires_grad_()
    ((x @ w).tanh() + (x @ w * 2).tanh()).sum().backward()
    torch.testing.assert_close(regent.inspect(leaf.grad, dp=1, tp=1), x.grad)
