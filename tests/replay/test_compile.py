"""A replay gives what running the function would, or the call raises."""

import copy
import gc
import random

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import regent
from regent import I, P, R, S, V, errors, inspect, spmd
from regent._common import limits


@pytest.fixture
def mesh(grid):
    with grid.activate():
        yield grid


def counted(function, **options):
    """`function` compiled, with a list that grows whenever its body runs."""
    runs = []

    def body(*args, **kwargs):
        runs.append(None)
        return function(*args, **kwargs)

    return regent.compile(body, **options), runs


def everywhere(tensor):
    return [value.tolist() for value in regent.fetch_shards(tensor).result()]


@pytest.mark.parametrize(("verify", "bodies"), [(True, 2), (False, 1)])
def test_the_body_stops_running_and_each_call_is_one_message(mesh, verify, bodies):
    rank = mesh.rank("dp")
    compiled, runs = counted(lambda x: ((x + rank).reduce("dp") * 2).sin(), verify=verify)
    arguments = [torch.full((3,), float(k)) for k in range(5)]
    results = [compiled(x) for x in arguments[:4]]
    gc.collect()  # Or the frees of earlier tests' tensors may be a message.
    before = mesh.stats()
    results.append(compiled(arguments[4]))
    after = mesh.stats()

    assert len(runs) == bodies
    assert after["messages"] - before["messages"] == after["ops"] - before["ops"] == 1
    assert after["collectives"]["all_reduce"] - before["collectives"]["all_reduce"] == 1
    for k, result in enumerate(results):
        assert_close(inspect(result), torch.full((3,), 4.0 * k + 2).sin())


def test_a_long_recording_goes_in_pieces_and_a_replay_stays_small(mesh):
    def chain(x):
        for _ in range(3 * limits.BATCH_COMMANDS):
            x = x + 1
        return x

    compiled, x = regent.compile(chain, verify=False), torch.zeros(2) + mesh.rank("tp")
    start = mesh.stats()
    compiled(x)
    recorded = mesh.stats()
    results = [compiled(x), compiled(x)]

    assert recorded["messages"] - start["messages"] >= 3
    assert mesh.stats()["bytes_via_controller"] - recorded["bytes_via_controller"] < 500
    assert inspect(results[1], dp=0, tp=1).tolist() == [3 * limits.BATCH_COMMANDS + 1] * 2


def live_bytes(ignored):
    gc.collect()
    tensors = [o for o in gc.get_objects() if type(o) is torch.Tensor and o.numel() == 12_345]
    return torch.tensor(len(tensors))


def test_a_temporary_is_freed_at_its_last_use(mesh):
    count = regent.remote(live_bytes, propagate=lambda x: torch.tensor(0))

    def hoard(x):
        kept = [x + 1]
        for _ in range(10):
            kept.append(kept[-1] + 1)
        return count(kept[-1].sum())

    compiled, x = regent.compile(hoard), torch.zeros(12_345)
    assert inspect(hoard(x)) >= 12
    assert [inspect(compiled(x)).item() for _ in range(3)] == [1, 1, 1]


def test_the_key_covers_values_layouts_aliasing_and_modes(mesh):
    compiled, runs = counted(lambda a, b, k: a.add_(k) @ b.T, verify=False)

    def check(a, b, k):
        plain_a = inspect(a)
        plain_b = plain_a if b is a else inspect(b)
        before = len(runs)
        assert_close(inspect(compiled(a, b, k)), plain_a.add_(k) @ plain_b.T)
        return len(runs) - before

    def ones(*shape):
        return torch.ones(shape) * 2

    assert check(ones(2, 2), ones(2, 2), 1) == 1
    assert check(ones(2, 2), ones(2, 2), 1) == 0
    assert check(ones(2, 2), ones(2, 2), 1.0) == check(ones(2, 2), ones(2, 2), 2) == 1
    assert check(ones(3, 2), ones(2, 2), 1) == check(ones(2, 2).T, ones(2, 2), 1) == 1
    assert check(*[ones(2, 2)] * 2, 1) == 1
    with torch.no_grad():
        assert check(ones(2, 2), ones(2, 2), 1) == 1
    with torch.autocast("cpu", torch.bfloat16):
        assert compiled(ones(2, 2), ones(2, 2), 1).dtype == torch.bfloat16


