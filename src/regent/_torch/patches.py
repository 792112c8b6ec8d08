"""Every change that Regent makes to PyTorch. docs/architecture.md lists them.

Importing Regent makes none. Each is made by the first feature that needs it, which supplies the
behaviour, and each leaves calls on plain tensors as they were.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._functorch import eager_transforms
from torch.distributed import distributed_c10d as c10d
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.hooks import RemovableHandle

from regent._common.imports import when_imported
from regent._torch.autograd import note_hidden_hook
from regent._torch.flags import FLAGS
from regent._torch.operators import Op, decompose

_C: Any = torch._C
_Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def around_function(function: Any, wrap: _Decorator) -> None:
    """Replace a function with ``wrap(function)`` in place, since scripts import it by name."""
    original = types.FunctionType(
        function.__code__,
        function.__globals__,
        function.__name__,
        function.__defaults__,
        function.__closure__,
    )
    original.__kwdefaults__, signature = function.__kwdefaults__, inspect.signature(function)

    def entry(*args: object, _wrapped: Callable[..., object], **kwargs: object) -> object:
        return _wrapped(*args, **kwargs)

    function.__code__ = entry.__code__.replace(co_freevars=function.__code__.co_freevars)
    function.__defaults__, function.__kwdefaults__ = None, {"_wrapped": wrap(original)}
    function.__signature__ = signature


# Autograd

_APPLY_IS_COMPILED = not isinstance(vars(torch.autograd.Function)["apply"], classmethod)


def around_apply(wrapper: Callable[..., object]) -> None:
    """Have ``wrapper(cls, real, args, kwargs)`` run for each ``apply`` of an autograd function.

    No mode sees that call. The patch goes beneath ``Function.apply``, because libraries bind that
    method when they are imported. A later wrapper goes around an earlier one.
    """
    base: Any = torch.autograd.function._SingleLevelFunction
    earlier = getattr(vars(base).get("apply"), "__func__", _real_apply)

    def apply(cls: type, /, *args: object, **kwargs: object) -> object:
        return wrapper(cls, functools.partial(earlier, cls), args, kwargs)

    base.apply = classmethod(apply)
    if _APPLY_IS_COMPILED and earlier is _real_apply:
        _apply_through_the_base()


def _real_apply(cls: Any, /, *args: object, **kwargs: object) -> object:
    base: Any = torch.autograd.function._SingleLevelFunction
    return super(base, cls).apply(*args, **kwargs)


def before_unseen_forwards(check: Callable[[type, tuple[object, ...]], None]) -> None:
    """Call ``check(cls, args)`` for an ``apply`` that has bypassed `around_apply`.

    That takes a compiled one, held elsewhere than in a module. It shows by making a context.
    """
    unseen, guarded = threading.local(), weakref.WeakSet[type]()

    def guard(cls: Any) -> None:
        forward = cls.forward

        @functools.wraps(forward)
        def checked(*args: object, **kwargs: object) -> object:
            if vars(unseen).pop("cls", None) is cls:
                check(cls, args)
            return forward(*args, **kwargs)

        cls.forward = staticmethod(checked)
        guarded.add(cls)

    def note(context: Any) -> None:
        if sys._getframe(1).f_code is not _real_apply.__code__:
            unseen.cls = cls = context._forward_cls
            if cls not in guarded:
                guard(cls)

    if _APPLY_IS_COMPILED:
        torch.autograd.function.BackwardCFunction.__init__ = note  # type: ignore[method-assign, assignment]


def _apply_through_the_base() -> None:
    """From torch 2.14 on, ``Function.apply`` is compiled, and does not call its base class's."""
    function: Any = torch.autograd.Function
    compiled = vars(function)["apply"]

    def apply(cls: Any, /, *args: object, **kwargs: object) -> object:
        if _C._are_functorch_transforms_active():
            return compiled.__get__(None, cls)(*args, **kwargs)
        if cls.setup_context is not function.setup_context:  # Such a forward gets its defaults.
            (bound := inspect.signature(cls.forward).bind(*args, **kwargs)).apply_defaults()
            args, kwargs = bound.args, bound.kwargs
        return super(function, cls).apply(*args, **kwargs)

    function.apply = classmethod(apply)
    # What a library has bound, as in ``copy = Copy.apply``, is the compiled method itself.
    for module in list(sys.modules.values()):
        if issubclass(type(module), types.ModuleType):
            names = object.__getattribute__(module, "__dict__")  # A lazy module stays unloaded.
            for name, value in names.copy().items():
                is_apply = type(value) is types.BuiltinMethodType and value.__name__ == "apply"
                if is_apply and isinstance(value.__self__, type(function)):
                    names[name] = types.MethodType(apply, value.__self__)


