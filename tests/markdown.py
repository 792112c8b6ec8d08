"""Find the examples in the project's Markdown."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
_EXAMPLE = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.M | re.S)


class Example(NamedTuple):
    line: int
    code: str
    #: What the ``text`` block straight after the code says that it prints.
    output: str


def examples(page: Path) -> list[Example]:
    text = page.read_text(encoding="utf-8")
    return [
        Example(text.count("\n", 0, found.start(1)) + 1, found[1], found[2] or "")
        for found in _EXAMPLE.finditer(text)
    ]