def test_rows_of_one_tensor_share_a_recording(mesh):
    data = torch.arange(12.0).view(4, 3)
    compiled, runs = counted(lambda row: (row[1:], row.sum()), verify=False)
    for index in range(4):
        view, total = compiled(data[index])
        assert view.storage_offset() == 3 * index + 1
        assert inspect(total) == 9 * index + 3
        assert inspect(view).tolist() == [3 * index + 1, 3 * index + 2]
    assert len(runs) == 1


def test_a_command_that_addresses_storage_is_recorded_for_each_offset(mesh):
    data = torch.arange(12.0).view(4, 3)
    compiled = regent.compile(lambda row: row.as_strided((2,), (1,)).clone(), verify=False)
    assert [inspect(compiled(data[k]))[0].item() for k in range(4)] == [0, 3, 6, 9]


def test_writes_recur_and_reach_aliases_made_later(mesh):
    total = torch.zeros(4)
    compiled = regent.compile(lambda x: (total.add_(x), x.mul_(2))[1])
    x = torch.ones(4)
    assert compiled(x) is x
    view = total[2:]
    for _ in range(3):
        compiled(x)
    assert inspect(view).tolist() == [15, 15]
    assert inspect(x).tolist() == [16] * 4


def test_autograd_notices_a_replay_s_write_to_what_it_saved(mesh):
    scale = torch.ones(2) * 2
    compiled = regent.compile(lambda: scale.add_(1) * 1, verify=False)
    compiled()
    loss = (torch.ones(2, requires_grad=True) * scale).sum()
    compiled()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_outputs_are_fresh_and_alias_as_they_did(mesh):
    def both(x):
        y = x + 1
        return {"whole": y, "part": y[1:], "again": y, "label": "text"}

    compiled = regent.compile(both)
    results = [compiled(torch.ones(3) * k) for k in range(4)]
    results[3]["part"].zero_()
    assert [inspect(r["whole"]).tolist() for r in results[2:]] == [[3, 3, 3], [4, 0, 0]]
    assert results[3]["again"] is results[3]["whole"]
    assert results[3]["label"] == "text"


def test_what_escapes_is_dropped_unless_it_is_returned(mesh):
    kept = []

    def leaky(x):
        kept.extend([x + 1, x[0], x + 2])
        return kept[2]

    x = torch.ones(2)
    regent.compile(leaky)(x)
    assert [tensor.dropped for tensor in (*kept, x)] == [True, True, False, False]
    assert inspect(kept[2]).tolist() == [3, 3]
    with pytest.raises(errors.DroppedError):
        kept[0] + 1


def test_a_nested_call_is_inlined(mesh):
    inner, runs = counted(lambda x: x * 2)
    outer = regent.compile(lambda x: inner(inner(x)) + 1)
    assert [inspect(outer(torch.ones(()) * k)).item() for k in range(4)] == [1, 5, 9, 13]
    assert len(runs) == 4


def test_a_recording_spans_meshes_and_streams(mesh):
    first, second, side = mesh.slice(dp=0), mesh.slice(dp=1), regent.Stream("side")

    def relay(x):
        y = (x + 1).to_mesh(second)
        lent, borrow = side.borrow(y, mutable=True)
        with borrow, side.activate():
            lent.mul_(3)
        return y.reduce("tp")

    compiled = regent.compile(relay)
    for k in range(4):
        result = compiled(first.rank("tp") + k)
        assert result.mesh == second
        assert everywhere(result) == [3 * (2 * k + 3)] * 2


def test_remote_functions_and_their_groups_replay(mesh):
    def summed(x, group):
        torch.distributed.all_reduce(x := x.clone(), group=group)
        return x

    group, remote = mesh.process_group("tp"), regent.remote(summed)
    compiled = regent.compile(lambda x: remote(x * 2, group))
    for k in range(4):
        assert everywhere(compiled(mesh.rank("tp") + k)) == [4 * k + 2] * 4


