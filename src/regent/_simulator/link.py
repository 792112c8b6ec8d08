"""The link of a simulated mesh. It writes each batch into a history, and acknowledges it."""

from __future__ import annotations

import pickle
import queue
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from regent._common.call_sites import Site, innermost, library_line, outermost, user_line
from regent._common.grid import workers_in
from regent._ir.axis_types import P, V
from regent._ir.calls import Signature
from regent._protocol import messages
from regent._protocol.effects import Entry
from regent._session.links import Capacity, WorkerLink
from regent._session.routes import Route
from regent._simulator import history as events
from regent._simulator.history import History, Kernel, Load
from regent._simulator.kernels import Describer
from regent._simulator.rules import work_of
from regent._simulator.throughput import WatchedQueue, possible_tokens
from regent._tensor.graph import Fetch, Free, Graph, Node, Run, ids

#: Linux has no pid this high, so a script that signals a simulated worker reaches no process.
_NO_PROCESS = 10_000_000


class Note(NamedTuple):
    """A command that only a simulator gets. It is an event, less its mask and stream."""

    action: int
    fields: tuple[object, ...] = ()


class _Upload(NamedTuple):
    """The shards of one tensor. As one event, they do not tell ranks apart."""

    id: int
    stream: int
    line: int
    #: The ranks that get each number of bytes.
    masks: dict[int, int]


class _Described(NamedTuple):
    """A template. Its figures are for all ranks together, less what they repeat."""

    #: Its kernel's.
    position: int
    model_flops: float
    lookups: int


