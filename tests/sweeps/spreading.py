"""Put a plain tensor on a mesh under seeded placements, as a script could."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Mapping
from typing import Any

import torch

import regent
from regent import P, R, S

#: Multiples of a value that add up to it without rounding, in any order.
_SHARES = [(2, -1), (0.5, 0.5), (1, -1, 1)]


def placements_for(tensor: torch.Tensor, sizes: Mapping[str, int], rng: random.Random) -> dict:
    """One placement per axis. The axes come in any order, and may split the same dimension."""
    placements: dict[str, Any] = {}
    for name in rng.sample(list(sizes), len(sizes)):
        (kind,) = rng.choices([S, P, R], [6 * bool(tensor.dim()), 2, 1])
        if kind is S:
            dim = rng.randrange(tensor.dim())
            groups = rng.choice([1, *(k for k in (1, 2, 3) if tensor.shape[dim] % k == 0)])
            earlier = [p for p in placements.values() if isinstance(p, S) and p.dim == dim]
            placements[name] = earlier[0] if earlier else S(dim, groups)
        else:
            placements[name] = R if tensor.dtype == torch.bool else kind
    return placements


def terms_of(tensor: torch.Tensor, count: int, rng: random.Random) -> torch.Tensor:
    """`count` unequal terms of mixed signs, stacked. Their sum is exactly `tensor`."""
    shares = [s for s in _SHARES if len(s) <= count and (tensor.is_floating_point() or s[0] >= 1)]
    rows = [[*rng.choice(shares or [(1,)]), *[0] * count][:count] for _ in range(7)]
    rows = [rng.sample(row, count) for row in rows]
    flat = tensor.flatten()
    weights = torch.tensor(rows)[torch.arange(len(flat)) % 7].T
    terms = weights.to(flat.dtype) * flat
    first = torch.arange(count)[:, None] == 0
    alone = torch.where(first, flat, torch.zeros_like(flat))
    # Infinities, NaN and -0.0 have no such terms.
    terms = torch.where((terms.sum(0, dtype=flat.dtype) == flat) & (flat != 0), terms, alone)
    return terms.reshape(count, *tensor.shape)


def spread(tensor: torch.Tensor, mesh: regent.Mesh, placements: dict, rng: random.Random) -> Any:
    """A global copy of a dense tensor. Along each partial axis every rank holds a term."""
    summed = [name for name, placement in placements.items() if placement is P]
    if not summed:
        return regent.distribute(tensor, mesh, **placements)
    order = sorted(range(tensor.dim()), key=lambda dim: -tensor.stride(dim))
    sizes = [mesh.sizes[name] for name in summed]
    with torch._C._DisableTorchDispatch():
        ordered = tensor.permute(order)
        terms = terms_of(ordered, math.prod(sizes), rng).reshape(*sizes, *ordered.shape)
    shifted = {
        name: S(order.index(p.dim) + len(summed), p.groups) if isinstance(p, S) else p
        for name, p in placements.items()
    }
    shifted |= {name: S(at) for at, name in enumerate(summed)}
    total = regent.distribute(terms, mesh, **shifted).sum([*range(len(summed))], dtype=terms.dtype)
    return total.permute([order.index(dim) for dim in range(tensor.dim())]).detach()


def laid_out(tensor: torch.Tensor, place: Callable[[torch.Tensor], Any]) -> Any:
    """Copy `tensor` with `place`, which takes dense tensors. One with gaps keeps gaps."""
    with torch._C._DisableTorchDispatch():
        dense = tensor.clone()
        has_gaps = tensor.layout == torch.strided and dense.stride() != tensor.stride()
        if has_gaps:
            dense = torch.stack([torch.ones_like(tensor), tensor], -1).contiguous()
    return place(dense)[..., 1].detach() if has_gaps else place(dense)
