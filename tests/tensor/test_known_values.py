"""Reading what follows from uploaded integers waits for nobody, and gives one process's value."""

import contextlib
import gc
import random
import threading

import pytest
import torch
from torch.testing import assert_close

import regent
from regent import P, R, S
from regent._common import limits
from regent._tensor.derivations import Derivation, budget
from regent._tensor.tensor import storage_of


@contextlib.contextmanager
def waiting(mesh, times):
    before = mesh.stats()["round_trips"]
    yield
    assert mesh.stats()["round_trips"] - before == times


def ids(mesh, **placements):
    plain = torch.randint(5, (5, 6))
    return plain, regent.distribute(plain, mesh, **(placements or {"dp": S(0)}))


def agree(remote, plain):
    """The controller and the workers both have one process's value."""
    assert remote.tolist() == plain.tolist()
    assert_close(regent.gather(remote), plain)


READS = {
    "all": lambda x: bool((x > 0).all()),
    "count": lambda x: (x.bool().sum() == x.numel()).item(),
    "scaled sum": lambda x: int(x.sum().mul_(2) - 1),
    "packed": lambda x: (torch.diff(x, prepend=x[:, :1] - 1) != 1).cumsum(-1).tolist(),
    "argmax": lambda x: x.argmax(0).tolist(),
    "nonzero": lambda x: x.nonzero().tolist(),
    "by a mask": lambda x: x[x > 2].numpy().tolist(),
    "unique": lambda x: [each.tolist() for each in x.unique(return_counts=True)],
    "repeats": lambda x: x[0].repeat_interleave(x[1]).tolist(),
    "equal": lambda x: torch.equal(x, x.flip(0).flip(0)),
    "plain operand": lambda x: (x + torch.arange(6)).max().item(),
    "reshaped": lambda x: x.t().reshape(-1)[7:].tolist(),
    "one hot": lambda x: torch.nn.functional.one_hot(x).shape,
    "written": lambda x: x.new_zeros(5, 6).masked_fill_(x > 1, 3).add_(x).tolist(),
}


@pytest.mark.parametrize("where", [{"dp": R}, {"dp": S(0)}, {"dp": S(1), "tp": S(0)}, {"tp": P}])
@pytest.mark.parametrize("read", READS)
def test_a_read_of_uploaded_integers_does_not_wait(threads, read, where):
    plain, remote = ids(threads, **where)
    with waiting(threads, 0):
        assert READS[read](remote) == READS[read](plain)


@pytest.mark.parametrize(
    "select",
    [
        lambda x, m: x[m],
        lambda x, m: x[:, m[0]],
        lambda x, m: x[m & False],
        lambda x, m: x[m[:, 0], torch.tensor(1)],
        lambda x, m: x.masked_select(m[..., None]),
    ],
)
def test_a_known_mask_selects_activations_without_waiting(threads, select):
    x, mask = torch.randn(5, 6, 3, requires_grad=True), torch.rand(5, 6) > 0.4
    remote, known = regent.distribute([x, mask], threads, dp=S(0))
    with waiting(threads, 0):
        (found := select(remote, known)).square().sum().backward()
    (expected := select(x, mask)).square().sum().backward()
    assert_close(regent.gather([found, remote.grad]), [expected, x.grad])


def test_a_mask_of_the_wrong_shape_is_refused(threads):
    x, mask = regent.distribute([torch.randn(5, 6), torch.ones(4, dtype=torch.bool)], threads)
    with pytest.raises(Exception, match="shape of the mask"):
        x[mask]


@pytest.mark.parametrize(
    "compute", [lambda x: (x / 3).sum(), lambda x: (x * 0.1).long(), lambda x: x.topk(2)[1]]
)
def test_what_a_device_could_round_or_order_otherwise_is_fetched(threads, compute):
    result = compute(ids(threads)[1])
    with waiting(threads, 1):
        result.tolist()


def _increment(x):
    x.add_(1)


def _by_a_thread(x, mesh):
    thread = threading.Thread(target=_increment, args=[x])
    thread.start()
    thread.join()


def _by_a_recording(x, mesh):
    compiled = regent.compile(lambda t: _increment(t) or None)
    for _ in range(3):
        compiled(regent.distribute(torch.zeros(5, 6, dtype=torch.long), mesh, dp=S(0)))
    compiled(x)


