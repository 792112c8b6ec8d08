"""Placements to try, and what pure indexing says each rank then holds."""

import itertools

import torch
from torch.testing import assert_close

import regent
from regent import P, R, S


def every_placement(names, choices):
    """Each assignment of `choices` to axes, in each order that makes a difference."""
    for kinds in itertools.product(choices, repeat=len(names)):
        pairs = list(zip(names, kinds, strict=True))
        splits = [kind for kind in kinds if isinstance(kind, S)]
        for order in itertools.permutations(pairs) if len(set(splits)) < len(splits) else [pairs]:
            yield dict(order)


def shard(whole, placements, sizes, coords):
    for name, kind in placements.items():
        if isinstance(kind, S):
            grouped = whole.unflatten(kind.dim, (kind.groups, whole.shape[kind.dim] // kind.groups))
            chunk = -(-grouped.shape[kind.dim + 1] // sizes[name])
            own = slice(coords[name] * chunk, (coords[name] + 1) * chunk)
            whole = grouped[(slice(None),) * (kind.dim + 1) + (own,)].flatten(
                kind.dim, kind.dim + 1
            )
    return whole


def assert_holds(tensor, whole, placements):
    """Every rank holds exactly its shard of `whole`, or a term of it."""
    sizes = tensor.mesh.sizes
    kept = [name for name in sizes if placements.get(name) is not P]
    totals = {}
    points = itertools.product(*map(range, sizes.values()))
    for point, held in zip(points, regent.fetch_shards(tensor).result(), strict=True):
        key = tuple(at for name, at in zip(sizes, point, strict=True) if name in kept)
        totals[key] = totals[key] + held if key in totals else held
    for key, total in totals.items():
        expected = shard(whole, placements, sizes, dict(zip(kept, key, strict=True)))
        assert_close(total, expected, rtol=0, atol=0, msg=lambda text: f"{placements}: {text}")


def spread(whole, mesh, placements):
    """`distribute`, with a pending sum's terms shared among the ranks."""
    result = regent.distribute(whole, mesh, **placements)
    for name in (name for name, kind in placements.items() if kind is P):
        centred = (2 * mesh.rank(name) - (mesh.size(name) - 1)).to(whole.dtype)
        result = result + regent.from_local(centred, **{name: P}).expand(whole.shape)
    return result.redistribute(**placements)


def numbers(*shape, grad=False):
    """Distinct whole numbers, so that sums are exact in any order."""
    count = torch.Size(shape).numel()
    return (torch.randperm(count) - count // 2).double().view(shape).requires_grad_(grad)


def collectives(mesh):
    return sum(mesh.stats()["collectives"].values())


PLAIN = (R, P, S(0), S(1))
