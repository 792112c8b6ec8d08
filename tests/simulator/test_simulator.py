"""Predictions, against figures worked out by hand on hardware with round numbers."""

import dataclasses
import gc
import gzip
import itertools
import json
import threading
from pathlib import Path

import pytest
import torch
from torch import nn

import regent
from regent import R, S, Simulator
from regent._simulator import hardware
from regent._simulator.hardware import Controller, Device, Hardware, Network
from regent._simulator.machine import Machine
from regent.pipelining import Pipeline

FIXTURES = Path(__file__).parent / "fixtures"
#: Only arithmetic and the network take time.
ROUND = Hardware(
    "round", Device(4, 1e9, 1e30, {"float32": 1e9, "bfloat16": 4e9}), Network(1e6), Network(1e4)
)


def simulated(hardware=ROUND, timings=None, **sizes):
    with Simulator(hardware=hardware, timings=timings) as simulator:
        return simulator, regent.proc_mesh(**sizes)


def ones(mesh, *shape, dtype=torch.float32, **placements):
    with mesh.activate(global_view=True):
        return regent.distribute(torch.ones(shape, dtype=dtype), mesh, **placements)


def test_the_mesh_has_every_device_and_reads_give_zeros():
    mesh = Simulator(hosts=512, gpus=8).mesh
    assert mesh.sizes == {"hosts": 512, "gpus": 8}
    x = regent.distribute(torch.ones(8, 2), mesh, gpus=S(0))
    assert (x.sum().item(), regent.gather(x).tolist()) == (0, [[0, 0]] * 8)
    with pytest.raises(RuntimeError, match=r"mat1 and mat2|reduction dim"):
        x @ x
    with Simulator(2, 8), pytest.raises(ValueError, match=r"need 32 devices, .* 2 hosts of 8"):
        regent.proc_mesh(dp=32)


@pytest.mark.parametrize(
    ("dtype", "placement", "seconds"),
    [(torch.float32, R, 12e-3), (torch.float32, S(0), 3e-3), (torch.bfloat16, S(0), 0.75e-3)],
)
def test_a_product_takes_its_flops(dtype, placement, seconds):
    simulator, mesh = simulated(k=4)
    ones(mesh, 100, 200, dtype=dtype, k=placement) @ ones(mesh, 200, 300, dtype=dtype)
    assert simulator.report().seconds == pytest.approx(seconds)


def test_flops_agree_with_pytorchs_counter():
    from torch.utils.flop_counter import FlopCounterMode

    def run(model, x):
        x = model[0](x).flatten(2).mT
        heads = model[1](x).unflatten(2, (2, 4)).transpose(1, 2)
        nn.functional.scaled_dot_product_attention(heads, heads, heads).sum().backward()

    model, x = nn.ModuleList([nn.Conv2d(3, 6, 3), nn.Linear(6, 8)]), torch.ones(4, 3, 9, 9)
    with FlopCounterMode(display=False) as counter:
        run(model, x)
    is_counted = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu in counter.flop_registry
    attention = 0 if is_counted else 7 * 2 * (4 * 2 * 49 * 49 * 4)  # It is from torch 2.15 on.
    simulator, mesh = simulated(k=1)
    run(regent.parallelize(model, mesh), regent.distribute(x, mesh))
    assert simulator.report().seconds * 1e9 == pytest.approx(counter.get_total_flops() + attention)


@pytest.mark.parametrize(("axis", "seconds"), [("tp", 3000 / 1e6), ("dp", 2000 / 1e4)])
def test_communication_follows_size_and_topology(axis, seconds):
    simulator, mesh = simulated(dp=2, tp=4)
    ones(mesh, 1000, **{axis: S(0)}).redistribute(**{axis: R})
    report = simulator.report()
    (row,) = report.communication
    assert (row.kind, row.over, row.calls, row.nbytes) == ("all_gather", axis, 1, 4000)
    assert "test_simulator.py" in row.line and "redistribute" in row.line
    assert report.seconds == row.seconds == pytest.approx(seconds)


def test_the_controller_paces_small_operators_unless_they_are_replayed():
    slow = dataclasses.replace(ROUND, controller=Controller(op=1.0, round_trip=100.0))
    simulator, mesh = simulated(slow, k=2)
    x = ones(mesh, 2)

    def chain(x):
        return x.sin().cos().exp()

    compiled = regent.compile(chain)
    compiled(x), compiled(x)
    for function, seconds in (
        (chain, 3),
        (compiled, 0),
        (lambda x: chain(x).tolist(), 103),
    ):
        simulator.step()
        function(x)
        simulator.step()
        assert simulator.report().step_seconds == pytest.approx(seconds)
        if seconds:
            assert "waiting for the controller" in str(simulator.report())


