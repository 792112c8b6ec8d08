"""A compiled function gives what the function would, whether or not its Python runs."""

import collections
import copy
import cProfile
import dataclasses
import gc
import random
import re
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import regent
from regent import I, P, R, S, V, errors, inspect, spmd
from regent._common import limits
from tests.replay.counting import counted


@pytest.fixture
def mesh(grid):
    with grid.activate():
        yield grid


def everywhere(tensor):
    return [value.tolist() for value in regent.fetch_shards(tensor).result()]


@pytest.mark.parametrize("verify", [True, False])
def test_the_body_stops_running_and_each_call_is_one_message(mesh, verify):
    rank = mesh.rank("dp")
    compiled, runs = counted(lambda x: ((x + rank).reduce("dp") * 2).sin(), verify=verify)
    arguments = [torch.full((3,), float(k)) for k in range(5)]
    results = [compiled(x) for x in arguments[:4]]
    gc.collect()  # Or the frees of earlier tests' tensors may be a message.
    before = mesh.stats()
    results.append(compiled(arguments[4]))
    after = mesh.stats()

    assert len(runs) == 2
    assert after["messages"] - before["messages"] == after["ops"] - before["ops"] == 1
    assert after["collectives"]["all_reduce"] - before["collectives"]["all_reduce"] == 1
    for k, result in enumerate(results):
        assert_close(inspect(result), torch.full((3,), 4.0 * k + 2).sin())


def test_a_long_recording_goes_in_pieces_and_a_replay_stays_small(mesh):
    def chain(x):
        for _ in range(3 * limits.BATCH_COMMANDS):
            x = x + 1
        return x

    compiled, x = regent.compile(chain), torch.zeros(2) + mesh.rank("tp")
    compiled(x)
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
    assert [inspect(compiled(x)).item() for _ in range(4)][2:] == [1, 1]


def test_the_key_covers_values_layouts_aliasing_and_modes(mesh):
    compiled, runs = counted(lambda a, b, k: a.add_(k) @ b.T)

    def check(a, b, k):
        plain_a = inspect(a)
        plain_b = plain_a if b is a else inspect(b)
        before = len(runs)
        assert_close(inspect(compiled(a, b, k)), plain_a.add_(k) @ plain_b.T)
        return len(runs) - before

    def ones(*shape):
        return torch.ones(shape) * 2

    assert [check(ones(2, 2), ones(2, 2), 1) for _ in range(3)] == [1, 1, 0]
    assert check(ones(2, 2), ones(2, 2), 1.0) == check(ones(2, 2), ones(2, 2), 2) == 1
    assert check(ones(3, 2), ones(2, 2), 1) == check(ones(2, 2).T, ones(2, 2), 1) == 1
    assert check(*[ones(2, 2)] * 2, 1) == 1
    with torch.no_grad():
        assert check(ones(2, 2), ones(2, 2), 1) == 1
    with torch.autocast("cpu", torch.bfloat16):
        assert compiled(ones(2, 2), ones(2, 2), 1).dtype == torch.bfloat16


def test_rows_of_one_tensor_share_a_recording(mesh):
    data = torch.arange(12.0).view(4, 3)
    compiled, runs = counted(lambda row: (row[1:], row.sum()))
    for index in range(4):
        view, total = compiled(data[index])
        assert view.storage_offset() == 3 * index + 1
        assert inspect(total) == 9 * index + 3
        assert inspect(view).tolist() == [3 * index + 1, 3 * index + 2]
        assert view._base is data._base
    assert len(runs) == 2


def test_a_command_that_addresses_storage_is_recorded_for_each_offset(mesh):
    data = torch.arange(12.0).view(4, 3)
    compiled = regent.compile(lambda row: row.as_strided((2,), (1,)).clone())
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
    compiled = regent.compile(lambda: scale.add_(1) * 1)
    compiled(), compiled()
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


def test_what_the_function_keeps_stays_valid(mesh):
    kept = []
    compiled = regent.compile(lambda x: kept.append(x + 1))
    for k in range(4):
        compiled(torch.ones(()) * k)
    assert inspect(kept) == [1, 2, 3, 4]


