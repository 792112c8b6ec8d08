"""Run remote functions, and check what they did against what the controller expects."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.distributed import ProcessGroup

from regent import _torch
from regent._comm.collective_log import logged_collectives
from regent._comm.groups import Groups
from regent._common import roles
from regent._common.grid import Grid
from regent._common.limits import check_message_size
from regent._common.logs import WorkerLog
from regent._ir.calls import LocalMesh, Settings, Signature, resolve_function
from regent._ir.outputs import Output
from regent._ir.writes import WriteWatcher
from regent._protocol.messages import Adopt, CallFunction, OperandVerdict
from regent._rpc import payload
from regent._rpc.interrupts import Interrupted
from regent._torch import tensor_paths
from regent._worker import flags, retained_tensors
from regent._worker.conform import PredictionError, conform
from regent._worker.dtensors import DTensorConversions, local_outputs
from regent._worker.process_groups import run_with_groups
from regent._worker.raw_writes import RawWrites, watch_for_exposure
from regent._worker.rng import PrivateRngMode, private_globals, seed_globals, seed_process
from regent._worker.values import Values

#: For the engine's own remote functions, which need to know more than a user's.
running: contextvars.ContextVar[Invocation] = contextvars.ContextVar("regent_invocation")


class Invocation:
    """One rank's run of one `CallFunction`."""

    def __init__(
        self, call: CallFunction, values: Values, groups: Groups, owns_process: bool, log: WorkerLog
    ) -> None:
        self._call = call
        self._values = values
        self._groups = groups
        self._owns_process = owns_process
        self._operands: list[torch.Tensor] = values.get(call.operands)
        self._versions = [_torch.version(tensor) for tensor in self._operands]
        self._watcher: WriteWatcher | None = None
        self._raw_writes = RawWrites({})
        self._conversions = DTensorConversions(call, self._operands, groups.worker)
        self.worker = groups.worker
        self.log = log

    @property
    def seed(self) -> int:
        settings = self._call.settings
        return settings.seed ^ settings.seeding.offset(self.worker)

    def is_stopped(self) -> bool:
        """Whether a worker on a thread has been told to leave."""
        return self._groups.interrupts.is_raised(())

    def _local(self, expected: Signature) -> Sequence[Output]:
        return local_outputs(expected, self._operands, self._call.grid, self.worker)

    @property
    def written(self) -> tuple[int, ...]:
        versions = zip(map(_torch.version, self._operands), self._versions, strict=True)
        bumped = {index for index, (now, before) in enumerate(versions) if now != before}
        watched = self._watcher.written if self._watcher else ()
        return tuple(sorted(bumped.union(watched, self._raw_writes.written)))

    def run(self, connected: Sequence[ProcessGroup] | None = None) -> object:
        """Returns what the controller asked to be told, if anything.

        It connects its process groups, unless it is given them.
        """
        call = self._call
        if call.reply and call.operands:
            self._await_verdict()
        versions = retained_tensors.versions_of_given(self._operands)
        if call.groups and connected is None:
            members = {id_: grid.group(self.worker, axes) for id_, grid, axes in call.groups}
            outcome = run_with_groups(call, members, self._values, self._groups, self._job)
        else:
            outcome = self._job(connected or [])
        result, skeleton, tensors = outcome
        retained_tensors.require_unchanged(versions)
        retained_tensors.note_given(self._operands, tensors)
        if call.expected is None:
            check_message_size(len(skeleton), "the result", "Return large data as tensors.")
            self._values.by_id[call.id] = tensors
            seen = self._conversions.describe(tensors)
            return seen._replace(writes=self.written, skeleton=skeleton)
        if unexpected := sorted(set(self.written) - set(call.expected.writes)):
            raise PredictionError(
                f"wrote to tensor argument {unexpected[0]}, which was not predicted. Clone it "
                "first, or use a propagate function that writes to it too."
            )
        if call.reply:
            skeleton, tensors = payload.split_tensors(result, only_ordinary=True)
            size = len(skeleton) + sum(tensor.nbytes for tensor in tensors)
            check_message_size(size, "the result", "Fetch it in pieces.")
            return skeleton, [payload.pack(tensor) for tensor in tensors]
        self._keep(result, skeleton, tensors, call.expected)
        return None

    def poison_written(self) -> None:
        self._values.poison(self._operands[index] for index in self.written)

    def make_placeholders(self) -> None:
        call = self._call
        self.poison_written()
        if call.expected is not None:
            self._values.make_placeholders(call.outputs, self._local(call.expected), self._operands)
            self._values.poison(self._operands[index] for index in call.expected.writes)

    def _await_verdict(self) -> None:
        """The function may save or send its arguments, so they must be clean on every rank."""
        clean, poisoned = OperandVerdict(self._call.id, True), OperandVerdict(self._call.id, False)
        interrupts = self._groups.interrupts
        interrupts.wait((clean, poisoned))
        is_clean = not interrupts.is_raised((poisoned,))
        interrupts.forget(clean if is_clean else poisoned)
        if not is_clean:
            raise Interrupted("an argument failed on another rank")

    def _job(self, groups: Sequence[ProcessGroup]) -> tuple[object, bytes, list[torch.Tensor]]:
        """The result and, if its tensors stay here, its skeleton and those.

        Taking the shard of a DTensor may communicate, so that too is done with the groups open.
        """
        expected = self._call.expected
        with contextlib.ExitStack() as stack:
            dims = ([grid.names[axis] for axis in axes] for _, grid, axes in self._call.groups)
            named = dict(zip(groups, dims, strict=True))
            stack.enter_context(logged_collectives(self.log, named))
            result = self._invoke(groups, stack)
            if expected is not None and expected.skeleton is None and expected.paths is None:
                return result, b"", []
            skeleton, tensors = payload.split_tensors(result)
            return result, skeleton, self._conversions.shards(tensors)

    def _invoke(self, groups: Sequence[ProcessGroup], stack: contextlib.ExitStack) -> object:
        if self._values.any_poisoned(self._operands):
            raise Interrupted("an argument had already failed")
        call, settings = self._call, self._call.settings
        # Aliases, so that what the function does to their metadata stays its own affair.
        arguments = [operand.detach() for operand in self._operands]

        def resolve(reference: Any) -> object:
            if isinstance(reference, Grid):
                return LocalMesh.of(reference, self._groups.worker, settings.first_worker)
            kind, index, *details = reference
            if kind == "dtensor":
                spec, axes = details
                return self._conversions.argument(index, spec, [groups[k] for k in axes], stack)
            return arguments[index] if kind == "tensor" else groups[index]

        if self._owns_process:
            sys.path.extend(entry for entry in settings.path if entry not in sys.path)
        # Loading binds the names that the script imported from `random`, so it is inside this.
        with contextlib.nullcontext() if self._owns_generators else private_globals(self.seed):
            function, args, kwargs = payload.loads(call.payload, resolve)
            function = resolve_function(function)
            with self._watch_memory(function), self._ambient(settings):
                return function(*args, **kwargs)

    @functools.cached_property
    def _owns_generators(self) -> bool:
        """Other streams, actors and a local mesh's script draw from the process's too."""
        return self._owns_process and not self._groups.stream and not roles.actors

    def _watch_memory(self, function: object) -> contextlib.AbstractContextManager[None]:
        expected = self._call.expected
        # To look at a GPU's memory is to wait for it, so that is left to calls that wait anyway.
        watched = {
            at: operand
            for at, operand in enumerate(self._operands)
            if expected is None or (operand.is_cpu and at not in expected.writes)
        }
        if not watched or getattr(function, "namespace", None) == "aten":
            return contextlib.nullcontext()
        self._raw_writes = RawWrites(watched)
        if self._owns_process:
            watch_for_exposure()
        if expected is None or not self._owns_process:  # This finds a C extension's writes too.
            for operand in watched.values():
                if operand.is_cpu:
                    self._raw_writes.expose(operand)
        return self._raw_writes.watching()

    @contextlib.contextmanager
    def _ambient(self, settings: Settings) -> Iterator[None]:
        seed = self.seed
        with contextlib.ExitStack() as stack:
            stack.callback(running.reset, running.set(self))
            stack.enter_context(torch.enable_grad())
            for device_type, dtype in settings.autocast:
                stack.enter_context(torch.autocast(device_type, dtype))
            if self._owns_generators:
                seed_process(seed, self._groups.device_type)
                seed_globals(seed)
                if self._call.expected is None or self._call.groups:
                    self._watcher = WriteWatcher(self._operands)
            else:
                self._watcher = PrivateRngMode(self._operands, torch.Generator().manual_seed(seed))
            if self._owns_process and settings.default_dtype is not None:
                stack.enter_context(flags.holding({"default_dtype": settings.default_dtype}))
            stack.enter_context(self._watcher or contextlib.nullcontext())
            yield

    def _keep(
        self, result: object, skeleton: bytes, tensors: Sequence[torch.Tensor], expected: Signature
    ) -> None:
        if expected.skeleton is None and expected.paths is None:
            return
        if expected.skeleton and not payload.same_skeleton(expected.skeleton, skeleton):
            raise PredictionError(
                "returned another structure than it did before on such arguments. "
                "Pass what decides the structure as an argument."
            )
        if expected.paths not in (None, paths := tensor_paths(result)):
            raise PredictionError(
                f"returned tensors at {_places(paths)}, but {_places(expected.paths)} was predicted"
            )
        self._conversions.check(expected)
        results, _ = conform(tensors, self._local(expected), self._operands)
        self._values.store(self._call.outputs, results)


def _places(paths: Sequence[str] | None) -> str:
    return ", ".join(f"result{path}" for path in paths or ()) or "none"


def adopt(command: Adopt, values: Values, worker: int) -> None:
    operands = values.get(command.operands)
    expected = local_outputs(command.expected, operands, command.grid, worker)
    try:
        results, _ = conform(values.by_id.pop(command.call), expected, operands)
    except BaseException:
        values.make_placeholders(command.outputs, expected, operands)
        raise
    values.store(command.outputs, results)
