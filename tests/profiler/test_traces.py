"""A trace links each rank's work to the script's line, on one clock."""

import json
import os
import signal
import threading
import time

import pytest
import torch

import regent
from regent._profiler import chrome
from regent.profiler import Schedule, profile, record_function


def load(path):
    return json.loads(path.read_text())["traceEvents"]


def slices(events, kind, name=""):
    return [e for e in events if e.get("cat") == kind and e["ph"] == "X" and name in e["name"]]


def arrows(events):
    """The slices at both ends of each issue."""
    starts = {(e["pid"], e["tid"], e["ts"]): e for e in events if e["ph"] == "X"}
    ends = {}
    for e in events:
        if e["ph"] in "sf" and e["cat"] == "issue":
            ends.setdefault(e["id"], {})[e["ph"]] = starts[e["pid"], e["tid"], e["ts"]]
    return [(pair["s"], pair["f"]) for pair in ends.values()]


def test_each_op_is_linked_to_its_line_and_its_issue(pair, tmp_path):
    with pair.activate():
        x = torch.ones(4, 4)
        with profile(tmp_path) as profiler, record_function("block"):
            y = x @ x
            y.relu().reduce("dp")
    (merged,) = profiler.traces
    names = sorted(path.name for path in merged.parent.iterdir())
    assert names == ["merged.json", "rank-dp=0-tp=0.json", "rank-dp=1-tp=0.json"]
    events = load(merged)
    products = slices(events, "op", "mm")
    assert [e["args"]["code"] for e in products] == ["y = x @ x"] * 2
    assert products[0]["args"]["line"].startswith(__file__)
    assert not slices(events, "op", "ones")
    assert len(arrows(events)) == len(slices(events, "op")) >= 6
    for issue, run in arrows(events):
        assert issue["pid"] == 1 != run["pid"]
        assert issue["name"] == run["name"] and issue["ts"] < run["ts"]
    assert len({e["pid"] for e in slices(events, "region", "block")}) == 3
    assert len(slices(load(merged.parent / names[1]), "op", "mm")) == 1


def crossings(events):
    """Pairs of slices on one track that overlap without nesting. Perfetto drops one of each."""
    spans = [
        (e["tid"], start := round(e["ts"] * 1000), start + round(e["dur"] * 1000))
        for e in events
        if e["ph"] == "X"
    ]
    return [(a, b) for a in spans for b in spans if a[0] == b[0] and a[1] < b[1] < a[2] < b[2]]


def test_a_region_that_spans_steps_crosses_no_slice(pair, tmp_path):
    with pair.activate(), profile(tmp_path) as profiler:
        x = torch.ones(2)
        with record_function("across"):
            x.sin()
            profiler.step()
            x.cos()
        x.tan()
    events = load(profiler.traces[0])
    assert len(slices(events, "region", "across")) == 3
    assert not crossings(events)


def test_kernels_that_overlap_on_a_stream_cross_no_slice():
    process = chrome._Process(2, "rank", 0)
    common = {"name": "gemm", "tid": 7, "dur": 50, "args": {"correlation": 1}}
    events = [{"cat": "kernel", "ts": ts, **common} for ts in (940, 900, 990, 920)]
    events.append({"cat": "cuda_runtime", "ts": 110, **common})
    threads = {7: ("main stream", [chrome._TraceSlice(100, 200, {})])}
    chrome.Trace(0, [])._add_kernels(process, events, threads, 0)
    first, second, third, fourth = (e["tid"] for e in slices(process.events, "kernel"))
    assert first == fourth and len({first, second, third}) == 3
    assert not crossings(process.events)


def test_a_thread_that_has_ended_keeps_its_name(pair, tmp_path):
    with profile(tmp_path) as profiler:
        thread = threading.Thread(target=pair.rank().neg, name="loader")
        thread.start()
        thread.join()
    events = load(profiler.traces[0])
    names = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    assert [names[e["tid"]] for e in slices(events, "issue", "neg")] == ["loader"]


def test_nothing_is_left_on_the_hit_path(pair, tmp_path):
    with profile(tmp_path):
        pass
    assert pair._place.session.outbox.watcher is None
    assert type(pair._place.route.queue) is list


def test_cycles_follow_the_schedule_and_never_collide(pair, tmp_path):
    schedule = Schedule(skip_first=1, wait=1, warmup=1, active=2, repeat=2)
    with pair.activate(), profile(tmp_path, schedule) as profiler:
        for _ in range(14):
            torch.ones(2).neg()
            profiler.step()
    steps = [
        [e["name"] for e in slices(load(p), "region") if e["pid"] == 2] for p in profiler.traces
    ]
    assert steps == [["step 3", "step 4"], ["step 7", "step 8"]]
    with pair.activate(), profile(tmp_path, Schedule()) as profiler:
        for _ in range(2):
            torch.ones(2).neg()
            profiler.step()
    assert len(list(tmp_path.iterdir())) == 4


