"""``torch.compile`` gives one process's answer, and its backend runs on the workers."""

import copy
import threading

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import regent
from regent import S
from regent._session import batching
from regent._session.backends import options_in_force

#: Compiled before any mesh exists, as a library's functions are.
sine = torch.compile(lambda x: (x.sin(), options_in_force()), backend="aot_eager")


@pytest.fixture
def noting(request):
    """Another backend for each test, or workers would have its functions already."""
    test = request.node.name

    def backend(graph, inputs):
        vars(torch).setdefault("noted", {test}).update(str(n.target) for n in graph.graph.nodes)
        return graph.forward

    return backend


@pytest.fixture
def noted(pair, monkeypatch):
    """Gives the operators that the workers have passed to `noting` since it was last called."""
    monkeypatch.setattr(batching, "_STALL_SECONDS", 100.0)

    def take():
        with pair.activate():
            return regent.call_on_shard_and_fetch(lambda: vars(torch).pop("noted", set())).result()

    vars(torch).pop("noted", None)
    take()
    return take


class Layers(nn.Sequential):
    def forward(self, x):  # Dynamo does not start from PyTorch's own code.
        return super().forward(x)


def whole(model, **options):
    return torch.compile(model, **options)


def in_place(model, **options):
    model.compile(**options)
    return model


def by_layer(model, **options):
    for at, layer in enumerate(model):
        model[at] = torch.compile(layer, **options)
    return model


def through_a_closure(model, **options):
    return torch.compile(lambda x: model(x), **options)


@pytest.mark.parametrize(
    ("how", "compiles_first", "placing", "options"),
    [
        (whole, False, {}, {}),
        (whole, True, {"fully_shard": "dp"}, {"fullgraph": True}),
        (in_place, True, {}, {"dynamic": True}),
        (by_layer, True, {"fully_shard": "dp"}, {}),
        (through_a_closure, False, {}, {"fullgraph": True}),
    ],
)
def test_forward_and_backward_reach_the_backend(
    pair, noting, noted, how, compiles_first, placing, options
):
    plain = Layers(nn.Linear(4, 6), nn.Mish(), nn.Linear(6, 2))
    model = copy.deepcopy(plain)
    if compiles_first:
        compiled = how(model, backend=noting, **options)
        compiled(torch.ones(1, 4))
        assert vars(torch).pop("noted")
    regent.parallelize(model, pair, data_parallel="dp", **placing)
    if not compiles_first:
        compiled = how(model, backend=noting, **options)
    for x in torch.randn(5, 6, 4):
        for each in plain, compiled:
            each(x).square().mean().backward()
        found = regent.gather([parameter.grad for parameter in model.parameters()])
        assert_close(found, [parameter.grad for parameter in plain.parameters()])
    assert {"aten.mish.default", "aten.mish_backward.default"} <= noted()
    assert "noted" not in vars(torch)


def test_another_graphs_backward_is_not_compiled(pair, noting, noted):
    x = regent.distribute(torch.ones(4, requires_grad=True), pair, dp=S(0))
    compiled = torch.compile(lambda x: x.exp2(), backend=noting)
    for _ in range(4):
        compiled(x)
        x.tanh().sum().backward()
    assert {name for name in noted() if "aten" in name} == {"aten.exp2.default"}


def test_plain_calls_are_still_traced(pair, noting, noted):
    compiled = torch.compile(lambda x: x[0].cos(), backend=noting, fullgraph=True)
    x = torch.ones(2)
    assert_close(regent.gather(compiled([regent.distribute(x, pair, dp=S(0))])), x.cos())
    assert "noted" not in vars(torch)
    assert_close(compiled([x]), x.cos())
    assert "cos" in vars(torch).pop("noted")


def test_a_function_that_was_compiled_before_the_mesh(threads):
    with threads.activate():
        result, options = sine(torch.zeros(1))
    assert (result.item(), options.backend, options_in_force()) == (0, "aot_eager", None)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_dynamo_gives_way_when_it_meets_something_remote(pair, fullgraph):
    class Holder:
        weight = regent.distribute(torch.arange(4.0), pair, dp=S(0))

    calls = []

    def through_an_object(x):
        calls.append(None)
        return x.neg() * Holder.weight

    def through_the_mesh(x):
        with pair.activate():
            return regent.distribute(-x, pair) * torch.arange(4.0)

    for function in through_an_object, through_the_mesh:
        compiled = torch.compile(function, backend="eager", fullgraph=fullgraph)
        for _ in range(2):
            assert regent.gather(compiled(torch.ones(4))).tolist() == [0, -1, -2, -3]
    assert len(calls) == 2


def test_an_optimizers_step(pair, noting, noted):
    plain = nn.Linear(2, 2)
    model = regent.parallelize(copy.deepcopy(plain), pair)
    for each in plain, model:
        optimizer = torch.optim.Adam(each.parameters(), 0.1)
        step = optimizer.step
        step = torch.compile(lambda: optimizer.step(), backend=noting) if each is model else step  # noqa: B023
        for _ in range(5):
            each(torch.ones(2)).square().sum().backward()
            step()
    assert_close(regent.gather(model.weight), plain.weight)
    assert any("sqrt" in name for name in noted())


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, ("inductor", False)),
        ({"mode": "reduce-overhead"}, ("inductor", True)),
        ({"mode": "max-autotune-no-cudagraphs"}, ("inductor", False)),
        ({"backend": "cudagraphs"}, (None, True)),
    ],
)
def test_modes(pair, arguments, expected):
    with pair.activate():
        assert torch.compile(lambda: options_in_force(), **arguments)()[:2] == expected


def test_python_runs_as_it_does_without_a_compiler(pair):
    @torch.compiler.disable
    def disabled(x):
        return x + 1

    @torch.compile(backend="aot_eager", fullgraph=True)
    def function(x):
        assert not torch.compiler.is_compiling()
        if x.sum().item() > 2:
            raise KeyError
        return disabled(x)

    x = function(regent.distribute(torch.ones(2), pair, dp=S(0)))
    with pytest.raises(KeyError):
        function(x)
    assert x.tolist() == [2, 2] and options_in_force() is None


def test_a_backend_that_cannot_travel(pair):
    lock = threading.Lock()
    compiled = torch.compile(lambda: 1, backend=lambda graph, inputs: lock and graph)
    with pair.activate(), pytest.raises(TypeError, match="cannot be sent to the workers"):
        compiled()


def test_generating_with_a_static_cache(pair, noting, noted):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 32}
    config = transformers.LlamaConfig(num_hidden_layers=1, eos_token_id=None, **sizes)
    plain = transformers.LlamaForCausalLM(config).eval()
    model = regent.parallelize(copy.deepcopy(plain), pair)
    compiling = transformers.CompileConfig(backend=noting, mode=None)
    compiling._compile_all_devices = True
    ids, options = (
        torch.randint(32, (2, 3)),
        {"max_new_tokens": 7, "cache_implementation": "static"},
    )
    found = model.generate(
        regent.distribute(ids, pair, dp=S(0)), compile_config=compiling, **options
    )
    assert found.tolist() == plain.generate(ids, **options).tolist()
    assert "aten.silu.default" in noted()
