"""A `torch.distributed.Store` whose entries another process keeps."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, Self

import torch.distributed as dist

from regent._actors.call_queues import PendingCall, service
from regent._actors.node import Address
from regent._actors.stores import STORES
from regent._common.errors import RegentError
from regent._rpc.connections import Connection

_LOOK_SECONDS = 0.25
#: C++ holds only its own half of a store, which is useless without the Python half.
_open: set[RemoteStore] = set()


class RemoteStore(dist.Store):
    """The table called `name` in the process at `address`. It stays alive until `close`.

    Its calls raise `DistStoreError` on a timeout, once that process has died, and when
    `gives_up`, which a waiting call asks now and then, returns true.
    """

    def __init__(
        self,
        address: Address,
        name: str,
        timeout: timedelta = timedelta(minutes=5),
        gives_up: Callable[[], bool] = bool,
    ) -> None:
        super().__init__()
        self.name = name
        self._client, self._gives_up = service(address, STORES), gives_up
        self._connection: Connection | None = None
        self.set_timeout(timeout)
        _open.add(self)

    def close(self) -> None:
        """Call it when no communicator needs the store. Its entries stay until a ``free``."""
        _open.discard(self)

    def post(self, method: str, *args: object) -> PendingCall:
        """Make a request of the service, without waiting."""
        return self._client.ask(method, self.name, *args)

    def request(self, method: str, *args: object, timeout: timedelta | None = None) -> Any:
        if self._connection and self._connection.is_lost:  # A replacement has none of the entries.
            raise dist.DistStoreError("the process that served the store is gone")
        limit = self.timeout if timeout is None else timeout  # type: ignore[attr-defined, unused-ignore]
        seconds = limit.total_seconds() or math.inf
        call, deadline = self.post(method, *args), time.monotonic() + seconds
        self._connection = call.connection
        while not call._settles(min(_LOOK_SECONDS, deadline - time.monotonic())):
            if (is_late := time.monotonic() >= deadline) or self._gives_up():
                self.post("cancel", call.id)
                what = f"timed out after {seconds:g} s" if is_late else "was interrupted"
                wanted = f"the keys {args[0]}" if method in ("get", "wait") else method
                raise dist.DistStoreError(f"the wait for {wanted} {what}")
        try:
            return call.result()
        except (RegentError, OSError) as error:
            raise dist.DistStoreError(f"the store failed: {error}") from None

    def set(self, key: str, value: str | bytes) -> None:
        self.request("set", key, _bytes(value))

    def get(self, key: str) -> bytes:
        return self.multi_get([key])[0]

    def multi_get(self, keys: Sequence[str]) -> list[bytes]:
        return self.request("get", list(keys))

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        self.request("wait", list(keys), timeout=timeout)

    def check(self, keys: Sequence[str]) -> bool:
        return self.request("check", list(keys))

    def add(self, key: str, value: int) -> int:
        return self.request("add", key, value)

    def append(self, key: str, value: str | bytes) -> None:
        self.request("append", key, _bytes(value))

    def compare_set(self, key: str, expected: str | bytes, desired: str | bytes) -> bytes:
        return self.request("compare_set", key, _bytes(expected), _bytes(desired))

    def delete_key(self, key: str) -> bool:
        return self.request("delete_key", key)

    def num_keys(self) -> int:
        return self.request("num_keys")

    def clone(self) -> Self:
        """A waiting call holds up no other, so threads can share one."""
        return self

    # C++ looks these two up by its own names.
    deleteKey = delete_key
    getNumKeys = num_keys


def _bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(value)
