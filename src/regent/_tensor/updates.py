"""The in-place methods that optimizers are made of, past PyTorch's dispatcher.

With no gradient to record, all that the dispatcher adds to them is a new version for the tensor. So
a call whose plan exists is issued directly. Any other goes the usual way, which makes that plan.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from threading import get_ident
from typing import Any

import torch

from regent._common import locking
from regent._ir.writes import schema_of
from regent._session.captures import open_captures
from regent._spmd.ambient import here
from regent._tensor import flags
from regent._tensor.activation import MeshMode
from regent._tensor.dispatch import grad_enabled, stream
from regent._tensor.plans import OpPlan
from regent._tensor.tensor import RemoteTensor
from regent._torch import Op, dispatch_is_plain, graph_task, increment_versions

aten = torch.ops.aten

#: Autocast leaves all of these alone. A call of another overload finds no plan under their keys.
_DIRECT: dict[str, Op] = {
    "add_": aten.add_.Tensor,
    "sub_": aten.sub_.Tensor,
    "mul_": aten.mul_.Tensor,
    "div_": aten.div_.Tensor,
    "lerp_": aten.lerp_.Scalar,
    "addcmul_": aten.addcmul_.default,
    "addcdiv_": aten.addcdiv_.default,
}
_UNNAMED = itertools.repeat(None)


def _issue(schema: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether it could. The key is the one that `dispatch.run` builds."""
    records = grad_enabled()
    key = [schema, None, records, flags.current, here.check_mode, graph_task() < 0, stream()]
    tensors, scalars = [], []
    for name, value in (*zip(_UNNAMED, args), *kwargs.items()):  # noqa: B905
        if name is not None:
            key.append(name)
        if (kind := type(value)) is RemoteTensor:
            ref, requires_grad = value._ref, value.requires_grad
            if (records and requires_grad) or ref.spec.conj or ref.spec.neg:
                return False
            key += (ref.spec, ref.storage.state, requires_grad)
            tensors.append(value)
        elif kind is float or (kind is int and -(2**63) <= value < 2**63):
            key.append(kind)
            scalars.append(value)
        else:
            return False
    plan = args[0]._ref.storage.state.place.plans.get(tuple(key))
    if type(plan) is not OpPlan or plan.known or plan.outputs or args[0].is_inference():
        return False
    plan.issue(tensors, scalars)
    increment_versions(args[:1])
    return True


def _method(inherited: Callable[..., Any], op: Op) -> Callable[..., Any]:
    schema = schema_of(op)

    def method(*args: Any, **kwargs: Any) -> Any:
        is_plain = not (open_captures or args[0]._ref.storage.state.known)
        if is_plain and dispatch_is_plain(MeshMode):
            with locking.lock:
                locking.holder = get_ident()
                is_issued = _issue(schema, args, kwargs)
            if locking.postponed:
                locking.catch_up()
            if is_issued:
                return args[0]
        return inherited(*args, **kwargs)

    method.__name__, method.__doc__ = inherited.__name__, inherited.__doc__
    return method


def methods() -> dict[str, Callable[..., Any]]:
    """The methods to give `RemoteTensor`, by name."""
    return {name: _method(getattr(torch.Tensor, name), op) for name, op in _DIRECT.items()}
