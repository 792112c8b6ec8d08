"""Whatever global mode accepts gives the shards of the same calls on full tensors.

A program has no collectives, so its four ranks can run one after another in this process. Set
``GLOBAL_PROGRAMS`` for a longer search.
"""

import itertools
import os
import random

import torch
import torch.nn.functional as F

from regent import P, R, V, spmd

RANKS = [{"dp": dp, "tp": tp} for dp in range(2) for tp in range(2)]


#: Each takes two tensors and two dimensions of the first. Sizes come only from local shapes.
STEPS = {
    "add": lambda x, y, a, b: x + y,
    "mul": lambda x, y, a, b: x * y,
    "add_": lambda x, y, a, b: x.clone().add_(y),
    "copy_": lambda x, y, a, b: torch.empty_like(x).copy_(y),
    "where": lambda x, y, a, b: torch.where(x > 0, x, y),
    "masked_fill": lambda x, y, a, b: x.masked_fill(y > 0, 1.0),
    "tanh": lambda x, y, a, b: x.tanh(),
    "matmul": lambda x, y, a, b: x @ y,
    "gram": lambda x, y, a, b: x @ x.transpose(-1, -2),
    "linear": lambda x, y, a, b: F.linear(x, y),
    "tensordot": lambda x, y, a, b: torch.tensordot(x, y, ([a], [0])),
    "einsum": lambda x, y, a, b: torch.einsum("i...j,...j->...i", x, y),
    "outer": lambda x, y, a, b: x[..., None] * y[..., None, :],
    "sum": lambda x, y, a, b: x.sum(a),
    "sum_keepdim": lambda x, y, a, b: x.sum(a, keepdim=True),
    "sum_all": lambda x, y, a, b: x.sum(),
    "mean": lambda x, y, a, b: x.mean(a, keepdim=True),
    "centre": lambda x, y, a, b: x - x.mean(a, keepdim=True),
    "var": lambda x, y, a, b: x.var(a, correction=0),
    "amax": lambda x, y, a, b: x.amax(a),
    "argmax": lambda x, y, a, b: x.argmax(a).double(),
    "prod": lambda x, y, a, b: x.prod(a),
    "norm": lambda x, y, a, b: x.norm(dim=a),
    "norm_1": lambda x, y, a, b: x.norm(p=1, dim=a),
    "logsumexp": lambda x, y, a, b: x.logsumexp(a),
    "softmax": lambda x, y, a, b: x.softmax(a),
    "cumsum": lambda x, y, a, b: x.cumsum(a),
    "sort": lambda x, y, a, b: x.sort(a).values,
    "layer_norm": lambda x, y, a, b: F.layer_norm(x, x.shape[a:]),
    "rms_norm": lambda x, y, a, b: F.rms_norm(x, x.shape[a:]),
    "group_norm": lambda x, y, a, b: F.group_norm(x, x.shape[1]),
    "batch_norm": lambda x, y, a, b: F.batch_norm(x, None, None, training=True),
    "conv": lambda x, y, a, b: F.conv1d(x, y, padding=1),
    "pool": lambda x, y, a, b: F.avg_pool1d(x, 1, 2),
    "attention": lambda x, y, a, b: F.scaled_dot_product_attention(x[None], y[None], y[None]),
    "causal": lambda x, y, a, b: F.scaled_dot_product_attention(*[x[None]] * 3, is_causal=True),
    "mse": lambda x, y, a, b: F.mse_loss(x, x.tanh(), reduction="sum"),
    "soft_labels": lambda x, y, a, b: F.cross_entropy(x, x.sigmoid()),
    "kl_div": lambda x, y, a, b: F.kl_div(x, x.sigmoid(), reduction="batchmean"),
    "transpose": lambda x, y, a, b: x.transpose(a, b),
    "contiguous": lambda x, y, a, b: x.contiguous(),
    "flatten": lambda x, y, a, b: x.flatten(min(a, b), max(a, b)),
    "unflatten": lambda x, y, a, b: x.unflatten(a, (-1, 2)),
    "unsqueeze": lambda x, y, a, b: x.unsqueeze(a),
    "squeeze": lambda x, y, a, b: x.squeeze(a),
    "expand": lambda x, y, a, b: x.expand(2, *x.shape),
    "repeat": lambda x, y, a, b: x.repeat([1 + (dim == a) for dim in range(x.dim())]),
    "interleave": lambda x, y, a, b: x.repeat_interleave(2, a),
    "select": lambda x, y, a, b: x.select(a, 0),
    "tail": lambda x, y, a, b: x[(slice(None),) * a + (slice(1, None),)],
    "alternate": lambda x, y, a, b: x[(slice(None),) * a + (slice(None, None, 2),)],
    "chunk": lambda x, y, a, b: x.chunk(2, a)[0],
    "unbind": lambda x, y, a, b: x.unbind(a)[-1],
    "cat": lambda x, y, a, b: torch.cat([x, x.neg()], a),
    "cat_other": lambda x, y, a, b: torch.cat([x, y], a),
    "stack": lambda x, y, a, b: torch.stack([x, y], a),
    "flip": lambda x, y, a, b: x.flip(a),
    "roll": lambda x, y, a, b: x.roll(1, a),
    "pad": lambda x, y, a, b: F.pad(x, (1, 0)),
    "tril": lambda x, y, a, b: x.tril(),
    "diagonal": lambda x, y, a, b: x.diagonal(0, a, b),
    "index_select": lambda x, y, a, b: x.index_select(a, torch.tensor([0, 0])),
    "index": lambda x, y, a, b: x[(y > 0).long() * 0],
    "gather": lambda x, y, a, b: x.gather(a, x.argsort(a)),
    "scatter": lambda x, y, a, b: torch.zeros_like(x).scatter_add(a, (x > 9).long(), x),
    "embedding": lambda x, y, a, b: F.embedding((x > 0).long(), y),
}


