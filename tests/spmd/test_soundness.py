"""A sample of `make sweep-types`, and proof that it notices broken rules."""

import pytest

from regent._spmd import gradient_types
from regent._spmd.checker import dispatch_mode
from regent._spmd.collectives import type_checking
from regent._typecheck import conversions, local
from tests.sweeps import ranks, types


def test_random_programs_on_plain_tensors_are_refused_or_right():
    with ranks.plain() as setting:
        require_sound(setting, 300)


def test_random_programs_on_remote_tensors_are_refused_or_right(threads):
    require_sound(ranks.Remote(threads), 60)


def require_sound(setting, count):
    counts, wrong = types.sweep(setting, range(count))
    assert not wrong, "\n\n".join(f"seed {seed}:\n{text}" for seed, text in wrong.items())
    assert counts["accepted with gradients"] > 0.4 * count
    assert counts["refused"] > 0.2 * count


BREAKAGES = {
    "every operator is linear": (local, "_passes_sums", lambda *args: True),
    "src is believed": (conversions, "_check_source", lambda *args: None),
    "any loss will do": (gradient_types, "_check_loss", lambda *args: None),
    "a write keeps its target's type": (
        local,
        "written_on",
        lambda axis, at, target, *args, **options: target.types.on(axis),
    ),
}


@pytest.mark.parametrize("breakage", BREAKAGES)
def test_the_sweep_notices_a_broken_rule(breakage, monkeypatch):
    monkeypatch.setattr(*BREAKAGES[breakage])
    monkeypatch.setattr(dispatch_mode, "_cache", {})
    monkeypatch.setattr(type_checking, "_type_conversion", conversions.type_conversion)
    with ranks.plain() as setting:
        reports = (types.sweep(setting, [seed])[1].get(seed, "") for seed in range(1000))
        assert any("replicas differ" in report or "and holds" in report for report in reports)
