"""Run one method of one module inside a context.

A pair of hooks would not do: PyTorch skips the second after Ctrl-C, and both if a wrapper calls
``forward`` itself.
"""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import nn

from regent._tensor.containers import UNPLACED
from regent._torch import calling_module

#: It is given ``[args, kwargs]``, and may replace them. It may give a function for the result.
Context = Callable[[list[object]], AbstractContextManager[Callable[[object], object] | None]]
Method = Callable[..., object]


class _WrappedMethod:
    def __init__(self, module: nn.Module, name: str, own: Method | None, context: Context) -> None:
        """`own` is what the instance had under `name`. If None, each call asks the class."""
        self._module, self._name, self.own, self._context = module, name, own, context
        functools.update_wrapper(self, self._method(), updated=())  # Libraries read its signature.

    def _method(self, caller: nn.Module | None = None) -> Method:
        """`caller` may be a shallow copy of the module, which shares this object."""
        if self.own is not None:
            return self.own
        is_copy = caller is not None and vars(caller).get(self._name) is self
        module = caller if is_copy and type(caller) is type(self._module) else self._module
        owner = type(module)
        found = next(vars(base)[self._name] for base in owner.__mro__ if self._name in vars(base))
        return found.__get__(module, owner) if hasattr(found, "__get__") else found

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        arguments: list[Any] = [args, kwargs]
        method = self._method(calling_module(sys._getframe(1)))
        with self._context(arguments) as finish:
            result = method(*arguments[0], **arguments[1])
            return result if finish is None else finish(result)

    def __deepcopy__(self, memo: dict[Any, object]) -> Method:
        if UNPLACED in memo:
            return copy.deepcopy(self._method(), memo)
        module, own, context = copy.deepcopy((self._module, self.own, self._context), memo)
        return _WrappedMethod(module, self._name, own, context)

    def __reduce__(self) -> tuple[object, ...]:
        """Pickles as the bare method, as the module's tensors pickle as plain ones."""
        return functools.partial, (self._method(),)


def has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def wrap_method(module: nn.Module, name: str, context: Context) -> None:
    is_inherited = name not in vars(module) and hasattr(type(module), name)
    own = None if is_inherited else getattr(module, name)
    vars(module)[name] = _WrappedMethod(module, name, own, context)


def unwrap_methods(module: nn.Module) -> None:
    attributes = vars(module)
    for name in list(attributes):
        while isinstance(attributes.get(name), _WrappedMethod):
            if (own := attributes.pop(name).own) is not None:
                attributes[name] = own
