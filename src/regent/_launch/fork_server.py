"""Import torch once, if the script has, then fork workers from that image in milliseconds.

This process never computes and never opens a ZeroMQ socket: a child would inherit a dead
thread pool from the one and shared descriptors from the other. It reaps its children and
tells the agent how each ended. When the agent goes, it takes them with it. Notices of preemption
stay blocked in it, as `spawn` left them.
"""

from __future__ import annotations

import contextlib
import os
import select
import shutil
import signal
import socket
import sys
import traceback
from typing import NoReturn

from regent._common.interpreters import fork_by_default, import_quickly
from regent._common.roles import become_worker_process
from regent._protocol.messages import Exited, Launch, Stop, decode, encode
from regent._rpc.channels import Channel
from regent._worker.process import serve
from regent._worker.subreaper import describe_exit, kill_process_group


class ForkServer:
    def __init__(self, agent: Channel, directory: str) -> None:
        self._agent = agent
        self._directory = directory
        self._workers: dict[int, int] = {}  # By process id.
        self._child_ended, self._wake = os.pipe()
        os.set_blocking(self._wake, False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._wake, warn_on_full_buffer=False)

    def run(self) -> NoReturn:
        poller, agent = select.poll(), self._agent.socket.fileno()
        for descriptor in (agent, self._child_ended):
            poller.register(descriptor, select.POLLIN)
        with contextlib.suppress(EOFError):
            while True:
                ready = dict(poller.poll())
                if self._child_ended in ready:
                    os.read(self._child_ended, 4096)
                    self._reap()
                for frame in self._agent.receive() if agent in ready else ():
                    self._handle(decode(frame))
        for pid in self._workers:
            _kill(pid)
        for pid in self._workers:
            os.waitpid(pid, 0)
        shutil.rmtree(self._directory, ignore_errors=True)
        os._exit(0)

    def _handle(self, message: object) -> None:
        if isinstance(message, Launch):
            for worker in message.workers:
                try:
                    self._workers[self._fork(worker, message)] = worker
                except OSError as error:
                    self._agent.send(encode(Exited(worker, f"could not be forked: {error}")))
        elif isinstance(message, Stop):
            for pid, worker in self._workers.items():
                if message.workers >> worker & 1:
                    _kill(pid)

    def _fork(self, worker: int, launch: Launch) -> int:
        parent = os.getpid()
        if pid := os.fork():
            return pid
        try:
            os.setpgid(0, 0)  # So that what a remote function starts is stopped with it.
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            self._agent.socket.close()
            os.close(self._child_ended)
            os.close(self._wake)
            serve(worker, launch, self._directory, parent)
        except BaseException:
            traceback.print_exc()
            sys.stderr.flush()
        finally:
            os._exit(1)

    def _reap(self) -> None:
        for pid in list(self._workers):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                kill_process_group(pid)
                reason = describe_exit(os.waitstatus_to_exitcode(status))
                self._agent.send(encode(Exited(self._workers.pop(pid), reason)))


def _kill(pid: int) -> None:
    os.kill(pid, signal.SIGKILL)
    kill_process_group(pid)


def main(directory: str, descriptor: str, preload: str) -> NoReturn:
    become_worker_process("cpu")  # Each worker will give its own device.
    fork_by_default()
    if int(preload):
        import_quickly("regent._worker.startup")
    ForkServer(Channel(socket.socket(fileno=int(descriptor))), directory).run()
