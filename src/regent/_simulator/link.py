"""The link of a simulated mesh. It writes each batch into a history, and acknowledges it."""

from __future__ import annotations

import pickle
import queue
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from regent._common.call_sites import Site, library_line, user_line
from regent._common.grid import Grid, workers_in
from regent._ir.specs import Spec
from regent._protocol import messages
from regent._protocol.failures import Entry, RecordedCommand
from regent._session.links import Capacity, WorkerLink
from regent._session.routes import Route
from regent._simulator import history as events
from regent._simulator.history import History, Kernel, Load
from regent._simulator.kernels import Describer

#: Linux has no pid this high, so a script that signals a simulated worker reaches no process.
_NO_PROCESS = 10_000_000


class Note(NamedTuple):
    """A command that only a simulator gets. It is an event, less its mask and stream."""

    action: int
    fields: tuple[Any, ...] = ()


class SimulatedLink(WorkerLink):
    linger = float("inf")
    #: Whether any has given the script zeros, which are plain tensors like any other.
    was_read = False

    def __init__(self, history: History) -> None:
        self.history = history
        self._describer = Describer(lambda worker: self._seats[worker] // history.per_host)
        self._seats: dict[int, int] = {}
        self._news: queue.SimpleQueue[list[Any]] = queue.SimpleQueue()
        self._masks: dict[int, int] = {}
        self._lines: dict[Any, tuple[int, Site]] = {}
        self._specs: dict[int, Spec] = {}
        self._templates: dict[int, Any] = {}
        #: By template: its kernel's position, its outputs' specs, and its number of operands.
        self._kernels: dict[int, tuple[int, list[Spec], int, bool]] = {}
        self._programs: dict[int, list[tuple[int, Any]]] = {}
        #: The pieces of one upload, as masks by size. Together they do not tell ranks apart.
        self._upload: tuple[int, int, int, dict[int, int]] | None = None
        self._replies: deque[list[tuple[int, int, bytes]]] = deque()

    def require_processes(self, mesh: str) -> None:
        raise NotImplementedError(f"actors need processes, and {mesh} is simulated")

    def capacity(self) -> Capacity:
        return Capacity(self.history.hosts, 0, 1)

    def prepare(self, launch: messages.Launch) -> messages.Launch:
        return launch

    def wake(self) -> None:
        self._news.put([])

    def receive(self, seconds: float) -> list[Any]:
        try:
            return self._news.get(timeout=seconds)
        except queue.Empty:
            return []

    def close(self) -> None:
        pass

    def disown(self) -> None:
        pass

    def send(self, message: Any) -> None:
        match message:
            case messages.Batch():
                done = messages.Done(message.seq, message.workers, [], self._replies.popleft())
                self._news.put([done])
            case messages.Launch():
                self._seats |= {worker: worker for worker in message.workers}
                self.history.meshes.append(dict(message.sizes))
                self._news.put([messages.Started(w, _NO_PROCESS + w) for w in message.workers])
            case messages.Stop():
                self._news.put(
                    [messages.Exited(w, "was stopped") for w in workers_in(message.workers)]
                )

    def observe(self, seq: int, route: Route, entries: Sequence[Entry]) -> None:
        mask, stream, replies = self._mask(route.mask), route.stream, []
        for position, (_, command, effects, _, site) in enumerate(entries):
            if type(command) is messages.Replay:
                self._replay(command, stream, effects.steps)
            elif type(command) is list:
                SimulatedLink.was_read = True
                self.finish_upload()
                self.history.events.append((events.READ, mask, stream))
                blank = pickle.dumps([None] * len(command))
                replies += [(worker, position, blank) for worker in workers_in(route.mask)]
            else:
                step = RecordedCommand(effects.name, effects.grid, site, effects.whole)
                self._record(command, mask, stream, step, True)
        self._replies.append(replies)

    def _mask(self, mask: int) -> int:
        if mask not in self._masks:
            self._masks[mask] = len(self.history.masks)
            self.history.masks.append(mask)
        return self._masks[mask]

    def _line(self, site: Site, in_detail: bool) -> int:
        """Communication also names the line of a library's model that caused it."""
        key = site and (site if in_detail else (id(site[0]), site[1]))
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

    def _record(
        self, command: Any, mask: int, stream: int, step: RecordedCommand, is_single: bool
    ) -> None:
        kind, log = type(command), self.history.events.append
        if self._upload and (kind is not messages.Put or command.id != self._upload[0]):
            self.finish_upload()
        if kind is tuple:
            known = self._kernels.get(command[0]) or self._describe(command, step.grid, mask)
            kernel, specs, count, communicates = known
            outputs = (command[1],) if len(specs) == 1 else command[1]
            self._specs.update(zip(outputs, specs, strict=True))
            line, operands = self._line(step.site, communicates), command[2 : 2 + count]
            if communicates and self.history.kernels[kernel].name == "gradients":
                # A rank's own terms, which may have piled up all step and which no optimizer sees.
                log((events.TAG, mask, stream, "gradients", operands))
            log((events.RUN, mask, stream, kernel, outputs, operands, line, is_single))
        elif kind is int:
            if self._specs.pop(command, None) is not None:
                log((events.FREE, mask, stream, command))
            for table in (self._templates, self._kernels, self._programs):
                table.pop(command, None)
        elif kind is messages.Define:
            self._templates[command.id] = pickle.loads(command.template)
        elif kind is messages.Put:
            self._put(command, mask, stream, step)
        elif kind is messages.CallFunction:
            self._call(command, mask, stream, step, is_single)
        elif kind is messages.Extend:
            self._programs.setdefault(command.id, []).extend(pickle.loads(command.steps))
        elif kind is messages.Post:
            self._specs[-command.slot] = self._specs[command.id]
            log((events.POST, mask, stream, command.slot, command.id))
        elif kind is messages.Collect:
            self._specs.setdefault(command.id, self._specs[-command.slot])
            log((events.COLLECT, mask, stream, command.slot, command.id, command.makes))
        elif kind is messages.Drop:
            log((events.DROP, mask, stream, command.id))
        elif kind is messages.ResizeStorage:
            log((events.RESIZE, mask, stream, command.id, command.nbytes))
        elif kind is Note:
            log((command.action, mask, stream, *command.fields))

    def _describe(
        self, command: Any, grid: Grid | None, mask: int
    ) -> tuple[int, list[Spec], int, bool]:
        template = self._templates[command[0]]
        operands = [self._specs[id_] for id_ in command[2 : 2 + template.operand_count]]
        kernel = self._describer.describe(template, operands, grid, self.history.masks[mask])
        specs, communicates = [o.spec for o in template.outputs], bool(kernel.loads[0].traffic)
        self._kernels[command[0]] = (self._add(kernel), specs, len(operands), communicates)
        return self._kernels[command[0]]

    def _put(self, put: messages.Put, mask: int, stream: int, step: RecordedCommand) -> None:
        self._upload = self._upload or (put.id, stream, self._line(step.site, False), {})
        pieces, size = self._upload[3], put.payload.spec.nbytes
        pieces[size] = pieces.get(size, 0) | self.history.masks[mask]
        self._specs[put.id] = step.whole or put.payload.spec

    def finish_upload(self) -> None:
        if self._upload is not None:
            (id_, stream, line, pieces), self._upload = self._upload, None
            loads = tuple(Load(mask, 0.0, size, ((0, size),)) for size, mask in pieces.items())
            kernel = self._add(Kernel("upload", "upload", "float32", loads))
            mask = self._mask(sum(pieces.values()))
            self.history.events.append((events.RUN, mask, stream, kernel, (id_,), (), line, True))

    def _call(
        self,
        call: messages.CallFunction,
        mask: int,
        stream: int,
        step: RecordedCommand,
        is_single: bool,
    ) -> None:
        outputs, ranks = call.expected.outputs, self.history.masks[mask]
        kernel = self._describer.function(step.name, outputs, len(call.operands), call.grid, ranks)
        self._specs.update(zip(call.outputs, (output.spec for output in outputs), strict=True))
        fields = (self._add(kernel), call.outputs, call.operands, self._line(step.site, False))
        self.history.events.append((events.RUN, mask, stream, *fields, is_single))

    def _replay(
        self, replay: messages.Replay, stream: int, steps: Sequence[RecordedCommand]
    ) -> None:
        self.finish_upload()
        for (workers, command), step in zip(self._programs[replay.id], steps, strict=False):
            mask = self._mask(workers)
            if type(command) in (messages.Bind, messages.Export):
                pair = command.id, replay.ids[command.slot]
                new, old = pair if type(command) is messages.Bind else pair[::-1]
                self._specs[new] = self._specs[old]
                self.history.events.append((events.ALIAS, mask, stream, new, old))
            else:
                self._record(command, mask, stream, step, False)
