"""Give a remote function DTensors for its marked arguments, and take back those it returns."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from regent import _torch
from regent._comm.dtensors import from_dtensor, to_dtensor
from regent._common.grid import Grid
from regent._ir.calls import Signature
from regent._ir.layout import Sharding, dense_strides
from regent._ir.outputs import Output, describe
from regent._ir.specs import Spec
from regent._protocol.messages import CallFunction
from regent._sharding.templates import shard_spec
from regent._torch import storage_id
from regent._worker.conform import PredictionError


class DTensorConversions:
    """The DTensors of one rank's run of one call."""

    def __init__(self, call: CallFunction, operands: Sequence[torch.Tensor], worker: int) -> None:
        self._grid, self._first = call.grid, call.settings.first_worker
        self._operands, self._worker = operands, worker
        #: The whole tensor of each operand, and of each result, that is a DTensor.
        self._given: dict[int, Spec] = {}
        self._returned: dict[int, Spec] = {}
        self._dtensors: dict[int, torch.Tensor] = {}
        self._meshes: dict[str, DeviceMesh] = {}

    def argument(
        self, index: int, spec: Spec, groups: Sequence[ProcessGroup], stack: contextlib.ExitStack
    ) -> torch.Tensor:
        """An operand as a DTensor, which can communicate until `stack` is closed."""
        grid, device = self._grid, spec.device.type
        if device not in self._meshes:
            ranks = tuple(worker - self._first for worker in grid.workers)
            mesh = _torch.device_mesh(device, ranks, grid.sizes, groups)
            self._meshes[device] = stack.enter_context(mesh)
        if index not in self._given:
            sharding = spec.sharding or Sharding.replicated(grid.shape, spec.shape)
            shard, self._given[index] = self._operands[index].detach(), spec
            self._dtensors[index] = to_dtensor(shard, sharding, spec.strides, self._meshes[device])
        return self._dtensors[index]

    def shards(self, results: Sequence[Any]) -> list[torch.Tensor]:
        """`results` as plain detached tensors.

        The controller gives a storage one view, and cannot tell where in a global tensor a part
        of a shard lies. So what would share memory with a global tensor is copied, unless it is
        that very tensor.
        """
        self._dtensors.clear()
        shards = []
        for at, result in enumerate(results):
            if _torch.is_dtensor(result):
                shard, sharding = from_dtensor(result, self._grid, self._worker)
                whole = Spec(result.shape, result.stride(), shard.dtype, shard.device)
                self._returned[at] = whole.with_sharding(sharding)
                result = shard
            shards.append(_torch.awaited(result).detach())
        if not (self._given or self._returned):
            return shards
        users = Counter(map(storage_id, (*self._operands, *shards)))
        given = {storage_id(self._operands[index]) for index in self._given}
        for at, shard in enumerate(shards):
            if at not in self._returned:
                shards[at] = shard.clone() if storage_id(shard) in given else shard
            elif self._operand_that_is(shard, self._returned[at]) is None:
                shards[at] = self._laid_out(at, shard, is_shared=users[storage_id(shard)] > 1)
        return shards

    def _operand_that_is(self, shard: torch.Tensor, whole: Spec) -> int | None:
        def memory(tensor: torch.Tensor) -> object:
            return storage_id(tensor), tensor.storage_offset(), Spec.of(tensor)

        alike = (index for index, spec in self._given.items() if spec is whole)
        return next((i for i in alike if memory(self._operands[i]) == memory(shard)), None)

    def _laid_out(self, at: int, shard: torch.Tensor, is_shared: bool) -> torch.Tensor:
        """The shard of a new dense global tensor, in a storage of its own."""
        whole = self._returned[at]
        if not whole.dense:
            strides = dense_strides(whole.shape, whole.strides)
            whole = Spec(whole.shape, strides, whole.dtype, whole.device, sharding=whole.sharding)
        self._returned[at], expected = whole, shard_spec(whole, self._grid.point(self._worker))
        if is_shared or shard.storage_offset() or not expected.same_layout(Spec.of(shard)):
            return expected.empty().copy_(shard)
        return shard

    def describe(self, shards: Sequence[torch.Tensor]) -> Signature:
        """The outputs as the controller sees them, where a global one is whole."""
        outputs = list(describe(shards, self._operands))
        for at, whole in self._returned.items():
            same = self._operand_that_is(shards[at], whole)
            new = Output(whole, outputs[at].storage, 0, whole.nbytes)
            outputs[at] = new if same is None else Output(whole, same, 0, 0)
        return Signature(tuple(outputs), (), global_outputs=tuple(self._returned))

    def check(self, expected: Signature) -> None:
        """Shards can have the predicted shape and yet make another whole."""

        def global_layouts(specs: Mapping[int, Spec]) -> object:
            return {at: (spec.shape, spec.sharding) for at, spec in specs.items()}

        predicted = {at: expected.outputs[at].spec for at in expected.global_outputs}
        if global_layouts(self._returned) != global_layouts(predicted):
            raise PredictionError(
                "returned DTensors that differ from the prediction in position, shape or "
                "placements. Use propagate='cached', and pass what decides those as an argument."
            )


def local_outputs(
    expected: Signature, operands: Sequence[torch.Tensor], grid: Grid, worker: int
) -> Sequence[Output]:
    """Of a global tensor, a rank makes its own shard."""
    outputs = list(expected.outputs)
    for at, (spec, storage, _, _) in enumerate(outputs):
        if storage < len(operands) and at in expected.global_outputs:
            (outputs[at],) = describe([operands[storage]], operands)
        elif spec.sharding is not None:
            shard = shard_spec(spec, grid.point(worker))
            outputs[at] = Output(shard, storage, 0, shard.nbytes)
    return outputs
