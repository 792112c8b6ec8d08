"""A drawing says truly who holds what, and is shown once."""

import re
import sys
import textwrap
from xml.etree import ElementTree

import pytest
import torch

import regent
from regent import P, S
from regent._common.grid import Grid
from regent._ir.layout import Sharding
from regent._sharding.placements import place
from regent._verify.visualize import Drawing, _notes, _tables


def drawn(mesh, shape, **placements):
    return regent.visualize(regent.distribute(torch.zeros(shape), mesh, **placements))


def cells(drawing):
    tables = ElementTree.fromstring(drawing._repr_html_()).iter("table")
    return [[[cell.text or "" for cell in row] for row in t.iter("tr")] for t in tables]


def test_uneven_and_strided_pieces_as_text(threads):
    assert (
        repr(drawn(threads, (5, 6), dp=S(0), tp=S(1, groups=2)))
        == textwrap.dedent(r"""
        float32[5{dp}, (2 3{tp})] on Mesh(dp=2, tp=2)
        dim 0 \ dim 1      0:2         2:3         3:5         5:6
                      +-----------+-----------+-----------+-----------+
                  0:3 | dp=0 tp=0 | dp=0 tp=1 | dp=0 tp=0 | dp=0 tp=1 |
                      +-----------+-----------+-----------+-----------+
                  3:5 | dp=1 tp=0 | dp=1 tp=1 | dp=1 tp=0 | dp=1 tp=1 |
                      +-----------+-----------+-----------+-----------+
    """).strip()
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda x, mesh: regent.distribute(x[:7], mesh, tp=S(0), dp=S(0)),
        lambda x, mesh: regent.distribute(x[:12], mesh, dp=S(0, groups=2), tp=S(0, groups=2)),
        lambda x, mesh: regent.distribute(x.view(3, 5), mesh, dp=S(0), tp=S(1)).flatten(),
    ],
)
def test_each_cell_names_the_rank_that_has_those_elements(threads, make):
    tensor = make(torch.arange(15), threads)
    ((_, *rows),) = cells(regent.visualize(tensor))
    claimed = {f"dp={dp} tp={tp}": [] for dp in range(2) for tp in range(2)}
    for span, holder in rows:
        claimed[holder] += range(*map(int, span.split(":")))
    assert [*claimed.values()] == [p.tolist() for p in regent.fetch_shards(tensor).result()]


def test_copies_terms_and_idle_ranks_are_explained(threads):
    assert repr(drawn(threads, (1, 4), dp=S(0))).endswith(
        "Replicated over tp: the ranks hold copies.\nEmpty on dp=1."
    )
    scalar = drawn(threads, (), dp=P)
    assert "Partial over dp" in repr(scalar)
    assert cells(scalar) == [[["", ""], ["", "all ranks"]]]
    assert repr(drawn(threads, (0, 4), tp=S(1))).endswith("no elements.")
    assert re.search(
        r"(?s)^per-rank int64.*Varies over tp", repr(regent.visualize(threads.rank("tp")))
    )
    with pytest.raises(TypeError, match="distribute"):
        regent.visualize(torch.ones(2))


def test_the_split_dimensions_are_the_ones_drawn_and_nothing_is_fetched(threads):
    tensor = regent.distribute(torch.zeros(2, 3, 2, 4), threads, dp=S(1), tp=S(3))
    before = threads.stats()["round_trips"]
    assert cells(regent.visualize(tensor))[0][0] == ["dim 1 \\ dim 3", "0:2", "2:4"]
    assert threads.stats()["round_trips"] == before


def test_a_large_mesh_stays_readable():
    grid = Grid.counting_from(0, {"pp": 16, "dp": 64, "tp": 8})
    start = Sharding.replicated(grid.shape, (32, 4096, 3 << 20))
    sharding = place(start, grid.names, {"pp": S(0), "dp": S(1), "tp": S(2, groups=1 << 16)})
    drawing = Drawing("", _tables(sharding, grid), _notes(sharding, grid, ()))
    lines = repr(drawing).splitlines()
    assert len(lines) < 90
    assert max(map(len, lines)) <= 100
    assert cells(drawing)[-1][-1][-1] == "pp=15 dp=63 tp=7"
    assert lines[-1] == "Only 4 of the tables are drawn."


def test_axis_names_stay_text(threads):
    name = "<b>&amp;"
    drawing = drawn(threads.rename(dp=name, tp="<i>"), (2,), **{name: S(0)})
    assert {node.tag for node in ElementTree.fromstring(drawing._repr_html_()).iter()} == {
        *("div", "table", "tr", "td")
    }
    assert cells(drawing)[0][1] == ["0:1", f"{name}=0"]


def test_a_script_and_a_prompt_show_it_once(threads, capsys):
    scope = {"regent": regent, "t": regent.distribute(torch.ones(2), threads)}
    for code, mode, times in [
        ("regent.visualize(t)", "exec", 1),
        ("for _ in range(40): regent.visualize(t)", "exec", 40),
        ("print(regent.visualize(t))", "exec", 1),
        ("kept = regent.visualize(t)", "exec", 0),
        ("regent.visualize(t)", "single", 1),
    ]:
        exec(compile(code, "script", mode), scope)
        assert capsys.readouterr().out.count("all ranks") == times, code


def test_a_notebook_shows_it_once(threads):
    from IPython.core.interactiveshell import InteractiveShell
    from IPython.utils.capture import capture_output
    from traitlets.config import Config

    main = sys.modules["__main__"]
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    try:
        shell.user_ns.update(regent=regent, t=regent.distribute(torch.ones(2), threads))
        with capture_output() as last:
            result = shell.run_cell("regent.visualize(t)").result
        assert (last.stdout.count("all ranks"), last.outputs) == (1, [])
        assert "<table" in shell.display_formatter.format(result)[0]["text/html"]
        with capture_output() as midway:
            shell.run_cell("regent.visualize(t)\nx = 1").raise_error()
        assert midway.stdout == ""
        assert [o.data["text/html"].count("all ranks") for o in midway.outputs] == [1]
    finally:
        InteractiveShell.clear_instance()
        sys.modules["__main__"] = main
