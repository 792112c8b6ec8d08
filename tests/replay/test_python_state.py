"""A change to the Python around a compiled function makes another recording, and only then."""

import copy
import types

import pytest
import torch
from torch import nn

import regent
from tests.replay.counting import counted

loss = scale = None


@pytest.fixture(autouse=True)
def active(threads):
    with threads.activate():
        yield


def settled(compiled, *args):
    """The result of a call that is past those that are watched."""
    return [compiled(*args) for _ in range(3)][-1]


def test_a_variable_that_the_function_names_is_noticed(monkeypatch):
    monkeypatch.setitem(globals(), "scale", 1)
    old = x = torch.ones(1) * 2
    options, table = nn.Module(), {"shift": 0}
    compiled = regent.compile(lambda: x * scale * options.sign + table["shift"])
    options.sign = 1
    assert settled(compiled).item() == 2
    x = old + 1
    assert settled(compiled).item() == 3
    monkeypatch.setitem(globals(), "scale", 2)
    assert settled(compiled).item() == 6
    table["shift"] = 1
    assert settled(compiled).item() == 7
    options.sign = -1
    assert settled(compiled).item() == -5


def test_a_method_notices_its_object_s_attributes_and_mode():
    class Scaler:
        factor = None

        @regent.compile
        def scaled(self, x):
            return x * self.factor

    class Net(nn.Module):
        @regent.compile
        def scaled(self, x):
            return x * self.training

    scaler, net, x = Scaler(), Net(), torch.ones(1)
    for factor in (1, 0):
        scaler.factor = factor
        net.train(bool(factor))
        assert settled(scaler.scaled, x).item() == settled(net.scaled, x).item() == factor


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model[1], "p", 0.0),
        lambda model: model.__setitem__(1, nn.Identity()),
        lambda model: model[1].register_forward_hook(lambda module, args, out: args[0]),
    ],
)
def test_a_module_s_attributes_children_and_hooks_are_noticed(change):
    model, x = nn.Sequential(nn.Identity(), nn.Dropout(1.0)), torch.ones(1)
    compiled = regent.compile(model)
    assert settled(compiled, x).item() == 0
    change(model)
    assert compiled(x).item() == 1


def test_what_the_function_does_not_read_makes_no_recording(monkeypatch):
    trainer = nn.Identity()
    step, runs = counted(lambda x, k: types.SimpleNamespace(loss=trainer(x) * k).loss)
    for trainer.count in range(8):
        monkeypatch.setitem(globals(), "loss", step(torch.ones(1), trainer.count % 2))
    assert len(runs) == 3


def test_a_hook_on_a_node_from_outside_runs():
    weight, scale = torch.ones(1, requires_grad=True), [1]
    node = torch.autograd.graph.get_gradient_edge(weight).node
    compiled = regent.compile(lambda: (weight * weight).sum().backward())
    settled(compiled)
    handle = node.register_prehook(lambda grads: (grads[0] * scale[0],))
    for scale[0] in 10, 10, 10, 100:
        compiled()
    handle.remove()
    settled(compiled)
    assert weight.grad.item() == 6 + 260 + 6


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_recording_does_not_keep_a_replaced_leaf(is_inside):
    hidden = [[[torch.ones(1, requires_grad=True)]]]

    @regent.compile
    def compiled():
        total = (hidden[0][0][0] * 2).sum()
        return total.backward() or total.detach() if is_inside else total

    assert settled(compiled).item() == 2
    hidden[0][0][0] = torch.zeros(1, requires_grad=True)
    assert compiled().item() == 0


def test_a_captured_tensor_that_starts_to_learn_or_gets_a_hook_is_noticed():
    frozen, other = torch.ones(1) * 1, torch.ones(1, requires_grad=True)
    compiled = regent.compile(lambda: (frozen * other).sum().backward())
    settled(compiled)
    frozen.requires_grad_()
    settled(compiled)
    assert frozen.grad.item() == 3
    frozen.register_hook(lambda grad: grad * 10)
    compiled()
    assert frozen.grad.item() == 13
    frozen.register_hook(lambda grad: grad * 10)
    assert settled(compiled) is None and frozen.grad.item() == 313


@pytest.mark.parametrize("is_retained", [False, True])
def test_a_hook_that_is_added_to_an_argument_s_graph_is_added_in_each_call(is_retained):
    def hook(x):
        x.retain_grad() if is_retained else x.grad_fn.register_prehook(lambda grads: (-grads[0],))

    compiled = regent.compile(hook)
    for _ in range(4):
        compiled(x := (w := torch.ones(1, requires_grad=True)) * 2)
        x.sum().backward()
        assert x.grad.item() == 1 if is_retained else w.grad.item() == -2


def test_a_leaf_behind_an_unused_result_gets_no_gradient():
    a, b = (torch.ones(1, requires_grad=True) for _ in range(2))
    settled(regent.compile(lambda: (a * 2, b * 3)))[0].sum().backward()
    assert a.grad.item() == 2
    assert b.grad is None


def test_a_plain_result_is_new_in_each_call():
    compiled = regent.compile(lambda: torch.zeros(1))
    with regent.no_mesh.activate():
        assert [compiled().add_(1).item() for _ in range(4)] == [1] * 4


def test_a_change_to_a_container_argument_reaches_the_caller():
    compiled = regent.compile(lambda batch: batch.update(x=batch["x"] * 2))
    for _ in range(4):
        compiled(batch := {"x": torch.ones(1)})
        assert batch["x"].item() == 2


def test_a_result_keeps_its_place_in_the_graph():
    w = torch.ones(1, requires_grad=True)
    total = settled(regent.compile(lambda: (w * w).sum()))
    (slope,) = torch.autograd.grad(total, w, create_graph=True)
    assert torch.autograd.grad(slope, w)[0].item() == 2
    penalty = settled(regent.compile(lambda: ((w * 1).sum().backward(), (w * w).sum())))[1]
    (penalty + w.sum()).backward()
    assert w.grad.item() == 3 + 2 + 1


def test_an_unused_result_never_spoils_a_gradient(threads):
    weight, x = regent.distribute((torch.zeros(4), torch.ones(4)), threads)
    weight.requires_grad_()

    @regent.compile
    def outputs(x, with_root):
        product = weight * x
        return product.sum(), product.view(2, 2), weight.sqrt() if with_root else None

    outputs(x, False)[0].backward()
    assert weight.grad.tolist() == [1] * 4
    settled(outputs, x, True)[0].backward()
    assert weight.grad.tolist() == [2] * 4


def test_a_result_keeps_what_its_own_pickling_would_drop(threads):
    class Output:
        def __init__(self, x):
            self.cache = x * 2

        def __getstate__(self):
            return {"cache": None}

    function, x = regent.compile(lambda x: Output(x)), regent.distribute(torch.ones(2), threads)
    assert [function(x).cache.tolist() for _ in range(4)] == [[2, 2]] * 4


def test_a_copy_of_a_model_has_a_compiled_method_of_its_own(threads):
    model = regent.parallelize(torch.nn.Linear(2, 1, bias=False), threads).requires_grad_(False)
    model.predict, x = regent.compile(model.forward), regent.distribute(torch.ones(2), threads)
    before = [model.predict(x).item() for _ in range(3)]
    average = copy.deepcopy(model)
    average.weight.zero_()
    assert [average.predict(x).item() for _ in range(3)] == [0] * 3
    assert "was replayed" in average.predict.explain()
    assert model.predict(x).item() == before[0]
