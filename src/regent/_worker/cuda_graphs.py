"""Launch a function's kernels as one CUDA graph, or the like on another accelerator.

A graph has its addresses built in. So inputs are copied into buffers of its own, except those
that stay where they are, and outputs are copied out before the next launch overwrites them.
So is a buffer that the function writes.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from regent._common.gpus import ACCELERATOR
from regent._ir.specs import Spec, span
from regent._torch.device import device_module

#: Two captures at once could be handed the same stream.
_capturing = threading.Lock()


def can_capture(spec: Spec) -> bool:
    return spec.device.type == ACCELERATOR.type and ACCELERATOR.graph_class is not None


class GraphPool:
    """The memory of one recording's graphs. They run in turn and keep nothing, so they share it."""

    @functools.cached_property
    def handle(self) -> Any:
        return device_module.graph_pool_handle()

    @functools.cached_property
    def stream(self) -> torch.Stream:
        """The default stream cannot be captured. The priority sets it apart from the script's."""
        return device_module.Stream(priority=-1)


@dataclass(eq=False, repr=False)
class Graphed:
    """`function`, whose results are laid out as `specs`.

    The inputs at the positions `resident` are read where they are, until they are seen to move.
    Those at the positions `written` are changed by it, and share no storage with another input.
    """

    function: Callable[..., Sequence[Tensor]]
    specs: Sequence[Spec]
    resident: Collection[int]
    pool: GraphPool
    written: Collection[int] = ()

    def __post_init__(self) -> None:
        self._graph: Any = None
        self._addresses: dict[int, int] = {}
        self._buffers: dict[int, Tensor] = {}
        self._outputs: Sequence[Tensor] = ()

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        moved = {at for at, address in self._addresses.items() if inputs[at].data_ptr() != address}
        if self._graph is None or moved:
            self.resident = set(self.resident) - moved
            self._capture(inputs)
        for at, buffer in self._buffers.items():
            buffer.copy_(_memory_of(inputs[at]))
        self._graph.replay()
        for at in self.written:
            if at in self._buffers:
                inputs[at].copy_(
                    self._buffers[at].as_strided(inputs[at].shape, inputs[at].stride())
                )
        return [s.empty().copy_(out) for s, out in zip(self.specs, self._outputs, strict=True)]

    def _capture(self, inputs: Sequence[Tensor]) -> None:
        copied = [at for at in range(len(inputs)) if at not in self.resident]
        buffers = {at: _memory_of(inputs[at]).clone() for at in copied}
        static = [
            buffers[at].as_strided(tensor.shape, tensor.stride()) if at in buffers else tensor
            for at, tensor in enumerate(inputs)
        ]
        assert ACCELERATOR.graph_class is not None
        graph = getattr(device_module, ACCELERATOR.graph_class)()
        own, side = device_module.current_stream(), self.pool.stream
        # The warm-up really runs, so its writes have to be undone.
        originals = {at: inputs[at].clone() for at in self.written if at not in buffers}
        with _capturing:
            side.wait_stream(own)
            try:
                with device_module.stream(side):
                    self.function(*static)  # Compiles, tunes and allocates workspaces.
                    side.synchronize()
                    outputs = self._record(graph, static)
            finally:
                own.wait_stream(side)
                for at, original in originals.items():
                    inputs[at].copy_(original)
        self._graph, self._buffers, self._outputs = graph, buffers, outputs
        self._addresses = {at: inputs[at].data_ptr() for at in self.resident}

    def _record(self, graph: torch.cuda.CUDAGraph, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        # Other streams' threads go on allocating meanwhile.
        graph.capture_begin(self.pool.handle, capture_error_mode="thread_local")
        try:
            outputs = self.function(*inputs)
        except BaseException:
            with contextlib.suppress(RuntimeError):  # It only says that the capture is invalid.
                graph.capture_end()
            raise
        graph.capture_end()
        return outputs


def _memory_of(tensor: Tensor) -> Tensor:
    """From its first element through its last. Unlike an expanded tensor, it can be written."""
    return tensor.as_strided((span(tensor.shape, tensor.stride()),), (1,))
