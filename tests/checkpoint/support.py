"""A small training run whose sizes divide by neither two nor three."""

import os
import signal

import torch
from torch import nn
from torch.nn import functional as F

import regent
from regent import S
from tests.launch.support import PATIENCE

PLAN = {"up.*": {"tp": S(0, groups=2)}, "down.weight": {"tp": S(1)}}


class Net(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed, self.up, self.down = nn.Embedding(7, 5), nn.Linear(5, 14), nn.Linear(7, 5)
        self.drop, self.head = nn.Dropout(dropout), nn.Linear(5, 7, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("scale", torch.rand(()) + 0.5)

    def forward(self, tokens):
        gate, value = self.up(self.embed(tokens)).chunk(2, -1)
        return self.head(self.down(self.drop(F.silu(gate) * value))) * self.scale


class Run:
    def __init__(self, mesh=None, plan=None, fully_shard=None, dropout=0.0, seed=0):
        torch.manual_seed(seed)
        self.mesh, self.model = mesh, Net(dropout)
        if mesh is not None:
            regent.parallelize(self.model, mesh, plan, fully_shard)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.05)
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [1, 3], 0.5)
        self.state = {"model": self.model, "optimizer": self.optimizer, "lr": self.scheduler}

    def train(self, steps=1):
        for _ in range(steps):
            self.optimizer.zero_grad()
            tokens = torch.randint(7, (2, 5))
            if self.mesh is not None:
                tokens = regent.distribute(tokens, self.mesh, **{self.mesh.names[0]: S(1)})
            F.cross_entropy(self.model(tokens[0]), tokens[1]).backward()
            self.optimizer.step()
            self.scheduler.step()
        return self

    def weights(self):
        return {k: v.clone() for k, v in regent.gather(self.model.state_dict()).items()}

    def gradients(self):
        return regent.gather({name: p.grad for name, p in self.model.named_parameters()})


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def kill(mesh, *ranks):
    """Returns once the controller knows."""
    for rank in ranks:
        os.kill(mesh.pids[rank], signal.SIGKILL)
    for worker in (mesh._grid.workers[rank] for rank in ranks):
        assert mesh._place.session.group_of[worker].lost[worker]._settles(PATIENCE)
