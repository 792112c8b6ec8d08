"""A simulation has no values, so nothing that comes from one may be saved."""

from __future__ import annotations

import contextlib
import os
import pickle
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from regent import _torch
from regent._common.call_sites import full_site, user_frame
from regent._simulator.link import SimulatedLink
from regent._start import mesh_factory
from regent._tensor.activation import Activation
from regent._tensor.tensor import WrapperTensor, place_of

#: So that each line warns once.
_warned: dict[Any, Any] = {}


def _arrays(state: object) -> Iterator[object]:
    """The tensors and NumPy arrays in `state`, whatever holds them."""
    for value in _torch.tree_leaves(state):
        if _is_array(value):
            yield value
        elif isinstance(value, torch.nn.Module):
            yield from (*value.parameters(), *value.buffers())
        elif isinstance(value, torch.optim.Optimizer):
            yield from (each for group in value.param_groups for each in group["params"])
        elif not isinstance(value, int | float | str | bytes | None):
            yield from _pickled_arrays(value)


def _is_array(value: object) -> bool:
    return isinstance(value, torch.Tensor) or type(value).__name__ == "ndarray"


def _pickled_arrays(value: object) -> list[object]:
    found = []

    class Collector(pickle.Pickler):
        def persistent_id(self, item: object) -> object:
            if _is_array(item):
                found.append(item)
                return len(found)
            return None

    with open(os.devnull, "wb") as nowhere, contextlib.suppress(Exception):
        Collector(nowhere).dump(value)  # If that fails, the saver will say why.
    return found


def _is_mostly_zeros(arrays: list[Any]) -> bool:
    """Whether tensors that are zero throughout hold most of the elements."""
    balance = 0
    with Activation(None):
        for array in (a for a in arrays if type(a).__name__ in ("Tensor", "Parameter", "ndarray")):
            with contextlib.suppress(Exception):  # Some dtypes and layouts cannot be tested.
                size = array.numel() if isinstance(array, torch.Tensor) else array.size
                balance += -size if array.any() else size
    return balance > 0


def warn_of_skipping() -> None:
    frame, message = user_frame(full_site()), "this is a simulation, so nothing is saved"
    where = frame.filename, frame.lineno or 0
    warnings.warn_explicit(message, RuntimeWarning, *where, registry=_warned)


def skips_saving(state: object, path: Any = None, trusts_plain: bool = False) -> bool:
    """Whether `state` is a simulation's, which the user is then told.

    Plain state is, inside a simulator's block, where it may have come from zeros. With
    `trusts_plain`, a new file may still get values that do not look so.

    Raises:
        FileExistsError: If, after a simulation, zeros would replace what is at `path`.
    """
    arrays = list(_arrays(state))
    places = {place_of(t) for t in arrays if isinstance(t, WrapperTensor)}
    replaces = isinstance(path, str | bytes | os.PathLike) and _holds_data(path)
    if places:
        skips = any(isinstance(place.session.link, SimulatedLink) for place in places)
    elif mesh_factory.get():
        skips = not trusts_plain or (
            SimulatedLink.was_read and (replaces or _is_mostly_zeros(arrays))
        )
    elif SimulatedLink.was_read and replaces and _is_mostly_zeros(arrays):
        raise FileExistsError(
            f"{os.fsdecode(path)} would be replaced with zeros, which is what this script has read "
            "from a simulated mesh. If these are meant, remove it first or choose another path."
        )
    else:
        skips = False
    if skips:
        warn_of_skipping()
    return skips


def _holds_data(path: Any) -> bool:
    path = os.path.expanduser(path)
    return bool(os.listdir(path)) if os.path.isdir(path) else os.path.isfile(path)
