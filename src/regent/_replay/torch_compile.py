"""Give ``torch.compile`` a meaning for remote tensors.

The controller has no kernels to speed up, and Dynamo cannot trace what it does instead. So such a
call runs its Python as ever, and the workers hand its operators to the backend.
"""

from __future__ import annotations

import inspect
import os
import weakref
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch

from regent import _torch
from regent._protocol.messages import ReplayOptions
from regent._rpc import payload
from regent._session.session import open_sessions
from regent._tensor.activation import active_place
from regent._tensor.compiled_forwards import compiled_forward
from regent._tensor.containers import tensors_in
from regent._tensor.mesh import Mesh
from regent._tensor.streams import Stream
from regent._tensor.tensor import WrapperTensor
from regent._torch import patches

#: Unlike `regent.spmd`, these have nothing to do with plain tensors.
_PACKAGES = ("_launch", "_parallel", "_remote", "_replay", "_session", "_tensor")
_MODULES = tuple(f"regent.{name}." for name in _PACKAGES)
_FOLDERS = tuple(os.path.join(os.path.dirname(os.path.dirname(__file__)), p, "") for p in _PACKAGES)

# Both go by Dynamo's callback, of which each ``torch.compile`` makes one.
_options = weakref.WeakKeyDictionary[object, ReplayOptions | None]()
#: Those in whose closures, globals or objects Dynamo has come across something remote.
_reach_remote = weakref.WeakSet[object]()


def _is_remote(value: object) -> bool:
    if issubclass(kind := type(value), torch.optim.Optimizer):  # Dynamo alters one that it traces.
        groups = vars(value).get("param_groups", ())
        return any(_is_remote(parameter) for group in groups for parameter in group["params"])
    is_public = issubclass(kind, WrapperTensor | Mesh | Stream)
    return is_public or str(kind.__module__).startswith(_MODULES)


def _belongs_to_remote(function: object) -> bool:
    function = inspect.unwrap(function, stop=inspect.ismethod)  # type: ignore[arg-type]
    owner = function.__self__ if inspect.ismethod(function) else function
    if isinstance(owner, torch.nn.Module):
        return _torch.holds_any(owner, _is_remote)
    return _is_remote(owner)


def _divert(
    callback: object, function: object, args: Sequence[object], kwargs: Mapping[str, object]
) -> AbstractContextManager[None] | None:
    if not (
        active_place() is not None
        or any(isinstance(arg, WrapperTensor) for arg in args)
        or (callback in _reach_remote and open_sessions())
        or _belongs_to_remote(function)
        or tensors_in((args, kwargs), WrapperTensor)
    ):
        return None
    if callback not in _options:
        _options[callback] = _options_of(*_torch.backend_of(callback))
    return compiled_forward(options) if (options := _options[callback]) else nullcontext()


def _options_of(backend: str, keywords: dict[str, object]) -> ReplayOptions | None:
    if "backend" not in keywords and backend in ("eager", "cudagraphs"):
        return None if backend == "eager" else ReplayOptions(cuda_graph=True)
    # Inductor's own graphs would overwrite results that the script still holds.
    settings = keywords.get("options") if backend == "inductor" else None
    cuda_graph = isinstance(settings, dict) and bool(settings.pop("triton.cudagraphs", False))
    try:
        pickled = payload.dumps(keywords, lambda _: None) if keywords else None
    except Exception as error:
        raise TypeError(
            f"the backend {backend} cannot be sent to the workers, where it runs: {error}"
        ) from None
    return ReplayOptions(backend, cuda_graph, pickled)


def install() -> None:
    patches.divert_compiled_calls(_divert)
    patches.hide_from_dynamo(_is_remote, _FOLDERS, _reach_remote.add)
