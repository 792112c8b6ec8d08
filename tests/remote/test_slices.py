"""Slices of a mesh that communicate over its process group, by gloo and by the emulated NCCL."""

import contextlib
import os
import signal
import sys

import cloudpickle
import pytest
import torch
import torch.distributed as dist

import regent
from regent import RemoteError, errors, remote
from tests import emulation
from tests.launch.support import Gate, error_of, everywhere, fail_on, hold_rank, timeouts

# Importing this module would cost each worker all of pytest.
cloudpickle.register_pickle_by_value(sys.modules[__name__])


@remote(propagate="inspect")
def send(x, peer, group, tag=0):
    dist.send(x, group=group, group_dst=peer, tag=tag)


@remote(propagate=lambda like, *_: torch.empty_like(like))
def receive(like, peer, group):
    dist.recv(x := torch.empty_like(like), group=group, group_src=peer)
    return x


@remote(propagate=lambda x, *_: x.zero_())
def receive_into(x, source, group):
    dist.irecv(x, src=int(source), group=group).wait()
    return x


@remote(propagate=lambda x, *_: torch.empty_like(x))
def swap(x, peer, group):
    theirs = torch.empty_like(x)
    batch = [(dist.isend, x), (dist.irecv, theirs)]
    for work in dist.batch_isend_irecv(
        [dist.P2POp(*op, group=group, group_peer=peer) for op in batch]
    ):
        work.wait()
    return theirs


@remote(propagate=lambda x, _: torch.empty_like(x))
def total(x, group):
    dist.all_reduce(x := x.clone(), group=group)
    return x


@pytest.fixture(scope="module", params=["gloo", "nccl"])
def options(request):
    if request.param == "gloo":
        return {"device": "cpu"}
    return {"device": "cuda", "launcher": emulation.GpuHosts(gpus=8)}


@pytest.fixture(scope="module")
def mesh(options):
    with regent.proc_mesh(pp=4, **options) as mesh:
        yield mesh


def numbered(mesh):
    """Two elements on each rank, both its process number plus one."""
    return (mesh.process_idx().float().repeat(2) + 1).to(mesh.device)


def stages(mesh):
    return [numbered(mesh.slice(pp=stage)) for stage in range(mesh.size("pp"))]


def connections(mesh):
    """How many communicators each worker has."""

    def count():
        from regent._worker.functions import running

        groups = running.get()._groups
        return len(groups._backends) + len(groups.process_group_ids)

    each = []
    for stage in range(mesh.size()):
        with mesh.flatten("all").slice(all=stage).activate():
            each.append(regent.call_on_shard_and_fetch(count).result())
    return each


def test_a_row_sends_to_the_next_by_process_number(mesh):
    whole = mesh.split(pp=("pp", "tp"), tp=2)
    group, (x, y) = whole.process_group("pp"), stages(whole)
    with whole.slice(pp=1).activate():
        source = whole.rank("tp")
    send(x, 1, group)

    assert everywhere(receive_into(y, source, group)) == everywhere(y) == [[1, 1], [2, 2]]


def test_the_receive_may_come_first_and_other_work_between(mesh):
    group, (a, _, c, _) = mesh.process_group("pp"), stages(mesh)
    got = receive(c, 0, group)
    assert everywhere(numbered(mesh).reduce("pp")) == [[10, 10]] * 4
    send(a, 2, group)

    assert everywhere(got) == [[1, 1]]


def test_a_value_goes_down_a_pipeline(mesh):
    group, xs = mesh.process_group("pp"), stages(mesh)
    x = xs[0]
    for stage in (1, 2, 3):
        send(x, stage, group)
        x = receive(xs[stage], stage - 1, group) * 10 + xs[stage]
    assert everywhere(x) == [[1234, 1234]]


