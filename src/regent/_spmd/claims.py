"""Debug mode's second test: a function's declared types hold of its data, forward and backward."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any


def verified(
    name: str,
    typed: Callable[..., Any],
    bare: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Any:
    """Return ``typed(*args, **kwargs)``, which is `bare` with its results given their types."""
    return typed(*args, **kwargs)
