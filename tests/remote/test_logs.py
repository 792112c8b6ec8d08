"""What workers log."""

import logging
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import regent
from regent import S, log_remote, remote, set_remote_log_level


@pytest.fixture(params=["grid", "threads"])
def mesh(request):
    mesh = request.getfixturevalue(request.param)
    yield mesh
    with mesh.activate():
        set_remote_log_level(logging.INFO)


@pytest.fixture
def logged(mesh, capsys):
    """A function that waits for the workers, and gives each rank's new lines."""

    def read():
        regent.fetch_shards(mesh.rank()).result()
        lines = capsys.readouterr().err.splitlines()
        labels = [f"[dp={dp}, tp={tp}] " for dp in (0, 1) for tp in (0, 1)]
        return [[s.removeprefix(label) for s in lines if s.startswith(label)] for label in labels]

    return read


def test_each_rank_logs_its_shard_in_stream_order(mesh, logged):
    x, rank = regent.distribute(torch.arange(3), mesh, dp=S(0)), mesh.rank()
    log_remote("%s on %d", x, rank)
    x.add_(10)
    log_remote("then\n%(x)s", {"x": x}, level=logging.WARNING)
    first, *_, last = logged()
    assert first == ["INFO: tensor([0, 1]) on 0", "WARNING: then", "tensor([10, 11])"]
    assert last == ["INFO: tensor([2]) on 3", "WARNING: then", "tensor([12])"]


def test_a_pending_sum_is_logged_finished(mesh, logged):
    x = regent.distribute(torch.arange(4.0, requires_grad=True), mesh, dp=S(0))
    with regent.strict():
        log_remote("%.2f %s %s", x.mean(), SimpleNamespace(n=x.sum()), x.shape)
    assert logged() == [["INFO: 1.50 namespace(n=tensor(6.)) torch.Size([4])"]] * 4


def test_a_shard_is_a_number_only_if_it_has_one_element(mesh, logged):
    log_remote("%d", regent.distribute(torch.arange(2), mesh, dp=S(0)))
    assert logged() == [["INFO: 0"]] * 2 + [["INFO: 1"]] * 2
    with pytest.raises(ValueError, match="do not fit"):
        log_remote("%d", regent.distribute(torch.arange(4), mesh, dp=S(0)))


def test_logging_neither_waits_nor_draws_nor_minds_gradients(mesh, logged):
    x = regent.distribute(torch.ones((), requires_grad=True), mesh)
    trips, state = mesh.stats()["round_trips"], torch.get_rng_state()
    log_remote("%.1f%%", x)
    assert mesh.stats()["round_trips"] == trips
    assert torch.equal(torch.get_rng_state(), state)
    assert logged() == [["INFO: 1.0%"]] * 4


def test_the_level_is_set_for_the_active_mesh_alone(mesh, logged):
    root = logging.getLogger()
    before = root.level, list(root.handlers)
    with mesh.slice(dp=1).activate():
        set_remote_log_level("debug")
    with mesh.slice(dp=0, tp=0).activate():
        set_remote_log_level(logging.ERROR)
    with mesh.activate():
        log_remote("a", level=logging.DEBUG)
        log_remote("b")
    assert logged() == [[], ["INFO: b"], *[["DEBUG: a", "INFO: b"]] * 2]
    assert (root.level, root.handlers) == before


@pytest.mark.parametrize("mesh", ["grid"], indirect=True)
def test_in_a_process_the_level_is_that_of_the_root_logger_too(mesh, logged):
    with mesh.activate():
        set_remote_log_level(logging.DEBUG)
        remote(lambda: logging.getLogger("library").debug("detail"))()
    assert logged() == [["DEBUG: detail"]] * 4


def test_calls_on_a_group_are_logged_at_debug_level(mesh, logged):
    @remote
    def talk(row, everyone):
        t = torch.ones(2, 3)
        dist.all_reduce(t, dist.ReduceOp.MAX, group=everyone)
        if row.rank() == 0:
            dist.send(t.long(), group=row, group_dst=1)
        else:
            dist.recv(t.long(), group=row, group_src=0)
        dist.all_gather([t.clone(), t.clone()], t, group=row)
        dist.barrier(group=row)

    groups = mesh.process_group("tp"), mesh.process_group(("dp", "tp"))
    with mesh.activate():
        talk(*groups)
        assert logged() == [[]] * 4
        set_remote_log_level(logging.DEBUG)
        talk(*groups)
    sender, receiver, *_ = logged()
    assert sender == [
        "DEBUG: all_reduce(float32[2, 3], op=max) over (dp, tp)",
        "DEBUG: send(int64[2, 3], dst=1) over (tp)",
        "DEBUG: all_gather(float32[2, 3], float32[2, 3], float32[2, 3]) over (tp)",
        "DEBUG: barrier() over (tp)",
    ]
    assert receiver[1] == "DEBUG: recv(int64[2, 3], src=0) over (tp)"


@pytest.mark.parametrize("mesh", ["threads"], indirect=True)
def test_the_collectives_inside_dtensor_operators_are_logged(mesh, logged):
    x = regent.distribute(torch.ones(3), mesh, tp=regent.P)
    with mesh.activate():
        set_remote_log_level(logging.DEBUG)
    remote(lambda t: t.sum().exp())(regent.as_dtensor(x))
    assert logged() == [["DEBUG: all_reduce(float32[], op=sum) over (tp)"]] * 4


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: log_remote("hello"), ValueError, "active mesh"),
        (lambda: set_remote_log_level(logging.INFO), ValueError, "active mesh"),
        (lambda: set_remote_log_level("loud"), ValueError, "'loud' is not a logging level"),
        (lambda: log_remote("a", level=None), TypeError, "a level is a number"),
        (lambda: log_remote("%s %s", 1), ValueError, "not enough arguments"),
        (lambda: log_remote("%d", [1]), ValueError, "do not fit"),
        (lambda: log_remote(torch.ones(1)), TypeError, "must be a string"),
    ],
)
def test_bad_input_is_refused_at_the_call(call, error, text):
    with pytest.raises(error, match=text):
        call()
