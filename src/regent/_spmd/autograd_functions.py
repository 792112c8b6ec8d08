"""Type custom autograd functions, which are opaque unless something is declared about them."""

from __future__ import annotations

import contextvars
import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from regent import _torch
from regent._ir.axis_types import EQUAL, UNTYPED, P
from regent._ir.schemas import Args, Kwargs
from regent._spmd import adapters, gradient_types, registry, rules, type_annotations, type_errors
from regent._spmd.adapters import SelfTypedFunction, TensorAdapter, adapter_of, tensors_in
from regent._spmd.checker import c10d_ops, dtensor
from regent._spmd.checker.dispatch_mode import checker_modes
from regent._spmd.checker.operator_call import Function
from regent._spmd.context import CurrentMesh, checker, enforcing, override, unchecked
from regent._spmd.debug.declared_types import verified
from regent._torch import in_backward, patches, tree_map_only
from regent._typecheck.operands import CheckMode, Setup, Typed
from regent._typecheck.operators import require_uniform_use, type_values

T = TypeVar("T")
FunctionClass = type[torch.autograd.Function]
#: Given the arguments and the result of a function, it types the latter.
_Annotate = Callable[[Args, object], None]
#: The function whose ``typecheck_forward`` is running, and whose ``apply`` is thus the real one.
_replacing: contextvars.ContextVar[type | None] = contextvars.ContextVar("replacing", default=None)


def _apply(cls: FunctionClass, real: Function, args: Args, kwargs: Kwargs) -> object:
    if issubclass(cls, SelfTypedFunction) or checker.check_mode is CheckMode.UNCHECKED:
        return real(*args, **kwargs)
    tensors = sorted(tensors_in((args, kwargs)), key=lambda tensor: not adapters.is_remote(tensor))
    if not tensors and hasattr(cls, "spmd_typecheck"):
        return _type_factory(cls, real(*args, **kwargs), args)
    is_global = not all(map(adapters.is_typed, filter(adapters.is_remote, tensors)))
    if not tensors or is_global or not (adapter := adapter_of(tensors[0])).is_checked(tensors[0]):
        return real(*args, **kwargs)  # In the global view there is nothing to get wrong.
    if _torch.is_functional_collective(cls):
        return c10d_ops.differentiate(real, *args)
    if handler := dtensor.handler_of(cls):
        return handler(real, *args, **kwargs)
    return _FunctionCall(cls, real, adapter).run(args, kwargs)


def _type_factory(cls: FunctionClass, result: object, args: Args) -> object:
    """Without a tensor among the arguments, only the results tell whether checking is on."""
    if any(adapter_of(output).is_checked(output) for output in tensors_in(result)):
        _undeclare(result, ())
        run_hook(cls, args, result)
    return result


def _undeclare(result: object, args: Args) -> None:
    """An argument that is also a result has been written, and its views with it."""
    for output in tensors_in(result):
        adapter = adapter_of(output)
        types = adapter.typed(output).types.loosened() if adapter.is_remote else UNTYPED
        if not (any(output is arg for arg in args) and adapter.covers(output)):
            adapter.separate(output)
        adapter.assign(output, Typed(types), "returns it")


