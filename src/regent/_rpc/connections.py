"""Direct connections between the processes of one host, for actors.

They are Unix sockets in the abstract namespace, so nothing is left on disk, and each end checks
that the other is the same user. A packet is written whole or not at all, so a Ctrl-C cannot
leave half a message. Sending never blocks: what does not fit is left to the one thread that reads.
"""

from __future__ import annotations

import array
import contextlib
import functools
import io
import os
import pickle
import socket
import struct
import threading
import weakref
from collections import deque
from typing import Protocol

from regent._rpc.event_loop import EventLoop
from regent._rpc.message import MemoryFile, Message, Parts, pool, receive

_PACKET_BYTES = 192 << 10
#: Messages that are waiting join a packet until it has this size.
_JOINED_BYTES = 32 << 10
_CREDENTIALS = struct.Struct("3i")
_ONE_DESCRIPTOR = socket.CMSG_SPACE(4)
_Ancillary = list[tuple[int, int, bytes]]


class Connection:
    """It delivers in order, until it is lost."""

    is_lost = False
    traffic = 0

    def send(self, header: tuple[object, ...], message: Message, may_wait: bool = False) -> None:
        """From any thread. It neither blocks nor raises.

        If it `may_wait`, it is left to the reading thread, to go in one packet with those after it.
        """
        raise NotImplementedError


class MessageHandler(Protocol):
    """Called on a reading thread, which it must not block."""

    def on_message(
        self, connection: Connection, header: tuple[object, ...], parts: Parts | OSError
    ) -> None: ...

    def on_disconnect(self, connection: Connection) -> None: ...


class _UnixConnection(Connection):
    def __init__(self, peer: socket.socket, transport: UnixTransport) -> None:
        peer.setblocking(False)
        self.socket = peer
        self._transport, self._loop = transport, transport.loop
        self._lock = threading.RLock()
        self._unsent: deque[tuple[bytes, MemoryFile | None]] = deque()
        self._lent: weakref.WeakValueDictionary[int, MemoryFile] = weakref.WeakValueDictionary()

    def send(self, header: tuple[object, ...], message: Message, may_wait: bool = False) -> None:
        file, loan = message.file, 0
        if file is not None:
            self._lent[loan := file.lend()] = file
        self.traffic += message.nbytes
        packet = pickle.dumps((header, message.contents, loan), pickle.HIGHEST_PROTOCOL)
        self._post(packet, file, may_wait)

    def _post(self, packet: bytes, file: MemoryFile | None = None, may_wait: bool = False) -> None:
        with self._lock:
            if self._unsent or may_wait or not self._write(packet, file):
                if not self._unsent:
                    self._loop.call_soon(self._start_flushing)
                self._unsent.append((packet, file))

    def _start_flushing(self) -> None:
        if not self.is_lost and not self._flush():
            self._loop.flush_later(self.socket.fileno(), self._flush)

    def _write(self, packet: bytes, file: MemoryFile | None) -> bool:
        try:
            if file is None:
                self.socket.send(packet)
            else:
                socket.send_fds(self.socket, [packet], [file.descriptor])
        except BlockingIOError:
            return False
        except ConnectionError:  # The reader finds out, once it has read what the peer sent.
            pass
        except OSError:  # Later messages must not overtake the one that is missing.
            with contextlib.suppress(OSError):
                self.socket.shutdown(socket.SHUT_RDWR)
        return True

    def _flush(self) -> bool:
        with self._lock:
            unsent = self._unsent
            while unsent:
                packet, file = unsent.popleft()
                packets, size = [packet], len(packet)
                while file is None and unsent and unsent[0][1] is None and size < _JOINED_BYTES:
                    packets.append(unsent.popleft()[0])
                    size += len(packets[-1])
                if not self._write(packet := b"".join(packets), file):
                    unsent.appendleft((packet, file))
                    return False
            return True

    def read(self) -> None:
        buffer, handler = self._transport.buffer, self._transport.handler
        try:
            size, extras, _, _ = self.socket.recvmsg_into(
                [buffer], _ONE_DESCRIPTOR, socket.MSG_CMSG_CLOEXEC
            )
        except (BlockingIOError, ConnectionResetError):
            return  # A peer that left some of ours unread still has its own to come.
        if not size:
            self._loop.unwatch(self.socket.fileno())
            self.close()
            return handler.on_disconnect(self)
        packet = io.BytesIO(buffer[:size])
        self.traffic += size
        while packet.tell() < size:
            header, contents, loan = pickle.load(packet)
            if header is None:
                if file := self._lent.pop(loan, None):
                    file.loans.discard(loan)
            elif loan:
                self.traffic += sum(contents)
                handler.on_message(self, header, self._map(extras, contents, loan))
            else:
                handler.on_message(self, header, contents)

    def _map(self, extras: _Ancillary, sizes: list[int], loan: int) -> Parts | OSError:
        descriptors = array.array("i", extras[0][2] if extras else b"")
        if not descriptors:
            return OSError("the receiving process has too many open files")
        release = functools.partial(self._post, pickle.dumps((None, None, loan)))
        try:
            return receive(descriptors[0], sizes, lambda: self._loop.call_soon(release))
        except OSError as error:
            return error
        finally:
            os.close(descriptors[0])

    def close(self) -> None:
        with self._lock:
            self.is_lost = True
            self._transport.connections.discard(self)
            self.socket.close()
            self._unsent.clear()


class UnixTransport:
    """Listens under `name`, and reads all of a process's local connections on one thread."""

    def __init__(self, name: str, handler: MessageHandler) -> None:
        self.loop, self.handler = EventLoop(), handler
        self.buffer = memoryview(bytearray(_PACKET_BYTES))
        self.connections: set[_UnixConnection] = set()
        self._server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._server.bind("\0" + name)
        self._server.listen(socket.SOMAXCONN)
        self.loop.watch(self._server.fileno(), lambda: self._adopt(self._server.accept()[0]))
        self.loop.start("regent-rpc", pool.expire, 1.0)

    def connect(self, name: str) -> Connection:
        """One that is already lost, if nobody listens there."""
        peer = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        try:
            peer.connect("\0" + name)
        except ConnectionError:
            return self._adopt(peer, is_connected=False)
        return self._adopt(peer)

    def _adopt(self, peer: socket.socket, is_connected: bool = True) -> Connection:
        connection = _UnixConnection(peer, self)
        if is_connected and _is_same_user(peer):
            self.connections.add(connection)
            self.loop.watch(peer.fileno(), connection.read)
        else:
            connection.close()
        return connection

    def disown(self) -> None:
        """In a forked child: the parent's peers must see the end when the parent dies."""
        self._server.close()
        for connection in list(self.connections):
            connection.socket.close()


def _is_same_user(peer: socket.socket) -> bool:
    credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(credentials)[1] == os.geteuid())
