"""Keep other libraries' savers from writing a simulation's zeros.

They truncate or delete the old file before they look at a tensor, so they have to be stopped on
entry.
"""

from __future__ import annotations

import builtins
import contextlib
import contextvars
import functools
import importlib
import inspect
import io
import operator
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from regent._checkpoint.saving import vetoes
from regent._simulator.save_checks import skips_saving, warn_of_skipping
from regent._start import mesh_factory
from regent._torch import patches

#: By module: each saver, the position of the file among its arguments, and the suffix that it adds.
_SAVERS = {
    "torch": [("save", 1, "")],
    "safetensors.torch": [("save_file", 1, "")],
    "safetensors.numpy": [("save_file", 1, "")],
    "numpy": [
        ("save", 0, ".npy"),
        ("savez", 0, ".npz"),
        ("savez_compressed", 0, ".npz"),
        ("savetxt", 0, ""),
    ],
    "transformers.modeling_utils": [("PreTrainedModel.save_pretrained", 1, "")],
}
#: Too slow to import unasked. A later call finds them, once the script has.
_HEAVY = {"transformers.modeling_utils"}
#: How zip files, pickles, NumPy's files and HDF5 begin.
_MAGIC = (b"PK\x03\x04", b"\x80", b"\x93NUMPY", b"\x89HDF")

#: Whether a remote function is running in this process, on zeros.
standing_in = contextvars.ContextVar("standing_in", default=False)


def guard_savers() -> None:
    vetoes.add(skips_saving)
    for name in list(_SAVERS):
        if name in _HEAVY and name not in sys.modules:
            continue
        with contextlib.suppress(ImportError):
            module = importlib.import_module(name)
            for attribute, position, suffix in _SAVERS.pop(name, ()):
                _guard(inspect.unwrap(operator.attrgetter(attribute)(module)), position, suffix)


def _guard(saver: Callable[..., object], position: int, suffix: str) -> None:
    signature = inspect.signature(saver)
    parameter = list(signature.parameters)[position]

    def guarded(original: Callable[..., object], /, *args: object, **kwargs: object) -> Any:
        arguments = dict(signature.bind(*args, **kwargs).arguments)
        file = arguments.pop(parameter)
        if isinstance(file, str | os.PathLike):
            file = os.fsdecode(file).removesuffix(suffix) + suffix
        elif not hasattr(file, "name"):  # It is in memory, as when a tensor is pickled.
            return original(*args, **kwargs)
        if standing_in.get():
            return warn_of_skipping()
        if skips_saving(arguments, file, trusts_plain=True):
            return None
        return original(*args, **kwargs)

    patches.around_function(saver, lambda original: functools.partial(guarded, original))


@contextlib.contextmanager
def guarding_open() -> Iterator[None]:
    """``open(path, "wb")`` empties a file before any saver is called."""
    inherited: Callable[..., Any] = builtins.open

    @functools.wraps(inherited)
    def guarded(file: Any, mode: str = "r", *args: object, **kwargs: object) -> Any:
        empties = mesh_factory.get() and {"w", "b"} <= set(mode)
        if empties and not isinstance(file, int) and os.path.isfile(file):
            with inherited(file, "rb") as old:
                start = old.read(9)
            if start.startswith(_MAGIC) or start[4:] == b"\0\0\0\0{":  # The last is safetensors.
                raise FileExistsError(
                    f"this is a simulation, which has no values, so it may not overwrite "
                    f"{os.fsdecode(file)}. Remove that first, or choose another path."
                )
        return inherited(file, mode, *args, **kwargs)

    builtins.open = io.open = guarded  # type: ignore[assignment, unused-ignore]
    try:
        yield
    finally:
        builtins.open = io.open = inherited  # type: ignore[assignment, unused-ignore]
