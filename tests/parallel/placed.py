"""Run one function on a module in one process and on a mesh, and compare all that it leaves."""

import copy
import warnings

import pytest
import torch
from torch.utils._pytree import tree_map_only

import regent
from regent import S

OPTIONS = pytest.mark.parametrize("stored", [None, "dp"], ids=["replicated", "fully sharded"])


def plain(obj):
    def whole(tensor):
        tensor = tensor.detach()
        return regent.gather(tensor if tensor.layout == torch.strided else tensor.to_dense()).cpu()

    return tree_map_only(torch.Tensor, whole, obj)


def backward(*outputs):
    """Weights that differ by position, so that a scrambled gradient shows."""
    outputs = torch.utils._pytree.tree_leaves(outputs)
    weights = [torch.arange(out.numel()).cos().view(out.shape).to(out.device) for out in outputs]
    torch.autograd.backward([(o * w).sum() for o, w in zip(outputs, weights, strict=True)])
    return outputs


def outcome(model, run, inputs):
    result = run(model, *inputs)
    grads = {name: p.grad for name, p in model.named_parameters()}
    return plain((result, grads, [x.grad for x in inputs], dict(model.state_dict())))


def agree(mesh, make, run, *inputs, stored=None, plan=None, device="cpu", **tolerance):
    """`make` is a module or a function that builds one. Returns the communication of the run."""
    models = []
    for _ in range(2):
        torch.manual_seed(1)
        models.append(copy.deepcopy(make) if isinstance(make, torch.nn.Module) else make())
    regent.parallelize(models[0], mesh, plan, fully_shard=stored)
    split = regent.distribute(inputs, mesh, dp=S(0))

    def explained(model, *inputs):
        with regent.explain() as report:
            result = run(model, *inputs)
        events.extend(report)
        return result

    events = []
    own = [x.detach().to(device).requires_grad_(x.requires_grad) for x in inputs]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The PyTorch API of nested tensors")
        wanted = outcome(models[1].to(device), run, own)
    tolerance = {"rtol": 1e-4, "atol": 1e-5} | tolerance
    torch.testing.assert_close(outcome(models[0], explained, split), wanted, **tolerance)
    return events


def assert_only_parameters_move(events, stored):
    """Gradients are summed, and fully sharded weights gathered. The batch goes nowhere."""
    allowed = {"gradients", "fully sharded parameters"} if stored else {"gradients"}
    assert {event.reason for event in events} <= allowed, events
