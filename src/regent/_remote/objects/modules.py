"""A module that runs on the workers, and looks like an ordinary one on the controller.

Its parameters and buffers are remote tensors over the real ones' memory. Every call takes them
as operands, so it is ordered and poisoned with them. Forward leaves its graph on the workers,
behind a ticket that autograd saves and frees like any activation.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from regent._common.future import Future
from regent._ir.opaque import OpaqueRef
from regent._ir.schemas import Args, Kwargs
from regent._ir.specs import Spec
from regent._remote.fetching import fetch_from_shard
from regent._remote.functions import run
from regent._remote.objects.methods import OpaqueObject, takes_owner
from regent._rpc import payload
from regent._tensor import flags
from regent._tensor.function_calls import Request
from regent._tensor.gradients.once import once_differentiable
from regent._torch import storage_id

Tensors = Sequence[Tensor]


class _Modes(NamedTuple):
    training: bool
    #: The names of the submodules that are in the other mode.
    others: tuple[str, ...]

    @staticmethod
    def of(module: nn.Module) -> _Modes:
        others = (name for name, each in module.named_modules() if each.training != module.training)
        return _Modes(module.training, tuple(sorted(others)))

    def apply(self, module: nn.Module) -> None:
        module.train(self.training)
        for name in self.others:
            module.get_submodule(name).training = not self.training


class _RemoteModuleState(NamedTuple):
    """The controller's side of a module, which the real one is brought into line with."""

    ref: OpaqueRef
    parameters: dict[str, Tensor]
    buffers: dict[str, Tensor]
    modes: _Modes
    #: The names of the parameters that need a gradient.
    trainable: tuple[str, ...]


# On the workers


def _describe_module(ref: OpaqueRef) -> tuple[object, ...]:
    module = ref.value
    if not isinstance(module, nn.Module):
        raise TypeError(f"the constructor returned a {type(module).__name__}, and not a module")
    parameters = list(module.named_parameters(remove_duplicate=False))
    module._regent_modes = modes = _Modes.of(module)  # type: ignore[assignment]
    saved = module.state_dict()
    buffers = module.named_buffers(remove_duplicate=False)
    return (
        [(name, parameter, parameter.requires_grad) for name, parameter in parameters],
        [(name, buffer, name in saved) for name, buffer in buffers],
        [name for name, _ in module.named_modules() if name],
        tuple(modes),
    )


def _invoke(state: _RemoteModuleState, method: str, args: Args, kwargs: Kwargs) -> object:
    module = state.ref.value
    # Only a change is passed on, so the module's own code may also set a submodule's mode.
    if (module._regent_modes, module.training) != (state.modes, state.modes.training):
        state.modes.apply(module)
        module._regent_modes = state.modes
    _require_shared_memory(module, state)
    for name in state.parameters:
        module.get_parameter(name).requires_grad_(name in state.trainable)
    result = getattr(module, method)(*args, **kwargs)
    for name, held in state.buffers.items():  # As after ``self.count = self.count + 1``.
        new, (path, _, leaf) = module.get_buffer(name), name.rpartition(".")
        is_alike = (new.shape, new.dtype) == (held.shape, held.dtype)
        if is_alike and storage_id(new) != storage_id(held):
            setattr(module.get_submodule(path), leaf, held.copy_(new.detach()))
    _require_shared_memory(module, state)
    return result


def _require_shared_memory(module: nn.Module, state: _RemoteModuleState) -> None:
    real = dict(module.named_parameters()) | dict(module.named_buffers())
    for name, held in (state.parameters | state.buffers).items():
        if name not in real or storage_id(real[name]) != storage_id(held):
            raise RuntimeError(
                f"{name} has been replaced, so the module and the controller no longer share it. "
                "Write to it in place, and choose its dtype and device in the constructor."
            )


