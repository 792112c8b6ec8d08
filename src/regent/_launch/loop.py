"""An agent's one thread waits here for all its descriptors."""

from __future__ import annotations

import select
from collections.abc import Callable

from regent._rpc.channels import Channel


class Loop:
    def __init__(self) -> None:
        self._poller = select.poll()
        self._readers: dict[int, Callable[[], None]] = {}
        #: Channels with data that did not fit, by descriptor.
        self._choked: dict[int, Channel] = {}

    def watch(self, source: int, reader: Callable[[], None]) -> None:
        self._readers[source] = reader
        self._poller.register(source, select.POLLIN)

    def unwatch(self, source: int) -> None:
        del self._readers[source]
        self._choked.pop(source, None)
        self._poller.unregister(source)

    def relay(self, channel: Channel | None, frame: bytes) -> None:
        """Send without blocking."""
        if channel is not None and channel.socket.fileno() >= 0 and not channel.send(frame):
            self._choked[channel.socket.fileno()] = channel
            self._poller.modify(channel.socket, select.POLLIN | select.POLLOUT)

    def turn(self, seconds: float) -> None:
        for source, events in self._poller.poll(seconds * 1000):
            if source in self._choked and self._choked[source].flush():
                self._poller.modify(self._choked.pop(source).socket, select.POLLIN)
            if events != select.POLLOUT and (reader := self._readers.get(source)):
                reader()