def test_results_are_the_views_and_the_detached_aliases_that_they_were(mesh):
    def aliases(x):
        y = x * 2
        return x, x[1:], x.detach(), x.detach()[1:], x[1:].detach(), y, y.view(2, 2), *y.split(2)

    def relations(function):
        x, weight = torch.arange(4.0) + 1, torch.ones(3, requires_grad=True)
        results = function(x)
        bases = [[other is t._base for other in results] for t in results]
        results[1].mul_(weight), results[-1].zero_()
        x.sum().backward()
        flags = [(t._is_view(), t.requires_grad, t._version) for t in results]
        return results[0] is x, bases, flags, [t.tolist() for t in (*results, weight.grad)]

    compiled, runs = counted(aliases)
    assert [relations(compiled) for _ in range(4)] == [relations(aliases)] * 4
    assert len(runs) == 2


@dataclasses.dataclass
class Sample:
    x: torch.Tensor
    tags: set


class Batch(collections.UserDict):
    x = property(lambda self: self["x"])


class Box:
    __hash__ = None

    def __init__(self, x):
        self.x = x


@pytest.mark.parametrize(
    "pack",
    [Box, lambda x: Sample(x, {1}), lambda x: Batch(x=x)],
    ids=["object", "dataclass", "mapping"],
)
def test_arguments_and_results_may_be_any_objects(mesh, pack):
    compiled, runs = counted(lambda given, then: (pack(then(given.x)), given))
    arguments = [pack(torch.ones(()) * k) for k in range(5)]
    results = [compiled(given, lambda x: x + 1) for given in arguments]
    assert [inspect(made.x) for made, _ in results] == [1, 2, 3, 4, 5]
    assert all(same is given for (_, same), given in zip(results, arguments, strict=True))
    assert len(runs) <= 3


def test_a_plain_argument_is_uploaded_for_each_replay(grid):
    reference = nn.Linear(3, 2)
    model = regent.parallelize(copy.deepcopy(reference), grid, data_parallel="dp")
    compiled, runs = counted(lambda x, y: (model(x) - y).square().sum().backward())
    for _ in range(5):
        x, y = torch.randn(4, 3), torch.randn(4, 2)
        compiled(x, y), (reference(x) - y).square().sum().backward()
        assert_same_gradients(model, reference)
    assert len(runs) == 2


def test_a_plain_argument_that_the_controller_computes_with_is_a_guard(grid):
    compiled, runs = counted(lambda x, k: x + k * 2)
    found = [inspect(compiled(grid.rank("dp"), torch.tensor(k))) for k in (1, 1, 1, 2, 1)]
    assert (found, len(runs)) == ([2, 2, 2, 4, 2], 3)


def test_a_nested_call_is_inlined(mesh):
    inner = regent.compile(lambda x: x * 2)
    outer, runs = counted(lambda x: inner(inner(x)) + 1)
    assert [inspect(outer(torch.ones(()) * k)).item() for k in range(4)] == [1, 5, 9, 13]
    assert len(runs) == 2


def test_a_recording_spans_meshes_and_streams(mesh):
    first, second, side = mesh.slice(dp=0), mesh.slice(dp=1), regent.Stream("side")

    def relay(x):
        y = (x + 1).to_mesh(second)
        lent, borrow = side.borrow(y, mutable=True)
        with borrow, side.activate():
            lent.mul_(3)
        return y.reduce("tp")

    compiled, runs = counted(relay)
    for k in range(4):
        result = compiled(first.rank("tp") + k)
        assert result.mesh == second
        assert everywhere(result) == [3 * (2 * k + 3)] * 2
    assert len(runs) == 2


def test_remote_functions_and_their_groups_replay(mesh):
    def summed(x, group):
        torch.distributed.all_reduce(x := x.clone(), group=group)
        return x

    group, remote = mesh.process_group("tp"), regent.remote(summed)
    compiled, runs = counted(lambda x: remote(x * 2, group))
    for k in range(4):
        assert everywhere(compiled(mesh.rank("tp") + k)) == [4 * k + 2] * 4
    assert len(runs) == 2


def test_all_that_a_remote_function_takes_along_is_guarded(mesh):
    box = Box(1)
    remote = regent.remote(lambda t: t * box.x, propagate=lambda t: t.clone())
    compiled, runs = counted(lambda t: remote(t))
    for box.x in 1, 1, 1, 2, 2:
        assert inspect(compiled(torch.ones(()) * 3)) == 3 * box.x
    assert len(runs) == 3, compiled.explain()


