"""Run the built-in collectives and transfers.

Peers are waiting, so a rank whose operand is poisoned still joins, with zeros. The
controller knows which results that poisons.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from regent._comm import collectives
from regent._comm.collectives import Communicator
from regent._comm.groups import Members
from regent._common.gpus import ACCELERATOR
from regent._ir.templates import CoordinateTemplate, ReduceTemplate, TransferTemplate
from regent._worker.binding import Bound, Command
from regent._worker.values import require_memory


class BoundCoordinate(Bound):
    template: CoordinateTemplate

    @functools.cached_property
    def _index(self) -> int:
        return self.template.grid.index(self.worker, self.template.axes)

    def run(self, command: Command) -> None:
        self.store(command, self.template.outputs[0].spec.empty().fill_(self._index))


class BoundCommunication(Bound):
    communicates = True
    #: The groups that this rank takes part in, in an order that all ranks share.
    peer_groups: list[Members]

    def run(self, command: Command) -> None:
        try:
            operands = self.operands(command)
            require_memory(operands)
            poisoned = self.values.any_poisoned(operands)
            self.exchange(command, [torch.zeros_like(t) if poisoned else t for t in operands])
        except BaseException:
            self.groups.abandon(self.peer_groups)
            raise
        if poisoned:
            self.make_placeholders(command)

    def exchange(self, command: Command, operands: list[torch.Tensor]) -> None:
        raise NotImplementedError


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
        return tensor
    return tensor.resolve_conj().resolve_neg().contiguous()


class BoundReduce(BoundCommunication):
    template: ReduceTemplate

    def _bind(self) -> None:
        members = self.template.grid.group(self.worker, self.template.axes)
        self.peer_groups = [members] if len(members) > 1 else []

    def exchange(self, command: Command, operands: list[torch.Tensor]) -> None:
        template, (operand,) = self.template, operands
        data = _plain(operand)
        if self.peer_groups and operand.numel():
            keeps_input = bool(template.outputs) and data is operand
            reduce = functools.partial(self._reduce, data, keeps_input)
            device = "cpu" if data.is_cpu else ACCELERATOR.type
            result = self.groups.run(self.peer_groups, device, reduce)
        else:
            shape = template.outputs[0].spec.shape if template.outputs else data.shape
            result = data.clone().reshape(shape)
        if template.outputs:
            self.store(command, result)
        elif result is not operand:
            operand.copy_(result)

    def _reduce(self, data: torch.Tensor, keeps_input: bool, backend: Communicator) -> torch.Tensor:
        reduction, scatter = self.template.reduction, self.template.scatter
        if reduction == "stack":
            return (collectives.all_to_all if scatter else collectives.all_gather)(backend, data)
        all_reduce = collectives.all_reduce if keeps_input else collectives.all_reduce_
        reduce: Callable[..., torch.Tensor] = collectives.reduce_scatter if scatter else all_reduce
        if reduction == "avg":
            return reduce(backend, data, "sum").div_(backend.size())
        return reduce(backend, data, reduction)


class BoundTransfer(BoundCommunication):
    """Each sender with its receivers is one broadcast; the reverse is one sum."""

    template: TransferTemplate
    spans_meshes = True

    def _bind(self) -> None:
        edges = self.template.edges
        self._sums = len({receiver for _, receiver in edges}) < len(edges)
        by_root: dict[int, set[int]] = defaultdict(set)
        for sender, receiver in edges:
            by_root[receiver if self._sums else sender].update((sender, receiver))
        ordered = [(root, tuple(sorted(members))) for root, members in sorted(by_root.items())]
        #: The root and the members of each collective that this rank takes part in.
        self._rooted = [(root, m) for root, m in ordered if self.worker in m and len(m) > 1]
        self.peer_groups = list(dict.fromkeys(members for _, members in self._rooted))
        self._sends = any(sender == self.worker for sender, _ in edges)
        self._keeps = (self.worker, self.worker) in edges
        self._receives = self.worker in self.template.receivers

    def operands(self, command: Command) -> list[torch.Tensor]:
        return super().operands(command) if self._sends else []

    def make_placeholders(self, command: Command) -> None:
        if self._receives:
            self.values.make_placeholders(self.output_ids(command), self.template.outputs, [])

    def exchange(self, command: Command, operands: list[torch.Tensor]) -> None:
        spec = self.template.outputs[0].spec
        sent = _plain(operands[0]) if operands else None
        result = spec.empty() if self._receives else None
        if result is not None:
            result.copy_(sent) if self._keeps and sent is not None else result.zero_()

        def buffer(root: int) -> Any:
            if self._sums:
                return result if root == self.worker else spec.empty().copy_(operands[0])
            return sent if root == self.worker else result

        def transfer(*backends: Communicator) -> None:
            start = collectives.start_sum if self._sums else collectives.start_broadcast
            by_members = dict(zip(self.peer_groups, backends, strict=True))
            works = [start(by_members[m], buffer(root), m.index(root)) for root, m in self._rooted]
            for work in filter(None, works):
                work.wait()

        if self.peer_groups and spec.numel:
            self.groups.run(self.peer_groups, spec.device.type, transfer)
        if result is not None:
            self.store(command, result)
