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

    @staticmethod
    def __new__(cls: Any, like: Tensor, device: torch.device, finish: Callable[[], Tensor]) -> Any:
        self = _torch.make_wrapper(cls, like.shape, like.stride(), dtype=like.dtype, device=device)
        self._finish, self.completed = finish, True
        return self

    def complete(self) -> None:
        """Wait, and take the result's memory, which even what bypasses the dispatcher then sees."""
        if self._finish is not None:
            with torch.inference_mode(self.is_inference()), torch.no_grad(), unchecked():
                _torch.share_storage(self, self._finish())
            self._finish = None

    @property
    def elem(self) -> Tensor:
        self.complete()
        with _torch.no_dispatch(), torch.inference_mode(self.is_inference()):
            plain = torch.empty(0, dtype=self.dtype, device=self.device)
            layout = self.storage_offset(), self.shape, self.stride()
            return plain.set_(self.untyped_storage(), *layout)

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
            return AsyncResult(source, source.device, lambda: source.elem)
        if torch.Tag.inplace_view in op.tags:
            substitute(AsyncResult, AsyncResult.complete, args, {})
            with _torch.no_dispatch():
                return op(*args, **(kwargs or {}))
        args, kwargs = substitute(AsyncResult, lambda result: result.elem, args, kwargs or {})
        return op(*args, **kwargs)


patches.before_data_assignment(AsyncResult, AsyncResult.complete)
