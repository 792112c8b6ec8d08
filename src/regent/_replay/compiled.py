"""``regent.compile``: find the recording that fits a call, or make one."""

from __future__ import annotations

import functools
import operator
import types
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar, overload

import torch

from regent._common.call_sites import format_site, full_site
from regent._common.errors import PlainTensorError
from regent._common.limits import MAX_RECORDINGS
from regent._protocol.messages import ReplayOptions
from regent._remote.functions import function_name
from regent._replay.coalescing import abandon, drop_survivors, free_outer, require_borrows_ended
from regent._replay.differentiation import RecordedBackward
from regent._replay.recorder import Recorder
from regent._replay.recording import Outlined, RawRecording, Recording, first_difference, outline
from regent._replay.variables import Variables
from regent._session import captures
from regent._spmd.context import checker
from regent._tensor import flags, rng, streams
from regent._tensor.activation import active_place, in_global_view
from regent._tensor.checks import check_call
from regent._tensor.dry_runs import aliasing
from regent._tensor.function_calls import autocast_settings
from regent._tensor.pending import settle
from regent._tensor.tensor import WrapperTensor, needs_grad, place_of
from regent._tensor.uploads import upload
from regent._torch import get_grad, tree_flatten, tree_unflatten

P = ParamSpec("P")
T = TypeVar("T")

#: One call can need several recordings, such as one for training and one for evaluation.
_VARIANTS = 8


@dataclass(eq=False)
class _CacheEntry:
    recording: Recording
    #: What it did, until a second run has been seen to do the same.
    unverified: list[Outlined] | None


def _flatten(args: tuple[object, ...], kwargs: dict[str, object]) -> tuple[list[object], object]:
    """The leaves, and something hashable for the tree. The plainest need no pytree."""
    groups = [arg if type(arg) is tuple else (arg,) for arg in args]
    leaves = [leaf for group in groups for leaf in group]
    if kwargs or not all(isinstance(leaf, WrapperTensor) for leaf in leaves):
        return tree_flatten((args, kwargs))
    return leaves, tuple([len(arg) if type(arg) is tuple else None for arg in args])


