"""Python's operators on remote tensors.

They are overridden for two reasons. PyTorch's turn any TypeError into NotImplemented, which
would hide a refused call's message or, for ``plain += remote``, lose the write. And where
no gradient is needed, looking the plan up directly costs half as much as the dispatcher.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch

from regent._common.call_sites import steps
from regent._ir.writes import schema_of
from regent._session.captures import open_captures
from regent._spmd.ambient import here
from regent._tensor import flags
from regent._tensor.activation import MeshMode
from regent._tensor.checks import last_refusal
from regent._tensor.dispatch import grad_enabled, issue_simple, stream
from regent._tensor.plans import OpPlan
from regent._tensor.tensor import RemoteTensor
from regent._torch import Op, dispatch_is_plain, graph_task

aten = torch.ops.aten
Operator = Callable[[Any, Any], Any]

#: Operators that are exactly one ATen call, which autocast leaves alone.
_DIRECT = {
    "add": aten.add.Tensor,
    "sub": aten.sub.Tensor,
    "mul": aten.mul.Tensor,
    "truediv": aten.div.Tensor,
}
_ARITHMETIC = (*_DIRECT, "floordiv", "mod", "pow", "matmul", "and", "or", "xor", "lshift", "rshift")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def _raise_if_refused() -> None:
    """Raise the TypeError that PyTorch swallowed while evaluating the caller's operator."""
    frame = sys._getframe(2)
    if (frame.f_code, frame.f_lasti) in steps(last_refusal.site):
        last_refusal.site = None
        raise last_refusal.kind(last_refusal.message)


def _forward(inherited: Operator, op: Op | None) -> Operator:
    schema = op and schema_of(op)

    def operator(self: Any, other: Any) -> Any:
        if schema and not (self.requires_grad or open_captures) and dispatch_is_plain(MeshMode):
            # These are the keys that `dispatch.run` builds, so it has made the plan, or will.
            a, kind, plan = self._ref, type(other), None
            state = a.storage.state
            ambient = (grad_enabled(), flags.current, here.check_mode, graph_task() < 0, stream())
            key = (schema, None, *ambient, a.spec, state, False)
            if kind is RemoteTensor:
                if not other.requires_grad:
                    b = other._ref
                    plan = state.place.plans.get((*key, b.spec, b.storage.state, False))
                    if type(plan) is OpPlan and plan.simple:
                        return issue_simple(plan, (a.id, b.id), [a.storage, b.storage])
            elif kind is float or (kind is int and -(2**63) <= other < 2**63):
                plan = state.place.plans.get((*key, kind))
                if type(plan) is OpPlan and plan.simple:
                    return issue_simple(plan, (a.id, other), [a.storage])
        result = inherited(self, other)
        if result is NotImplemented:
            _raise_if_refused()
        return result

    return operator


def _reflected(inherited: Operator, forward: Operator) -> Operator:
    def operator(self: Any, other: Any) -> Any:
        if isinstance(other, torch.Tensor):
            _raise_if_refused()  # Python comes here after a refused ``plain += remote``.
            result = forward(other, self)
        else:
            result = inherited(self, other)
        if result is NotImplemented:
            _raise_if_refused()
        return result

    return operator


def operators() -> dict[str, Operator]:
    """The special methods to give `RemoteTensor`, by name."""
    methods = {}
    for stem in (*_ARITHMETIC, *(f"i{stem}" for stem in _ARITHMETIC), *_COMPARISONS):
        if forward := getattr(torch.Tensor, f"__{stem}__", None):
            methods[f"__{stem}__"] = _forward(forward, _DIRECT.get(stem))
            if stem in _ARITHMETIC:
                methods[f"__r{stem}__"] = _reflected(getattr(torch.Tensor, f"__r{stem}__"), forward)
    return methods