def test_replays_and_streams_are_traced_step_by_step(pair, tmp_path):
    @regent.compile
    def step(x):
        y = x.sin()
        return y.cos()

    side = regent.Stream("side")
    with pair.activate():
        x = torch.ones(3)
        for _ in range(3):
            step(x)
        with profile(tmp_path) as profiler:
            results = [step(x), step(x)]
            with side.activate():
                torch.zeros(2).exp()
        torch.testing.assert_close(regent.inspect(results[1]).sum().item(), 3 * 0.66636674)
    events = load(profiler.traces[0])
    assert [e["args"]["code"] for e in slices(events, "replayed", "sin")] == ["y = x.sin()"] * 4
    assert len(slices(events, "replayed")) == 8
    assert len({e["tid"] for e in slices(events, "op") if e["pid"] == 2}) == 2


def test_a_host_with_another_clock_is_aligned(grid, tmp_path):
    def skew():
        from regent._worker import observation

        observation.monotonic_ns = lambda: time.monotonic_ns() - 3600 * 10**9

    with regent.proc_mesh(dp=1, device="cpu") as mesh, mesh.activate():
        regent.remote(skew)()
        with profile(tmp_path) as profiler:
            torch.ones(2).neg().sum().item()
    trace = json.loads(profiler.traces[0].read_text())
    (clock,) = trace["otherData"]["clocks"].values()
    assert abs(clock["offset_us"] - 3600e6) <= clock["error_us"] + 1
    assert all(0 < run["ts"] - issue["ts"] < 60e6 for issue, run in arrows(trace["traceEvents"]))


def test_clocks_that_drift_keep_causes_first():
    assert chrome._clock_offset([(100, 0, 1, 103), (210, 100, 101, 213)]) == (110, 8)


def test_pytorchs_profiler_sees_inside_a_remote_function(pair, tmp_path):
    square = regent.remote(lambda x: x @ x, propagate="inspect")
    with pair.slice(dp=0).activate(), profile(tmp_path, kernels=True) as profiler:
        square(torch.ones(4, 4))
    (product,) = slices(load(profiler.traces[0]), "cpu_op", "aten::mm")
    assert product["args"]["code"] == "square(torch.ones(4, 4))"


def test_a_kernel_takes_the_line_of_the_command_that_launched_it():
    process, line = chrome._Process(2, "rank", 0), {"line": "train.py:3"}
    common = {"name": "gemm", "tid": 7, "dur": 5}
    events = [
        {"cat": "kernel", "ts": 900, "args": {"correlation": 1}, **common},
        {"cat": "cuda_runtime", "ts": 110, "args": {"correlation": 1}, **common},
        {"cat": "kernel", "ts": 150, "args": {"correlation": 0}, **common},
    ]
    threads = {7: ("main stream", [chrome._TraceSlice(100, 200, line)])}
    chrome.Trace(0, [])._add_kernels(process, events, threads, 0)
    assert [e["args"]["line"] for e in slices(process.events, "kernel")] == ["train.py:3"]
    assert [e["ph"] for e in process.events if e.get("cat") == "launch"] == ["s", "f"]


def test_a_death_or_a_close_still_leaves_a_trace(grid, tmp_path):
    with regent.proc_mesh(dp=2, device="cpu") as mesh, profile(tmp_path) as profiler:
        regent.inspect(mesh.rank().neg())
        os.kill(mesh.pids[1], signal.SIGKILL)
        with pytest.raises(regent.WorkerLostError):
            regent.inspect(mesh.rank().reduce("dp"))
    assert slices(load(profiler.traces[0]), "op", "neg")
    mesh = regent.proc_mesh(dp=1, device="cpu")
    with profile(tmp_path) as profiler, mesh:
        mesh.rank().neg()
    assert slices(load(profiler.traces[0]), "op", "neg")


def test_bad_input_is_refused(pair, tmp_path):
    with pytest.raises(ValueError, match="active must be at least 1"):
        Schedule(active=0)
    with pytest.raises(TypeError, match="path of a directory"):
        profile(print)
    with pytest.raises(TypeError, match="Schedule"):
        profile(tmp_path, 3)
    with pytest.raises(TypeError, match="must be a string"):
        record_function(print)
    with pytest.raises(RuntimeError, match="inside the profile"):
        profile(tmp_path).step()
    with profile(tmp_path), pytest.raises(RuntimeError, match="nested"), profile(tmp_path):
        pass
