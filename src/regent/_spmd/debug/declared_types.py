"""Check that a function's declared types hold of its data, forward and backward.

Forward, the function is run again on full tensors, and has to give what its outputs' types make
of the ranks' shards. What cannot be tested is said in a warning, and never passes in silence.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from regent import _torch
from regent._common.call_sites import full_site, user_frame
from regent._ir.axis_types import EQUAL, Axis, P, V
from regent._spmd import type_errors
from regent._spmd.adapters import adapter_of, is_remote, operand_of, tensors_in
from regent._spmd.context import override, unchecked
from regent._spmd.debug import full_tensor, gradcheck, replicas
from regent._spmd.debug.rerun import RankSet, Sample, SavedCall, Untestable
from regent._torch import tree_leaves
from regent._typecheck.operands import CheckMode, Typed

T = TypeVar("T")


def verified(
    name: str,
    typed: Callable[..., T],
    bare: Callable[..., object],
    args: Sequence[object],
    kwargs: Mapping[str, object],
    names: Mapping[int, str],
) -> T:
    """Return ``typed(*args, **kwargs)``, which is `bare` with its results given their types.

    Every rank has to call this, since it communicates. `names` has the arguments' names by id.
    """
    tensors = tensors_in((args, kwargs))
    tensors = [t for t in tensors if is_remote(t)] or tensors
    if not tensors or not all(map(_is_testable, tensors)):
        return typed(*args, **kwargs)
    like, adapter = tensors[0], adapter_of(tensors[0])
    before = {id(t): _sample(names.get(id(t), "an argument"), t) for t in tensors}
    result = typed(*args, **kwargs)
    inputs = {id(tensor): _with_asserted(before[id(tensor)], tensor) for tensor in tensors}
    outputs = {
        at: _sample(f"output {at}", leaf)
        for at, leaf in enumerate(tree_leaves(result))
        if isinstance(leaf, Tensor) and adapter_of(leaf) is adapter and _is_testable(leaf)
    }
    samples = [*inputs.values(), *outputs.values()]
    axes = sorted({axis for sample in samples for axis in sample.typed.types.by_axis}, key=str)
    groups = {axis: adapter.group(like, axis) for axis in axes}
    if groups and all(group.is_real for group in groups.values()):
        shards_checked = adapter.setup(like).checks_shards
        with override(check_mode=CheckMode.UNCHECKED, debug=False, tracing=False), torch.no_grad():
            ranks = RankSet(inputs[id(like)].data, groups)
            call = SavedCall(name, ranks, bare, (args, kwargs), inputs, outputs)
            with _or_warning(f"the types of the results of {name}"):
                _test_forward(call, shards_checked)
            with _or_warning(f"the backward of {name}"):
                _test_backward(call)
    return result


def _is_testable(tensor: Tensor) -> bool:
    adapter = adapter_of(tensor)
    if tensor.is_meta or _torch.is_batched(tensor) or _torch.is_dtensor(tensor):
        return False
    return tensor.layout == torch.strided and (not adapter.is_remote or adapter.is_typed(tensor))


def _sample(name: str, tensor: Tensor) -> Sample:
    typed = operand_of(tensor).typed
    with unchecked():
        return Sample(name, tensor.detach().clone(), typed, tensor.requires_grad)


def _with_asserted(sample: Sample, tensor: Tensor) -> Sample:
    """With what the call has declared of an argument, but not what it has overwritten."""
    before, after = sample.typed, operand_of(tensor).typed
    kept = {
        axis: typ
        for axis, typ in before.types.by_axis.items()
        if axis not in before.types.loose and (typ, after.types.on(axis)) != (V, P)
    }
    return sample._replace(typed=Typed(after.types.declare(kept), after.partition))


@contextlib.contextmanager
def _or_warning(subject: str) -> Iterator[None]:
    try:
        yield
    except Untestable as reason:
        frame = user_frame(full_site())
        warn_once(f"debug mode cannot test {subject}: {reason}", frame.filename, frame.lineno or 0)


@functools.cache
def warn_once(text: str, filename: str, line: int) -> None:
    """`warnings` itself forgets what it has shown whenever anything touches its filters."""
    warnings.warn_explicit(text, UserWarning, filename, line)


def _test_backward(call: SavedCall) -> None:
    sources = list(filter(gradcheck.is_differentiable, call.inputs.values()))
    targets = list(filter(gradcheck.is_differentiable, call.outputs.values()))
    if not (sources and targets):
        return
    for sample, axis in itertools.product([*sources, *targets], call.ranks.groups):
        if axis not in sample.typed.types.by_axis:
            raise Untestable(f'{sample.name} has no type on axis "{axis}"')
    doubts = []
    for source in sources:
        try:
            if fault := gradcheck.fault(call, source):
                problem = f"the backward of {call.name} does not fit its declared types."
                raise type_errors.error_at_caller(problem, f"Tested on this call's data, {fault}")
        except Untestable as reason:
            doubts.append(reason)
    if doubts:
        raise doubts[0]


def _test_forward(call: SavedCall, shards_checked: Callable[[Axis], bool]) -> None:
    """R and I say only that replicas are equal, which is tested wherever they are declared."""
    inputs, outputs = list(call.inputs.values()), list(call.outputs.values())
    axes = [a for a in call.ranks.groups if all(full_tensor.is_defined(s.typed, a) for s in inputs)]
    exact = {
        axis
        for output in outputs
        for axis in (*output.typed.shards(), *output.typed.types.axes(P))
        if axis not in output.typed.types.loose
    }
    # V may stand for terms of a sum only in local mode, and only if the function made the terms.
    strict = [a for a in axes if shards_checked(a) or any(s.typed.types.on(a) is P for s in inputs)]
    vague = {a for a in strict for output in outputs if output.typed.types.declared(a) is V}
    if tested := [axis for axis in axes if axis in exact | vague]:
        _compare_with_full(call, tested, strict)
    for sample, axis in itertools.product(inputs, sorted(exact, key=str)):
        if not full_tensor.is_defined(sample.typed, axis):
            raise Untestable(f'nothing says how the shards of {sample.name} along "{axis}" join')


def _compare_with_full(call: SavedCall, axes: Sequence[Axis], strict: Sequence[Axis]) -> None:
    ranks, inputs = call.ranks, call.inputs.values()
    joined = [full_tensor.assembled(_rows(ranks, s.data, axes), axes, s.typed) for s in inputs]
    results = call.rerun(joined, list, axes)
    sizes = [ranks.total(_magnitude(s.data)) for s in inputs if s.data.is_floating_point()]
    comparisons = [
        _ShardComparison(call, axes, output, full.detach(), max(sizes, default=0))
        for output, full in zip(call.outputs.values(), results, strict=True)
    ]
    for comparison in comparisons:
        comparison.test(strict)


def _rows(ranks: RankSet, tensor: Tensor, axes: Sequence[Axis]) -> Tensor:
    ragged = [replicas.is_ragged(tensor, ranks.groups[axis]) for axis in axes]
    if ranks.anywhere(any(ragged)):
        raise Untestable("the ranks' tensors differ in shape")
    return ranks.rows(tensor, axes)


def _magnitude(tensor: Tensor) -> Tensor | float:
    return tensor.abs().nan_to_num(0, 0, 0).amax() if tensor.numel() else 0.0


class _ShardComparison:
    """One output's shards, beside what the function makes of full tensors."""

    def __init__(
        self, call: SavedCall, axes: Sequence[Axis], output: Sample, full: Tensor, input_size: float
    ) -> None:
        self._name, self._ranks, self._axes, self._output = call.name, call.ranks, axes, output
        self._rows, self._full = _rows(call.ranks, output.data, axes), full
        self._tolerance: Tensor | float = 0
        if full.is_floating_point() or full.is_complex():
            # Wide, because a kernel may round inside, and a wrong type is wrong by far more.
            relative = max(torch.finfo(full.dtype).eps ** 0.5, 1e-2)
            self._tolerance = relative * _magnitude(self._rows) + 1e-6 * input_size
        everyone = _rows(call.ranks, full, axes)
        if not self._is_close(everyone, everyone[(0,) * len(axes)].expand_as(everyone)):
            raise Untestable("it depends on the rank, or on a tensor that is not an argument")

    def test(self, strict: Sequence[Axis]) -> None:
        axes, output = self._axes, self._output
        vague = [axis for axis in axes if not full_tensor.is_defined(output.typed, axis)]
        if all(output.typed.types.on(axis) in EQUAL for axis in axes):
            return
        if not vague and self._fits(output.typed):
            return
        fitting = list(filter(self._fits, full_tensor.layouts(axes, output.data.dim())))
        if any(self._allows(typed, vague, strict) for typed in fitting):
            return
        declared = full_tensor.shown(output.typed, axes)
        problem = f"{output.name} of {self._name} is declared {declared}"
        if fitting:
            raise type_errors.error_at_caller(
                f"{problem}, but it is {full_tensor.shown(fitting[0], axes)}.",
                "Only so do the ranks' shards make up what the function gives on full tensors.",
            )
        if len(vague) == len(axes):
            return
        if vague:
            axis = vague[0]
            raise Untestable(f'nothing says how the shards of {output.name} along "{axis}" join')
        found = full_tensor.assembled(self._rows, axes, output.typed)
        if found.shape != self._full.shape:
            raise Untestable("it gives another shape on full tensors, so a size may be built in")
        for size in {self._ranks.size(axes), *(self._ranks.size([axis]) for axis in axes)}:
            scalings = ((found, self._full * size), (found * size, self._full))
            if any(self._is_close(*pair) for pair in scalings):
                raise Untestable(
                    f"on full tensors it differs by a factor of {size}, which is right only if "
                    "the number of ranks is built in"
                )
        raise type_errors.error_at_caller(
            f"{problem}, but its shards do not make up what the function gives on full tensors.",
            "No type would fit. It may mix elements along a sharded dimension, or be nonlinear in "
            "a Partial argument.",
        )

    def _allows(self, typed: Typed, vague: Sequence[Axis], strict: Sequence[Axis]) -> bool:
        """Whether the declaration is `typed`, but for saying less on the `vague` axes."""
        declared, ndim = self._output.typed, self._output.data.dim()
        if any(axis in strict for axis in typed.types.axes(P) if axis in vague):
            return False
        exact = [axis for axis in self._axes if axis not in vague]

        def on_exact(side: Typed) -> object:
            order = [[axis for axis in entry if axis in exact] for entry in side.entries(ndim)]
            return order, [side.types.on(axis) is P for axis in exact]

        return on_exact(typed) == on_exact(declared)

    def _fits(self, typed: Typed) -> bool:
        found = full_tensor.assembled(self._rows, self._axes, typed)
        if not self._is_close(found, self._full):
            return False
        equal = [at for at, axis in enumerate(self._axes) if typed.types.on(axis) in EQUAL]
        rows = self._rows
        return all(self._is_close(rows, rows.narrow(at, 0, 1).expand_as(rows)) for at in equal)

    def _is_close(self, a: Tensor, b: Tensor) -> bool:
        if self._ranks.anywhere(a.shape != b.shape):
            return False
        same = a == b
        if a.is_floating_point() or a.is_complex():
            same = same | ((a - b).abs() <= self._tolerance) | (a.isnan() & b.isnan())
        return not self._ranks.anywhere(~same.all())
