"""Replace the files of a published model only once all of the new ones are written."""

from __future__ import annotations

import contextlib
import glob
import itertools
import os
import re
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path

from regent._checkpoint import folders

_WEIGHT_FILES = ".safetensors", ".safetensors.index.json", "-?????-of-?????.safetensors"


@contextlib.contextmanager
def publishing(folder: Path, keep: Collection[str] = ()) -> Iterator[str]:
    """Gives a folder to write in. Its files then move to `folder`, and replace earlier weights.

    Savers delete the old shards before they write the first new one, which may fail, or may have
    to be read from those. Files that are named in `keep` are not replaced.
    """
    folders.make(folder)
    with tempfile.TemporaryDirectory(prefix=".regent-export-", dir=folder) as scratch:
        yield scratch
        written = [path.relative_to(scratch) for path in Path(scratch).rglob("*") if path.is_file()]
        for path in written:
            if not (path.name in keep and (folder / path).exists()):
                folders.make((folder / path).parent)
                os.replace(Path(scratch, path), folder / path)
    names = (re.fullmatch(r"(.*?)(-\d{5}-of-\d{5})?\.safetensors", str(path)) for path in written)
    for stem, suffix in itertools.product({name[1] for name in names if name}, _WEIGHT_FILES):
        for path in folder.glob(glob.escape(stem) + suffix):
            if path.relative_to(folder) not in written:
                path.unlink()
