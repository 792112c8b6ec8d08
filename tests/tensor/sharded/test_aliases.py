"""Copies and saved files keep the aliasing that one process's would."""

import copy
import io
import pickle
import random

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import regent
from regent import P, S
from tests.tensor.sharded.support import collectives, numbers, spread

VIEWS = [
    lambda t: t[1:],
    lambda t: t[..., ::2],
    lambda t: t[..., :-1],
    lambda t: t[-1],
    lambda t: t[..., 0],
    lambda t: t.transpose(0, -1),
    lambda t: t.flatten(),
    lambda t: t.unfold(0, 1, 2),
    lambda t: t[None].expand(2, *t.shape),
    lambda t: t.detach(),
]
PLACEMENTS = [{}, {"dp": S(0)}, {"dp": S(0), "tp": S(2)}, {"dp": S(1), "tp": S(1)}, {"tp": P}]


def through_a_file(tensors):
    torch.save(tensors, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def family(base, seed):
    """Some of `base` and its views, and their views, in any order."""
    draw, tensors = random.Random(seed), [base]
    for _ in range(6):
        parent = draw.choice([t for t in tensors if t.dim() and t.numel()])
        tensors.append(draw.choice(VIEWS)(parent))
    return draw.sample(tensors, 5)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, through_a_file, lambda ts: pickle.loads(pickle.dumps(ts))]
)
def test_writes_to_a_copy_reach_the_same_tensors(threads, duplicate):
    for seed in range(15):
        whole = numbers(3, 5, 4)
        plain = family(whole, seed)
        remote = family(spread(whole, threads, PLACEMENTS[seed % 5]), seed)
        expected, got = duplicate(plain), duplicate(remote)
        for at, tensor in enumerate(plain):
            if 0 not in tensor.stride() and 0 not in remote[at].stride():
                expected[at].mul_(at + 2)
                got[at].mul_(at + 2)
        assert_close(regent.gather(got), expected, msg=f"seed {seed}")
        assert_close(regent.gather(remote), plain)


def test_a_copy_keeps_its_placement_and_needs_no_communication(threads):
    x = regent.distribute(numbers(3, 4), threads, dp=S(0), tp=S(1))
    tensors, before = [x.t(), x, x.view(torch.int64)], collectives(threads)
    copies = copy.deepcopy(tensors)
    assert [*map(regent.type_of, copies)] == [*map(regent.type_of, tensors)]
    assert collectives(threads) == before
    copies[1].zero_()
    assert not copies[2].any() and x.any()


def test_parameters_are_copied_apart_as_in_one_process(threads):
    for x in (torch.ones(4), regent.distribute(torch.ones(4), threads)):
        first, second = copy.deepcopy([nn.Parameter(x), nn.Parameter(x)])
        first.data.zero_()
        assert second.tolist() == [1] * 4


def test_a_pickler_that_is_kept_saves_no_stale_value(threads):
    x, file = regent.distribute(torch.zeros(4), threads, dp=S(0)), io.BytesIO()
    pickler = pickle.Pickler(file)
    pickler.dump(x)
    pickler.dump(x.add_(1)[1:])
    unpickler = pickle.Unpickler(io.BytesIO(file.getvalue()))
    assert [unpickler.load().tolist() for _ in range(2)] == [[0] * 4, [1] * 3]
