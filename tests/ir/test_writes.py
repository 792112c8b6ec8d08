import pytest
import torch
import torch.nn.functional as F

from regent._ir.writes import WriteWatcher


@pytest.mark.parametrize(
    ("function", "written"),
    [
        pytest.param(lambda a, b: a + b, (), id="reads"),
        pytest.param(lambda a, b: a.unsqueeze_(0), (), id="metadata only"),
        pytest.param(lambda a, b: b[1:].zero_(), (1,), id="through a view"),
        pytest.param(lambda a, b: a.data.add_(b), (0,), id="through .data"),
        pytest.param(lambda a, b: torch.neg(a, out=b), (1,), id="out="),
        pytest.param(
            lambda a, b: F.batch_norm(torch.eye(3), a, b, training=True), (0, 1), id="batch norm"
        ),
    ],
)
def test_the_watcher_names_the_written_operands(function, written):
    operands = [torch.ones(3), torch.ones(3)]
    with WriteWatcher(operands) as watcher:
        function(*operands)
    assert watcher.written == written
