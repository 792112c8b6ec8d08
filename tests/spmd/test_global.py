"""Global mode: an operator on shards has to give the shards of what it gives on full tensors."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import regent
from regent import I, P, R, S, V, spmd
from regent._spmd import generator_types
from regent.spmd import PartitionSpec, RedistributeError, SpmdTypeError


@pytest.fixture(autouse=True)
def _global(typed):
    with spmd.typecheck(local=False):
        yield


@pytest.fixture
def is_plain(request):
    return request.node.callspec.params["typed"] == "plain"


def spec(x):
    """Each dimension's axes, as ``"dp tp"``."""
    entries = spmd.get_partition_spec(x) or [None] * x.dim()
    return [" ".join(map(str, e if isinstance(e, tuple) else [e] if e else [])) for e in entries]


def on(x, axis="tp"):
    """The type on one axis, with the dimension that it shards."""
    dims = [dim for dim, entry in enumerate(spec(x)) if axis in entry.split()]
    return S(dims[0]) if dims else spmd.get_axis_local_type(x, axis)


def nested(*entries, shape=(4, 4)):
    return spmd.assert_type(torch.randn(shape), PartitionSpec(*entries), R)


def refused(match=None):
    return pytest.raises(SpmdTypeError, match=match)


def integers(shape):
    return torch.randint(2, shape)


def test_a_spec_makes_its_axes_varying():
    x = nested(("dp", "tp"), None)
    assert spec(x) == ["dp tp", ""]
    assert set(spmd.get_local_type(x).values()) == {V}


@pytest.mark.parametrize(
    "types",
    [
        [PartitionSpec("tp", "tp")],
        [PartitionSpec("tp")],
        [{"tp": R}, PartitionSpec("tp", None)],
        [{"tp": P}, PartitionSpec("tp", None)],
    ],
)
def test_a_spec_has_each_varying_axis_once_and_no_other(types):
    with refused():
        spmd.assert_type(torch.randn(4, 4), *types)


def test_a_varying_axis_has_to_shard_some_dimension(typed):
    with refused("which dimension"):
        typed(4, tp=V) * 2


def test_the_outer_axis_of_a_dimension_counts_in_larger_steps(threads):
    with threads.activate():
        x = spmd.shard(spmd.assert_type(torch.arange(4), R), "dp", src=R, dst=S(0))
        x = spmd.shard(x, "tp", src=R, dst=S(0))
    assert spec(x) == ["dp tp"]
    assert regent.inspect(x, dp=1, tp=0).tolist() == [2]
    assert regent.inspect(x, dp=0, tp=1).tolist() == [1]


def test_collectives_remove_only_the_innermost_axis():
    x = nested(("dp", "tp"), None)
    assert spec(spmd.all_gather(x, "tp", src=S(0), dst=R)) == ["dp", ""]
    with pytest.raises(RedistributeError, match="innermost"):
        spmd.all_gather(x, "dp", src=S(0), dst=R)
    with pytest.raises(RedistributeError, match="innermost"):
        spmd.all_to_all(x, "dp", src=S(0), dst=S(1))


def test_collectives_append_an_axis_innermost(typed):
    terms = typed((4, 4), dp=P, tp=S(0))
    assert spec(spmd.reduce_scatter(terms, "dp", dst=S(0))) == ["tp dp", ""]
    assert spec(spmd.all_to_all(nested("dp", "tp"), "tp", src=S(1), dst=S(0))) == ["dp tp", ""]


def test_nested_axes_are_gathered_at_once_in_their_order(is_plain):
    both = torch.distributed.group.WORLD if is_plain else ("dp", "tp")
    whole = spmd.all_gather(nested(("dp", "tp"), None), both, src=S(0), dst=R)
    assert (whole.shape, on(whole, "dp"), on(whole)) == ((16, 4), R, R)
    with pytest.raises(RedistributeError):
        spmd.all_gather(nested(("tp", "dp"), None), both, src=S(0), dst=R)


def test_src_has_to_name_the_sharded_dimension_from_either_end(typed):
    x = typed((4, 4), tp=S(1))
    assert spmd.all_gather(x, "tp", src=S(-1), dst=R).shape == (4, 8)
    with refused("dimension 1 is"):
        spmd.all_gather(x, "tp", src=S(0), dst=R)


def test_stacking_keeps_the_spec_as_long_as_the_result():
    assert spec(spmd.all_gather(nested("dp", "tp"), "tp", src=V, dst=R)) == ["", "dp", ""]


