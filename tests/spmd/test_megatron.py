"""Each row of the porting guide's table does what it says, forward and backward."""

import re

import pytest
import torch

import regent
from regent import spmd
from tests.markdown import ROOT

PAGE = (ROOT / "docs/guide/megatron.md").read_text(encoding="utf-8")
ROWS = re.findall(r'^\| [^|]+ \| `(\w+\(x, "tp", src=(\S+),.*\))` \| (.+) \| (.+) \|$', PAGE, re.M)


def expected(step, values, rank):
    """What `rank` has after a step such as ``all-gather last`` on the ranks' `values`."""
    name, _, end = step.partition(" ")
    dim = 0 if end == "first" else -1
    return {
        "nothing": values[rank],
        "all-reduce": sum(values),
        "split": values[rank].chunk(2, dim)[rank],
        "all-gather": torch.cat(values, dim),
        "reduce-scatter": sum(values).chunk(2, dim)[rank],
        "all-to-all": torch.cat([value.chunk(2, dim)[rank] for value in values], dim),
    }[name]


def test_the_table_has_all_of_its_rows():
    assert len(ROWS) == 11


@pytest.mark.parametrize(("call", "src", "forward", "backward"), ROWS, ids=[r[0] for r in ROWS])
def test_a_row_communicates_as_it_says(threads, call, src, forward, backward):
    names = {name: getattr(spmd, name) for name in dir(spmd)}

    def drawn(shape, kind):
        if kind in (spmd.R, spmd.I):
            return spmd.assert_type(torch.randn(shape), kind)
        with regent.random.per_rank():
            return spmd.assert_type(torch.randn(shape), {"tp": kind})

    with threads.slice(dp=0).activate(), spmd.typecheck(local=False):
        x = drawn((4, 8), eval(src, names)).requires_grad_()
        y = eval(call, names | {"x": x})
        seed = drawn(y.shape, spmd.get_axis_local_type(y, "tp").backward_type())
        y.backward(seed)
    xs, ys, seeds, gradients = zip(*regent.fetch_shards([x, y, seed, x.grad]).result(), strict=True)
    for rank in range(2):
        torch.testing.assert_close(ys[rank], expected(forward, xs, rank))
        torch.testing.assert_close(gradients[rank], expected(backward, seeds, rank))