def _forward(
    state: _RemoteModuleState, wanted: Tensors | None, args: Args, kwargs: Kwargs
) -> object:
    """`wanted` are the inputs that need a gradient, or None if nothing does."""
    with torch.set_grad_enabled(wanted is not None):
        inputs = [tensor.requires_grad_() for tensor in wanted or ()]
        result = _invoke(state, "__call__", args, kwargs)
    skeleton, outputs = payload.split_tensors(result)
    # Copies, so that a write to one can reach neither the module nor its graph.
    copies = [output.detach().clone() for output in outputs]
    sources = [*inputs, *map(state.ref.value.get_parameter, state.trainable)]
    graph = None if wanted is None else OpaqueRef((outputs, sources))
    return payload.loads(skeleton, copies.__getitem__), graph


def _backward(ticket: Tensor, grads: Sequence[Tensor | None]) -> Tensors:
    outputs, sources = OpaqueRef._from_ticket(ticket).value
    pairs = zip(outputs, grads, strict=True)
    if not (used := [(o, g) for o, g in pairs if o.requires_grad and g is not None]):
        return [torch.zeros_like(source) for source in sources]
    roots, grad_outputs = zip(*used, strict=True)
    found = torch.autograd.grad(
        roots, sources, grad_outputs, retain_graph=True, materialize_grads=True
    )
    return [grad.detach().to_dense() for grad in found]


# On the controller


class _OpaqueForward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, issue: Callable[[], Any], skeleton: list[bytes], *sources: Tensor
    ) -> object:
        result, graph = issue()
        skeleton[0], outputs = payload.split_tensors(result)
        ctx.set_materialize_grads(False)
        # Saving the sources lets autograd notice if they are overwritten.
        ctx.save_for_backward(graph._ticket, *sources)
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> object:
        ticket, *sources = ctx.saved_tensors
        request = Request("OpaqueModule.backward", _backward, (ticket, grads), {}, random=False)
        request.flags = flags.current
        specs = [Spec(source.shape, None, source.dtype, source.device) for source in sources]
        skeleton, _ = payload.split_tensors([source.detach() for source in sources])
        return None, None, *request.send_for(specs, skeleton, request.place.varying)


def _dataless_copy(
    root: nn.Module, state: _RemoteModuleState, dataless: _RemoteModuleState
) -> nn.Module:
    """`root` and its submodules, with the tensors of `dataless` in place of those of `state`."""
    stand_ins = dataless.parameters | dataless.buffers
    by_id = {id(held): stand_ins[name] for name, held in (state.parameters | state.buffers).items()}

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise TypeError(
            "a propagator cannot call the module, whose code is on the workers. It can read the "
            "module's parameters, buffers and mode."
        )

    def copy(module: nn.Module) -> nn.Module:
        twin = object.__new__(type(module))
        vars(twin).update(vars(module), forward=refuse, _method=refuse)
        vars(twin)["_modules"] = {name: copy(each) for name, each in module.named_children()}
        for table in ("_parameters", "_buffers"):
            vars(twin)[table] = {name: by_id.get(id(t)) for name, t in vars(module)[table].items()}
        return twin

    return copy(root)


