"""Write reference.md from the docstrings of the public names. `make docs` runs this.

Only what Regent itself defines is read, and annotations are left out, so the page does not depend
on the version of torch and names no private module.
"""

import abc
import enum
import functools
import importlib
import inspect
import pkgutil
import re
import textwrap
import typing
from pathlib import Path

import regent

PAGE = Path(__file__).with_name("reference.md")
INTRODUCTION = """\
# API reference

## Twenty names to start with

Most scripts need only these. Where several names do a like job, see which to use
[to fetch a value](guide/fetching.md#which-to-use) or
[to keep an object on the workers](concepts.md#keeping-an-object-on-the-workers).
"""
MODULES = """\
## All modules

`make docs` writes this page from the docstrings. A name that is not here is private. Methods that a
class has from a base, as `RemoteTensor` has from `torch.Tensor`, are not listed again.
"""
#: The names that most scripts need, under `regent`, and what each is for.
ESSENTIALS = {
    "proc_mesh": "Start workers",
    "Mesh": "Slice, activate, repair and close them",
    "from_pretrained": "Load a Hugging Face model onto a mesh",
    "parallelize": "Put a model of your own there",
    "plans.auto": "Derive its tensor- and expert-parallel plan",
    "deferred_init": "Build a model that no process could hold",
    "pipelining.Pipeline": "Split a model into stages",
    "distribute": "Put a tensor on a mesh",
    "S": "Say which of its dimensions to shard",
    "gather": "Get a tensor or a module back, whole",
    "inspect": "Look at one rank's shard",
    "create_pipe": "Load data beside the workers",
    "checkpoint.save": "Save training state",
    "checkpoint.load": "Resume from it, on any mesh",
    "compile": "Replay a step without its Python",
    "explain": "List what was communicated, by line",
    "verify": "Compare a model's gradients with one process's",
    "remote": "Run your own function on every rank",
    "Actor": "Keep a service on the workers",
    "endpoint": "Let others call one of its methods",
}
_SECTION = re.compile(
    r"^(Args|Attributes|Returns|Yields|Raises):\n((?:(?: {4}.*)?(?:\n|\Z))+)", re.MULTILINE
)
_PROPERTIES = (property, functools.cached_property)
_PLUMBING = (object, abc.ABC, typing.Generic)
#: Their constructors take private objects.
_MADE_BY_THE_ENGINE = {"ActorMesh", "Borrow", "Future", "Mesh", "Pipe", "RemoteTensor", "ValueMesh"}


def public_modules(module=regent):
    """`module`, and every module under it whose path has no leading underscore."""
    yield module
    for found in pkgutil.iter_modules(getattr(module, "__path__", [])):
        if not found.name.startswith("_"):
            yield from public_modules(importlib.import_module(f"{module.__name__}.{found.name}"))


def public_names():
    """``(module, name, value)`` for everything that a public module exports, but for modules."""
    for module in public_modules():
        for name in sorted(module.__all__, key=lambda name: (name.lower(), name)):
            if not inspect.ismodule(value := getattr(module, name)):
                yield module, name, value


def _ours(cls):
    return cls.__module__.partition(".")[0] == "regent"


@functools.cache
def _public_classes():
    return {value for _, _, value in public_names() if inspect.isclass(value)}


def _shown_bases(cls):
    """The classes that a user can name, of those that `cls` derives from."""
    return [base for base in cls.__mro__[1:] if base in _public_classes() or not _ours(base)]


def members(value):
    """The public methods and properties of `value`, less those that a base class describes."""
    if inspect.isroutine(value) or isinstance(value, enum.Enum):
        return {}
    cls = value if inspect.isclass(value) else type(value)
    found = {}
    for owner in filter(_ours, reversed(cls.__mro__)):
        for name, member in vars(owner).items():
            if name.startswith("_") or any(hasattr(base, name) for base in _shown_bases(cls)):
                continue
            if inspect.isfunction(member) or isinstance(
                member, (*_PROPERTIES, staticmethod, classmethod)
            ):
                found[name] = member
    return dict(sorted(found.items()))


def docstring(value):
    """What was written for `value`: not what it inherits, or what Python makes up for a record."""
    text = inspect.cleandoc(value.__doc__ or "")
    made_up = inspect.isclass(value) and re.fullmatch(rf"{value.__name__}\(.*\)", text)
    return "" if made_up else text


class _Shown(str):
    __repr__ = str.__str__


