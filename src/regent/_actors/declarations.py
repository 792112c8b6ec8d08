"""How a class says that it is an actor, and which of its methods can be called."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar, overload

F = TypeVar("F", bound=Callable[..., object])
#: A function on dataless tensors, or ``"wait"``.
Propagate: TypeAlias = Callable[..., object] | str | None


class Actor:
    """Base of the classes that `Mesh.spawn` starts, one instance in each process.

    Two methods are optional, and may be async. ``__cleanup__(self, error)`` runs when the actor
    stops, with None or the error that ended it. ``__supervise__(self, failure)`` is given each
    `ActorFailure` of the actors that this one spawned, and returns whether it dealt with it.
    """

    __module__ = "regent"


class EndpointOptions(NamedTuple):
    propagate: Propagate
    explicit_response_port: bool


@overload
def endpoint(method: F, /) -> F: ...
@overload
def endpoint(
    *, propagate: Propagate = ..., explicit_response_port: bool = ...
) -> Callable[[F], F]: ...
def endpoint(
    method: F | None = None, /, *, propagate: Propagate = None, explicit_response_port: bool = False
) -> F | Callable[[F], F]:
    """Let other processes call this method, plain or async, of an `Actor`.

    Args:
        propagate: How `rref` learns what it returns: a function that does the same on dataless
            tensors, or ``"wait"`` to wait for each call and see.
        explicit_response_port: The method gets a `Port` before its other arguments. Its reply is
            the first thing sent there, by it or by whoever it passes the port to.
    """
    if not (propagate is None or propagate == "wait" or callable(propagate)):
        raise ValueError(f"propagate must be a function or 'wait', got {propagate!r}")

    def mark(method: F) -> F:
        if not inspect.isfunction(method):
            raise TypeError(f"@endpoint goes on a plain method, got {method!r}")
        if inspect.isgeneratorfunction(method) or inspect.isasyncgenfunction(method):
            raise TypeError(f"{method.__name__} is a generator. Send its values to a Port instead.")
        if method.__name__.startswith("_"):
            raise ValueError(f"an endpoint's name cannot start with '_', got {method.__name__}")
        vars(method)["_regent_endpoint"] = EndpointOptions(propagate, explicit_response_port)
        return method

    return mark if method is None else mark(method)


def endpoints_of(cls: type) -> dict[str, Any]:
    members = {name: member for base in cls.__mro__[::-1] for name, member in vars(base).items()}
    return {
        name: member
        for name, member in members.items()
        if inspect.isfunction(member) and hasattr(member, "_regent_endpoint")
    }


def is_async(cls: type) -> bool:
    hooks = [getattr(cls, name, None) for name in ("__cleanup__", "__supervise__")]
    return any(map(is_async_function, [*endpoints_of(cls).values(), *filter(None, hooks)]))


def is_async_function(function: Callable[..., object]) -> bool:
    """It sees through a decorator whose plain wrapper returns the coroutine."""
    return inspect.iscoroutinefunction(inspect.unwrap(function, stop=inspect.iscoroutinefunction))


def signature_of(function: Callable[..., object], skip: int) -> inspect.Signature:
    """What a caller has to know of its parameters, which unpickles without the actor's class."""
    parameters = list(inspect.signature(function).parameters.values())
    for _ in range(skip):
        if not parameters or parameters[0].kind > inspect.Parameter.VAR_POSITIONAL:
            wanted = "self and the response port" if skip > 1 else "self"
            raise TypeError(f"{function.__qualname__} has to take {wanted}")
        parameters = parameters[parameters[0].kind < inspect.Parameter.VAR_POSITIONAL :]
    return inspect.Signature(
        [
            p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else ...)
            for p in parameters
        ]
    )


def signatures(cls: type) -> dict[str, inspect.Signature]:
    return {
        name: signature_of(method, 1 + method._regent_endpoint.explicit_response_port)
        for name, method in endpoints_of(cls).items()
    }


def check_arguments(
    name: str, signature: inspect.Signature, args: Sequence[object], kwargs: Mapping[str, object]
) -> None:
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        shown = str(signature).replace("Ellipsis", "...")
        raise TypeError(f"cannot call {name}{shown}: {error}") from None
