"""Every use of a private PyTorch API, so that a new release has one file to break."""

from __future__ import annotations

import contextlib
import datetime
import functools
import itertools
import logging
import operator
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch._ops import OpOverload
from torch.autograd import forward_ad
from torch.distributed import distributed_c10d as c10d
from torch.utils import _python_dispatch, _pytree

_C: Any = torch._C
_KEY = _C.DispatchKey

Op = OpOverload

# Pytrees

tree_flatten = _pytree.tree_flatten
tree_unflatten = _pytree.tree_unflatten
tree_leaves = _pytree.tree_leaves
tree_map = _pytree.tree_map
tree_map_only = _pytree.tree_map_only


def tensor_paths(tree: Any) -> tuple[str, ...]:
    """Where in `tree` its tensors are, as in ``[0]['loss']``."""
    leaves, _ = _pytree.tree_flatten_with_path(tree)
    return tuple(_pytree.keystr(path) for path, leaf in leaves if isinstance(leaf, torch.Tensor))


# Wrapper tensors

make_wrapper: Any = torch.Tensor._make_wrapper_subclass
no_torch_function = _C._disabled_torch_function_impl
share_storage = torch._functionalize_unsafe_set
copy_metadata: Callable[[torch.Tensor, torch.Tensor], None] = _C.TensorBase.data.__set__
is_view = torch.Tensor._is_view
set_conj = _C._set_conj
set_neg = _C._set_neg


def version(tensor: torch.Tensor) -> int:
    return tensor._version


def storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def generator_id(generator: torch.Generator) -> int:
    return int(generator._cdata)  # type: ignore[attr-defined, unused-ignore]