def test_mutate_type_moves_the_spec(typed):
    assert on(spmd.mutate_type(typed((4, 4), tp=S(0)), "tp", src=S(0), dst=S(1))) == S(1)


def test_shards_are_no_terms_of_a_sum(typed):
    with refused("shards of one tensor"):
        spmd.all_reduce(typed(4, tp=S(0)), "tp", src=V, dst=R)
    with refused("shards of one tensor"):
        spmd.reinterpret(typed(4, tp=S(0)), "tp", src=V, dst=P)


#: Of a [2, 4, 6] piece whose dimension 1 is sharded.
ACCEPTED = {
    "x * x.exp()": S(1),
    "x + r(6)": S(1),
    "x + r((2, 1, 6))": S(1),
    "x + r((2, 1, 6)).expand(2, 4, 6)": S(1),
    "x + torch.ones_like(x)": S(1),
    "x.softmax(2)": S(1),
    "x.cumsum(0)": S(1),
    "x.amax(0)": S(0),
    "x.mean(2)": S(1),
    "x[0]": S(0),
    "x[:, :, :3]": S(1),
    "x[None]": S(2),
    "x.permute(1, 2, 0)": S(0),
    "x.flatten(1)": S(1),
    "x.transpose(0, 1).reshape(-1)": S(0),
    "x.view(2, 2, 2, 6)": S(1),
    "x.view(2, -1, 4, 6)": S(1),
    "x.reshape(2, -1, 4, 6)": S(1),
    "x.unflatten(1, (-1, 4))": S(1),
    "x.view(2, 1, -1, 6)": S(2),
    "x.repeat_interleave(2, 1)": S(1),
    "torch.cat([x, x], 2)": S(1),
    "torch.stack([x, x])": S(2),
    "x.chunk(2, 2)[1]": S(1),
    "x.sum(1)": P,
    "x.sum()": P,
    "x.mT @ x": P,
    "torch.einsum('bsi,bsj->bij', x, x)": P,
    "torch.einsum('bsi,ij->bsj', x, r((6, 3)))": S(1),
    "F.linear(x, r((3, 6)))": S(1),
    "F.linear(x, r((3, 6)), r(3))": S(1),
    "F.linear(x.transpose(0, 1), r((3, 6)), r(3))": S(0),
    "F.linear(x[..., ::2], r((5, 3)), r(5))": S(1),
    "F.linear(x.mT.contiguous().mT, r((3, 6), True), r(3, True))": S(1),
    "x @ r(6)": S(1),
    "x @ r((1, 6, 3))": S(1),
    "x[:, :, None] @ r((2, 1, 6, 3))": S(1),
    "x[:, :, None] @ r((6, 3), True)": S(1),
    "r((3, 2)) @ x.transpose(0, 1)": S(0),
    "F.layer_norm(x, [6], r(6), r(6))": S(1),
    "F.rms_norm(x, [6], r(6))": S(1),
    "F.normalize(x, dim=2)": S(1),
    "F.conv1d(x, r((3, 1, 1)).expand(3, 4, 1))": P,
}
REFUSED = [
    *("x + r((4, 6))", "x + torch.ones(4, 6)", "x[..., :4] + x[..., :4].mT", "x @ x.mT"),
    *("x.softmax(1)", "x.cumsum(1)", "x.sort(1)", "x.flip(1)", "x.roll(1, 1)", "x.tril()"),
    *("x[:, 0]", "x[:, :2]", "x[:, ::2]", "x[:, torch.tensor([0])]", "x.chunk(2, 1)"),
    *("x.max()", "x.amax(1)", "x.argmax(1)", "x.prod(1)", "x.var(1)", "x.norm()", "(x > 0).any()"),
    *("x.flatten(0, 1)", "x.view(-1)", "x.mT.reshape(2, -1)", "torch.cat([x, x], 1)"),
    *("x.repeat(1, 2, 1)", "F.pad(x, (0, 0, 1, 0))", "x - x.mean(1, keepdim=True)"),
    *("F.layer_norm(x, [4, 6])", "F.rms_norm(x.mT, [4])", "F.linear(x.mT, r((3, 4)))"),
    *(
        "x.sum(1).relu()",
        "x.sum(1) + r(6)",
        "torch.zeros(2, 4, 6).add_(r((4, 6))).add_(x) + r((4, 6))",
    ),
]


def evaluate(expression, typed):
    return eval(expression, {"torch": torch, "F": F, "r": typed, "x": typed((2, 4, 6), tp=S(1))})


