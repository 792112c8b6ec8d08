"""What the tests of the layers' rules share."""

import torch

from regent._ir import layout
from regent._ir.specs import Spec
from regent._ir.writes import schema_of
from regent._sharding.rule import Call, find
from tests.sweeps.rules import record
from tests.sweeps.validator import validate

aten = torch.ops.aten


def randn(*shape, dtype=torch.float64):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).to(dtype).requires_grad_()


def splits(names, function, *args, **kwargs):
    """Validate the named operators as `function` and its backward call them.

    Returns, for each name, the dimensions of its first operand that some option splits.
    """
    found = {}
    for op, given, named in record(function, *args, **kwargs):
        if (name := schema_of(op).name) in names:
            verdict = validate(op, given, named, meshes=[(3,), (2, 2)])
            assert verdict.kind == "rule", name
            cuts = [pair for s in verdict.strategies for pair in enumerate(s.inputs[0].cuts)]
            found[name] = {dim for dim, cut in cuts if layout.axes_of(cut)}
    return [found[name] for name in names]


def both(name):
    return [name, f"{name}_backward"]


def factors_of(op, args, outputs):
    """The rule's answer for `op`, and the call's arguments by name."""
    schema = schema_of(op)
    named = schema.named(args, {})
    specs = {k: Spec.of(v) if isinstance(v, torch.Tensor) else v for k, v in named.items()}
    return find(schema)(
        Call(schema, specs, [Spec.of(t) if isinstance(t, torch.Tensor) else None for t in outputs])
    ), named
