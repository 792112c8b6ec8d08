"""Send a Python function, with its arguments, to run on the workers."""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch

from regent._actors.encoding import CollectedClaims
from regent._comm.dtensors import AsDTensor, dtensor_placements
from regent._common.call_sites import full_site
from regent._common.errors import DroppedError, RankMismatchError, WrongMeshError
from regent._common.future import Future
from regent._common.gpus import DEVICE_TYPES
from regent._common.grid import Grid, format_coords, mask_of
from regent._common.limits import check_message_size
from regent._common.locking import exclusive
from regent._ir.axis_types import View
from regent._ir.calls import Settings, Signature
from regent._ir.opaque import OpaqueRef
from regent._ir.outputs import Output
from regent._ir.schemas import Kwargs
from regent._ir.specs import GPU, Spec
from regent._protocol import messages
from regent._protocol.effects import Cause, Effects
from regent._rpc import payload
from regent._session import captures
from regent._sharding.placements import show
from regent._tensor import flags, joint_calls, known_values, reads, rng
from regent._tensor.activation import active_place
from regent._tensor.checks import check_call, first_place, require_gpus
from regent._tensor.pending import after_write
from regent._tensor.places import Place, Placed, Resident, State, Unpicklable, new_id
from regent._tensor.streams import Stream
from regent._tensor.tensor import WrapperTensor, announce, create, new_storages, state_of
from regent._tensor.uploads import check_upload, upload, warn_if_large

T = TypeVar("T")
#: The skeleton of a result that is just a tensor.
ONE_TENSOR = payload.split_tensors(torch.empty(0))[0]


class ProcessGroup(Unpicklable):
    """Inside a remote function, this becomes a `torch.distributed` group. See `Mesh`."""

    def __init__(self, place: Place, axes: tuple[int, ...]) -> None:
        self._place = place
        self._axes = axes
        #: Each stream that uses it has connections of its own.
        self._residents: dict[int, Resident] = {}
        #: Those that slices have made with it, and that may not have left yet.
        self._joint_calls: weakref.WeakSet[joint_calls.JointCall] = weakref.WeakSet()
        self._dropped = False

    def __repr__(self) -> str:
        return f"ProcessGroup({self.dims} of {self._place})"

    @property
    def dims(self) -> tuple[str, ...]:
        return tuple(self._place.grid.names[axis] for axis in self._axes)

    def size(self) -> int:
        return self._place.grid.size(self._axes)

    def drop(self) -> None:
        """Close the group's connections, after the calls already made with it."""
        self._issue_held_calls()
        self._dropped = True
        for resident in self._residents.values():
            resident.release()

    def _resident(self, stream: Stream) -> Resident:
        if stream._number not in self._residents:
            self._residents[stream._number] = Resident(self._place.on_stream(stream).route)
        return self._residents[stream._number]

    def _issue_held_calls(self) -> None:
        for joint_call in list(self._joint_calls):
            joint_call.issue()

    def _members(self, place: Place) -> int:
        """The mask of all that share a group with a rank of `place`."""
        if place is self._place:
            return place.route.mask
        groups = {self._place.grid.group(worker, self._axes) for worker in place.grid.workers}
        return mask_of(member for group in groups for member in group)

    def _check(self, place: Place) -> None:
        if self._dropped:
            raise DroppedError(f"{self} was dropped. Make another with process_group().")
        if place.session is not self._place.session or place.route.mask & ~self._place.route.mask:
            raise WrongMeshError(
                f"the call runs on {place}, and not all of its ranks are in {self}. Make the "
                "group from the mesh that the call runs on, or from one that it is a slice of."
            )


