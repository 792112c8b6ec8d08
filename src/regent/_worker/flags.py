"""Run a batch under the script's PyTorch flags.

They belong to the process. The controller keeps batches with other flags from overlapping, so the
streams that run together agree. Only the flags that the script has moved from their defaults are
set, and only while its commands run, so that a remote function's or an actor's own choices last.
"""

from __future__ import annotations

import contextlib
import functools
import pickle
import threading
from collections import Counter
from collections.abc import Iterator, Mapping

from regent._common import roles
from regent._torch.flags import FLAGS, read_all

#: First called as the worker starts.
defaults = functools.cache(read_all)
_DENORMALS = FLAGS["flush_denormal"]

_lock = threading.Lock()
#: For each flag that is set: how many streams need that, and what it was before.
_holders: Counter[str] = Counter()
_earlier: dict[str, object] = {}


@contextlib.contextmanager
def holding(values: Mapping[str, object]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name, value in values.items():
            with _lock:
                if not _holders[name]:
                    _earlier[name] = FLAGS[name].read()
                    FLAGS[name].write(value)
                _holders[name] += 1
            stack.callback(_release, name)
        yield


def _release(name: str) -> None:
    with _lock:
        _holders[name] -= 1
        if not _holders[name]:
            FLAGS[name].write(_earlier.pop(name))


@functools.cache
def _decode(encoded: bytes) -> tuple[bool, dict[str, object]]:
    """Whether to flush denormals, and the other flags that differ from their defaults."""
    values = pickle.loads(encoded)
    flushes = values.pop("flush_denormal")
    return flushes, {n: value for n, value in values.items() if value != defaults().get(n, value)}


def under(encoded: bytes | None, owns_process: bool) -> contextlib.AbstractContextManager[None]:
    """A local mesh's worker finds the flags set, except the one that belongs to its thread."""
    if encoded is not None:
        flushes, values = _decode(encoded)
        if flushes != _DENORMALS.read() or (values and owns_process):
            return _under(flushes, values if owns_process else {})
    return contextlib.nullcontext()


@contextlib.contextmanager
def _under(flushes: bool, values: Mapping[str, object]) -> Iterator[None]:
    if roles.actors:  # They would make tensors of it. Operators' templates spell theirs out.
        values = {name: value for name, value in values.items() if name != "default_dtype"}
    flushed = _DENORMALS.read()
    _DENORMALS.write(flushes)
    try:
        with holding(values):
            yield
    finally:
        _DENORMALS.write(flushed)