@pytest.mark.parametrize("expression", ACCEPTED)
def test_what_needs_no_communication_is_accepted(typed, expression):
    assert on(evaluate(expression, typed)) == ACCEPTED[expression]


@pytest.mark.parametrize("expression", REFUSED)
def test_what_would_need_communication_is_refused_with_the_axis(typed, expression):
    with refused('"tp"'):
        evaluate(expression, typed)


def test_a_refusal_says_which_dimension_and_what_to_write(typed):
    x = typed((4, 4), tp=S(1))
    with refused(r'(?s)dimension 1 of x whole.*all_gather\(x, "tp", src=S\(1\), dst=R\)'):
        x.softmax(1)


def test_axes_in_conflicting_orders_are_refused():
    with refused("another order"):
        nested(("dp", "tp"), None) + nested(("tp", "dp"), None)


def test_a_buried_shard_is_refused_although_another_thread_finishes_a_call(typed):
    class Interleave(torch.overrides.TorchFunctionMode):
        """Beneath the checker's mode: after the operators, and before it looks at the result."""

        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if func is torch.ravel:
                with ThreadPoolExecutor(1) as pool:
                    pool.submit(spmd.typecheck()(torch.zeros), 1).result()
            return result

    x = typed((2, 4), tp=S(1))
    lifted = torch.overrides._pop_mode_temporarily()
    with lifted as checker, Interleave(), checker, refused("behind another"):
        torch.ravel(x)


def test_a_shard_of_length_one_is_still_a_shard(typed):
    x = typed((2, 1, 6), tp=S(1))
    assert on(x.flatten(1)) == S(1)
    for call in (
        lambda: x[:, ::2],
        lambda: x.squeeze(1),
        lambda: x.flatten(0, 1),
        lambda: x + typed((4, 6)),
        lambda: x.softmax(1),
    ):
        with refused():
            call()


@pytest.mark.parametrize("shape", [(2, 1, 6), (1, 1, 6), (1, 4, 6), (2, 2, 1, 6), (2, 1, 3, 6)])
@pytest.mark.parametrize("dim", [0, 1])
def test_products_keep_a_sharded_batch_dimension_of_any_length(typed, shape, dim):
    x = typed(shape, tp=S(dim))
    assert on(F.linear(x, typed((3, 6)), typed(3))) == S(dim)
    assert on(x @ typed((6, 3))) == S(dim)
    assert on(x[..., None] @ x[..., None, :]) == S(dim)


def test_a_batch_of_one_does_not_take_the_shard_of_the_features(typed):
    assert on(typed((1, 1, 6), tp=S(2)).view(-1, 6)) == S(1)


def test_a_sharded_mean_is_each_ranks_own_until_it_is_summed(typed):
    mean = typed((4, 4), tp=S(0)).mean()
    assert on(mean) is V
    assert on(spmd.all_reduce(mean / 2, "tp", src=V, dst=I)) is I
    assert on(spmd.reinterpret(mean / 2, "tp", src=V, dst=P)) is P


def test_a_sharded_mean_passes_only_through_affine_operators(typed):
    x, r = typed((4, 4), tp=S(0)), typed(4)
    mean = x.mean(0)
    assert on(1 - torch.stack([mean * r + 2, x.square().mean(0) - r]).sum() / 3) is V
    for nonlinear in (torch.relu, torch.sqrt, torch.max, lambda m: m * m, lambda m: r / m):
        with refused("own mean"):
            nonlinear(mean * 2)
    with refused("own mean"):
        F.cross_entropy(x, x).exp()
    with spmd.local():
        assert on(mean.relu()) is V


def test_a_row_parallel_bias_has_to_be_partial(typed):
    x, weight, bias = typed((2, 3, 4), tp=S(2)), typed((5, 4), tp=S(1)), typed(5)
    for rows in (x, x[0], x.transpose(0, 1)):
        with refused("once for each rank"):
            F.linear(rows, weight, bias)
        assert on(F.linear(rows, weight, spmd.convert(bias, "tp", src=R, dst=P))) is P


def test_a_column_parallel_bias_has_to_be_sharded(typed):
    x, weight = typed((2, 3, 4), dp=S(0)), typed((5, 4), tp=S(0))
    assert spec(F.linear(x, weight, typed(5, tp=S(0)))) == ["dp", "", "tp"]
    with refused():
        F.linear(x, weight, typed(5))


def test_a_linear_layer_keeps_batch_and_sequence_apart(typed):
    x = typed((2, 3, 4), dp=S(0), tp=S(1))
    assert spec(F.linear(x, typed((5, 4), grad=True), typed(5))) == ["dp", "tp", ""]


