"""A report as text, as a trace, as a graph, and as a page in a real browser."""

import html
import json
import re

import pytest
import torch

import regent
from regent import R, S, Simulator
from tests.browser import rendered

NAME = '</script><b id=bold>"&amp;\\N{{report}}\x1b[2J'


@pytest.fixture(scope="module")
def simulator():
    with Simulator(timings={"sin": 1.0, "cos": 3.0}) as simulator:
        mesh = regent.proc_mesh(**{"größe": 2})
    with mesh.activate(global_view=True):
        x = regent.distribute(torch.ones(1000), mesh, **{"größe": S(0)})
        simulator.step()
        with simulator.set_meta(NAME):
            y = x.sin().cos()
        y.redistribute(**{"größe": R})
    with mesh.activate():
        regent.remote(print, propagate="inspect")()
    simulator.step()
    return simulator


@pytest.fixture
def report(simulator):
    report = simulator.report()
    report.hardware, report.capacity = NAME, 1000
    report.ranks[0].name += NAME
    return report


def test_the_table_has_every_part(report):
    text = str(report)
    assert re.search(r"Step time +4 s \(the last of 2\)", text)
    assert "of 1 kB: DOES NOT FIT" in text and "größe=0-1" in text and "4 s (100%)" in text
    assert re.search(r"4 kB +1 +all_gather +größe +test_reports.py:\d+ +y.redistribute", text)
    assert re.search(r"\nprint +1$", text) and "Every rank is idle" not in text
    assert "\x1b" not in text and NAME.replace("\x1b", r"\x1b") in text


def test_the_trace_has_spans_and_memory(report, tmp_path):
    report.save_trace(file := tmp_path / "trace.json")
    events = json.loads(file.read_bytes())["traceEvents"]
    (cos,) = (event for event in events if event["name"] == "cos")
    assert (cos["ts"], cos["dur"]) == pytest.approx((1e6, 3e6), rel=1e-3)
    assert cos["args"]["label"] == NAME
    assert max(sum(e["args"].values()) for e in events if e["ph"] == "C") > 4000


def test_the_graph_follows_the_data_and_quotes_labels(simulator, tmp_path):
    simulator.save_graph(file := tmp_path / "step.dot")
    dot = file.read_text(encoding="utf-8")
    sin, cos = (re.search(rf'(n\d+) \[label="{name}\\n', dot)[1] for name in ("sin", "cos"))
    assert f"{sin} -> {cos};" in dot and f"{cos} -> " in dot
    assert r'label="</script><b id=bold>\"&amp;amp;\\N{{report}}\\x1b[2J";' in dot


def test_a_report_of_nothing_renders(tmp_path):
    report = Simulator().report()
    report.save_html(tmp_path / "page.html")
    report.save_trace(tmp_path / "trace.json")
    assert "fits" in str(report)


#: Uses the page as a person would, and leaves what it saw in the title.
VISIT = """<script>
const canvas = $("timeline"), box = canvas.getBoundingClientRect();
function point(type, share) {
  const where = {clientX: box.left + LEFT + share * span(), clientY: box.top + AXIS + 8};
  canvas.dispatchEvent(new PointerEvent(type, where));
  return $("tip").textContent;
}
const pixel = (id, y) => [...$(id).getContext("2d").getImageData(LEFT + 99, y, 1, 1).data];
const seen = {colours: [pixel("timeline", AXIS + 1), pixel("memory", AXIS + PLOT - 3)]};
seen.whole = point("pointermove", 0.5);
point("dblclick", 0.01);
seen.zoomed = point("pointermove", 0.5);
seen.hardware = document.querySelector("#headlines b").textContent;
seen.ranks = document.querySelector("td").textContent;
seen.range = [report.start, report.end];
seen.legend = $("kinds").textContent;
seen.hasMarkup = Boolean($("bold"));
document.title = JSON.stringify(seen);
</script>"""


def test_the_page_draws_zooms_and_keeps_names_as_text(report, tmp_path):
    spans = report.ranks[0].spans
    spans.append(spans[0]._replace(track="early", start=report.step_start - 1e-3, seconds=1e-3))
    report.save_html(page := tmp_path / "page.html")
    text = page.read_text(encoding="utf-8")
    assert not re.search(r"https?:|src=|href=", text)
    page.write_text(text + VISIT, encoding="utf-8")
    dom = rendered(page.as_uri(), tmp_path / "profile")
    seen = json.loads(html.unescape(re.search("<title>(.*?)</title>", dom)[1]))
    assert seen["colours"] == [[0x3B, 0x7D, 0xC4, 255], [0x9C, 0xC7, 0xEE, 255]]
    assert seen["whole"].startswith(f"cos: 3 s of compute\n{NAME}\ntest_reports.py:")
    assert seen["zoomed"].startswith("sin: 1 s")
    assert (seen["hardware"], seen["ranks"]) == (f"2 x {NAME}", f"größe=0-1{NAME}")
    assert not seen["hasMarkup"]
    assert seen["range"] == [-1000, round(report.step_seconds * 1e6, 3)]
    assert "previous step" in seen["legend"]
