"""A simulation's figures, with the ways to show them."""

from __future__ import annotations

import os
from pathlib import Path

from regent._simulator import exports, text
from regent._simulator.figures import Figures


class Report(Figures):
    """Times are in seconds, from the start of the script."""

    def __str__(self) -> str:
        return text.render(self)

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the last step as a Chrome trace, which Perfetto opens."""
        Path(path).write_text(exports.to_trace(self), encoding="utf-8")

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write one page, which needs no network, with the tables, a timeline and a memory plot."""
        Path(path).write_text(exports.to_html(self), encoding="utf-8")
