"""What happens around a placed module's forward: its mesh, its arguments and its new parameters."""

import copy
import dataclasses
import inspect
import weakref

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import regent
from regent import R, S
from tests.parallel.placed import OPTIONS, plain

same = torch.testing.assert_close


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.weight, self.function = nn.Parameter(torch.ones(4, 3)), function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


def test_what_forward_creates_is_remote_and_suits_both_views(pair):
    model = regent.parallelize(
        Calls(lambda: (torch.ones(2), torch.ones(2) * pair.rank("dp"))), pair
    )
    made, own = model()
    assert (made.mesh, regent.inspect(own, dp=1).tolist()) == (pair, [1, 1])
    assert type(torch.ones(2)) is torch.Tensor


def positions_and_masks():
    mask, count = torch.tensor([[1, 1, 0], [1, 0, 0]]), torch.ones(())
    positions = torch.arange(6).view(2, 3)[:, 1:].cumsum(-1) * count
    count += 1
    causal = torch.ones(3, 3, dtype=torch.bool).tril()[None] & mask[:, None].bool()
    return positions.tolist(), bool(causal[0, 1:, :2].all()), mask.nonzero().tolist(), causal.sum()


def test_reading_what_forward_made_from_nothing_waits_for_nobody(pair):
    model = regent.parallelize(Calls(positions_and_masks), pair)
    before = pair.stats()["round_trips"]
    *read, total = model()
    assert (read, pair.stats()["round_trips"]) == (list(positions_and_masks()[:3]), before)
    assert regent.inspect(total) == total.item() == 8


def test_a_written_or_much_derived_tensor_is_read_from_the_workers(pair):
    def forward(x):
        table, chain = torch.zeros(2, 3), torch.arange(2)
        row, earlier = table[1], table + 1
        table[:, :2] += x
        for _ in range(200):
            chain = chain + 1
        return row.tolist(), earlier[1].tolist(), chain.tolist()

    x = torch.ones(2, 2)
    assert regent.parallelize(Calls(forward), pair, data_parallel="dp")(x) == forward(x)


def test_a_model_that_branches_on_its_positions_can_be_recorded(pair):
    tokens, model = torch.randint(20, (4, 6)), regent.parallelize(llama(), pair)
    step = regent.compile(lambda x: model(x, use_cache=False).logits)
    for x in tokens, tokens.flip(0), tokens.flip(1):
        same(plain(step(regent.distribute(x, pair, dp=S(0)))), llama()(x).logits)


def test_a_tensor_from_numpy_goes_on_sharing_its_array(pair):
    def forward():
        tensor = torch.from_numpy(array := np.zeros(2))
        array += 1
        return tensor.tolist()

    assert regent.parallelize(Calls(forward), pair)() == [1, 1]


def test_forward_keeps_its_signature_and_follows_its_class(pair):
    class Layer(nn.Linear):
        pass

    model = regent.parallelize(Layer(2, 2), pair)
    assert list(inspect.signature(model.forward).parameters) == ["input"]
    Layer.forward = lambda self, x: x + 1
    assert model(1) == copy.deepcopy(model)(1) == 2


def test_a_shallow_copy_runs_with_its_own_attributes(pair):
    model = regent.parallelize(nn.Dropout(1.0), pair)
    assert (copy.copy(model).eval()(torch.ones(1)).item(), model(torch.ones(1)).item()) == (1, 0)


def test_a_second_call_replaces_the_first(grid, pair):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    x = torch.randn(6, 4)
    wanted = model(x).detach()
    regent.parallelize(model, pair, {"1:output": {"dp": S(1)}}, "dp", data_parallel="dp")
    y = regent.parallelize(model, grid, data_parallel="tp")(x)
    assert regent.type_of(y) == {"dp": R, "tp": S(0)}
    same(plain(y), wanted)


def test_a_large_model_frees_those_that_were_deleted(pair, monkeypatch):
    monkeypatch.setattr("regent._parallel.parallelize._LARGE_MODEL_BYTES", 0)
    old = weakref.ref(regent.parallelize(nn.Linear(2, 2), pair).weight)
    regent.parallelize(nn.Linear(2, 2), pair)
    assert old() is None


def test_a_lazy_module_is_refused_by_name(pair):
    with pytest.raises(ValueError, match="lazy module"):
        regent.parallelize(nn.LazyLinear(2), pair)
    with pytest.raises(ValueError, match="lazy module"):
        regent.parallelize(nn.Sequential(), pair).append(nn.LazyLinear(2))(torch.ones(2))


# data_parallel


def test_arguments_with_the_rows_of_the_batch_are_split(pair):
    def forward(*args, **kwargs):
        return [regent.type_of(t)["dp"] for t in (args[0], args[1][0].x, *kwargs.values())]

    model = regent.parallelize(Calls(forward), pair, data_parallel="dp")
    inner = dataclasses.make_dataclass("Inner", ["x"])(torch.ones(5, 2))
    others = {"positions": torch.ones(7), "mask": torch.ones(1, 7), "labels": torch.ones(5)}
    assert model(torch.ones(5, 7), (inner,), **others) == [S(0), S(0), R, R, S(0)]
    assert type(inner.x) is torch.Tensor


def test_the_caller_sees_what_forward_did_to_its_arguments(pair):
    def forward(batch):
        batch.pop("extra")
        batch["x"][:, 0] = 5
        batch["y"] = batch["x"] * batch["scale"]

    x, scale = torch.zeros(4, 2), torch.ones(4, 1, requires_grad=True)
    batch = {"x": x, "scale": scale, "extra": torch.ones(4)}
    regent.parallelize(Calls(forward), pair, data_parallel="dp")(batch)
    batch["y"].sum().backward()
    assert (list(batch), batch["x"] is x) == (["x", "scale", "y"], True)
    assert (x.tolist(), scale.grad.tolist()) == ([[5, 0]] * 4, [[5]] * 4)


