"""Type custom autograd functions, which are opaque unless something is declared about them."""

from __future__ import annotations

import contextvars
import functools
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from regent import _torch
from regent._common.call_sites import full_site, user_line
from regent._common.errors import SpmdTypeError
from regent._ir.types import EQUAL, UNTYPED, P
from regent._spmd import (
    debug_checks,
    declarations,
    dtensors,
    gradients,
    raw,
    registry,
    reports,
    rules,
)
from regent._spmd.ambient import changed, enforcing, here, unchecked
from regent._spmd.meta_reference import typed_by_reference
from regent._spmd.settings import Origins, Setting, Trusted, setting_of
from regent._torch import in_backward, patches, tree_leaves
from regent._typecheck.operands import CheckMode, Operand, Setup, Typed, Violation
from regent._typecheck.operators import require_uniform_use, type_values

T = TypeVar("T")
#: Given the arguments and the result of a function, it types the latter.
_Annotate = Callable[[Sequence[Any], Any], None]
#: The function whose ``typecheck_forward`` is running, and whose ``apply`` is thus the real one.
_replacing: contextvars.ContextVar[type | None] = contextvars.ContextVar("legacy", default=None)


def _apply(cls: Any, real: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> Any:
    if issubclass(cls, Trusted) or here.check_mode is CheckMode.UNCHECKED:
        return real(*args, **kwargs)
    tensors = sorted(_tensors((args, kwargs)), key=lambda tensor: not setting_of(tensor).gradual)
    if not tensors and hasattr(cls, "spmd_typecheck"):
        return _from_nothing(cls, real(*args, **kwargs), args)
    setting = setting_of(tensors[0]) if tensors else None
    if setting is None or not setting.is_checked(tensors[0]):
        return real(*args, **kwargs)
    if setting.gradual and not all(
        setting.is_typed(t) for t in tensors if setting_of(t) is setting
    ):
        return real(*args, **kwargs)  # In the global view there is nothing to get wrong.
    if _torch.is_functional_collective(cls):
        return raw.differentiate(real, *args)
    if handler := dtensors.handler_of(cls):
        return handler(real, *args, **kwargs)
    return _Application(cls, real, setting).run(args, kwargs)


def _from_nothing(cls: Any, result: Any, args: Sequence[Any]) -> Any:
    """Without a tensor among the arguments, only the results tell whether checking is on."""
    if any(setting_of(output).is_checked(output) for output in _tensors(result)):
        _undeclare(result, ())
        run_hook(cls, args, result)
    return result


def _undeclare(result: Any, args: Sequence[Any]) -> None:
    """An argument that is also a result has been written, and its views with it."""
    for output in _tensors(result):
        setting = setting_of(output)
        types = setting.typed(output).types.loosened() if setting.gradual else UNTYPED
        if not (any(output is arg for arg in args) and setting.covers(output)):
            setting.separate(output)
        setting.assign(output, Typed(types), "returns it")


class _Application:
    def __init__(self, cls: Any, real: Callable[..., Any], setting: Setting) -> None:
        self._cls, self._real, self._setting = cls, real, setting
        self._name: str = cls.__name__

    def run(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        cls = self._cls
        if _replacing.get() is cls:
            return self._typed_by(None, args, kwargs)
        declared = self._declaration()
        if declared is None:
            return self._undeclared(args, kwargs)
        if kwargs:
            raise TypeError(f"{self._name}.apply takes no keyword arguments while it is checked")
        if here.debug and enforcing():
            names = {id(tensor): name for name, tensor in tensor_arguments(self._cls, args)}
            return debug_checks.verified(
                self._name, lambda *a: declared(a), self._real, args, {}, names
            )
        return declared(args)

    def _declaration(self) -> Callable[[Sequence[Any]], Any] | None:
        cls = self._cls
        if hasattr(cls, "spmd_typecheck"):
            return self._by_hook
        if cls in registry.legacy_functions:
            return self._by_replacement
        if cls in registry.decompositions:
            return self._by_reference
        return self._as_operator if cls in registry.local_functions else None

    def _use(self, args: Sequence[Any]) -> bool:
        """Record the differentiable uses of arguments, and return whether there are any."""
        is_used = False
        for _, tensor in tensor_arguments(self._cls, args) if enforcing() else ():
            setting = setting_of(tensor)
            if setting.setup(tensor).needs_grad(operand := setting.operand(tensor)):
                setting.use(tensor, operand.types.used())
                is_used = True
        return is_used

    def _watch(self, args: Sequence[Any], result: Any, declared: bool = True) -> None:
        """In backward, types are estimates. Only a hook makes them exact when forward recurs."""
        if not in_backward() or (hasattr(self._cls, "spmd_typecheck") and _is_recomputing()):
            outputs = result if isinstance(result, tuple) else (result,)
            inputs = tensor_arguments(self._cls, args)
            gradients.watch_function(self._name, inputs, outputs, declared)

    def _typed_by(
        self, annotate: _Annotate | None, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """Run it unchecked. `annotate` sees the arguments with the types that they had."""
        before = [_TypedArgument.of(arg) if isinstance(arg, Tensor) else None for arg in args]
        with unchecked():
            result = self._real(*args, **kwargs)
            _undeclare(result, args)
            outputs = _tensors(result)
            entered = [e.restored(outputs) if e else a for e, a in zip(before, args, strict=True)]
        if annotate:
            annotate(entered, result)
        if self._use(entered) and annotate and here.check_mode is CheckMode.TRANSPARENT:
            # Grad mode is off, so only their types can say that a gradient will flow.
            for output in filter(Tensor.is_floating_point, outputs):
                setting_of(output).use(output, setting_of(output).typed(output).types.used())
        self._watch(entered, result)
        for (_, tensor), output in itertools.product(tensor_arguments(self._cls, args), outputs):
            _follow_sum(tensor, output)
        return result

    def _undeclared(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        cls = self._cls
        hooks = _torch.module_hooks_behind(cls)
        unknown = [hook for hook in hooks or () if hook not in registry.local_hooks]
        is_strict = here.checking and here.strict and enforcing()
        if unknown and here.checking and enforcing():
            raise _refusal(
                f"the backward hook {getattr(unknown[0], '__name__', unknown[0])} may change what "
                "a gradient means.",
                "If it does not, say so with register_local_backward_hook.",
            )
        is_builtin = hooks is not None or cls is CheckpointFunction or _torch.only_saves(cls)
        if is_strict and not is_builtin:
            raise _refusal(
                f"{self._name} is an autograd function that nothing is declared about.",
                "If it never communicates, use register_local_autograd_function. Otherwise give it "
                "an spmd_typecheck hook, or use register_decomposition.",
            )
        if not (is_builtin or self._setting.gradual):
            return self._typed_by(None, args, kwargs)
        if not is_builtin and enforcing():
            self._judged(args, require_uniform_use)
        # Its forward is checked as any code is, and its backward against what came of that.
        self._use(args)
        will_flow = torch.is_grad_enabled() or here.check_mode is CheckMode.TRANSPARENT
        with changed(check_mode=CheckMode.TRANSPARENT if will_flow else here.check_mode):
            result = self._real(*args, **kwargs)
        if not is_builtin:
            self._watch(args, result, declared=False)
        return result

    def _judged(self, args: Sequence[Any], rule: Callable[[Sequence[Operand], Setup], T]) -> T:
        named = _named(self._cls, args).items()
        inputs = [(n, t) for n, v in named for t in _tensors(v) if setting_of(t) is self._setting]
        tensors = [tensor for _, tensor in inputs]
        operands = [self._setting.operand(tensor, name) for name, tensor in inputs]
        setup = self._setting.setup(tensors[0]) if tensors else Setup()

        def judge(operands: Sequence[Operand]) -> T:
            return rule(operands, setup)

        try:
            return judge(operands)
        except Violation as violation:
            raise reports.error(violation, self._name, tensors, operands, judge, setup) from None

    def _as_operator(self, args: Sequence[Any]) -> Any:
        typed = self._judged(args, lambda operands, setup: type_values(operands, None, setup))

        def annotate(args: Sequence[Any], result: Any) -> None:
            for output in _tensors(result):
                setting_of(output).assign(output, typed, "returns it", _tensors(args))

        return self._typed_by(annotate, args, {})

    def _by_reference(self, args: Sequence[Any]) -> Any:
        self._use(args)
        types = typed_by_reference(registry.decompositions[self._cls], args, self._setting)

        def annotate(args: Sequence[Any], result: Any) -> None:
            outputs = _tensors(result)
            if [output.dim() for output in outputs] != [ndim for ndim, _ in types]:
                raise _refusal(
                    f"{self._name} and its decomposition return different tensors.",
                    "They have to agree in number, and each in its number of dimensions.",
                )
            for output, (_, typed) in zip(outputs, types, strict=True):
                setting_of(output).assign(output, typed, "returns it", _tensors(args))

        return self._typed_by(annotate, args, {})

    def _by_replacement(self, args: Sequence[Any]) -> Any:
        token = _replacing.set(self._cls)
        try:
            return self._cls.typecheck_forward(*args)
        finally:
            _replacing.reset(token)

    def _by_hook(self, args: Sequence[Any]) -> Any:
        _hook_arguments(self._cls, _named(self._cls, args))  # A faulty hook fails before forward.
        return self._typed_by(functools.partial(run_hook, self._cls), args, {})


class _TypedArgument(NamedTuple):
    """An argument, with the types that it had before forward could write to it."""

    tensor: Tensor
    typed: Typed
    origins: Origins

    @staticmethod
    def of(tensor: Tensor) -> _TypedArgument:
        setting = setting_of(tensor)
        return _TypedArgument(tensor, setting.typed(tensor), setting.label(tensor).storage.origins)

    def restored(self, outputs: Sequence[Tensor]) -> Tensor:
        """The argument itself or, if its types have changed, an alias that has the old ones."""
        tensor, setting = self.tensor, setting_of(self.tensor)
        is_same = setting.typed(tensor).types.by_axis == self.typed.types.by_axis
        if is_same and not any(tensor is output for output in outputs):
            return tensor
        alias = tensor.detach().requires_grad_(tensor.requires_grad)
        setting.separate(alias)
        setting.assign(alias, self.typed, "passes it")
        setting.label(alias).storage.origins = self.origins
        return alias


def _follow_sum(argument: Tensor, output: Tensor) -> None:
    """Terms that share their memory with their sum have been overwritten by it."""
    setting = setting_of(argument)
    types, partition = setting.typed(argument)
    if types.partial and setting_of(output) is setting and setting.covers(argument):
        after = setting.typed(output).types
        summed = {axis: kind for axis in types.axes(P) if (kind := after.declared(axis)) in EQUAL}
        if summed and after in setting.overlapping(argument):
            types = types.declare(summed).but(severed=types.pinned)
            setting.assign(argument, Typed(types, partition), "sums it in place")


def _is_recomputing() -> bool:
    node = _torch.running_node()
    return node is not None and node.name() == f"{CheckpointFunction.__name__}Backward"


def run_hook(cls: Any, args: Sequence[Any], result: Any) -> None:
    """Have the ``spmd_typecheck`` of `cls` type `result`, and see that it leaves nothing out."""
    named = _named(cls, args)
    takes_outputs, wanted = _hook_arguments(cls, named)
    token = declarations.accounted.set(seen := set[int]())
    try:
        if takes_outputs:
            cls.spmd_typecheck(result, **wanted)
        else:
            rules.output(result, cls.spmd_typecheck(**wanted))
    finally:
        declarations.accounted.reset(token)
    if not enforcing():
        return
    for name, value in named.items():
        if any(id(tensor) not in seen for tensor in _tensors(value)):
            raise _refusal(
                f"{cls.__name__}.spmd_typecheck says nothing about the argument {name}.",
                "Assert its type, give it to a rule, or pass it to rules.ignore.",
            )
    for index, output in enumerate(_tensors(result)):
        if id(output) not in seen:
            raise _refusal(
                f"{cls.__name__}.spmd_typecheck leaves output {index} without a type.",
                "Assert its type, or return it from the hook.",
            )


def tensor_arguments(cls: Any, args: Sequence[Any]) -> list[tuple[str, Tensor]]:
    """The tensors that autograd knows of, in its order, each with its name in ``forward``."""
    parameters = _signature(cls).parameters.values()
    names = dict(enumerate(p.name for p in parameters if p.kind < p.VAR_POSITIONAL))
    tensors = [(at, arg) for at, arg in enumerate(args) if isinstance(arg, Tensor)]
    return [(names.get(at, f"argument {at}"), tensor) for at, tensor in tensors]


def _named(cls: Any, args: Sequence[Any]) -> dict[str, Any]:
    """The arguments of ``forward`` by name, defaults filled in."""
    bound = _signature(cls).bind_partial(*args)
    bound.apply_defaults()
    return dict(bound.arguments)


@functools.lru_cache(maxsize=256)
def _signature(cls: Any) -> inspect.Signature:
    takes_ctx = cls.setup_context is torch.autograd.Function.setup_context
    signature = inspect.signature(cls.forward)
    parameters = list(signature.parameters.values())
    if takes_ctx and parameters and parameters[0].kind < inspect.Parameter.VAR_POSITIONAL:
        del parameters[0]
    return signature.replace(parameters=parameters)


def _hook_arguments(cls: Any, named: Mapping[str, Any]) -> tuple[bool, dict[str, Any]]:
    """Whether the hook takes the outputs, and the arguments of forward that it asks for."""
    owner, hook = cls.__name__, cls.spmd_typecheck
    if not callable(hook):
        raise TypeError(f"{owner}.spmd_typecheck must be a static method, got {hook!r}")
    parameters = list(inspect.signature(hook).parameters.values())
    takes_outputs = bool(parameters) and parameters[0].kind < inspect.Parameter.VAR_POSITIONAL
    wanted: dict[str, Any] = {}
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


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _refusal(problem: str, remedy: str) -> SpmdTypeError:
    return SpmdTypeError(f"{problem}\n  {user_line(full_site())}\n{remedy}")


@functools.cache
def install() -> None:
    patches.around_apply(_apply)
