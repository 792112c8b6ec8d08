"""Check a per-rank computation's gradients against what ``to_local`` was told.

Operators are checked as they run, but a custom Function or a write under ``no_grad`` can change
a type unseen. So where a computation ends, its graph is followed back to where it began.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

from regent._base.errors import RegentError
from regent._base.source import Site, user_line
from regent._rules.types import I, R, Types, V
from regent._tensor.places import Place
from regent._tensor.tensor import RemoteTensor, needs_grad


class Origin(NamedTuple):
    """One differentiable call of ``to_local``."""

    place: Place
    types: Types
    #: The axes along which the pieces are terms of a sum.
    terms: list[int]
    site: Site

    def refuse(self, problem: str) -> NoReturn:
        raise RegentError(f"{problem}\n  The pieces were taken at {user_line(self.site)}")

    def check_gradient(self, types: Types) -> None:
        """Where the whole gradient is read from any one rank, the ranks have to agree."""
        for axis, name in enumerate(self.place.grid.names):
            if types[axis] is V and axis in self.terms:
                self.refuse(
                    f"terms of a sum over {name!r} must be used linearly, and alike on every rank, "
                    f"and their gradients may differ. Finish the sum first: to_local({name}=R)."
                )
            if types[axis] is V and self.types[axis] is I:
                self.refuse(
                    f"the gradients of a tensor that is I over {name!r} may differ between ranks. "
                    f"To have them summed, use to_local({name}=R)."
                )


#: By autograd node. While it is empty no graph is walked.
by_node: weakref.WeakKeyDictionary[Any, Origin] = weakref.WeakKeyDictionary()


def _origins(tensor: RemoteTensor) -> Iterator[Origin]:
    frontier: list[Any] = [tensor.grad_fn] if by_node and needs_grad(tensor) else []
    seen = {None, *frontier}
    for node in frontier:
        if hasattr(node, "__dict__") and node in by_node:  # Built-in nodes have no weak references.
            yield by_node[node]
        elif node is not None:
            earlier = {parent for parent, _ in node.next_functions} - seen
            seen |= earlier
            frontier += earlier


def _invariant_axes(place: Place, types: Types) -> set[str]:
    return {name for name, kind in zip(place.grid.names, types, strict=True) if kind is I}


def check_result(tensor: RemoteTensor, is_loss: bool = False) -> None:
    """A whole gradient must go back to I, and a term of one to anything else."""
    state = tensor._handle.cell.state
    grid, invariant = state.place.grid, _invariant_axes(state.place, state.types)
    for origin in _origins(tensor):
        for name in sorted(invariant ^ _invariant_axes(origin.place, origin.types)):
            origin.refuse(
                f"this result and a tensor that it depends on must both be I over {name!r}, or "
                f"neither, or the gradient would be scaled. Use to_local({name}=R) throughout."
            )
        for name, size, kind in zip(grid.names, grid.shape, state.types, strict=True):
            if is_loss and kind is R and size > 1:
                origin.refuse(
                    f"this loss is R over {name!r}, so its gradient would be counted {size} "
                    "times. Make it global first: regent.from_local(loss).backward()."
                )