is_batched: Callable[[torch.Tensor], bool] = _C._functorch.is_functorch_wrapped_tensor


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """What operators see of a tensor inside ``vmap`` and the other transforms."""
    while is_batched(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor


def is_transforming() -> bool:
    """Whether this thread is inside ``vmap``, or another transform of ``torch.func``."""
    return bool(_C._are_functorch_transforms_active())


def beneath_vmap(function: Callable[..., torch.Tensor], tensor: torch.Tensor) -> torch.Tensor:
    """Call `function` outside the innermost ``vmap``, on the whole batch as a last dimension."""
    from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter

    transform: Any = retrieve_current_functorch_interpreter()
    if transform.key() != _C._functorch.TransformType.Vmap:
        raise NotImplementedError(
            "of the transforms of torch.func, collectives and casts support only vmap. "
            "Differentiate them with torch.autograd."
        )
    batch, dim = _C._functorch._unwrap_batched(tensor, transform.level())
    with transform.lower():
        batch = batch if dim is None else batch.movedim(dim, -1)
        result = function(batch)
    if result is batch or dim is None:
        return tensor if result is batch else result
    result = _C._functorch._add_batch_dim(result, result.dim() - 1, transform.level())
    return result


def is_parameter_flagged(tensor: torch.Tensor) -> bool:
    return bool(getattr(tensor, "_is_param", False))


_library = torch.library.Library("aten", "IMPL")


def replace_formula(op: Op, formula: Callable[..., Any]) -> None:
    """Expand a composite operator with `formula` wherever a subclass or a mode is involved."""
    _library.impl(op, formula, "PythonTLSSnapshot")


def on_data_assignment(allow: Callable[[torch.Tensor, torch.Tensor], bool]) -> None:
    """Let `allow` veto ``a.data = b`` where either is a dispatching subclass."""
    op = torch.ops.aten._has_compatible_shallow_copy_type.default

    def kernel(target: torch.Tensor, source: torch.Tensor) -> bool:
        return allow(target, source) and bool(decompose(op, (target, source), {}))

    replace_formula(op, kernel)


def enable_foreach(cls: type[torch.Tensor]) -> None:
    """Have optimizers and clipping treat `cls` as they do plain tensors on the same device."""
    from torch.optim.optimizer import _foreach_supported_types as for_optimizers
    from torch.utils._foreach_utils import _foreach_supported_types as for_clipping

    for_optimizers.append(cls)
    for_clipping.append(cls)


# Dispatch

#: A context in which dispatch modes and subclasses are ignored.
no_dispatch = _C._DisableTorchDispatch
#: The same for ``__torch_function__``, which sees even the reading of a tensor's shape.
no_overrides = _C.DisableTorchFunction
_mode_count = _C._len_torch_dispatch_stack
_mode_at = _C._get_dispatch_stack_at
_function_mode_enabled = _C._is_torch_function_mode_enabled
_transforms_active = _C._are_functorch_transforms_active
suspend_modes = _python_dispatch._disable_current_modes


class DispatchMode(_python_dispatch.TorchDispatchMode):
    def __init_subclass__(cls) -> None:
        """Keep ``torch.compile`` out of the handler and all that it calls, at no cost per call."""
        super().__init_subclass__()
        frames = _C._dynamo.eval_frame
        skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        frames.set_code_exec_strategy(cls.__torch_dispatch__.__code__, skip)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The wrapper that True asks for costs more than a plain operator.


def mode_stack() -> list[Any]:
    """This thread's dispatch modes, outermost first."""
    return _python_dispatch._get_current_dispatch_mode_stack()


def set_mode_stack(modes: Sequence[Any]) -> None:
    for _ in range(_mode_count()):
        _python_dispatch._pop_mode()
    for mode in modes:
        _python_dispatch._push_mode(mode)


def dispatch_is_plain(own_mode: type) -> bool:
    """Whether nothing but `own_mode` would see or alter an operator that needs no gradient."""
    modes = _mode_count()
    return (
        (not modes or (modes == 1 and type(_mode_at(0)) is own_mode))
        and forward_ad._current_level < 0
        and not _function_mode_enabled()
        and not _transforms_active()
    )


@contextlib.contextmanager
def outside_dispatcher() -> Iterator[None]:
    """Inside ``__torch_dispatch__``, give new plain tensors their usual conjugate handling."""
    with (
        _C._SetExcludeDispatchKeyGuard(_KEY.Conjugate, False),
        _C._SetExcludeDispatchKeyGuard(_KEY.Negative, False),
    ):
        yield


# Operators


def schema(op: Op) -> Any:
    return op._schema


def fast_callable(op: Op) -> Callable[..., Any]:
    return op._op


def bindings_named(name: str) -> list[Callable[..., Any]]:
    """The compiled functions and methods of that name in PyTorch's Python API."""
    owners = (_C._VariableFunctions, _C.TensorBase, _C._nn)
    return [found for owner in owners if callable(found := getattr(owner, name, None))]


def is_composite(op: Op) -> bool:
    """Whether `op` is only a formula over other operators, which autograd normally expands."""
    has = _C._dispatch_has_kernel_for_dispatch_key
    return bool(
        _C._dispatch_has_kernel(op.name())
        and has(op.name(), _KEY.CompositeImplicitAutograd)
        and not has(op.name(), _KEY.CPU)
        and not has(op.name(), _KEY.CompositeExplicitAutograd)
    )


def decompose(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return op._op_dk(_KEY.CompositeImplicitAutograd, *args, **kwargs)


def decomposition(op: Op) -> Callable[..., Any] | None:
    """PyTorch's Python formula for `op`, if it has one in terms of other ATen operators."""
    from torch._decomp import decomposition_table

    formula = decomposition_table.get(op)
    return formula if getattr(formula, "__module__", "") == "torch._decomp.decompositions" else None


def as_operator(op: Any) -> Any:
    """`op` as an overload or a packet of them, or None if it is no operator."""
    op = getattr(op, "_opoverload", op)
    return op if isinstance(op, Op | torch._ops.OpOverloadPacket) else None


def custom_op_body(op: Op, device_type: str) -> Callable[..., Any] | None:
    """The Python function behind a `torch.library.custom_op`, if `op` is one."""
    from torch._library.custom_ops import OPDEFS

    definition = OPDEFS.get(op.name())
    if definition is None or device_type in definition._backend_fns:
        return None
    return definition._init_fn


# Dataless tensors

_fake_lock = threading.RLock()
_fake_mode: Any = None


@contextlib.contextmanager
def fake_tensors() -> Iterator[None]:
    """Make factories and operators work on metadata alone. The first use takes seconds."""
    global _fake_mode
    from torch._subclasses.fake_tensor import FakeTensorMode

    log = logging.getLogger("torch._subclasses.fake_tensor")
    with _fake_lock, suspend_modes():
        if _fake_mode is None:
            _fake_mode = FakeTensorMode(allow_fallback_kernels=False, allow_non_fake_inputs=True)
            _fake_mode.cache_enabled = False  # It is unbounded, and plans are the cache.
        was_disabled, log.disabled = log.disabled, True  # It logs each error that it raises.
        try:
            with _fake_mode:
                yield
        finally:
            log.disabled = was_disabled


def is_dataless(tensor: torch.Tensor) -> bool:
    return type(tensor).__name__ == "FakeTensor"


def needs_real_data(error: BaseException) -> bool:
    """Whether a dataless run failed for lack of values or of a shape function."""
    from torch._subclasses import fake_tensor as fake

    return isinstance(
        error,
        fake.DynamicOutputShapeException
        | fake.DataDependentOutputException
        | fake.UnsupportedOperatorException,
    )


# torch.distributed


def gloo_backend(store: dist.Store, rank: int, size: int, timeout: datetime.timedelta) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._timeout = timeout
    options._devices = [gloo.create_device(hostname="127.0.0.1")]
    return gloo(store, rank, size, options)


def nccl_backend(store: dist.Store, rank: int, size: int, timeout: datetime.timedelta) -> Any:
    nccl: Any = dist.ProcessGroupNCCL  # type: ignore[attr-defined, unused-ignore]
    options = nccl.Options()
    options._timeout = timeout
    return nccl(store, rank, size, options)


def all_gather_flat(backend: Any, output: torch.Tensor, piece: torch.Tensor) -> Any:
    return backend._allgather_base(output, piece)


def reduce_scatter_flat(backend: Any, output: torch.Tensor, whole: torch.Tensor) -> Any:
    return backend._reduce_scatter_base(output, whole)


def stand_in_backend(rank: int, size: int) -> Any:
    return _C._distributed_c10d.FakeProcessGroup._create_internal(rank, size)


def process_group(rank: int, size: int, backends: dict[str, Any]) -> dist.ProcessGroup:
    """A group over `backends`, keyed by device type, that no global table knows of."""
    group: Any = dist.ProcessGroup(dist.HashStore(), rank, size)  # type: ignore[call-arg, arg-type, unused-ignore]
    for device_type, backend in backends.items():
        kind = getattr(group.BackendType, backend.name().upper(), group.BackendType.CUSTOM)
        group._set_default_backend(kind)
        group._register_backend(torch.device(device_type), kind, backend)
    group._set_group_name(f"regent-{id(group)}")
    return group


def all_gather_single(module: Any) -> Callable[..., Any]:
    return getattr(module, "all_gather_single", None) or module.all_gather_into_tensor


def reduce_scatter_single(module: Any) -> Callable[..., Any]:
    return getattr(module, "reduce_scatter_single", None) or module.reduce_scatter_tensor


def known_groups() -> list[tuple[dist.ProcessGroup, list[int]]]:
    """The groups that this rank is in, each with its members."""
    groups = c10d._world.pg_group_ranks.items()
    return [(group, list(ranks)) for group, ranks in groups if isinstance(group, dist.ProcessGroup)]


def group_and_reduction(named: dict[str, Any]) -> tuple[dist.ProcessGroup, str]:
    """Of a collective operator's arguments. The reduction is ``"sum"`` if it has none."""
    group = named["process_group" if "process_group" in named else "group_name"]
    if isinstance(group, str):
        group = c10d._resolve_process_group(group)  # type: ignore[arg-type, unused-ignore]
    elif isinstance(group, torch.ScriptObject):
        group = dist.ProcessGroup.unbox(group)
    reduction = named.get("reduce_op", "sum")
    if not isinstance(reduction, str):
        reduction = dist.ReduceOp.RedOpType(reduction.op()).name  # type: ignore[call-arg, attr-defined, unused-ignore]
    return group, reduction.lower()


#: The namespaces of their operators.
FUNCTIONAL_COLLECTIVES = ("_c10d_functional", "_c10d_functional_autograd", "c10d_functional")


def is_functional_collective(function: type) -> bool:
    """Whether `function` is the autograd function that PyTorch generates for one."""
    return function.__name__.removeprefix("GeneratedBackwardFor_").startswith(
        FUNCTIONAL_COLLECTIVES
    )


def is_dtensor_class(cls: type) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and issubclass(cls, getattr(module, "DTensor", ()))


def is_dtensor(tensor: object) -> bool:
    return is_dtensor_class(type(tensor))


def dtensor_role(function: type) -> str | None:
    """What one of DTensor's autograd functions is for. None for any other function."""
    if not function.__module__.startswith("torch.distributed.tensor"):
        return None
    roles = {"_FromTorchTensor": "from_local", "_ToTorchTensor": "to_local"}
    return roles.get(function.__name__, "other")


class _PerThreadWorld(threading.local):
    """Stands in for c10d's table of groups, and lets a thread shadow its entries."""

    def __init__(self, shared: Any) -> None:
        vars(self).update(_shared=shared)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._shared, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._shared, name, value)


_world_lock = threading.Lock()


@contextlib.contextmanager
def registered(
    groups: Sequence[tuple[dist.ProcessGroup, Sequence[int]]], rank: int, world_size: int
) -> Iterator[None]:
    """Make `groups`, each with its members' global ranks, known to this thread's c10d calls.

    `dist.get_rank`, ``src=`` and ``dst=`` need a default group. Ours has no backend, so that
    a collective which forgets ``group=`` raises instead of doing nothing.
    """
    with _world_lock:
        if not isinstance(c10d._world, _PerThreadWorld):
            c10d._world = _PerThreadWorld(c10d._world)  # type: ignore[assignment]
    default = process_group(rank, world_size, {})
    members = dict([*groups, (default, range(world_size))])
    configs = {
        group: ",".join(f"{d.type}:{group._get_backend(d).name()}" for d in group._device_types)
        for group in members
    }
    shadows = {
        "default_pg": default,
        "pg_group_ranks": {g: {r: k for k, r in enumerate(ranks)} for g, ranks in members.items()},
        "pg_map": {g: (config.rpartition(":")[2], None) for g, config in configs.items()},
        "pg_names": {group: f"regent-{id(group)}" for group in members},
        "pg_backend_config": configs,
    }
    vars(c10d._world).update(shadows)
    for group in dict(groups):  # Functional collectives find a group by its name.
        _C._distributed_c10d._register_process_group(group.group_name, group)
    try:
        yield
    finally:
        for group in dict(groups):
            _C._distributed_c10d._unregister_process_group(group.group_name)
        for name in shadows:
            del vars(c10d._world)[name]


# Autograd and modules


#: The number of the backward pass that this thread is running, or -1.
graph_task: Callable[[], int] = _C._current_graph_task_id


def in_backward() -> bool:
    return graph_task() >= 0


def running_node() -> Any:
    """The autograd node whose hooks, or whose own backward, this thread is running."""
    return _C._current_autograd_node()


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass, have `callback` run when it has finished."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def around_apply(wrapper: Callable[..., Any]) -> None:
    """Have ``wrapper(cls, real, args, kwargs)`` run for each ``apply`` of an autograd function.

    It goes beneath ``Function.apply``, because libraries bind that method when they are imported.
    """
    base: Any = torch.autograd.function._SingleLevelFunction

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapper(cls, super(base, cls).apply, args, kwargs)

    base.apply = classmethod(apply)


def around_backward(make_seeds: Callable[..., Any], run: Callable[..., Any]) -> None:
    """Wrap the two halves of `backward` and `grad` in every spelling. Each wrapper gets the
    wrapped function, the roots, and the seeds: at first with None for one that was left out.
    """
    autograd: Any = torch.autograd
    autograd._make_grads = functools.partial(make_seeds, autograd._make_grads)
    autograd._engine_run_backward = functools.partial(run, autograd._engine_run_backward)


#: Nodes are numbered in the order in which their thread made them. Leaves' come after all.
next_node_number: Callable[[], int] = torch._C._autograd._get_sequence_nr


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def saves_tensors(node: Any) -> bool:
    return any(name.startswith("_raw_saved_") for name in dir(type(node)))


def function_of(node: Any) -> type | None:
    """The custom autograd function that made `node`, if one did."""
    return getattr(node, "_forward_cls", None)


def set_node_number(node: Any, number: int) -> None:
    node._set_sequence_nr(number)


def make_seeds(roots: Sequence[torch.Tensor], seeds: Sequence[Any]) -> Sequence[Any]:
    """The first half of ``autograd.grad``: check the seeds, and make those that are None."""
    return torch.autograd._make_grads(tuple(roots), tuple(seeds), is_grads_batched=False)


def run_grad(roots: Sequence[Any], seeds: Sequence[Any], targets: Sequence[Any]) -> Any:
    """The second half, with unused targets allowed."""
    run: Any = torch.autograd._engine_run_backward  # type: ignore[attr-defined, unused-ignore]
    return run(
        tuple(roots), tuple(seeds), False, False, tuple(targets), True, accumulate_grad=False
    )


@contextlib.contextmanager
def without_hooks(tensor: torch.Tensor) -> Iterator[None]:
    hooks: Any = tensor._backward_hooks or {}
    kept = dict(hooks)
    for key in kept:
        del hooks[key]
    try:
        yield
    finally:
        hooks.update(kept)


def tensors_of(module: torch.nn.Module) -> list[Any]:
    """The module's own parameters and buffers, which may be None."""
    return [*module._parameters.values(), *module._buffers.values()]


def has_gradient_hooks(leaf: torch.Tensor) -> bool:
    return bool(leaf._backward_hooks or leaf._post_accumulate_grad_hooks)


def gradient_hook_ids(tensor: torch.Tensor) -> set[Any]:
    return {*(tensor._backward_hooks or ()), *(tensor._post_accumulate_grad_hooks or ())}


#: The attributes that every module has.
MODULE_BOOKKEEPING = frozenset(vars(torch.nn.Module()))
_hook_tables = operator.itemgetter(
    *(name for name in MODULE_BOOKKEEPING if name.endswith(("ward_hooks", "ward_pre_hooks")))
)


def hook_ids_and_children(module: torch.nn.Module) -> tuple[Iterator[int], Iterable[Any]]:
    tables = filter(None, _hook_tables(vars(module)))
    return itertools.chain.from_iterable(tables), module._modules.values()


def module_hooks_behind(function: type) -> list[Callable[..., Any]] | None:
    """If `function` is being applied to install a module's backward hooks, those hooks."""
    if function is not torch.nn.modules._functions.BackwardHookFunction:
        return None
    frame: Any = sys._getframe()
    while frame and not isinstance(frame.f_locals.get("self"), torch.utils.hooks.BackwardHook):
        frame = frame.f_back
    owner = frame and frame.f_locals["self"]
    hooks = [*owner.user_hooks, *owner.user_pre_hooks] if owner else []
    return [getattr(hook, "hook", hook) for hook in hooks]


def only_saves(function: type) -> bool:
    """Whether `function` is activation checkpointing's way to keep its inputs."""
    return function.__name__ == "_NoopSaveInputs"


def parameters_of(module: torch.nn.Module) -> dict[str, Any]:
    """The module's own table of parameters, which will take any tensor."""
    return module._parameters


# Pipelines


def gradient_shape(edge: torch.autograd.graph.GradientEdge) -> Sequence[int]:
    """The shape to which the engine sums what flows along `edge`."""
    return edge.node._input_metadata[edge.output_nr].shape  # type: ignore[no-any-return, unused-ignore]


def outside_apply(wrapper: Callable[..., Any]) -> None:
    """Put ``wrapper(cls, real, args, kwargs)`` around the one that `around_apply` installed."""
    base: Any = torch.autograd.function._SingleLevelFunction
    inner = vars(base)["apply"].__func__

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapper(cls, functools.partial(inner, cls), args, kwargs)

    base.apply = classmethod(apply)


def inherited_modes(without: type) -> Callable[[contextlib.ExitStack], None]:
    """A function that gives another thread this one's modes and saved-tensor hooks."""
    dispatch = [mode for mode in mode_stack() if not isinstance(mode, without)]
    function = torch.overrides._get_current_function_mode_stack()
    hooks = _C._autograd._top_saved_tensors_default_hooks(False)

    def enter(stack: contextlib.ExitStack) -> None:
        set_mode_stack(dispatch)
        stack.callback(set_mode_stack, [])
        for mode in function:
            torch.overrides._push_mode(mode)
            stack.callback(torch.overrides._pop_mode)
        if hooks is not None:
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*hooks))

    return enter


def branched_rng_state(seed: int) -> torch.Tensor:
    """A state for the default generator that draws from `seed` and keeps its initial seed."""
    state = torch.Generator().manual_seed(seed).get_state()
    with no_dispatch():
        state[:8] = torch.get_rng_state()[:8]
    return state


def subdivide_foreach_groups(key: Callable[[torch.Tensor], Any]) -> None:
    """Have optimizers give one foreach or fused call only parameters of equal `key`."""
    optimizer: Any = torch.optim.Optimizer
    by_device = optimizer._group_tensors_by_device_and_dtype

    def grouped(lists: Any, with_indices: bool = False) -> Any:
        parts: dict[Any, list[int]] = {}
        for index, tensor in enumerate(() if torch.compiler.is_compiling() else lists[0]):
            parts.setdefault(key(tensor), []).append(index)
        if len(parts) < 2:
            return by_device(lists, with_indices)
        groups = {}
        for part, indices in parts.items():
            chosen = [[items[index] for index in indices] if items else [] for items in lists]
            for (device, dtype), (tensors, at) in by_device(chosen, with_indices).items():
                groups[device, (dtype, part)] = tensors, [indices[index] for index in at]
        return groups

    optimizer._group_tensors_by_device_and_dtype = staticmethod(grouped)