def test_types_survive_a_replay(mesh):
    weight = spmd.assert_type(torch.ones(2, requires_grad=True), {"dp": R, "tp": I})

    def step(x):
        loss = spmd.reinterpret((weight * x).sum(), "dp", src=V, dst=P)
        loss.backward()
        return loss

    compiled, runs = counted(step)
    for _ in range(4):
        loss = compiled(spmd.assert_type(torch.ones(2) * mesh.rank("dp"), {"tp": I}))
    assert regent.type_of(loss) == regent.type_of(weight.grad) == {"dp": P, "tp": I}
    assert inspect(weight.grad.reduce("dp")).tolist() == [4, 4]
    assert len(runs) == 2
    with pytest.raises(regent.SpmdTypeError, match="Invariant"):
        compiled(spmd.assert_type(torch.ones(2), {"dp": V, "tp": V}))


def test_a_fetch_inside_is_a_future_for_each_run(mesh):
    def peek(x):
        future = regent.fetch_shard(x)
        x.add_(10)
        return future

    compiled, runs = counted(peek)
    futures = [compiled(torch.ones(()) * k) for k in range(4)]
    assert [future.result().item() for future in futures] == [0, 1, 2, 3]
    assert len(runs) == 2


def test_draws_are_those_of_eager_code(mesh):
    own = torch.Generator()

    def noisy(x):
        return nn.functional.dropout(x + mesh.rank("dp")) + torch.rand(8, generator=own)

    def run(function):
        torch.manual_seed(1), own.manual_seed(2)
        return [everywhere(function(torch.ones(8))) for _ in range(4)] + [everywhere(torch.rand(2))]

    compiled, runs = counted(noisy)
    assert (run(compiled), len(runs)) == (run(noisy), 2)


# Nothing goes stale


def test_a_read_of_a_known_value_chooses_the_recording(grid):
    def branch(x, mask):
        return x + 1 if (mask[1:] != 0).all() else x * int(mask.sum())

    compiled, runs = counted(branch)
    full, short, shorter = [1, 1, 1, 1], [1, 1, 1, 0], [1, 1, 0, 0]
    before = grid.stats()["round_trips"]
    results, expected = [], []
    for mask in full, full, [0, 1, 2, 3], short, [1, 0, 1, 1], full, shorter, short, shorter:
        arguments = torch.randn(4), torch.tensor(mask)
        results.append(compiled(*regent.distribute(arguments, grid, dp=S(0))))
        expected.append(branch(*arguments))
    assert (len(runs), grid.stats()["round_trips"]) == (4, before)
    assert_close(regent.gather(results), expected)


def test_a_read_of_a_known_number_or_of_a_row_is_a_guard(mesh):
    rows = torch.tensor([[1, 1], [1, 1], [1, 1], [1, 2], [1, 1]])
    compiled, runs = counted(lambda row, k: row * int(row.sum()) * float(k + 1))
    pairs = zip(rows, (0.0, 0.0, 0.0, 0.0, 1.0), strict=True)
    found = [compiled(row, torch.tensor(k)).tolist() for row, k in pairs]
    assert (found, len(runs)) == ([[2, 2], [2, 2], [2, 2], [3, 6], [4, 4]], 4)


def test_a_replay_s_write_ends_what_the_controller_knows(grid):
    compiled, runs = counted(lambda ids: ids.add_(1))
    for _ in range(4):
        assert compiled(regent.distribute(torch.arange(2), grid)).tolist() == [1, 2]
    assert len(runs) == 2


def test_a_captured_tensor_that_is_replaced_or_reshaped_is_noticed(mesh):
    state = {"w": torch.ones(2, 2) * 2}
    compiled = regent.compile(lambda: state["w"][0] + 0)
    assert [inspect(compiled()).tolist() for _ in range(3)] == [[2, 2]] * 3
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
    compiled = regent.compile(lambda x: x + offset * 2)
    assert [inspect(compiled(x)).tolist() for _ in range(3)] == [[2, 2]] * 3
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
    compiled = regent.compile(lambda x: captured.add_(x) + 1)
    compiled(x), compiled(x)
    with (
        regent.Stream("side").borrow(captured)[1],
        pytest.raises(errors.BorrowedWriteError),
    ):
        compiled(x)
    assert inspect(compiled(x)).tolist() == [12, 12]
    x.drop()
    with pytest.raises(errors.DroppedError):
        compiled(x)


def seeded(x):
    torch.manual_seed(5)
    return torch.rand_like(x)


def held(x):
    with regent.coalescing():
        return x + 1


def stepped(x):
    x.grad = x * 2
    return torch.optim.SGD([x], 0.1).step()


