"""Remember where the script made a call, cheaply enough to do it for every operator.

A site is each frame's code object and bytecode offset in turn, outermost frame first.
It holds no frame, so it keeps no tensor alive, and becomes text only when something fails.
It is one flat tuple, because an object for each frame sets off full garbage collections.
"""

from __future__ import annotations

import os
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextvars import ContextVar
from types import CodeType, FrameType
from typing import Any, TypeAlias

Site: TypeAlias = tuple[Any, ...] | None

_REGENT = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = f"{os.sep}torch{os.sep}"
_RUNS_BACKWARD = "_engine_run_backward"
_STDLIB = sysconfig.get_path("stdlib") + os.sep


class _UserFiles(dict[str, bool]):
    """Whether a file is the user's own, as opposed to an installed library."""

    def __missing__(self, path: str) -> bool:
        installed = path.startswith((_REGENT, _STDLIB, "<frozen")) or "-packages" + os.sep in path
        self[path] = not installed
        return not installed


_is_users = _UserFiles()
#: On a thread that works for the script, the site that started it.
started_at: ContextVar[tuple[Any, ...]] = ContextVar("started_at", default=())


def call_site(skip: int = 2) -> Site:
    """The frames from the user's nearest line inward, less the innermost `skip`."""
    frame: FrameType | None = sys._getframe(skip)
    site: tuple[Any, ...] = ()
    while frame is not None:
        code = frame.f_code
        site = (code, frame.f_lasti) + site  # noqa: RUF005  # Unpacking is slower.
        if _is_users[code.co_filename]:
            return site
        frame = frame.f_back
    return (started_at.get() or _backward_call(site)) + site


def _backward_call(site: tuple[Any, ...]) -> tuple[Any, ...]:
    """A GPU's backward runs on a thread of autograd's own, while the script's waits for it."""
    if not site or not (is_internal(path := site[0].co_filename) or _TORCH in path):
        return ()
    waiting = [f for f in sys._current_frames().values() if f.f_code.co_name == _RUNS_BACKWARD]
    frame, outer = waiting[0] if len(waiting) == 1 else None, tuple[Any, ...]()
    while frame is not None and not (outer and _is_users[outer[0].co_filename]):
        outer, frame = (frame.f_code, frame.f_lasti, *outer), frame.f_back
    return outer


def full_site() -> Site:
    """The whole stack, for calls that are not on the hot path."""
    frame: FrameType | None = sys._getframe(1)
    site: tuple[Any, ...] = ()
    while frame is not None:
        site = (frame.f_code, frame.f_lasti, *site)
        frame = frame.f_back
    return site


def steps(site: Site) -> Iterator[tuple[CodeType, int]]:
    parts = iter(site or ())
    return zip(parts, parts, strict=True)


def _frames(site: Site) -> list[traceback.FrameSummary]:
    frames = []
    for code, offset in steps(site):
        if not code.co_filename.startswith(_REGENT):
            lines = (line for start, end, line in code.co_lines() if start <= offset < end)
            line = next(lines, None) or code.co_firstlineno
            frames.append(traceback.FrameSummary(code.co_filename, line, code.co_name))
    first = next((i for i, frame in enumerate(frames) if _is_users[frame.filename]), 0)
    return frames[first:]


def user_frame(site: Site) -> traceback.FrameSummary:
    """The innermost frame in the user's files or, failing that, outside PyTorch."""
    frames = _frames(site)[::-1]
    candidates = [frame for frame in frames if _is_users[frame.filename]]
    candidates += [frame for frame in frames if _TORCH not in frame.filename]
    return next(iter(candidates + frames), traceback.FrameSummary("<unknown>", 0, ""))


def user_line(site: Site) -> str:
    """Text such as ``train.py:41  h = x @ w``."""
    frame = user_frame(site)
    return f"{frame.filename}:{frame.lineno}  {frame.line or ''}".rstrip()


def library_line(site: Site) -> str:
    """The innermost line beneath the user's that is in a library other than PyTorch, if any."""
    frames = [frame for frame in _frames(site) if _TORCH not in frame.filename]
    if not frames or _is_users[frames[-1].filename]:
        return ""
    return f"{os.path.basename(frames[-1].filename)}:{frames[-1].lineno}  {frames[-1].line or ''}"


def format_site(site: Site) -> str:
    return "".join(traceback.format_list(_frames(site)))


def is_internal(path: str) -> bool:
    return path.startswith(_REGENT)