def _by_another_stream(x, mesh):
    stream = regent.Stream("writer")
    alias, borrow = stream.borrow(x, mutable=True)
    with stream.activate():
        _increment(alias)
    borrow.drop()


def _in_a_block(x, mesh):
    with regent.coalescing():
        _increment(x)
    with pytest.raises(KeyError), regent.coalescing():
        _increment(x)
        raise KeyError


INCREMENTS = {
    "a view": lambda x, mesh: x.t()[:].add_(1),
    "a view with communication": lambda x, mesh: [row.add_(1) for row in x],
    "data": lambda x, mesh: x.data.add_(1),
    "assigned data": lambda x, mesh: setattr(x, "data", x + 1),
    "out": lambda x, mesh: torch.add(x, 1, out=x),
    "foreach": lambda x, mesh: torch._foreach_add_([x, x.clone()], 1),
    "an unknown operand": lambda x, mesh: x.add_(torch.ones_like(x, dtype=torch.float).long()),
    "other bits": lambda x, mesh: x.view(torch.int32)[:, ::2].add_(1),
    "a function": lambda x, mesh: regent.remote(_increment)(regent.as_dtensor(x)),
    "a thread": _by_a_thread,
    "a recording": _by_a_recording,
    "a stream": _by_another_stream,
    "a block": _in_a_block,
}


@pytest.mark.parametrize("route", INCREMENTS)
def test_a_write_by_any_route_shows_in_views_and_not_in_earlier_results(threads, route):
    plain, remote = ids(threads)
    earlier, views = remote * 2, (remote[:, 1], remote[1])
    INCREMENTS[route](remote, threads)
    agree(remote, plain + 1)
    agree(earlier, plain * 2)
    base = plain if route == "assigned data" else plain + 1
    agree(views[0], base[:, 1])
    agree(views[1], base[1])


def test_a_collective_in_place_ends_the_knowledge(threads):
    with threads.activate():
        counts = torch.tensor([1, 2])
    assert counts.reduce_("dp").tolist() == [2, 4]


def test_a_write_reaches_overlapping_uploads_and_the_original_reaches_none(threads):
    plain = torch.arange(12).view(2, 6)
    inputs, labels = regent.distribute([plain[:, :-1], plain[:, 1:]], threads, dp=S(0))
    shifted = inputs + plain[0, :5]
    expected = plain.clone()
    plain.numpy()[:] = 0
    agree(shifted, expected[:, :-1] + expected[0, :5])
    labels.neg_()
    expected[:, 1:].neg_()
    agree(inputs, expected[:, :-1])


def test_a_block_sees_a_write_that_another_thread_sent_first(threads):
    plain, remote = ids(threads)
    with regent.coalescing():
        doubled = remote * 2
        _by_a_thread(remote, threads)
    agree(doubled, (plain + 1) * 2)


