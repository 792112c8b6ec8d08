"""A pipeline's loss and gradients are the whole batch's, whatever the reductions, or it raises."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import regent
from regent import S
from regent.pipelining import Pipeline

CLASSES = torch.tensor([0.0, 2.0, 0.5], dtype=torch.float64)
#: Three microbatches of 3, 2 and 2 rows. The second has no label that counts.
LABELS = [[0, 1], [2, -100], [1, 1], [-100, -100], [-100, -100], [0, -100], [-100, 0]]


@pytest.fixture(scope="module")
def mesh(threads):
    return threads.rename(dp="pp").rename(tp="dp")


def network():
    return nn.Sequential(*(nn.Linear(3, 3) for _ in range(4))).double()


def batch(rows=7):
    return torch.randn(rows, 2, 3, dtype=torch.float64), torch.tensor(LABELS)[:rows]


def gradients(module):
    return {name: parameter.grad for name, parameter in module.named_parameters()}


def split(reference, mesh, schedule="interleaved", **options):
    model = copy.deepcopy(reference)
    options = {"microbatches": 3, "data_parallel": "dp"} | options
    return Pipeline(model, mesh, ["1", "2", "3"], schedule, **options), model


def check(mesh, loss, rows=7, **options):
    """`loss` takes the model, its output and the labels."""
    pipeline, model = split(reference := network(), mesh, **options)
    x, y = batch(rows)
    found = pipeline.step(lambda part: loss(model, model(part[0]), part[1]), (x, y))
    expected = loss(reference, reference(x), y)
    expected.backward()
    assert_close(regent.gather((found, gradients(model))), (expected, gradients(reference)))


def entropy(out, y, **options):
    return F.cross_entropy(out.flatten(0, 1), y.flatten(), **options)


def each(out, y):
    return entropy(out, y, reduction="none").view(y.shape)


def decay(model):
    return sum(parameter.square().sum() for parameter in model.parameters())


def adds_in_place(model, out, y):
    loss = entropy(out, y)
    loss += 0.1 * out.abs().sum()
    loss /= 4
    loss -= decay(model)
    return loss + 1


def shifts_labels_in_place(model, out, y):
    shifted = torch.full_like(y, -100)
    shifted[:, :-1] = y[:, 1:]
    shifted[shifted == 0] = -100
    return entropy(out, shifted)


def divides_by_a_kept_length(model, out, y):
    count = len(y)
    return out.square().sum() / count


def divides_by_a_count_it_has_read(model, out, y):
    count = (y >= 0).sum().item()
    return each(out, y).sum() / count if count else out.sum() * 0


def unpacks_the_shape(model, out, y):
    rows, time, _ = out.shape
    return 0.5 * out.view(rows * time, -1).square().sum() / (rows * time) + out.sum() / 2


def adds_up_sizes(model, out, y):
    rows = 0.0
    for _ in range(3):
        rows += out.shape[0]
    return out.sum() / rows


def passes_a_length_on(model, out, y):
    def divided(tensor, count):
        return tensor / count

    pairs = len(y) * (len(y) + 1)
    return divided(out, pairs).square().sum() + out.sum() / math.sqrt(out.shape[0])


def detaches_a_sum_of_terms(model, out, y):
    extra = entropy(out, y) + out.sum()
    return extra + 2 * extra.detach()


def adds_into_plain_tensors(model, out, y):
    terms = torch.zeros(2, dtype=out.dtype)
    terms[0], terms[1] = entropy(out, y), out.sum()
    return terms.sum()


def compares_pairs(model, out, y):
    chosen, rejected = torch.cat([out, out.square()]).sum((1, 2)).chunk(2)
    return -F.logsigmoid(chosen - rejected).mean()


def sorts_and_puts_back(model, out, y):
    tokens, order = out.flatten(0, 1), y.flatten().argsort()
    routed = tokens[order].tanh() * y.flatten()[order, None]
    inverse = torch.empty_like(order)
    inverse[order] = torch.arange(len(order))
    scattered = torch.zeros_like(tokens).index_add(0, order, routed)
    return (routed[order.argsort()] * tokens + routed[inverse] * scattered).mean()


def sums_chunks(model, out, y):
    chunks = zip(out.flatten(0, 1).split(4), y.flatten().split(4), strict=True)
    return sum(F.cross_entropy(a, b, reduction="sum") for a, b in chunks) / (y >= 0).sum()


def checkpoints_the_loss(model, out, y):
    def loss(out, y):
        return (each(out, y) * (y >= 0)).sum() / (y >= 0).sum() + out.square().sum()

    return checkpoint(loss, out, y + 0, use_reentrant=False)


RIGHT = {
    "mean": lambda m, out, y: entropy(out, y),
    "sum": lambda m, out, y: entropy(out, y, reduction="sum"),
    "ignore_index": lambda m, out, y: entropy(out, y.clamp(min=0), ignore_index=1),
    "class weights": lambda m, out, y: entropy(out, y, weight=CLASSES),
    "smoothing": lambda m, out, y: entropy(out, y, label_smoothing=0.1),
    "classes second": lambda m, out, y: nn.CrossEntropyLoss()(out.transpose(1, 2), y),
    "nll": lambda m, out, y: F.nll_loss(out[:, 0].log_softmax(-1), y[:, 0]),
    "probabilities": lambda m, out, y: F.cross_entropy(out[:, 0], out[:, 1].softmax(-1)),
    "batchmean": lambda m, out, y: F.kl_div(out, out.detach().exp(), reduction="batchmean"),
    "mse": lambda m, out, y: F.mse_loss(out[..., 0], y.double()) + F.l1_loss(out, -out),
    "weighted l1": lambda m, out, y: F.l1_loss(out, -out, reduction="sum", weight=out.exp()),
    "bce": lambda m, out, y: F.binary_cross_entropy_with_logits(out, out.detach().sigmoid() / 2),
    "mask": lambda m, out, y: (out[..., 0] * (y >= 0)).sum() / (y >= 0).sum(),
    "clamped mask": lambda m, out, y: each(out, y).sum() / (y >= 0).sum().clamp(min=1),
    "mask like": lambda m, out, y: out.sum() / (y >= 0)[..., None].expand_as(out).to(out).sum(),
    "mask first": lambda m, out, y: (each(out, y) * ((y >= 0) / (y >= 0).double().sum())).sum(),
    "selected": lambda m, out, y: out[y >= 0].square().mean(),
    "selected labels": lambda m, out, y: F.cross_entropy(out[y >= 0], y[y >= 0]),
    "picked": lambda m, out, y: out[torch.arange(len(y)), y[:, 0].clamp(0, 1)].square().mean(),
    "gathered": lambda m, out, y: out.gather(2, y.clamp(min=0)[..., None]).exp().mean(),
    "standardised": lambda m, out, y: (out[..., 0] * (y - y.double().mean())).mean(),
    "three kinds": lambda m, out, y: entropy(out, y) + out.square().mean() + 0.1 * out.sum(),
    "stacked": lambda m, out, y: torch.stack([entropy(out, y), out.sum(), decay(m)]).mean(),
    "scaled": lambda m, out, y: entropy(out, y) * 1024 / 3 * m[0].bias[0],
    "decay": lambda m, out, y: entropy(out, y) + 0.01 * decay(m),
    "sum and decay": lambda m, out, y: out.sum() + decay(m) / y.shape[0],
    "by length": lambda m, out, y: out.square().sum() / len(y) / 2,
    "by numel": lambda m, out, y: (out.square() / out.numel()).sum(),
    "by constant": lambda m, out, y: out.square().sum() / 6,
    "mean times rows": lambda m, out, y: out.square().mean() * out.size(0),
    "by a float": lambda m, out, y: (out * (1.0 / out.shape[0])).sum() * out.shape[-1] ** -0.5,
    "branch": lambda m, out, y: out.mean() if (y == 2).any() else out.sum(),
    "vmap": lambda m, out, y: torch.vmap(lambda row: row.square().sum())(out).mean(),
    "einsum": lambda m, out, y: torch.einsum("btc,btc->", out, F.instance_norm(out)),
    "time first": lambda m, out, y: out.transpose(0, 1).reshape(-1, 3).exp().mean(0).sum(),
} | {
    function.__name__: function
    for function in (
        *(adds_up_sizes, passes_a_length_on, detaches_a_sum_of_terms, adds_into_plain_tensors),
        sorts_and_puts_back,
        *(adds_in_place, shifts_labels_in_place, divides_by_a_kept_length, unpacks_the_shape),
        *(divides_by_a_count_it_has_read, compares_pairs, sums_chunks, checkpoints_the_loss),
    )
}


@pytest.mark.parametrize("name", RIGHT)
def test_the_loss_s_own_reduction_weighs_the_microbatches(mesh, name):
    check(mesh, RIGHT[name])


@pytest.mark.parametrize("name", ["three kinds", "time first", "unpacks_the_shape", "einsum"])
def test_microbatches_of_one_row(mesh, name):
    check(mesh, RIGHT[name], rows=3, schedule="zero_bubble", fully_shard="dp")


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return 1 - grad


def balances(model, out, y):
    counts = out.new_zeros(3).scatter_add_(0, out.argmax(-1).flatten(), out.new_ones(y.numel()))
    return entropy(out, y) + (counts / y.numel() * out.softmax(-1).mean((0, 1))).sum()


NONLINEAR = {
    "root": lambda m, out, y: out.square().mean().sqrt() * decay(m),
    "own mask": lambda m, out, y: out.sum() / (out > 0).sum(),
    "own labels": lambda m, out, y: entropy(out, y.masked_fill(out[..., 0] > 0.9, -100)),
    "dice": lambda m, out, y: (out * (y > 0)[..., None]).sum() / (out.exp().sum() + (y > 0).sum()),
    "custom": lambda m, out, y: Reverse.apply(entropy(out, y)) * 3,
    "balance": balances,
}


@pytest.mark.parametrize("name", NONLINEAR)
def test_a_loss_that_is_not_linear_in_its_reductions_waits_for_every_forward(mesh, name):
    with pytest.warns(UserWarning, match="memory of 'gpipe'"):
        check(mesh, NONLINEAR[name], schedule="zero_bubble", microbatches=4)


@pytest.mark.filterwarnings("error")
def test_gpipe_waits_anyway(mesh):
    check(mesh, balances, schedule="gpipe")


def test_microbatches_that_disagree_on_such_a_loss_raise(mesh):
    (pipeline, model), powers = split(network(), mesh, "gpipe"), iter([2, 4, 4])
    with pytest.raises(ValueError, match="different ways"):
        pipeline.step(lambda x: model(x).mean() ** next(powers), batch()[0])


def test_a_recorded_step_counts_each_batch_s_labels(mesh):
    loss, reference = balances, network()
    pipeline, model = split(reference, mesh, "gpipe")
    step = regent.compile(lambda b: pipeline.step(lambda p: loss(model, model(p[0]), p[1]), b))
    for shift in range(4):
        x, y = batch()
        y = y.roll(shift, 0)
        found = step(regent.distribute((x, y), pipeline.meshes[0], dp=S(0)))
        (expected := loss(reference, reference(x), y)).backward()
        assert_close(regent.gather((found, gradients(model))), (expected, gradients(reference)))


def test_the_function_sees_its_microbatch_s_own_values(mesh):
    def loss(part):
        seen.append(RIGHT["mask"](model, model(part[0]), part[1]) + model[3].bias.sum())
        return seen[-1]

    pipeline, model = split(reference := network(), mesh)
    seen, (x, y) = [], batch()
    pipeline.step(loss, (x, y))
    expected = RIGHT["mask"](reference, reference(x[:3]), y[:3]) + reference[3].bias.sum()
    assert_close(regent.gather(seen[0]), expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_joins_each_result_as_it_was_reduced(mesh, mode):
    def results(model, x, y):
        out = model(x)
        right = (out.argmax(-1) == y).sum()
        scalars = entropy(out, y), right, right / (y >= 0).sum(), y.max(), out.mean(0)
        scalars += (scalars[0].exp(), right * 2 + 1)
        return *scalars, out.transpose(0, 1), out.transpose(0, 1).flatten(), model[0].bias * 2

    pipeline, model = split(reference := network(), mesh)
    given = batch()
    with mode():
        found = pipeline.evaluate(lambda part: results(model, *part), given)
    assert_close(regent.gather(found), results(reference, *given))


def contrasts(model, out, y):
    return F.cross_entropy(out[:, 0] @ out[:, 1].T, torch.arange(len(y)))


def divides_by_a_length_from_elsewhere(model, out, y):
    def count():
        return len(y) * 11

    return out.sum() / count()


WRONG = {
    "contrastive": (contrasts, "mm mixes the rows"),
    "centred": (lambda m, out, y: (out - out.mean(0)).square().mean(), "sub applies a reduction"),
    "softmax": (lambda m, out, y: (out.softmax(0) * out).sum(), "softmax mixes the rows"),
    "largest": (lambda m, out, y: out.max(), "max mixes the rows"),
    "norm": (lambda m, out, y: out.norm(), "norm mixes the rows"),
    "rolled": (lambda m, out, y: (out * out.roll(1, 0)).mean(), "roll mixes the rows"),
    "shuffled": (lambda m, out, y: (out * out[torch.randperm(len(y))]).mean(), "by position"),
    "sorted": (lambda m, out, y: (out[y[:, 0].argsort()] * out).mean(), "different orders"),
    "sorted alone": (lambda m, out, y: (out[..., 0] * y.sort(0)[0]).sum(), "different orders"),
    "interleaved": (
        lambda m, out, y: (out.repeat(2, 1, 1) * out.repeat_interleave(2, 0)).mean(),
        "different orders",
    ),
    "by label": (lambda m, out, y: (out[y[:, 0] * 0] * out).mean(), "not made of their positions"),
    "no rule": (lambda m, out, y: out.renorm(2, 1, 0.1).square().mean(), "may mix the rows"),
    "strided": (lambda m, out, y: out.as_strided((2,), (1,)).sum(), "may mix the rows"),
    "poured": (lambda m, out, y: out.masked_scatter(out > 0, -out).sum(), "mixes the rows"),
    "table": (lambda m, out, y: (out.sum((1, 2)) * CLASSES[torch.arange(len(y))]).sum(), "a value"),
    "listed": (lambda m, out, y: out.sum() * torch.tensor(y.tolist()).sum(), "Python or NumPy"),
    "first row": (lambda m, out, y: out[0].sum(), "by position"),
    "read": (lambda m, out, y: (out / out.std().item()).mean(), "a number that depends"),
    "position": (lambda m, out, y: (out[:, 0, 0] * torch.arange(len(y))).sum(), "as a value"),
    "array": (lambda m, out, y: out.sum() / (y > 0).numpy().sum(), "a number that depends"),
    "length": (divides_by_a_length_from_elsewhere, "may or may not"),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_loss_that_microbatches_cannot_give_raises_at_its_line(mesh, name):
    loss, message = WRONG[name]
    pipeline, model = split(network(), mesh)
    with pytest.raises(ValueError, match=message) as caught:
        pipeline.step(lambda part: loss(model, model(part[0]), part[1]), batch())
    lines = {line for *_, line in loss.__code__.co_lines()}
    assert any(f"{__file__}:{line} " in str(caught.value) for line in lines)
    assert "per_microbatch=True" in str(caught.value) or "weight=" in str(caught.value)
    assert set(gradients(model).values()) == {None}


def check_remotely(mesh, loss):
    """`loss` takes the model, its output and a decorator that makes a function run remotely."""

    def remotely(function):
        return lambda x: regent.remote(function)(regent.as_dtensor(x.detach()))

    def locally(function):
        return lambda x: function(x.detach())

    check(mesh, lambda m, out, y: loss(m, out, locally if type(out) is torch.Tensor else remotely))


def test_a_remote_function_s_result_depends_on_what_its_arguments_do(mesh):
    def loss(model, out, remotely):  # The weight has as many rows as the first microbatch.
        return (out * remotely(torch.cos)(out)).mean() + remotely(torch.exp)(model[3].weight).sum()

    check_remotely(mesh, loss)


@pytest.mark.parametrize("reduce", [False, True])
def test_a_remote_function_that_loses_the_rows_or_takes_a_reduction_raises(mesh, reduce):
    def loss(model, out, remotely):
        if reduce:
            return out.sum() + remotely(torch.square)(out.mean())
        return (out * remotely(lambda x: x.amax(0))(out)).sum()

    with pytest.raises(ValueError, match="the remote function"):
        check_remotely(mesh, loss)


def test_a_custom_function_whose_backward_spans_stages_names_the_split(mesh):
    class Reversible(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return model[3](model[2](x))

        @staticmethod
        def backward(ctx, grad):
            return grad @ model[3].weight @ model[2].weight

    pipeline, model = split(network(), mesh)
    with pytest.raises(RuntimeError, match="begins inside the custom autograd function Reversible"):
        pipeline.step(lambda x: Reversible.apply(model[1](model[0](x))).mean(), batch()[0])


@pytest.mark.parametrize("detach", [False, True])
def test_gathered_rows_are_still_rows(mesh, detach):
    def loss(model, out, y):
        return out.mean() + regent.gather(out.detach() if detach else out).square().sum()

    check(mesh, loss)


def test_mixing_is_seen_in_microbatches_of_one_row(mesh):
    pipeline, model = split(network(), mesh)
    with pytest.raises(ValueError, match="mul mixes the rows"):
        pipeline.step(lambda x: torch.outer(*model(x)[:, 0, :2].T).mean(), batch(3)[0])


def test_one_microbatch_may_mix_its_rows(mesh):
    check(mesh, contrasts, microbatches=1)


WEIGHTED = {
    "unknown count": lambda m, out, y: each(out, y).sum() / (out[..., 0] * 0 + y >= 0).sum(),
    "numpy": lambda m, out, y: each(out, y).sum() / max(int((y >= 0).numpy().sum()), 1),
    "mask first": RIGHT["mask first"],
    "two means": lambda m, out, y: entropy(out, y) + out.square().mean(),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", WEIGHTED)
def test_a_weight_gives_the_count_where_the_reductions_do_not(mesh, name):
    pipeline, model = split(reference := network(), mesh)
    loss, (x, y) = WEIGHTED[name], batch()
    found = pipeline.step(
        lambda part: loss(model, model(part[0]), part[1]), (x, y), lambda part: (part[1] >= 0).sum()
    )
    (expected := loss(reference, reference(x), y)).backward()
    assert_close(regent.gather((found, gradients(model))), (expected, gradients(reference)))


def test_a_weight_excuses_no_mixing(mesh):
    pipeline, model = split(network(), mesh)
    with pytest.raises(ValueError, match="softmax mixes"):
        pipeline.step(lambda x: model(x).softmax(0).mean(), batch()[0], len)


def test_batch_norm_in_training_needs_consent_and_then_is_gradient_accumulation(mesh):
    reference, (x, y) = network(), batch()
    reference[1] = nn.BatchNorm1d(2).double()
    pipeline, model = split(reference, mesh)
    with pytest.raises(ValueError, match=r"batch_norm mixes the rows(.|\n)*per_microbatch=True"):
        pipeline.step(lambda part: entropy(model(part[0]), part[1]), (x, y))
    assert_close(regent.gather(model.state_dict()), reference.state_dict())
    assert_close(regent.gather(pipeline.evaluate(model.eval(), x)), reference.eval()(x))

    pipeline, model = split(reference.train(), mesh, per_microbatch=True)
    found = pipeline.step(lambda part: entropy(model(part[0]), part[1]), (x, y))
    (expected := entropy(torch.cat([reference(part) for part in x.split([3, 2, 2])]), y)).backward()
    assert_close(
        regent.gather((found, gradients(model), model.state_dict())),
        (expected, gradients(reference), reference.state_dict()),
    )


class Attach(torch.autograd.Function):
    """Trains on an auxiliary loss without returning it."""

    @staticmethod
    def forward(ctx, x, auxiliary):
        ctx.save_for_backward(auxiliary)
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad, torch.ones_like(*ctx.saved_tensors)


class Shrink(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad + x / x.numel()


def hooked(tensor, hook):
    tensor.register_hook(hook)
    return tensor


INJECTED = {
    "mean": lambda m, out, y: Attach.apply(out, out.square().mean()),
    "sum": lambda m, out, y: Attach.apply(out, out.square().sum()),
    "several": lambda m, out, y: Attach.apply(out, entropy(out, y) + out.sum()),
    "parameters": lambda m, out, y: Attach.apply(out, decay(m)),
    "into a weight": lambda m, out, y: out @ Shrink.apply(m[3].weight),
    "into rows": lambda m, out, y: Shrink.apply(out),
    "by a hook": lambda m, out, y: out @ hooked(m[3].weight * 1, lambda grad: 2 * grad + 1),
    "clipped rows": lambda m, out, y: hooked(out, lambda grad: grad.clamp(-0.05, 0.05)),
}


@pytest.mark.parametrize("name", INJECTED)
def test_a_gradient_that_the_script_injects_counts_once(mesh, name):
    check(mesh, lambda m, out, y: entropy(INJECTED[name](m, out, y), y), schedule="zero_bubble")


def test_an_injected_loss_that_mixes_rows_is_averaged_with_consent(mesh):
    def loss(model, x):
        out = model(x)
        return Attach.apply(out, out.mean().square()).mean()

    pipeline, model = split(reference := network(), mesh)
    with pytest.raises(ValueError, match="pow is not linear"):
        pipeline.step(lambda part: loss(model, part), x := batch()[0])
    pipeline, model = split(reference, mesh, per_microbatch=True)
    pipeline.step(lambda part: loss(model, part), x)
    for out in map(reference, x.split([3, 2, 2])):
        ((out.mean() + out.mean().square()) * len(out) / 7).backward()
    assert_close(regent.gather(gradients(model)), gradients(reference))


@pytest.mark.parametrize(
    "change",
    [
        lambda m, out: hooked(out, lambda grad: grad / grad.norm()),
        lambda m, out: out @ hooked(m[3].weight * 1, lambda grad: grad.clamp(0, 0.1)),
    ],
)
def test_a_hook_that_needs_the_whole_gradient_raises(mesh, change):
    pipeline, model = split(network(), mesh)
    with pytest.raises(ValueError, match="cannot give a gradient"):
        pipeline.step(lambda x: change(model, model(x)).sum(), batch()[0])


def test_hooks_on_a_leaf_outside_the_module_see_the_whole_gradient(mesh):
    pipeline, model = split(reference := network(), mesh)
    plain, x = torch.ones(3, dtype=torch.float64, requires_grad=True), batch()[0]
    scale = regent.distribute(plain, pipeline.meshes[-1])
    for leaf in plain, scale:
        leaf.register_hook(lambda grad: grad / grad.norm())
    pipeline.step(lambda part: (model(part) * scale).square().mean(), x)
    (reference(x) * plain).square().mean().backward()
    assert_close(regent.gather(scale.grad), plain.grad)
