"""Run batches of commands in order, and report what failed.

A failure never stops the stream. The command's outputs become placeholders, the commands
that would read them are skipped, and everything else carries on.
"""

from __future__ import annotations

import pickle
import sys
from collections.abc import Callable, Iterable
from typing import Any

from regent._comm.groups import Groups
from regent._common.logs import WorkerLog, process_log
from regent._common.tracebacks import Raised
from regent._ir.outputs import fresh
from regent._ir.templates import CoordinateTemplate, OpTemplate, ReduceTemplate, TransferTemplate
from regent._protocol import messages
from regent._protocol.messages import Batch, CommandId, Done, Failure
from regent._rpc import payload
from regent._rpc.interrupts import discard
from regent._sharding import templates as sharded
from regent._worker import instruments, redistribution, slabs
from regent._worker.binding import Bound, BoundOp, Command, bound_for
from regent._worker.communication import BoundCoordinate, BoundReduce
from regent._worker.exchanges import BoundExchangingOp
from regent._worker.functions import Invocation, adopt
from regent._worker.joint_calls import JointInvocation
from regent._worker.process_groups import failed_at
from regent._worker.repeats import Repeats, Stretch, with_stretches
from regent._worker.replay import BoundProgram
from regent._worker.resharding import BoundReshard
from regent._worker.sharded import BoundShardedOp
from regent._worker.stream_events import StreamEvents
from regent._worker.transfers import BoundTransfer
from regent._worker.values import Values, require_memory

_BINDERS: dict[type, type[Bound]] = {
    OpTemplate: BoundOp,
    CoordinateTemplate: BoundCoordinate,
    ReduceTemplate: BoundReduce,
    TransferTemplate: BoundTransfer,
    sharded.ShardedOpTemplate: BoundShardedOp,
    sharded.ExchangingOpTemplate: BoundExchangingOp,
    sharded.AllocateTemplate: redistribution.BoundAllocate,
    sharded.AliasTemplate: redistribution.BoundAlias,
    sharded.LocalViewTemplate: redistribution.BoundLocalView,
    sharded.MoveTemplate: redistribution.BoundMove,
    sharded.StartTemplate: redistribution.BoundStart,
    sharded.FinishTemplate: redistribution.BoundFinish,
    sharded.ReshardTemplate: BoundReshard,
}


def commands_of(batch: Batch) -> list[Any]:
    commands = pickle.loads(batch.commands)
    return commands if batch.options is None else with_stretches(commands, batch.options)


