"""A seeded sample of the sharded OpInfo sweep, and proof that it notices a wrong rule."""

import random

import pytest
import torch

from regent._sharding.rule import RULES, SEPARATELY, Rule
from tests.sweeps import opinfo, sharded
from tests.sweeps.compare import Outcome, judge
from tests.sweeps.spreading import terms_of

ENTRIES = {entry.full_name: entry for entry in opinfo.entries() if "sparse" not in entry.full_name}


@pytest.fixture(scope="module")
def meshes():
    with sharded.Meshes() as meshes:
        yield meshes


@pytest.mark.parametrize("name", random.Random(0).sample(sorted(ENTRIES), 12))
def test_an_entry_matches_eager(meshes, name):
    verdict = sharded.judge_sharded(ENTRIES[name], meshes, cap=1)
    assert verdict.outcome is Outcome.PASS, verdict.reason


@pytest.mark.parametrize("name", ["addmm", "masked_select"])
def test_an_entry_matches_eager_on_worker_processes(grid, name):
    verdict = judge(ENTRIES[name], sharded.on_mesh(grid, name), cap=1, dtype=torch.float64)
    assert verdict.outcome is Outcome.PASS, verdict.reason


def test_the_sweep_catches_a_planted_rule(monkeypatch):
    monkeypatch.setitem(RULES, "aten.cumsum", Rule("... -> ...", linear=SEPARATELY))
    with sharded.Meshes() as meshes:
        verdicts = (sharded.judge_sharded(ENTRIES["cumsum"], meshes, 4, seed) for seed in range(4))
        assert any(verdict.outcome is Outcome.WRONG for verdict in verdicts)


@pytest.mark.parametrize("count", [2, 3, 4])
def test_partial_terms_have_mixed_signs_and_add_up_exactly(count):
    tensor = torch.rand(5, 7) + 1
    terms = terms_of(tensor, count, random.Random(0))
    assert torch.equal(terms.sum(0), tensor)
    assert terms.min() < 0 < terms.max()