UNREPEATABLE = {
    "waits for a value": lambda x: x * x.sum().item(),
    "waits for a future": lambda x: x * inspect(x),
    "depends on the data": lambda x: x.nonzero(),
    "makes an optimizer|calls": stepped,
    "seeds|calls": seeded,
    "makes, seeds or restores": lambda x: torch.rand_like(x, generator=torch.Generator()),
    "random numbers on the controller": lambda x: x + torch.rand(2),
    "changes .*shape": lambda x: x.unsqueeze_(0),
    "drops a tensor": lambda x: (x + 1, x.drop())[0],
    "regent.coalescing": held,
    "calls Mesh.stats": lambda x: x * len(x.mesh.stats()),
    "differentiated from outside": lambda x: x.requires_grad_() * 2,
    "returns a function": lambda x: [x, lambda: x][:2],
}


@pytest.mark.parametrize("problem", UNREPEATABLE)
def test_what_cannot_be_replayed_runs_as_it_would_and_is_explained(grid, problem):
    def function(x):
        return UNREPEATABLE[problem](x.add_(1))

    def run(function):
        torch.manual_seed(0)
        arguments = [regent.distribute(torch.ones(2) * k, grid) for k in range(4)]
        results = torch.utils._pytree.tree_leaves([*map(function, arguments), arguments])
        return [t.tolist() for t in results if torch.is_tensor(t) and not t.dropped]

    compiled, runs = counted(function)
    assert (run(compiled), len(runs)) == (run(function), 4)
    assert re.search(problem, compiled.explain())


def test_an_explanation_names_the_line(mesh):
    box = Box(0)

    def counts(x):
        box.x += 1
        return x

    reasons = {
        counts: r"changes box\.x:\n.*test_compile.py:\d+  box.x \+= 1",
        lambda x: x if x.sum() else -x: r"waits for a value:\n.*test_compile.py:\d+ .*if x.sum",
        lambda x: x * random.random(): r"calls _random.random:\n.*test_compile.py:\d+ .*random\(\)",
        lambda x: x + 1: "was replayed",
    }
    for function, reason in reasons.items():
        compiled = regent.compile(function)
        for _ in range(3):
            compiled(torch.rand(2))
        assert re.search(reason, compiled.explain())


def test_an_exception_leaves_what_it_would(mesh):
    def fails(x):
        x.add_(1)
        raise KeyError("from the script")

    compiled, x = regent.compile(fails), torch.zeros(())
    for _ in range(3):
        with pytest.raises(KeyError, match="from the script"):
            compiled(x)
    assert (inspect(x), sys.getprofile(), gc.isenabled()) == (3, None, True)


def test_a_function_that_cannot_be_replayed_is_watched_ever_less_and_never_given_up(threads):
    watched, x = [], threads.rank("dp")

    def function(x, log):
        if log:
            watched.append(sys.getprofile() is not None)
        return x + 1

    box = Box(True)
    compiled = regent.compile(lambda x: function(x, box.x))
    for _ in range(60):
        compiled(x)
    assert 3 <= sum(watched) <= 5
    box.x = False
    results = [compiled(x) for _ in range(60)]
    assert inspect(results[-1]) == 1
    assert compiled.explain().endswith("was replayed.")


def test_a_profiler_that_is_installed_stays_so(mesh):
    def marked(x):
        return x + 1

    x, names = torch.ones(2), []
    compiled, runs = counted(marked)
    sys.setprofile(profile := lambda frame, event, argument: names.append(frame.f_code.co_name))
    try:
        results = [compiled(x) for _ in range(3)]
        assert sys.getprofile() is profile
    finally:
        sys.setprofile(None)
    assert (names.count("marked"), len(runs)) == (4, 2)
    compiled, runs = counted(marked)
    with cProfile.Profile() as native:
        results += [*(compiled(x) for _ in range(3)), marked(x)]
    assert any(getattr(each.code, "co_name", None) == "marked" for each in native.getstats())
    assert ([t.tolist() for t in results], len(runs)) == ([[2, 2]] * 7, 2)


def test_a_mode_sees_the_operators_of_a_call_that_has_a_recording(mesh):
    compiled, x = regent.compile(lambda x: x @ x), torch.ones(2, 2)
    for _ in range(3):
        compiled(x)
    with FlopCounterMode(display=False) as counter:
        compiled(x)
    assert counter.get_total_flops() == 16


