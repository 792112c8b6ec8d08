"""The agent of one node of a reserved job, which serves one script after another."""

from __future__ import annotations

import sys

from regent._launch import keys
from regent._launch.daemon import serve


def main(listen: str) -> None:
    """It is given the key, because a container may not have the job's folder."""
    key = keys.checked_key(sys.stdin.buffer.readline(), "the standard input")
    serve(key, listen, is_attached=True, has_one_script=False)
