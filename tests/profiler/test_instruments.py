"""Memory snapshots, the timer and TensorBoard."""

import json
import os

import pytest
import torch

import regent
from regent.profiler import ExecutionTimer, Tensorboard, dump_memory_snapshot, record_memory_history


def by_code(part):
    return {group["code"]: group["bytes"] for group in part["lines"]}


def test_a_snapshot_names_the_lines_of_live_and_peak_storages(grid, tmp_path):
    @regent.compile
    def step(x):
        return x.repeat(3)

    side = regent.Stream("side")
    with regent.proc_mesh(dp=2, device="cpu") as mesh, mesh.activate():
        old = torch.ones(10)
        record_memory_history()
        kept = torch.ones(1000)
        view = kept[5:]
        huge = torch.ones(100_000)
        del huge
        for _ in range(4):
            result = step(kept)
        with side.activate():
            borrowed, borrow = side.borrow(kept)
            regent.inspect(borrowed[1:])
        folders = [dump_memory_snapshot(dir_snapshots=tmp_path)]
        borrow.drop()
        record_memory_history(False)
        folders.append(dump_memory_snapshot(tmp_path))
        del old, view, result
    assert grid._place.session.outbox.watcher is None
    (first,), (second,) = (folder.glob("*rank-dp=1.json") for folder in folders)
    report = json.loads(first.read_text())
    live = {"return x.repeat(3)": 12_000, "kept = torch.ones(1000)": 4000, "": 40}
    assert by_code(report["live"]) == live
    assert report["peak"]["bytes"] == 404_040
    assert report["peak"]["lines"][0]["code"] == "huge = torch.ones(100_000)"
    report = json.loads(second.read_text())
    assert (report["live"]["bytes"], report["peak"]) == (16_040, None)


def test_the_timer_measures_the_workers_and_does_not_wait(pair, tmp_path):
    os.mkfifo(gate := tmp_path / "gate")
    one = pair.slice(dp=1)
    timer = ExecutionTimer(pair)
    with one.activate(), timer.time("outer"):
        with timer.time("blocked"):
            regent.remote(gate.read_text, propagate="inspect")()
        with timer.time("quick"):
            pass
    summary = timer.summary(dp=1)
    assert timer.summary(dp=0).result()["blocked"].count == 1
    assert not summary.done()
    gate.write_text("go")
    timings = summary.result()
    assert timings["outer"].total > timings["blocked"].latest > timings["quick"].maximum > 0
    timer.reset()
    assert timer.summary().result() == {}


def test_the_timer_counts_replays_and_streams(pair):
    @regent.compile
    def step(x):
        with timer.time("step"):
            return x + 1

    with pair.activate():
        timer, x = ExecutionTimer(), torch.ones(2, requires_grad=True)
        for _ in range(5):
            step(x).sum().backward()
        with regent.Stream("side").activate(), timer.time("step"):
            pass
    timing = timer.summary().result()["step"]
    assert timing.count == 6
    assert timing.minimum <= timing.mean == timing.total / 6 <= timing.maximum


def test_tensorboard_writes_good_values_in_order(pair, tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    os.mkfifo(gate := tmp_path / "gate")
    whole = regent.distribute(torch.arange(4.0), pair, dp=regent.S(0))
    with Tensorboard(pair.slice(dp=1), tmp_path / "log") as board:
        with pair.slice(dp=0).activate():
            regent.remote(gate.read_text, propagate="inspect")()
        for step in range(3):
            board.log("sum", whole.sum() * step, step)
        board.log({"rank": pair.rank(), "rate": 0.5}, step=7)
        gate.write_text("go")
        with pair.activate():
            board.log("sum", torch.ones(2)[torch.tensor([5])], 3)
        with pytest.raises(regent.RemoteError):
            board.flush()
        with pytest.raises(ValueError, match="one real number"):
            board.log("sum", whole, 4)
        with pytest.raises(TypeError, match="step"):
            board.log("sum", 1.0)
    with pytest.raises(RuntimeError, match="closed"):
        board.log("sum", 1, 5)
    assert len(list((tmp_path / "log").iterdir())) == 1
    events = reader.EventAccumulator(str(tmp_path / "log")).Reload()
    found = {t: [(e.step, e.value) for e in events.Scalars(t)] for t in events.Tags()["scalars"]}
    assert found == {"sum": [(0, 0), (1, 6), (2, 12)], "rank": [(7, 1)], "rate": [(7, 0.5)]}


def test_bad_input_is_refused(pair, tmp_path):
    with pytest.raises(ValueError, match=r"mesh.slice\(dp=0\)"):
        Tensorboard(pair, tmp_path)
    with pytest.raises(ValueError, match="clock"):
        ExecutionTimer(pair, clock="wall")
    with pytest.raises(ValueError, match="no mesh is active"):
        ExecutionTimer()
    with pytest.raises(TypeError, match="dir_snapshots"):
        dump_memory_snapshot(None)
    with pytest.raises(ValueError, match="max_entries"):
        record_memory_history(max_entries=0)
