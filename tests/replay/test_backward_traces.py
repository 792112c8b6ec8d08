"""A backward pass that repeats is replayed, and nothing but the time can tell."""

import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from transformers import BertConfig, BertForMaskedLM, LlamaConfig, LlamaForCausalLM

import regent
from regent import S
from regent._common.limits import MAX_TRACES
from tests.replay import loops

SEEDS = range(int(os.environ.get("REGENT_TEST_SEEDS", "1")))


def forget_traces(mesh):
    mesh.replay = False
    mesh.replay = True
    return mesh


@pytest.fixture
def mesh(threads):
    return forget_traces(threads)


def replayed(mesh, action):
    before = mesh.stats()["replayed_ops"]
    action()
    return mesh.stats()["replayed_ops"] - before


def with_and_without_replay(mesh, run):
    """Asserts that `run` gives the same bits both ways, and returns how much was replayed."""
    mesh.replay = False
    try:
        before = mesh.stats()["replayed_ops"]
        expected = run()
        assert mesh.stats()["replayed_ops"] == before
    finally:
        mesh.replay = True
    torch.testing.assert_close(run(), expected, rtol=0, atol=0, equal_nan=True)
    return mesh.stats()["replayed_ops"] - before


class Loop:
    def __init__(self, mesh, **options):
        self.mesh, layers = mesh, [nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh()]
        self.model = regent.parallelize(nn.Sequential(*layers), mesh, **options)

    def forward(self, rows=4, scale=2.0):
        self.model.zero_grad()
        self.hidden = self.model(regent.distribute(torch.ones(rows, 4), self.mesh, dp=S(0)))
        return (self.hidden * scale).sum()

    def step(self, *args, between=lambda loss: None, **options):
        between(loss := self.forward(*args))
        loss.backward(**options)
        return loss

    def warm(self, *args, **options):
        assert [replayed(self.mesh, lambda: self.step(*args, **options)) for _ in range(4)][-1]
        return self


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("parallelism", loops.PARALLELISMS)
def test_a_loop_that_changes_course_keeps_every_bit(mesh, parallelism, seed):
    courses = loops.courses(f"{parallelism} {seed}", 30)
    assert with_and_without_replay(mesh, lambda: loops.train(mesh, parallelism, courses))


@pytest.mark.parametrize("name", loops.CHOICES)
def test_each_change_of_course_is_noticed(mesh, name):
    usual = {key: values[0] for key, values in loops.CHOICES.items()}
    usual["autocast"] = name == "between"  # Backward then gathers a cast's source in its place.
    courses = [usual] * 4
    for value in loops.CHOICES[name][1:]:
        courses += [usual | {name: value}, usual]
    pair = mesh.slice(tp=0)
    assert with_and_without_replay(pair, lambda: loops.train(pair, "fully sharded", courses))


def language_model(name):
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    if name == "bert":
        return BertForMaskedLM(BertConfig(**sizes, num_attention_heads=2)), None
    return LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=2)), regent.plans.llama()


@pytest.mark.parametrize(("name", "fully_shard"), [("llama", "dp"), ("bert", None)])
def test_a_stock_loop_replays_every_backward_on_processes(grid, name, fully_shard):
    """With two microbatches a step, two lengths in turn, and evaluation between steps."""
    counts = []

    def train():
        model, plan = language_model(name)
        regent.random.manual_seed(0)
        model = regent.parallelize(model, grid, plan, fully_shard, data_parallel="dp")
        optimizer, seen = torch.optim.AdamW(model.parameters(), 1e-2), []
        for step in range(8):
            for ids in torch.randint(32, (2, 4, 5 + step % 2)):
                mask = torch.arange(ids.shape[1]) < torch.randint(2, 5, (4, 1))
                loss = model.train()(ids, mask.long(), labels=ids.where(mask, -100)).loss / 2
                counts.append(replayed(grid, loss.backward))
            seen.append(regent.gather([p.grad for p in model.parameters()]))
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step(), optimizer.zero_grad()
            with torch.no_grad():
                seen.append(regent.gather(model.eval()(ids).logits))
        return seen

    with_and_without_replay(forget_traces(grid), train)
    assert min(counts[-4:]) > 100


def test_frozen_fully_sharded_weights_are_told_apart(mesh):
    def train():
        torch.manual_seed(0)
        frozen = [nn.Linear(4, 4).requires_grad_(False) for _ in range(2)]
        models = [regent.parallelize(nn.Sequential(f), mesh, fully_shard="dp") for f in frozen]
        x, grads = regent.distribute(torch.ones(4, 4, requires_grad=True), mesh, dp=S(0)), []
        for at in 0, 0, 0, 0, 1, 0, 1:
            x.grad = None
            models[at](x).sum().backward()
            grads.append(regent.gather(x.grad))
        return grads

    assert with_and_without_replay(mesh, train)