class Executor:
    """Runs the batches of one stream."""

    def __init__(self, groups: Groups, owns_process: bool, main: Executor | None = None) -> None:
        self.worker = groups.worker
        self.groups = groups
        self.values: Values = main.values if main else Values()
        self._events: StreamEvents = main._events if main else StreamEvents(self.values, groups)
        self.log: WorkerLog = main.log if main else process_log if owns_process else WorkerLog()
        #: The batch that it is running or 0, the command in it, and a count of steps within those.
        self.running = self.position = self.ticks = 0
        #: Within a replay, the latest step that may wait for others.
        self.step = -1
        #: Whether the batch's kernels are launched by one command at a time.
        self._is_in_order = True
        if groups.gpu is not None:
            groups.gpu.launching = lambda: CommandId(self.running, self.position, self.step)
        self.has_ended = False
        #: While a batch is watched: told of each step of a replay, just before it runs.
        self.mark: Callable[[int | None, object], None] | None = None
        self.owns_process = owns_process
        #: The operands that a remote function wrote to before it raised.
        self._written: tuple[int, ...] = ()
        #: Of the batch that it is running.
        self.failures: list[Failure] = []
        self._handlers: dict[type, Callable[[Any], object]] = {
            messages.Define: self._define,
            messages.Put: self._put,
            messages.PutSlab: lambda command: slabs.put(command, self.values),
            messages.FetchSlabs: self._fetch_slabs,
            messages.Drop: lambda command: self.values.drop(command.id),
            messages.ResizeStorage: self._resize,
            list: self._fetch,
            messages.CallFunction: self._call,
            messages.CallJointly: self._call_jointly,
            messages.Adopt: lambda command: adopt(command, self.values, self.worker),
            messages.Post: lambda command: self._events.post(command, groups.interrupts),
            messages.Collect: lambda command: self._events.collect(command, groups.interrupts),
            messages.EndStream: lambda command: setattr(self, "has_ended", True),
            messages.Extend: self._extend,
            messages.Measure: lambda c: instruments.perform(c, self.values, groups, owns_process),
            messages.Replay: self._replay,
            Stretch: Repeats(self, groups.on_gpu).run,
        }

    def for_stream(self, stream: int) -> Executor:
        return Executor(self.groups.for_stream(stream), self.owns_process, self)

    def run(self, batch: Batch, commands: Iterable[Any] | None = None) -> Done:
        if batch.broken:
            self.groups.start_epochs(batch.broken)
        self.running, self.failures, self._is_in_order = batch.seq, [], batch.options is None
        done = Done(batch.seq, 1 << self.worker, self.failures, [])
        by_id, poisoned = self.values.by_id, self.values.poisoned.data  # type: ignore[attr-defined]
        for self.position, command in enumerate(commands or commands_of(batch)):
            kind = type(command)
            try:
                if kind is int:
                    by_id.pop(command, None)
                elif kind is tuple and not poisoned:
                    by_id[command[0]].run(command)
                elif (value := self.perform(command)) is not None:
                    reply = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
                    done.replies.append((self.worker, self.position, reply))
            except BaseException as error:
                self.recover(command, error)
        self.running = self.position = 0
        return done

    def perform(self, command: object) -> object:
        """Run any command, and return its reply if it has one."""
        if type(command) is int:
            self.values.by_id.pop(command, None)
        elif type(command) is not tuple:
            return self._handlers[type(command)](command)
        elif self.values.poisoned:
            self._run_despite_poison(bound_for(command, self.values), command)
        else:
            self.values.by_id[command[0]].run(command)
        return None

    def reach(self, step: int) -> None:
        self.step = step

    def attempt(self, command: object, step: int) -> None:
        self.step = step
        try:
            self.perform(command)
        except BaseException as error:
            self.recover(command, error, step)

    def recover(self, command: object, error: BaseException, step: int | None = None) -> None:
        """Report a failure, unless it only follows from one in the same replay."""
        if self.groups.gpu is not None:
            self.groups.gpu.require_context(self.position if self._is_in_order else sys.maxsize)
        written, self._written = self._written, ()
        failure = Failure(self.worker, self.position, *Raised.of(error), failed_at(error), written)
        if step is None:
            self.failures.append(failure)
        elif not any(earlier.position == self.position for earlier in self.failures):
            self.failures.append(failure._replace(written=(), step=step))
        if type(command) is tuple:
            bound_for(command, self.values).make_placeholders(command)

    def _extend(self, command: messages.Extend) -> None:
        self.values.by_id.setdefault(command.id, BoundProgram()).extend(command, self.worker)

    def _replay(self, command: messages.Replay) -> None:
        try:
            self.values.by_id[command.id].replay(command, self)
        finally:
            self.step = -1

    def _run_despite_poison(self, bound: Bound, command: Command) -> None:
        """Run a template while some storage is poisoned."""
        if bound.communicates:
            return bound.run(command)
        template, operands = bound.template, bound.operands(command)
        only_views = all(output.storage < len(operands) for output in template.outputs)
        if only_views and not template.writes:
            bound.run(command)
        elif self.values.any_poisoned(operands[index] for index in template.reads):
            bound.make_placeholders(command)
        else:
            require_memory(operands)
            bound.run(command)
            self.values.unpoison(operands[index] for index in template.writes)

    def _define(self, command: messages.Define) -> None:
        template = pickle.loads(command.template)
        self.values.by_id[command.id] = _BINDERS[type(template)](template, self.values, self.groups)

    def _put(self, command: messages.Put) -> None:
        data = command.payload
        try:
            if data.data is None:
                self.values.by_id[command.id] = data.spec.empty().zero_()
            else:
                self.values.by_id[command.id] = payload.unpack(data).to(data.device_type)
        except BaseException:
            self.values.make_placeholders([command.id], [fresh(data.spec, 0)], [])
            raise

    def _resize(self, command: messages.ResizeStorage) -> None:
        tensor = self.values.by_id[command.id]
        try:
            tensor.untyped_storage().resize_(command.nbytes)
        except BaseException:
            self.values.poison([tensor])
            raise

    def _fetch(self, ids: list[int]) -> list[tuple[tuple[int, ...], bytes]] | None:
        tensors = self.values.get(ids)
        return None if self.values.any_poisoned(tensors) else list(map(payload.elements, tensors))

    def _fetch_slabs(self, command: messages.FetchSlabs) -> bool:
        for _ in slabs.send(command, self.values, self.groups):
            self.ticks += 1
        return True

    def _call(self, command: messages.CallFunction) -> object:
        invocation = Invocation(command, self.values, self.groups, self.owns_process, self.log)
        try:
            reply = invocation.run()
        except BaseException:
            self._written = invocation.written
            invocation.make_placeholders()
            raise
        if command.expected is None and (written := invocation.written):
            # If another rank failed before it wrote these, the ranks no longer agree on them.
            self.failures.append(
                Failure(self.worker, self.position, "", [], "", None, 0.0, written, raised=False)
            )
        return reply

    def _call_jointly(self, command: messages.CallJointly) -> None:
        invocation = JointInvocation(command, self.values, self.groups, self.owns_process, self.log)
        try:
            invocation.run()
        except BaseException as error:
            self._written = invocation.written
            invocation.make_placeholders()
            self.recover(command, error)
            self.failures[-1] = self.failures[-1]._replace(step=invocation.step)

    def close(self) -> None:
        self.values.by_id.clear()
        self.disconnect()

    def disconnect(self) -> None:
        """Close this stream's connections, those of the script's process groups included."""
        discard([self.values.by_id.pop(id_, None) for id_ in self.groups.process_group_ids])
        self.groups.close()
        self.groups.interrupts.close()
