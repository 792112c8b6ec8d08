"""Overlaps and blocks pick the same elements as indexing by sets would."""

import itertools
import random

import numpy

from regent._common.boxes import blocks, overlaps

SHAPE = (7, 1, 6)
WHOLE = numpy.arange(42).reshape(SHAPE)


def random_part(rng):
    """Its runs, and its elements."""
    picked = [[at for at in range(size) if rng.random() < 0.75] for size in SHAPE]
    runs = []
    for indices in picked:
        groups = itertools.groupby(enumerate(indices), key=lambda pair: pair[1] - pair[0])
        runs.append([(*pairs[0], len(pairs)) for pairs in (list(group) for _, group in groups)])
    return runs, WHOLE[numpy.ix_(*picked)]


def test_overlaps_give_each_shared_element_once():
    rng = random.Random(0)
    for _ in range(200):
        (first, a), (second, b) = random_part(rng), random_part(rng)
        found = []
        for in_first, in_second in overlaps(first, second):
            assert numpy.array_equal(a[in_first], b[in_second])
            found += a[in_first].flat
        assert sorted(found) == sorted({*a.flat} & {*b.flat})


def test_blocks_tile_a_part_within_their_limit():
    rng = random.Random(0)
    for limit in range(1, 50):
        runs, part = random_part(rng)
        found = []
        for in_part, in_whole in blocks(SHAPE, runs, limit):
            assert numpy.array_equal(part[in_part], WHOLE[in_whole])
            assert 0 < part[in_part].size <= limit
            found += part[in_part].flat
        assert sorted(found) == list(part.flat)
