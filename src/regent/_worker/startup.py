"""Start the tensor engine in a worker process. This is where a worker first needs torch."""

from __future__ import annotations

import os
import queue
import sys
import threading
import traceback
from collections.abc import Callable
from typing import NoReturn

import torch

from regent._actors.store_client import RemoteStore
from regent._comm.groups import Groups, file_stores
from regent._protocol.messages import Done, Launch
from regent._rpc.interrupts import Interrupts
from regent._torch.device import device_module, record_event
from regent._worker.executor import Executor
from regent._worker.streams import WorkerStreams


def start_engine(
    worker: int, launch: Launch, directory: str, send: Callable[[object], None]
) -> WorkerStreams:
    torch.set_num_threads(launch.threads)
    if launch.device != "cpu":
        device_module.init()

    def on_controller(name: str) -> RemoteStore:
        return RemoteStore(launch.controller, f"{launch.session}/{name}")

    stores = file_stores(directory) if launch.network is None else on_controller
    groups = Groups(worker, launch.device, stores, Interrupts(), send)
    report = _after_the_gpu(send) if launch.device != "cpu" else send
    streams = sys.__stdout__, sys.__stderr__  # A remote function may replace or close them.

    def acknowledge(done: Done) -> None:
        for stream in streams:
            if stream is not None and not stream.closed:
                stream.flush()
        report(done)

    return WorkerStreams(Executor(groups, owns_process=True), acknowledge, _crash)


def _crash(error: BaseException) -> NoReturn:
    traceback.print_exception(error)
    os._exit(1)


def _after_the_gpu(send: Callable[[Done], None]) -> Callable[[Done], None]:
    """Acknowledge each batch once its kernels have run, without holding up the next batch."""
    launched: queue.SimpleQueue[tuple[torch.Event, Done]] = queue.SimpleQueue()

    def acknowledge() -> None:
        while True:
            event, done = launched.get()
            try:
                event.synchronize()
            except RuntimeError as error:  # A device-side fault leaves the context unusable.
                print(f"the GPU failed: {error}", file=sys.stderr, flush=True)
                os._exit(1)
            send(done)

    threading.Thread(target=acknowledge, daemon=True).start()
    return lambda done: launched.put((record_event(), done))