def test_a_replay_frees_the_graph_and_keeps_nothing(mesh):
    loop = Loop(mesh, fully_shard="dp").warm()
    live = mesh.stats()["live_tensors"]
    loss = loop.step()
    assert mesh.stats()["live_tensors"] == live + 1
    with pytest.raises(RuntimeError, match="backward through the graph a second time"):
        loss.backward()


def test_saved_tensors_go_as_a_replay_passes_them():
    """At its peak a worker holds the activations or the gradients, and not both."""
    peaks = []
    for replay in False, True:
        with regent.Simulator() as simulator:
            mesh = regent.proc_mesh(dp=1)
        mesh.replay = replay
        layers = [nn.Linear(64, 64, bias=False) for _ in range(16)]
        model = regent.parallelize(nn.Sequential(*layers), mesh)
        for _ in range(5):
            model.zero_grad()
            model(regent.distribute(torch.ones(64, 64), mesh)).sum().backward()
        assert bool(mesh.stats()["replayed_ops"]) == replay
        peaks.append(simulator.report().peak)
    assert peaks[1] <= peaks[0] < 16 * 64 * 64 * 4 * 2.5


def test_a_write_to_a_saved_tensor_raises_and_leaks_nothing(grid):
    def on_workers():
        count = regent.remote(lambda: torch.tensor(len(gc.get_referrers(torch.Tensor))))
        with grid.activate():
            return regent.inspect(count())

    loop = Loop(forget_traces(grid)).warm()
    before = on_workers()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loop.step(between=lambda loss: loop.hidden.detach().mul_(2))
    loop.step()
    assert on_workers() == before


def test_a_dropped_saved_tensor_raises_at_backward(mesh):
    loop = Loop(mesh).warm()
    with pytest.raises(regent.errors.DroppedError):
        loop.step(between=lambda loss: loop.hidden.drop())


def test_a_failure_in_forward_reaches_the_replayed_gradients():
    with pytest.raises(regent.RemoteError), regent.local_proc_mesh(dp=2) as mesh:
        model = regent.parallelize(nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4)), mesh)

        def step(index):
            model.zero_grad()
            ids = regent.distribute(torch.tensor([0, index]), mesh, dp=S(0))
            model(ids).square().sum().backward()
            return regent.gather(model[1].weight.grad)

        expected = [step(1) for _ in range(4)][-1]
        with pytest.raises(regent.RemoteError, match=r"(?s)embedding.*model\(ids\)"):
            step(9)
        assert replayed(mesh, lambda: torch.testing.assert_close(step(1), expected))
        step(9)


def test_explain_counts_the_collectives_of_a_replay(mesh):
    loop, reports = Loop(mesh, fully_shard="dp"), []
    for _ in range(5):
        with regent.explain() as report:
            count = replayed(mesh, loop.step)
        reports.append([(e.kind, e.count, e.bytes, e.reason, e.line) for e in report])
    assert count
    assert reports[-1] == reports[1]
    assert {"all_gather", "reduce_scatter"} <= {kind for kind, *_ in reports[-1]}


@pytest.mark.parametrize(
    ("change", "reason", "line"),
    [
        ({"args": (6,)}, "aten.addmm.default is not in the trace", "self.model(regent.distribute"),
        ({"args": (4, 3.0)}, "a number that an operator takes differs", "loss.backward("),
        ({"between": lambda loss: loss.register_hook(print)}, "a hook was reg", "loss.backward("),
        ({"between": lambda loss: loss.retain_grad()}, "retain_grad", "loss.backward("),
    ],
)
def test_explain_says_where_and_why_a_trace_was_left(mesh, change, reason, line):
    loop, change = Loop(mesh).warm(), dict(change)
    with regent.explain() as report:
        assert not replayed(mesh, lambda: loop.step(*change.pop("args", ()), **change))
    (departure,) = report.departures
    assert reason in departure.reason
    assert line in departure.line
    assert departure.reason in str(report)
    assert replayed(mesh, loop.step)


def test_a_formula_that_reads_a_known_value_is_not_replayed(mesh):
    def train():
        x, grads = regent.distribute(torch.ones(4, requires_grad=True), mesh, dp=S(0)), []
        for step in range(6):
            x.grad, mask = None, torch.arange(4) == step % 4
            base = regent.distribute(torch.arange(4.0), mesh)
            (base.masked_scatter(regent.distribute(mask, mesh), x) * base).sum().backward()
            (x * torch.tensor(float(step))).sum().backward()
            grads.append(regent.gather(x.grad))
        return grads

    with_and_without_replay(mesh, train)