def test_types_survive_a_replay(mesh):
    weight = spmd.assert_type(torch.ones(2, requires_grad=True), {"dp": R, "tp": I})

    def step(x):
        loss = spmd.reinterpret((weight * x).sum(), "dp", src=V, dst=P)
        loss.backward()
        return loss

    compiled = regent.compile(step)
    for _ in range(4):
        loss = compiled(spmd.assert_type(torch.ones(2) * mesh.rank("dp"), {"tp": I}))
    assert regent.type_of(loss) == regent.type_of(weight.grad) == {"dp": P, "tp": I}
    assert inspect(weight.grad.reduce("dp")).tolist() == [4, 4]
    with pytest.raises(regent.SpmdTypeError, match="Invariant"):
        compiled(spmd.assert_type(torch.ones(2), {"dp": V, "tp": V}))


def test_a_fetch_inside_is_a_future_for_each_run(mesh):
    def peek(x):
        future = regent.fetch_shard(x)
        x.add_(10)
        return future

    compiled = regent.compile(peek)
    futures = [compiled(torch.ones(()) * k) for k in range(4)]
    assert [future.result().item() for future in futures] == [0, 1, 2, 3]


def test_draws_are_those_of_eager_code(mesh):
    own = torch.Generator()

    def noisy(x):
        return nn.functional.dropout(x + mesh.rank("dp")) + torch.rand(8, generator=own)

    def run(function):
        torch.manual_seed(1), own.manual_seed(2)
        return [everywhere(function(torch.ones(8))) for _ in range(4)] + [everywhere(torch.rand(2))]

    assert run(regent.compile(noisy)) == run(noisy)


# Nothing goes stale


def test_verification_shows_where_two_runs_diverge(mesh):
    scale = iter([2, 3])
    compiled = regent.compile(lambda x: (x + 1) * next(scale))
    compiled(torch.ones(2))
    with pytest.raises(RuntimeError, match=r"(?s)diverge at command 1.*first run.*scale.*second"):
        compiled(torch.ones(2))


def test_a_captured_tensor_that_is_replaced_or_reshaped_is_noticed(mesh):
    state = {"w": torch.ones(2, 2) * 2}
    compiled = regent.compile(lambda: state["w"][0] + 0, verify=False)
    assert inspect(compiled()).tolist() == [2, 2]
    state["w"] = torch.arange(4.0).view(2, 2) + 0
    assert inspect(compiled()).tolist() == [0, 1]
    old = state["w"].detach()
    state["w"].t_()
    assert inspect(compiled()).tolist() == [0, 2]
    assert inspect(old)[0].tolist() == [0, 1]


def test_a_captured_number_that_the_controller_knows_is_read_on_the_workers(mesh):
    count = torch.tensor(0)
    compiled = regent.compile(lambda: count.add_(1) * 1)
    assert [compiled().item() for _ in range(4)] == [1, 2, 3, 4]
    assert count.item() == 4


def test_a_plain_tensor_that_changes_is_noticed(grid):
    offset, x = torch.ones(2), grid.rank("dp")
    compiled = regent.compile(lambda x: x + offset * 2, verify=False)
    assert inspect(compiled(x)).tolist() == [2, 2]
    offset.add_(1)
    assert inspect(compiled(x)).tolist() == [4, 4]


def test_a_module_s_mode_and_frozen_weights_are_noticed(mesh):
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(1.0))
    compiled, x = regent.compile(lambda x: model(x).sum()), torch.ones(4)
    for _ in range(3):
        assert compiled(x).item() == 0
    model.eval()
    assert_close(inspect(compiled(x)), inspect(model(x).sum()))
    model.requires_grad_(False)
    assert not compiled(x).requires_grad


def test_drops_and_borrows_are_checked_at_each_replay(mesh):
    captured, x = torch.ones(2) * 2, torch.ones(2) * 3
    compiled = regent.compile(lambda x: captured.add_(x) + 1, verify=False)
    compiled(x)
    with (
        regent.Stream("side").borrow(captured)[1],
        pytest.raises(errors.BorrowedWriteError),
    ):
        compiled(x)
    assert inspect(compiled(x)).tolist() == [9, 9]
    x.drop()
    with pytest.raises(errors.DroppedError):
        compiled(x)


