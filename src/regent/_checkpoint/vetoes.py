"""Let a feature forbid a save, as a simulator does for state that has no values."""

from __future__ import annotations

from collections.abc import Callable

#: Each is given the state and the path, if there is one, and says whether to skip the save.
vetoes: set[Callable[[object, object], bool]] = set()


def skips_saving(state: object, path: object = None) -> bool:
    return any(veto(state, path) for veto in list(vetoes))
