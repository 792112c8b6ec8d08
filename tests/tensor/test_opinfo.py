"""A seeded sample of the OpInfo sweep, and proof that the sweep notices faults."""

import contextlib
import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.sweeps import opinfo
from tests.sweeps.cases import copy_with_layout
from tests.sweeps.compare import Outcome, Subject, judge

ENTRIES = {entry.full_name: entry for entry in opinfo.entries()}
#: Some of these differentiate a compressed sparse tensor, which cannot be remote.
SPARSE = {name for name in ENTRIES if "sparse" in name}
SAMPLE = random.Random(0).sample(sorted(ENTRIES.keys() - SPARSE), 40)


@pytest.mark.parametrize("name", SAMPLE)
def test_an_entry_matches_eager(name):
    verdict = opinfo.judge_on_new_mesh(ENTRIES[name], cap=2)
    assert verdict.outcome is Outcome.PASS, verdict.reason


@pytest.mark.parametrize("name", ["addmm", "nn.functional.layer_norm", "masked_select", "sort"])
def test_an_entry_matches_eager_on_worker_processes(pair, name):
    verdict = judge(ENTRIES[name], opinfo.per_rank(pair), cap=2)
    assert verdict.outcome is Outcome.PASS, verdict.reason


def test_the_gradient_of_a_compressed_sparse_tensor_is_refused():
    verdict = opinfo.judge_on_new_mesh(ENTRIES["sparse.mm.reduce"], cap=1)
    assert verdict.outcome is Outcome.REFUSED
    assert "needs a gradient" in verdict.reason


def test_a_copy_keeps_strides_and_offset():
    tensor = torch.arange(24.0).view(4, 6)[1:, ::2].t()
    copy = copy_with_layout(tensor)
    assert (copy.stride(), copy.storage_offset()) == ((2, 6), 6)
    assert torch.equal(copy, tensor)


class Doubling(TorchDispatchMode):
    def __init__(self, victim):
        super().__init__()
        self.victim = victim

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result.mul_(2) if func is self.victim else result


@pytest.mark.parametrize(
    ("name", "victim", "variant"),
    [
        ("tanh", torch.ops.aten.tanh.default, "forward"),
        ("tanh", torch.ops.aten.tanh_backward.default, "backward"),
        ("tanh", torch.ops.aten.tanh_.default, "in-place"),
        ("tanh", torch.ops.aten.tanh.out, "out="),
        ("randn_like", torch.ops.aten.randn_like.default, "forward"),
    ],
)
def test_the_sweep_catches_a_planted_fault(name, victim, variant):
    sound = Subject(contextlib.nullcontext, copy_with_layout, lambda seen: seen)
    faulty = Subject(lambda: Doubling(victim), copy_with_layout, lambda seen: seen)

    assert judge(ENTRIES[name], sound, cap=3).outcome is Outcome.PASS
    verdict = judge(ENTRIES[name], faulty, cap=3)
    assert verdict.outcome is Outcome.WRONG
    assert verdict.reason.startswith(variant)


def test_the_command_fails_when_too_few_entries_pass(capsys):
    assert opinfo.main(["--samples", "1", "neg"]) == 0
    assert opinfo.main(["--samples", "1", "neg", "sparse.mm.reduce"]) == 1
    assert "1 of 2 entries pass" in capsys.readouterr().out