PLAIN = torch.zeros(2)
REFUSED = {
    "waits for a fetch": lambda x: x.sum().item(),
    "depends on the data": lambda x: x.nonzero(),
    "steps an optimizer": lambda x: torch.optim.SGD([x], 0.1).step(),
    "seeds or restores": lambda x: torch.manual_seed(5) and torch.rand_like(x),
    "random numbers on the controller": lambda x: x + torch.rand(2),
    "writes to a plain tensor": lambda x: PLAIN.add_(1),
    "changes the shape": lambda x: x.unsqueeze_(0),
    "has to end there": lambda x: regent.Stream("side").borrow(x),
}


@pytest.mark.parametrize("problem", REFUSED)
def test_what_cannot_be_replayed_raises_and_changes_nothing(grid, problem):
    x = grid.rank("dp") + torch.ones(2)

    def function(x):
        x.add_(1)
        return REFUSED[problem](x)

    gc.collect()
    live = grid.stats()["live_tensors"]
    with pytest.raises(RuntimeError, match=problem):
        regent.compile(function)(x)
    assert inspect(x + 0).tolist() == [1, 1]
    gc.collect()
    assert grid.stats()["live_tensors"] == live


def test_python_s_random_numbers_are_never_replayed(mesh):
    compiled = regent.compile(lambda x: x * random.random(), verify=False)
    compiled(torch.ones(2))
    with pytest.raises(RuntimeError, match="Python's or NumPy's generator"):
        compiled(torch.ones(2))


def test_a_refusal_names_the_line(mesh):
    with pytest.raises(RuntimeError, match=r"(?s)test_compile.py:\d+  .*if x.sum\(\).*torch.where"):
        regent.compile(lambda x: x if x.sum() else -x)(torch.ones(2))


def test_bad_arguments_are_refused(grid):
    compiled = regent.compile(lambda x: x)
    with pytest.raises(errors.PlainTensorError, match=r"distribute"):
        compiled(torch.ones(2))
    with pytest.raises(TypeError, match="must be hashable"):
        compiled({1, 2})
    with pytest.raises(ValueError, match="unknown backend"):
        regent.compile(torch.sin, backend="nothing")


def test_a_borrow_from_outside_can_be_used_and_not_ended(mesh):
    side, x = regent.Stream("side"), torch.ones(2) * 2
    lent, borrow = side.borrow(x)
    with borrow, side.activate():
        compiled = regent.compile(lambda k: lent * k)
        assert [inspect(compiled(torch.ones(()) * k))[0].item() for k in range(4)] == [0, 2, 4, 6]
        with pytest.raises(RuntimeError, match="ends a borrow that began outside"):
            regent.compile(borrow.drop)()


def test_two_controllers_cannot_share_a_recording(grid, threads):
    with pytest.raises(RuntimeError, match="a local mesh and a process mesh"):
        regent.compile(lambda a, b: (a + 1, b + 1))(grid.rank("dp"), threads.rank("dp"))


def test_the_cache_is_bounded_and_says_when_it_never_hits(threads):
    compiled, x = regent.compile(lambda x, k: x + k), threads.rank("dp")
    with pytest.warns(RuntimeWarning, match="without a replay"):
        results = [compiled(x, k) for k in range(limits.MAX_RECORDINGS + 5)]
    assert len(compiled._cache) == limits.MAX_RECORDINGS
    assert inspect(results[-1]) == limits.MAX_RECORDINGS + 4


# Failures


@pytest.mark.parametrize("healthy_runs", [0, 3])
def test_a_worker_s_error_names_the_recorded_line_and_spoils_all_it_leaves(mesh, healthy_runs):
    table, total = torch.arange(3.0), torch.zeros(()) + mesh.rank("dp")

    def look_up(index):
        early = index + 1
        found = table.index_select(0, index.view(1))
        total.add_(found.reduce("dp")[0])
        return early

    compiled = regent.compile(look_up)
    for _ in range(healthy_runs):
        compiled(mesh.rank("dp"))
    early = compiled(mesh.rank("dp") * 7)
    for spoiled in (early, total):
        with pytest.raises(regent.RemoteError, match=r"index_select.* dp=1.*\n.*found = table"):
            inspect(spoiled)
    total.zero_()
    del early
    assert inspect(compiled(mesh.rank("dp")), dp=1, tp=0) == 2
    assert inspect(total) == 1
    assert inspect(table).tolist() == [0, 1, 2]