def test_what_is_sent_is_the_value_at_the_call(mesh):
    group, (a, b, c, d) = mesh.process_group("pp"), stages(mesh)
    send(a, 1, group)
    send(a, 2, group)
    send(receive(b, 0, group), 3, group)
    got = receive(c, 0, group), receive(d, 1, group)
    a.add_(100)
    del a

    assert [*map(everywhere, got)] == [[[1, 1]]] * 2


def test_two_ranks_swap_in_a_batch_while_the_others_have_no_call(mesh):
    group, (a, _, _, d) = mesh.process_group("pp"), stages(mesh)
    got = swap(a, 3, group), swap(d, 0, group)
    assert [*map(everywhere, got)] == [[[4, 4]], [[1, 1]]]


def test_slices_share_the_connection_of_the_whole_mesh_s_calls(mesh):
    group, xs = mesh.process_group("pp"), stages(mesh)
    assert everywhere(total(numbered(mesh), group)) == [[10, 10]] * 4
    before = connections(mesh)
    send(xs[0], 1, group)
    assert everywhere(receive(xs[1], 0, group)) == [[1, 1]]
    assert [*map(everywhere, [total(x, group) for x in xs])] == [[[10, 10]]] * 4
    assert everywhere(total(numbered(mesh), group)) == [[10, 10]] * 4
    assert connections(mesh) == before


def test_to_mesh_across_a_dimension_uses_the_communicator_of_its_collectives(mesh):
    whole = mesh.split(pp=("pp", "tp"), tp=2)
    x = numbered(whole)
    everywhere(x.reduce("pp"))
    before = connections(mesh)
    there = numbered(whole.slice(pp=0)).to_mesh(whole.slice(pp=1))
    back = x.slice_mesh(pp=1).to_mesh(whole.slice(pp=0))

    assert [everywhere(there), everywhere(back)] == [[[1, 1], [2, 2]], [[3, 3], [4, 4]]]
    assert connections(mesh) == before


@pytest.mark.parametrize("kind", ["send", "receive", "collective"])
def test_a_call_that_nothing_matches_is_an_error_and_the_group_recovers(mesh, kind):
    @remote(propagate=lambda x, group: torch.empty_like(x))
    def lonely(x, group):
        calls = {"send": lambda: send(x, 1, group), "receive": lambda: receive(x, 1, group)}
        calls.get(kind, lambda: total(x, group))()
        return x.clone()

    group, (a, b, _, _) = mesh.process_group("pp"), stages(mesh)
    for _ in range(2):  # Once the pair has connected, a GPU's host no longer waits.
        error = error_of(lonely(a, group))
        assert type(error) is RemoteError and "lonely(a, group)" in str(error)
        assert f"this {kind} would never end, because no call on pp=1" in str(error)
        send(a, 1, group)
        assert everywhere(receive(b, 0, group)) == [[1, 1]]


@pytest.mark.parametrize("mistake", ["tags", "a cycle", "a collective"])
def test_ranks_that_block_each_other_raise_and_the_group_recovers(mesh, mistake):
    if mesh.device.type != "cpu":
        pytest.skip("no call blocks a GPU's host")
    group, xs = mesh.process_group("pp"), stages(mesh)
    if mistake == "a cycle":
        got, *_ = [receive(xs[stage], (stage + 1) % 3, group) for stage in range(3)]
        for stage in range(3):
            send(xs[stage], (stage - 1) % 3, group)
    else:
        send(xs[0], 1, group, tag=1)
        got = receive(xs[1], 0, group) if mistake == "tags" else total(xs[1], group)
    assert "would never end" in str(error_of(got))
    send(xs[0], 1, group)
    assert everywhere(receive(xs[1], 0, group)) == [[1, 1]]


def test_one_receive_too_many_is_an_error_at_its_line(mesh):
    group, (a, b, _, _) = mesh.process_group("pp"), stages(mesh)
    for _ in range(2):
        send(a, 1, group)
        receive(b, 0, group)
        surplus = receive(b, 0, group)
        message = str(error_of(surplus))
        assert "surplus = receive" in message and "no call on pp=0 sends it" in message
        send(a, 1, group)
        assert everywhere(receive(b, 0, group)) == [[1, 1]]