def test_views_count_once_and_frees_count():
    simulator, mesh = simulated(k=2)
    with mesh.activate():
        x = torch.ones(1000)
        views = [x[1:], x.view(10, 100).t()]
        del x
        y = views[0] + 1
        del views
        y = y + 1
        y.drop()
        torch.ones(1500)
    assert simulator.report().peak == 4000 + 3996


def train(mesh, steps=2, compiled=False, rows=8, **options):
    model = nn.Sequential(*(nn.Linear(100, 100, bias=False) for _ in range(8)))
    regent.parallelize(model, mesh, **options)
    optimizer = torch.optim.AdamW(model.parameters())

    def backward(x):
        (loss := model(x).square().sum()).backward()
        return loss.detach()

    backward = regent.compile(backward) if compiled else backward
    for _ in range(steps):
        optimizer.zero_grad()
        backward(regent.distribute(torch.ones(rows, 100), mesh, dp=S(0)))
        optimizer.step()


@pytest.mark.parametrize(("options", "share"), [({}, 1), ({"fully_shard": "dp"}, 4)])
def test_memory_is_told_by_category(options, share):
    simulator, mesh = simulated(dp=4)
    train(mesh, **options)
    report = simulator.report()
    (ranks,) = report.ranks
    assert (ranks.name, len(report.step_ends)) == ("dp=0-3", 2)
    assert ranks.peak_by_category["parameters"] == 320_000 // share
    assert ranks.peak_by_category["optimizer"] == 640_000 // share
    assert ranks.memory[-1][1][1] == 320_000 // share  # The gradients, at the step's end.
    assert sum(ranks.peak_by_category.values()) == ranks.peak


def test_a_recording_does_the_same_work():
    reports = []
    for compiled in (False, True):
        simulator, mesh = simulated(dp=2)
        train(mesh, steps=5, compiled=compiled)
        reports.append(simulator.report())
    assert reports[1].step_seconds == pytest.approx(reports[0].step_seconds)
    assert reports[1].peak == pytest.approx(reports[0].peak, rel=0.02)


def test_a_recording_with_the_optimizer_in_it_still_ends_each_step():
    simulator, mesh = simulated(dp=2)
    model = regent.parallelize(nn.Linear(100, 100), mesh)
    optimizer = torch.optim.AdamW(model.parameters())

    @regent.compile
    def step(x):
        optimizer.zero_grad()
        model(x).square().sum().backward()
        optimizer.step()

    for _ in range(6):
        step(regent.distribute(torch.ones(8, 100), mesh, dp=S(0)))
    assert "was replayed" in step.explain()
    report = simulator.report()
    assert len(report.step_ends) == 6
    assert report.ranks[0].peak_by_category["optimizer"] == 2 * 4 * 10_100


def test_streams_overlap_and_borrows_order_them():
    simulator, mesh = simulated(
        timings={"sin": 3, "cos": 5, "exp": lambda flops, nbytes: nbytes}, k=2
    )
    side, x = regent.Stream("side"), ones(mesh, 1).sin()
    alias, borrow = side.borrow(x)
    with side.activate():
        alias.cos()
    x.sin()
    borrow.drop()
    x.exp()
    assert simulator.report().seconds == pytest.approx(3 + 5 + 8)


def pipelined(schedule="gpipe", rows=8):
    simulator, mesh = simulated(dataclasses.replace(ROUND, within_host=Network(1e30)), pp=2, dp=2)
    model = nn.Sequential(*(nn.Linear(100, 100, bias=False) for _ in range(4)))
    pipeline = Pipeline(model, mesh, ["2"], schedule=schedule, microbatches=4, data_parallel="dp")
    with simulator.set_meta("pipeline"):
        pipeline.step(lambda part: model(part).square().sum(), torch.ones(rows, 100))
    return simulator


def test_a_pipeline_has_bubbles():
    report = pipelined().report()
    assert [ranks.name for ranks in report.ranks] == ["pp=0, dp=0-1", "pp=1, dp=0-1"]
    product = 2 * 100 * 100 / 1e9
    first, last = report.ranks
    assert (first.compute, last.compute) == pytest.approx((4 * 5 * product, 4 * 6 * product))
    assert report.seconds == pytest.approx((2 + 24 + 3) * product)
    assert (first.bubble, last.bubble) == pytest.approx((9 * product, 5 * product))
    for ranks in report.ranks:  # The timeline shows all that the table counts.
        assert sum(s.seconds for s in ranks.spans if s.kind == "bubble") == pytest.approx(
            ranks.bubble
        )
    labels = [label for label, _ in itertools.groupby(span.label for span in first.spans)]
    assert labels == ["", "pipeline"]  # The model is built outside the block.


