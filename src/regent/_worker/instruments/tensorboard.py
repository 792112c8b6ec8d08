"""Write TensorBoard's event files."""

from __future__ import annotations


class TensorBoardWriter:
    def open(self, path: str) -> bool:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError as error:
            raise ImportError(
                f"{error}. On the coordinator's host, run: pip install 'torchregent[tensorboard]'"
            ) from None
        self._writer = SummaryWriter(path, flush_secs=10)
        return True

    def write(self, name: str, value: float, step: int, when: float) -> None:
        self._writer.add_scalar(name, value, step, when)

    def flush(self, close: bool) -> bool:
        (self._writer.close if close else self._writer.flush)()
        return True