class _FunctionCall:
    def __init__(self, cls: Any, real: Function, adapter: TensorAdapter) -> None:
        self._cls, self._real, self._adapter = cls, real, adapter
        self._name: str = cls.__name__

    def run(self, args: Args, kwargs: Kwargs) -> object:
        if _replacing.get() is self._cls:
            return self._typed_by(None, args, kwargs)
        declared = self._declaration()
        if declared is None:
            return self._undeclared(args, kwargs)
        if kwargs:
            raise TypeError(f"{self._name}.apply takes no keyword arguments while it is checked")
        if checker.debug and enforcing():
            names = {id(tensor): name for name, tensor in tensor_arguments(self._cls, args)}
            return verified(self._name, lambda *a: declared(a), self._real, args, {}, names)
        return declared(args)

    def _declaration(self) -> Callable[[Args], object] | None:
        cls = self._cls
        if hasattr(cls, "spmd_typecheck"):
            return self._by_hook
        if cls in registry.legacy_functions:
            return self._by_replacement
        if cls in registry.decompositions:
            return self._by_reference
        return self._as_operator if cls in registry.local_functions else None

    def _use(self, args: Args) -> bool:
        """Record the differentiable uses of arguments, and return whether there are any."""
        is_used = False
        for _, tensor in tensor_arguments(self._cls, args) if enforcing() else ():
            adapter = adapter_of(tensor)
            if adapter.setup(tensor).needs_grad(operand := adapter.operand(tensor)):
                adapter.use(tensor, operand.types.used())
                is_used = True
        return is_used

    def _watch(self, args: Args, result: object, declared: bool = True) -> None:
        """In backward, types are estimates. Only a hook makes them exact when forward recurs."""
        if not in_backward() or (hasattr(self._cls, "spmd_typecheck") and _is_recomputing()):
            outputs = result if isinstance(result, tuple) else (result,)
            inputs = tensor_arguments(self._cls, args)
            gradient_types.watch_function(self._name, inputs, outputs, declared)

    def _typed_by(self, annotate: _Annotate | None, args: Args, kwargs: Kwargs) -> object:
        """Run it unchecked. `annotate` sees the arguments with the types that they had."""
        before = [_TypedArgument(arg) if isinstance(arg, Tensor) else None for arg in args]
        with unchecked():
            result = self._real(*args, **kwargs)
            _undeclare(result, args)
            outputs = tensors_in(result)
            entered = [e.restored(outputs) if e else a for e, a in zip(before, args, strict=True)]
        if annotate:
            annotate(entered, result)
        if self._use(entered) and annotate and checker.check_mode is CheckMode.TRANSPARENT:
            # Grad mode is off, so only their types can say that a gradient will flow.
            for output in filter(Tensor.is_floating_point, outputs):
                adapter_of(output).use(output, adapters.typed_of(output).types.used())
        self._watch(entered, result)
        for (_, tensor), output in itertools.product(tensor_arguments(self._cls, args), outputs):
            _follow_sum(tensor, output)
        return result

    def _undeclared(self, args: Args, kwargs: Kwargs) -> object:
        cls = self._cls
        hooks = _torch.module_hooks_behind(cls)
        unknown = [hook for hook in hooks or () if hook not in registry.local_hooks]
        is_strict = checker.checking and checker.strict and enforcing()
        if unknown and checker.checking and enforcing():
            raise type_errors.error_at_caller(
                f"the backward hook {getattr(unknown[0], '__name__', unknown[0])} may change what "
                "a gradient means.",
                "If it does not, say so with register_local_backward_hook.",
            )
        is_builtin = hooks is not None or cls is CheckpointFunction or _torch.only_saves(cls)
        if is_strict and not is_builtin:
            raise type_errors.error_at_caller(
                f"{self._name} is an autograd function that nothing is declared about.",
                "If it never communicates, use register_local_autograd_function. Otherwise give it "
                "an spmd_typecheck hook, or use register_decomposition.",
            )
        if not (is_builtin or self._adapter.is_remote):
            return self._typed_by(None, args, kwargs)
        if not is_builtin and enforcing():
            self._enforce(args, require_uniform_use)
        # Its forward is checked as any code is, and its backward against what came of that.
        self._use(args)
        will_flow = torch.is_grad_enabled() or checker.check_mode is CheckMode.TRANSPARENT
        with override(check_mode=CheckMode.TRANSPARENT if will_flow else checker.check_mode):
            result = self._real(*args, **kwargs)
        if not is_builtin:
            self._watch(args, result, declared=False)
        return result

    def _enforce(self, args: Args, rule: Callable[..., T]) -> T:
        named = _named(self._cls, args).items()
        inputs = [(n, t) for n, v in named for t in tensors_in(v) if adapter_of(t) is self._adapter]
        tensors = [tensor for _, tensor in inputs]
        operands = [self._adapter.operand(tensor, name) for name, tensor in inputs]
        setup = self._adapter.setup(tensors[0]) if tensors else Setup()
        check = functools.partial(rule, setup=setup)
        return type_errors.enforce(check, self._name, tensors, operands, setup)

    def _as_operator(self, args: Args) -> object:
        typed = self._enforce(args, functools.partial(type_values, facts=None))

        def annotate(args: Args, result: object) -> None:
            for output in tensors_in(result):
                adapter_of(output).assign(output, typed, "returns it", tensors_in(args))

        return self._typed_by(annotate, args, {})

    def _by_reference(self, args: Args) -> object:
        self._use(args)
        types = _reference_types(registry.decompositions[self._cls], args, self._adapter)

        def annotate(args: Args, result: object) -> None:
            outputs = tensors_in(result)
            if [output.dim() for output in outputs] != [ndim for ndim, _ in types]:
                raise type_errors.error_at_caller(
                    f"{self._name} and its decomposition return different tensors.",
                    "They have to agree in number, and each in its number of dimensions.",
                )
            for output, (_, typed) in zip(outputs, types, strict=True):
                adapter_of(output).assign(output, typed, "returns it", tensors_in(args))

        return self._typed_by(annotate, args, {})

    def _by_replacement(self, args: Args) -> object:
        token = _replacing.set(self._cls)
        try:
            return self._cls.typecheck_forward(*args)
        finally:
            _replacing.reset(token)

    def _by_hook(self, args: Args) -> object:
        _hook_arguments(self._cls, _named(self._cls, args))  # A faulty hook fails before forward.
        return self._typed_by(functools.partial(run_hook, self._cls), args, {})


