"""Build an object on every rank, and call its methods."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from regent._common.future import Future
from regent._ir.calls import resolve_function
from regent._ir.opaque import OpaqueRef
from regent._ir.schemas import Args, Kwargs
from regent._remote.fetching import fetch_from_shard
from regent._remote.functions import Propagate, function_name, new_ref, run
from regent._tensor.function_calls import Request


def _construct(
    constructor: Callable[..., object] | str, /, *args: object, **kwargs: object
) -> OpaqueRef:
    return OpaqueRef(resolve_function(constructor)(*args, **kwargs))


def _call(ref: OpaqueRef, name: str, /, *args: object, **kwargs: object) -> object:
    return getattr(ref.value, name)(*args, **kwargs)


def takes_owner(rule: Callable[..., object], args: Args, kwargs: Kwargs) -> bool:
    """Whether `rule` wants the object before a call's arguments, as a method would.

    It does if it has one parameter too many for them. If either would fit, its first one's name
    decides.
    """
    try:
        signature = inspect.signature(rule)
    except (TypeError, ValueError):  # PyTorch's built-in functions have none.
        return False

    def fits(*first: object) -> bool:
        try:
            signature.bind(*first, *args, **kwargs)
        except TypeError:
            return False
        return True

    if not fits(None):
        return False
    return not fits() or next(iter(signature.parameters)) in ("self", "module")


class OpaqueObject(OpaqueRef):
    """``constructor(*args, **kwargs)``, built and kept on every rank. It may be a dotted path.

    Attributes that are set on this wrapper stay on the controller. In a remote function it is a
    plain `OpaqueRef`. A call that fails on any rank poisons the object: later ones raise its error.
    """

    __module__ = "regent"

    def __init__(
        self, constructor: Callable[..., object] | str, /, *args: object, **kwargs: object
    ) -> None:
        self._label = function_name(constructor)
        request = Request(self._label, _construct, (constructor, *args), kwargs)
        request.check(differentiable=False)
        self._ticket = new_ref(request)._ticket

    def __repr__(self) -> str:
        return f"{type(self).__name__}(<{self._label} on the workers>)"

    def __reduce__(self) -> tuple[object, ...]:
        return OpaqueRef._from_ticket, (self._ticket,)

    def _request(self, name: str, args: Args, kwargs: Kwargs) -> Request:
        if not isinstance(name, str):
            raise TypeError(f"expected the name of a method, got {name!r}")
        return Request(f"{self._label}.{name}", _call, (self, name, *args), kwargs)

    def call_method(
        self, name: str, /, *args: object, propagate: Propagate | None = None, **kwargs: object
    ) -> Any:
        """Call a method on every rank, and return its result, with remote tensors in it.

        Args:
            propagate: As for `remote`, but not ``"mocked"``. A function takes the method's
                arguments, and may take this object before them. By default the call waits, since
                the result may depend on the state.
        """
        request = self._request(name, args, kwargs)
        if propagate is None:
            request.check(differentiable=False)
            return request.observe(request.place.varying)[0]
        if callable(propagate):
            own = (self,) if takes_owner(propagate, args, kwargs) else ()
            return run(request, lambda _, __, /, *args, **kwargs: propagate(*own, *args, **kwargs))
        if propagate not in ("cached", "inspect"):
            raise ValueError(
                f"propagate must be a function, 'cached', 'inspect' or None; got {propagate!r}"
            )
        return run(request, propagate)

    def call_method_on_shard_and_fetch(
        self, name: str, /, *args: object, shard: Mapping[str, int] | None = None, **kwargs: object
    ) -> Future[Any]:
        """Call a method on one rank alone, and return a future for whatever it returns."""
        return fetch_from_shard(self._request(name, args, kwargs), shard)


def opaque_method(rule: Callable[..., object]) -> Callable[..., Any]:
    """In a subclass of `OpaqueObject`: call the object's method of this name, without waiting.

    The body predicts the result. It runs on the controller, on dataless tensors.
    """

    @functools.wraps(rule)
    def method(self: OpaqueObject, /, *args: object, **kwargs: object) -> object:
        request = self._request(rule.__name__, args, kwargs)
        return run(request, lambda _, __, /, *args, **kwargs: rule(self, *args, **kwargs))

    return method


def remote_method(
    stub: Callable[..., object] | None = None, /, *, propagate: Propagate | None = None
) -> Any:
    """In a subclass of `ControllerRemoteClass`: forward to the method of this name on every rank.

    The body is ignored. `propagate` is as for `OpaqueObject.call_method`.
    """
    if stub is None:
        return functools.partial(remote_method, propagate=propagate)

    @functools.wraps(stub)
    def method(self: OpaqueObject, /, *args: object, **kwargs: object) -> object:
        return self.call_method(stub.__name__, *args, propagate=propagate, **kwargs)

    return method


class ControllerRemoteClass(OpaqueObject):
    """Base of a class that stands for one instance of a worker's class on every rank.

    Pass that class, or its dotted path, and its arguments to ``super().__init__``, and mark
    methods with `remote_method`. Releasing this object destroys the instances.
    """

    __module__ = "regent"
    remote_method = staticmethod(remote_method)


class WorkerRemoteClass:
    """Marks the class that a `ControllerRemoteClass` stands for. Any other class serves too."""

    __module__ = "regent"