def test_another_handle_is_another_group(mesh):
    a, b, _, _ = stages(mesh)
    send(a, 1, mesh.process_group("pp"))
    assert "same group handle" in str(error_of(receive(b, 0, mesh.process_group("pp"))))


def test_a_failure_of_the_sender_is_the_receiver_s_at_the_sender_s_line(mesh):
    group, (a, b, _, _) = mesh.process_group("pp"), stages(mesh)
    got = receive(b, 0, group)
    remote(lambda x, group: 1 / 0, propagate="inspect")(a, group)

    error = error_of(got)
    assert isinstance(error.original, ZeroDivisionError) and "1 / 0" in str(error).splitlines()[1]
    assert everywhere(a) == [[1, 1]] and everywhere(b) == [[2, 2]]


def test_poison_that_the_sender_does_not_know_of_reaches_the_receiver(mesh):
    whole = mesh.split(pp=("pp", "tp"), tp=2)
    group, (x, y), row = whole.process_group("pp"), stages(whole), whole.slice(pp=0)
    spoiled = fail_on(x, row, tp=1).slice_mesh(tp=1).to_mesh(row.slice(tp=0))
    got = receive(y.slice_mesh(tp=0).to_mesh(whole.slice(pp=1, tp=0)), 0, group)
    send(spoiled, 1, group)

    assert "injected" in str(error_of(got + 1))


def test_an_unpredicted_receive_poisons_its_buffer(mesh):
    group, (a, b, _, _) = mesh.process_group("pp"), stages(mesh)
    send(a, 1, group)
    remote(receive_into.function, propagate="inspect")(b, 0, group)

    assert "was not predicted" in str(error_of(b))
    assert everywhere(a) == [[1, 1]]


def test_slices_talk_on_another_stream(mesh):
    group = mesh.process_group("pp")
    with regent.Stream("side").activate():
        a, b, _, _ = stages(mesh)
        send(a, 1, group)
        assert everywhere(receive(b, 0, group)) == [[1, 1]]


def test_a_lost_sender_fails_the_receive(options):
    with contextlib.suppress(InterruptedError), regent.proc_mesh(pp=2, **options) as mesh:
        group, (a, b) = mesh.process_group("pp"), stages(mesh)
        with Gate() as gate:
            hold_rank(gate, mesh.slice(pp=slice(0, 1)))
            gate.await_arrival()
            send(a, 1, group)
            got = receive(b, 0, group)
            os.kill(mesh.pids[0], signal.SIGKILL)
            assert type(error_of(got)) is regent.WorkerLostError
        assert everywhere(numbered(mesh.slice(pp=1))) == [[2, 2]]
        with pytest.raises(regent.WorkerLostError):
            receive(numbered(mesh.slice(pp=1)), 0, group)
        raise InterruptedError


def test_gloo_s_tags_and_receives_from_anybody_are_matched(grid):
    whole = grid.flatten("pp")
    group, (a, b, c, _) = whole.process_group("pp"), stages(whole)
    send(a, 2, group)
    send(b, 2, group)
    assert everywhere(receive(c, None, group) + receive(c, None, group)) == [[3, 3]]
    assert "never end" in str(error_of(receive(c, None, group)))

    @remote(propagate=lambda x, _: torch.empty_like(x))
    def receive_tagged(x, group):
        dist.recv(x := x.clone(), group=group, group_src=0, tag=5)
        return x

    send(a, 1, group, tag=5)
    assert everywhere(receive_tagged(b, group)) == [[1, 1]]