def test_plain_operands_are_uploaded_anew_for_each_replay(mesh):
    """As a count of labels is, or a loss scale."""

    def train():
        torch.manual_seed(0)
        loop, grads = Loop(mesh), []
        for step in range(8):
            loop.forward()
            a, b = torch.tensor(step + 2.0), torch.tensor(step + 3.0)
            scaled = loop.hidden * a * torch.rand(4) / (a if step == 5 else b)
            nn.functional.cross_entropy(scaled, torch.randint(4, (4,))).backward()
            grads.append(regent.gather(loop.model[0].weight.grad))
        return grads

    assert with_and_without_replay(mesh, train)


@pytest.mark.parametrize("maker", ["an earlier step", "another thread"])
def test_a_graph_that_the_tape_lacks_is_not_replayed(mesh, maker):
    """It saves no tensor, so nothing but its node knows the factor."""
    x, ones = (regent.distribute(torch.ones(2), mesh) for _ in range(2))
    x.requires_grad_()

    def check(y, factor):
        x.grad = None
        y.backward(ones, retain_graph=True)
        assert x.grad.tolist() == [factor] * 2

    with ThreadPoolExecutor(1) as other:
        for factor in 2, 3:
            y = x * factor
            for _ in range(4):
                if maker == "another thread":
                    other.submit(check, x * factor, factor).result()
                else:
                    check(y, factor)


def test_what_came_before_forward_does_not_count(mesh):
    """Here a log of the loss and an average of the weights, each with a number that changes."""
    loop, counts = Loop(mesh, fully_shard="dp"), []
    for step in range(1, 7):
        before = mesh.stats()["replayed_ops"]
        (loop.step() / step).item()
        torch.zeros_like(weight := loop.model[0].weight.data).add_(weight, alpha=1 / step)
        counts.append(mesh.stats()["replayed_ops"] - before)
    assert counts[-1]


def test_a_first_write_to_a_view_counts(mesh):
    def train():
        x, grads = regent.distribute(torch.ones((), requires_grad=True), mesh), []
        weights = regent.distribute(torch.arange(3.0), mesh)
        for at in 1, 1, 1, 1, 2:
            x.grad, slots = None, torch.zeros_like(weights)
            slots[at].copy_(x)
            (slots * weights).sum().backward()
            grads.append(regent.gather(x.grad))
        return grads

    assert with_and_without_replay(mesh, train)


def test_explain_says_why_a_loop_never_repeats(mesh):
    loop = Loop(mesh)
    with regent.explain() as report:
        for step in range(8):
            loop.step(4, 1 / (step + 1))
    assert "a number that an operator takes differs" in report.departures[-1].reason


@pytest.mark.parametrize("write", ["a step", "an input", "a reshape"])
def test_a_pass_that_fails_leaves_what_eager_does(mesh, write):
    def train():
        torch.manual_seed(0)
        model = Loop(mesh).model
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(6):
            loss = model(x := regent.distribute(torch.ones(4, 4), mesh)).sum()
            if step == 5:
                {"a step": optimizer.step, "an input": x.zero_, "a reshape": x.t_}[write]()
                break
            optimizer.zero_grad()
            loss.backward()
        optimizer.zero_grad()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
        return regent.gather([parameter.grad for parameter in model.parameters()])

    assert with_and_without_replay(mesh, train)


def test_many_shapes_make_few_traces(mesh):
    loop, shapes = Loop(mesh.slice(tp=0)), range(2, 2 + 2 * MAX_TRACES)
    counts = [replayed(mesh, lambda n=n: loop.step(n)) for _ in range(4) for n in shapes]
    assert 0 < sum(map(bool, counts[-len(shapes) :])) <= MAX_TRACES


def test_threads_replay_their_own_models(mesh):
    pair, results = [Loop(mesh).warm(), Loop(mesh, fully_shard="dp").warm()], {}

    def train(loop):
        for _ in range(12):
            loop.step()
            results.setdefault(loop, []).append(regent.gather(loop.model[0].weight.grad))

    def both():
        workers = [threading.Thread(target=train, args=(loop,)) for loop in pair]
        [worker.start() for worker in workers], [worker.join() for worker in workers]

    assert replayed(mesh, both)
    for first, *others in map(results.get, pair):
        torch.testing.assert_close(others, [first] * 11)


def test_a_pass_over_per_rank_tensors_ends_its_tape(threads):
    with threads.activate():
        weight = torch.randn(2, requires_grad=True)
        for _ in range(3):
            (weight * threads.rank("dp")).sum().backward()
    assert not threads._place.tapes.own().calls
