"""The methods of a remote tensor: its own, and those of PyTorch's that bypass the dispatcher.

They need the modules that create remote tensors, so they are attached to the class from here.
"""

from __future__ import annotations

import copy
from typing import Any, NoReturn

import torch

from regent import _torch
from regent._common.call_sites import full_site
from regent._common.grid import format_coords
from regent._common.locking import exclusive
from regent._protocol.failures import Effects
from regent._protocol.messages import Drop
from regent._sharding import placements
from regent._sharding.placements import Placement
from regent._spmd.declarations import get_local_type
from regent._tensor import (
    aliases,
    arithmetic,
    assignments,
    communication,
    operators,
    reads,
    updates,
)
from regent._tensor.activation import Activation
from regent._tensor.borrows import Stream, is_borrowed, on_stream
from regent._tensor.checks import check_call, require_gpus
from regent._tensor.constants import upload
from regent._tensor.mesh import Mesh
from regent._tensor.places import Access, State
from regent._tensor.sharded import local_view, placing
from regent._tensor.sharded.mirrors import RedistributedView
from regent._tensor.sharded.redistribution import place_of, sharding_of
from regent._tensor.tensor import RemoteTensor, outdate, rebind, settle
from regent._tensor.windows import LocalView
from regent._torch import patches

del operators  # Importing it connects the dispatcher.

#: A larger sharded tensor prints without its values, which may not fit on the controller.
_PRINTED_BYTES = 16 << 20


def _attributes(tensor: RemoteTensor) -> dict[str, Any]:
    """What the script has set on the tensor."""
    own = ("_ref", "_is_param", "_placer")
    return {name: value for name, value in vars(tensor).items() if name not in own}


def _number(tensor: RemoteTensor) -> Any:
    """The one element or, if there is no such thing, a tensor that raises PyTorch's own error."""
    return reads.item(tensor) if tensor.numel() == 1 else tensor._ref.spec.empty("meta")


def _beside(tensor: RemoteTensor, other: torch.Tensor) -> RemoteTensor:
    """`other`, copied to the mesh of `tensor` if it is plain."""
    if isinstance(other, RemoteTensor):
        return other
    place = tensor._ref.storage.state.place
    check_call("copy", [("source", other)], place)
    return upload(other, place)