@pytest.mark.parametrize(
    ("fail", "message"),
    [(lambda x: x // (x * 0), "ZeroDivision"), (lambda x: x.gather(1, x + 6), "out of bounds")],
)
def test_an_operator_that_fails_is_reported_at_the_read(threads, fail, message):
    failed = fail(ids(threads)[1])
    for read in (lambda: (failed == 0).any().item(), failed.nonzero):
        with pytest.raises(regent.RemoteError, match=message):
            read()


def test_a_loop_keeps_a_short_chain_and_one_set_of_plans(threads):
    plain, unread = ids(threads)
    read = unread.clone()
    for turn in range(2 * limits.MAX_KNOWN_DEPTH):
        if turn == 1:
            misses = threads.stats()["plan_misses"]
        unread, read = unread + 1, read + 1
        with waiting(threads, 0):
            assert read.tolist() == (plain + turn + 1).tolist()
    assert threads.stats()["plan_misses"] == misses
    assert (storage_of(unread).value, storage_of(read).value.node.depth) == (None, 1)
    assert unread.tolist() == read.tolist()


def test_a_data_set_on_the_mesh_takes_bounded_memory_here(threads, monkeypatch):
    monkeypatch.setattr(limits, "MAX_KNOWN_TOTAL_BYTES", 1 << 14)
    plain = [torch.randint(9, (4, 128)) for _ in range(16)]
    batches = [regent.distribute(each, threads, dp=S(0)) for each in plain]
    assert 0 < budget.nbytes <= 1 << 14
    with waiting(threads, 0):
        assert batches[-1].tolist() == plain[-1].tolist()
    agree(batches[0].nonzero(), plain[0].nonzero())
    agree(batches[1].float()[batches[1] > 4], plain[1].float()[plain[1] > 4])
    del batches
    regent.gather(ids(threads)[1].float())  # The log lets go of what the workers have done.
    gc.collect()
    assert budget.nbytes < 4096


def test_a_large_upload_is_not_kept(threads, monkeypatch):
    monkeypatch.setattr(limits, "MAX_KNOWN_BYTES", 64)
    with waiting(threads, 1):
        ids(threads)[1].tolist()


def test_a_derivation_leads_back_to_the_upload(threads):
    remote = ids(threads)[1]
    node, names = storage_of((remote > 0).all()).value.node, []
    while isinstance(node, Derivation):
        names.append(node.formula.op.overloadpacket.__name__)
        node = node.operands[0].source.node
    assert (names, node.origin()) == (["alias", "all", "gt"], storage_of(remote))


def _assign(x, where, value):
    x[where] = value
    return x


#: Each takes two tensors of 4 by 4 and a small number, and gives another or one of them.
STEPS = [
    lambda x, y, n: x * y - n,
    lambda x, y, n: x % (y.abs() % 5 + 1),
    lambda x, y, n: torch.where(x > y, x, n),
    lambda x, y, n: x.cumsum(n % 2),
    lambda x, y, n: x.sum(n % 2, keepdim=True) + y,
    lambda x, y, n: x.sum() + y,
    lambda x, y, n: x.amax(n % 2) ^ y,
    lambda x, y, n: x.argmin(n % 2) + y,
    lambda x, y, n: x.gather(n % 2, y % 4),
    lambda x, y, n: x[y[0] % 4],
    lambda x, y, n: x.sort(dim=n % 2, stable=True)[n // 2],
    lambda x, y, n: torch.cat([x[:n], y[n:]]),
    lambda x, y, n: x.int().long(),
    lambda x, y, n: (x % 7).float().long(),
    lambda x, y, n: x + torch.arange(4),
    lambda x, y, n: y + x[x > n].sum(),
    lambda x, y, n: x.t(),
    lambda x, y, n: x.detach(),
    lambda x, y, n: x.data,
    lambda x, y, n: x.t().reshape(16).view(4, 4),
    lambda x, y, n: x.add_(y.clone(), alpha=n),
    lambda x, y, n: x.mul_(x),
    lambda x, y, n: x.copy_(y.clone()),
    lambda x, y, n: x.masked_fill_(y > n, n),
    lambda x, y, n: x.scatter_(n % 2, y[:2, :2] % 4, n),
    lambda x, y, n: torch.sub(y.clone(), n, out=x),
    lambda x, y, n: _assign(x, n, y[:, n].clone()),
    lambda x, y, n: _assign(x, (slice(None), slice(n, None)), n),
    lambda x, y, n: _assign(x, y > n, -n),
]


@pytest.mark.parametrize("seed", range(8))
def test_random_integer_programs_with_writes_read_what_one_process_does(threads, seed):
    rng = random.Random(seed)
    plain = [torch.randint(-3, 7, (4, 4)) for _ in range(4)]
    places = [{}, {"dp": S(0)}, {"tp": S(1)}, {"dp": S(1), "tp": S(0)}]
    remote = [regent.distribute(each, threads, **rng.choice(places)) for each in plain]
    for _ in range(50):
        step, (a, b, c, n) = rng.choice(STEPS), (rng.randrange(4) for _ in range(4))
        for pool in (plain, remote):
            pool[c] = step(pool[a], pool[b], n)
        at = rng.randrange(4)
        if rng.random() < 0.5:
            assert remote[at].tolist() == plain[at].tolist()
        elif rng.random() < 0.3:  # Or all would soon be unknown.
            plain[at] = plain[at] % 9
            remote[at] = regent.distribute(plain[at], threads, **rng.choice(places))
    for each, expected in zip(remote, plain, strict=True):
        agree(each, expected)


def test_a_function_mode_does_not_see_a_value_being_worked_out(threads):
    seen = []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(str(func))
            return func(*args, **(kwargs or {}))

    total = regent.distribute(torch.arange(4), threads, dp=S(0)).cumsum(0).max()
    with Watch():
        assert total.item() == 6
    assert not [name for name in seen if "cumsum" in name]