def test_only_the_first_microbatch_waits_for_its_transfers_between_gpus():
    device = Device(1, 1e9, 1e30, {"float32": 2e5})  # A product takes 1 s, and a transfer half.
    simulator, mesh = simulated(Hardware("", device, *[Network(8e3)] * 2), pp=4)
    model = nn.Sequential(*(nn.Linear(100, 100, bias=False) for _ in range(4)))
    pipeline = Pipeline(model, mesh, microbatches=8)
    pipeline.evaluate(lambda part: model(part).sum(), ones(pipeline.meshes[0], 80, 100))
    report = simulator.report()
    assert report.seconds == pytest.approx(8 + 3 * 1.5)
    assert [ranks.compute for ranks in report.ranks] == pytest.approx([8] * 4)


def test_a_fully_sharded_model_waits_only_for_each_pass_s_first_gather_and_the_last_sum():
    device = Device(4, 1e9, 1e7, {"float32": 1e8})
    simulator, mesh = simulated(Hardware("", device, *[Network(3e6)] * 2), dp=4)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(1024, 1024, bias=False)) for _ in range(12)))
    optimizer = torch.optim.SGD(regent.parallelize(model, mesh, None, "dp").parameters())
    for _ in range(2):
        model(ones(mesh, 512, 1024, dp=S(0))).sum().backward()
        optimizer.step(), optimizer.zero_grad()
    report, one = simulator.report(), 3 / 4 * 4 * 1024**2 / 3e6
    assert sum(row.seconds for row in report.communication) > 34 * one
    (ranks,) = report.ranks
    waits = [span.seconds for span in ranks.spans if span.name == "wait"]
    assert len(waits) == 3 and ranks.communication == pytest.approx(sum(waits))
    assert max(waits[:2]) < one


def test_packing_is_charged_by_the_kernel():
    def seconds(rows):
        device = dataclasses.replace(ROUND.device, overhead=1.0)
        simulator, mesh = simulated(Hardware("", device, *[Network(1e30)] * 2), dp=4)
        tensor = ones(mesh, rows, 3, dp=S(0))
        simulator.step()
        tensor.redistribute(dp=R)
        simulator.step()
        return simulator.report().step_seconds

    assert (seconds(8), seconds(7)) == pytest.approx((2, 3))


def test_a_stages_memory_has_its_unsummed_gradients_and_not_the_scripts_end():
    simulator, mesh = simulated(pp=2, dp=2)
    model = nn.Sequential(*(nn.Linear(100, 100, bias=False) for _ in range(4)))
    pipeline = Pipeline(model, mesh, ["2"], microbatches=4, data_parallel="dp")
    optimizer = torch.optim.AdamW(model.parameters())
    pipeline.step(lambda part: model(part).square().sum(), torch.ones(8, 100))
    optimizer.step()
    optimizer.state.clear()
    for ranks in simulator.report().ranks:
        second_pass = min(span.start for span in ranks.spans if span.name == "add_")
        assert max(sizes[1] for time, sizes in ranks.memory if time < second_pass) == 80_000
        assert ranks.memory[-1][1][:3] == (80_000, 80_000, 160_000)


def test_a_pipelines_trace_keeps_perfettos_rules(tmp_path):
    report = pipelined("1f1b").report()
    report.save_trace(file := tmp_path / "trace.json")
    events = json.loads(file.read_bytes())["traceEvents"]
    threads = [event for event in events if event["name"] == "thread_name"]
    assert len({thread["tid"] for thread in threads}) == len(threads) > len(report.ranks)
    for thread in threads:
        assert (thread["tid"] == thread["pid"]) == (thread["args"]["name"] == "main")
        own = (e for e in events if e["ph"] == "X" and e["tid"] == thread["tid"])
        edges = [round(time * 1000) for e in own for time in (e["ts"], e["ts"] + e["dur"])]
        assert edges == sorted(edges) and edges[0] >= 0
    for pid in (1, 2):
        totals = [e for e in events if e["name"] == "all memory" and e["pid"] == pid]
        assert totals[-1]["ts"] == round(report.seconds * 1e9) / 1000


def test_a_timing_that_names_nothing_is_pointed_out():
    simulator, mesh = simulated(timings={"aten.sin": 1.0}, k=1)
    ones(mesh, 2).sin()
    with pytest.warns(RuntimeWarning, match="'aten.sin', and nothing .* nearest is 'sin'"):
        simulator.report()
    with pytest.raises(ValueError, match="timing of 'mm' must be seconds"):
        Simulator.replay(FIXTURES / "format-1.history", timings={"mm": -1})