def test_a_recording_keeps_no_module_and_no_tensor(mesh):
    model, x = nn.Linear(2, 2), torch.ones(2)
    compiled, runs = counted(lambda model, x: model(x).square().sum().backward())
    for _ in range(3):
        compiled(model, x)
    references = [*map(weakref.ref, (model, model.weight, model.weight.grad, x))]
    del model, x
    gc.collect()
    assert ([reference() for reference in references], len(runs)) == ([None] * 4, 2)


def test_a_watched_call_holds_its_tensors_no_longer_than_it_runs(mesh):
    compiled = regent.compile(lambda x: x + 1)
    gc.disable()
    try:
        for _ in range(3):
            x = torch.ones(2)
            references = [weakref.ref(x), weakref.ref(compiled(x))]
            del x
            assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_a_torch_compiled_layer_inside_gives_the_same(mesh):
    layer = torch.compile(lambda x: x.sin() + 1, backend="eager")
    compiled = regent.compile(lambda x: layer(x) * 2)
    for k in range(4):
        assert_close(
            inspect(compiled(torch.ones(2) * k)), inspect((torch.ones(2) * k).sin() * 2 + 2)
        )


def test_a_wait_for_room_in_the_queue_rules_no_replay_out(mesh):
    compiled, runs = counted(lambda: regent.distribute(torch.ones(1 << 19), mesh).sum())
    with regent.no_mesh.activate():
        assert [compiled().item() for _ in range(3)] == [1 << 19] * 3
    assert len(runs) == 2


def test_an_unknown_backend_is_refused():
    with pytest.raises(ValueError, match="unknown backend"):
        regent.compile(torch.sin, backend="nothing")


def test_a_borrow_from_outside_can_be_used_and_ended(mesh):
    side, x = regent.Stream("side"), torch.ones(2) * 2
    lent, borrow = side.borrow(x)
    with borrow, side.activate():
        compiled = regent.compile(lambda k: lent * k)
        assert [inspect(compiled(torch.ones(()) * k))[0].item() for k in range(4)] == [0, 2, 4, 6]
        regent.compile(borrow.drop)()
        assert lent.dropped


def test_a_function_may_use_two_kinds_of_mesh(grid, threads):
    compiled = regent.compile(lambda a, b: (a + 1, b + 2))
    for _ in range(4):
        assert [*map(inspect, compiled(grid.rank("dp"), threads.rank("dp")))] == [1, 2]


def test_the_cache_is_bounded_and_says_when_it_never_hits(threads):
    compiled, x = regent.compile(lambda x, k: x + k), threads.rank("dp")
    with pytest.warns(RuntimeWarning, match="without a replay"):
        results = [compiled(x, k) for k in range(limits.MAX_RECORDINGS + 5)]
    assert len(compiled._cache) == limits.MAX_RECORDINGS
    assert inspect(results[-1]) == limits.MAX_RECORDINGS + 4


# Failures


@pytest.mark.parametrize("healthy_runs", [3, 4])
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
    assert len(runs) == 10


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


def test_backward_inside_reaches_what_a_captured_tensor_came_from(mesh):
    leaf = torch.ones(2, requires_grad=True)
    copied = leaf.clone()
    compiled = regent.compile(lambda: copied.sum().backward())
    for _ in range(4):
        compiled()
    assert inspect(leaf.grad).tolist() == [4, 4]


def test_an_argument_is_left_requiring_and_holding_its_gradient(mesh):
    compiled, runs = counted(lambda x: x.requires_grad_().square().sum().backward())
    for k in range(4):
        compiled(x := torch.ones(2) * k)
        assert x.requires_grad and x.grad.tolist() == [2 * k] * 2
    assert len(runs) == 2


@pytest.mark.parametrize("retain_graph", [False, True])
def test_a_loss_that_is_returned_after_its_backward_is_as_it_would_be(mesh, retain_graph):
    weight = torch.ones(2, requires_grad=True)

    def step(x):
        (loss := (weight * x).sum()).backward(retain_graph=retain_graph)
        return loss

    compiled, runs = counted(step)
    losses = [compiled(torch.ones(2) * 2) for _ in range(4)]
    assert losses[3].requires_grad and len(runs) == (4 if retain_graph else 2)
    if retain_graph:
        losses[3].backward()
    else:
        with pytest.raises(RuntimeError, match="backward through the graph a second time"):
            losses[3].backward()
    assert inspect(weight.grad).tolist() == [8 + 2 * retain_graph] * 2
