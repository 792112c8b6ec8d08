"""Refuse what would need a remote tensor to share memory with a plain one.

In one process, ``t.data = plain`` makes the two one storage. Here `t` gets a copy.
"""

from __future__ import annotations

import weakref
from typing import NamedTuple

import torch

from regent import _torch
from regent._common.call_sites import Site, call_site, user_line
from regent._common.errors import RegentError
from regent._tensor.tensor import StorageMeta, WrapperTensor


class _AssignedData(NamedTuple):
    base: weakref.ref[torch.Tensor]
    version: int
    site: Site


#: By the storage that holds its copy.
_sources: dict[StorageMeta, _AssignedData] = {}


def watch(source: torch.Tensor, copy: WrapperTensor) -> None:
    """`copy` is about to become a remote tensor's ``.data``, in place of the plain `source`."""
    base = _torch.base_of(source)
    if source.nbytes < base.nbytes:
        raise RegentError(
            "a remote tensor's .data cannot be part of a plain tensor, since writes to one would "
            "not reach the other. Put the whole on the mesh first, with regent.distribute, or "
            "assign a clone."
        )
    if not base.is_inference():
        storage = copy._ref.storage
        reference = weakref.ref(base, lambda _: _sources.pop(storage, None))
        _sources[storage] = _AssignedData(reference, _torch.version(base), call_site())


def require_unwritten() -> None:
    """Before a value leaves the workers: raise, once, for a write that a copy has missed."""
    for storage, (reference, version, site) in _sources.copy().items():
        if (base := reference()) is None or not storage.ref_count:
            _sources.pop(storage, None)
        elif _torch.version(base) != version:
            _sources.pop(storage, None)
            raise RegentError(
                "a plain tensor was written after it became a remote tensor's .data, and the write "
                f"did not reach that:\n  {user_line(site)}\nWrite to the remote tensor instead or, "
                "to keep the two apart, assign a clone."
            )