def axes_of(entry):
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def piece(whole, spec, rank):
    for dim, entry in enumerate(spec):
        for axis in axes_of(entry):
            whole = whole.chunk(2, dim)[rank[axis]]
    return whole


def operand(rng, like=None):
    """A full tensor and a spec. Most are like the other operand, or few programs would fit."""
    if like and rng.random() < 0.6:
        dims = list(zip(like[0].shape, like[1], strict=True))[rng.randrange(like[0].dim()) :]
        dims = [rng.choice([dim] * 6 + [(1, ()), (dim[0], ()), (2, ())]) for dim in dims]
        dims = rng.sample(dims, len(dims)) if rng.random() < 0.3 else dims
    else:
        spec = [()] * rng.randint(1, 3)
        for axis in rng.sample(["dp", "tp"], rng.randint(0, 2)):
            spec[rng.randrange(len(spec))] += (axis,)
        dims = [(rng.choice([1, 2, 2, 4]) << len(entry), entry) for entry in spec]
    sizes, spec = zip(*dims, strict=True)
    return torch.randn(sizes, dtype=torch.float64), spec


def run(steps, x, y):
    for name, a, b in steps:
        x = STEPS[name](x, y, a % max(x.dim(), 1), b % max(x.dim(), 1))
    return x


def on_ranks(steps, operands):
    results = []
    for rank in RANKS:
        pieces = [piece(whole, spec, rank).clone() for whole, spec in operands]
        for own, (_, spec) in zip(pieces, operands, strict=True):
            spmd.assert_type(own, spmd.PartitionSpec(*(entry or None for entry in spec)), R)
        with spmd.typecheck(local=False):
            results.append(run(steps, *pieces))
    return results


def require_meaning(results, whole):
    names = {axis: name for name, axis in spmd.current_mesh_names().items()}
    kinds = {names[axis]: kind for axis, kind in spmd.get_local_type(results[0]).items()}
    spec = spmd.get_partition_spec(results[0]) or ()
    spec = [tuple(names[axis] for axis in axes_of(entry)) for entry in spec]
    if {axis for axis in kinds if kinds[axis] is V} != set(itertools.chain(*spec)):
        return False  # Each rank's own mean, which claims nothing about the whole.
    for rank in RANKS:
        terms = [
            result
            for other, result in zip(RANKS, results, strict=True)
            if all(other[axis] == rank[axis] or kinds[axis] is P for axis in rank)
        ]
        torch.testing.assert_close(sum(terms), piece(whole, spec, rank), equal_nan=True)
    return True


def test_accepted_programs_give_the_shards_of_the_whole_result(fake_mesh):
    count, accepted, wrong = int(os.environ.get("GLOBAL_PROGRAMS", 1500)), 0, []
    for seed in range(count):
        rng = random.Random(seed)
        operands = [first := operand(rng), operand(rng, first)]
        names = rng.choices(list(STEPS), k=rng.randint(1, 3))
        steps = [(name, rng.randrange(12), rng.randrange(12)) for name in names]
        try:
            whole = run(steps, *(whole for whole, _ in operands))
        except (RuntimeError, ValueError, IndexError):
            continue
        try:
            results = on_ranks(steps, operands)
        except (RuntimeError, ValueError, IndexError):  # A type error, or a shape error.
            continue
        try:
            accepted += require_meaning(results, whole)
        except (AssertionError, IndexError):
            wrong.append((seed, steps, [(list(whole.shape), spec) for whole, spec in operands]))
    print(f"{accepted} of {count} accepted")
    assert not wrong, "\n".join(map(str, sorted(wrong, key=lambda case: len(case[1]))[:60]))
    assert accepted > count / 5