class Request:
    """One call, pickled. Tensors, meshes and groups are found wherever they are nested."""

    def __init__(
        self,
        name: str,
        function: Any,
        args: Sequence[Any],
        kwargs: Kwargs,
        place: Place | None = None,
        random: bool = True,
        takes_global: bool = False,
        any_view: bool = False,
    ) -> None:
        self.name, self.function = name, function
        self.tensors: list[torch.Tensor] = []
        self.groups: list[ProcessGroup] = []
        self._meshes: list[Place] = []
        self._resident_ids: set[int] = set()
        #: What has to stay on the workers until the call has run.
        self.keeps: tuple[object, ...] = ()
        self._references: dict[int, tuple[str, int]] = {}
        #: The positions of the tensors that arrive as DTensors, and of those that arrive plain.
        self.dtensors: set[int] = set()
        self._plain: set[int] = set()
        self._random, self._per_rank = random, not takes_global
        # The engine's own functions draw nothing. Some wait for long, as a pipe's do, and must not
        # hold up a change of flags.
        is_operator = isinstance(function, str) and function.startswith("torch:ops.")
        self.flags = flags.current if random or is_operator else None
        self.autocast = autocast_settings()
        try:
            with CollectedClaims() as claims:
                self.payload = payload.dumps((function, args, kwargs), self._reference)
            self.keeps += tuple(claims)
        except Exception as error:
            raise TypeError(
                f"cannot send {name} to the workers: {error}. The function, what it closes over "
                "and its arguments must be picklable; create other things inside it."
            ) from error
        remedy = "Pass large data as tensors, or load it on the workers."
        check_message_size(len(self.payload), f"{name} with its arguments", remedy)
        place = place or first_place(self.named) or active_place()
        if place is None:
            raise ValueError(
                f"{name} has no remote tensor among its arguments, so it needs an active mesh. "
                "Call it under mesh.activate()."
            )
        self.place = place
        self._any_view = range(len(self.tensors)) if any_view else self.dtensors - self._plain
        #: The mesh whose other slices it communicates with, if it runs on only part of a group.
        self._parent = self._find_parent() if self.groups else None
        self.check()

    def _find_parent(self) -> Place | None:
        place, parents = self.place, set[Place]()
        for group in self.groups:
            group._check(place)
            if (members := group._members(place)) != place.route.mask:
                place.route.to(members).check()
                parents.add(group._place.on_stream(place.stream))
        if len(parents) > 1:
            raise WrongMeshError(
                f"{self.name} runs on {place}, with groups of several larger meshes: "
                f"{', '.join(sorted(map(repr, parents)))}. Make them all from one."
            )
        return next(iter(parents), None)

    @property
    def named(self) -> list[tuple[str, torch.Tensor]]:
        return [(f"tensor{index}", tensor) for index, tensor in enumerate(self.tensors)]

    def _reference(self, item: object) -> object:
        if isinstance(item, Placed):
            self._meshes.append(item._place)
            return item._place.grid
        if isinstance(item, OpaqueRef):
            if not isinstance(item._ticket, WrapperTensor):
                raise TypeError("an OpaqueRef has to come from a remote function")
            self.may_write([item._ticket])
        if isinstance(item, AsDTensor):
            return self._dtensor_reference(item.tensor)
        if not isinstance(item, torch.Tensor | ProcessGroup):
            return None
        kind, index = reference = self._listed(item)
        if kind == "tensor":
            self._plain.add(index)
        return reference

    def _dtensor_reference(self, tensor: Any) -> Any:
        """The tensor may have changed since it was marked."""
        spec, state = tensor._ref.spec, state_of(tensor)
        place, names = state.place, state.place.grid.names
        if state.view is View.PER_RANK:
            raise TypeError("a tensor has become per-rank since as_dtensor marked it")
        if spec.sharding is not None:
            dtensor_placements(spec.sharding, names)
        if not place.axis_groups:
            place.axis_groups = [ProcessGroup(place, (axis,)) for axis in range(len(names))]
        _, index = self._listed(tensor)
        self.dtensors.add(index)
        return "dtensor", index, spec, [self._listed(group)[1] for group in place.axis_groups]

    def _listed(self, item: torch.Tensor | ProcessGroup) -> tuple[str, int]:
        if id(item) not in self._references:
            kind = "tensor" if isinstance(item, torch.Tensor) else "group"
            found: list[Any] = self.tensors if kind == "tensor" else self.groups
            self._references[id(item)] = (kind, len(found))
            found.append(item)
        return self._references[id(item)]

    def replace_sharded(self, convert: Callable[[WrapperTensor], WrapperTensor]) -> None:
        """Send ``convert(t)`` in place of each tensor that is split or has a sum pending."""
        for at, tensor in enumerate(self.tensors):
            is_sharded = isinstance(tensor, WrapperTensor) and tensor._ref.spec.sharding
            if is_sharded and at not in self.dtensors:
                self.tensors[at] = convert(tensor)  # type: ignore[arg-type]

    def may_write(self, tensors: Iterable[torch.Tensor]) -> None:
        """These belong to an object on the workers, so count them as written."""
        self._resident_ids.update(map(id, tensors))

    @property
    def residents(self) -> list[int]:
        """The positions of the tensors that belong to objects, which any call may change."""
        return [at for at, tensor in enumerate(self.tensors) if id(tensor) in self._resident_ids]

    def check(self, written: Sequence[int] = (), differentiable: bool = True) -> None:
        place = self.place
        views, parent = (self._per_rank, self._any_view), self._parent
        with joint_calls.joining(parent, self.tensors) if parent else contextlib.nullcontext():
            check_call(self.name, self.named, place, written, differentiable, *views)
        for tensor in self.tensors:
            if not isinstance(tensor, WrapperTensor):
                check_upload(tensor, place)
        for group in self.groups:
            group._check(place)
            if self._parent is None:
                group._issue_held_calls()
        if self._parent is not None:
            self._check_joining(self._parent)
        for mesh in self._meshes:
            if mesh.session is not place.session or place.route.mask & ~mesh.route.mask:
                raise WrongMeshError(
                    f"{self.name} runs on {place}, and not all of its ranks are in the "
                    f"argument {mesh}. Pass a mesh that contains them."
                )

    def _check_joining(self, parent: Place) -> None:
        if capture := captures.current():
            capture.refuse(
                f"calls {self.name} on only part of a process group",
                "Make such calls outside, or send the tensor with to_mesh().",
            )
        held = parent.joint_call and parent.joint_call.flags
        if held and self.flags and held is not self.flags:
            raise RuntimeError(
                f"{self.name} runs together with earlier calls on slices of {parent}, and a flag "
                "of PyTorch's has changed since. Use one of their results before changing it."
            )

    def _require_whole_groups(self) -> None:
        """For a call that is waited for."""
        if self._parent is not None:
            raise WrongMeshError(
                f"{self.name} runs on {self.place}, which is only part of a process group of "
                f"{self._parent}. It cannot be waited for, since it may need calls that the other "
                "ranks have yet to get. Give it a propagate= that predicts its result, or make "
                "the group from the mesh that the call runs on."
            )

    def load(
        self,
        tensors: Sequence[object],
        group: Callable[[ProcessGroup], object],
        mesh: Callable[[Grid], object],
    ) -> Any:
        """Unpickle ``(function, args, kwargs)`` here, with stand-ins for what workers hold."""
        groups = [group(ref) for ref in self.groups]

        def resolve(reference: Any) -> object:
            if isinstance(reference, Grid):
                return mesh(reference)
            return (tensors if reference[0] == "tensor" else groups)[reference[1]]

        return payload.loads(self.payload, resolve)

    def _operands(self) -> list[WrapperTensor]:
        operands = []
        for tensor in self.tensors:
            if not isinstance(tensor, WrapperTensor):
                warn_if_large(tensor)
                tensor = upload(tensor, self.place)
            if tensor._ref.storage.state.known:  # The function may write it, or keep it to.
                known_values.forget(tensor._ref.storage)
            operands.append(tensor)
        return operands

    def _command(
        self, operands: Sequence[WrapperTensor], id_: int, expected: Signature | None, **fields: Any
    ) -> messages.CallFunction:
        place = self.place
        states = [state_of(t) for at, t in enumerate(operands) if at not in self.dtensors]
        seeding, _ = rng.seeding(place, states)
        settings = Settings(
            rng.next_seed() if self._random else 0,
            seeding,
            self.flags.values["default_dtype"] if self.flags else None,
            self.autocast,
            tuple(sys.path),
            place.first_worker,
        )
        groups = tuple((g._resident(place.stream).id, g._place.grid, g._axes) for g in self.groups)
        ids = tuple(operand._ref.id for operand in operands)
        return messages.CallFunction(
            id_, self.payload, ids, place.grid, settings, expected, groups=groups, **fields
        )

    def _issue(
        self,
        command: Callable[[tuple[int, ...]], messages.Command],
        signature: Signature,
        operands: Sequence[WrapperTensor],
        state: State,
    ) -> list[WrapperTensor]:
        place, outputs = self.place, signature.outputs
        if any(output.spec.device == GPU for output in outputs):
            require_gpus(place)
        storages = [operand._ref.storage for operand in operands]
        states = [
            place.global_state if at in signature.global_outputs else state
            for at in range(len(outputs))
        ]
        results = create(outputs, operands, storages, states)
        announce([t._ref for t in results], [t._ref for t in operands], self.name)
        # If the call fails, an output that views an operand can only be poisoned along with it.
        viewed = {output.storage for output in outputs if output.storage < len(operands)}
        writes = (*viewed.union(signature.writes), *new_storages(outputs, len(operands)))
        effects = Effects(self.name, place.grid, range(len(operands)), writes, len(results))
        effects.mutates, effects.keeps = signature.writes, (*self.groups, *self.keeps)
        effects.uses_groups, effects.is_function = bool(self.groups), True
        effects.flags = self.flags
        ids = tuple(result._ref.id for result in results)
        if self._parent is None:
            place.route.send(command(ids), effects, storages, full_site())
        else:
            entry = (place.route, command(ids), effects, storages, full_site())
            joint_call = joint_calls.hold(self._parent, entry, [*operands, *results])
            for group in self.groups:
                group._joint_calls.add(joint_call)
        for ref in (result._ref for result in results if result.numel()):
            # The function may have grown an argument's storage, as ``out=`` does.
            ref.storage.nbytes = max(ref.storage.nbytes, ref.offset + ref.spec.nbytes)
        self._note_writes(operands, signature.writes, state)
        return results

    @exclusive
    def _note_writes(
        self, operands: Sequence[WrapperTensor], written: Sequence[int], state: State
    ) -> None:
        for index, operand in enumerate(operands):
            storage = operand._ref.storage
            if index in written and not storage.state.read_only:
                new = self.place.varying if id(operand) in self._resident_ids else state
                new = self.place.global_state if index in self.dtensors else new
                storage.state = self.place.joined([storage.state, new]).but(
                    pending=storage.state.pending
                )
                torch.autograd.graph.increment_version(operand)
                after_write(operand)
            elif storage.state.known:  # If it writes after all, a read has to find that failure.
                storage.state = storage.state.but(known=False)

    def send(self, signature: Signature, skeleton: bytes, state: State) -> Any:
        """Queue the call, trusting `signature`, and return its result."""
        if self._resident_ids:
            signature = signature._replace(writes=tuple({*signature.writes, *self.residents}))
            self.check(signature.writes)
        operands = self._operands()

        def command(outputs: tuple[int, ...]) -> messages.CallFunction:
            return self._command(operands, new_id(), signature, outputs=outputs)

        results = self._issue(command, signature, operands, state)
        if len(self.payload) > 1 << 16:
            self.place.route.wait()
        return payload.loads(skeleton, results.__getitem__)

    def send_for(self, specs: Sequence[Spec], skeleton: bytes, state: State) -> Any:
        """`send`, for a function that returns a list of new tensors to put into `skeleton`."""
        first = len(self.tensors)
        outputs = tuple(Output(spec, first + at, 0, spec.nbytes) for at, spec in enumerate(specs))
        paths = tuple(f"[{at}]" for at in range(len(specs)))
        return self.send(Signature(outputs, (), paths=paths), skeleton, state)

    def observe(self, state: State, writes: Sequence[int] = ()) -> tuple[Any, Signature]:
        """Run the call now, on every rank, and learn from that what it returns and writes."""
        self._require_whole_groups()
        captures.forbid_waiting(f"the result of {self.name}, whose shape depends on the data")
        writes = (*writes, *self.residents)
        self.check(writes)
        return self.place.session.engine.observe(self, state, writes)

    def observe_on_workers(self, state: State, writes: Sequence[int]) -> tuple[Any, Signature]:
        place, operands = self.place, self._operands()
        held = Resident(place.route)
        command = self._command(operands, held.id, None)
        effects = Effects(self.name, place.grid, range(len(operands)), writes, flags=self.flags)
        effects.uses_groups = bool(self.groups)
        storages = [operand._ref.storage for operand in operands]
        written: Sequence[int] = range(len(operands))  # Until the workers say otherwise.
        try:
            seen = reads.ask(place, place.grid.workers, command, effects, storages, list).result()
            written = sorted(
                {index for signature in seen for index in signature.writes}.union(self.residents)
            )
        finally:
            self._note_writes(operands, written, state)
        signature = self._agree(seen, len(operands))._replace(writes=tuple(written))
        self.check(written)

        def adopt(outputs: tuple[int, ...]) -> messages.Adopt:
            expected = signature._replace(skeleton=None)
            return messages.Adopt(held.id, command.operands, expected, outputs, place.grid)

        results = self._issue(adopt, signature._replace(writes=()), operands, state)
        assert signature.skeleton is not None
        return payload.loads(signature.skeleton, results.__getitem__), signature

    def _agree(self, seen: Sequence[Signature], operand_count: int) -> Signature:
        def essentials(signature: Signature) -> object:
            """The layout of a new tensor can be repaired, so it need not agree."""
            return signature.global_outputs, [
                o
                if o.storage < operand_count
                else (o.spec.with_shape(o.spec.shape), o.spec.sharding, o.storage)
                for o in signature.outputs
            ]

        grid = self.place.grid
        for worker, signature in zip(grid.workers, seen, strict=True):
            alike = payload.same_skeleton(signature.skeleton or b"", seen[0].skeleton or b"")
            if not alike or essentials(signature) != essentials(seen[0]):
                shown = "".join(
                    f"\n  {format_coords(grid.coords(w))}: {_show(s, operand_count, grid)}"
                    for w, s in ((grid.workers[0], seen[0]), (worker, signature))
                )
                raise RankMismatchError(
                    f"{self.name} gave results that differ between ranks in shape, in aliasing or "
                    f"in a plain value:{shown}\nA remote tensor has one shape on all ranks. Pad or "
                    "mask instead, or keep such values inside a remote function."
                )
        return seen[0]

    def fetch_from(self, worker: int) -> Future[Any]:
        """Run the call on one rank, once its arguments are known to be clean on all."""
        return self._fetch([worker], lambda results: results[0])

    def fetch_from_each(self, workers: Sequence[int]) -> Future[list[Any]]:
        """`fetch_from`, for several ranks at once."""
        return self._fetch(workers, list)

    def _fetch(self, workers: Sequence[int], pick: Callable[[list[Any]], T]) -> Future[T]:
        captures.forbid_waiting(f"one rank to run {self.name}")
        if writes := tuple(self.residents):
            self.check(writes)
        return self.place.session.engine.fetch(self, workers, pick)

    def fetch_from_workers(
        self, workers: Sequence[int], pick: Callable[[list[Any]], T]
    ) -> Future[T]:
        writes = tuple(self.residents)
        place, operands, id_, mask = self.place, self._operands(), new_id(), mask_of(workers)
        command = self._command(operands, id_, Signature((), writes), reply=True)
        storages = [operand._ref.storage for operand in operands]
        session, everything = place.session, range(len(operands))

        def judge(cause: Cause | None, replies: object) -> None:
            session.send(messages.Signal(mask, messages.OperandVerdict(id_, cause is None)))

        def decode(replies: list[Any]) -> T:
            return pick([_unpack(*reply) for reply in replies])

        if operands:
            # A batch of its own, so that the workers acknowledge it before they start to wait.
            # An object may have been poisoned by a call that ran on any one other rank.
            effects = Effects(self.name, reads=everything, answer=judge)
            route = place.route if writes else place.route.to(mask)
            route.send([], effects, storages, full_site())
            place.session.flush()
        effects = Effects(
            self.name, place.grid, everything, writes, keeps=self.keeps, flags=self.flags
        )
        future = reads.ask(place, workers, command, effects, storages, decode)
        if writes:
            self._note_writes(operands, writes, place.varying)
        return future


def _unpack(skeleton: bytes, shards: Sequence[Any]) -> object:
    return payload.loads(skeleton, [*map(payload.unpack, shards)].__getitem__)


def autocast_settings() -> tuple[tuple[str, torch.dtype], ...]:
    enabled = [device for device in DEVICE_TYPES if torch.is_autocast_enabled(device)]
    return tuple((device, torch.get_autocast_dtype(device)) for device in enabled)


def _show(signature: Signature, operand_count: int, grid: Grid) -> str:
    def describe(index: int) -> object:
        spec, storage, offset, _ = signature.outputs[index]
        view = f" viewing tensor{storage} from byte {offset}" if storage < operand_count else ""
        split = f" as {show(spec.sharding, grid.names)}" if spec.sharding else ""
        return f"{'DTensor of ' * (index in signature.global_outputs)}{spec}{split}{view}"

    return repr(payload.loads(signature.skeleton or b"", describe))[:300]
