"""The debugger's commands, with no process, terminal or clock."""

import pytest

from regent._actors.debugger.console import ANSWER_SECONDS, GATHER_SECONDS, PROMPT, Console
from regent._actors.debugger.reports import RankInfo, StopReport


class Scene:
    """Some stopped ranks of a dp=2 by tp=2 mesh."""

    def __init__(self, *ranks):
        self._written, self.sent, self.now = [], [], 0.0
        self.console = Console(self._written.append)
        for rank in ranks:
            self.stop(rank)
        self.now += GATHER_SECONDS
        self.prompt = self.console.prompt(self.now)

    def stop(self, rank, output="here\n", actor="trainer", job="job"):
        who = RankInfo(job, rank, 4, {"dp": rank // 2, "tp": rank % 2}, actor)
        report = StopReport(f"{actor}{rank}", who, "step", "train.py:7", output, "(Pdb) ")
        self.console.stopped(report, lambda line: self.sent.append((rank, line)), self.now)

    def output(self):
        self.prompt = self.console.prompt(self.now)
        text = "".join(self._written)
        self._written.clear()
        return text

    def type(self, line):
        self.output()
        self.console.typed(line, self.now)
        return self.output()


def test_a_lone_rank_is_attached_once_its_peers_have_had_time_to_stop():
    scene = Scene()
    scene.stop(2)
    assert (scene.output(), scene.prompt) == ("", None)
    scene.now += GATHER_SECONDS
    assert scene.output().endswith("(trainer at dp=1, tp=0). 'detach' leaves it.\nhere\n")
    assert scene.prompt == "(Pdb 2) "


def test_list_is_in_order_of_rank():
    assert Scene(3, 0).type("list").splitlines() == [
        "    rank  coords      actor    function  location",
        "#2  0     dp=0, tp=0  trainer  step      train.py:7",
        "#1  3     dp=1, tp=1  trainer  step      train.py:7",
    ]


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        ("*", [0, 1, 2, 3]),
        ("0,2", [0, 2]),
        ("1:3", [1, 2]),
        ("::3", [0, 3]),
        ("2:", [2, 3]),
        ("dp=0", [0, 1]),
        ("dp=1,tp=1:", [3]),
        ("tp=0,tp=1,dp=0", [0, 1]),
        ("trainer,1", [1]),
        ("#4", [3]),
    ],
)
def test_cast_reaches_the_ranks_named(ranks, expected):
    scene = Scene(0, 1, 2, 3)
    scene.type(f"cast {ranks} p x, y")
    assert scene.sent == [(rank, "p x, y") for rank in expected]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("p x", "unknown command 'p'"),
        ("attach", "write attach <rank>"),
        ("attach 9", "no stopped rank matches '9'"),
        ("attach *", "matches 2 ranks. Attach one: #1 for rank 0"),
        ("attach -1", "cannot read '-1' as ranks"),
        ("cast 0, n", "cannot read '' as ranks"),
        ("cast ::0 n", "cannot read '::0' as ranks"),
        ("cast pp=0 n", "no stopped rank has a dimension 'pp'"),
        ("cast *", "write cast <ranks> <command>"),
        ("continue 0", "continue takes no argument"),
        ("detach", "no rank is attached"),
    ],
)
def test_a_bad_command_is_explained_and_does_nothing(line, message):
    scene = Scene(0, 1)
    assert message in scene.type(line)
    assert (scene.sent, scene.prompt) == ([], PROMPT)


def test_reattaching_repeats_the_last_output():
    scene = Scene(0, 1)
    scene.type("attach 1")
    scene.type("p x")
    scene.stop(1, "42\n")
    assert scene.output() == "42\n"
    scene.type("detach")
    assert scene.type("attach 1").endswith("\n42\n")


def test_a_rank_that_waits_for_a_peer_gives_the_prompt_back():
    scene = Scene(0, 1)
    scene.type("cast 0 n")
    assert scene.prompt is None
    scene.now += ANSWER_SECONDS
    assert "is still running" in scene.output()
    scene.type("continue")
    scene.stop(0)
    assert scene.sent == [(0, "n"), (1, "continue"), (0, "continue")]


def test_the_death_of_the_attached_rank_detaches():
    scene = Scene(0, 1)
    scene.type("attach 0")
    scene.type("n")
    scene.console.died("trainer0")
    assert "is gone" in scene.output()
    assert scene.prompt == PROMPT
    assert "dp=0, tp=0" not in scene.type("list")


@pytest.mark.parametrize("leave", [lambda c: c.typed("quit", 0), lambda c: c.closing(["job"])])
def test_quitting_or_closing_ignores_the_later_breakpoints_of_that_mesh_only(leave):
    scene = Scene(0, 1)
    leave(scene.console)
    scene.stop(2)
    scene.stop(3, job="another")
    assert scene.sent == [(0, None), (1, None), (2, None)]
