"""Keep on the controller what it takes to read ids, masks and positions without the workers.

Transformers branches on ``mask.all()``, and on positions that it made with ``arange``. The workers
compute such tensors as any others, and the controller only notes how. So a read waits for nobody,
can be recorded, and is right in a simulation, while one that never comes costs next to nothing.

A state that is known "lazily" only says that the storage may have a `Source`. Losing that changes
no plan, and a read then asks the workers. A write must end it before its command is queued.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from regent import _torch
from regent._common import limits
from regent._common.locking import exclusive
from regent._ir.specs import CPU, Spec
from regent._ir.templates import Hole
from regent._session import captures
from regent._session.captures import open_captures
from regent._tensor import data_assignment
from regent._tensor.derivations import Derivation, Formula, Leaf, Source, SourceView, evaluate
from regent._tensor.tensor import StorageMeta, TensorRef, WrapperTensor

#: No device, and no way to shard a call, rounds these.
EXACT = frozenset((torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64))


def is_small_and_exact(spec: Spec) -> bool:
    return spec.dtype in EXACT and spec.numel * spec.itemsize <= limits.MAX_KNOWN_BYTES


def keep(storage: StorageMeta, spec: Spec, tensor: torch.Tensor) -> None:
    """Note that the new `storage`, laid out as `spec`, holds the plain `tensor`."""
    with _torch.no_dispatch():
        data = spec.empty(CPU).copy_(tensor.detach()).untyped_storage()
    storage.value = Source(Leaf(data, storage))
    storage.state = storage.state.but(known="lazily")


def lose(storage: StorageMeta) -> None:
    """`storage` is about to be written."""
    if type(storage.value) is Source:
        storage.value = None
        for capture in list(open_captures):
            # Another thread's block has yet to send its commands, so they will see this write.
            if storage in capture.outer and capture is not captures.current():
                for made in list(capture.storages):
                    lose(made)


@exclusive
def forget(storage: StorageMeta) -> None:
    """`lose`, for good."""
    lose(storage)
    if storage.state.known == "lazily":
        storage.state = storage.state.but(known=False)


def _as_it_is(ref: TensorRef) -> SourceView | None:
    storage = ref.storage
    known, value = storage.state.known, storage.value
    if not known or value is None:
        return None
    if type(value) is not Source:  # One element, which the controller updates in place.
        with _torch.no_dispatch():
            value = Source(Leaf(value.untyped_storage().clone(), storage))
    elif value.node.depth and (results := value.node.storages) and not open_captures:
        # It has been worked out, so a loop that reads at each turn has a short chain. A recording
        # needs the whole way back to its arguments.
        value = storage.value = Source(Leaf(results[value.position], storage))
    return SourceView(value, ref.spec, ref.offset)


def derive(
    formula: Formula, refs: Sequence[TensorRef], scalars: Sequence[object] = ()
) -> Derivation | None:
    """None if an operand's value is lost, or the chain has grown too long. Hold the lock."""
    operands = []
    for ref in refs:
        if (operand := _as_it_is(ref)) is None:
            return None
        operands.append(operand)
    derivation = Derivation(formula, operands, scalars)
    return derivation if derivation.depth <= limits.MAX_KNOWN_DEPTH else None


def note_copy(copy: WrapperTensor, original: WrapperTensor) -> None:
    """`copy` is new, and differs from `original` at most in layout and sharding."""
    spec, storage = copy._ref.spec, copy._ref.storage
    if original._ref.storage.state.known and is_small_and_exact(spec):
        formula = Formula(torch.ops.aten.alias.default, (Hole(0, True),), {}, (spec,))
        derivation = derive(formula, [original._ref])
        storage.value = derivation and Source(derivation)
        storage.state = storage.state.but(known="lazily")


def value_of(tensor: WrapperTensor) -> torch.Tensor | None:
    """Its whole value, as a plain tensor that must not be written, if the controller can tell.

    Whatever the script learns from a known value, it learns through here.
    """
    ref = tensor._ref
    state, value = ref.storage.state, ref.storage.value
    if not state.known or value is None:
        return None
    state.place.route.check()
    if type(value) is Source:
        data_assignment.require_unwritten()
        plain = evaluate(SourceView(value, ref.spec, ref.offset))
    else:
        with _torch.no_dispatch():
            plain = ref.known_value()
    if plain is not None and (capture := captures.current()):
        capture.see_value(tensor, plain)
    return plain
