"""See which Python runs during a call, and which C functions that calls."""

from __future__ import annotations

import enum
import importlib
import inspect
import linecache
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import CodeType, FrameType, MemberDescriptorType, ModuleType
from typing import Any, Protocol, TypeVar

import torch

from regent import _torch
from regent._common.call_sites import is_internal
from regent._common.future import Future
from regent._common.signals import interruptible
from regent._replay import purity
from regent._replay.bytecode import (
    ATTRIBUTE_SLOTS,
    BY_NAME,
    Lookup,
    Mentions,
    Path,
    may_catch,
    may_write,
    mentions,
)

T = TypeVar("T")


@dataclass
class Footprint:
    """The code that ran, and what it reached by names that the code does not spell out."""

    #: Each with its globals, by the ids of the two.
    codes: dict[tuple[int, int], tuple[CodeType, dict[str, Any]]] = field(default_factory=dict)
    names: set[str] = field(default_factory=set)
    #: The classes of which any attribute may have been read. `object` stands for all.
    opened: set[type] = field(default_factory=set)
    #: Whether objects and functions were pickled for the workers.
    pickles: bool = False

    def covers(self, other: Footprint) -> bool:
        return (
            self.codes.keys() >= other.codes.keys()
            and self.names >= other.names
            and self.opened >= other.opened
            and self.pickles >= other.pickles
        )

    def __or__(self, other: Footprint) -> Footprint:
        return Footprint(
            self.codes | other.codes,
            self.names | other.names,
            self.opened | other.opened,
            self.pickles | other.pickles,
        )

    def lines_naming(self, labels: Sequence[str]) -> list[str]:
        """A line that mentions the last name among `labels` that any does. The script's is best."""
        codes = [code for code, _ in self.codes.values()]
        codes.sort(key=lambda code: purity.is_installed(code.co_filename))
        for name in reversed(re.findall(r"[^\W\d]\w*", " ".join(labels))):
            for code in codes:
                found = mentions(code)
                lines = (line for path, line in found.paths.items() if path[0] == name)
                if line := found.names.get(name) or next(lines, None) or found.cells.get(name):
                    text = linecache.getline(code.co_filename, line).strip()
                    return [f"{code.co_filename}:{line}  {text}".rstrip()]
        return []


class FrameListener(Protocol):
    def refuse(self, problem: str, remedy: str = "") -> None: ...

    def see_plain(self, tensor: torch.Tensor) -> None: ...

    def see_wait(self, future: object) -> None: ...

    def begin_stock_call(self, call: _torch.StockCall) -> Callable[[], None] | None:
        """What to call when it returns, unless it is to be watched like any other code."""


class _Kind(enum.Enum):
    SCRIPT = "is watched wherever it is called from"
    PLUMBING = "is watched unless Regent calls it"
    OPTIMIZER = "may be a call that a replay makes for real"
    REGENT = "is not watched, but may call the script"
    WRAPPER = "is not watched, while all that it calls is"
    HIDDEN = "is not watched, nor is anything beneath it"
    IMPORT = "is hidden, and makes the call unfit to replay"
    WAIT = "is hidden, and waits for a future"


#: A replay leaves these out.
_UNREPEATED = (print, warnings.warn, warnings.warn_explicit)
#: They read a plain tensor's memory past the dispatcher.
_READS_MEMORY = frozenset(
    {"tolist", "numpy", "untyped_storage", "apply_", "map_", "map2_", "__dlpack__"}
)
_COPIES_STATE = frozenset({"__reduce_ex__", "__reduce__", "__getstate__"})
_IMPORTS = vars(importlib)["_bootstrap"]._find_and_load.__code__


def can_watch() -> bool:
    """Not beneath a profiler in C that Python has no means to put back."""
    profiler = sys.getprofile()
    return profiler is None or callable(profiler) or hasattr(profiler, "enable")


def _is_checkpointing(frame: FrameType | None) -> bool:
    while frame is not None and purity.is_installed(frame.f_code.co_filename):
        if frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            return True
        frame = frame.f_back
    return False


def _is_in_try(frame: FrameType | None) -> bool:
    """Whether the script, within the watched call, may handle an exception from `frame`."""
    while frame is not None and frame.f_code is not FrameWatcher.run.__code__:
        if not purity.is_installed(frame.f_code.co_filename) and may_catch(frame.f_code):
            return True
        frame = frame.f_back
    return False