def around_backward(make_grads: Callable[..., object] | None, run: Callable[..., object]) -> None:
    """Wrap the two halves of `backward` and `grad` in every spelling. Each wrapper gets the
    wrapped function, the roots, and ``grad_outputs``: at first with None for one left out.
    """
    autograd: Any = torch.autograd
    if make_grads is not None:
        autograd._make_grads = functools.partial(make_grads, autograd._make_grads)
    autograd._engine_run_backward = functools.partial(run, autograd._engine_run_backward)


def count_hidden_hooks() -> None:
    """Have `script_hook_count` include the two kinds of hook that come with no handle."""

    def count(owner: type, name: str) -> None:
        register = getattr(owner, name)

        @functools.wraps(register)
        def counted(*args: object, **kwargs: object) -> object:
            note_hidden_hook()
            return register(*args, **kwargs)

        setattr(owner, name, counted)

    count(torch.Tensor, "retain_grad")
    count(_C._autograd.SavedTensor, "register_hooks")


def after_retain_grad(note: Callable[[torch.Tensor], None]) -> None:
    retain = torch.Tensor.retain_grad

    @functools.wraps(retain)
    def retain_grad(self: torch.Tensor) -> None:
        retain(self)
        note(self)

    torch.Tensor.retain_grad = retain_grad  # type: ignore[method-assign, assignment]


def around_differentiated_functions(wrap: _Decorator) -> None:
    """Have ``torch.func``'s ``grad``, ``vjp`` and ``jacrev`` call ``wrap(function)``."""

    def replacing(transform: Callable[..., object]) -> Callable[..., object]:
        def run(function: Callable[..., object], *args: object, **kwargs: object) -> object:
            is_traced = torch.compiler.is_compiling()
            return transform(function if is_traced else wrap(function), *args, **kwargs)

        return run

    for name in ("grad_and_value_impl", "_vjp_with_argnums"):
        setattr(eager_transforms, name, replacing(getattr(eager_transforms, name)))


# Operators and tensors

_library = torch.library.Library("aten", "IMPL")


def replace_formula(op: Op, formula: Callable[..., object]) -> None:
    """Expand a composite operator with `formula` wherever a subclass or a mode is involved.

    Some of PyTorch's own read a tensor's memory, and never reach the dispatcher.
    """
    _library.impl(op, formula, "PythonTLSSnapshot")


def around_operator(op: Op, handler: Callable[..., object]) -> None:
    """Offer `handler` each call of `op` that involves a subclass or a mode, ahead of autocast.

    If it returns None, the call goes on as it would have.
    """
    original = torch.library.get_kernel(op, "PythonTLSSnapshot")

    def kernel(keys: Any, *args: object, **kwargs: object) -> object:
        result = handler(*args, **kwargs)
        return original.call_boxed(keys, *args, **kwargs) if result is None else result

    _library.impl(op, kernel, "PythonTLSSnapshot", with_keyset=True)


_wrapper_classes: list[type] = []
_preparations: dict[type, Callable[[Any], None]] = {}


def keep_data_apart(kind: type) -> None:
    """Refuse ``a.data = b`` if just one of the two is of `kind`.

    A plain tensor that took a wrapper's storage would crash the process at its next use.
    """
    _watch_data_assignment()
    _wrapper_classes.append(kind)


def before_data_assignment(kind: type, prepare: Callable[[Any], None]) -> None:
    """Before ``a.data = b``, call `prepare` with each of the two that is of `kind`."""
    _watch_data_assignment()
    _preparations[kind] = prepare


@functools.cache
def _watch_data_assignment() -> None:
    op = torch.ops.aten._has_compatible_shallow_copy_type.default

    def kernel(a: torch.Tensor, b: torch.Tensor) -> bool:
        for tensor in a, b:
            if prepare := _preparations.get(type(tensor)):
                prepare(tensor)
        are_alike = all(isinstance(a, each) == isinstance(b, each) for each in _wrapper_classes)
        return are_alike and bool(decompose(op, (a, b), {}))

    replace_formula(op, kernel)


def before_parameter_data_assignment(
    handle: Callable[[torch.nn.Parameter, torch.Tensor], bool],
) -> None:
    """Offer each ``parameter.data = source`` to `handle`, which says whether it has made it."""
    inherited: Any = torch.nn.Parameter.data

    def assign(parameter: torch.nn.Parameter, source: torch.Tensor) -> None:
        if not handle(parameter, source):
            inherited.__set__(parameter, source)

    torch.nn.Parameter.data = property(inherited.__get__, assign)  # type: ignore[assignment]


