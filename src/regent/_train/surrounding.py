"""Run one method of one module inside a context.

A pair of hooks would not do: PyTorch skips the second after Ctrl-C.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import nn

Context = Callable[[], AbstractContextManager[Any]]


class _Surrounded:
    def __init__(self, method: Any, context: Context) -> None:
        functools.update_wrapper(self, method, updated=())  # Hugging Face reads the signature.
        self._method, self._context = method, context

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._context():
            return self._method(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> _Surrounded:
        return _Surrounded(copy.deepcopy(self._method, memo), copy.deepcopy(self._context, memo))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as the bare method, as the module's tensors pickle as plain ones."""
        return functools.partial, (self._method,)


def surround(module: nn.Module, name: str, context: Context) -> None:
    vars(module)[name] = _Surrounded(getattr(module, name), context)