def returned(place):
    model, state = place(Calls(lambda state: state.add_(1))), torch.zeros(4)
    result = model(model(state))
    return result is state, state


def kept(place):
    def forward(state=None):
        model.state = model.state if state is None else state
        return model.state.add_(1).sum()

    model, state = place(Calls(forward)), torch.zeros(4)
    model(state), model()
    state *= 10
    return model(), state


def differentiated_inside(place):
    def forward(x):
        x.requires_grad_().square().sum().backward()
        return (x * x.grad.clone() * x.scale).sum()

    x = torch.arange(4.0)
    x.scale = 3
    place(Calls(forward))(x).backward()
    return x.grad


def a_parameter_as_input(place):
    def forward(x):
        x.data.clamp_(max=2)
        return x.square().sum()

    place(Calls(forward))(x := nn.Parameter(torch.arange(4.0))).backward()
    return x.detach(), x.grad


def transformed(place):
    model, x = place(nn.Linear(3, 2)), torch.randn(4, 3)
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x, x.cos())
        tangent = torch.autograd.forward_ad.unpack_dual(model(dual)).tangent.detach()
    weights = {name: p.detach() for name, p in model.named_parameters()}
    return tangent, torch.func.grad(lambda p: torch.func.functional_call(model, p, x).sum())(
        weights
    )


def lent_weights(place):
    model, teacher = place(nn.BatchNorm1d(3)), nn.BatchNorm1d(3)
    tensors = dict([*teacher.named_parameters(), *teacher.named_buffers()])
    torch.func.functional_call(model, tensors, torch.randn(4, 3)).exp().sum().backward()
    return type(teacher.weight) is nn.Parameter, teacher.weight.grad, teacher.running_var


@pytest.mark.parametrize(
    "script",
    [returned, kept, differentiated_inside, a_parameter_as_input, transformed, lent_weights],
)
def test_a_module_cannot_tell_that_its_arguments_were_split(pair, script):
    def outcome(place):
        torch.manual_seed(0)
        return plain(script(place))

    got = outcome(lambda model: regent.parallelize(model, pair, data_parallel="dp"))
    same(got, outcome(lambda model: model))


def test_an_argument_cannot_be_reshaped_in_place(pair):
    model = regent.parallelize(Calls(lambda x: x.unsqueeze_(0)), pair, data_parallel="dp")
    with pytest.raises(RuntimeError, match="reshaped an argument"):
        model(torch.ones(4))


def test_an_unknown_axis_is_refused_before_anything_is_placed(pair):
    with pytest.raises(ValueError, match="pd"):
        regent.parallelize(model := nn.Linear(2, 2), pair, data_parallel="pd")
    assert type(model.weight) is nn.Parameter


# Changes to a placed model


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=20, num_hidden_layers=2, tie_word_embeddings=True, **sizes
    )
    return transformers.LlamaForCausalLM(config)


def resize(model):
    model.resize_token_embeddings(26, mean_resizing=False)


def assign(model):
    model.load_state_dict({k: v.mul_(0.5) for k, v in llama().state_dict().items()}, assign=True)


def add_layers(model):
    mlp = model.model.layers[0].mlp
    mlp.act_fn = nn.Sequential(nn.Linear(24, 24), nn.BatchNorm1d(6))
    mlp.up_proj = nn.Linear(16, 24, bias=False)


def share_data(model):
    first, second = (layer.mlp for layer in model.model.layers)
    first.up_proj = nn.Linear(16, 24, bias=False)
    first.up_proj.weight.data = second.up_proj.weight.data


@OPTIONS
@pytest.mark.parametrize("change", [resize, assign, add_layers, share_data])
def test_new_parameters_are_placed_by_the_plan(grid, change, stored):
    def outcome(model):
        model(tokens).logits.sum().item()
        torch.manual_seed(1)
        change(model)
        optimizer = transformers.Adafactor(model.parameters())
        for _ in range(2):
            optimizer.zero_grad()
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
        return plain((dict(model.state_dict()), [p.grad for p in model.parameters()]))

    tokens = torch.randint(20, (4, 6))
    model = regent.parallelize(llama(), grid, regent.plans.llama(), stored, data_parallel="dp")
    same(outcome(model), outcome(llama()), rtol=1e-3, atol=1e-4)
    assert {regent.type_of(p)["dp"] for p in model.parameters()} == {S(0) if stored else R}
    assert regent.type_of(model.model.layers[0].mlp.up_proj.weight)["tp"] == S(0)


def test_a_new_layer_that_is_called_by_itself_is_right_too(pair):
    model, x = regent.parallelize(nn.Sequential(nn.Linear(3, 3)), pair), torch.randn(4, 3)
    model.append(head := nn.Linear(3, 1))
    head(regent.distribute(x, pair, dp=S(0))).sum().backward()
    same(head.weight.grad, x.sum(0, keepdim=True))
    model(x)
    assert head.weight.grad.mesh == pair


def test_a_compiled_call_places_a_new_parameter(pair):
    model = regent.parallelize(nn.Sequential(nn.Linear(3, 3)), pair).append(nn.Linear(3, 1))
    compiled, x = regent.compile(model), regent.distribute(torch.ones(2, 3), pair)
    with torch.no_grad():
        results = [compiled(x) for _ in range(4)]
    assert model[1].weight.mesh == pair
    same(plain(results[3]), plain(model(x)))
