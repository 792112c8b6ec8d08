"""Framed messages over a Unix socket, between an agent and the other processes of its host.

ZeroMQ passes each message through a background thread at both ends, and each such hop would add a
quarter to a fetch's latency.
"""

from __future__ import annotations

import socket
import struct
import threading
from collections import deque

_HEADER = struct.Struct("<Q")
_CHUNK = 1 << 16


class Channel:
    """Blocks if its socket does. If not, `send` leaves what does not fit for `flush`."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._unsent: deque[bytes | memoryview] = deque()
        self._received = bytearray()
        self._send_lock = threading.Lock()

    def send(self, frame: bytes) -> bool:
        """Returns whether everything has been written."""
        header = _HEADER.pack(len(frame))
        with self._send_lock:
            if len(frame) < _CHUNK:
                self._unsent.append(header + frame)
            else:
                self._unsent += (header, frame)
            return self.flush()

    def flush(self) -> bool:
        unsent = self._unsent
        try:
            while unsent:
                written = self.socket.send(unsent[0], socket.MSG_NOSIGNAL)
                if written == len(unsent[0]):
                    unsent.popleft()
                else:
                    unsent[0] = memoryview(unsent[0])[written:]
        except BlockingIOError:
            return False
        except ConnectionError:  # The reading side finds out by itself.
            unsent.clear()
        return True

    def receive(self, flags: int = 0) -> list[bytes]:
        """Read once, and return the frames that this completes. Raises `EOFError` at the end."""
        try:
            data = self.socket.recv(_CHUNK if len(self._received) < _CHUNK else 16 * _CHUNK, flags)
        except BlockingIOError:
            return []
        except ConnectionError:
            data = b""
        if not data:
            raise EOFError
        buffer, frames = self._received, []
        if not buffer and data[: _HEADER.size] == _HEADER.pack(max(len(data) - _HEADER.size, 0)):
            return [data[_HEADER.size :]]
        buffer += data
        while len(buffer) >= _HEADER.size:
            end = _HEADER.size + _HEADER.unpack_from(buffer)[0]
            if len(buffer) < end:
                break
            frames.append(bytes(memoryview(buffer)[_HEADER.size : end]))
            del buffer[:end]
        return frames
