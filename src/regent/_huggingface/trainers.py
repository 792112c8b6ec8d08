"""Keep trainers from spreading a placed model over the script's own GPUs as well."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from regent import _torch
from regent._tensor.tensor import WrapperTensor


def _is_placed(model: object) -> bool:
    if not isinstance(model, nn.Module):
        return False
    return _torch.holds_any(model, lambda tensor: isinstance(tensor, WrapperTensor))


def patch_transformers(module: Any) -> None:
    """With several GPUs in sight, `Trainer` would multiply the batch and use ``DataParallel``."""
    original = module.Trainer.__init__

    @functools.wraps(original)
    def initialise(trainer: Any, *args: object, **kwargs: object) -> None:
        original(trainer, *args, **kwargs)
        if trainer.args.n_gpu > 1 and _is_placed(trainer.model):
            trainer.args._n_gpu = 1  # As it does itself for a model that spans devices.
            trainer._train_batch_size = trainer.args.train_batch_size

    module.Trainer.__init__ = initialise


def patch_lightning(module: Any) -> None:
    """Its strategy is fixed before it sees the model, and would run the script once per GPU."""
    for name in "fit", "validate", "test", "predict":
        setattr(module.Trainer, name, _on_one_device(getattr(module.Trainer, name)))


def _on_one_device(method: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(method)
    def checked(trainer: Any, model: object = None, *args: object, **kwargs: object) -> object:
        if trainer.world_size > 1 and _is_placed(model):
            raise ValueError(
                f"this model is on a mesh already, and Lightning would run {trainer.world_size} "
                "copies of the script. Pass devices=1 to its Trainer."
            )
        return method(trainer, model, *args, **kwargs)

    return checked