class OpaqueModule(nn.Module):
    """The module ``constructor(*args, **kwargs)``, built and run on every rank.

    Here it is an `nn.Module` with the real one's parameters and buffers under their own names, as
    per-rank tensors that share their memory. A call is one command and one node of the autograd
    graph, whatever Python is inside. Parameters that a call does not use get gradients of zero.
    """

    __module__ = "regent"

    def __init__(
        self, constructor: Callable[..., object] | str, /, *args: object, **kwargs: object
    ) -> None:
        super().__init__()
        self._object = OpaqueObject(constructor, *args, **kwargs)
        request = Request(self._object._label, _describe_module, (self._object,), {}, random=False)
        (parameters, buffers, submodules, modes), _ = request.observe(request.place.varying)
        distinct = {id(tensor): (tensor, learns) for _, tensor, learns in parameters}
        leaves = {key: nn.Parameter(*each) for key, each in distinct.items()}
        for name, tensor, _ in parameters:
            owner, leaf = self._owner_of(name)
            owner.register_parameter(leaf, leaves[id(tensor)])
        for name, tensor, persistent in buffers:
            owner, leaf = self._owner_of(name)
            owner.register_buffer(leaf, tensor, persistent)
        for name in submodules:
            self._owner_of(f"{name}.")
        _Modes(*modes).apply(self)

    def _owner_of(self, name: str) -> tuple[nn.Module, str]:
        *path, leaf = name.split(".")
        owner: nn.Module = self
        for step in path:
            if not hasattr(owner, step):
                owner.add_module(step, nn.Module())
            owner = owner.get_submodule(step)
        return owner, leaf

    def __repr__(self) -> str:
        return f"OpaqueModule(<{self._object._label} on the workers>)"

    def __reduce__(self) -> tuple[object, ...]:
        """In a remote function it is an `OpaqueRef` to the real module."""
        return getattr, (self._state(), "ref")

    def __deepcopy__(self, memo: object) -> NoReturn:
        raise TypeError("an OpaqueModule cannot be copied. Build another, and load_state_dict.")

    def _state(self) -> _RemoteModuleState:
        parameters: dict[str, Tensor] = dict(self.named_parameters())
        trainable = tuple(name for name, parameter in parameters.items() if parameter.requires_grad)
        buffers = dict(self.named_buffers())
        return _RemoteModuleState(self._object, parameters, buffers, _Modes.of(self), trainable)

    def forward(self, /, *args: object, propagator: Any = None, **kwargs: object) -> Any:
        """Call the real module.

        Args:
            propagator: Predicts the result from dataless arguments, and may take a dataless copy
                of this module before them. Without it, the first call with such arguments waits
                to see.
        """
        if propagator is not None and not callable(propagator):
            raise TypeError(f"propagator must be a function, got {propagator!r}")
        name, state = f"{self._object._label}.forward", self._state()
        given = Request(name, None, (self._object, args), kwargs).tensors
        inputs = [tensor for tensor in given if tensor.requires_grad]
        sources = [*inputs, *(state.parameters[name] for name in state.trainable)]
        wanted = inputs if sources and torch.is_grad_enabled() else None
        request = Request(name, _forward, (state, wanted, args, kwargs), {})
        request.may_write(state.buffers.values())

        def predict(
            dataless: _RemoteModuleState, wanted: Tensors | None, args: Args, kwargs: Kwargs
        ) -> object:
            if takes_owner(propagator, args, kwargs):
                args = (_dataless_copy(self, state, dataless), *args)
            skeleton, outputs = payload.split_tensors(propagator(*args, **kwargs))
            copies = [output.clone() for output in outputs]
            graph = None if wanted is None else OpaqueRef()
            return payload.loads(skeleton, copies.__getitem__), graph

        def issue() -> Any:
            return run(request, predict if propagator else "cached", optional_tensors=True)

        if wanted is None:
            return issue()[0]
        skeleton = [b""]
        outputs = _OpaqueForward.apply(issue, skeleton, *sources)
        return payload.loads(skeleton[0], outputs.__getitem__)

    def _method(self, name: str, args: Args, kwargs: Kwargs) -> Request:
        state = self._state()
        request = Request(f"{self._object._label}.{name}", _call, (state, name, args, kwargs), {})
        request.may_write(state.buffers.values())
        return request

    def call_method(self, name: str, /, *args: object, **kwargs: object) -> Any:
        """Call another method on every rank, outside autograd, and wait for its result."""
        with torch.no_grad():
            request = self._method(name, args, kwargs)
            return request.observe(request.place.varying)[0]

    def call_method_on_shard_and_fetch(
        self, name: str, /, *args: object, shard: Mapping[str, int] | None = None, **kwargs: object
    ) -> Future[Any]:
        """Call a method on one rank alone, outside autograd. It must not write to a parameter."""
        return fetch_from_shard(self._method(name, args, kwargs), shard)


def _call(state: _RemoteModuleState, name: str, args: Args, kwargs: Kwargs) -> object:
    with torch.no_grad():
        return _invoke(state, name, args, kwargs)
