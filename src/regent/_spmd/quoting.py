"""Quote the script in its own words: the call that is running, and its names for tensors."""

from __future__ import annotations

import ast
import contextlib
import itertools
import linecache
import os
import re
import sys
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from regent import _torch
from regent._common.call_sites import full_site, is_internal, user_frame

_TORCH = os.path.dirname(torch.__file__) + os.sep
_DELEGATES = tuple(_TORCH + folder for folder in ("nn/modules/", "nn/utils/", "optim/"))
_LONGEST_QUOTE = 60
_OPERATIONS = (ast.Call, ast.BinOp, ast.UnaryOp, ast.Compare, ast.Subscript, ast.AugAssign)


def is_library(frame: FrameType) -> bool:
    path = frame.f_code.co_filename
    return is_internal(path) or path.startswith(_TORCH) or path == contextlib.__file__


def caller() -> FrameType | None:
    """The frame of the line that an error names."""
    wanted = user_frame(full_site())
    frame: FrameType | None = sys._getframe()
    while frame and (frame.f_code.co_filename, frame.f_lineno) != (wanted.filename, wanted.lineno):
        frame = frame.f_back
    return frame


def running(frame: FrameType | None) -> str | None:
    """The source of the operation that `frame` is at, if that is at hand and short."""
    if frame is None:
        return None
    code = frame.f_code
    first, last, start, end = next(itertools.islice(code.co_positions(), frame.f_lasti // 2, None))
    if first is None or first != last:
        return None
    text = linecache.getline(code.co_filename, first).encode()[start:end].decode(errors="replace")
    try:
        (statement,) = ast.parse(text).body
    except (SyntaxError, ValueError):
        return None
    node = statement.value if isinstance(statement, ast.Expr) else statement
    return text if isinstance(node, _OPERATIONS) and len(text) <= _LONGEST_QUOTE else None


def is_delegated(frame: FrameType | None) -> bool:
    """Whether `frame` called a module, an optimizer or the like, which made the faulty call."""
    inner: FrameType | None = sys._getframe()
    while inner and inner is not frame:
        if inner.f_code.co_filename.startswith(_DELEGATES) or not is_library(inner):
            return True
        inner = inner.f_back
    return False


def named_tensors(frame: FrameType | None) -> list[tuple[str, Tensor]]:
    """The tensors that `frame` has an expression for. Those on its line come first."""
    if frame is None:
        return []
    words = set(re.findall(r"\w+", linecache.getline(frame.f_code.co_filename, frame.f_lineno)))
    scope = {name: value for name, value in frame.f_globals.items() if name in words}
    scope |= {name: value for name, value in frame.f_locals.items() if name.isidentifier()}
    return list(_reachable(dict(sorted(scope.items(), key=lambda item: item[0] not in words))))


def _reachable(scope: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
    """Variables, then modules' parameters and buffers, and then the gradients of those."""
    found = [(name, value) for name, value in scope.items() if isinstance(value, Tensor)]
    for name, module in scope.items():
        if isinstance(module, torch.nn.Module):
            for path, tensor in (*module.named_parameters(name), *module.named_buffers(name)):
                found.append((re.sub(r"\.(\d+)\b", r"[\1]", path), tensor))
    yield from found
    for name, tensor in found:
        # Asking a view whether it is a leaf rebuilds its history, which can fail.
        if not _torch.is_view(tensor) and tensor.is_leaf and tensor.grad is not None:
            yield f"{name}.grad", tensor.grad


def public_name(op: str) -> str:
    """What users call an ATen operator."""
    name = re.sub(r"^(_foreach_|_fused_|_unsafe_|_safe_|_?native_|_)", "", op)
    return "to" if name == "to_copy" else name
