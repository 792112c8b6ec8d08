"""Ask which options a rule offers for a call, validating it on the way."""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from regent._ir.layout import axes_of
from regent._ir.specs import Spec
from regent._ir.writes import schema_of
from regent._sharding.local import LocalCall, ShardedCall
from regent._sharding.rule import Call, find
from regent._sharding.strategy import StrategySpace
from tests.sweeps.validator import validate


def randn(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype)


def splits(op, *args, operand=0, **kwargs):
    """The dimensions on which an operand can be split."""
    verdict = validate(op, args, kwargs, meshes=[(3,), (2, 2)])
    assert verdict.kind == "rule"
    cuts = [strategy.inputs[operand].cuts for strategy in verdict.strategies]
    return {dim for each in cuts for dim, cut in enumerate(each) if axes_of(cut)}


def problem_of(op, args, mesh):
    schema = schema_of(op)
    named = tree_map_only(torch.Tensor, Spec.of, schema.named(args, {}))
    call = Call(schema, named, [Spec.of(output) for output in tree_leaves(op(*args))])
    return StrategySpace(call, find(schema)(call), mesh)


def unmoved(op, args, *shardings):
    """How the outputs are split when the operands stay as they are."""
    candidates = problem_of(op, args, shardings[0].mesh).candidates(shardings)
    return next(strategy.outputs for strategy in candidates if strategy.inputs == shardings)


def first_rank(op, args, dim):
    """Runs rank 0 of two, with the first operand split on `dim` and some arguments changed."""
    problem, schema = problem_of(op, args, (2,)), schema_of(op)
    strategies = [problem.strategy([option]) for option in problem.options()]
    strategy = next(s for s in strategies if axes_of(s.inputs[0].cuts[dim]))
    share = ShardedCall.of((2,), strategy, problem.factors, problem.call.outputs)
    named = schema.named([strategy.inputs[0].shard(args[0], (0,)), *args[1:]], {})
    return lambda **changes: LocalCall(schema, share, (0,))(named | changes)
