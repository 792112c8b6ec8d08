"""Commands that Python issues anew each step are compiled once they repeat."""

import copy
import json
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import regent
from regent._protocol.messages import ReplayOptions
from regent._session import batching
from regent._session.backends import handing_to, options_in_force
from regent.profiler import profile

WATCHING = ReplayOptions("watching")


@pytest.fixture(autouse=True)
def _patient(monkeypatch):
    """A busy machine is not a script that has stalled."""
    monkeypatch.setattr(batching, "_STALL_SECONDS", 100.0)


def compiled(function, options=WATCHING):
    return handing_to(options)(function)


def test_a_stretch_is_compiled_at_its_second_sighting(runs, launches):
    step, x = compiled(lambda x: (x.sin() + x).tanh()), torch.ones(2)
    counts = []
    for _ in range(4):
        before, x = regent.inspect(x), step(x)
        assert_close(regent.inspect(x), (before.sin() + before).tanh())
        counts.append((len(runs()), launches()))
    assert counts == [(0, 0), (1, 1), (1, 2), (1, 3)]


def test_blocks_nest_and_end(runs):
    x = torch.ones(2)
    with pytest.raises(KeyError), handing_to(WATCHING):
        assert options_in_force() == WATCHING
        for _ in range(3):
            with handing_to(None):
                assert options_in_force() is None
                x.cosh()
        raise KeyError
    for _ in range(3):
        x.sinh().sum().item()
    assert options_in_force() is None and not runs()


def test_a_block_may_wait_upload_and_branch(runs):
    def step(x, shift):
        y = x * 2 + shift
        return y.exp() if y.sum().item() < 9 else y.neg()

    with regent.no_mesh.activate():
        shifts = [torch.full((2,), float(n)) for n in range(6)]
        expected = [step(torch.ones(2), shift) for shift in shifts]
    assert_close(regent.inspect([compiled(step)(torch.ones(2), s) for s in shifts]), expected)
    assert len(runs()) == 3


def test_a_script_that_stalls_holds_nothing_back(pair, runs, monkeypatch):
    monkeypatch.setattr(batching, "_STALL_SECONDS", 0.01)
    x, sent = torch.ones(2), threading.Event()
    session = x._ref.storage.state.place.session
    session.flush()
    monkeypatch.setattr(session.outbox, "observers", [lambda *batch: sent.set()])
    with handing_to(WATCHING):
        x.neg()
        assert sent.wait(60)


def test_identical_layers_share_their_code(runs, launches):
    def model(x, weights):
        for weight in weights:
            for _ in range(3):
                x = (x @ weight).erf()
            for _ in range(70):
                x = x.atan()
        return x

    weights, x = [torch.randn(2, 2) for _ in range(16)], torch.ones(1, 2)
    for _ in range(2):
        assert_close(*regent.inspect([compiled(model)(x, weights), model(x, weights)]))
    assert launches() > 20 and len(runs()) <= 4


def test_changing_scalars_are_inputs(runs):
    def step(x, n):
        return (x[n] * (n / 7)).floor_divide(n + 1.0).cos() + x[0] * (0.0 if n < 6 else -0.0)

    x = torch.arange(30.0).view(10, 3)
    for n in range(10):
        assert_close(*regent.inspect([compiled(step)(x, n), step(x, n)]))
        if n == 7:
            before = len(runs())
    assert len(runs()) == before


def test_the_sign_of_zero_is_not_built_in(runs):
    step, x = compiled(lambda x, zero: x / zero), torch.ones(1)
    found = [step(x, zero).item() > 0 for zero in (0.0, 0.0, 0.0, -0.0)]
    assert found == [True, True, True, False]


def test_shapes_that_never_recur_are_compiled_once(runs):
    layer, weights = compiled(lambda x, w: (x * w).sigmoid()), [torch.ones(1) for _ in range(3)]
    for length in range(2, 8):
        x = torch.ones(length)
        for weight in weights:
            x = layer(x, weight)
    assert len(runs()) == 1