class SimulatedLink(WorkerLink):
    linger = float("inf")
    #: Whether any has given the script zeros, which are plain tensors like any other.
    was_read = False

    def __init__(self, history: History) -> None:
        self.history = history
        self._describer = Describer(lambda worker: worker // history.per_host)
        self._news: queue.SimpleQueue[list[object]] = queue.SimpleQueue()
        self._masks: dict[int, int] = {}
        self._lines: dict[object, tuple[int, Site]] = {}
        self._graph = Graph()
        self.queue = WatchedQueue()
        #: By the id of a template.
        self._kernels: dict[int, _Described] = {}
        #: Embeddings' tables, by their shape and the call that reads them.
        self._tables: dict[object, tuple[int, Site]] = {}
        self._upload: _Upload | None = None
        self._replies: deque[list[tuple[int, int, bytes]]] = deque()

    def require_processes(self, mesh: str) -> None:
        raise NotImplementedError(f"actors need processes, and {mesh} is simulated")

    def read_addresses(self, hosts: str | Sequence[str]) -> list[str]:
        raise NotImplementedError("a simulated mesh cannot grow. Start a larger one instead.")

    def capacity(self, job_mesh: str | None) -> Capacity:
        return Capacity(self.history.hosts, (), 1)

    def prepare(self, launch: messages.Launch) -> messages.Launch:
        return launch

    def wake(self) -> None:
        self._news.put([])

    def receive(self, seconds: float) -> list[object]:
        try:
            return self._news.get(timeout=seconds)
        except queue.Empty:
            return []

    def close(self) -> None:
        pass

    def disown(self) -> None:
        pass

    def send(self, message: object) -> None:
        match message:
            case messages.Batch():
                done = messages.Done(message.seq, message.workers, [], self._replies.popleft())
                self._news.put([done])
            case messages.Launch():
                self.history.meshes.append(dict(message.sizes))
                self._news.put([messages.Started(w, _NO_PROCESS + w) for w in message.workers])
            case messages.Stop():
                stopped = workers_in(message.workers)
                self._news.put([messages.Exited(worker, "was stopped") for worker in stopped])

    def observe(self, seq: int, route: Route, entries: Sequence[Entry]) -> None:
        replies = []
        for position, node in enumerate(map(self._graph.decode, entries)):
            self._record(node, is_single=True)
            if isinstance(node.op, Fetch | messages.FetchSlabs):
                blank = pickle.dumps([None] * len(node.inputs))
                replies += [(worker, position, blank) for worker in workers_in(route.mask)]
        self._replies.append(replies)

    def _mask(self, mask: int) -> int:
        if mask not in self._masks:
            self._masks[mask] = len(self.history.masks)
            self.history.masks.append(mask)
        return self._masks[mask]

    def _line(self, site: Site, in_detail: bool) -> int:
        """Communication also names the line of a library's model that caused it."""
        key = site and (site if in_detail else outermost(site))
        if key not in self._lines:
            text = user_line(site) if site else ""
            if inner := in_detail and library_line(site):
                text = f"{text}  <-  {inner}"
            self._lines[key] = (len(self.history.lines), site)  # The site keeps that id in use.
            self.history.lines.append(text)
        return self._lines[key][0]

    def _add(self, kernel: Kernel) -> int:
        self.history.kernels.append(kernel)
        return len(self.history.kernels) - 1

    def _log(self, action: int, node: Node, *fields: object) -> None:
        event = (action, self._mask(node.route.mask), node.route.stream, *fields)
        self.history.events.append(event)

    def _record(self, node: Node, is_single: bool) -> None:
        """`is_single` is whether the controller issued it by itself, and not in a replay."""
        op = node.op
        if isinstance(op, messages.PutSlab):  # The `Put` before it stands for the whole upload.
            return
        if self._upload and not (isinstance(op, messages.Put) and op.id == self._upload.id):
            self.finish_upload()
        match op:
            case Run():
                described = self._kernels.get(op.id) or self._describe(node, op)
                self._run(node, described.position, is_single)
                if id(node.site) not in self.queue.recomputed:
                    self._count(node, described)
            case Free(id_):
                self._kernels.pop(id_, None)
                if node.inputs:
                    self._log(events.FREE, node, id_)
            case Fetch() | messages.FetchSlabs():
                SimulatedLink.was_read = True
                self._log(events.READ, node)
            case messages.Put(id_, payload):
                line = self._line(node.site, False)
                self._upload = self._upload or _Upload(id_, node.route.stream, line, {})
                masks, size = self._upload.masks, payload.spec.nbytes
                masks[size] = masks.get(size, 0) | node.route.mask
            case messages.CallFunction(expected=Signature(outputs), grid=grid):
                name, count, mask = node.effects.name, len(node.inputs), node.route.mask
                kernel = self._describer.function(name, outputs, count, grid, mask)
                self._run(node, self._add(kernel), is_single)
            case messages.CallJointly():
                for part in map(self._graph.decode, node.effects.steps):
                    self._record(part, is_single)
            case messages.Replay():
                self._replay(op, node.effects.steps)
            case messages.Post(slot, id_):
                self._log(events.POST, node, slot, id_)
            case messages.Collect(slot, id_, makes):
                self._log(events.COLLECT, node, slot, id_, makes)
            case messages.Drop(id_):
                self._log(events.DROP, node, id_)
            case messages.ResizeStorage(id_, nbytes):
                self._log(events.RESIZE, node, id_, nbytes)
            case Note(action, fields):
                self._log(action, node, *fields)

    def _describe(self, node: Node, run: Run) -> _Described:
        operands, grid = node.input_specs, node.effects.grid
        work = work_of(run.template, operands)
        mask, flags = node.route.mask, node.effects.flags
        kernel = self._describer.describe(run.template, operands, work, grid, mask, flags)
        flops, lookups = work.model_flops() if work else 0, possible_tokens(kernel.name, operands)
        if (flops or lookups) and grid and node.storages:
            # A global call's figures are whole already. Per-rank types say whose data differ.
            ranks = grid.size(node.storages[-1].state.positions(V, P))
            flops, lookups = flops * ranks, lookups * ranks
        self._kernels[run.id] = _Described(self._add(kernel), flops, lookups)
        return self._kernels[run.id]

    def _count(self, node: Node, described: _Described) -> None:
        position, flops, lookups = described
        if flops:
            self._log(events.WORK, node, self.history.kernels[position].dtype, flops)
        if lookups:
            key = innermost(node.site), (shape := node.input_specs[0].shape)
            number, _ = self._tables.setdefault(key, (len(self._tables), node.site))
            self._log(events.LOOKUP, node, number, shape[-1], lookups)

    def _run(self, node: Node, position: int, is_single: bool) -> None:
        # The garbage collector stops searching a tuple of numbers, and never a list.
        operands, outputs = tuple(ids(node.inputs)), tuple(ids(node.outputs))
        kernel = self.history.kernels[position]
        communicates = bool(kernel.loads[0].traffic)
        if communicates and kernel.name == "gradients":
            # A rank's own terms, which may have piled up all step and which no optimizer sees.
            self._log(events.TAG, node, "gradients", operands)
        line = self._line(node.site, communicates)
        self._log(events.RUN, node, position, outputs, operands, line, is_single)

    def finish_upload(self) -> None:
        if self._upload is not None:
            (id_, stream, line, masks), self._upload = self._upload, None
            loads = tuple(Load(mask, 0.0, size, ((0, size),)) for size, mask in masks.items())
            kernel = self._add(Kernel("upload", "upload", "float32", loads))
            mask = self._mask(sum(masks.values()))
            self.history.events.append((events.RUN, mask, stream, kernel, (id_,), (), line, True))

    def _replay(self, replay: messages.Replay, steps: Sequence[Entry]) -> None:
        for node in map(self._graph.decode, steps):
            if isinstance(op := node.op, messages.Bind | messages.Export):
                pair = op.id, replay.ids[op.slot]
                new, old = pair if isinstance(op, messages.Bind) else pair[::-1]
                self._graph.define(new, self._graph.value(old).spec)
                self._log(events.ALIAS, node, new, old)
            else:
                self._record(node, is_single=False)
