"""The life of a worker process: one thread runs commands, another listens and beats."""

from __future__ import annotations

import contextlib
import ctypes
import os
import queue
import select
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from regent._base.limits import HEARTBEAT_SECONDS
from regent._base.roles import become_worker_process
from regent._protocol.messages import Batch, Done, Launch, Started, decode, encode
from regent._transport.channels import Channel
from regent._transport.groups import Groups, file_stores
from regent._transport.interrupts import Interrupts
from regent._worker.executor import Executor
from regent._worker.lanes import Lanes

_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_IONBF = 2


def serve(worker: int, launch: Launch, directory: str, parent: int) -> NoReturn:
    """Called in a fresh fork of the fork server. Runs until the process is killed."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    _take_on_environment(worker, launch, directory)
    _keep_freed_memory()
    commands, signals = (Channel.connect(os.path.join(directory, "workers")) for _ in range(2))

    def tell(message: Any) -> None:
        commands.send(encode(message))

    groups = Groups(worker, launch.device, file_stores(directory), Interrupts(), tell)
    report = _after_the_gpu(tell) if launch.device == "cuda" else tell
    stdout, stderr = sys.stdout, sys.stderr  # A remote function may replace or close them.

    def acknowledge(done: Done) -> None:
        for stream in (stdout, stderr):
            if not stream.closed:
                stream.flush()
        report(done)

    become_worker_process()
    lanes = Lanes(Executor(groups, owns_process=True), acknowledge, _crash)
    signals.send(encode(Started(worker, os.getpid(), for_signals=True)))
    tell(Started(worker, os.getpid()))
    threading.Thread(target=_listen, args=(lanes, signals, parent), daemon=True).start()
    with contextlib.suppress(EOFError):
        while True:
            frames = commands.receive()[::-1]
            while frames:  # A loop variable would keep the last batch's data alive.
                lanes.run(decode(frames.pop()))
    os._exit(1)


def _crash(error: BaseException) -> NoReturn:
    traceback.print_exception(error)
    os._exit(1)


def _take_on_environment(worker: int, launch: Launch, directory: str) -> None:
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        pipe = os.open(os.path.join(directory, f"{worker}.{name}"), os.O_WRONLY)
        os.dup2(pipe, descriptor)
        os.close(pipe)
        stream = open(descriptor, "w", 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    if sys.platform == "linux":  # C would hold back what it prints to a pipe.
        libc = ctypes.CDLL(None)
        libc.setvbuf(ctypes.c_void_p.in_dll(libc, "stdout"), None, _IONBF, ctypes.c_size_t(0))
    os.environ.clear()
    os.environ.update(launch.environ | launch.env)
    sys.path[:] = launch.path
    os.chdir(launch.cwd)
    torch.set_num_threads(launch.threads)
    if launch.device == "cuda":
        # Each worker sees its own GPU as cuda:0, and the others too, which NCCL needs.
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        count = len(launch.grid.workers)
        gpus = listed.split(",") if listed else [str(index) for index in range(count)]
        gpus.insert(0, gpus.pop(launch.grid.workers.index(worker)))
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0")
        torch.cuda.init()


def _keep_freed_memory() -> None:
    """Have glibc reuse tensors' memory, as a GPU's allocator does, instead of returning it.

    Faulting the same pages in again takes a tenth of a training step.
    """
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt is not None and not any(name.startswith("MALLOC_") for name in os.environ):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def _listen(lanes: Lanes, signals: Channel, parent: int) -> None:
    """Other streams' batches come this way too, so that a busy main stream does not delay them."""
    poller, due = select.poll(), 0.0
    poller.register(signals.socket, select.POLLIN)
    with contextlib.suppress(EOFError):
        while os.getppid() == parent:
            if time.monotonic() >= due:
                signals.send(encode(lanes.beat()))
                due = time.monotonic() + HEARTBEAT_SECONDS
            if poller.poll(HEARTBEAT_SECONDS * 1000):
                for message in map(decode, signals.receive()):
                    if isinstance(message, Batch):
                        lanes.submit(message)
                    else:
                        lanes.signal(message.token)
    os._exit(1)


def _after_the_gpu(tell: Callable[[Any], None]) -> Callable[[Any], None]:
    """Acknowledge each batch once its kernels have run, without holding up the next batch."""
    launched: queue.SimpleQueue[tuple[Any, Any]] = queue.SimpleQueue()

    def acknowledge() -> None:
        while True:
            event, done = launched.get()
            try:
                event.synchronize()
            except RuntimeError as error:  # A device-side fault leaves the context unusable.
                print(f"the GPU failed: {error}", file=sys.stderr, flush=True)
                os._exit(1)
            tell(done)

    threading.Thread(target=acknowledge, daemon=True).start()
    return lambda done: launched.put((torch.cuda.current_stream().record_event(), done))