def by_hand(q, k, v):
    future = torch.ones(5, 5, dtype=torch.bool).triu(1)
    return (q @ k.mT).masked_fill(future, -torch.inf).softmax(-1) @ v


def by_einsum(q, k, v):
    return torch.einsum("bhqk,bhkd->bhqd", torch.einsum("bhqd,bhkd->bhqk", q, k).softmax(-1), v)


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


@pytest.mark.parametrize("attend", [F.scaled_dot_product_attention, causal, by_hand, by_einsum])
@pytest.mark.parametrize("heads", [1, 3])
def test_attention_is_split_by_batch_and_heads(typed, attend, heads):
    x = typed((2, 5, heads * 4), grad=True, dp=S(0), tp=S(2))
    q = x.view(2, 5, -1, 4).transpose(1, 2)
    assert spec(attend(q, q, q).transpose(1, 2).reshape(2, 5, -1)) == ["dp", "", "tp"]


@pytest.mark.parametrize("attend", [by_hand, by_einsum])
@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("heads", [1, 3])
def test_all_heads_can_share_one_replicated_key(typed, attend, batch, heads):
    q, k = typed((batch, heads, 5, 4), dp=S(0), tp=S(1)), typed((batch, 1, 5, 4), dp=S(0))
    assert spec(attend(q, k, k)) == ["dp", "tp", "", ""]


def test_grouped_queries_go_with_their_keys(typed):
    q, k = typed((2, 4, 5, 8), tp=S(1)), typed((2, 2, 5, 8), tp=S(1))
    assert on(F.scaled_dot_product_attention(q, k, k, enable_gqa=True)) == S(1)


def test_attention_needs_all_keys_and_causal_attention_all_queries(typed):
    rows, whole = typed((2, 2, 4, 8), tp=S(2)), typed((2, 2, 8, 8))
    assert on(F.scaled_dot_product_attention(rows, whole, whole)) == S(2)
    with refused():
        causal(rows, whole, whole)
    with refused():
        F.scaled_dot_product_attention(rows, rows, rows)


def test_an_embedding_is_split_by_tokens_and_features_but_not_by_vocabulary(typed):
    tokens = typed(integers((2, 3)), dp=S(0))
    assert spec(F.embedding(tokens, typed((8, 4), tp=S(1)))) == ["dp", "", "tp"]
    with refused("dimension 0"):
        F.embedding(tokens, typed((8, 4), tp=S(0)))


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1}])
@pytest.mark.parametrize("soft", [False, True])
def test_cross_entropy_over_sharded_rows_is_a_term_or_the_ranks_own_mean(typed, soft, options):
    logits = typed((4, 6), grad=True, dp=S(0))
    targets = typed((4, 6) if soft else integers((4,)), dp=S(0))
    assert on(F.cross_entropy(logits, targets, reduction="none", **options), "dp") == S(0)
    assert on(F.cross_entropy(logits, targets, reduction="sum", **options), "dp") is P
    if not soft:  # It divides by the number of targets that count, itself a sum.
        with refused():
            F.cross_entropy(logits, targets, **options)
    else:
        assert on(F.cross_entropy(logits, targets, **options), "dp") is V


def test_cross_entropy_needs_all_classes(typed):
    with refused("dimension 1"):
        F.cross_entropy(typed((4, 6), tp=S(1)), typed(integers((4,))))


def test_a_batch_mean_is_the_ranks_own_only_along_the_batch(typed):
    x = typed((4, 6), dp=S(0), tp=S(1))
    loss = F.kl_div(x, x.exp(), reduction="batchmean")
    assert (on(loss, "dp"), on(loss)) == (V, P)


@contextlib.contextmanager
def generator_declared(**types):
    before = dict(generator_types._declared)
    generator_types._declared.clear()
    try:
        spmd.assert_type(torch.default_generator, types)
        yield
    finally:
        generator_types._declared.clear()
        generator_types._declared.update(before)


@pytest.mark.parametrize("heads", [1, 2])
def test_dropout_keeps_the_spec(typed, is_plain, heads):
    x = typed((2, heads, 4, 4), grad=True, tp=S(1))
    with generator_declared(dp=R, tp=V) if is_plain else contextlib.nullcontext():
        for y in (
            F.dropout(x),
            x * torch.rand_like(x),
            F.scaled_dot_product_attention(x, x, x, dropout_p=0.5, is_causal=True),
        ):
            assert (on(y, "dp"), on(y)) == (R, S(1))


