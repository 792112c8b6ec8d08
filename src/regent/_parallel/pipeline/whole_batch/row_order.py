"""Follow the order of the rows through sorts, and through the indices that undo them.

Expert routing sorts tokens, works on each, and puts them back. A microbatch sorts its own alone, so
only tensors in one order may meet, and only a position in that order may pick a row.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from regent._parallel.pipeline.whole_batch.dependence import (
    ANY,
    BATCH,
    MASK_DTYPES,
    Dependence,
    Mixed,
    OperatorCall,
    RowOrder,
    Rows,
    TrackedOperand,
    from_end,
    mixed,
)

_POSITION_AS_VALUE = "a row's position is used as a value"
_INDICES = ("index", "indices")
_READS = {"index", "_unsafe_index", "index_select", "gather"}
_INDEXING = {
    *("index_put", "_index_put_impl", "index_add", "index_copy", "index_fill", "index_reduce"),
    *("scatter", "scatter_add", "scatter_reduce"),
    *_READS,
}


def orders_of(call: OperatorCall, key: Hashable, result: Dependence) -> list[RowOrder] | Mixed:
    """The order of each output, the last standing for the rest. `key` names the first operand."""
    if call.schema.pointwise and call.rows > 1:
        # Its operands may repeat the rows differently, as flattened [2, n] and [n, 2] do.
        each = [o.dependence for o in call.operands if o.order.rows is BATCH]
        rows = [r.dims for r in each if isinstance(r, Rows) and not r.selection]
        dims = {found[0] for found in rows if len(found) == 1}
        if len(dims) > len({at for at, _ in dims}):
            return _disordered("an operator")
    orders, output = _orders(call, key, result), call.outputs[0]
    holds_positions = not isinstance(orders, Mixed) and orders[0].into
    if holds_positions and output is not None and output.is_floating_point():
        return mixed(_POSITION_AS_VALUE)
    return orders


def _orders(call: OperatorCall, key: Hashable, result: Dependence) -> list[RowOrder] | Mixed:
    schema, named, operands, *_ = call
    name, first = schema.functional_name, operands[0]
    rows = [each for each in operands if isinstance(each.dependence, Rows) and each.name != "offs"]
    if schema.ignores_values or not rows:
        return [RowOrder(ANY)]
    if name == "sort" and _is_along(first, named.get("dim", -1)):
        own, into = first.order  # Sorting a permutation inverts it.
        new = (key, named.get("descending", False)) if into in (None, ANY) else into
        return [RowOrder(new), RowOrder(new, own)]
    if name == "nonzero":
        return [RowOrder(first.order.rows, first.order.rows)]
    if name in _INDEXING and isinstance(result, Rows) and (index := _row_index(call)):
        return _indexed(name, first, index, [each for each in rows if each is not first])
    if name == "embedding" and rows[-1].order.into is ANY:
        return mixed(_POSITION_AS_VALUE)
    found = _common(name, rows)
    if isinstance(found, Mixed):
        return found
    held = [each.order.into for each in rows if each.order.into and each.name not in _INDICES]
    return [RowOrder(found, found if held[:1] == [ANY] else next(iter(held), None))]


def _is_along(operand: TrackedOperand, dim: int) -> bool:
    rows = operand.dependence
    return isinstance(rows, Rows) and rows.lie_along(from_end(dim, operand.tensor))


def _row_index(call: OperatorCall) -> TrackedOperand | None:
    """The integer index that picks rows, or that places them in a tensor which has none."""
    named, operands, base = call.named, call.operands, call.operands[0]
    if "indices" not in named:
        index = next(each for each in operands if each.name == "index")
        is_placed = base.dependence is None and _is_along(index, named["dim"])
        return index if _is_along(base, named["dim"]) or is_placed else None
    dim = 0
    for tensor in named["indices"]:
        is_mask = tensor is not None and tensor.dtype in MASK_DTYPES
        if tensor is not None and not is_mask and _is_along(base, dim):
            return next(each for each in reversed(operands) if each.tensor is tensor)
        dim += tensor.dim() if is_mask else 1
    given = [each for each in operands if each.name == "indices" and each.dependence]
    if base.dependence or any(each.tensor.dtype in MASK_DTYPES for each in given):
        return None
    return max(given, key=lambda each: each.order.into is not None, default=None)


def _indexed(
    name: str, base: TrackedOperand, index: TrackedOperand, others: Sequence[TrackedOperand]
) -> list[RowOrder] | Mixed:
    own = _common(name, others)
    if isinstance(own, Mixed):
        return own
    if name in _READS and base.dependence is None:  # A table is looked up.
        return mixed(_POSITION_AS_VALUE) if index.order.into is ANY else [RowOrder(own)]
    if index.order.into is None:
        return mixed(f"{name} has an index of the rows that is not made of their positions")
    into = own if index.order.into is ANY else index.order.into
    if name in _READS and into is ANY:
        own = into = base.order.rows
    if base.dependence and base.order.rows not in (ANY, into) and into is not ANY:
        return _disordered(name)
    # The positions that `arange` gives are in the order of whatever they are used with.
    source = base if name in _READS else others[-1]
    held = None if source.name in _INDICES else source.order.into
    if name in _READS:
        return [RowOrder(own, into if held is ANY else held)]
    return [RowOrder(base.order.rows if into is ANY else into, own if held is ANY else held)]


def _common(name: str, operands: Sequence[TrackedOperand]) -> Hashable:
    """The order that they share, or a `Mixed`."""
    orders = {each.order.rows for each in operands} - {ANY}
    return _disordered(name) if len(orders) > 1 else next(iter(orders), ANY)


def _disordered(name: str) -> Mixed:
    return mixed(f"{name} pairs rows that are in different orders")