def around_memory_access(wrap: _Decorator, methods: Iterable[str]) -> None:
    """Wrap `methods` of all tensors, and ``.data``. A write through those bumps no version."""
    for name in methods:
        setattr(torch.Tensor, name, wrap(getattr(torch.Tensor, name)))
    data: Any = torch.Tensor.data
    torch.Tensor.data = property(wrap(data.__get__), data.__set__)  # type: ignore[assignment]


def replace_trunc_normal(kind: type, function: Callable[..., torch.Tensor]) -> None:
    """Have ``trunc_normal_`` call `function` for tensors of `kind`. Its own reads values."""
    init: Any = torch.nn.init
    inherited = init._no_grad_trunc_normal_

    def choose(tensor: torch.Tensor, *args: object, **kwargs: object) -> torch.Tensor:
        return (function if isinstance(tensor, kind) else inherited)(tensor, *args, **kwargs)

    init._no_grad_trunc_normal_ = choose


# Optimizers


def before_optimizer_steps(hook: Callable[..., None]) -> None:
    """Have each step begin with ``hook(optimizer, args, kwargs)``. Nothing else announces it."""
    register_optimizer_step_pre_hook(_unless_traced(hook))


def after_optimizer_steps(hook: Callable[..., None]) -> RemovableHandle:
    return register_optimizer_step_post_hook(_unless_traced(hook))


def after_optimizers_change(hook: Callable[[Optimizer | LRScheduler], None]) -> None:
    """Announce each optimizer that is built, copied or loaded, and each scheduler that is built."""
    announce = _unless_traced(hook)

    def announcing(stock: Callable[..., None]) -> Callable[..., None]:
        def method(self: object, /, *args: object, **kwargs: object) -> None:
            stock(self, *args, **kwargs)
            announce(self)

        return method

    for function in Optimizer.__init__, Optimizer.__setstate__, LRScheduler.__init__:
        around_function(function, announcing)


def _unless_traced(hook: Callable[..., None]) -> Callable[..., None]:
    """Dynamo traces only the steps of plain parameters, and would stop at what a hook holds."""

    def call(*arguments: object) -> None:
        if not torch.compiler.is_dynamo_compiling():
            hook(*arguments)

    return call


def enable_foreach(cls: type[torch.Tensor]) -> None:
    """Have optimizers and clipping treat `cls` as they do plain tensors on the same device."""
    from torch.optim.optimizer import _foreach_supported_types as for_optimizers
    from torch.utils._foreach_utils import _foreach_supported_types as for_clipping

    for_optimizers.append(cls)
    for_clipping.append(cls)


# Flags


def around_flag_changes(around: Callable[[str], contextlib.AbstractContextManager[None]]) -> None:
    """From now on, whatever sets a flag does so inside ``around(name)``.

    PyTorch announces no change, and reading every flag takes as long as issuing an operator.
    """

    def wrap(owner: object, attribute: str, name: str) -> None:
        setter = getattr(owner, attribute)

        @functools.wraps(setter)
        def watched(*args: object, **kwargs: object) -> object:
            with around(name):
                return setter(*args, **kwargs)

        setattr(owner, attribute, watched)
        for descriptor in descriptors.get(setter, ()):
            descriptor.setter = watched

    # Properties such as ``cudnn.enabled`` took their setters when torch was imported.
    descriptors: dict[object, list[Any]] = {}
    for backend in vars(torch.backends.m).values():  # type: ignore[attr-defined]
        for descriptor in vars(type(backend)).values():
            if hasattr(descriptor, "setter") and type(descriptor) is not property:
                descriptors.setdefault(descriptor.setter, []).append(descriptor)
    for name, flag in FLAGS.items():
        for attribute in flag.setters:
            wrap(_C, attribute, name)
    wrap(torch, "set_flush_denormal", "flush_denormal")


# torch.compile


def divert_compiled_calls(
    divert: Callable[..., contextlib.AbstractContextManager[None] | None],
) -> None:
    """Offer each call of compiled code to ``divert(Dynamo's callback, function, args, kwargs)``.

    If that gives a context, the call runs in it and without Dynamo. Libraries compile functions
    when they are imported, so the patch is in what their wrappers look up at each call.
    """

    def patch(dynamo: Any) -> None:
        real = dynamo.eval_frame._callback_from_stance

        def callback_for_call(callback: object) -> object:
            chosen, caller = real(callback), sys._getframe(1)
            if not callback or chosen is None or caller.f_code.co_name != "compile_wrapper":
                return chosen
            call = caller.f_locals
            if call["self"].export or dynamo.config.disable:
                return chosen
            if (context := divert(callback, call["fn"], call["args"], call["kwargs"])) is None:
                return chosen
            context.__enter__()
            call["cleanups"].append(functools.partial(context.__exit__, None, None, None))
            _count_as_compiled()
            return None

        dynamo.eval_frame._callback_from_stance = callback_for_call

    when_imported("torch._dynamo", patch)