class _Methods(RemoteTensor):
    reduce = communication.reduce_tensor
    reduce_ = communication.reduce_tensor_

    @property
    def mesh(self) -> Mesh:
        """The mesh whose ranks hold this tensor."""
        return Mesh._of(self._ref.storage.state.place)

    @property
    def stream(self) -> Stream:
        """The stream that this tensor belongs to."""
        return self._ref.storage.state.place.stream  # type: ignore[return-value]

    redistribute = placing.redistribute
    to_local = local_view.to_local

    def to_mesh(
        self, dest: Mesh, stream: Stream | None = None, **placements: Placement
    ) -> torch.Tensor:
        """Copy to another mesh, worker to worker.

        A per-rank tensor goes to the ranks with the same coordinates, matched by name. A global
        one is placed anew as the keywords say, and replicated along the other axes. The result
        belongs to `stream`, which makes the transfer, by default this tensor's own.
        """
        if placements or placing.is_global(self):
            with on_stream(self, stream) as tensor:
                return placing.to_mesh(tensor, dest, placements)
        return communication.all_ranks(self).to_mesh(dest, stream)

    def requires_grad_(self, requires_grad: bool = True) -> torch.Tensor:
        torch.Tensor.requires_grad_(self, requires_grad)
        if placing.is_global(self):
            placing.track_leaf(self)
        return self

    def slice_mesh(self, **coords: Any) -> communication.MeshSlice:
        """Choose the ranks that a following ``to_mesh`` sends from. Nothing moves yet."""
        return communication.all_ranks(self).slice_mesh(**coords)

    @property
    def dropped(self) -> bool:
        """Whether this tensor, or one that shares its storage, has been dropped."""
        storage = self._ref.storage
        if isinstance(storage.link, RedistributedView | LocalView):
            return bool(storage.link.base.dropped)  # type: ignore[attr-defined]
        return storage.state.dropped_at is not None

    @exclusive
    def drop(self) -> None:
        """Free this tensor and its aliases now. Using any of them afterwards is an error."""
        storage = self._ref.storage
        if not self.dropped and (storage.state.access or is_borrowed(storage)):
            raise RuntimeError(
                "this tensor is part of a borrow. Drop the borrow instead, or first."
            )
        if isinstance(storage.link, RedistributedView | LocalView):
            storage.link.base.drop()  # type: ignore[attr-defined]
            if isinstance(storage.link, LocalView):
                return  # Its memory may be the base's, which the workers cannot drop twice.
        elif storage.link is None and storage.state.place.route.usable:
            settle(self)  # A collective may be about to write to it.
        state, route = storage.state, storage.state.place.route
        if state.dropped_at is None:
            storages = list(storage.aliases or [storage])
            for each in storages:
                outdate(each)  # So that a use of a follower finds its base dropped.
                each.state = State(each.state.place, state.view, each.types, dropped_at=full_site())
            count = sum(each.ref_count for each in storages)
            command = Drop(self._ref.id) if count > 1 else self._ref.id
            route.release((route, command, Effects("drop", creates=-count), storages, None))

    # Reading

    def item(self) -> Any:
        return reads.item(self)

    def __bool__(self) -> bool:
        return bool(_number(self))

    def __int__(self) -> int:
        return int(_number(self))

    def __float__(self) -> float:
        return float(_number(self))

    def __complex__(self) -> complex:
        return complex(_number(self))

    def __index__(self) -> int:
        if self.numel() != 1 or self.is_floating_point() or self.is_complex():
            raise TypeError("only integer tensors of a single element can be converted to an index")
        return int(reads.item(self))

    def tolist(self) -> Any:
        value = reads.agreed_value(self)
        with _torch.no_dispatch():
            return value.tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """A read-only copy, because a write to it could not reach the workers."""
        value = reads.agreed_value(self)
        with _torch.no_dispatch():
            array = value.requires_grad_(self.requires_grad).numpy(force=force)
        array.flags.writeable = False
        return array

    def __array_wrap__(self, array: Any, *context: Any) -> torch.Tensor:
        """NumPy computes ``t + array``, and the result belongs where `t` is."""
        with Activation(None):
            return _beside(self, torch.Tensor.__array_wrap__(self, array))

    def __dlpack__(self, **options: Any) -> Any:
        raise BufferError("a remote tensor's memory is on the workers. Use regent.inspect(t).")

    def apply_(self, *args: Any, **kwargs: Any) -> NoReturn:
        """PyTorch's own would read memory that is not there, and crash the process."""
        raise TypeError(
            "apply_, map_ and map2_ need the memory, and a remote tensor's is on the workers. "
            "Call them inside a remote function."
        )

    map_ = map2_ = apply_

    def __format__(self, format_spec: str) -> str:
        if self.dim() == 0 and format_spec:
            return format(reads.item(self), format_spec)
        if self.dim() == 0:
            values, same = reads.distinct_values(self)
            if same:
                with _torch.no_dispatch():
                    return format(next(iter(values.values())).item())
        return object.__format__(self, format_spec)

    def __repr__(self) -> str:  # type: ignore[override]
        state, spec = self._ref.storage.state, self._ref.spec
        if self.dropped or not state.place.route.usable:
            return f"RemoteTensor({spec}, {'dropped' if self.dropped else 'mesh closed or lost'})"
        if state.access is Access.LENT:
            return f"RemoteTensor({spec}, lent to another stream)"
        grid = state.place.grid
        notes = f"mesh={state.place}"
        if placing.is_global(self):
            notes += f", placement={placements.show(sharding_of(self), grid.names)}"
        if self.is_cuda:
            notes += ", device='cuda'"
        if self.grad_fn is not None:
            notes += f", grad_fn=<{self.grad_fn.name()}>"
        elif self.requires_grad:
            notes += ", requires_grad=True"
        if spec.sharding is not None and spec.numel * spec.itemsize > _PRINTED_BYTES:
            return f"RemoteTensor({spec}, {notes})"
        values, same = reads.distinct_values(self)
        with _torch.no_dispatch():
            shown = {w: repr(v) for w, v in list(values.items())[: 1 if same else 8]}
        if same:
            return f"{next(iter(shown.values()))[:-1]}, {notes})"
        rows = (f"[{format_coords(grid.coords(worker))}] {text}" for worker, text in shown.items())
        more = ["..."] if len(values) > len(shown) else []
        return "\n".join([f"RemoteTensor({spec}, {notes})", *rows, *more])

    # Copying

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles as the plain tensor, so that what `torch.save` writes loads anywhere."""
        value = aliases.to_save(self)
        with _torch.no_dispatch():
            if _torch.is_parameter_flagged(self):
                value = torch.nn.Parameter(value, self.requires_grad)
            vars(value).update(_attributes(self))
            return value.requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def __copy__(self) -> torch.Tensor:
        result = self.detach().requires_grad_(self.requires_grad)
        vars(result).update({k: v for k, v in vars(self).items() if k != "_placer"})
        return result

    def __deepcopy__(self, memo: dict[Any, Any]) -> torch.Tensor:
        if not self.is_leaf:
            raise RuntimeError(
                "Only Tensors created explicitly by the user (graph leaves) support deepcopy"
            )
        result = aliases.deep_copy(self, memo)
        memo[id(self)] = result.requires_grad_(self.requires_grad)
        if self.grad is not None and not _torch.is_parameter_flagged(self):
            result.grad = copy.deepcopy(self.grad, memo)
        extras = {
            name: value for name, value in vars(self).items() if name not in ("_ref", "_placer")
        }
        vars(result).update(copy.deepcopy(extras, memo))
        return result

    @property
    def data(self) -> torch.Tensor:
        return torch.Tensor.data.__get__(self)  # type: ignore[no-any-return, attr-defined, unused-ignore]

    @data.setter
    def data(self, source: torch.Tensor) -> None:
        if not isinstance(source, torch.Tensor):
            raise TypeError(f"Variable data has to be a tensor, but got {type(source).__name__}")
        data = _beside(self, source.detach())
        if not isinstance(source, RemoteTensor):
            assignments.watch(source, data)
        rebind(self, data)
        if placing.is_global(self):
            placing.track_leaf(self)

    def cuda(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        require_gpus(self._ref.storage.state.place)
        return torch.Tensor.cuda(self, *args, **kwargs)

    def share_memory_(self) -> torch.Tensor:
        return self  # As for a CUDA tensor, there is no host memory to share.

    def backward(self, gradient: Any = None, *args: Any, **kwargs: Any) -> None:
        if type(gradient) is torch.Tensor and not gradient.requires_grad:
            gradient = _beside(self, gradient)  # Or it could become a leaf's ``.grad`` as it is.
        torch.Tensor.backward(self, gradient, *args, **kwargs)


def _move_loaded_state(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    """``load_state_dict`` moves state to its parameter's device, which leaves it plain here.

    Counters and rates stay, as they do beside a GPU's parameters.
    """
    for parameter, state in optimizer.state.items():
        if isinstance(parameter, RemoteTensor):
            for name, value in state.items():
                if type(value) is torch.Tensor and (
                    value.dim() or not (parameter.dim() or name == "step")
                ):
                    if placing.is_global(parameter) and value.shape == parameter.shape:
                        state[name] = placing.scatter(
                            value, place_of(parameter), sharding_of(parameter)
                        )
                    else:
                        state[name] = _beside(parameter, value)


def install() -> None:
    patches.before_optimizer_steps(_move_loaded_state)
    patches.enable_foreach(RemoteTensor)
    patches.keep_data_apart(RemoteTensor)


for _name, _member in (vars(_Methods) | arithmetic.operators() | updates.methods()).items():
    if callable(_member) or isinstance(_member, property):
        setattr(RemoteTensor, _name, _member)


def type_of(tensor: torch.Tensor) -> dict[str, Placement]:
    """``{axis: type}``: R, I, V or P for a per-rank tensor, and R, P or ``S(d)`` for a global one.

    A plain tensor has the types that `regent.spmd` has given it.
    """
    if not isinstance(tensor, RemoteTensor):
        if isinstance(tensor, torch.Tensor) and (types := get_local_type(tensor)):
            return {str(axis): kind for axis, kind in types.items()}
        raise TypeError(f"type_of takes a remote or a typed tensor, got a {type(tensor).__name__}")
    state = tensor._ref.storage.state
    if placing.is_global(tensor):
        return placements.placements_of(sharding_of(tensor), state.place.grid.names)
    return dict(zip(state.place.grid.names, state.by_dim, strict=True))
