"""The bookkeeping of CUDA graphs, against a stand-in that has its addresses built in too."""

from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from regent._ir.specs import Spec
from regent._torch import DispatchMode
from regent._worker.cuda_graphs import Graphed


class Graph(DispatchMode):
    def capture_begin(self, pool, capture_error_mode):
        self.calls = []
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append((op, args, op(*args)))
        return self.calls[-1][2]

    def replay(self):
        for op, args, result in self.calls:
            result.copy_(op(*args))


@pytest.fixture
def cuda():
    with mock.patch("regent._worker.cuda_graphs.device_module") as stand_in:
        stand_in.CUDAGraph.side_effect = Graph
        yield stand_in


def product(x, weight):
    return (x * weight,)


def graphed():
    return Graphed(product, [Spec.of(torch.empty(2, 3))], resident=[1], pool=mock.Mock())


def test_one_graph_serves_new_inputs_and_spares_earlier_results(cuda):
    function, weight = graphed(), torch.zeros(3)
    rows = [torch.randn(5)[2:].expand(2, 3) for _ in range(3)]
    results = [function(x, weight.add_(1))[0] for x in rows]

    assert_close(results, [x * scale for scale, x in enumerate(rows, 1)])
    assert cuda.CUDAGraph.call_count == 1


def test_a_resident_input_that_moves_is_copied_from_then_on(cuda):
    function, x, weights = graphed(), torch.ones(2, 3), torch.randn(4, 3)

    assert_close([function(x, weight)[0][0] for weight in weights], list(weights))
    assert cuda.CUDAGraph.call_count == 2


@pytest.mark.parametrize("resident", [[], [0]])
def test_each_call_writes_once(cuda, resident):
    def accumulate(total, x):
        total.add_(x)
        return ()

    function, memory = Graphed(accumulate, [], resident, mock.Mock(), written=[0]), torch.zeros(4)
    for _ in range(3):
        function(memory[::2], torch.ones(2))
    assert memory.tolist() == [3, 0, 3, 0]
