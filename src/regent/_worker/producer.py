"""A pipe's producer process: run the user's source, and send what it gives to the worker."""

from __future__ import annotations

import math
import pickle
import random
import sys
import threading
import zlib
from collections.abc import Iterable
from typing import Any

import torch

from regent._common.tracebacks import Raised
from regent._ir.calls import resolve_function
from regent._ir.layout import Sharding
from regent._rpc import payload, pipe_messages
from regent._rpc.pipe_messages import Outline, ProducerInit, ProducerStatus
from regent._rpc.pipe_queue import PipeQueue
from regent._sharding import placements


class ProducerPipe:
    """What a producer is given: its end of the pipe, and its rank's coordinates."""

    def __init__(self, queue: PipeQueue, start: ProducerInit) -> None:
        self._queue, self._job = queue, start.job
        self._sending, self._receiving = threading.Lock(), threading.Lock()
        self._received = 0
        #: How many messages to drop, because they were received before a checkpoint.
        self._skipped: float = 0
        self.ranks, self.sizes = start.mesh.ranks, start.mesh.sizes
        self.rank, self.size = start.mesh.rank, start.mesh.size

    def send(self, value: object) -> None:
        """Queue `value` for the controller's next ``recv``. Waits while the queue is full."""
        with self._sending:
            if self._skipped:
                self._skipped -= 1
                return
        skeleton, tensors = pipe_messages.take_apart(value)
        outline = Outline.of(skeleton, tensors)
        if self._job.placements:
            checksum = 0
            for tensor in tensors:
                checksum = zlib.crc32(pipe_messages.elements(tensor), checksum)
            outline = outline._replace(checksum=checksum)
            if self._job.is_whole:
                tensors = [*map(self._own_shard, tensors)]
        packed = pipe_messages.pack(outline, tensors)
        with self._sending:
            with self._queue.changed:
                self._queue.changed.wait_for(self._queue.has_room)
            self._queue.put(packed)

    def recv(self) -> Any:
        """Wait for this rank's part of the controller's next ``send``, with CPU tensors in it."""
        with self._receiving:
            self._queue.announce_idle()
            with self._queue.changed:
                self._queue.changed.wait_for(lambda: self._queue.arrived > self._received)
            outline, tensors = pipe_messages.unpack(self._queue.take(self._received))
            self._received += 1
        return payload.loads(outline.skeleton, tensors.__getitem__)

    def _own_shard(self, tensor: torch.Tensor) -> torch.Tensor:
        whole = Sharding.replicated(tuple(self.sizes.values()), tensor.shape)
        sharding = placements.place(whole, tuple(self.sizes), self._job.placements)
        return sharding.shard(tensor.contiguous(), tuple(self.ranks.values()))


def produce(queue: PipeQueue) -> None:
    """Go through the source once for each time that the worker asks. Returns only on a failure."""
    # The controller ends a worker's unfinished line at each reply, so a line leaves in one write.
    sys.stdout.reconfigure(line_buffering=True, write_through=False)  # type: ignore[union-attr]
    sys.stderr.reconfigure(line_buffering=True, write_through=False)  # type: ignore[union-attr]
    try:
        start: ProducerInit = pickle.loads(_next_notice(queue))
        pipe, job = ProducerPipe(queue, start), start.job
        torch.set_num_threads(start.threads)
        torch.set_default_dtype(job.default_dtype)
        source, args, kwargs = pickle.loads(job.source)
        _seed(start.seed)

        def go_through(skipped: float) -> None:
            pipe._skipped = skipped
            values = source if job.is_whole else resolve_function(source)(pipe, *args, **kwargs)
            for value in _checked(values):
                pipe.send(value)

        _, passes, skipped = job.resume or ((), 0, 0)
        for _ in range(passes):  # Each leaves its mark on the generators, and on the source.
            go_through(math.inf)
        while True:
            go_through(skipped)
            if pipe._skipped:
                raise ValueError(f"the data ends before its saved position, message {skipped}")
            skipped = 0
            queue.announce(ProducerStatus.ENDED)
            _next_notice(queue)
    except BaseException as error:
        queue.announce(Raised.of(error))


def _checked(values: Iterable[object] | None) -> Iterable[object]:
    if isinstance(values, torch.Tensor | dict):
        raise TypeError(
            f"the producer returned one {type(values).__name__}. Yield each value, send it, or "
            "return an iterable of them."
        )
    return () if values is None else values


def _next_notice(queue: PipeQueue) -> Any:
    with queue.changed:
        notice = queue.changed.wait_for(lambda: queue.notice)
        queue.notice = None
    return notice


def _seed(seed: int) -> None:
    torch.manual_seed(seed)
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)
