"""Stock optimizers take their foreach form where nothing but the time can tell."""

import copy

import pytest
import torch
from torch import nn

import regent

OPTIMIZERS = {
    "adamw": lambda parameters: torch.optim.AdamW(parameters, 0.01),
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.01, 0.99, weight_decay=0.1),
    "nesterov": lambda parameters: torch.optim.SGD(parameters, 0.01, 0.99, nesterov=True),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_weights_and_gradients_keep_every_bit(threads, name, dtype):
    plain = nn.Linear(16, 16, dtype=dtype)
    placed = regent.parallelize(copy.deepcopy(plain), threads)
    optimizers = [OPTIMIZERS[name](model.parameters()) for model in (plain, placed)]
    for _ in range(10):
        for own, remote in zip(plain.parameters(), placed.parameters(), strict=True):
            own.grad = torch.randn_like(own)
            remote.grad = regent.distribute(own.grad, threads)
        [optimizer.step() for optimizer in optimizers]
    found, expected = ([(p.detach(), p.grad) for p in m.parameters()] for m in (placed, plain))
    torch.testing.assert_close(regent.gather(found), expected, rtol=0, atol=0)


def test_a_step_is_a_few_commands_and_leaves_the_options_alone(threads):
    model = regent.parallelize(nn.Sequential(*(nn.Linear(2, 2) for _ in range(20))), threads)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    before = threads.stats()["ops"]
    optimizer.step()
    assert threads.stats()["ops"] - before < 12
    assert optimizer.param_groups[0]["foreach"] is None
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    assert optimizer.state_dict()["param_groups"][0]["foreach"] is None
