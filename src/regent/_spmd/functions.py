"""Type custom autograd functions, which are opaque unless something is declared about them."""

from __future__ import annotations

import contextvars
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from regent._base import torch_private
from regent._base.errors import SpmdTypeError
from regent._base.source import full_site, user_line
from regent._base.torch_private import in_backward, tree_leaves
from regent._rules.checking.operands import Operand, Setup, Stance, Typed, Violation
from regent._rules.checking.operators import require_uniform_use, type_values
from regent._rules.types import UNTYPED
from regent._spmd import claims, declarations, dtensors, gradients, registry, reports, rules
from regent._spmd.ambient import changed, enforcing, here, unchecked
from regent._spmd.settings import Setting, Trusted, setting_of
from regent._spmd.stand_ins import typed_by_reference

T = TypeVar("T")
#: The function whose ``typecheck_forward`` is running, and whose ``apply`` is thus the real one.
_replacing: contextvars.ContextVar[type | None] = contextvars.ContextVar("legacy", default=None)


def _apply(cls: Any, real: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> Any:
    if issubclass(cls, Trusted) or here.stance is Stance.UNCHECKED:
        return real(*args, **kwargs)
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    tensors.sort(key=lambda tensor: not setting_of(tensor).gradual)
    setting = setting_of(tensors[0]) if tensors else None
    if setting is None or not setting.is_checked(tensors[0]):
        return real(*args, **kwargs)
    if setting.gradual and not all(
        setting.is_typed(t) for t in tensors if setting_of(t) is setting
    ):
        return real(*args, **kwargs)  # In the global view there is nothing to get wrong.
    if handler := dtensors.handler_of(cls):
        return handler(real, *args, **kwargs)
    return _Application(cls, real, setting).run(args, kwargs)


class _Application:
    def __init__(self, cls: Any, real: Callable[..., Any], setting: Setting) -> None:
        self._cls, self._real, self._setting = cls, real, setting
        self._name: str = cls.__name__

    def run(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        cls = self._cls
        if _replacing.get() is cls:
            return self._opaque(args, kwargs)
        declared = self._declaration()
        if declared is None:
            return self._undeclared(args, kwargs)
        if kwargs:
            raise TypeError(f"{self._name}.apply takes no keyword arguments while it is checked")
        if here.debug and enforcing():
            return claims.verified(self._name, lambda *a: declared(a), self._real, args, {})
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

    def _named(self, args: Sequence[Any]) -> dict[str, Any]:
        """The arguments of ``forward`` by name, defaults filled in."""
        bound = _signature(self._cls).bind_partial(*args)
        bound.apply_defaults()
        return dict(bound.arguments)

    def _inputs(self, args: Sequence[Any]) -> list[tuple[str, Tensor]]:
        """The tensors that autograd knows of, in its order."""
        names = {id(value): name for name, value in self._named(args).items()}
        tensors = [(at, arg) for at, arg in enumerate(args) if isinstance(arg, Tensor)]
        return [(names.get(id(tensor), f"argument {at}"), tensor) for at, tensor in tensors]

    def _use(self, args: Sequence[Any]) -> None:
        for _, tensor in self._inputs(args) if enforcing() else ():
            setting = setting_of(tensor)
            if setting.setup(tensor).needs_grad(operand := setting.operand(tensor)):
                setting.use(tensor, operand.kinds.used())

    def _watch(self, args: Sequence[Any], result: Any, declared: bool = True) -> None:
        if not in_backward():
            outputs = result if isinstance(result, tuple) else (result,)
            gradients.watch_function(self._name, self._inputs(args), outputs, declared)

    def _opaque(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Run it unchecked, and leave its results undeclared."""
        self._use(args)
        with unchecked():
            result = self._real(*args, **kwargs)
            for output in _tensors(result):
                setting = setting_of(output)
                if not any(output is arg for arg in args):
                    kinds = setting.typed(output).kinds.loosened() if setting.gradual else UNTYPED
                    setting.separate(output)
                    setting.assign(output, Typed(kinds), "returns it")
        self._watch(args, result)
        return result

    def _undeclared(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        cls = self._cls
        hooks = torch_private.module_hooks_behind(cls)
        unknown = [hook for hook in hooks or () if hook not in registry.local_hooks]
        is_strict = here.checking and here.strict and enforcing()
        if unknown and here.checking and enforcing():
            raise _refusal(
                f"the backward hook {getattr(unknown[0], '__name__', unknown[0])} may change what "
                "a gradient means.",
                "If it does not, say so with register_local_backward_hook.",
            )
        is_builtin = hooks is not None or cls is CheckpointFunction or torch_private.only_saves(cls)
        if is_strict and not is_builtin:
            raise _refusal(
                f"{self._name} is an autograd function that nothing is declared about.",
                "If it never communicates, use register_local_autograd_function. Otherwise give it "
                "an spmd_typecheck hook, or use register_decomposition.",
            )
        if not (is_builtin or self._setting.gradual):
            return self._opaque(args, kwargs)
        if not is_builtin and enforcing():
            self._judged(args, require_uniform_use)
        # Its forward is checked as any code is, and its backward against what came of that.
        self._use(args)
        will_flow = torch.is_grad_enabled() or here.stance is Stance.TRANSPARENT
        with changed(stance=Stance.TRANSPARENT if will_flow else here.stance):
            result = self._real(*args, **kwargs)
        if not is_builtin:
            self._watch(args, result, declared=False)
        return result

    def _judged(self, args: Sequence[Any], rule: Callable[[Sequence[Operand], Setup], T]) -> T:
        inputs = [(n, t) for n, t in self._inputs(args) if setting_of(t) is self._setting]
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
        result = self._opaque(args, {})
        for output in _tensors(result):
            setting_of(output).assign(output, typed, "returns it", _tensors(args))
        return result

    def _by_reference(self, args: Sequence[Any]) -> Any:
        reference = registry.decompositions[self._cls]
        self._use(args)
        types = typed_by_reference(reference, args, self._setting)
        result = self._opaque(args, {})
        outputs = _tensors(result)
        if [output.dim() for output in outputs] != [ndim for ndim, _ in types]:
            raise _refusal(
                f"{self._name} and its decomposition return different tensors.",
                "They have to agree in number, and each in its number of dimensions.",
            )
        for output, (_, typed) in zip(outputs, types, strict=True):
            setting_of(output).assign(output, typed, "returns it", _tensors(args))
        return result

    def _by_replacement(self, args: Sequence[Any]) -> Any:
        token = _replacing.set(self._cls)
        try:
            return self._cls.typecheck_forward(*args)
        finally:
            _replacing.reset(token)

    def _by_hook(self, args: Sequence[Any]) -> Any:
        hook, named = self._cls.spmd_typecheck, self._named(args)
        takes_outputs, wanted = _hook_arguments(self._name, hook, named)
        result = self._opaque(args, {})
        token = declarations.accounted.set(seen := set[int]())
        try:
            if takes_outputs:
                hook(result, **wanted)
            else:
                rules.output(result, hook(**wanted))
        finally:
            declarations.accounted.reset(token)
        if enforcing():
            self._check_coverage(named, result, seen)
        return result

    def _check_coverage(self, named: Mapping[str, Any], result: Any, seen: set[int]) -> None:
        for name, value in named.items():
            if any(id(tensor) not in seen for tensor in _tensors(value)):
                raise _refusal(
                    f"{self._name}.spmd_typecheck says nothing about the argument {name}.",
                    "Assert its type, give it to a rule, or pass it to rules.ignore.",
                )
        for index, output in enumerate(_tensors(result)):
            if id(output) not in seen:
                raise _refusal(
                    f"{self._name}.spmd_typecheck leaves output {index} without a type.",
                    "Assert its type, or return it from the hook.",
                )


@functools.lru_cache(maxsize=256)
def _signature(cls: Any) -> inspect.Signature:
    takes_ctx = cls.setup_context is torch.autograd.Function.setup_context
    signature = inspect.signature(cls.forward)
    return signature.replace(parameters=list(signature.parameters.values())[takes_ctx:])


def _hook_arguments(owner: str, hook: Any, named: Mapping[str, Any]) -> tuple[bool, dict[str, Any]]:
    """Whether `hook` takes the outputs, and the arguments of forward that it asks for."""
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
    torch_private.around_apply(_apply)