@pytest.mark.parametrize("ending", ["drop", "close"])
def test_calls_whose_tensors_are_never_used_still_run(grid, tmp_path, ending):
    @remote(propagate="inspect")
    def keep(group):
        dist.recv(x := torch.empty(2), group=group, group_src=0)
        (tmp_path / "got").write_text(str(x.tolist()))

    with regent.proc_mesh(pp=2, device="cpu") as mesh:
        send(stages(mesh)[0], 1, group := mesh.process_group("pp"))
        with mesh.slice(pp=1).activate():
            keep(group)
        if ending == "drop":
            group.drop()
            everywhere(numbered(mesh))
            assert (tmp_path / "got").exists()
    assert (tmp_path / "got").read_text() == "[1.0, 1.0]"


def test_slices_talk_on_threads_and_in_a_simulator(threads):
    whole = threads.rename(dp="pp")
    group, (x, y) = whole.process_group("pp"), stages(whole)
    send(x, 1, group)
    assert everywhere(receive(y, 0, group)) == [[1, 1], [2, 2]]

    with regent.Simulator(hosts=1, gpus=2) as simulator:
        whole = simulator.mesh.flatten("pp")
        group, (x, y) = whole.process_group("pp"), stages(whole)
        send(x, 1, group)
        assert regent.inspect(receive(y, 0, group) + 1).shape == (2,)


def test_ranks_that_both_receive_first_are_reported_as_stalled(grid):
    with (
        timeouts(stall_warning=1),
        pytest.warns(regent.StallWarning, match="receive") as warned,
        contextlib.suppress(InterruptedError),
        regent.proc_mesh(pp=2, device="cpu") as mesh,
    ):
        group, (a, b) = mesh.process_group("pp"), stages(mesh)
        got, _ = receive(a, 1, group), receive(b, 0, group)
        future = regent.fetch_shard(got)
        while not warned:
            with contextlib.suppress(TimeoutError):
                future.result(0.1)
        raise InterruptedError


def test_a_profile_names_the_calls(grid, tmp_path):
    whole = grid.flatten("pp")
    group, (a, b, _, _) = whole.process_group("pp"), stages(whole)
    with whole.activate(), regent.profiler.profile(on_trace_ready=tmp_path):
        send(a, 1, group)
        assert everywhere(receive(b, 0, group)) == [[1, 1]]
    assert any("send and receive" in file.read_text() for file in tmp_path.rglob("*.json"))


def test_a_compiled_function_makes_such_calls_every_time(grid):
    whole = grid.flatten("pp")
    group, (a, b, _, _) = whole.process_group("pp"), stages(whole)

    @regent.compile
    def hop(x):
        send(x, 1, group)
        return receive(b, 0, group) * 2

    double = regent.compile(lambda x: x * 2)
    assert [everywhere(hop(a + k)) for k in range(5)] == [[[2 + 2 * k] * 2] for k in range(5)]
    for _ in range(5):
        double(b)
    for k in range(5):
        send(a + k, 1, group)
        assert everywhere(double(receive(b, 0, group))) == [[2 + 2 * k] * 2]


def test_what_cannot_be_held_back_is_refused_at_the_call(grid):
    group, x = grid.process_group("dp"), numbered(grid.slice(dp=0))
    with pytest.raises(errors.WrongMeshError, match="propagate="):
        remote(send.function)(x, 1, group)
    with pytest.raises(errors.WrongMeshError, match="not all of its ranks"):
        send(x, 1, grid.slice(dp=1).process_group("tp"))
    with pytest.raises(errors.WrongMeshError, match="several larger meshes"):
        send(x, grid.flatten("all").process_group("all"), group)
    with pytest.raises(RuntimeError, match="part of a process group"), regent.coalescing():
        send(x, 1, group)

    y = numbered(grid.slice(dp=1))
    send(x, 1, group)
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.raises(RuntimeError, match="flag"):
            receive(y, 0, group)
    finally:
        torch.use_deterministic_algorithms(False)
    got = receive(y, 0, group)
    with regent.coalescing():
        got = got + 1
    assert everywhere(got) == [[2, 2], [3, 3]]