class _TypedArgument:
    """An argument, with the types that it had before forward could write to it."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.typed = tensor, adapters.typed_of(tensor)
        self.origins = adapter_of(tensor).metadata(tensor).storage.origins

    def restored(self, outputs: Sequence[Tensor]) -> Tensor:
        """The argument itself or, if its types have changed, an alias that has the old ones."""
        tensor, adapter = self.tensor, adapter_of(self.tensor)
        is_same = adapter.typed(tensor).types.by_axis == self.typed.types.by_axis
        if is_same and not any(tensor is output for output in outputs):
            return tensor
        alias = tensor.detach().requires_grad_(tensor.requires_grad)
        adapter.separate(alias)
        adapter.assign(alias, self.typed, "passes it")
        adapter.metadata(alias).storage.origins = self.origins
        return alias


def _reference_types(
    reference: Function, args: Args, adapter: TensorAdapter
) -> list[tuple[int, Typed]]:
    """Run `reference` on meta tensors, for the ndim and the types of each result."""
    first = next(tensor for tensor in tensors_in(args) if adapter_of(tensor) is adapter)
    mesh = CurrentMesh(adapter.axes(first), adapter.setup(first).local_axes)

    def stand_in(tensor: Tensor) -> Tensor:
        with unchecked():
            shape, strides = tensor.shape, tensor.stride()
            twin = torch.empty_strided(shape, strides, dtype=tensor.dtype, device="meta")
        adapters.PLAIN.assign(twin, adapters.operand_of(tensor).typed, "passes it", [tensor])
        return twin.requires_grad_(tensor.requires_grad)

    twins = tree_map_only(Tensor, stand_in, tuple(args))
    options = {"mesh": mesh, "strict": False, "remote_tensor": first} if adapter.is_remote else {}
    with override(checking=True, debug=False, **options), checker_modes(), torch.device("meta"):
        outputs = tensors_in(reference(*twins))
        return [(output.dim(), adapters.PLAIN.typed(output)) for output in outputs]


def _follow_sum(argument: Tensor, output: Tensor) -> None:
    """Terms that share their memory with their sum have been overwritten by it."""
    adapter = adapter_of(argument)
    types, partition = adapter.typed(argument)
    if types.partial and adapter_of(output) is adapter and adapter.covers(argument):
        after = adapter.typed(output).types
        summed = {axis: typ for axis in types.axes(P) if (typ := after.declared(axis)) in EQUAL}
        if summed and after in adapter.overlapping(argument):
            types = types.declare(summed).but(severed=types.pinned)
            adapter.assign(argument, Typed(types, partition), "sums it in place")


def _is_recomputing() -> bool:
    node = _torch.running_node()
    return node is not None and node.name() == f"{CheckpointFunction.__name__}Backward"


def run_hook(cls: Any, args: Args, result: object) -> None:
    """Have the ``spmd_typecheck`` of `cls` type `result`, and see that it leaves nothing out."""
    named = _named(cls, args)
    takes_outputs, wanted = _hook_arguments(cls, named)
    token = type_annotations.accounted.set(seen := set[int]())
    try:
        if takes_outputs:
            cls.spmd_typecheck(result, **wanted)
        else:
            rules.output(result, cls.spmd_typecheck(**wanted))
    finally:
        type_annotations.accounted.reset(token)
    if not enforcing():
        return
    for name, value in named.items():
        if any(id(tensor) not in seen for tensor in tensors_in(value)):
            raise type_errors.error_at_caller(
                f"{cls.__name__}.spmd_typecheck says nothing about the argument {name}.",
                "Assert its type, give it to a rule, or pass it to rules.ignore.",
            )
    for index, output in enumerate(tensors_in(result)):
        if id(output) not in seen:
            raise type_errors.error_at_caller(
                f"{cls.__name__}.spmd_typecheck leaves output {index} without a type.",
                "Assert its type, or return it from the hook.",
            )


def tensor_arguments(cls: FunctionClass, args: Args) -> list[tuple[str, Tensor]]:
    """The tensors that autograd knows of, in its order, each with its name in ``forward``."""
    parameters = _signature(cls).parameters.values()
    names = dict(enumerate(p.name for p in parameters if p.kind < p.VAR_POSITIONAL))
    tensors = [(at, arg) for at, arg in enumerate(args) if isinstance(arg, Tensor)]
    return [(names.get(at, f"argument {at}"), tensor) for at, tensor in tensors]


def _named(cls: FunctionClass, args: Args) -> dict[str, object]:
    """The arguments of ``forward`` by name, defaults filled in."""
    bound = _signature(cls).bind_partial(*args)
    bound.apply_defaults()
    return dict(bound.arguments)


@functools.lru_cache(maxsize=256)
def _signature(cls: FunctionClass) -> inspect.Signature:
    takes_ctx = cls.setup_context is torch.autograd.Function.setup_context
    signature = inspect.signature(cls.forward)
    parameters = list(signature.parameters.values())
    if takes_ctx and parameters and parameters[0].kind < inspect.Parameter.VAR_POSITIONAL:
        del parameters[0]
    return signature.replace(parameters=parameters)


def _hook_arguments(cls: Any, named: Kwargs) -> tuple[bool, dict[str, object]]:
    """Whether the hook takes the outputs, and the arguments of forward that it asks for."""
    owner, hook = cls.__name__, cls.spmd_typecheck
    if not callable(hook):
        raise TypeError(f"{owner}.spmd_typecheck must be a static method, got {hook!r}")
    parameters = list(inspect.signature(hook).parameters.values())
    takes_outputs = bool(parameters) and parameters[0].kind < inspect.Parameter.VAR_POSITIONAL
    wanted: dict[str, object] = {}
    for parameter in parameters[takes_outputs:]:
        if parameter.kind is parameter.VAR_KEYWORD:
            wanted |= named
        elif parameter.name in named:
            wanted[parameter.name] = named[parameter.name]
        elif parameter.default is parameter.empty:
            raise TypeError(
                f"{owner}.spmd_typecheck asks for {parameter.name!r}, and forward takes only "
                f"{tuple(named)}"
            )
    return takes_outputs, wanted


def _refuse_unseen(cls: type, args: Args) -> None:
    """Constants and global tensors have no types to get wrong."""
    checked = (tensor for tensor in tensors_in(args) if adapter_of(tensor).is_checked(tensor))
    if enforcing() and any(adapter_of(tensor).has_typed_leaves(tensor) for tensor in checked):
        raise type_errors.error_at_caller(
            f"this {cls.__name__}.apply was bound before Regent could check it.",
            f"Call {cls.__name__}.apply itself, or bind it after the first mesh or typecheck().",
        )


@functools.cache
def install() -> None:
    patches.around_apply(_apply)
    patches.before_unseen_forwards(_refuse_unseen)
