"""A sample of `make sweep-types`, and proof that it notices broken rules."""

import pytest

from regent._spmd import gradient_types
from regent._spmd.checker import composite_ops, dispatch_mode
from regent._spmd.collectives import execution, type_checking
from regent._typecheck import conversions, local, partitions
from tests.sweeps import ranks, types
from tests.sweeps.global_programs import GlobalProgram, UnevenProgram
from tests.sweeps.local_programs import LocalProgram


@pytest.mark.parametrize(
    ("kind", "count"), [(LocalProgram, 200), (GlobalProgram, 120), (UnevenProgram, 50)]
)
def test_random_programs_on_plain_tensors_are_refused_or_right(kind, count):
    with ranks.plain() as setting:
        require_sound(kind, setting, count)


@pytest.mark.parametrize(("kind", "count"), [(LocalProgram, 30), (GlobalProgram, 20)])
def test_random_programs_on_remote_tensors_are_refused_or_right(kind, count, threads):
    require_sound(kind, ranks.Remote(threads), count)


def require_sound(kind, setting, count):
    counts, wrong = types.sweep(kind, setting, range(count))
    assert not wrong, "\n\n".join(f"seed {seed}:\n{text}" for seed, text in wrong.items())
    assert counts["accepted with gradients"] > count / 3
    assert counts["refused"] > 0.2 * count


def anything(*args):
    return True


def unchecked_entries(conversion, operand, axes, setup, checked, entries=conversions._entries):
    return entries(conversion, operand, axes, setup, False)


def padded_in_front(shard, layout, padded=execution._padded):
    return padded(shard.flip(layout.dim), layout).flip(layout.dim)


Shards = partitions.ShardPropagator
BREAKAGES = {
    "every operator is linear": (LocalProgram, local, "_passes_sums", anything),
    "src is believed": (LocalProgram, conversions, "_check_source", anything),
    "any loss will do": (LocalProgram, gradient_types, "_check_loss", anything),
    "a write keeps its target's type": (
        LocalProgram,
        local,
        "written_on",
        lambda axis, at, target, *args, **options: target.types.on(axis),
    ),
    "operands need not be sharded alike": (GlobalProgram, partitions, "_fits", anything),
    "any shards may be joined": (GlobalProgram, conversions, "_entries", unchecked_entries),
    "every reduction is a sum": (GlobalProgram, Shards, "_require_sum", anything),
    "a rank's mean is the mean": (GlobalProgram, Shards, "require_affine", anything),
    "short shards are padded in front": (UnevenProgram, execution, "_padded", padded_in_front),
}


@pytest.mark.parametrize("breakage", BREAKAGES)
def test_the_sweep_notices_a_broken_rule(breakage, monkeypatch):
    kind, *replacement = BREAKAGES[breakage]
    monkeypatch.setattr(*replacement)
    monkeypatch.setattr(dispatch_mode, "_cache", {})
    monkeypatch.setattr(composite_ops, "_traced", {})
    monkeypatch.setattr(type_checking, "_type_conversion", conversions.type_conversion)
    with ranks.plain() as setting:
        reports = (types.sweep(kind, setting, [seed])[1].get(seed, "") for seed in range(1000))
        assert any("replicas differ" in report or "and holds" in report for report in reports)
