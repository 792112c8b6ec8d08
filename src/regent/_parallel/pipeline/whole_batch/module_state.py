"""Give each microbatch a module of its own, as far as attributes and buffers go.

Every microbatch finds the module as it was when the step began, and sees only its own changes. At
the end those are joined. So a counter goes up once a step, and a mask that is kept on ``self`` is
the right one however the forwards interleave.
"""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from regent import _torch
from regent._parallel.pipeline.whole_batch.dependence import Mixed, Rows
from regent._parallel.pipeline.whole_batch.dispatch_mode import carried_over, storage_key
from regent._parallel.pipeline.whole_batch.joining import MicrobatchPart, joined, part_of
from regent._parallel.pipeline.whole_batch.sizes import TrackedSize
from regent._parallel.pipeline.whole_batch.tracker import MicrobatchTracker

#: A module's attributes, or a container among them.
_Table: TypeAlias = dict[Any, object] | list[object] | set[object]
_Items: TypeAlias = dict[object, object]
_ABSENT = object()
_CARRIED = Mixed("a tensor with an earlier batch's rows is kept on the module", None)


def _items(table: _Table) -> _Items:
    if isinstance(table, dict):
        return dict(table)
    return dict(enumerate(table)) if isinstance(table, list) else {item: item for item in table}


def _fill(table: _Table, items: _Items) -> None:
    table.clear()
    if isinstance(table, list):
        table.extend(items.values())
    else:
        table.update(items)


def _contents(tables: Sequence[_Table]) -> list[object]:
    filled = [t.values() if isinstance(t, dict) else t for t in filter(None, tables)]
    return list(itertools.chain.from_iterable(filled))


def _are_same(left: Collection[object], right: Collection[object]) -> bool:
    return len(left) == len(right) and all(map(operator.is_, left, right))