@pytest.mark.parametrize("typed", ["plain"], indirect=True)
def test_dropout_of_shards_needs_a_generator_for_each_rank(typed):
    x = typed(4, tp=S(0))
    with generator_declared(dp=R, tp=R), refused("shared"):
        F.dropout(x)


OPTIMIZERS = {
    "sgd": lambda weights, **how: torch.optim.SGD(weights, momentum=0.9, weight_decay=0.1, **how),
    "adamw": lambda weights, **how: torch.optim.AdamW(weights, amsgrad=True, **how),
    "adagrad": torch.optim.Adagrad,
}


def backward(typed):
    weights = [typed((4, 4), True, tp=S(0)), typed((4, 4), True, tp=S(1)), typed(4, True, tp=I)]
    hidden = F.linear(typed((2, 4), dp=S(0)), weights[0]).relu()
    (spmd.all_reduce(F.linear(hidden, weights[1]), "tp", dst=I) + weights[2]).sum().backward()
    return weights


@pytest.mark.parametrize("how", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_step_sharded_parameters_only_with_finished_gradients(typed, name, how):
    with refused('"dp"'):
        OPTIMIZERS[name](backward(typed), **how).step()
    weights = backward(typed)
    for weight in weights:
        spmd.all_reduce(weight.grad, "dp", dst=R, inplace=True)
    optimizer = OPTIMIZERS[name](weights, **how)
    optimizer.step()
    optimizer.step()
    assert [on(weight) for weight in weights] == [S(0), S(1), I]
    assert [on(weight.grad) for weight in weights] == [S(0), S(1), I]


@pytest.mark.parametrize("foreach", [False, True])
def test_clipping_by_the_norm_of_a_ranks_own_shards_is_refused(typed, foreach):
    weight = typed(4, True, dp=I, tp=S(0))
    weight.sum().backward()
    with refused('"tp"'):
        torch.nn.utils.clip_grad_norm_([weight], 1.0, foreach=foreach)


def test_local_leaves_global_mode_for_a_block(typed):
    x = typed((4, 4), tp=S(0))
    with spmd.local():
        y = x.softmax(0)
    assert (on(y), on(x)) == (V, S(0))
    with refused("which dimension"):
        y + x
    assert on(spmd.assert_type(y, {"tp": S(0)}) + x) == S(0)


def test_local_map_checks_its_body_locally_between_declared_types(typed):
    @spmd.local_map(in_types=({"tp": S(0)}, None), out_types=({"dp": R}, PartitionSpec("tp", None)))
    def own_rows(x, dim):
        return x.cumsum(dim)

    assert on(own_rows(typed((4, 4), tp=S(0)), 0)) == S(0)
    with refused(r"S\(1\)"):
        own_rows(typed((4, 4), tp=S(1)), 0)
    with refused("Invariant"):
        spmd.local_map(out_types={"tp": I})(torch.neg)(typed(4, tp=S(0)))


@pytest.mark.parametrize("typed", ["remote"], indirect=True)
def test_debug_mode_tests_the_dimension_that_local_map_declares(typed):
    x = spmd.shard(typed((8, 4)), "tp", src=R, dst=S(0))
    with spmd.typecheck(debug=True):
        assert on(spmd.local_map(out_types={"tp": S(0)})(torch.neg)(x)) == S(0)
        with refused():
            spmd.local_map(out_types={"tp": S(1)})(torch.neg)(x)


def test_local_axes_are_checked_locally_and_the_others_globally(typed, threads, is_plain):
    with spmd.set_current_mesh(None if is_plain else threads, local_axes=["dp"]):
        x = typed((4, 4), dp=V, tp=S(1))
        assert (on(x.softmax(0), "dp"), on(x.softmax(0))) == (V, S(1))
        assert (on(x.sum(), "dp"), on(x.sum())) == (V, P)
        assert on(typed((4, 4), dp=S(1)).flatten(), "dp") is V
        with refused('"tp"'):
            x.softmax(1)


def test_only_the_outermost_axes_can_be_local(threads):
    with refused("outermost"), spmd.set_current_mesh(threads, local_axes=["tp"]):
        pass


def test_a_cast_from_varying_cannot_rename_the_sharded_dimension(typed):
    rows = typed((4, 4), tp=S(0))
    assert on(spmd.convert(rows, "tp", src=V, dst=S(0))) == S(0)
    with refused("moves no data"):
        spmd.redistribute(rows, "tp", src=V, dst=S(1))
