"""Mesh geometry, against a NumPy array of the same workers."""

import numpy as np
import pytest

from regent._common.grid import Grid, mask_of, workers_in

GRID = Grid.counting_from(10, {"a": 2, "b": 3, "c": 4})
ARRAY = np.arange(10, 34).reshape(2, 3, 4)


@pytest.mark.parametrize(
    ("grid", "names", "array"),
    [
        (GRID.slice({"b": 1}), "ac", ARRAY[:, 1]),
        (GRID.slice({"c": np.int64(-1), "a": 0}), "b", ARRAY[0, :, -1]),
        (GRID.slice({"a": 1, "b": 2, "c": 3}), "", ARRAY[1, 2, 3]),
        (GRID.slice({"b": slice(0, 3, 2)}), "abc", ARRAY[:, 0:3:2]),
        (GRID.slice({"c": slice(None, None, -3)}), "abc", ARRAY[..., ::-3]),
        (GRID.split({"c": ("x", "y"), "y": 2}), "abxy", ARRAY.reshape(2, 3, 2, 2)),
        (GRID.split({"b": ("b", "y"), "y": 1}), "abyc", ARRAY.reshape(2, 3, 1, 4)),
        (GRID.split({"c": ("x",)}), "abx", ARRAY),
        (GRID.rename({"a": "b", "b": "a"}), "bac", ARRAY),
        (GRID.flatten("x"), "x", ARRAY.ravel()),
        (GRID.flatten("x", ("c", "a")), "xb", ARRAY.transpose(2, 0, 1).reshape(8, 3)),
        (GRID.slice({"c": slice(1, 4, 2)}).flatten("x"), "x", ARRAY[..., 1:4:2].ravel()),
        (GRID.rotate({"b": 1, "c": -5}), "abc", np.roll(ARRAY, (-1, 5), (1, 2))),
        (Grid.stack([GRID.slice({"a": 1}), GRID.slice({"a": 0})], "x"), "xbc", ARRAY[::-1]),
    ],
)
def test_reshaping_moves_workers_as_it_would_move_elements(grid, names, array):
    assert grid == Grid(tuple(names), array.shape, tuple(array.ravel().tolist()))


@pytest.mark.parametrize(
    ("method", "argument", "error", "text"),
    [
        ("slice", {"a": 2}, IndexError, "out of range"),
        ("slice", {"a": slice(2, 5)}, IndexError, "selects none"),
        ("slice", {"z": 0}, TypeError, "no dimension 'z'"),
        ("slice", {"a": 0.0}, TypeError, "must be an integer"),
        ("slice", {"a": True}, TypeError, "must be an integer"),
        ("split", {"c": ("x", "y")}, ValueError, "cannot infer"),
        ("split", {"c": ("x", "y"), "y": 3}, ValueError, "does not factor"),
        ("split", {"c": ("x", "y"), "y": 0}, ValueError, "does not factor"),
        ("split", {"c": ("x", "y"), "x": 1, "y": 2}, ValueError, "does not factor"),
        ("split", {"c": ("a", "y"), "y": 2}, ValueError, "twice"),
        ("split", {"c": ("x",), "y": 2}, ValueError, "no dimension is split into"),
        ("split", {"c": "xy"}, ValueError, "tuple of names"),
        ("split", {"z": ("x",)}, ValueError, "no dimension 'z'"),
        ("rename", {"a": "b"}, ValueError, "twice"),
        ("rename", {"a": 1}, TypeError, "must be a string"),
        ("rotate", {"z": 1}, TypeError, "no dimension 'z'"),
        ("axes", "z", KeyError, "no dimension 'z'"),
        ("axes", ("a", "a"), ValueError, "repeated"),
        ("axes", 0, TypeError, "by name"),
        ("axes", {"a", "b"}, TypeError, "by name"),
        ("worker_at", {"a": 1}, ValueError, "missing"),
    ],
)
def test_bad_arguments_say_what_is_wrong(method, argument, error, text):
    with pytest.raises(error, match=text):
        getattr(GRID, method)(argument)


def test_stacked_grids_are_alike_and_disjoint():
    with pytest.raises(ValueError, match="one shape"):
        Grid.stack([GRID.slice({"a": 0}), GRID.slice({"b": 0})], "x")
    with pytest.raises(ValueError, match="share a worker"):
        Grid.stack([GRID, GRID], "x")


def test_a_group_is_ordered_as_its_dimensions_are():
    group = GRID.group(ARRAY[1, 2, 3], (2, 0))
    assert list(group) == ARRAY[:, 2].T.ravel().tolist()
    assert [GRID.index(worker, (2, 0)) for worker in group] == list(range(8))


def test_a_coordinate_on_a_dimension_of_one_may_be_left_out():
    assert GRID.slice({"b": slice(1, 2)}).worker_at({"c": 3, "a": 1}) == ARRAY[1, 1, 3]


def test_masks_hold_sets_of_workers():
    assert list(workers_in(mask_of([70, 0, 3, 3]))) == [0, 3, 70]
