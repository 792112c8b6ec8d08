"""The order in which autograd runs a graph's nodes.

Of the nodes whose gradients are complete, the engine takes the one with the highest sequence
number. So that order can be predicted, and changed by renumbering.
"""

from __future__ import annotations

import contextlib
import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from torch.autograd.graph import Node

from regent._torch import node_number, set_node_number

#: Sequence numbers stay below this, which leaves the bits above for a priority.
_NUMBERS = 1 << 40


class AutogradSubgraph:
    """The nodes between some roots and some targets, which are nodes too."""

    def __init__(self, roots: Sequence[Node], targets: Sequence[Node]) -> None:
        self._roots, self._targets = list(dict.fromkeys(roots)), targets
        #: For each node that the roots reach, those that pass it a gradient, once for each edge.
        self._senders: dict[Node, list[Node]] = defaultdict(list, {root: [] for root in roots})
        frontier = list(self._roots)
        for node in frontier:
            for receiver in _receivers(node):
                if receiver not in self._senders:
                    frontier.append(receiver)
                self._senders[receiver].append(node)
        #: For each node that a target needs, the position of the first that does.
        self.stages: dict[Node, int] = {}
        for stage, target in enumerate(targets):
            needed = [target] if target in self._senders else []
            for node in needed:
                if node not in self.stages:
                    self.stages[node] = stage
                    needed += self._senders[node]

    def goes_on_from(self, node: Node) -> bool:
        return any(receiver in self.stages for receiver in _receivers(node))

    def forks(self) -> list[Node]:
        """The nodes that pass on more than one gradient that is needed."""
        return [n for n in self.stages if sum(r in self.stages for r in _receivers(n)) > 1]

    def by_readiness(self) -> list[int]:
        """The targets' positions, as an ordinary backward completes them. Unused ones are last."""
        missing = {node: len(self._senders[node]) for node in self.stages}
        runnable: list[tuple[int, int, Node]] = []
        times: dict[Node, int] = {}
        complete = [root for root in self._roots if missing.get(root) == 0]
        for time in itertools.count():
            for node in complete:
                times[node] = time
                heapq.heappush(runnable, (-node_number(node), len(times), node))
            if not runnable:
                break
            complete = []
            for receiver in filter(missing.__contains__, _receivers(heapq.heappop(runnable)[2])):
                missing[receiver] -= 1
                if not missing[receiver]:
                    complete.append(receiver)
        return sorted(range(len(self._targets)), key=lambda at: times.get(self._targets[at], time))

    @contextlib.contextmanager
    def in_stages(self) -> Iterator[None]:
        """Have the engine finish what one target needs before it starts on the next."""
        stages = {node: stage for node, stage in self.stages.items() if node.next_functions}
        for node, stage in stages.items():
            priority = len(self._targets) - stage
            set_node_number(node, priority * _NUMBERS + node_number(node) % _NUMBERS)
        try:
            yield
        finally:
            for node in stages:
                set_node_number(node, node_number(node) % _NUMBERS)


def _receivers(node: Node) -> list[Node]:
    return [receiver for receiver, _ in node.next_functions if receiver is not None]
