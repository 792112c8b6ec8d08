"""A program on the workers, with the means to make its outputs on the controller."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from regent._common.call_sites import Site
from regent._ir.specs import Spec
from regent._protocol.messages import ReplayOptions
from regent._replay import passes
from regent._replay.programs import Program, is_step
from regent._session.routes import Route
from regent._spmd.adapters import Origins
from regent._tensor.graph import Node
from regent._tensor.places import State, new_id
from regent._tensor.tensor import StorageMeta, TensorRef, announce
from regent._typecheck.operands import Partition


class RefRecord(NamedTuple):
    """What a `TensorRef` said, without keeping its tensor alive."""

    id: int
    spec: Spec
    storage: StorageMeta
    offset: int
    partition: Partition = None

    @staticmethod
    def of(ref: TensorRef) -> RefRecord:
        return RefRecord(ref.id, ref.spec, ref.storage, ref.offset, ref.partition)


def written_by(nodes: Sequence[Node]) -> set[StorageMeta]:
    return {storage for node in nodes for storage in node.mutates}


def written_among(nodes: Sequence[Node], outer: Iterable[StorageMeta]) -> set[StorageMeta]:
    """What is written through a cast or a borrow is known by its root."""
    roots = {storage.root or storage for storage in written_by(nodes)}
    return {storage for storage in outer if (storage.root or storage) in roots}


def _overwritten_first(nodes: Sequence[Node]) -> set[StorageMeta]:
    """The storages whose earlier contents, and so whose earlier failures, do not matter."""
    read: set[StorageMeta] = set()
    overwritten: set[StorageMeta] = set()
    for node in nodes:
        read.update(storage for storage in node.reads if storage not in overwritten)
        overwritten.update(storage for storage in node.writes if storage not in read)
    return overwritten


class _RemoteResult(NamedTuple):
    spec: Spec
    #: A position among the inputs' storages, then the captured ones, and then the new ones.
    storage: int
    #: From the input's own offset, or else from the start of the storage.
    offset: int
    partition: Partition


class RecordedCall:
    """`homes` has the inputs and all that `nodes` make. `captured` are the others' storages."""

    def __init__(
        self,
        name: str,
        nodes: Sequence[Node],
        inputs: Sequence[RefRecord],
        outputs: Sequence[RefRecord],
        captured: Sequence[StorageMeta],
        homes: Mapping[int, Route],
        options: ReplayOptions,
    ) -> None:
        storages = [*(ref.storage for ref in inputs), *captured]
        self._shared, self._captured = len(storages), list(captured)
        self._new: list[tuple[State, int, Origins]] = []
        self._results = []
        positions = {storage: at for at, storage in reversed(list(enumerate(storages)))}
        for _, spec, storage, offset, partition in outputs:
            if (at := positions.setdefault(storage, len(storages))) == len(storages):
                storages.append(storage)
                state = storage.state.place.state(storage.state.view, storage.types)
                self._new.append((state, storage.nbytes, storage.origins))
            offset -= inputs[at].offset if at < len(inputs) else 0
            self._results.append(_RemoteResult(spec, at, offset, partition))
        given, results, homes = [r.id for r in inputs], [r.id for r in outputs], dict(homes)
        steps = passes.improve([*filter(is_step, nodes)], results, homes)
        self._program = Program(steps, given, results, homes, options)
        written, fresh = written_among(nodes, storages), _overwritten_first(nodes)
        outer = list(enumerate(storages[: self._shared]))
        writes = [at for at, storage in outer if storage in written]
        reads = [at for at, storage in outer if storage not in fresh]
        self._program.declare(name, reads, [*writes, *range(self._shared, len(storages))])

    def run(self, inputs: Sequence[TensorRef], seeds: Sequence[int], site: Site) -> list[TensorRef]:
        self._program.make_room()
        storages = [*(ref.storage for ref in inputs), *self._captured]
        for state, nbytes, origins in self._new:
            storages.append(StorageMeta(state, nbytes))
            storages[-1].origins = origins
        outputs = []
        for spec, at, offset, partition in self._results:
            start = inputs[at].offset if at < len(inputs) else 0
            outputs.append(TensorRef(new_id(), spec, storages[at], start + offset))
            if partition:
                outputs[-1].partition = partition
        self._program.run([ref.id for ref in (*inputs, *outputs)], seeds, storages, site)
        announce(outputs, inputs, "that was compiled")
        return outputs
