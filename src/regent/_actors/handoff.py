"""Where a worker's streams and its actors leave values for each other."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

from regent._common.future import Future

#: A call's ticket, and a slot. Workers on threads share this table.
Key: TypeAlias = tuple[bytes, int]

_deposits: dict[Key, Future[object]] = {}


def put(key: Key, produce: Callable[[], object]) -> None:
    _deposits.setdefault(key, Future())._complete(produce)


def take(key: Key) -> Any:
    """Wait for a value, and remove it."""
    try:
        return _deposits.setdefault(key, Future()).result()
    finally:
        del _deposits[key]


def discard(key: Key) -> None:
    _deposits.pop(key, None)
