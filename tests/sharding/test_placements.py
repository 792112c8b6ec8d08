"""Placements, and the shardings that they spell."""

import pytest

from regent import P, R, S
from regent._ir.layout import Sharding
from regent._sharding.placements import place, placements_of, show

NAMES = ("dp", "tp", "one")
WHOLE = Sharding.replicated((2, 2, 1), (24, 5))


@pytest.mark.parametrize(
    ("placements", "text"),
    [
        ({"dp": S(0), "tp": S(0)}, "[24{dp,tp}, 5]"),
        ({"tp": S(0), "dp": S(0)}, "[24{tp,dp}, 5]"),
        ({"tp": S(0, groups=3), "dp": S(-1)}, "[(3 8{tp}), 5{dp}]"),
        ({"tp": S(0, groups=3), "dp": S(0)}, "[(3 8{tp,dp}), 5]"),
        ({"dp": P, "one": S(0)}, "[24, 5] partial over dp"),
        ({"one": P}, "[24, 5]"),
    ],
)
def test_placements_spell_a_sharding_and_can_be_read_back(placements, text):
    sharding = place(WHOLE, NAMES, placements)
    assert show(sharding, NAMES) == text
    assert place(WHOLE, NAMES, placements_of(sharding, NAMES)) == sharding


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({"dp": S(0)}, "[24{dp,tp}, 5]"),
        ({"dp": R}, "[24{tp}, 5]"),
        ({"dp": S(1)}, "[24{tp}, 5{dp}]"),
        ({"tp": S(0), "dp": S(0)}, "[24{tp,dp}, 5]"),
    ],
)
def test_unnamed_axes_stay(changes, text):
    start = place(WHOLE, NAMES, {"dp": S(0), "tp": S(0)})
    assert show(place(start, NAMES, changes), NAMES) == text


def test_what_cannot_be_placed_is_refused():
    with pytest.raises(ValueError, match="at least 1"):
        S(0, groups=0)
    with pytest.raises(TypeError):
        S("rows")
    with pytest.raises(ValueError, match="does not line up"):
        place(WHOLE, NAMES, {"dp": S(0), "tp": S(0, groups=3)})