def _default(value):
    if value is inspect.Parameter.empty:
        return value
    if inspect.isroutine(value) or inspect.isclass(value):
        return _Shown(value.__name__)
    return _Shown("..." if repr(value).startswith("<") else repr(value))


def signature(function, bound=False):
    parameters = [
        parameter.replace(annotation=parameter.empty, default=_default(parameter.default))
        for parameter in list(inspect.signature(function).parameters.values())[bound:]
        if not parameter.name.startswith("_")
    ]
    return str(inspect.Signature(parameters))


def _constructor(cls):
    """The arguments of `cls`, unless Python's own constructor serves or the engine makes it."""
    if issubclass(cls, enum.Enum | BaseException) or cls.__name__ in _MADE_BY_THE_ENGINE:
        return ""
    for owner in filter(_ours, cls.__mro__):
        for name in ("__new__", "__init__"):
            if name in vars(owner):
                return signature(getattr(owner, name), bound=True)
    return ""


def _section(found):
    body = textwrap.dedent(found[2]).strip()
    if found[1] in ("Returns", "Yields"):
        return f"{found[1]}: {body}\n\n"
    body = re.sub(r"^([*\w][*\w, .]*): ", r"- `\1`: ", body, flags=re.MULTILINE)
    return f"{found[1]}:\n\n{body.replace(chr(10) + '    ', chr(10) + '  ')}\n\n"


def markdown(value):
    text = _SECTION.sub(_section, docstring(value))
    return re.sub(r"::$", ":", text.replace("``", "`"), flags=re.MULTILINE).strip()


def _type_name(alias):
    """Without the modules of its classes, and with their public names."""
    text = re.sub(r"(\w+\.)+(?=\w)", "", repr(alias))
    return re.sub(r"\bAxisType\b", "PerMeshAxisLocalSpmdType", text)


def _entry(value, homes):
    path = homes[id(value)]
    if typing.get_origin(value):
        yield f"An alias of `{_type_name(value)}`."
        return
    if inspect.isclass(value):
        shown = _shown_bases(value)
        nearest = (next((c for c in base.__mro__ if c in shown), None) for base in value.__bases__)
        bases = filter(None, nearest)
        names = [f"`{base.__name__}`" for base in bases if base not in _PLUMBING]
        derived = f", derived from {' and '.join(names)}" if names else ""
        yield f"Class `{path}{_constructor(value)}`{derived}."
    elif inspect.isroutine(value):
        yield f"`{path}{signature(value)}`"
    elif isinstance(value, enum.Enum):
        yield f"A member of {_link(homes[id(type(value))])}."
        return
    yield markdown(value)
    for name, member in members(value).items():
        if isinstance(member, _PROPERTIES):
            call = ""
        else:
            function = getattr(member, "__func__", member)
            call = signature(function, bound=not isinstance(member, staticmethod))
        yield f"**`{path.rpartition('.')[2]}.{name}{call}`**"
        yield markdown(member)


def _precedence(row):
    """A value is described once: in its outermost module, and there under its own name."""
    module, name, value = row
    return module.__name__.count("."), name != getattr(value, "__name__", None)


def render():
    homes = {}
    names = list(public_names())
    for module, name, value in sorted(names, key=_precedence):
        homes.setdefault(id(value), f"{module.__name__}.{name}")

    modules = list(public_modules())
    essentials = (f"| {_link(f'regent.{name}')} | {use} |" for name, use in ESSENTIALS.items())
    blocks = [
        INTRODUCTION.strip(),
        "\n".join(["| Name | Use it to |", "|---|---|", *essentials]),
        MODULES.strip(),
        "\n".join(f"- {_link(module.__name__)}" for module in modules),
    ]
    for module in modules:
        blocks += [f"## {module.__name__}", markdown(module).partition("\n\n")[0]]
        rows = [(name, value) for owner, name, value in names if owner is module]
        own = [row for row in rows if homes[id(row[1])] == f"{module.__name__}.{row[0]}"]
        aliases = [
            f"- `{name}` is {_link(homes[id(value)])}"
            for name, value in rows
            if name not in dict(own)
        ]
        blocks += ["\n".join(aliases)] if aliases else []
        for _, value in own:
            blocks += [f"### {homes[id(value)]}", *_entry(value, homes)]
    return "\n\n".join(blocks) + "\n"


def _link(heading):
    return f"[`{heading}`](#{heading.lower().replace('.', '')})"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