@pytest.mark.parametrize("foreach", [False, True])
def test_a_step_with_dropout_writes_and_an_optimizer_is_a_few_runs(pair, runs, launches, foreach):
    class Block(nn.Linear):
        def forward(self, x):
            return F.dropout(super().forward(x).relu_() * 2, 0.3).add_(x)

    def train(model, wrap):
        model = regent.parallelize(copy.deepcopy(model), pair, {})
        optimizer = torch.optim.AdamW(model.parameters(), 0.1, foreach=foreach)

        def step(x):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

        torch.manual_seed(0)
        counts = []
        for n in range(7):
            optimizer.param_groups[0]["lr"] = 0.1 / (n + 1)
            wrap(step)(regent.distribute(torch.randn(6, 4), pair, dp=regent.S(0)))
            with pair.activate():
                counts.append((len(runs()), launches()))
        return [regent.gather(p) for p in model.parameters()], counts

    with regent.no_mesh.activate():
        model = nn.Sequential(*(Block(4, 4) for _ in range(3)))
        (expected, _), (found, counts) = train(model, lambda f: f), train(model, compiled)
    assert_close(found, expected)
    (compilations, earlier), (finally_, later) = counts[-2:]
    assert compilations == finally_ and 1 <= later - earlier <= 4


@pytest.mark.parametrize("per_rank", [False, True])
def test_draws_are_those_without_a_backend(pair, runs, per_rank):
    def step(x):
        dropped, mask = torch.native_dropout(x.acos(), 0.4, True)
        x[:, :2].uniform_()
        return dropped + torch.rand_like(x), mask, torch.randint_like(x, 9)

    def run(function):
        torch.manual_seed(0)
        x = torch.zeros(4, 3) + pair.rank("dp") * 0 if per_rank else None
        x = x if per_rank else regent.distribute(torch.zeros(4, 3), pair, dp=regent.S(0))
        results = [x, *(function(x) for _ in range(4))]
        return regent.inspect(results, dp=1) if per_rank else regent.gather(results)

    assert_close(run(compiled(step)), run(step), rtol=0, atol=0)
    assert len(runs()) <= 2


def test_a_write_reaches_an_input_that_is_an_alias(runs):
    step = compiled(lambda a, b: a.add_(1).sum() + b.sum())
    x, y = torch.zeros(2), torch.zeros(2)
    assert [step(x, y).item() for _ in range(3)] == [2, 4, 6]
    assert [step(x, x.view(2)).item(), step(x, y).item()] == [16, 10]


def test_running_statistics_are_updated_once(runs):
    norms, x = [nn.BatchNorm1d(3) for _ in range(2)], torch.randn(4, 3)
    for _ in range(4):
        compiled(norms[0])(x), norms[1](x)
    assert_close(*regent.inspect([norm.state_dict() for norm in norms]))
    assert runs()


def test_a_failure_names_its_line_and_poisons_what_was_written(pair, runs):
    def step(x, total, index):
        total.add_(x.t()[0])
        picked = x.index_select(0, index)
        return picked.reduce("dp")

    x, total, rank = torch.ones(2, 2), torch.zeros(2), pair.rank("dp").view(1)
    for _ in range(3):
        assert compiled(step)(x, total, rank * 1).tolist() == [[2, 2]]
    for result in (compiled(step)(x, total, rank * 9), total):
        with pytest.raises(regent.RemoteError, match=r"picked = x\.index_select"):
            regent.inspect(result)
    assert compiled(step)(x, total.zero_(), rank * 1).tolist() == [[2, 2]]


def test_a_failure_outside_a_run_names_its_line(runs):
    def step(x):
        return torch.multinomial(x.log1p(), 1) + 1

    for _ in range(3):
        assert compiled(step)(torch.ones(1)).item() == 1
    with pytest.raises(regent.RemoteError, match=r"torch\.multinomial"):
        compiled(step)(torch.zeros(1)).item()


def test_a_failure_to_compile_is_an_error(runs):
    step, x = compiled(lambda x: x.t().sqrt().sum(), ReplayOptions("refusing")), torch.ones(2, 2)
    assert step(x).item() == 4
    with pytest.raises(regent.RemoteError, match="no compiler here"):
        step(x).item()
    assert x.sum().item() == 4


def test_transfers_between_meshes_are_left_alone(pair, runs):
    first, second = pair.slice(dp=0), pair.slice(dp=1)
    with first.activate():
        x = torch.ones(2)
    for _ in range(4):
        with handing_to(WATCHING):
            y = (x * 3).to_mesh(second) + 1
        assert y.tolist() == [4, 4]


def test_a_profile_has_every_command(runs, tmp_path):
    step, x = compiled(lambda x: x.tan().abs().reduce("dp")), torch.ones(2)
    with profile(tmp_path) as profiler:
        for _ in range(3):
            step(x)
    events = json.loads(profiler.traces[0].read_text())["traceEvents"]
    names = [(e["cat"], e["name"]) for e in events if e["ph"] == "X"]
    assert names.count(("issue", "aten.abs.default")) == 3
    assert names.count(("op", "aten.abs.default")) == 2
    assert names.count(("op", "2 compiled operators")) == 4