def _count_as_compiled() -> None:
    """From torch 2.13 on, ``fullgraph=True`` raises if a call has compiled no frame."""
    exchange = getattr(_C._dynamo.eval_frame, "set_fullgraph_compiled_frame_count", None)
    if exchange is not None and (count := exchange(-1)) >= 0:
        exchange(count + 1)


class _Untraceable(BaseException):
    """Dynamo takes any `Exception` for a failure of its own."""


def hide_from_dynamo(
    is_hidden: Callable[[object], bool], folders: tuple[str, ...], found: Callable[[object], None]
) -> None:
    """Have Dynamo leave alone the code in `folders`, and any frame that uses a hidden value.

    Those run as they are, with all that they call. Then `found` is given Dynamo's callback.
    """

    def patch(dynamo: Any) -> None:
        builder, converter = dynamo.variables.builder, dynamo.convert_frame
        build, convert = builder.VariableBuilder.__call__, converter.CatchErrorsWrapper.__call__
        skip = dynamo.types.FrameAction.SKIP
        skipped = functools.partial(
            dynamo.types.ConvertFrameReturn, dynamo.types.FrameExecStrategy(skip, skip)
        )

        def build_variable(self: Any, value: object) -> object:
            if is_hidden(value) and not self.tx.output.export:
                raise _Untraceable
            return build(self, value)

        def convert_frame(self: object, frame: Any, *args: object, **kwargs: object) -> object:
            if frame.f_code.co_filename.startswith(folders):
                return skipped()
            try:
                return convert(self, frame, *args, **kwargs)
            except _Untraceable:
                found(self)
                _count_as_compiled()
                return skipped(apply_to_code=False)  # Its next call may have plain tensors.

        builder.VariableBuilder.__call__ = build_variable
        converter.CatchErrorsWrapper.__call__ = convert_frame

    when_imported("torch._dynamo", patch)


def around_flex_attention(
    attention: Callable[..., object], mask: Callable[..., object], dense: Callable[..., object]
) -> None:
    """Wrap its operator, ``create_mask``, and the step that makes a list of blocks dense.

    Each wrapper gets the wrapped function and then its arguments. Dynamo traces past them.
    """

    def wrapped(real: Callable[..., object], wrapper: Callable[..., object]) -> object:
        @functools.wraps(real)
        def choose(*args: object, **kwargs: object) -> object:
            if torch.compiler.is_dynamo_compiling():
                return real(*args, **kwargs)
            return wrapper(real, *args, **kwargs)

        return choose

    def patch(flex: Any) -> None:
        operator = type(flex.flex_attention_hop)
        call = operator.__call__
        operator.__call__ = lambda self, *a, **k: attention(functools.partial(call, self), *a, **k)
        flex.create_mask = wrapped(flex.create_mask, mask)
        flex._ordered_to_dense = wrapped(flex._ordered_to_dense, dense)

    when_imported("torch.nn.attention.flex_attention", patch)


# torch.distributed


class _PerThreadWorld(threading.local):
    """Stands in for c10d's table of groups, and lets a thread shadow its entries."""

    def __init__(self, shared: object) -> None:
        vars(self).update(_shared=shared)

    def __getattr__(self, name: str) -> object:
        return getattr(self._shared, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._shared, name, value)


_world_lock = threading.Lock()


def per_thread_groups() -> object:
    """Give each thread its own entries in c10d's table of groups. A stream is a thread."""
    with _world_lock:
        if not isinstance(c10d._world, _PerThreadWorld):
            c10d._world = _PerThreadWorld(c10d._world)  # type: ignore[assignment]
    return c10d._world


_inference_lock = threading.RLock()


def lock_dtensor_inference() -> None:
    """Streams and local workers are threads, and DTensor infers shapes unlocked unless told."""
    from torch.distributed.tensor._sharding_prop import ShardingPropagator

    ShardingPropagator._fake_mode_lock = _inference_lock  # type: ignore[assignment, unused-ignore]


@functools.cache
def around_to_local(dtensor: Any, wrapper: Callable[..., object]) -> None:
    """Have ``DTensor.to_local`` call ``wrapper(real, self, grad_placements)``.

    Without grad mode it applies no autograd function, so `around_apply` does not see it.
    """
    real = dtensor.to_local

    @functools.wraps(real)
    def to_local(self: torch.Tensor, *, grad_placements: object = None) -> object:
        return wrapper(real, self, grad_placements)

    dtensor.to_local = to_local
