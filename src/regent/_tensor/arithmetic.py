"""Python's operators on remote tensors.

They are overridden for two reasons. PyTorch's turn any TypeError into NotImplemented, which
would hide a refused call's message or, for ``plain += remote``, lose the write. And where
no gradient is needed, looking the plan up directly costs half as much as the dispatcher.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from regent._common.call_sites import steps
from regent._ir.writes import schema_of
from regent._session.captures import open_captures
from regent._tensor.checks import last_refusal
from regent._tensor.dispatch import issue_simple, plan_key
from regent._tensor.operators import FactoryMode
from regent._tensor.plans import OpPlan
from regent._tensor.tensor import WrapperTensor
from regent._torch import Op, dispatch_is_plain

Operator: TypeAlias = Callable[[WrapperTensor, Any], object]


def _raise_if_refused() -> None:
    """Raise the TypeError that PyTorch swallowed while evaluating the caller's operator."""
    frame = sys._getframe(2)
    if (frame.f_code, frame.f_lasti) in steps(last_refusal.site):
        last_refusal.site = None
        raise last_refusal.kind(last_refusal.message)


def is_int64(value: object) -> bool:
    return type(value) is int and -(2**63) <= value < 2**63


def operator(name: str, op: Op | None = None) -> Operator:
    """``__name__``. With `op`, it is exactly one call of that, which autocast leaves alone."""
    inherited, schema = getattr(torch.Tensor, f"__{name}__"), op and schema_of(op)

    def method(self: WrapperTensor, other: Any) -> object:
        if schema and not (self.requires_grad or open_captures) and dispatch_is_plain(FactoryMode):
            # As `describe` would, whose loop makes the whole call a third slower.
            a, kind = self._ref, type(other)
            state = a.storage.state
            if kind is type(self):
                if not other.requires_grad:
                    b = other._ref
                    described = a.spec, state, False, b.spec, b.storage.state, False
                    plan = state.place.plans.get(plan_key(schema, described))
                    if type(plan) is OpPlan and plan.simple:
                        return issue_simple(plan, (a.id, b.id), [a.storage, b.storage])
            elif kind is float or is_int64(other):
                plan = state.place.plans.get(plan_key(schema, (a.spec, state, False, kind)))
                if type(plan) is OpPlan and plan.simple:
                    return issue_simple(plan, (a.id, other), [a.storage])
        result = inherited(self, other)
        if result is NotImplemented:
            _raise_if_refused()
        return result

    return method


def reflected(name: str) -> Operator:
    """``__rname__``."""
    forward, inherited = getattr(torch.Tensor, f"__{name}__"), getattr(torch.Tensor, f"__r{name}__")

    def method(self: WrapperTensor, other: object) -> object:
        if isinstance(other, torch.Tensor):
            _raise_if_refused()  # Python comes here after a refused ``plain += remote``.
            result = forward(other, self)
        else:
            result = inherited(self, other)
        if result is NotImplemented:
            _raise_if_refused()
        return result

    return method


def operators(name: str, op: Op | None = None) -> tuple[Operator, Operator, Operator]:
    """The forward, the reflected and the in-place form."""
    return operator(name, op), reflected(name), operator(f"i{name}")