class ModuleState:
    """With `is_sequential`, changes add up from one microbatch to the next, as they are made."""

    def __init__(self, module: nn.Module, is_sequential: bool) -> None:
        self._is_sequential = is_sequential
        #: Each module's attributes, and the dicts, lists and sets among them.
        self._tables: list[_Table] = []
        self._owners: list[tuple[str, nn.Module]] = []
        for name, layer in module.named_modules():
            inner = [v for v in vars(layer).values() if isinstance(v, dict | list | set)]
            self._tables += [vars(layer), *inner]
            self._owners += [(name, layer)] * (1 + len(inner))
        self._initial = [_items(table) if table else {} for table in self._tables]
        self._contents = _contents(self._tables)
        #: By microbatch: the tables that it has changed, by position.
        self._changed: dict[int, dict[int, _Items]] = {}
        #: The tensors that are written in place, with their values before the step.
        self._before: dict[Hashable, tuple[Tensor, Tensor]] = {}
        self._written: dict[int, dict[Hashable, Any]] = {}
        self._tensors: dict[Hashable, Tensor] | None = None

    def before_write(self, index: int, key: Hashable) -> bool:
        """Whether the storage is the module's, and so will be put back."""
        if self._tensors is None:
            self._tensors = {storage_key(t): t for t in self._contents if torch.is_tensor(t)}
        if self._is_sequential or key not in self._tensors:
            return False
        if key not in self._before:
            self._before[key] = self._tensors[key], self._tensors[key].detach().clone()
        self._written.setdefault(index, {}).setdefault(key, None)
        return True

    @contextlib.contextmanager
    def private_to(self, index: int) -> Iterator[None]:
        """The module is that microbatch's within the block."""
        changed, written = self._changed.setdefault(index, {}), self._written.setdefault(index, {})
        if self._is_sequential:
            yield from self._sequentially(changed)
            return
        for at, items in changed.items():
            _fill(self._tables[at], items)
        for key, value in written.items():
            self._before[key][0].data.copy_(value)
        try:
            yield
        finally:
            changed.clear()
            for at in self._differing():
                changed[at] = _items(self._tables[at])
                _fill(self._tables[at], self._initial[at])
            for key in written:
                tensor, before = self._before[key]
                written[key] = tensor.detach().clone()
                tensor.data.copy_(before)

    def _sequentially(self, changed: dict[int, _Items]) -> Iterator[None]:
        """Only the tensors that it has put on a module itself come back to a microbatch."""
        for at, items in changed.items():
            self._tables[at].update(items)  # type: ignore[union-attr]  # They are all attributes.
            self._initial[at].update(items)
        if changed:
            self._contents = _contents(self._tables)
        yield
        for at in self._differing():
            now, before = _items(self._tables[at]), self._initial[at]
            if self._tables[at] is vars(self._owners[at][1]):
                new = [k for k, v in now.items() if v is not before.get(k) and torch.is_tensor(v)]
                changed.setdefault(at, {}).update((key, now[key]) for key in new)
            self._initial[at], self._contents = now, _contents(self._tables)

    def _differing(self) -> list[int]:
        if _are_same(_contents(self._tables), self._contents):
            return []
        pairs = enumerate(zip(self._tables, self._initial, strict=True))
        return [
            at
            for at, (table, items) in pairs
            if (table or items) and not _are_same(_items(table).values(), items.values())
        ]

    def finish(self, index: int, tracker: MicrobatchTracker) -> None:
        """Turn what a microbatch leaves into its part of what the whole batch would leave."""
        if self._is_sequential:
            self._changed.pop(index, None)
            return
        for at, items in self._changed[index].items():
            name, layer = self._owners[at]
            for key, value in items.items():
                if value is not self._initial[at].get(key, _ABSENT):
                    what = f"the attribute {key!r}" if isinstance(key, str) else "an attribute"
                    what += f" of {name or 'the module'}"
                    self._check_parameters(value, what)
                    items[key] = _as_parts(value, layer, key, tracker, what)
        for key, value in (written := self._written[index]).items():
            tensor = self._before[key][0]
            found = tracker.dependence(tensor)
            if isinstance(found, Rows):
                found = Mixed("forward writes rows of the batch into it", None)
            tracker.add(value, found)
            written[key] = _detached(part_of(value, tracker, "a buffer of the module"))

    def _check_parameters(self, value: object, what: str) -> None:
        found = value.parameters() if isinstance(value, nn.Module) else [value]
        added = {id(each) for each in found if isinstance(each, nn.Parameter)}
        if added and not added <= set(map(id, self._contents)):
            raise RuntimeError(
                f"forward sets {what} to a new layer or parameter, so every microbatch would train "
                "its own. Make it before the first step."
            )

    def commit(self, shares: Sequence[float]) -> None:
        """`shares` are the microbatches' fractions of the batch."""
        if self._is_sequential:
            return
        for at in dict.fromkeys(at for changed in self._changed.values() for at in changed):
            each = [self._changed[index].get(at, self._initial[at]) for index in range(len(shares))]
            last = next(items for items in reversed(each) if items is not self._initial[at])
            name = self._owners[at][0] or "the module"
            items = {}
            for key, value in last.items():
                values = [own.get(key, value) for own in each]
                items[key] = _joined(values, shares, f"the attribute {key!r} of {name}")
            _fill(self._tables[at], items)
        for key, (tensor, before) in self._before.items():
            written = [self._written[index].get(key) for index in range(len(shares))]
            unchanged = MicrobatchPart(before, before.dtype, next(filter(None, written)).place)
            parts = [part or unchanged for part in written]
            tensor.data.copy_(joined(parts, shares, "a buffer of the module"))


def _detached(part: MicrobatchPart) -> MicrobatchPart:
    if not part.is_shared:
        part.tensor = part.tensor.detach()
    return part


def _as_parts(
    value: object, layer: nn.Module, key: object, tracker: MicrobatchTracker, what: str
) -> object:
    def one(item: object) -> object:
        if isinstance(item, nn.Parameter):
            return item
        if isinstance(item, Tensor):
            return _detached(part_of(item, tracker, what))
        if isinstance(item, TrackedSize) and item.whole is not None:
            return item.whole
        if isinstance(item, TrackedSize) or tracker.reads.may_be_kept(layer, key, item):
            raise Mixed("it may be a number read from a microbatch", None).error(what)
        return item

    return _torch.tree_map(one, value)


def _joined(values: Sequence[object], shares: Sequence[float], what: str) -> object:
    flat = [_torch.tree_flatten(value) for value in values]
    alike = [items for items, structure in flat if structure == flat[-1][1]]
    if all(value is values[-1] for value in values) and not isinstance(values[-1], MicrobatchPart):
        return values[-1]
    results = []
    for items in zip(*alike, strict=True):
        parts = [item for item in items if isinstance(item, MicrobatchPart)]
        is_number = all(isinstance(item, int | float) for item in items)
        is_uneven = len(parts) < len(values) and not all(part.is_shared for part in parts)
        if is_uneven or (is_number and len({repr(item) for item in items}) > 1):
            raise Mixed("the microbatches leave different values there", None).error(what)
        results.append(joined(parts, shares, what) if parts else items[-1])
        if any(part.rows for part in parts):
            carried_over[results[-1]] = _CARRIED
    return _torch.tree_unflatten(results, flat[-1][1])
