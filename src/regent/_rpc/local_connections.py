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
import logging
import os
import pickle
import select
import socket
import struct
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

from regent._rpc import buffers as cargoes
from regent._rpc.buffers import Cargo, File, Parts

_PACKET_BYTES = 192 << 10
#: Messages that are waiting join a packet until it has this size.
_JOINED_BYTES = 32 << 10
_CREDENTIALS = struct.Struct("3i")
_ONE_DESCRIPTOR = socket.CMSG_SPACE(4)

_log = logging.getLogger("regent")


class Wire:
    """A connection that delivers in order, until it is lost."""

    def __init__(self) -> None:
        self.is_lost = False
        self.traffic = 0

    def send(self, header: tuple[Any, ...], cargo: Cargo, may_wait: bool = False) -> None:
        """From any thread. It neither blocks nor raises.

        If it `may_wait`, it is left to the reading thread, to go in one packet with those after it.
        """
        raise NotImplementedError


class Listener(Protocol):
    """Called on a reading thread, which it must not block."""

    def heard(self, wire: Wire, header: tuple[Any, ...], parts: Parts | OSError) -> None: ...

    def lost(self, wire: Wire) -> None: ...


class Chores:
    """Work for a thread that polls `descriptor`. It takes no lock, so finalizers may add to it."""

    def __init__(self) -> None:
        self._chores: deque[Callable[[], object]] = deque()
        self.descriptor = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)

    def add(self, chore: Callable[[], object]) -> None:
        self._chores.append(chore)
        os.eventfd_write(self.descriptor, 1)

    def run(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self.descriptor)
        while self._chores:
            guarded(self._chores.popleft())


def guarded(action: Callable[[], object]) -> None:
    """A reading thread outlives any fault, because every wait in the process depends on it."""
    try:
        action()
    except Exception:
        _log.exception("a fault in Regent")


def _is_same_user(connection: socket.socket) -> bool:
    peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(peer)[1] == os.geteuid())


class _NearWire(Wire):
    def __init__(self, connection: socket.socket, board: Switchboard) -> None:
        super().__init__()
        connection.setblocking(False)
        self.socket = connection
        self._board = board
        self._lock = threading.RLock()
        self._unsent: deque[tuple[bytes, File | None]] = deque()
        self._lent: weakref.WeakValueDictionary[int, File] = weakref.WeakValueDictionary()

    def send(self, header: tuple[Any, ...], cargo: Cargo, may_wait: bool = False) -> None:
        file, loan = cargo.file, 0
        if file is not None:
            self._lent[loan := file.lend()] = file
        self.traffic += cargo.nbytes
        packet = pickle.dumps((header, cargo.contents, loan), pickle.HIGHEST_PROTOCOL)
        self._post(packet, file, may_wait)

    def _post(self, packet: bytes, file: File | None = None, may_wait: bool = False) -> None:
        with self._lock:
            if self._unsent or may_wait or not self._write(packet, file):
                if not self._unsent:
                    self._board.chores.add(functools.partial(self._board.flush, self))
                self._unsent.append((packet, file))

    def _write(self, packet: bytes, file: File | None) -> bool:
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

    def flush(self) -> bool:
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

    def read(self, buffer: memoryview, listener: Listener) -> None:
        try:
            size, extras, _, _ = self.socket.recvmsg_into(
                [buffer], _ONE_DESCRIPTOR, socket.MSG_CMSG_CLOEXEC
            )
        except BlockingIOError:
            return
        except ConnectionResetError:  # It left some of ours unread. Its own are still to come.
            return
        if not size:
            return self._board.hang_up(self)
        packet = io.BytesIO(buffer[:size])
        self.traffic += size
        while packet.tell() < size:
            header, contents, loan = pickle.load(packet)
            if header is None:
                if file := self._lent.pop(loan, None):
                    file.loans.discard(loan)
            elif loan:
                self.traffic += sum(contents)
                listener.heard(self, header, self._open(extras, contents, loan))
            else:
                listener.heard(self, header, contents)

    def _open(self, extras: list[Any], sizes: list[int], loan: int) -> Parts | OSError:
        descriptors = array.array("i", extras[0][2] if extras else b"")
        if not descriptors:
            return OSError("the receiving process has too many open files")
        release = functools.partial(self._post, pickle.dumps((None, None, loan)))
        try:
            return cargoes.receive(descriptors[0], sizes, lambda: self._board.chores.add(release))
        except OSError as error:
            return error
        finally:
            os.close(descriptors[0])

    def close(self) -> None:
        with self._lock:
            self.is_lost = True
            self.socket.close()
            self._unsent.clear()


class Switchboard:
    """Listens under `name`, and reads all of a process's wires on one thread."""

    def __init__(self, name: str, listener: Listener) -> None:
        self.chores = Chores()
        self._listener = listener
        self._server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._server.bind("\0" + name)
        self._server.listen(socket.SOMAXCONN)
        self._wires: dict[int, _NearWire] = {}
        self._poller = select.epoll()
        for source in (self._server.fileno(), self.chores.descriptor):
            self._poller.register(source, select.EPOLLIN)
        threading.Thread(target=self._run, name="regent-switchboard", daemon=True).start()

    def connect(self, name: str) -> Wire:
        """One that is already lost, if nobody listens there."""
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        try:
            connection.connect("\0" + name)
        except ConnectionError:
            return self._adopt(connection, False)
        return self._adopt(connection, _is_same_user(connection))

    def _adopt(self, connection: socket.socket, is_welcome: bool) -> Wire:
        wire = _NearWire(connection, self)
        if is_welcome:
            self._wires[connection.fileno()] = wire
            self._poller.register(connection, select.EPOLLIN)
        else:
            wire.close()
        return wire

    def flush(self, wire: _NearWire) -> None:
        if not wire.is_lost:
            self._poller.modify(wire.socket, select.EPOLLIN | select.EPOLLOUT * (not wire.flush()))

    def hang_up(self, wire: _NearWire) -> None:
        self._poller.unregister(wire.socket)
        del self._wires[wire.socket.fileno()]
        wire.close()
        self._listener.lost(wire)

    def _run(self) -> None:
        buffer, due = memoryview(bytearray(_PACKET_BYTES)), 0.0
        while True:
            for source, events in self._poller.poll(1.0):
                try:
                    self._serve(source, events, buffer)
                except Exception:
                    _log.exception("a fault in Regent")
            if time.monotonic() > due:
                cargoes.pool.expire()
                due = time.monotonic() + 0.5

    def _serve(self, source: int, events: int, buffer: memoryview) -> None:
        if wire := self._wires.get(source):
            if events & select.EPOLLOUT:
                self.flush(wire)
            if events != select.EPOLLOUT:
                wire.read(buffer, self._listener)
        elif source == self.chores.descriptor:
            self.chores.run()
        elif source == self._server.fileno():
            connection = self._server.accept()[0]
            self._adopt(connection, _is_same_user(connection))

    def disown(self) -> None:
        """In a forked child: the parent's peers must see the end when the parent dies."""
        self._server.close()
        for wire in list(self._wires.values()):
            wire.socket.close()