def _evaluate(frame: FrameType, path: Path) -> object:
    """The value at `path`, without running any code. A bare `object` if that takes code."""
    unknown = object()
    if not path:
        return unknown
    code, name = frame.f_code, path[0]
    if name in code.co_freevars and name in (*code.co_varnames, *code.co_cellvars):
        return unknown  # A comprehension has its own, and Python 3.12 shows the closure's.
    is_local = name in code.co_varnames or name in code.co_cellvars or name in code.co_freevars
    value = (frame.f_locals if is_local else frame.f_globals).get(name, unknown)
    for name in path[1:]:
        owner, value = value, inspect.getattr_static(value, name, unknown)
        if type(value) is MemberDescriptorType:
            value = getattr(owner, name, unknown)
        elif hasattr(type(value), "__get__"):
            return unknown
    return value


class FrameWatcher:
    """`hidden` is the code through which all operators pass."""

    def __init__(self, listener: FrameListener, hidden: CodeType) -> None:
        self.footprint = Footprint()
        self._listener = listener
        #: By id, because hashing a code object hashes all its constants.
        self._kinds: dict[int, tuple[_Kind, CodeType]] = {
            id(code): (kind, code)
            for kind, code in (
                (_Kind.HIDDEN, hidden),
                (_Kind.IMPORT, _IMPORTS),
                (_Kind.WAIT, Future._wait.__code__),
            )
        }
        self._mentions: dict[int, Mentions] = {}
        self._entries: set[int] = set()
        self._pure: set[tuple[str, object]] = set()

    @interruptible
    def run(self, function: Callable[[], T]) -> T:
        """Call `function`, and watch what it does on this thread."""
        earlier: Any = sys.getprofile()
        is_native = earlier is not None and not callable(earlier)
        own = self._profile_function()

        def both(frame: FrameType, event: str, argument: object) -> None:
            earlier(frame, event, argument)
            own(frame, event, argument)

        if is_native:
            earlier.disable()
        installed = both if callable(earlier) else own
        sys.setprofile(installed)
        try:
            return function()
        finally:
            if sys.getprofile() is not installed:  # As after an error in it, such as Ctrl-C.
                self._listener.refuse("could not be watched to its end")
            sys.setprofile(None if is_native else earlier)
            if is_native:
                earlier.enable()

    def _profile_function(self) -> Callable[[FrameType, str, Any], None]:
        #: Whether each frame is watched, or None if only its callees are.
        stack: list[bool | None] = []
        #: The ids of those frames. Python 3.15 reports a return too many if a generator expression
        #: cannot iterate over its argument.
        running: list[int] = []
        kinds, listener = self._kinds, self._listener
        #: Nothing is watched until one of the `ends` happens in this frame.
        hidden_in: FrameType | None = None
        ends: tuple[str, ...] = ()
        at_end: Callable[[], None] | None = None

        def profile(frame: FrameType, event: str, argument: Any) -> None:
            nonlocal hidden_in, ends, at_end
            if hidden_in is not None:
                if frame is hidden_in and event in ends:
                    hidden_in, finish, at_end = None, at_end, None
                    if finish is not None:
                        finish()
                elif at_end is not None and event == "call":
                    self._enter_callback(frame)
            elif event == "call":
                code = frame.f_code
                kind = (kinds.get(id(code)) or self._classify(frame))[0]
                is_watched = bool(stack) and stack[-1] is not False
                if kind is _Kind.REGENT:
                    if is_watched and id(code) not in self._entries:
                        self._enter_regent(code)
                    running.append(id(frame))
                    return stack.append(False)
                if kind is _Kind.WRAPPER:
                    running.append(id(frame))
                    return stack.append(None if is_watched or not stack else False)
                if kind is _Kind.OPTIMIZER and (call := _torch.stock_call(frame)):
                    if call.is_schedule and _is_in_try(frame):
                        listener.refuse("may catch what a scheduler raises, as at its last step")
                    at_end = listener.begin_stock_call(call)
                elif kind is _Kind.IMPORT:
                    listener.refuse("imports a module")
                elif kind is _Kind.WAIT:
                    listener.see_wait(frame.f_locals["self"])
                if at_end is not None or kind in (_Kind.HIDDEN, _Kind.IMPORT, _Kind.WAIT):
                    hidden_in, ends = frame, ("return",)
                    return None
                is_watched = is_watched or kind is not _Kind.PLUMBING or not stack
                running.append(id(frame))
                stack.append(is_watched)
                if is_watched:
                    self._enter(frame)
            elif event == "return":
                if not running or running[-1] != id(frame):
                    return listener.refuse("could not be watched to its end")
                running.pop()
                if stack.pop() and not ATTRIBUTE_SLOTS.isdisjoint(frame.f_code.co_names):
                    self._add_names(*frame.f_locals.values())  # Any string may have been a name.
            elif event == "c_call" and stack and stack[-1]:
                if argument in _UNREPEATED:
                    hidden_in, ends = frame, ("c_return", "c_exception")
                else:
                    self._call_native(frame, argument)
            return None

        return profile

    def _classify(self, frame: FrameType) -> tuple[_Kind, CodeType]:
        code, path = frame.f_code, frame.f_code.co_filename
        module = str(frame.f_globals.get("__name__"))
        if is_internal(path) or module.partition(".")[0] == "regent":  # Generated code too.
            kind = _Kind.REGENT
        elif code.co_name in ("remove", "_remove") and "weak" in module:
            kind = _Kind.HIDDEN  # A weak reference's callback runs wherever its object dies.
        elif _torch.is_dispatcher_helper(module):
            kind = _Kind.HIDDEN
        elif _torch.disables_compiler(module, code):
            kind = _Kind.WRAPPER
        elif _torch.may_be_stock_call(code):
            kind = _Kind.OPTIMIZER
        else:
            kind = _Kind.PLUMBING if purity.is_plumbing(path) else _Kind.SCRIPT
        return self._kinds.setdefault(id(code), (kind, code))

    def _enter_regent(self, code: CodeType) -> None:
        self._entries.add(id(code))
        self.footprint.pickles |= purity.pickles_arguments(code)
        if is_internal(code.co_filename) and not purity.is_pure_entry(code):
            self._listener.refuse(f"calls {code.co_qualname}")

    def _enter_callback(self, frame: FrameType) -> None:
        """A replay runs a schedule's function for real, after all its checks have been made."""
        kind, code = self._kinds.get(id(frame.f_code)) or self._classify(frame)
        if kind is _Kind.SCRIPT and not purity.is_installed(code.co_filename) and may_write(code):
            self._listener.refuse(f"has a scheduler call {code.co_qualname}, which may write")

    def _enter(self, frame: FrameType) -> None:
        code, names = frame.f_code, frame.f_globals
        if (key := (id(code), id(names))) not in self.footprint.codes:
            self.footprint.codes[key] = code, names
            self._mentions[id(code)] = mentions(code)
        for path in self._mentions[id(code)].opened:
            self._open(frame, path)

    def _open(self, frame: FrameType, path: Path) -> None:
        self.footprint.opened.add(type(_evaluate(frame, path)))

    def _add_names(self, *values: object) -> None:
        self.footprint.names.update(value for value in values if type(value) is str)

    def _call_native(self, frame: FrameType, function: Any) -> None:
        owner, name = getattr(function, "__self__", None), function.__name__
        kind = type(owner)
        if function in BY_NAME:
            lookup = self._mentions[id(frame.f_code)].lookups.get(frame.f_lasti) or Lookup()
            attribute = None if lookup.is_constant else _evaluate(frame, lookup.name)
            if type(attribute) is str and attribute != "__dict__":
                self._add_names(attribute)
            elif not lookup.is_constant:
                self._open(frame, lookup.owner)
        elif kind is str and name in ("format", "format_map"):
            self._add_names(*re.findall(r"\.(\w+)", owner))  # type: ignore[arg-type]
        elif name in _COPIES_STATE:
            self.footprint.opened.add(kind)
        elif name in _READS_MEMORY and issubclass(kind, torch.Tensor):
            self._listener.see_plain(owner)  # type: ignore[arg-type]
        elif kind is torch.Generator:
            if not _is_checkpointing(frame):  # That only repeats draws, as a replay does too.
                self._listener.refuse("seeds, reads or restores a random generator")
        elif (
            key := (name, id(owner) if issubclass(kind, type | ModuleType) else kind)
        ) not in self._pure:
            if not purity.is_pure(function):
                self._listener.refuse(f"calls {purity.name_of(function)}")
            elif owner is not None:
                self._pure.add(key)
