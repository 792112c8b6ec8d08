"""A worker's end of a pipe, and the remote functions through which the controller uses it.

Messages are numbered both ways, so their order holds whichever streams the calls are on.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from regent._common.interpreters import command_line
from regent._ir.calls import LocalMesh
from regent._ir.opaque import OpaqueRef
from regent._rpc import pipe_messages
from regent._rpc.interrupts import Interrupted
from regent._rpc.pipe_messages import Outline, ProducerJob, ProducerStatus, Start
from regent._rpc.pipe_socket import Mailbox
from regent._sharding.placements import S
from regent._worker.functions import running

#: The longest that a wait goes without looking whether the worker has been stopped.
_POLL_SECONDS = 0.1
#: How long closing waits for a producer to take its next message, or to finish with the last.
_DRAIN_SECONDS = 60.0


class _Producer:
    """The process. Its listening thread keeps this alive, so `_End` decides when it stops."""

    def __init__(self, start: Start, capacity: int) -> None:
        (self._lifeline, line), (self._socket, data) = socket.socketpair(), socket.socketpair()
        self._pid = os.getpid()
        with line, data:
            descriptors = line.fileno(), data.fileno()
            # In a session of its own: a signal to the worker's group must not end the warden.
            self._warden = subprocess.Popen(
                command_line("regent._worker.subreaper", *descriptors, capacity, self._pid),
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,
                env=os.environ | {"PYTHONUNBUFFERED": "1"},
            )
        self.mailbox = Mailbox(self._socket, capacity)
        #: Why nothing more can come, whatever the producer has said.
        self.failure: tuple[ProducerStatus, str] | None = None
        self._listener = threading.Thread(target=self._listen, name="regent-pipe", daemon=True)
        self._listener.start()
        self.mailbox.announce(pickle.dumps(start))

    def _listen(self) -> None:
        with self._socket, self._lifeline:
            self.mailbox.listen()
            code = self._warden.wait() or int(self._lifeline.recv(16) or 0)
        how = f"exited with status {code}"
        if code < 0:
            how = f"was killed by signal {-code} ({signal.strsignal(-code)})"
        self.fail(ProducerStatus.FAILED, f"the pipe's producer {how}")

    def fail(self, status: ProducerStatus, reason: str) -> None:
        with self.mailbox.changed:
            self.failure = self.failure or (status, reason)
            self.mailbox.changed.notify_all()

    def stop(self) -> None:
        if os.getpid() == self._pid:  # A forked process shares the socket.
            self.fail(ProducerStatus.FAILED, "the pipe was closed")
            with contextlib.suppress(OSError):
                self._lifeline.shutdown(socket.SHUT_WR)

    def join(self) -> None:
        self._listener.join()

    @property
    def status(self) -> ProducerStatus:
        if self.failure:
            return self.failure[0]
        notice = self.mailbox.notice
        return ProducerStatus.FAILED if isinstance(notice, tuple) else notice or ProducerStatus.MORE

    def wait(self, ready: Callable[[], bool], once: bool = False) -> bool:
        """Until `ready`, or until it never will be. With `once`, for a moment at most."""
        changed = self.mailbox.changed
        with changed:
            while not changed.wait_for(
                lambda: ready() or self.status is not ProducerStatus.MORE, _POLL_SECONDS
            ):
                if running.get().is_stopped():
                    raise Interrupted("the worker was stopped")
                if once:
                    break
            return ready()

    def explain(self) -> NoReturn:
        """Raise the reason why nothing more can pass."""
        if isinstance(self.mailbox.notice, tuple):
            raise _revived(*self.mailbox.notice)
        if self.failure:
            raise RuntimeError(self.failure[1])
        raise EOFError(f"the pipe's producer ended, after {self.mailbox.arrived} messages")


def _revived(pickled: bytes, text: str) -> Exception:
    error: Exception = RuntimeError(text.rpartition("\n")[2])
    with contextlib.suppress(Exception):
        if isinstance(original := pickle.loads(pickled), Exception):
            error = original
    error.add_note(f"The pipe's producer raised it:\n{text}")
    return error


class _End:
    """What the controller's references hold. The producer stops when the last of them goes."""

    def __init__(self, producer: _Producer, seed: int) -> None:
        self.producer, self.seed = producer, seed
        weakref.finalize(self, producer.stop)


#: By pipe and worker, since workers may be threads of one process.
_ends: weakref.WeakValueDictionary[tuple[int, int], _End] = weakref.WeakValueDictionary()


def _producer(pipe: int) -> _Producer:
    return _ends[pipe, running.get().worker].producer


