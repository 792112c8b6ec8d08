"""A worker's log.

It stands outside the tree of loggers, because workers on threads share that with each other and
with the script. Each has a level of its own, and none alters the script's configuration.
"""

from __future__ import annotations

import logging
import sys

FORMAT = "%(levelname)s: %(message)s"


class _LogHandler(logging.Handler):
    label = ""

    def emit(self, record: logging.LogRecord) -> None:
        try:  # One write, so that the lines of workers on threads do not mix.
            lines = self.format(record).splitlines()
            sys.stderr.write("".join(f"{self.label}{line}\n" for line in lines))
        except Exception:
            self.handleError(record)


class WorkerLog(logging.Logger):
    """Writes to ``sys.stderr``, from the level INFO up until it is told otherwise."""

    def __init__(self) -> None:
        super().__init__("regent.worker", logging.INFO)
        self._output = _LogHandler()
        self._output.setFormatter(logging.Formatter(FORMAT))
        self.addHandler(self._output)

    def isEnabledFor(self, level: int) -> bool:
        """The base class caches its answers, and forgets only those of loggers in the tree."""
        return level >= self.level

    def set_label(self, label: str) -> None:
        """Start each line so. The agent does that for a worker that is a process."""
        self._output.label = label


#: The log of a worker that has this process to itself.
process_log = WorkerLog()
