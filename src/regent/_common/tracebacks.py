"""Carry an exception's traceback to another process."""

from __future__ import annotations

import contextlib
import pickle
import traceback
from typing import NamedTuple

import cloudpickle

from regent._common.call_sites import is_internal


class Raised(NamedTuple):
    summary: str
    #: ``(file, line, function)`` of each frame. Only the controller has a notebook's source text.
    frames: list[tuple[str, int, str]]
    #: The tracebacks of the exceptions that led to this one.
    context: str
    exception: bytes | None

    @staticmethod
    def of(error: BaseException) -> Raised:
        frames = [
            (frame.f_code.co_filename, line, frame.f_code.co_name)
            for frame, line in traceback.walk_tb(error.__traceback__)
        ]
        while len(frames) > 1 and (is_internal(frames[0][0]) or frames[0][0] == "<recording>"):
            del frames[0]
        earlier = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
        pickled = None
        with contextlib.suppress(Exception):
            pickled = cloudpickle.dumps(error)
        summary = "".join(traceback.format_exception_only(error)).strip()
        context = "".join(traceback.format_exception(earlier)) if earlier else ""
        return Raised(summary, frames, context, pickled)

    def text(self) -> str:
        frames = traceback.format_list([traceback.FrameSummary(*frame) for frame in self.frames])
        own = f"{''.join(frames)}{self.summary}\n"
        return f"{self.context}\nwhich led to:\n{own}" if self.context else own

    def original(self) -> BaseException | None:
        """None if it cannot be unpickled here."""
        with contextlib.suppress(Exception):
            return pickle.loads(self.exception or b"")
        return None
