"""Random programs on global tensors give the values and gradients that one process does."""

import contextlib
import random

import pytest
import torch

import regent
from tests.sweeps.spreading import placements_for, spread
from tests.tensor.test_programs import STEPS as COMMON_STEPS

SHAPES = [(), (1,), (5,), (3, 4), (4, 4), (6, 3), (2, 3, 4)]


def _rows(x):
    return x.reshape(-1, x.shape[-1] if x.dim() else 1)


# Values stay small whole numbers, so comparison is exact.
STEPS = {
    **COMMON_STEPS,
    "gram": lambda x, y, n: _rows(x).clamp(-2, 2).T @ _rows(x).clamp(-1, 3),
    "product": lambda x, y, n: x * y.sum().clamp(-2, 2),
    "amax": lambda x, y, n: x.detach().amax(-1),
    "cumsum": lambda x, y, n: x.cumsum(-1),
    "expand": lambda x, y, n: x.expand(2, *x.shape).sum(0),
    "columns": lambda x, y, n: x[..., n % 2 : 2 + n % 3],
    "regroup": lambda x, y, n: x.reshape(-1, 2 + n % 2),
    "permute": lambda x, y, n: x.movedim(0, -1),
    "mul_": lambda x, y, n: x.mul_(n % 3 - 1),
    "clamp_": lambda x, y, n: x.clamp_(-4.0, 9.0),
    "add_total": lambda x, y, n: x.add_(y.sum().clamp(-9, 9)),
    "add_partial": lambda x, y, n: x.sub_(y.sum()),
    "assign_rows": lambda x, y, n: x.__setitem__(slice(1, 3), y.sum()),
    "index_fill_": lambda x, y, n: x.index_fill_(0, torch.tensor([0]), n % 5),
    "foreach_mul_": lambda x, y, n: torch._foreach_mul_([x, y], [2, -1]),
    "foreach_neg": lambda x, y, n: torch._foreach_neg([x, y])[n % 2],
}
#: These cut the graph, or PyTorch cannot differentiate what follows them.
WITHOUT_GRADIENTS = {"detach", "out", "transpose_", "squeeze_", "unsqueeze_"}


def execute(seed, place, gradients, length=30):
    """The tensors that are alive at the end, the leaves' gradients, and what each step did."""
    rng = random.Random(seed)
    generator = torch.Generator().manual_seed(seed)
    values = [torch.randint(-4, 5, s, generator=generator).double() for s in rng.sample(SHAPES, 4)]
    leaves = [place(value).requires_grad_(gradients) for value in values]
    pool, trace = [leaf.clone() for leaf in leaves], []
    names = [name for name in STEPS if not (gradients and name in WITHOUT_GRADIENTS)]
    for _ in range(length):
        name, x, y = rng.choice(names), rng.choice(pool), rng.choice(pool)
        try:
            # Autograd gets its own copies, which later writes cannot corrupt.
            with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
                result = STEPS[name](x, y, rng.randrange(60))
        except regent.RegentError:
            raise
        except (RuntimeError, IndexError) as error:
            trace.append((name, type(error)))
            continue
        if isinstance(result, torch.Tensor) and result.numel():
            trace.append((name, result.shape, result.dtype, result is x))
            pool.append(result if name != "item" else place(torch.tensor(result.item()).double()))
        if len(pool) > 8:
            del pool[rng.randrange(len(pool))]
    if gradients:
        terms = list(leaves)
        for tensor in pool:
            with contextlib.suppress(RuntimeError):  # As for a chunk of a split, after a write.
                terms += [tensor.clone()] * tensor.requires_grad
        weights = [torch.randint(-2, 3, t.shape, generator=generator).double() for t in terms]
        torch.autograd.backward(terms, [place(w) for w in weights])
    return pool, [leaf.grad for leaf in leaves], trace


def check(mesh, seed):
    rng = random.Random(seed)

    def place(tensor):
        return spread(tensor, mesh, placements_for(tensor, mesh.sizes, rng), rng)

    *expected, expected_trace = execute(seed, torch.clone, gradients=seed % 2 == 1)
    *actual, trace = execute(seed, place, gradients=seed % 2 == 1)
    assert trace == expected_trace
    torch.testing.assert_close(regent.inspect(actual), expected, rtol=0, atol=0)


@pytest.fixture(scope="module")
def triple():
    with regent.local_proc_mesh(dp=3) as mesh:
        yield mesh


@pytest.mark.parametrize("seed", range(10))
def test_a_random_program_matches_on_two_axes(threads, seed):
    check(threads, seed)


@pytest.mark.parametrize("seed", range(10, 20))
def test_a_random_program_matches_on_three_ranks(triple, seed):
    check(triple, seed)


@pytest.mark.parametrize("seed", range(20, 24))
def test_a_random_program_matches_on_worker_processes(grid, seed):
    check(grid, seed)
