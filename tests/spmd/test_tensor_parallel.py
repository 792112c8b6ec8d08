"""The hand-written transformer runs both ways, and no slip in a collective gives wrong gradients.

Mutations are found by watching the example call `regent.spmd`. Each one edits one call site, as
a change to the source would: it deletes the call, or gives it another axis or another ``dst``.
"""

import ast
import collections
import contextlib
import os
import re
import runpy
import subprocess
import sys
import types

import pytest
import torch

import regent
import tensor_parallel
from regent import I, P, R, S, V, spmd
from regent._spmd.collectives import api
from regent._typecheck import conversions

EXAMPLE = tensor_parallel.__file__
COLLECTIVES = {n for n in dir(spmd) if getattr(spmd, n) is getattr(api, n, None)}
COLLECTIVES -= {"I", "P", "R", "S", "V"}
AXES = ["dp", "tp", ("dp", "tp")]
UNCHANGED = (None, None, None)
SHAPE_ERROR = "size of the axis|shape|size of tensor|out of range|broadcast|sizes"


def unsharded_losses():
    model, loss, batch = tensor_parallel.unsharded()
    optimizer, losses = torch.optim.AdamW(model.parameters(), tensor_parallel.LR), [loss]
    for _ in range(tensor_parallel.STEPS - 1):
        optimizer.step()
        optimizer.zero_grad()
        (loss := model(*batch)).backward()
        losses.append(loss.item())
    return [f"{loss:.4f}" for loss in losses]


@pytest.mark.usefixtures("grid")  # While it is open, the example's own mesh takes only a fork.
def test_it_trains_as_one_process_does_on_remote_tensors(capsys):
    tensor_parallel.main()
    assert re.findall(r"loss (\d\S+)", capsys.readouterr().out) == unsharded_losses()


