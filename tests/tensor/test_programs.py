"""Random programs of operators, views and writes leave every tensor as one process would."""

import random

import pytest
import torch

import regent

SHAPES = [(), (1,), (1, 1), (4,), (3, 4), (4, 4), (2, 3, 4)]


def _dim(x, n):
    return n % max(x.dim(), 1)


def _flat_like(y, x):
    """As many of `y`'s elements as `x` has, in its shape and in a new storage."""
    return y.flatten()[torch.arange(x.numel()) % y.numel()].reshape(x.shape)


# Each takes two tensors and a number. Values stay whole numbers, so comparison is exact.
STEPS = {
    "add": lambda x, y, n: x + _flat_like(y, x),
    "broadcast": lambda x, y, n: x - y,
    "scale": lambda x, y, n: x * (n % 5 - 2),
    "sum": lambda x, y, n: x.sum(_dim(x, n)),
    "total": lambda x, y, n: x.sum(),
    "where": lambda x, y, n: torch.where(x > n % 3, x, -x),
    "mask": lambda x, y, n: x[x >= x.max() - n % 4],
    "cat": lambda x, y, n: torch.cat([x.flatten(), y.flatten()])[:12],
    "clone": lambda x, y, n: x.clone(),
    "contiguous": lambda x, y, n: x.contiguous(),
    "item": lambda x, y, n: torch.tensor(x.sum().item(), dtype=x.dtype),
    "detach": lambda x, y, n: x.detach(),
    "select": lambda x, y, n: x.select(_dim(x, n), n % 5 - 2),
    "slice": lambda x, y, n: x[n % 2 :: 1 + n % 3],
    "split": lambda x, y, n: x.split(2, _dim(x, n))[-1],
    "unbind": lambda x, y, n: x.unbind(_dim(x, n))[-1],
    "transpose": lambda x, y, n: x.transpose(0, -1),
    "reshape": lambda x, y, n: x.reshape(-1),
    "view": lambda x, y, n: x.view(2, -1),
    "diagonal": lambda x, y, n: x.diagonal(),
    "unsqueeze": lambda x, y, n: x.unsqueeze(_dim(x, n)),
    "transpose_": lambda x, y, n: x.transpose_(0, -1),
    "squeeze_": lambda x, y, n: x.squeeze_(),
    "unsqueeze_": lambda x, y, n: x.unsqueeze_(0),
    "add_": lambda x, y, n: x.add_(_flat_like(y, x)),
    "increment": lambda x, y, n: x.add_(n % 7),
    "fill_": lambda x, y, n: x.fill_(n % 7),
    "zero_": lambda x, y, n: x.zero_(),
    "copy_": lambda x, y, n: x.copy_(_flat_like(y, x)),
    "setitem": lambda x, y, n: x.__setitem__(n % 3 - 1, n % 7),
    "index_put": lambda x, y, n: x.__setitem__(x > n % 3, -1),
    "out": lambda x, y, n: torch.neg(_flat_like(y, x), out=x),
    "foreach": lambda x, y, n: torch._foreach_add_([x, y], n % 3),
}


def execute(seed, length=40):
    """The tensors that are alive at the end, and a trace of what each step did."""
    rng = random.Random(seed)
    pool = [torch.ones(shape, dtype=torch.float64) for shape in rng.sample(SHAPES, 4)]
    pool = [t.flatten().cumsum(0).reshape(t.shape).clone() for t in pool]
    trace = []
    for _ in range(length):
        name, x, y = rng.choice(list(STEPS)), rng.choice(pool), rng.choice(pool)
        try:
            result = STEPS[name](x, y, rng.randrange(60))
        except regent.RegentError:
            raise
        except (RuntimeError, IndexError) as error:
            trace.append((name, type(error)))
            continue
        if isinstance(result, torch.Tensor) and result.numel():
            trace.append((name, result.shape, result.dtype, result.storage_offset(), result is x))
            pool.append(result)
        if len(pool) > 8:
            del pool[rng.randrange(len(pool))]
    return pool, trace


def check(mesh, seed):
    expected, expected_trace = execute(seed)
    with mesh.activate():
        actual, trace = execute(seed)
    assert trace == expected_trace
    for values in regent.fetch_shards(actual).result():
        torch.testing.assert_close(values, expected, rtol=0, atol=0)
    # One-element constants are read from the controller's own copy.
    assert [t.tolist() for t in actual] == [t.tolist() for t in expected]


@pytest.mark.parametrize("seed", range(16))
def test_a_random_program_matches_one_process(threads, seed):
    check(threads.slice(tp=0), seed)


@pytest.mark.parametrize("seed", range(16, 19))
def test_a_random_program_matches_on_worker_processes(pair, seed):
    check(pair, seed)


@pytest.mark.parametrize("seed", range(19, 23))
def test_a_random_program_matches_in_inference_mode(threads, seed):
    with torch.inference_mode():
        check(threads.slice(tp=0), seed)
