"""Look at what workers hold."""

import regent
from regent._tensor.reads import whole_value
from tests.launch.support import PATIENCE


def value_of(tensor):
    """The whole of a global tensor, or the first rank's."""
    return whole_value(tensor).result(PATIENCE)


def held_tensors(mesh, streams):
    """How many tensors are in the table of the first worker, and how many in its mail."""

    def count():
        import sys

        import torch

        frame = sys._getframe()
        while frame.f_code.co_qualname != "Executor.run":
            frame = frame.f_back
        executor = frame.f_locals["self"]
        values = executor.values.by_id.copy().values()
        tensors = sum(isinstance(value, torch.Tensor) for value in values)
        return tensors, len(executor._events._slots)

    with mesh.activate():
        for stream in streams:  # Let them finish their frees.
            with stream.activate():
                regent.call_on_shard_and_fetch(int).result(PATIENCE)
        return regent.call_on_shard_and_fetch(count).result(PATIENCE)
