"""A process that imports torch once, and forks a worker's producers from that image.

A pipe resumes with new producers, which would otherwise each take as long as that import. The
server runs none of the user's code, and lives only while some producer of its does. It forks a
subreaper for each, and tells the worker how that ended.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
from typing import NoReturn

from regent._common import notices
from regent._common.interpreters import command_line, fork_by_default, import_quickly
from regent._worker import subreaper

_POLL_MILLISECONDS = 100
#: Reentrant, because a finalizer may release a server.
_lock = threading.RLock()
#: The latest server, and what a new interpreter would have inherited when it started.
_latest: dict[object, ProducerServer] = {}
os.register_at_fork(after_in_child=_latest.clear)


class ProducerServer:
    """The worker's end. Get one from `start_producer`."""

    def __init__(self) -> None:
        self._users: set[object] = set()
        self._is_closed = False
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs, notices.blocked():
            # In a session of its own: a signal to the worker's group must not end the subreapers.
            self._process = subprocess.Popen(
                command_line(__name__, theirs.fileno(), os.getpid()),
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                env=os.environ | {"PYTHONUNBUFFERED": "1"},
            )

    def _admits(self, user: object) -> bool:
        self._users.add(user)  # First, so that a finalizer cannot close it after the test.
        return not self._is_closed and self._process.poll() is None

    def release(self, user: object) -> None:
        """After the last user's, it ends as soon as its subreapers have."""
        with _lock:
            self._users.discard(user)
            if not self._users and not self._is_closed:
                self._is_closed = True
                with self._control, contextlib.suppress(OSError):
                    self._control.shutdown(socket.SHUT_WR)  # A fork of the worker may hold it too.

    def wait_if_closed(self) -> int:
        """Its exit status, or zero if it goes on."""
        return self._process.wait() if self._is_closed else self._process.poll() or 0


def start_producer(
    user: object, lifeline: socket.socket, data: socket.socket, capacity: int, scratch: str
) -> ProducerServer:
    """Ask for a subreaper and its producer, on those sockets. `user` has to release the server."""
    inherited = tuple(os.environ.items()), tuple(sys.path), os.stat(".").st_ino
    with _lock:
        if (server := _latest.get(inherited)) is None or not server._admits(user):
            if server is not None:
                server.release(user)
            _latest.clear()
            server = _latest[inherited] = ProducerServer()
            server._admits(user)
        request, descriptors = pickle.dumps((capacity, scratch)), [lifeline.fileno(), data.fileno()]
        with contextlib.suppress(BrokenPipeError):  # The sockets close, which tells of its death.
            socket.send_fds(server._control, [request], descriptors)
    return server


def main(descriptor: str, worker_pid: str) -> NoReturn:
    control, worker = socket.socket(fileno=int(descriptor)), int(worker_pid)
    fork_by_default()
    _import_unless_abandoned(control, worker)
    #: Each subreaper's lifeline, by its process id.
    lifelines: dict[int, socket.socket] = {}
    child_ended, wake = socket.socketpair()
    wake.setblocking(False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(wake.fileno(), warn_on_full_buffer=False)
    watched = [child_ended, control]
    while os.getppid() == worker and (lifelines or control in watched):
        poller = select.poll()
        for each in watched:
            poller.register(each, select.POLLIN)
        ready = dict(poller.poll(_POLL_MILLISECONDS))
        if child_ended.fileno() in ready:
            child_ended.recv(4096)
            _reap(lifelines)
        if control.fileno() in ready:
            request, descriptors, *_ = socket.recv_fds(control, 4096, 2)
            if not request:
                watched.remove(control)
                continue
            line, data = (socket.socket(fileno=each) for each in descriptors)
            with data:
                others = [control, child_ended, wake, *lifelines.values()]
                lifelines[_fork(line, data, request, others)] = line
    os._exit(0)


def _import_unless_abandoned(control: socket.socket, worker: int) -> None:
    """The import may be slow, and neither a close nor the worker's death is to wait for it."""
    imported, done = socket.socketpair()

    def watch() -> None:
        poller, ready = select.poll(), dict[int, int]()
        poller.register(control, select.POLLRDHUP)
        poller.register(imported, select.POLLIN)
        while imported.fileno() not in ready:
            if ready or os.getppid() != worker:
                os._exit(0)
            ready = dict(poller.poll(_POLL_MILLISECONDS))

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    with done:
        import_quickly("regent._worker.producer")
    watcher.join()
    imported.close()


def _fork(
    line: socket.socket, data: socket.socket, request: bytes, others: list[socket.socket]
) -> int:
    server = os.getpid()
    if pid := os.fork():
        return pid
    try:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for other in others:
            other.close()
        capacity, os.environ["TMPDIR"] = pickle.loads(request)
        tempfile.tempdir = None  # An import may have looked it up.
        subreaper.watch(line, data, capacity, server)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _reap(lifelines: dict[int, socket.socket]) -> None:
    for pid in list(lifelines):
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            with lifelines.pop(pid) as line, contextlib.suppress(OSError):
                line.sendall(b" %d" % os.waitstatus_to_exitcode(status))
                line.shutdown(socket.SHUT_WR)