class Compiled:
    """What `compile` returns."""

    def __init__(self, function: Callable[..., Any], verify: bool, options: ReplayOptions) -> None:
        self._name = function_name(function)
        functools.update_wrapper(self, function, updated=())
        self._function, self._verify, self._options = function, verify, options
        self._cache: OrderedDict[Hashable, list[_CacheEntry]] = OrderedDict()
        self._misses_in_a_row = 0
        self._drew_in_python = False

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        if captures.current():
            return self._function(*args, **kwargs)
        leaves, shape = _flatten(args, kwargs)
        leaves = [self._remote(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        distinct = {id(leaf): leaf for leaf in leaves if isinstance(leaf, WrapperTensor)}
        tensors = list(distinct.values())
        key = self._key(leaves, shape, list(distinct), tensors)
        try:
            entries = self._cache.get(key, ())
        except TypeError as error:
            raise TypeError(
                f"the arguments of {self._name} decide which recording runs, so they must be "
                f"hashable, or tensors in lists, tuples and dicts: {error}"
            ) from None
        entry: _CacheEntry | None
        for entry in entries:
            if admitted := entry.recording.admit(tensors):
                if entry.unverified is None:
                    self._misses_in_a_row = 0
                    self._cache.move_to_end(key)
                    return entry.recording.run(*admitted)[0]
                break
        else:
            entry = None
        return self._record(key, leaves, tree_flatten((args, kwargs))[1], tensors, entry)

    def _remote(self, tensor: torch.Tensor) -> WrapperTensor:
        if isinstance(tensor, WrapperTensor):
            return tensor
        place = active_place()
        if place is None:
            raise PlainTensorError(
                f"{self._name} is compiled, and was given a controller's tensor, "
                "whose values a recording would freeze. Place it first, with regent.distribute."
            )
        check_call(self._name, [("argument", tensor)], place)
        return upload(tensor, place)

    @staticmethod
    def _key(
        leaves: Sequence[object],
        structure: object,
        ids: list[int],
        tensors: Sequence[WrapperTensor],
    ) -> Hashable:
        def describe(leaf: object) -> object:
            if isinstance(leaf, WrapperTensor):
                return ids.index(id(leaf))
            return type(leaf), repr(leaf) if isinstance(leaf, float | complex) else leaf

        def layout(tensor: WrapperTensor) -> object:
            ref = tensor._ref
            place = ref.storage.state.place
            return ref.spec, place, ref.partition, tensor.requires_grad, tensor.is_leaf

        modes = (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast_settings())
        factories = (active_place(), in_global_view(), flags.current)
        chance = (rng.per_rank_dims.get(), rng.installed.salts)
        arguments = (*map(describe, leaves), *map(layout, tensors), *aliasing(tensors))
        return structure, arguments, modes, factories, chance, streams.active.get(), checker.token

    def _record(
        self,
        key: Hashable,
        leaves: list[object],
        structure: object,
        tensors: Sequence[WrapperTensor],
        earlier: _CacheEntry | None,
    ) -> object:
        for tensor in tensors:
            with place_of(tensor).stream.activate():
                check_call(self._name, [("argument", tensor)], place_of(tensor))
        recorder, site = Recorder(self._name, Variables(self._function, leaves)), full_site()
        try:
            try:
                with recorder.watching():
                    draft = self._draft(recorder, leaves, structure, tensors)
            finally:
                recorder.restore_gradients()
            self._check_python_draws(recorder)
            sources, steps = recorder.number_seeds(), outline(draft)
            if earlier is not None and not recorder.is_provisional:
                self._compare(earlier, steps, key)
            recording = Recording(draft, sources, self._options)
            if earlier is not None:
                self._cache[key].remove(earlier)
            inputs: list[Any] = [
                *tensors,
                *(leaf.earlier for leaf in recorder.leaves.values() if leaf.proxy),
            ]
            captured = [ref for ref, _ in recorder.captured.values()]
            seeds = sorted(recorder.seeds.values(), key=lambda seed: seed.slot)
            result, values, futures = recording.run(
                inputs, captured, recording.outer_leaves(), [int(seed) for seed in seeds]
            )
        except BaseException:
            abandon(recorder, site)
            recorder.release()
            raise
        for original, value in zip(draft.leaves, values, strict=True):
            if isinstance(original, WrapperTensor) and original._ref.id in recorder.made:
                original._ref = value._ref  # The function may have kept what it returned.
        for pending, future in zip(recorder.fetches, futures, strict=True):
            future._listen(functools.partial(pending._complete, future.result))
        drop_survivors(recorder, site)
        free_outer(recorder)
        recorder.release()
        if not recorder.is_provisional:
            self._remember(
                key, _CacheEntry(recording, steps if self._verify and not earlier else None)
            )
        return result

    def _draft(
        self,
        recorder: Recorder,
        leaves: list[object],
        structure: Any,
        tensors: Sequence[WrapperTensor],
    ) -> RawRecording:
        twins = {id(tensor): recorder.proxy(tensor) for tensor in tensors}
        for tensor in tensors:
            if tensor.requires_grad:
                twin = twins[id(tensor)]
                twin.requires_grad_()
                recorder.adopt_leaf(twin, get_grad(tensor) if tensor.is_leaf else None)
        arguments = list(twins.values())
        refs = [twin._ref for twin in arguments]
        given = [twins[id(leaf)] if isinstance(leaf, WrapperTensor) else leaf for leaf in leaves]
        args, kwargs = tree_unflatten(given, structure)
        results, shape = tree_flatten(self._function(*args, **kwargs))
        if any(twin._ref is not ref for twin, ref in zip(arguments, refs, strict=True)):
            raise RuntimeError(
                f"{recorder.name} changes the shape or the storage of an argument in place, and a "
                "replay would not. Return a view instead."
            )
        now, arrangement = tree_flatten((args, kwargs))
        if arrangement != structure or any(map(operator.is_not, now, given)):
            raise RuntimeError(
                f"{recorder.name} changes a list or dict that it was given, and the caller's "
                "would not change. Copy it inside the function, and return what is needed."
            )
        standing: dict[int, Any] = {}

        def own(value: Any) -> Any:
            if not isinstance(value, WrapperTensor):
                return value
            if id(value) not in standing:
                standing[id(value)] = (value, _standing_alone(recorder, value))
            return standing[id(value)][1]

        results = [own(value) for value in results]
        gradients = [own(get_grad(leaf.tensor)) for leaf in recorder.leaves.values()]
        flowing = {id(t): t for t in results if isinstance(t, WrapperTensor) and needs_grad(t)}
        outputs = [t for t in flowing.values() if t.grad_fn is not None]
        backward = (
            RecordedBackward(recorder, arguments, outputs)
            if outputs and not recorder.ran_backward
            else None
        )
        require_borrows_ended(recorder)
        return RawRecording(recorder, arguments, results, shape, gradients, backward)

    def _check_python_draws(self, recorder: Recorder) -> None:
        """Once may have been an import or another thread, so that run is only not kept."""
        again, self._drew_in_python = self._drew_in_python, recorder.drew_in_python
        recorder.is_provisional |= recorder.drew_in_python
        if recorder.drew_in_python and again:
            raise RuntimeError(
                f"{recorder.name} draws from Python's or NumPy's generator, and a replay would "
                "not. Draw with torch on the mesh, or outside and pass the result as an argument."
            )

    def _compare(self, earlier: _CacheEntry, steps: list[Outlined], key: Hashable) -> None:
        old = earlier.unverified or []
        if (at := first_difference(old, steps)) is None:
            return
        self._cache[key].remove(earlier)
        (_, first, there), (_, second, here_) = (
            old[min(at, len(old) - 1)],
            steps[min(at, len(steps) - 1)],
        )
        raise RuntimeError(
            f"{self._name} did something else on its second run than on its first, so a replay "
            f"would be wrong. They diverge at command {at}.\n"
            f"The first run: {first}\n{format_site(there)}"
            f"The second run: {second}\n{format_site(here_)}"
            "Pass whatever changes from call to call as an argument, a number as a tensor."
        )

    def _remember(self, key: Hashable, entry: _CacheEntry) -> None:
        self._cache[key] = [entry, *self._cache.get(key, ())][:_VARIANTS]
        self._cache.move_to_end(key)
        while sum(map(len, self._cache.values())) > MAX_RECORDINGS:
            self._cache.popitem(last=False)
        self._misses_in_a_row += 1
        if self._misses_in_a_row == MAX_RECORDINGS // 2:
            message = (
                f"{self._name} has been recorded {self._misses_in_a_row} times in a row without a "
                "replay. A number, a shape, a variable or a module's attribute is new in each "
                "call: pad the shapes, and pass the others as tensor arguments."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=4)


def _standing_alone(recorder: Recorder, tensor: WrapperTensor) -> object:
    """`tensor`, or a copy if the controller would have to keep it in step with other memory."""
    storage = tensor._ref.storage
    place = storage.state.place
    with place.stream.activate():
        check_call("return", [("result", tensor)], place)
        recorder.see([tensor])
        settle(tensor)
        is_tied = storage in recorder.storages and (
            storage.link
            or (storage.root and storage.root not in recorder.storages)
            or tensor._ref.overlapping()
        )
        return tensor.clone() if is_tied else tensor


@overload
def compile(
    function: Callable[P, T],
    /,
    verify: bool = True,
    *,
    backend: str | None = None,
    cuda_graph: bool = False,
) -> Callable[P, T]: ...
@overload
def compile(
    *, verify: bool = True, backend: str | None = None, cuda_graph: bool = False
) -> Callable[[Callable[P, T]], Callable[P, T]]: ...
def compile(
    function: Callable[..., object] | None = None,
    /,
    verify: bool = True,
    *,
    backend: str | None = None,
    cuda_graph: bool = False,
) -> object:
    """Record the commands that `function` issues, and replay them with one message.

    A recording can cover forward and backward, several meshes and streams, and random draws. It
    is made anew when the arguments' layouts, a module, a variable that the function names or a
    captured tensor's types change. Other Python state is frozen, so pass that as an argument.

    Args:
        verify: Run the function a second time before the first replay, and raise if it differs.
        backend: Have the workers hand runs of operators to this ``torch.compile`` backend.
        cuda_graph: Have workers with a GPU capture such runs as CUDA graphs.
    """
    if function is None:
        return functools.partial(compile, verify=verify, backend=backend, cuda_graph=cuda_graph)
    if not callable(function):
        raise TypeError(f"compile takes a function or a module, got {type(function).__name__}")
    if backend is not None and backend not in torch.compiler.list_backends(exclude_tags=()):
        raise ValueError(f"unknown backend {backend!r}; torch has {torch.compiler.list_backends()}")
    return Compiled(function, bool(verify), ReplayOptions(backend, bool(cuda_graph)))
