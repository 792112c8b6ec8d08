"""Remote functions, and the four ways to learn what one returns without waiting for it."""

from __future__ import annotations

import dis
import functools
import hashlib
import itertools
import types
from collections.abc import Callable
from typing import Any, Literal, TypeAlias, overload

import torch

from regent._ir.calls import Signature, resolve_function
from regent._ir.opaque import OpaqueRef
from regent._ir.outputs import fresh
from regent._ir.specs import CPU, Spec
from regent._rpc import payload
from regent._session import captures
from regent._tensor.dry_runs import aliasing, predict
from regent._tensor.function_calls import ONE_TENSOR, Request
from regent._tensor.plans import remember
from regent._tensor.tensor import WrapperTensor, ref_of
from regent._torch import tree_leaves

Propagate: TypeAlias = Callable[..., object] | Literal["cached", "inspect", "mocked"]

_NO_RESULT = payload.split_tensors(None)[0]
_TICKET = Spec((1,), None, torch.uint8, CPU)


def function_name(function: object) -> str:
    if isinstance(function, str):
        if not all(part.isidentifier() for part in function.replace(":", ".", 1).split(".")):
            raise ValueError(f"{function!r} is not a dotted path such as 'package.module.function'")
        return function
    if not callable(function):
        raise TypeError(f"expected a callable or a dotted path, got {type(function).__name__}")
    return str(getattr(function, "__name__", type(function).__name__))


class Remote:
    """What `remote` returns. Calling it runs `function` on every rank."""

    def __init__(self, function: Callable[..., object] | str, propagate: Propagate) -> None:
        self._name = function_name(function)
        if not (callable(propagate) or propagate in ("cached", "inspect", "mocked")):
            raise ValueError(
                f"propagate must be a function, 'cached', 'inspect' or 'mocked'; got {propagate!r}"
            )
        if callable(function):
            functools.update_wrapper(self, function, updated=())
        self.function = function
        self._propagate = propagate

    def __reduce__(self) -> tuple[object, ...]:
        """On a worker it is the function itself, so remote functions can call each other."""
        return resolve_function, (self.function,)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """In a class, it binds if the function would."""
        binds = instance is not None and isinstance(self.function, types.FunctionType)
        return types.MethodType(self, instance) if binds else self

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        return run(Request(self._name, self.function, args, kwargs), self._propagate)


def run(request: Request, propagate: Propagate, optional_tensors: bool = False) -> Any:
    """With `optional_tensors`, a cached call's None is trusted to stay None, as a shape is."""
    if propagate == "inspect":
        return request.send(Signature((), ()), _NO_RESULT, request.place.varying)
    if propagate == "cached":
        return _call_cached(request, optional_tensors)
    signature, skeleton = predict(request, propagate)
    loses_grad = signature.writes or any(
        o.spec.dtype.is_floating_point or o.spec.dtype.is_complex for o in signature.outputs
    )
    request.check(signature.writes, differentiable=not loses_grad)
    return request.send(signature, skeleton, request.place.varying)


def new_ref(request: Request) -> OpaqueRef:
    """Queue a call that returns one new `OpaqueRef`."""
    signature = Signature((fresh(_TICKET, len(request.tensors)),), (), paths=())
    ticket = request.send(signature, ONE_TENSOR, request.place.varying)
    request.place.session.engine.made_object(ticket, request)
    return OpaqueRef._from_ticket(ticket)


@overload
def remote(function: Callable[..., object] | str, *, propagate: Propagate = ...) -> Remote: ...
@overload
def remote(*, propagate: Propagate = ...) -> Callable[[Callable[..., object]], Remote]: ...
def remote(function: Any = None, *, propagate: Propagate = "cached") -> object:
    """Wrap a callable, or its dotted import path, to run on every rank. Also a decorator.

    Inside, tensors are plain, a mesh has ``rank(dim)``, ``size(dim)`` and ``dims``, and a
    `Mesh.process_group` handle is a `torch.distributed` group. A global tensor that is marked
    with `as_dtensor` is a DTensor, and a DTensor that it returns becomes a global tensor.

    Args:
        propagate: How the controller learns what the call returns and writes.
            ``"cached"``: the first call with such arguments waits to see. Later ones do not, if
            the result is all tensors or the function has no ``return`` of a value.
            ``"inspect"``: it returns None and writes nothing.
            ``"mocked"``: run the function itself on dataless tensors.
            A function: run that on dataless tensors.
    """
    if function is None:
        return functools.partial(Remote, propagate=propagate)
    return Remote(function, propagate)


def _call_cached(request: Request, optional_tensors: bool) -> object:
    """The first call is the trial, and the real thing too, so no side effect happens twice."""
    place = request.place
    tensors: list[Any] = request.tensors
    request.check(differentiable=False)
    key = (
        hashlib.blake2b(request.payload).digest(),
        tuple((Spec.of(t), isinstance(t, WrapperTensor), t.requires_grad) for t in tensors),
        tuple(aliasing(tensors)),
        tuple((group._place.grid, group._axes) for group in request.groups),
        request.flags,
        request.autocast,
        # What a function returns may depend on the state of the objects that it is given.
        tuple(ref_of(tensors[at]).id for at in request.residents),
    )
    signature, is_predictable = place.plans.get(key, (None, False))
    capture = captures.holding()
    if signature is not None and (is_predictable or capture):
        return request.send(signature, signature.skeleton, place.varying)
    if capture:  # Nothing can be tried there, so it has to tell by itself.
        if request.residents:
            capture.refuse(
                f"needs an object on the workers to learn what {request.name} returns",
                "Give it a function that predicts that, or call it once before in the same way.",
            )
        if request.dtensors:
            capture.refuse(
                f"needs the workers to learn what {request.name} does with DTensors",
                "Call it once before in the same way.",
            )
        return request.send(*predict(request, "mocked"), place.varying)
    result, signature = request.observe(place.varying)
    # A plain value may depend on the data, so a call that returns one waits every time.
    is_remote = all(leaf is None or _stays_remote(leaf) for leaf in tree_leaves(result))
    if is_remote and place.plans.get(key) != (signature, False):
        is_predictable = _is_predictable(request.function, result, optional_tensors)
        remember(place, key, (signature, is_predictable))
    return result


def _is_predictable(function: object, result: object, optional_tensors: bool) -> bool:
    """Whether the script may go on without waiting for a later call's result.

    A tensor that turns out otherwise raises when it is read. But the script acts at once on None,
    or on an empty list, which the data may have decided. With `optional_tensors`, they only mark
    where there is no tensor.
    """
    if result is None:
        function = function.__func__ if isinstance(function, types.MethodType) else function
        return isinstance(function, types.FunctionType) and _returns_nothing(function.__code__)
    if optional_tensors:
        return any(map(_stays_remote, tree_leaves(result)))
    return all(map(_stays_remote, tree_leaves(result, is_leaf=lambda x: not tree_leaves(x))))


def _stays_remote(value: object) -> bool:
    return isinstance(value, torch.Tensor | OpaqueRef)


_LOADS_CONSTANT = ("LOAD_CONST", "LOAD_COMMON_CONSTANT")


@functools.lru_cache(maxsize=1024)
def _returns_nothing(code: types.CodeType) -> bool:
    """Whether every ``return`` in it is of the constant None."""
    for before, step in itertools.pairwise(dis.get_instructions(code)):
        if step.opname == "RETURN_CONST" and step.argval is not None:
            return False
        loads_none = before.opname in _LOADS_CONSTANT and before.argval is None
        if step.opname == "RETURN_VALUE" and (step.is_jump_target or not loads_none):
            return False
    return True