def start(pipe: int, job: ProducerJob, mesh: LocalMesh, capacity: int) -> OpaqueRef:
    seed = running.get().seed
    split = [axis for axis, placement in job.placements.items() if isinstance(placement, S)]
    if split and not job.is_whole:  # Shards differ, and replicas agree.
        seed ^= mesh.rank(split)
    if job.resume is not None:
        seed = job.resume.seeds[mesh.rank() % len(job.resume.seeds)]
    end = _End(_Producer(Start(job, mesh, seed, torch.get_num_threads()), capacity), seed)
    _ends[pipe, running.get().worker] = end
    return OpaqueRef(end)


def attach(pipe: int) -> OpaqueRef:
    """Another reference, for the stream that this runs on."""
    return OpaqueRef(_ends[pipe, running.get().worker])


def seed_of(pipe: int) -> int:
    return _ends[pipe, running.get().worker].seed


def peek(pipe: int, first: int) -> tuple[list[Outline], ProducerStatus]:
    """The outlines from message `first` on. It soon gives up, so it never holds up a close."""
    producer = _producer(pipe)
    mailbox = producer.mailbox
    with mailbox.changed:
        producer.wait(lambda: mailbox.arrived > first, once=True)
        waiting = [mailbox.messages[number] for number in range(first, mailbox.arrived)]
        status = producer.status
    return [*map(pipe_messages.outline_of, waiting)], status


def explain(pipe: int, number: int) -> None:
    """Raise on the ranks whose producer failed before that message."""
    producer = _producer(pipe)
    if producer.mailbox.arrived <= number and producer.status not in (
        ProducerStatus.MORE,
        ProducerStatus.ENDED,
    ):
        producer.explain()


def rewind(pipe: int) -> None:
    mailbox = _producer(pipe).mailbox
    mailbox.notice = None
    mailbox.announce(ProducerStatus.MORE)


def take(
    end: OpaqueRef, number: int, described: Outline | None, device: torch.device
) -> list[torch.Tensor]:
    producer: _Producer = end.value.producer
    if not producer.wait(lambda: producer.mailbox.arrived > number):
        producer.explain()
    try:
        outline, tensors = pipe_messages.unpack(producer.mailbox.take(number))
        if described is not None and not outline.matches(described):
            raise ValueError(
                f"message {number} of the pipe is {outline}, but {described} was described. "
                "Without a description, as with regent.create_pipe, messages may have any shape."
            )
        return [tensor.to(device) for tensor in tensors]
    except BaseException:
        producer.fail(ProducerStatus.SPOILED, f"receiving message {number} of the pipe had failed")
        raise


def put(end: OpaqueRef, number: int, value: Any) -> None:
    producer: _Producer = end.value.producer
    mailbox = producer.mailbox
    producer.wait(lambda: mailbox.sent == number and mailbox.has_room())
    if producer.status is not ProducerStatus.MORE:
        producer.explain()
    skeleton, tensors = pipe_messages.take_apart(value)
    mailbox.put(pipe_messages.pack(Outline.of(skeleton, tensors), tensors))


def confirm(pipe: int, number: int) -> None:
    """Follows each `put`. If that was skipped, nothing may wait for the producer's answer."""
    producer = _producer(pipe)
    if producer.mailbox.sent <= number and producer.status is not ProducerStatus.FAILED:
        producer.fail(ProducerStatus.SPOILED, "a value that the pipe was to send had failed")


def stop(pipe: int, drain: bool) -> None:
    producer = _producer(pipe)
    try:
        if drain and producer.status is ProducerStatus.MORE:
            _drain(producer)
    finally:
        producer.stop()
        producer.join()


def _drain(producer: _Producer) -> None:
    """Wait until it has handled what it was sent, and raise if that would be lost."""
    mailbox, left = producer.mailbox, None
    while not mailbox.is_handled() and producer.status is ProducerStatus.MORE:
        if mailbox.untaken != left:
            left, deadline = mailbox.untaken, time.monotonic() + _DRAIN_SECONDS
        if time.monotonic() > deadline:
            raise RuntimeError(
                f"the pipe's producer has not finished with what it was sent, and took no message "
                f"for {_DRAIN_SECONDS:.0f} s. To give that up, use close(drain=False)."
            )
        if mailbox.is_full():  # Nobody will receive these, and it needs the room.
            for number in list(mailbox.messages):
                mailbox.take(number)
        producer.wait(lambda: mailbox.is_handled() or mailbox.is_full(), once=True)
    if producer.status is ProducerStatus.FAILED:
        producer.explain()
