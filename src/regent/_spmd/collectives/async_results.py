"""The result of a collective on plain tensors that may still be in flight."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from regent import _torch
from regent._ir.schemas import Args, Kwargs, substitute
from regent._spmd.context import unchecked
from regent._torch import patches


class AsyncResult(_torch.async_tensor_class()):  # type: ignore[misc]
    """Has the shape of the result at once, and waits for its data at the first use.

    PyTorch's class waits only for its own functional collectives, and nothing may follow them. But
    it reaches its data through `elem` alone, so ``torch.compile`` can take this one as it is.
    """

    _finish: Callable[[], Tensor] | None
    _plain: Tensor | None

    @staticmethod
    def __new__(cls: Any, like: Tensor, device: torch.device, finish: Callable[[], Tensor]) -> Any:
        self = _torch.make_wrapper(cls, like.shape, like.stride(), dtype=like.dtype, device=device)
        self._finish, self.completed = finish, True
        return self

    @property
    def elem(self) -> Tensor:
        """A plain tensor over the same memory. Reading it waits."""
        with torch.inference_mode(self.is_inference()), torch.no_grad():
            if self._finish is not None:
                with unchecked():
                    self._plain, self._finish = self._finish(), None
            elif self._plain is None:
                with _torch.no_dispatch():
                    layout = self.storage_offset(), self.shape, self.stride()
                    empty = torch.empty(0, dtype=self.dtype, device=self.device)
                    self._plain = empty.set_(self.untyped_storage(), *layout)
        return self._plain

    def before_new_layout(self) -> None:
        """Wait, and take the memory, since code that bypasses the dispatcher is about to use it."""
        _torch.share_storage(self, self.elem)
        self._plain = None

    def wait(self) -> Tensor:
        """Wait now, and return a plain tensor with the same types and history."""
        return self.view_as(self)

    def data_ptr(self) -> int:
        return self.elem.data_ptr()

    def __dlpack__(self, **options: Any) -> Any:
        return self.wait().__dlpack__(**options)

    def numpy(self, *, force: bool = False) -> Any:
        return self.wait().numpy(force=force)

    def tolist(self) -> Any:
        return self.wait().tolist()

    def __repr__(self) -> str:
        return repr(self.wait())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.wait().detach().requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return copy.deepcopy(self.wait(), memo)

    @classmethod
    def __torch_dispatch__(
        cls, op: _torch.Op, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if op is torch.ops.aten.detach.default:  # ``nn.Parameter`` insists on the same class.
            source: Any = args[0]
            return AsyncResult(source, source.device, lambda: source.elem.detach())
        if torch.Tag.inplace_view in op.tags:
            substitute(AsyncResult, AsyncResult.before_new_layout, args, {})
            with _torch.no_dispatch():
                return op(*args, **(kwargs or {}))
        args, kwargs = substitute(AsyncResult, lambda result: result.elem, args, kwargs or {})
        return op(*args, **kwargs)


patches.before_data_assignment(AsyncResult, AsyncResult.before_new_layout)
