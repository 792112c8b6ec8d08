"""Bring the script's own modules to hosts that do not share its file system."""

from __future__ import annotations

import hashlib
import os
import pickle
import site
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

from regent._common.limits import MAX_MODULE_BYTES

#: For each of the script's own entries of ``sys.path``, its files' contents by relative path.
Bundle: TypeAlias = Sequence[tuple[str, dict[str, bytes]]]

_REGENT = Path(__file__).resolve().parents[1]


def _is_installed(path: Path) -> bool:
    homes = [*map(sysconfig.get_path, ("stdlib", "platstdlib")), *site.getsitepackages()]
    roots = [_REGENT, *(Path(home).resolve() for home in homes)]
    return any(map(path.is_relative_to, roots)) or any(p.endswith("-packages") for p in path.parts)


def _sources(folder: Path) -> Iterator[Path]:
    """The modules in `folder`, and in the packages beneath it."""
    for entry in sorted(folder.iterdir()) if os.access(folder, os.R_OK | os.X_OK) else ():
        if entry.suffix == ".py" and entry.is_file():
            yield entry
        elif entry.name.isidentifier() and os.path.isfile(entry / "__init__.py"):
            is_loop = entry.is_symlink() and folder.resolve().is_relative_to(entry.resolve())
            yield from () if is_loop or _is_installed(entry.resolve()) else _sources(entry)


def _imported_from(folder: Path) -> Iterator[Path]:
    """These include the modules of packages that have no ``__init__.py``."""
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and file.endswith(".py") and file.startswith(str(folder)):
            path = folder.joinpath(*name.split(".")).with_suffix(".py")
            if str(path) == file and not _is_installed(path.resolve()):
                yield from _sources(path.parent) if "." in name else ()


def pack() -> Bundle:
    bundle, size = [], 0
    for entry in dict.fromkeys(os.path.abspath(e) for e in sys.path if isinstance(e, str)):
        if not (folder := Path(entry)).is_dir() or _is_installed(folder.resolve()):
            continue
        files = {}
        for file in dict.fromkeys((*_sources(folder), *_imported_from(folder))):
            if not os.access(file, os.R_OK):
                continue
            if (size := size + file.stat().st_size) > MAX_MODULE_BYTES:
                raise ValueError(
                    f"the script's own modules, such as those in {folder}, take more than "
                    f"{MAX_MODULE_BYTES >> 20} MiB, which is the most that is sent to other hosts. "
                    "Install large packages on every host."
                )
            files[str(file.relative_to(folder))] = file.read_bytes()
        bundle.append((entry, files))
    return bundle


def _has(file: Path, content: bytes) -> bool:
    try:
        return file.read_bytes() == content
    except OSError:
        return False


def unpack(bundle: Bundle, directory: str) -> list[str]:
    """The entries for ``sys.path``: the script's own if this host has the same files there."""
    path = []
    for entry, files in bundle:
        if not all(_has(Path(entry, name), content) for name, content in files.items()):
            digest = hashlib.blake2b(pickle.dumps(files), digest_size=8).hexdigest()
            entry = os.path.join(directory, f"modules-{digest}")
            for name, content in () if os.path.isdir(entry) else files.items():
                Path(entry, name).parent.mkdir(parents=True, exist_ok=True)
                Path(entry, name).write_bytes(content)
        path.append(entry)
    return path
