"""Every public name and argument of spmd_types is in `regent.spmd`, or listed with the reason."""

import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import spmd_types

PAGE = Path(__file__).parents[2] / "docs" / "from" / "spmd-types.md"


def _exported(module):
    """Without ``__all__``, what it has from its own package."""
    return getattr(module, "__all__", None) or [
        name
        for name, value in vars(module).items()
        if not (name.startswith("_") or inspect.ismodule(value))
        and getattr(value, "__module__", "").startswith("spmd_types")
    ]


def _arguments(function):
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    named = {p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    return named, takes_any


def _gaps(theirs, ours):
    for name in _exported(theirs):
        if not hasattr(ours, name):
            yield name
            continue
        wanted, found = (getattr(module, name) for module in (theirs, ours))
        if inspect.isclass(wanted):
            members = (member for member in vars(wanted) if not member.startswith("_"))
            offered = {*dir(found), *vars(found), *getattr(found, "__annotations__", ())}
            yield from (f"{name}.{member}" for member in members if member not in offered)
        if (given := _arguments(wanted)) and (taken := _arguments(found)) and not taken[1]:
            yield from (f"{name}({argument}=)" for argument in given[0] - taken[0])


def unexplained():
    listed = set(re.findall(r"`(?:\w+\.)?(\w+)`", PAGE.read_text().partition("| Why not |")[2]))
    public = (each.name for each in pkgutil.iter_modules(spmd_types.__path__))
    for suffix in ("", *(f".{name}" for name in public if not name.startswith("_"))):
        modules = (importlib.import_module(top + suffix) for top in ("spmd_types", "regent.spmd"))
        yield from (f"spmd_types{suffix}.{gap}" for gap in _gaps(*modules) if gap not in listed)