def test_it_trains_as_one_process_does_under_torchrun(tmp_path):
    # Five interpreters import torch, and the collector would nearly double what that costs.
    quick = "import atexit, gc; gc.set_threshold(200_000); atexit.register(gc.freeze)"
    (tmp_path / "sitecustomize.py").write_text(quick)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    loopback = "lo" if sys.platform == "linux" else "lo0"
    launch = ["torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    done = subprocess.run(
        [sys.executable, "-m", *launch, "--nproc-per-node", "4", EXAMPLE],
        env={**os.environ, "GLOO_SOCKET_IFNAME": loopback, "PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert re.findall(r"loss (\d\S+)", done.stdout) == unsharded_losses()


def test_its_own_check_notices_a_wrong_gradient(threads):
    whole, _, batch = tensor_parallel.unsharded()
    whole.head.bias.grad[-1] *= 2
    with threads.activate(), spmd.typecheck(local=False):
        model = tensor_parallel.ParallelTransformer(whole)
        tensor_parallel.train_step(model, torch.optim.SGD(model.parameters()), batch)
        with pytest.raises((AssertionError, regent.RankMismatchError)):
            tensor_parallel.check_gradients(model, whole)


def one_step(example, unsharded, intercept):
    """The loss and gradients of a step whose collectives all go through `intercept`."""

    def watched(name):
        return lambda x, axis, **given: intercept(sys._getframe(1).f_lineno, name, x, axis, given)

    public = {name: getattr(spmd, name) for name in dir(spmd)}
    scope = example["shard_of"].__globals__
    scope["spmd"] = types.SimpleNamespace(**public | {n: watched(n) for n in COLLECTIVES})
    whole, _, batch = unsharded
    with spmd.typecheck(local=False):
        model = example["ParallelTransformer"](whole)
        loss = example["train_step"](model, torch.optim.SGD(model.parameters()), batch)
    return loss, [weight.grad for weight in model.parameters()]


def mutated(mutation, named=lambda axis: axis):
    """`mutation` is a line, what to change there, and the new value."""

    def intercept(line, name, x, axis, given):
        if line == mutation[0]:
            if mutation[1] == "delete":
                return x
            axis = mutation[2] if mutation[1] == "axis" else axis
            given = given | ({"dst": mutation[2]} if mutation[1] == "dst" else {})
            given |= {"expert_mode": True} if name in ("convert", "reinterpret") else {}
        return getattr(spmd, name)(x, named(axis), **given)

    return intercept


def load():
    """A copy of the example, to patch. One block has all of its call sites."""
    example = runpy.run_path(EXAMPLE)
    example["shard_of"].__globals__["LAYERS"] = 1
    return example


def is_legal(name, src, dst):
    with contextlib.suppress(ValueError):
        return conversions.find(
            conversions.route(src, dst) if name == "redistribute" else name, src, dst
        )
    return False


@pytest.fixture(scope="module")
def watched(threads):
    """The calls on each line, and how each parameter is sharded."""
    calls, example = collections.defaultdict(list), load()

    def record(line, name, x, axis, given):
        calls[line].append((name, x.dim(), axis, given.get("src", P), given["dst"]))
        return getattr(spmd, name)(x, axis, **given)

    unsharded = example["unsharded"]()
    with threads.activate():
        one_step(example, unsharded, record)
        specs = map(
            spmd.get_partition_spec, example["ParallelTransformer"](unsharded[0]).parameters()
        )
    return calls, [spec and spec.index("tp") for spec in specs]


def mutations(calls):
    for line, seen in calls.items():
        names, ndims, axes, sources, goals = map(set, zip(*seen, strict=True))
        (name,), (src,) = names, sources
        yield line, "delete", None
        yield from ((line, "axis", axis) for axis in AXES if axes != {axis})
        for dst in (R, I, V, P, *map(S, range(max(ndims)))):
            if goals != {dst} and is_legal(name, src, dst):
                yield line, "dst", dst


def attempt(*step):
    try:
        return one_step(*step)
    except spmd.SpmdTypeError:
        return "type error"
    except (RuntimeError, ValueError, IndexError) as error:
        if not re.search(SHAPE_ERROR, str(error)):
            raise
        return "shape error"


def verdict(loss, gradients, unsharded, dims, coordinate):
    """Of one rank's results. `coordinate` is along tp."""
    whole, expected, _ = unsharded
    wanted = [
        weight.grad if dim is None else weight.grad.chunk(2, dim)[coordinate]
        for weight, dim in zip(whole.parameters(), dims, strict=True)
    ]
    try:
        torch.testing.assert_close([loss, *gradients], [expected, *wanted], rtol=1e-9, atol=1e-12)
    except AssertionError:
        return "wrong"
    return "right"


def require_none_wrong(found):
    assert found.pop(UNCHANGED) == "right"
    print(collections.Counter(found.values()), [m for m in found if found[m] == "right"])
    assert not [mutation for mutation, outcome in found.items() if outcome == "wrong"]
    for mutation, outcome in found.items():  # Every one of the calls is there for a reason.
        assert mutation[1] != "delete" or outcome.endswith("error"), mutation


def test_every_collective_in_the_source_is_mutated(watched):
    with open(EXAMPLE, encoding="utf-8") as source:
        nodes = list(ast.walk(ast.parse(source.read())))
    named = [n.lineno for n in nodes if getattr(n, "attr", getattr(n, "id", None)) in COLLECTIVES]
    assert named
    assert sorted(named) == sorted(watched[0])


def test_no_mutation_is_silently_wrong_on_remote_tensors(threads, watched):
    (calls, dims), example, found = watched, load(), {}
    unsharded = example["unsharded"]()
    for mutation in (UNCHANGED, *mutations(calls)):
        with threads.activate():
            outcome = attempt(example, unsharded, mutated(mutation))
        if not isinstance(outcome, str):
            loss, gradients = outcome
            ranks = enumerate(regent.fetch_shards(gradients).result())
            outcome = max(verdict(loss, own, unsharded, dims, rank % 2) for rank, own in ranks)
        found[mutation] = outcome
    require_none_wrong(found)


def test_no_mutation_is_silently_wrong_on_plain_tensors(grid, watched):
    calls, dims = watched
    listed = [UNCHANGED, *mutations(calls)]
    outcomes = ["right", "type error", "shape error", "wrong"]

    def on_each_rank(dp, tp, both):
        example, found = load(), []
        unsharded = example["unsharded"]()
        for mutation in listed:
            intercept = mutated(mutation, lambda axis: both if axis == ("dp", "tp") else axis)
            with spmd.set_current_mesh({"dp": dp, "tp": tp}):
                outcome = attempt(example, unsharded, intercept)
            if not isinstance(outcome, str):
                outcome = verdict(*outcome, unsharded, dims, tp.rank())
            found.append(outcomes.index(outcome))
        return torch.tensor(found)

    with grid.activate():
        found = regent.remote(on_each_rank)(*map(grid.process_group, AXES))
    for own in regent.fetch_shards(found).result():
        require_none_wrong({m: outcomes[at] for m, at in zip(listed, own.tolist(), strict=True)})
