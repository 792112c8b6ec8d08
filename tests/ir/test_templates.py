from regent._common.grid import Grid
from regent._ir.templates import Seeding

GRID = Grid.counting_from(0, {"dp": 2, "tp": 2})


def offsets(axes, salts=None):
    return [Seeding(GRID, axes, salts or {}).offset(worker) for worker in GRID.workers]


def test_seeds_differ_along_the_named_axes_only():
    assert offsets(()) == [0, 0, 0, 0]
    a, b, c, d = offsets((0,))
    assert a == b != c == d
    assert len(set(offsets((0, 1)))) == 4


def test_a_salt_changes_its_workers_seed_alone():
    assert [offset != 0 for offset in offsets((), {2: 7})] == [False, False, True, False]
