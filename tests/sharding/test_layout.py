"""The layout algebra, against the sets of indices that it stands for."""

import itertools
import math
import random

import torch

from regent._ir import layout
from regent._ir.layout import Factor, Sharding

MESH = (2, 3, 2)
POINTS = list(itertools.product(*map(range, MESH)))


def random_factors(rng):
    factors = [Factor(rng.choice([1, 2, 3, 4, 5, 6, 12])) for _ in range(rng.randint(1, 3))]
    for axis in rng.sample(range(3), rng.randint(0, 3)):
        at = rng.randrange(len(factors))
        factors[at] = Factor(factors[at].size, (*factors[at].axes, axis))
    return tuple(factors)


def ownership(factors):
    return [layout.owned_indices(factors, MESH, point).tolist() for point in POINTS]


def samples():
    rng = random.Random(0)
    return [random_factors(rng) for _ in range(150)]


def test_the_last_ranks_hold_less_or_nothing():
    owned = [list(Factor(5, (0,)).owned((4,), (rank,))) for rank in range(4)]
    assert owned == [[0, 1], [2, 3], [4], []]


def test_shards_partition_the_dimension_and_the_first_is_largest():
    for cut in samples():
        sharding, owned = Sharding(MESH, (cut,)), ownership(cut)
        distinct = {tuple(indices) for indices in owned}
        assert sorted(itertools.chain(*distinct)) == list(range(sharding.shape[0]))
        assert sharding.largest_shard == max(map(len, owned))
        assert sharding.is_even == (len(set(map(len, owned))) == 1)
        whole = torch.arange(sharding.shape[0])
        assert [sharding.shard(whole, point).tolist() for point in POINTS] == owned


def test_join_keeps_ownership_and_is_a_normal_form():
    for factors in samples():
        cut = layout.join(factors, MESH)
        assert ownership(cut) == ownership(factors)
        assert layout.join(cut, MESH) == cut


def test_split_undoes_join_when_it_can():
    answered = 0
    for factors in samples():
        cut, size = layout.join(factors, MESH), math.prod(factor.size for factor in factors)
        for outer in (n for n in range(1, min(size, 12) + 1) if size % n == 0):
            if (parts := layout.split(cut, (outer, size // outer), MESH)) is not None:
                assert Sharding(MESH, tuple(parts)).shape == (outer, size // outer)
                assert layout.join(parts[0] + parts[1], MESH) == cut
                answered += 1
    assert answered > 300
    assert layout.split((Factor(6, (0,)),), (3, 2), MESH) is None


def test_a_coarsening_holds_what_the_removed_axis_shared_out():
    for factors in samples():
        cut = layout.join(factors, MESH)
        finer = dict(zip(POINTS, ownership(cut), strict=True))
        for axis, _, coarser in layout.coarsenings(cut, MESH):
            for point, owned in zip(POINTS, ownership(coarser), strict=True):
                peers = [(*point[:axis], k, *point[axis + 1 :]) for k in range(MESH[axis])]
                assert owned == sorted(index for peer in peers for index in finer[peer])


def test_a_shard_keeps_the_order_of_the_dimensions():
    assert layout.dense_strides((2, 3, 4), like=(1, 40, 5)) == (1, 8, 2)
    assert layout.dense_strides((2, 3), like=(0, 1)) == (3, 1)
