"""The training steps that calibration runs both for real and in the simulator."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import torch
import torch.nn.functional as F
from torch import nn

from regent._common.gpus import ACCELERATOR
from regent._parallel.parallelize import parallelize
from regent._sharding.placements import S
from regent._tensor.mesh import Mesh
from regent._tensor.sharded.distribute import distribute

Step: TypeAlias = Callable[[], torch.Tensor]
#: ``(width, rows, tokens)`` on each rank, by the kind of device.
BLOCK_SIZES = {"cpu": (512, 4, 128), ACCELERATOR.type: (4096, 64, 128)}
#: So small that no operator's size counts.
TINY = (8, 1, 2)
STACK_WIDTHS = {"cpu": 1536, ACCELERATOR.type: 8192}
_FEW = 16
#: Every word occurs in a batch, since a gradient that is mostly zero has slow square roots.
_WORDS, _CLASSES = 64, 4096


class _ReferenceLayer(nn.Module):
    """The operators that transformers are commonly made of."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.embed, self.norm = nn.Embedding(_WORDS, width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(2 * width, width, bias=False)
        self.head = nn.Linear(width, _CLASSES, bias=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embed(tokens)
        query, key, value = (
            self.qkv(self.norm(x)).unflatten(2, (3, 8, -1)).transpose(1, 3).unbind(2)
        )
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x.softmax(-1) + self.out(mixed.transpose(1, 2).flatten(2))
        gate, value = self.up(x * x.pow(2).mean(-1, keepdim=True).add(1).rsqrt()).chunk(2, -1)
        x = x + self.down(F.silu(gate) * F.gelu(value).tanh() + value.relu().neg())
        return F.cross_entropy(self.head(x).flatten(0, 1), tokens.flatten())


def _training(model: nn.Module, batch: object) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6)  # Every step is like the first.

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        loss: torch.Tensor = model(batch)
        loss.backward()
        optimizer.step()
        return loss

    return step


def plain_block(device: str) -> Step:
    width, rows, tokens = BLOCK_SIZES[device]
    return _training(
        _ReferenceLayer(width).to(device), torch.randint(_WORDS, (rows, tokens)).to(device)
    )


def block(mesh: Mesh, size: tuple[int, int, int]) -> Step:
    """Data-parallel training, which is mostly compute."""
    width, rows, tokens = size
    batch = distribute(torch.randint(_WORDS, (rows * mesh.size(), tokens)), mesh, k=S(0))
    return _training(parallelize(_ReferenceLayer(width), mesh), batch)


class _Stacks(nn.ModuleList):
    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        return torch.stack([stack(rows).square().mean() for stack in self]).sum()


def stacks(mesh: Mesh, width: int) -> Step:
    """A few rows through wide layers, data-parallel and fully sharded, which is mostly bytes."""
    models = _Stacks()
    for axes in (None, "k"):
        stack = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(4)))
        models.append(parallelize(stack, mesh, fully_shard=axes))
    return _training(models, distribute(torch.randn(_FEW * mesh.size(), width), mesh, k=S(0)))
