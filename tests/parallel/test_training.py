"""What training loops do to a module works on a parallel one, fully sharded or not."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import regent
from regent import R, S
from tests.parallel.models import assert_same, gradients, over

PLAN = over("tp", {"*.up.*": S(0), "*.down.weight": S(1), "*.up:input": R, "*.down:output": R})


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(5), nn.Linear(5, 7), nn.Linear(7, 5)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(9, 5), nn.Linear(5, 9)
        self.head.weight = self.embedding.weight
        self.layers = nn.ModuleList(Layer() for _ in range(3))
        self.register_buffer("scale", torch.rand(5))
        self.reentrant = None

    def forward(self, tokens):
        x = self.embedding(tokens) * self.scale
        for layer in self.layers:
            plain = self.reentrant is None
            x = layer(x) if plain else checkpoint(layer, x, use_reentrant=self.reentrant)
        return nn.functional.cross_entropy(self.head(x), tokens)


@pytest.fixture(params=[None, "dp"], ids=["replicated", "fully sharded"])
def stored(request):
    return request.param


@pytest.fixture
def agree(grid, stored):
    """Run a script on a plain model and on a parallel one, and compare what it returns."""

    def run(script, prepare=lambda model: None, **tolerances):
        reference, batches = Net().double(), [torch.randint(9, (7,)) for _ in range(3)]
        prepare(reference)
        model = regent.parallelize(copy.deepcopy(reference), grid, PLAN, fully_shard=stored)
        actual = script(model, regent.distribute(batches, grid, dp=S(0)))
        assert_same(actual, script(reference, batches), **tolerances)
        return model

    return run


def backward(model, batches):
    for batch in batches:
        model(batch).backward()
    return gradients(model)


def train(model, batches, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches:
        optimizer.zero_grad()
        model(batch).backward()
        optimizer.step()
    return model.state_dict(), gradients(model)


def assert_gradients_are_placed(model):
    for parameter in model.parameters():
        assert regent.type_of(parameter.grad) == regent.type_of(parameter)


@pytest.mark.parametrize("kind", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str)
def test_adamw(agree, kind):
    agree(lambda m, batches: train(m, batches, torch.optim.AdamW(m.parameters(), 0.05, **kind)))


def test_gradients_accumulate_in_place(agree):
    def script(model, batches):
        first = backward(model, batches[:1])
        later = backward(model, batches[1:])
        assert all(later[name] is first[name] for name in first)
        return later

    assert_gradients_are_placed(agree(script))


def test_hooks_see_each_increment_and_each_total(agree):
    def script(model, batches):
        seen, layer = [], model.layers[1]
        layer.up.weight.register_hook(lambda grad: seen.append(grad.clone()))
        layer.up.bias.register_hook(lambda grad: grad * 2)
        layer.down.weight.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
        return backward(model, batches), seen

    agree(script)


def test_autograd_grad_leaves_accumulated_gradients_alone(agree):
    def script(model, batches):
        backward(model, batches[:1])
        loss = model(batches[1])
        grads = torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
        loss.backward()
        return grads, gradients(model)

    agree(script)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(agree, reentrant):
    agree(train, lambda model: setattr(model, "reentrant", reentrant))


def test_autocast(agree):
    def script(model, batches):
        dtypes = []
        model.head.register_forward_hook(lambda module, args, result: dtypes.append(result.dtype))
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(batches[0])
        loss.backward()
        assert dtypes == [torch.bfloat16]
        return loss, gradients(model)

    rounding = 4 * torch.finfo(torch.bfloat16).eps  # Each rank rounds its own term of a sum.
    agree(script, nn.Module.float, rtol=rounding, atol=rounding)


@pytest.mark.parametrize("fused", [False, True])
def test_every_rank_skips_a_step_in_which_one_has_an_overflow(agree, grid, fused):
    def script(model, batches):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=fused)
        scaler, scales = torch.amp.GradScaler("cpu"), []
        is_parallel = isinstance(batches[0], regent.RemoteTensor)
        with (grid if is_parallel else regent.no_mesh).activate():
            for index, batch in enumerate(batches):
                optimizer.zero_grad()
                scaler.scale(model(batch)).backward()
                if index == 1:
                    model.layers[1].up.weight.grad[6, 4] = torch.inf
                scaler.step(optimizer)
                scaler.update()
                scales.append(scaler.get_scale())
        assert scales == [2**16, 2**15, 2**15]
        return model.state_dict()

    agree(script, nn.Module.float)


def test_frozen_parameters_get_no_gradient_until_thawed(agree):
    def freeze(model):
        model.layers[1].requires_grad_(False)
        model.layers[2].up.weight.requires_grad_(False)

    def script(model, batches):
        frozen = copy.deepcopy(train(model, batches[:2]))
        for parameter in model.parameters():
            parameter.requires_grad = True
        return frozen, train(model, batches[2:])

    assert_gradients_are_placed(agree(script, freeze))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_between_steps(agree, mode):
    def script(model, batches):
        losses = []
        for batch in batches:
            with mode():
                losses.append(model(batch))
            train(model, [batch])
        return losses

    agree(script)


@pytest.mark.parametrize("gathered", [False, True])
def test_a_state_dict_restores_the_model(agree, gathered):
    def script(model, batches):
        saved = (regent.gather if gathered else dict)(copy.deepcopy(model.state_dict()))
        train(model, batches[:1])
        model.load_state_dict(saved)
        return train(model, batches[1:])

    assert regent.type_of(agree(script).layers[0].down.weight)["tp"] == S(1)


def test_a_deep_copy_trains_apart(agree):
    def script(model, batches):
        train(model, batches[:1])
        twin = copy.deepcopy(model)
        assert twin.head.weight is twin.embedding.weight
        return train(twin, batches[1:]), model.state_dict(), model(batches[0])

    agree(script)


def test_a_saved_module_loads_as_a_plain_one(grid, stored):
    reference, tokens, file = Net(), torch.arange(7), io.BytesIO()
    torch.save(regent.parallelize(copy.deepcopy(reference), grid, PLAN, stored), file)
    file.seek(0)
    torch.testing.assert_close(torch.load(file, weights_only=False)(tokens), reference(tokens))


def test_changing_dtype(agree):
    def script(model, batches):
        backward(model, batches[:1])
        return backward(model.to(torch.float32), batches[1:])

    assert_gradients_are_placed(agree(script))


def test_an_optimizer_made_beforehand_trains_tied_weights(grid, stored):
    reference, batches = Net().double(), [torch.randint(9, (7,)) for _ in range(2)]
    model = copy.deepcopy(reference)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    regent.parallelize(model, grid, PLAN | {"scale": {"tp": S(0)}}, fully_shard=stored)

    assert model.head.weight is model.embedding.weight
    assert regent.type_of(model.scale) == {"dp": R, "tp": S(0)}
    assert_same(train(model, batches, optimizer), train(reference, batches))


def test_a_write_just_before_a_layer_runs_is_seen(agree):
    def halve(layer, args):
        layer.up.weight.data.mul_(0.5)

    agree(train, lambda model: model.layers[1].register_forward_pre_hook(halve))


def test_training_goes_on_after_ctrl_c_in_a_layer(agree):
    def interrupt(module, args):
        raise KeyboardInterrupt

    def script(model, batches):
        hook = model.layers[1].down.register_forward_pre_hook(interrupt)
        with hook, pytest.raises(KeyboardInterrupt):
            model(batches[0])
        return train(model, batches)

    agree(script)
