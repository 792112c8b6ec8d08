"""What forward keeps on a module is each microbatch's own, and afterwards the whole batch's."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import regent
from regent.pipelining import Pipeline


@pytest.fixture(scope="module")
def mesh(threads):
    return threads.flatten("pp").slice(pp=slice(0, 3))


class Net(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
        self.register_buffer("steps", torch.zeros((), dtype=torch.int64))
        self.register_buffer("average", torch.ones(4))
        self.run, self.calls, self.kept, self.extras = forward, 0, None, []

    def forward(self, x):
        return self.run(self, x)


def split(forward, mesh, **options):
    reference = Net(forward).double()
    model = copy.deepcopy(reference)
    return Pipeline(model, mesh, ["layers.1", "layers.2"], "1f1b", 4, **options), model, reference


def state(net):
    gradients = [parameter.grad for parameter in net.parameters()]
    return regent.gather((gradients, dict(net.state_dict()), net.calls, net.kept, net.extras))


def keeps_a_mask(net, x):
    net.kept = x > 0
    return net.layers(x) * net.kept


def collects_losses(net, x):
    net.extras.clear()
    for layer in net.layers:
        net.extras.append((x := layer(x)).square().mean())
    return x + 0 * net.layers[0].bias


def counts_calls(net, x):
    net.calls += 1
    net.steps += 1
    return net.layers(x * net.steps) * net.calls


def counts_rows(net, x):
    net.calls += x.shape[0]
    net.steps += (x > 0).sum()
    return net.layers(x)


def keeps_an_average(net, x):
    first = net.layers[0](x)
    net.average.mul_(0.9).add_(first.detach().mean(0), alpha=0.1)
    net.kept = first.detach().sum(0)
    return net.layers[1:](first)


def replaces_a_buffer(net, x):
    out = net.layers(x * net.average)
    net.average = 0.5 * net.average + out.detach().sum(0)
    return out


def rebuilds_a_layer(net, x):
    net.last = nn.Sequential(net.layers[2], nn.Tanh())
    return net.last(net.layers[:2](x))


def adds_a_hook_once(net, x):
    if not net.calls:
        net.layers[1].register_forward_hook(lambda layer, args, out: out * 2)
        net.calls = 1
    return net.layers(x)


@pytest.mark.parametrize(
    "forward",
    [
        keeps_a_mask,
        collects_losses,
        counts_calls,
        counts_rows,
        keeps_an_average,
        replaces_a_buffer,
        adds_a_hook_once,
        rebuilds_a_layer,
    ],
)
def test_state_is_one_process_s_during_and_after_each_step(mesh, forward):
    pipeline, model, reference = split(forward, mesh)
    for rows in 9, 4:
        x = torch.randn(rows, 4, dtype=torch.float64)
        found = pipeline.step(lambda part: model(part).square().mean() + sum(model.extras), x)
        (expected := reference(x).square().mean() + sum(reference.extras)).backward()
        assert_close((regent.gather(found), state(model)), (expected, state(reference)))


def test_with_consent_counters_run_on_and_tensors_stay_each_microbatch_s(mesh):
    def forward(net, x):
        net.calls += 1
        return keeps_a_mask(net, x)

    pipeline, model, reference = split(forward, mesh, per_microbatch=True)
    found = pipeline.step(lambda part: model(part).sum(), x := torch.randn(8, 4).double())
    assert_close(regent.gather(found), reference(x).sum())
    assert model.calls == 4


def carries_rows(net, x):
    net.kept = net.layers(x if net.kept is None else x + net.kept[: x.shape[0]].detach())
    return net.kept


def keeps_a_maximum(net, x):
    net.kept = (out := net.layers(x)).max()
    return out


def adds_up_lengths(net, x):
    net.calls += len(x)
    return net.layers(x)


def builds_a_parameter(net, x):
    net.scale = nn.Parameter(torch.ones_like(net.average))
    return net.layers(x * net.scale)


def draws_a_buffer(net, x):
    return net.layers(x * net.average.normal_())


def hooks_a_parameter(net, x):
    net.layers[0].bias.register_hook(lambda grad: 2 * grad)
    return net.layers(x)


OUTSIDE = {}


def keeps_a_tensor_elsewhere(net, x):
    OUTSIDE["mask"] = x > 0
    return net.layers(x) * OUTSIDE["mask"]


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (carries_rows, "an earlier batch's rows"),
        (keeps_a_maximum, "attribute 'kept'"),
        (adds_up_lengths, "attribute 'calls'"),
        (builds_a_parameter, "before the first step"),
        (draws_a_buffer, "draws"),
        (hooks_a_parameter, "Register it once"),
        (keeps_a_tensor_elsewhere, "another microbatch"),
    ],
)
def test_state_that_microbatches_cannot_give_raises(mesh, forward, message):
    pipeline, model, _ = split(forward, mesh)
    with pytest.raises((ValueError, RuntimeError), match=message):
        for _ in range(2):
            pipeline.step(lambda part: model(part).sum(), torch.randn(8, 4).double())
    OUTSIDE.clear()


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
def test_a_weight_that_a_hook_derives_has_one_processs_gradients():
    def network():
        torch.manual_seed(0)
        return nn.Sequential(*(nn.utils.weight_norm(nn.Linear(4, 4)) for _ in range(2)))

    model, reference, batch = network(), network(), torch.randn(4, 4)
    reference(batch).square().mean().backward()
    with regent.local_proc_mesh(pp=2) as mesh:
        pipeline = Pipeline(model, mesh, ["1"], microbatches=2)
        pipeline.step(lambda x: model(x).square().mean(), batch)
        for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
            torch.testing.assert_close(regent.gather(ours.grad), theirs.grad)