@pytest.mark.parametrize("rows", [8, 11])
def test_grouping_identical_ranks_changes_nothing(rows):
    history = pipelined("1f1b", rows)._so_far()
    grouped, apart = (Machine(history, ROUND, {}, group).play() for group in (True, False))
    assert len(grouped.ranks) == (2 if rows == 8 else 4)
    assert dataclasses.replace(grouped, ranks=[]) == dataclasses.replace(apart, ranks=[])
    for ranks in grouped.ranks:
        for member in ranks.members:
            assert dataclasses.replace(ranks, name="", members=()) == dataclasses.replace(
                apart.ranks[member], name="", members=()
            )


def test_simulators_coexist_with_each_other_and_with_real_meshes(threads):
    (first, a), (second, b) = simulated(k=1), simulated(k=1)
    x, y = ones(a, 10, 10), ones(b, 100, 100)
    x @ x, y @ y
    assert threads.rank().reduce(()).item() == 6
    assert second.report().seconds == pytest.approx(1000 * first.report().seconds)


def test_a_simulator_leaves_no_thread():
    simulator, mesh = simulated(k=2)
    pump = simulator._session._pump
    del simulator, mesh
    gc.collect()
    pump.join(60)
    assert pump not in threading.enumerate()


def test_a_history_replays_on_other_hardware(tmp_path):
    simulator = pipelined()
    simulator.save_history(file := tmp_path / "run.history")
    assert Simulator.replay(file, simulator._hardware) == simulator.report()
    assert Simulator.replay(file, "h100").seconds < Simulator.replay(file, "a100").seconds
    fields = json.loads(gzip.decompress(file.read_bytes()))

    def changed(**changes):
        return gzip.compress(json.dumps(fields | changes).encode(), 1)

    for content, message in (
        (gzip.compress(b"3"), "has no format"),
        (gzip.compress(b'{"format": 1}'), "'masks' is missing"),
        (changed(meshes=[]), "more than the 0 ranks"),
        (changed(kernels=[]), "that kernels does not have"),
        (changed(events=[[99, 0, 0]]), "event 0 has an unknown action"),
        (b"x", "Not a gzipped"),
        (gzip.compress(b'{"format": 4}'), "format is 4"),
    ):
        file.write_bytes(content)
        with pytest.raises(ValueError, match=f"is not a command history: .*{message}"):
            Simulator.replay(file)


def test_the_first_formats_still_open():
    report = Simulator.replay(FIXTURES / "format-1.history", FIXTURES / "format-1.toml")
    assert [ranks.compute for ranks in report.ranks] == pytest.approx([400e-6, 480e-6])


def test_the_second_format_of_histories_still_opens():
    report = Simulator.replay(FIXTURES / "format-2.history", FIXTURES / "format-1.toml")
    assert (report.step_seconds, report.peak, report.tokens) == (pytest.approx(2.56e-7), 304, 8)


@pytest.mark.parametrize("name", ["a100", "H100"])
def test_a_profile_survives_being_written(tmp_path, name):
    shipped = hardware.load(name)
    (file := tmp_path / "copy.toml").write_text(shipped.to_toml())
    assert hardware.load(file) == shipped


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format = 1", "format = 2", "format must be 1"),
        ("memory = 85520809984", "", "device.memory is missing"),
        (
            "memory = 85520809984",
            'memory = "80GB"',
            "device.memory must be a number above 0, got '80GB'",
        ),
        ("memory = 85520809984", "memory = nan", "device.memory must be a number"),
        ("memory = 85520809984", "memroy = 1", "no field device.memroy. The nearest is 'memory'"),
        ("per_host = 8", "per_host = 0.5", "device.per_host must be a whole number"),
        ("flops_efficiency = 0.65", "flops_efficiency = 65", "flops_efficiency .* at most 1"),
        ("\nfloat32 =", "\nfp32 =", "no field device.flops.fp32"),
        ("hop = 5e-06", "hop = -1", "between_hosts.hop must be a number at least 0"),
        ("format = 1", "", "format is missing"),
        pytest.param("85520809984", "9" * 400, "device.memory must be a number", id="overflow"),
        ("per_host = 8", "per_host = 8\nslowdowns.add_ = 2", "'add_', which is written 'add'"),
        ("per_host = 8", "per_host = 8\nslowdowns.'aten.mm.default' = 2", "is written 'mm'"),
        ("per_host = 8", "per_host =\xa08", r"line 5.*per_host =\\xa08"),
        ("[controller]", "[controller", "line"),
    ],
)
def test_a_malformed_profile_is_refused_by_field(tmp_path, old, new, message):
    (file := tmp_path / "bad.toml").write_text(hardware.load("h100").to_toml().replace(old, new))
    with pytest.raises(ValueError, match=f"bad.toml is not a hardware profile: .*{message}"):
        Simulator(hardware=file)