def test_replays_leave_nothing_behind(threads):
    def table_sizes():
        threads.stats()
        regent.fetch_shards(threads.rank()).result()
        workers = threads._place.session.link._workers.values()
        tables = [list(worker.streams.main.values.by_id.values()) for worker in workers]
        return [sum(map(torch.is_tensor, table)) for table in tables]

    x = threads.rank("dp") + torch.ones(2)
    gc.collect()
    live, sizes = threads.stats()["live_tensors"], table_sizes()
    compiled = regent.compile(lambda x: (x.sin().reduce("dp"), x.sort(), x[0]))
    for _ in range(4):
        compiled(x)
    assert threads.stats()["live_tensors"] == live
    assert all(abs(now - then) <= 1 for now, then in zip(table_sizes(), sizes, strict=True))


# Gradients


def small_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2)).double()


def assert_same_gradients(model, reference):
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close(regent.gather(ours.grad), theirs.grad)


def forward_and_backward(model, x):
    model(x).square().mean().backward()


def clearing_first(model, x):
    model.zero_grad()
    forward_and_backward(model, x)


def halving_afterwards(model, x):
    forward_and_backward(model, x)
    for parameter in model.parameters():
        parameter.grad.mul_(0.5)


def twice(model, x):
    forward_and_backward(model, x)
    forward_and_backward(model, x * 2)


@pytest.mark.parametrize("step", [forward_and_backward, clearing_first, halving_afterwards, twice])
def test_gradients_accumulate_and_buffers_move_as_in_one_process(threads, step):
    reference = small_model()
    model = regent.parallelize(copy.deepcopy(reference), threads, {"0.weight": {"tp": S(0)}})
    compiled, runs = counted(step)
    for turn in range(8):
        x = torch.randn(6, 4, dtype=torch.float64)
        step(reference, x), compiled(model, regent.distribute(x, threads, dp=S(0)))
        assert_same_gradients(model, reference)
        if turn % 3 == 2:
            model.zero_grad(), reference.zero_grad()
    assert_close(regent.gather(dict(model.named_buffers())), dict(reference.named_buffers()))
    assert len(runs) <= 4


@pytest.mark.parametrize("fully_shard", [None, "dp"])
def test_a_compiled_call_is_differentiable(threads, fully_shard):
    reference = small_model()
    plan = {"0.weight": {"tp": S(0)}}
    model = regent.parallelize(copy.deepcopy(reference), threads, plan, fully_shard)
    compiled, runs = counted(lambda x: (model(x), x.exp()))
    for _ in range(5):
        x = torch.randn(6, 4, dtype=torch.float64, requires_grad=True)
        placed = regent.distribute(x, threads, dp=S(0))
        # Two calls are alive at once, and one's second output is never used.
        (reference(x * 2).sin().sum() + reference(x).sum() * x.exp().mean()).backward()
        (first, _), (second, other) = compiled(placed * 2), compiled(placed)
        (first.sin().sum() + second.sum() * other.mean()).backward()
        assert_close(regent.gather(placed.grad), x.grad)
        assert_same_gradients(model, reference)
    assert len(runs) <= 5


def test_backward_inside_reaches_arguments_and_what_they_came_from(mesh):
    compiled = regent.compile(lambda a, b: (a * b).sum().backward())
    leaf, other = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    for _ in range(4):
        compiled(leaf, other * 3)
    assert inspect([leaf.grad, other.grad])[0].tolist() == [12, 12]
    assert inspect(other.grad).tolist() == [12, 12]


def test_a_hook_runs_once_for_each_gradient_of_a_compiled_call(mesh):
    weight = torch.ones(2, requires_grad=True)
    weight.register_hook(lambda grad: grad * 10)
    compiled = regent.compile(lambda x: (weight * x).sum())
    for _ in range(3):
        compiled(torch.ones(2) * 2).backward()
    assert inspect(weight.grad).tolist() == [60, 60]


def test_a_write_to_what_a_compiled_call_saved_is_an_error(mesh):
    weight, x = torch.ones(2, requires_grad=True), torch.ones(2) * 2
    loss = regent.compile(lambda x: (weight * x).sum())(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_captured_tensor_with_a_history_is_refused(mesh):
    doubled = torch.ones(2, requires_grad=True) * 2
    with pytest.raises(errors.RequiresGradError, match=r"(?s)Pass it as an argument"):
        regent.compile(lambda: doubled.sum())()
