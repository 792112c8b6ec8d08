"""Single operators on shapes that no cache of plans has seen."""

import itertools

import torch

from benchmarks.workloads.timing import timed

_MATRICES, _BLOCK = ((None, 8), (8, 8)), (None, 6, 4)
#: The call, whether it has to communicate, its operands' shapes, and for each operand the
#: dimension that each mesh axis splits. A size of None is new in every call.
MISSES = {
    "mm": (torch.mm, False, _MATRICES, [(0, 1, None), (None, 0, 1)]),
    "mm, redistributing": (torch.mm, True, _MATRICES, [(0, 1, 1), (1, 1, 0)]),
    "add": (torch.add, False, [_BLOCK] * 2, [(0, 1, 2), (0, 1, 2)]),
    "add, redistributing": (torch.add, True, [_BLOCK] * 2, [(0, 1, 2), (1, 2, 0)]),
    "view": (lambda a: a.view(-1, 6, 2, 2), False, [_BLOCK], [(0, 1, 2)]),
    "view, redistributing": (lambda a: a.view(-1, 8, 3), True, [_BLOCK], [(0, 1, 2)]),
}
_new_sizes = itertools.count(8, 4)


def _miss(engine, call, communicates, shapes, splits):
    size = next(_new_sizes)
    wholes = [torch.randint(9, [n or size for n in shape]).float() for shape in shapes]
    placed = [engine.place(whole, dims) for whole, dims in zip(wholes, splits, strict=True)]
    with engine.missing(communicates):
        figures, result = timed(lambda: call(*placed), 1)
    engine.check(result, call(*wholes))
    return figures["wall"]


def plan_miss(engine, count, case):
    """The mean time that a call takes to return, on shapes that were never seen before."""
    return {"wall": sum(_miss(engine, *MISSES[case]) for _ in range(count)) / count}
