"""Refuse a call whose tensors cannot be used together, naming every offender at once."""

from __future__ import annotations

import threading
from collections.abc import Collection, Sequence
from typing import NoReturn

import torch

from regent._common.call_sites import Site, full_site, user_line
from regent._common.errors import (
    BorrowedError,
    BorrowedWriteError,
    DroppedError,
    OperandError,
    PlainTensorError,
    ReadOnlyError,
    RequiresGradError,
    WrongMeshError,
    WrongStreamError,
    WrongViewError,
)
from regent._common.gpus import ACCELERATOR
from regent._ir.axis_types import View
from regent._tensor import streams
from regent._tensor.pending import settle
from regent._tensor.places import Access, Place
from regent._tensor.tensor import WrapperTensor, place_of, state_of
from regent._torch import base_of, in_backward

Named = Sequence[tuple[str, torch.Tensor]]
#: The kind of error, and the rest of a sentence about the operand.
Problem = tuple[type[OperandError], str]


class _LastRefusal(threading.local):
    """PyTorch's operators turn any TypeError into NotImplemented. Ours is recovered from here."""

    kind = OperandError
    message = ""
    site: Site = None


last_refusal = _LastRefusal()


def first_place(operands: Named) -> Place | None:
    remote = (tensor for _, tensor in operands if isinstance(tensor, WrapperTensor))
    return next((place_of(tensor) for tensor in remote), None)


def check_call(
    name: str,
    operands: Named,
    place: Place,
    written: Collection[int] = (),
    differentiable: bool = True,
    per_rank: bool = False,
    any_view: Collection[int] = (),
    mixable: Collection[int] = (),
) -> None:
    """Also brings pending operands up to date.

    With `per_rank`, global ones are refused, except at the positions in `any_view`. Plain
    ones may be written or need a gradient only at the positions in `mixable`.
    """
    problems = []
    remote = [tensor for _, tensor in operands if isinstance(tensor, WrapperTensor)]
    per_rank = per_rank or any(state_of(t).view is View.PER_RANK for t in remote)
    for index, (_, tensor) in enumerate(operands):
        needs_grad = tensor.requires_grad and torch.is_grad_enabled()
        if isinstance(tensor, WrapperTensor):
            found = _remote_problem(tensor, place, needs_grad and not differentiable)
            found = found or _borrow_problem(tensor, index in written)
            found = found or _view_problem(
                tensor, index in written, per_rank and index not in any_view
            )
        else:
            is_bound = index not in mixable
            found = _plain_problem(tensor, is_bound and index in written, is_bound and needs_grad)
        if found:
            problems.append((index, *found))
    if problems:
        _refuse(name, operands, problems)
    place.route.check()
    for tensor in remote:
        settle(tensor)


def _borrow_problem(tensor: WrapperTensor, written: bool) -> Problem | None:
    storage = tensor._ref.storage
    if storage.state.access is None or (storage.state.access is Access.SHARED and not written):
        return None
    where = f"during the borrow at\n    {user_line(storage.borrows[-1])}\n    Drop that first"
    if storage.state.access is Access.LENT:
        return BorrowedError, f"belongs to another stream {where}."
    return BorrowedWriteError, f"cannot be written {where}, or borrow with mutable=True."


def _view_problem(tensor: WrapperTensor, written: bool, per_rank: bool) -> Problem | None:
    state = state_of(tensor)
    if per_rank and state.view is View.GLOBAL:
        return WrongViewError, (
            "is a global tensor in a per-rank call. Take its shards with to_local(), or make the "
            "others global with from_local(). A remote function also takes as_dtensor(tensor)."
        )
    if written and state.read_only:
        return ReadOnlyError, f"{state.read_only}, so a write to it would be lost. Clone it first."
    return None


def _remote_problem(tensor: WrapperTensor, place: Place, loses_grad: bool) -> Problem | None:
    state = state_of(tensor)
    if state.dropped_at is not None:
        where = user_line(state.dropped_at)
        return DroppedError, f"was dropped at\n    {where}\n    Drop it later, or recompute it."
    wanted = place.stream if in_backward() else streams.active.get()
    if state.place.stream is not wanted:
        return WrongStreamError, (
            f"belongs to {state.place.stream}, and the call runs on {wanted}. Activate its stream, "
            "or lend it with stream.borrow(tensor)."
        )
    if state.place is not place and state.place is not place.on_stream(wanted):
        twin = "another " if repr(state.place) == repr(place) else ""
        return WrongMeshError, (
            f"is on {twin}{state.place}, and the call runs on {place}. Move it with to_mesh()."
        )
    if loses_grad:
        return RequiresGradError, (
            "needs a gradient, and this call has no backward. Detach it, call under "
            "torch.no_grad(), or use regent.remote_autograd_function."
        )
    return None


def is_parameter(tensor: torch.Tensor) -> bool:
    """Whether it is one, or a view of one."""
    return isinstance(base_of(tensor), torch.nn.Parameter)


def _plain_problem(tensor: torch.Tensor, written: bool, needs_grad: bool) -> Problem | None:
    remedy = "Create it under mesh.activate()"
    if needs_grad and is_parameter(tensor):
        why = (
            "that is a parameter. Place its module with regent.parallelize(module, mesh) or, for "
            "one on each rank, create it under mesh.activate()."
        )
    elif written:
        why = f"that the call would write to. {remedy}, or fetch the other values with inspect()."
    elif needs_grad:
        why = f"that needs a gradient. {remedy}, or detach it."
    elif tensor.is_meta or type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        why = f"with no data of its own to send. {remedy}."
    else:
        return None
    return PlainTensorError, f"is a controller's tensor {why}"


def _refuse(
    name: str, operands: Named, problems: Sequence[tuple[int, type[OperandError], str]]
) -> NoReturn:
    labels = {index: f" <{kind._label}>" for index, kind, _ in problems}
    shown = ", ".join(
        f"{argument}={str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
        f"{labels.get(index, '')}"
        for index, (argument, tensor) in enumerate(operands)
        if index < 8 or index in labels
    )
    reasons = (f"  {operands[index][0]}{labels[index]} {why}" for index, _, why in problems)
    raise refusal(problems[0][1], "\n".join((f"cannot run {name}({shown})", *reasons)))


def refusal(kind: type[OperandError], message: str) -> OperandError:
    """An error that also reaches a script which wrote the call as a Python operator."""
    last_refusal.kind, last_refusal.message, last_refusal.site = kind, message, full_site()
    return kind(message)


def require_gpus(place: Place) -> None:
    if not place.has_gpus:
        raise RuntimeError(
            f"the workers of {place} have no GPUs. Keep the tensor on the CPU, or start the mesh "
            f"with device={ACCELERATOR.type!r} on a machine that has one for each worker."
        )
