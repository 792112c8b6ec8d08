"""Dynamo's internals. Importing this does not import Dynamo."""

from __future__ import annotations


def is_tracing_error(error: BaseException) -> bool:
    """Whether Dynamo gave up on a function before it reached the backend."""
    from torch._dynamo import exc

    return isinstance(error, exc.Unsupported | exc.TorchRuntimeError | exc.FailOnRecompileLimitHit)
