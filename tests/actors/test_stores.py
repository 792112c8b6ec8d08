"""The rendezvous store behaves as PyTorch's do, and fails rather than hangs."""

import gc
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import regent
from regent import _torch
from regent._actors import stores
from regent._actors.node import here
from regent._actors.store_client import RemoteStore

PATIENCE = timedelta(seconds=30)


def address_of(mesh):
    return next(iter(mesh._processes()._addresses.values()))


@pytest.fixture(params=["worker", "controller"])
def address(request, grid):
    return address_of(grid) if request.param == "worker" else here.address


@pytest.fixture
def store(address):
    store = RemoteStore(address, os.urandom(8).hex(), PATIENCE)
    yield store
    store.post("free").result()
    store.close()


def test_it_answers_as_a_store_of_pytorch_does(store):
    def story(s):
        yield s.set("a", "1"), s.get("a"), s.add("a", 4), s.add("n", -2), s.get("n")
        yield s.check(["a", "n"]), s.check(["a", "b"]), s.wait(["a"]), s.wait(["n"], PATIENCE)
        yield s.compare_set("c", "x", "y"), s.check(["c"]), s.compare_set("c", "", "y")
        yield s.compare_set("c", "x", "z"), s.compare_set("c", "y", "z")
        yield s.append("d", b"\xff"), s.append("d", b"\0"), s.multi_set(["e"], ["5"])
        yield s.multi_get(["d", "e"]), s.num_keys(), s.delete_key("a"), s.delete_key("a")
        yield s.clone().get("e")

    expected = list(story(dist.PrefixStore("p", dist.HashStore())))
    assert list(story(dist.PrefixStore("p", store))) == expected


def test_a_get_waits_for_its_key_and_holds_up_nobody(store):
    parked = store.post("get", ["late"])
    assert not store.check(["late"])
    assert not parked.done()
    store.set("late", b"here")
    assert parked.result(30) == [b"here"]


def test_a_wait_times_out(store):
    with pytest.raises(dist.DistStoreError, match=r"\['never'\] timed out after 0.01 s"):
        store.wait(["never"], timedelta(seconds=0.01))
    assert store.num_keys() == 0
    assert store.name not in here.targets[stores.STORES]._tables


def test_freeing_drops_the_entries_and_ends_the_waits(store):
    store.set("a", "1")
    parked = store.post("wait", ["never"])
    store.post("free").result(30)
    assert "was freed" in str(parked.exception(30))
    assert store.num_keys() == 0


def test_gloo_connects_through_a_store_that_only_cpp_holds(address, store):
    def total(rank):
        prefixed = dist.PrefixStore("p", RemoteStore(address, store.name, PATIENCE))
        gc.collect(0)
        backend, value = _torch.gloo_backend(prefixed, rank, 2, PATIENCE), torch.ones(1)
        backend.allreduce([value]).wait()
        return value.item()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(total, range(2))) == [2, 2]


@pytest.mark.usefixtures("grid")
def test_it_fails_when_its_server_dies():
    with regent.proc_mesh(n=1, device="cpu") as mesh, ThreadPoolExecutor(1) as pool:
        store = RemoteStore(address_of(mesh), "doomed", PATIENCE)
        store.set("a", "1")
        waiting = pool.submit(store.get, "never")
        os.kill(mesh.pids[0], signal.SIGKILL)
        assert isinstance(waiting.exception(10), dist.DistStoreError)
        with pytest.raises(dist.DistStoreError, match="is gone"):
            store.get("a")
