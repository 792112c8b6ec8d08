"""The benchmark as an instrument: whom it trusts, and what it reports. Nothing here is timed."""

import contextlib
import json
import os
from xml.etree import ElementTree

import pytest
import torch

import regent
from benchmarks import chart, contestants, engines, report
from benchmarks.contestants import ContestantError, Field
from benchmarks.engines.torchrun import Torchrun
from benchmarks.workloads import deep, timing


@pytest.fixture(autouse=True)
def record(monkeypatch):
    monkeypatch.setattr(report, "record", {name: [] for name in report.record})
    return report.record


class Scripted:
    """A contestant that gives these answers in turn, and raises those that are errors."""

    def __init__(self, *answers):
        self.answers = iter(answers)

    def run(self, workload, **arguments):
        if isinstance(answer := next(self.answers), Exception):
            raise answer
        return answer

    def close(self):
        pass


def race(rounds, tolerance=None, **scripts):
    with Field(scripts.get) as field:
        return field.race("step", dict.fromkeys(scripts, 1), rounds, tolerance)


def test_cpu_time_counts_a_rare_long_round_and_nothing_counts_the_warm_up():
    turns = [{"wall": seconds, "cpu": seconds} for seconds in (100, 1, 1, 7)]
    assert race(3, regent=Scripted(*turns)) == {"regent": {"wall": 1, "cpu": 3}}


def test_a_contestant_that_raises_is_not_measured_and_the_others_go_on(capsys, record):
    turn, error = {"wall": 1}, ContestantError("TypeError: refused", "a traceback")
    results = race(2, plain=Scripted(turn, turn, turn), compiled=Scripted(turn, turn, error))
    report.target("compiled", report.wall_ratio(results, "compiled", "plain"), "<=", 1)
    assert results == {"plain": turn}
    first, second = capsys.readouterr().out.splitlines()
    assert first == "  compiled is not measured: TypeError: refused"
    assert second.endswith("not measured")
    assert [failure["log"] for failure in record["failures"]] == ["a traceback"]


@pytest.mark.parametrize("loss", [2.1, float("nan")])
def test_a_contestant_with_another_loss_has_no_figures(loss, record):
    right, wrong = {"loss": 2.0}, {"loss": loss}
    results = race(2, 1e-5, plain=Scripted(right, right, right), regent=Scripted(right, wrong))
    assert list(results) == ["plain"]
    assert record["failures"][0]["reason"].startswith("WRONG")


def test_only_peers_are_given_the_allocator_settings(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    for peer in ("plain", "plain:cuda", "torchrun", "dtensor", "monarch", "ray-actor"):
        assert contestants.environment(peer) == contestants.KEEP_FREED_MEMORY
    assert contestants.environment("regent") == {}
    os.environ["MALLOC_ARENA_MAX"] = "1"
    assert contestants.environment("torchrun") == {"MALLOC_ARENA_MAX": "1"}


def test_the_replayed_share_covers_only_the_timed_steps():
    engine = engines.start("plain", None)
    engine.stats = iter(
        [{"ops": 100, "replayed_ops": 0}, {"ops": 110, "replayed_ops": 30}]
    ).__next__
    figures, result = timing.timed_steps(engine, lambda: "loss", 1)
    assert (figures["replayed"], result) == (0.75, "loss")


@pytest.mark.parametrize("parallelism", ["dp", "fsdp", "tp"])
def test_the_deep_step_has_plain_losses(pair, monkeypatch, parallelism):
    monkeypatch.setattr(regent, "proc_mesh", lambda **options: contextlib.nullcontext(pair))
    losses = []
    for name in ("plain", "regent"):
        with contextlib.ExitStack() as stack:
            trainer = deep.Trainer(engines.start(name, stack), "llama", parallelism, layers=1)
            losses.append([trainer.step(*trainer.load(deep.LENGTH)) for _ in range(2)])
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)


def test_weighted_means_of_the_ranks_average_to_the_mean_of_a_padded_batch():
    mask = deep.padded_batch(8, torch.Generator().manual_seed(0))["attention_mask"].bool()
    values, engine, weighted = torch.rand(mask.shape), object.__new__(Torchrun), []
    for engine.rank in range(2):
        mean = engine.split_rows(values)[engine.split_rows(mask)].mean()
        weighted.append(mean * engine.loss_weight(mask.sum(1)))
    assert mask[:2].sum() != mask[2:].sum()
    torch.testing.assert_close(sum(weighted) / 2, values[mask].mean())


def test_the_chart_merges_runs_leads_with_steps_and_shows_losses(tmp_path, record):
    report.bar(chart.PRIMITIVES, "A fetch", "Monarch", 12)
    report.bar(chart.EAGER, "A step", "DDP", 3)
    (tmp_path / "first.json").write_text(json.dumps(record))
    record["bars"].clear()
    report.bar(chart.EAGER, "A step", "DDP", 0.8)
    report.bar(chart.EAGER, "A step", "FSDP2", None)
    (tmp_path / "second.json").write_text(json.dumps(record))

    runs = [str(tmp_path / name) for name in ("first.json", "second.json")]
    chart.main([*runs, "--chart", str(tmp_path / "speed.svg")])

    texts = [text.text for text in ElementTree.parse(tmp_path / "speed.svg").findall("{*}text")]
    assert texts[1:9] == [
        *(chart.HEADINGS[chart.EAGER], "A step", "vs DDP", "1.25\N{MULTIPLICATION SIGN} slower"),
        chart.HEADINGS[chart.PRIMITIVES],
        *("A fetch", "vs Monarch", "12\N{MULTIPLICATION SIGN} faster"),
    ]
