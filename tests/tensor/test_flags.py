import contextlib
import os
import signal

import pytest
import torch
from torch import backends
from torch.nn.attention import SDPBackend, sdpa_kernel

import regent
from regent import RemoteError, S, inspect, remote
from regent._tensor import flags
from regent._torch.flags import FLAGS, read_all
from tests.launch.support import PATIENCE

DENORMAL = 1e-40


@pytest.fixture(params=["grid", "threads"])
def mesh(request):
    return request.getfixturevalue(request.param)


@contextlib.contextmanager
def setting(write, value, default):
    write(value)
    try:
        yield
    finally:
        write(default)


def assigning(owner, name, value):
    return setting(lambda new: setattr(owner, name, new), value, getattr(owner, name))


def deterministic():
    return setting(torch.set_deterministic_debug_mode, "error", "default")


def flushing():
    return setting(torch.set_flush_denormal, True, False)


def doubles():
    return setting(torch.set_default_dtype, torch.float64, torch.float32)


@pytest.fixture(autouse=True)
def _restored():
    """PyTorch's older setters of precision cannot put back its defaults."""
    before = FLAGS["precision"].read()
    yield
    with flags._changing("precision"):
        FLAGS["precision"].write(before)


BLOCKS = [
    deterministic,
    flushing,
    doubles,
    lambda: setting(torch.set_deterministic_debug_mode, "warn", "default"),
    lambda: assigning(torch.utils.deterministic, "fill_uninitialized_memory", False),
    lambda: backends.flags(fp32_precision="tf32"),
    lambda: assigning(backends.cudnn.conv, "fp32_precision", "ieee"),
    lambda: assigning(backends.cudnn, "allow_tf32", False),
    lambda: assigning(backends.cudnn, "benchmark", True),
    lambda: backends.cudnn.flags(enabled=False, deterministic=True),
    lambda: assigning(backends.mkldnn, "enabled", False),
    lambda: assigning(backends.cuda.matmul, "allow_tf32", True),
    lambda: assigning(backends.cuda.matmul, "allow_bf16_reduced_precision_reduction", False),
    lambda: setting(torch.set_float32_matmul_precision, "medium", "highest"),
    lambda: backends.nnpack.flags(enabled=False),
    lambda: sdpa_kernel([SDPBackend.MATH, SDPBackend.FLASH_ATTENTION], set_priority=True),
]


@pytest.mark.parametrize("stream", [None, regent.Stream("side")], ids=["main", "side"])
def test_a_function_sees_the_flags_of_its_call(mesh, stream):
    seen = []

    def look():
        seen.append((regent.call_on_shard_and_fetch(read_all), read_all()))

    with mesh.activate(), stream.activate() if stream else contextlib.nullcontext():
        for block in BLOCKS:
            look()
            with block():
                look()
            assert seen[-1][1] != seen[-2][1]
    for future, wanted in seen:
        assert future.result() == wanted


def clash(x):
    return x.clone().put_(torch.tensor([0, 0]), torch.tensor([1.0, 2.0]))


@pytest.mark.filterwarnings("ignore:.*no sharding rule")
def test_a_flag_covers_exactly_the_operators_of_its_block(mesh):
    x = regent.distribute(torch.ones(4), mesh, dp=S(0))
    before = clash(x)
    with deterministic():
        inside = clash(x)
    after = clash(x)
    assert before.tolist() == after.tolist() == clash(torch.ones(4)).tolist()
    with pytest.raises(RemoteError, match="deterministic"):
        inside.tolist()


def sandwich(x):
    before = x * 2
    with flushing():
        inside = [x * 2, x.clone().mul_(2), remote(torch.mul, propagate="mocked")(x, 2)]
    with doubles():
        wide = remote(lambda x: x + torch.ones(1), propagate="mocked")(x)
    return [before, *inside, x * 2, wide]


def coalesced(x):
    with regent.coalescing():
        return sandwich(x)


@pytest.mark.parametrize("how", ["eager", "coalesced", "compiled"])
def test_held_and_recorded_commands_keep_their_flags(mesh, how):
    step = {"eager": sandwich, "coalesced": coalesced, "compiled": regent.compile(sandwich)}[how]
    with mesh.activate():
        x = torch.full((2,), DENORMAL)
    before, results = read_all(), [step(x) for _ in range(4)]
    assert read_all() == before
    for *products, wide in inspect(results):
        assert [bool(product.all()) for product in products] == [True, False, False, False, True]
        assert wide.dtype == torch.float64


def test_a_recording_follows_the_flags_around_it(mesh):
    step = regent.compile(lambda x, w: x * w)
    with mesh.activate():
        x, w = torch.full((2,), DENORMAL), torch.ones(2, requires_grad=True)
    for forward, backward in [(False, False)] * 3 + [(True, False), (False, True)]:
        with flushing() if forward else contextlib.nullcontext():
            y = step(x, w)
        with flushing() if backward else contextlib.nullcontext():
            (grad,) = torch.autograd.grad(y.sum(), w)
        assert [not t.any() for t in inspect([y, grad])] == [forward, backward]


def test_streams_under_other_flags_take_turns(mesh):
    @remote(propagate=lambda: torch.empty((), dtype=torch.bool))
    def stays():
        dtypes = {(torch.ones(64, 64) @ torch.ones(64, 64)).dtype for _ in range(30)}
        return torch.tensor(len(dtypes) == 1 and torch.float64 in dtypes)

    side, results = regent.Stream("side"), []
    with mesh.activate():
        for _ in range(3):
            with side.activate(), doubles():
                results.append((stays(), True))
            results.append((stays(), False))
    assert [bool(inspect(result)) for result, _ in results] == [wanted for _, wanted in results]


def test_integers_of_a_global_tensor_are_compared_in_the_default_dtype(mesh):
    ids = torch.tensor([2**24, 2**24 + 1])
    with doubles():
        assert (regent.distribute(ids, mesh, dp=S(0)) > 2**24 + 0.5).tolist() == [False, True]


def test_new_and_replaced_workers_have_the_flags(grid):
    enabled = remote(torch.are_deterministic_algorithms_enabled)
    with deterministic(), regent.proc_mesh(dp=1, device="cpu") as mesh:
        with mesh.activate():
            assert enabled()
        os.kill(mesh.pids[0], signal.SIGKILL)
        with mesh.activate(), pytest.raises(regent.WorkerLostError):
            enabled()
        with mesh.repair().activate():
            assert enabled()


def test_a_local_worker_may_set_a_flag_itself(threads):
    def inside():
        with sdpa_kernel(SDPBackend.MATH):
            return backends.cuda.flash_sdp_enabled()

    before = flags.current
    with threads.activate():
        assert regent.call_on_shard_and_fetch(inside).result(PATIENCE) is False
    assert flags.current is before


def test_a_function_with_a_process_group_gets_and_may_set_flags(threads):
    def inside(group):
        with sdpa_kernel(SDPBackend.MATH):
            return torch.full((2,), 1e-40) * 2

    torch.set_flush_denormal(True)
    try:
        with threads.activate():
            result = regent.remote(inside)(threads.process_group("dp"))
    finally:
        torch.set_flush_denormal(False)
    assert not result.any()


def test_a_change_makes_plans_once(pair):
    x = pair.rank() + 1.0

    def misses():
        before = pair.stats()["plan_misses"]
        with deterministic():
            x * 2
        x * 2
        return pair.stats()["plan_misses"] - before

    misses()
    assert misses() == 0
