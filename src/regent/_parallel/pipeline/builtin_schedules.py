"""The built-in schedules. Each gives one rank's row from the rank's stages."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable

from regent._parallel.pipeline.actions import Action, Kind, merged


def even_ranges(total: int, parts: int) -> list[range]:
    """`range(total)` cut into `parts` whose lengths differ by at most one, longest first."""
    size, longer = divmod(total, parts)
    starts = [part * size + min(part, longer) for part in range(parts + 1)]
    return list(itertools.starmap(range, itertools.pairwise(starts)))


def gpipe(own: range, microbatches: int) -> list[Action]:
    """All forwards, then all backwards."""
    forwards, backwards = _passes(own, [range(microbatches)])
    return forwards + backwards


def one_forward_one_backward(own: range, microbatches: int) -> list[Action]:
    """Just enough forwards to fill the pipeline, then a backward for each further forward."""
    if own.stop != own.step:
        raise ValueError(
            f"'1f1b' runs one stage on each rank, and there are {own.stop} stages for {own.step} "
            "ranks. Use 'interleaved'."
        )
    return interleaved(own, microbatches)


def interleaved(own: range, microbatches: int) -> list[Action]:
    """1F1B in which groups of microbatches visit each of a rank's stages in turn."""
    rank, ranks = own.start, own.step
    groups = even_ranges(microbatches, max(1, microbatches // ranks))
    forwards, backwards = _passes(own, groups)
    downstream = ranks - 1 - rank
    ahead = downstream if len(own) == 1 else 2 * downstream + (len(own) - 1) * len(groups[0])
    steady = list(zip(forwards[ahead:], backwards, strict=False))
    return [*forwards[:ahead], *itertools.chain(*steady), *backwards[len(steady) :]]


def zero_bubble(own: range, microbatches: int) -> list[Action]:
    """`interleaved`, with rank r putting off r weight backwards to fill the last idle slots.

    With one stage a rank, no rank holds more microbatches than 1F1B's first does.
    """
    row: list[Action] = []
    waiting: deque[Action] = deque()
    for action in interleaved(own, microbatches):
        if action.kind is Kind.FORWARD:
            row.append(action)
            continue
        row.append(action.to(Kind.INPUT_BACKWARD))
        waiting.append(action.to(Kind.WEIGHT_BACKWARD))
        if len(waiting) > own.start:
            row.append(waiting.popleft())
    return merged([*row, *waiting]) if len(own) == 1 else [*row, *waiting]


def _passes(own: range, groups: list[range]) -> tuple[list[Action], list[Action]]:
    return (
        [Action(s, Kind.FORWARD, m) for group in groups for s in own for m in group],
        [Action(s, Kind.BACKWARD, m) for group in groups for s in reversed(own) for m in group],
    )


#: Each takes ``range(rank, stages, ranks)`` and the number of microbatches.
BY_NAME: dict[str, Callable[[range, int], list[Action]]] = {
    "gpipe": gpipe,
    "1f1b": one_forward_one_backward,
    "interleaved": interleaved,
    "zero_bubble": zero_bubble,
}
