"""Pipeline schedules are data, so these tests need no mesh."""

import itertools
import json
import subprocess
import sys

import pytest

from regent._parallel.pipeline.actions import Kind, prerequisites
from regent._parallel.pipeline.schedule import Schedule

NAMES = ["gpipe", "1f1b", "interleaved", "zero_bubble"]


def test_schedules_need_no_torch():
    code = "import sys, regent._parallel.pipeline.schedule; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("name", NAMES)
def test_every_size_gives_an_order_in_which_nothing_precedes_what_it_needs(name):
    depths = [1] if name == "1f1b" else [1, 2, 3]
    for ranks, depth, microbatches in itertools.product([1, 2, 3, 4], depths, [1, 2, 3, 5, 7, 9]):
        schedule = Schedule.named(name, ranks, microbatches, ranks * depth).with_transfers()
        spans = schedule.simulate().spans
        turn = {span.action: at for at, span in enumerate(spans)}
        assert (schedule.stages, schedule.microbatches) == (ranks * depth, microbatches)
        assert all(turn[need] < at for a, at in turn.items() for need in prerequisites(a, turn))
        assert all(tuple(sorted(row, key=turn.get)) == row for row in schedule.rows)


def test_gpipe_and_1f1b_are_the_textbook_orders():
    assert Schedule.named("gpipe", 2, 2) == Schedule(["0F0 0F1 0B0 0B1", "1F0 1F1 1B0 1B1"])
    rows = ["0F0 0F1 0B0 0F2 0B1 0B2", "1F0 1B0 1F1 1B1 1F2 1B2"]
    assert Schedule.named("1f1b", 2, 3) == Schedule(rows)


def test_bubbles_and_peaks_are_the_known_ones():
    ranks, count = 4, 8
    gpipe, plain, zero = (
        Schedule.named(name, ranks, count).simulate() for name in ("gpipe", "1f1b", "zero_bubble")
    )
    halves = Schedule.named("interleaved", ranks, count, 2 * ranks).simulate(0.5, 0.5, 0.5)
    idle = [timeline.duration - 3 * count for timeline in (gpipe, plain, halves, zero)]
    assert idle == [3 * (ranks - 1), 3 * (ranks - 1), 3 * (ranks - 1) / 2, ranks - 1]
    assert plain.bubble == pytest.approx((ranks - 1) / (count + ranks - 1))
    assert (gpipe.peaks, plain.peaks, zero.peaks) == ([8] * 4, [4, 3, 2, 1], [4] * 4)


def test_sends_and_receives_match_and_stay_off_one_rank():
    schedule = Schedule(["0F0 0B0", "1F0 1I0 1W0"]).with_transfers()
    rows = ["0F0 0SEND_F0 0RECV_B0 0B0", "1RECV_F0 1F0 1I0 1SEND_B0 1W0"]
    assert schedule == Schedule(rows) == schedule.with_transfers()
    alone = Schedule.named("interleaved", 1, 2, stages=3)
    assert alone.with_transfers() == alone


def test_a_transfer_takes_time_between_ranks_only():
    for schedule in (pair := Schedule.named("gpipe", 2, 1), pair.with_transfers()):
        assert schedule.simulate(transfer=5).duration == 6 + 2 * 5
    assert Schedule.named("gpipe", 1, 1, stages=2).simulate(transfer=5).duration == 6


def test_only_adjacent_halves_of_one_backward_merge():
    schedule = Schedule(["0F0 0F1 0F2 0I0 0W0 0I1 0I2 0W1 0W2"])
    assert schedule.merged() == Schedule(["0F0 0F1 0F2 0B0 0I1 0I2 0W1 0W2"])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (["0F0 0X0"], "'0X0' is no action"),
        ([], "at least one action"),
        (["0F0 0B0", ""], "rank 1 has no actions"),
        (["0F0 1F0 1B0 0B0", "1F1"], "1F0 is listed for rank 0, .* stage 1 is on rank 1"),
        (["0F0 0F0 0B0"], "lists 0F0 twice"),
        (["0F0 0F1 0B0"], "lacks 0B1"),
        (["0F1 0B1"], "lacks 0F0, 0B0"),
        (["0F0 0I0"], "lacks 0W0"),
        (["0F0 0B0 0W0"], "0B0 is 0I0 and 0W0 together"),
        (["0F0 0SEND_F0", "1F0"], "lacks 1RECV_F0"),
        (["0F0 0SEND_F0 1RECV_F0 1F0"], "no other rank matches 0SEND_F0, 1RECV_F0"),
        (["0F0 0W0 0I0"], "rank 0 cannot start 0W0 before 0I0"),
        (
            ["0F0 0B0 0F1 0B1", "1F0 1F1 1B0 1B1"],
            ":\n  rank 0 cannot start 0B0 before 1B0\n  rank 1 cannot start 1F1 before 0F1",
        ),
    ],
)
def test_a_faulty_schedule_is_refused_with_the_reason(rows, message):
    with pytest.raises(ValueError, match=message):
        Schedule(rows)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("zb", 2, 2), "no schedule 'zb'"),
        (("1f1b", 2, 2, 4), "Use 'interleaved'"),
        (("gpipe", 2, 2, 3), "3 stages do not divide among 2 ranks"),
        (("gpipe", 2, 0), "microbatches must be at least 1"),
    ],
)
def test_a_named_schedule_checks_its_sizes(arguments, message):
    with pytest.raises(ValueError, match=message):
        Schedule.named(*arguments)


def test_a_time_must_be_positive():
    with pytest.raises(ValueError, match="positive time"):
        Schedule.named("gpipe", 2, 2).simulate(forward=0)


def test_a_schedule_exports_as_csv_table_and_trace():
    schedule = Schedule.named("gpipe", 2, 1)
    assert schedule.to_csv() == "0F0,0B0\n1F0,1B0\n"
    full = Schedule.named("zero_bubble", 2, 3, 4).with_transfers()
    assert Schedule.from_csv(full.to_csv()) == full == eval(repr(full))
    assert str(schedule.simulate()) == "rank 0  0F0  .    .    0B0\nrank 1  .    1F0  1B0  ."
    events = json.loads(schedule.simulate().to_trace())["traceEvents"]
    spans = {e["name"]: (e["tid"], e["ts"], e["dur"]) for e in events if e["ph"] == "X"}
    assert (len(spans), spans["1B0"]) == (4, (1, 2000, 2000))
    assert {action.kind for row in full.forward_only().rows for action in row} == {Kind.FORWARD}


@pytest.mark.parametrize(
    "text",
    ["\ufeff0F0,0B0\r\n1F0,1B0\r\n", "0F0;0B0\n1F0;1B0", '"0F0",,"0B0"\n\n"1F0",\t1B0\n,,\n'],
)
def test_a_schedule_is_read_as_spreadsheets_save_it(text):
    assert Schedule.from_csv(text) == Schedule(["0F0 0B0", "1F0 1B0"])
