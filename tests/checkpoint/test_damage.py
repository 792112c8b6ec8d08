"""A save or a load that fails says why, and loses nothing."""

import os
import pickle
import resource
import signal

import pytest
import torch

import regent
from regent import S, checkpoint
from regent._checkpoint.folders import PendingSave
from regent.checkpoint import CheckpointError
from tests.checkpoint.support import PLAN, Run, assert_identical
from tests.launch.support import Gate, fail_on, hold_rank, on_worker

SAVES = [checkpoint.save, lambda path, **s: checkpoint.save_in_background(path, **s).result()]


def flip(file, at):
    data = bytearray(file.read_bytes())
    data[at] ^= 1
    file.write_bytes(data)


def replace(file, old, new):
    file.write_bytes(file.read_bytes().replace(old, new))


def cut(file, end):
    file.write_bytes(file.read_bytes()[:end])


def spread(mesh, value, size=5):
    return regent.distribute(torch.full((size,), float(value)), mesh, dp=S(0))


def stored(path):
    return set(checkpoint.load(path, w=None)["w"].tolist())


def test_damage_to_any_file_is_named_and_nothing_is_loaded(grid, tmp_path):
    checkpoint.save(tmp_path, **Run(grid, PLAN).train().state, step=1)
    run, index = Run(grid, fully_shard="dp", seed=1), tmp_path / ".metadata"
    before, generator = run.weights(), torch.get_rng_state()
    cases = [
        (index, lambda file: flip(file, 900), "was altered"),
        (index, lambda file: cut(file, 900), "is truncated"),
        (index, lambda file: cut(file, file.read_bytes().rindex(b"\nregent")), "is truncated"),
        (index, lambda file: replace(file, b"version 1 ", b"version 2 "), "format version 2"),
    ]
    for data in tmp_path.glob("*.distcp"):
        cases += [
            (data, lambda file: flip(file, 700), f"{data.name} was altered"),
            (data, lambda file: cut(file, -1), f"{data.name} is truncated"),
            (data, os.unlink, f"{data.name}: No such file"),
        ]
    for file, damage, message in cases:
        whole = file.read_bytes()
        damage(file)
        with pytest.raises(CheckpointError, match=message):
            checkpoint.load(tmp_path, **run.state)
        file.write_bytes(whole)
    assert_identical((run.weights(), torch.get_rng_state()), (before, generator))
    assert (run.optimizer.state, run.scheduler.last_epoch) == ({}, 0)


def test_every_misfit_is_named_at_once(grid, tmp_path):
    with pytest.raises(FileNotFoundError, match="there is no checkpoint"):
        checkpoint.load(tmp_path)
    checkpoint.save(tmp_path, model=Run().model, w=spread(grid, 1), fits=spread(grid, 1))
    model, fits = Run().model, spread(grid, 0)
    model.more = torch.nn.Linear(1, 1)
    del model.scale
    with pytest.raises(CheckpointError) as caught:
        checkpoint.load(tmp_path, fits=fits, model=model, w=spread(grid, 0, size=4), step=0)
    assert str(caught.value).splitlines()[1:] == [
        "  missing: model.more.weight, model.more.bias. The nearest is 'model.scale'.",
        "  unexpected: model.scale.",
        "  wrong shape: w is [4] and was saved [5].",
        "  missing: step. The nearest is 'fits'.",
        "Nothing was loaded.",
    ]
    assert fits.sum().item() == 0


def test_an_optimizer_alone_goes_by_order_and_checks_shapes(tmp_path):
    run = Run().train()
    checkpoint.save(tmp_path, **run.state)
    checkpoint.load(tmp_path, optimizer=(optimizer := Run().optimizer))
    assert_identical(optimizer.state_dict()["state"], run.optimizer.state_dict()["state"])
    backwards = torch.optim.AdamW([*run.model.parameters()][::-1])
    with pytest.raises(CheckpointError, match=r"wrong shape: optimizer\.state\.embed\.weight"):
        checkpoint.load(tmp_path, optimizer=backwards)
    checkpoint.load(tmp_path, model=run.model, optimizer=backwards)
    assert_identical(*(o.state[run.model.up.bias] for o in (backwards, run.optimizer)))


def test_an_object_that_refuses_its_state_undoes_the_load(tmp_path):
    class Fussy:
        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            raise ValueError("no")

    checkpoint.save(tmp_path, **Run().train().state, fussy=Fussy())
    run = Run(seed=1)
    before = run.weights()
    with pytest.raises(ValueError, match="no"):
        checkpoint.load(tmp_path, **run.state, fussy=Fussy())
    assert_identical(run.weights(), before)
    assert run.scheduler.last_epoch == 0


def test_what_would_run_code_is_neither_saved_nor_loaded(tmp_path):
    with pytest.raises(TypeError, match=r"config\.range is a range"):
        checkpoint.save(tmp_path, config={"range": range(3)})
    (tmp_path / ".metadata").write_bytes(pickle.dumps(range(3)))
    with pytest.raises(CheckpointError, match=r"names builtins\.range"):
        checkpoint.load(tmp_path)
    with pytest.raises(CheckpointError, match="is not a checkpoint's"):
        checkpoint.save(tmp_path, step=1)


@pytest.mark.parametrize("save", SAVES, ids=["now", "background"])
def test_a_failure_on_one_replica_commits_nothing(grid, tmp_path, save):
    save(tmp_path, w=spread(grid, 1))
    files = set(tmp_path.iterdir())
    with grid.activate():
        spoiled = fail_on(torch.ones(5), grid, dp=1, tp=1)
    with pytest.raises(regent.RemoteError, match="injected"):
        save(tmp_path, w=spoiled)
    assert (stored(tmp_path), set(tmp_path.iterdir())) == ({1}, files)


@pytest.mark.parametrize("save", SAVES, ids=["now", "background"])
@pytest.mark.usefixtures("grid")
def test_a_write_that_fails_keeps_the_old_checkpoint(tmp_path, save):
    with regent.proc_mesh(dp=2, device="cpu") as mesh:
        save(tmp_path, w=spread(mesh, 1))
        files = set(tmp_path.iterdir())
        on_worker(mesh, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)))
        with pytest.raises(CheckpointError, match=r"cannot write .*distcp: File too large"):
            save(tmp_path, w=spread(mesh, 2, size=20_000))
        assert (stored(tmp_path), set(tmp_path.iterdir())) == ({1}, files)
        save(tmp_path, w=spread(mesh, 3))
    assert stored(tmp_path) == {3}


@pytest.mark.parametrize("save", SAVES, ids=["now", "background"])
@pytest.mark.usefixtures("grid")
def test_a_worker_that_dies_while_writing_leaves_the_old_checkpoint(tmp_path, save):
    def die_in_the_next_write():
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)

    with regent.proc_mesh(dp=2, device="cpu") as mesh:
        save(tmp_path, w=spread(mesh, 1))
        on_worker(mesh, die_in_the_next_write)
        with pytest.raises(regent.WorkerLostError):
            save(tmp_path, w=spread(mesh, 2))
        assert stored(tmp_path) == {1}
        save(tmp_path, w=spread(mesh.repair(), 3))
    assert (stored(tmp_path), len(list(tmp_path.iterdir()))) == ({3}, 3)


@pytest.mark.filterwarnings("ignore:This process")
def test_a_controller_that_is_killed_at_any_step_leaves_one_whole(tmp_path):
    def save_until(count):
        def counted(function):
            def call(*args):
                if not next(left):
                    os.kill(os.getpid(), signal.SIGKILL)
                return function(*args)

            return call

        left = iter(range(count, -1, -1))
        os.fsync, os.replace, os.unlink = map(counted, (os.fsync, os.replace, os.unlink))
        checkpoint.save(tmp_path, w=torch.full((3,), 2.0))

    others = {tmp_path / name for name in ("notes.txt", "__0_0.distcp", "regent-mine.distcp")}
    for other in others:
        other.touch()
    seen, status = [], -1
    while status:
        checkpoint.save(tmp_path, w=torch.ones(3))
        assert len(set(tmp_path.iterdir()) - others) == 2
        if not (child := os.fork()):
            try:
                save_until(len(seen))
            finally:
                os._exit(0)
        status = os.waitpid(child, 0)[1]
        (value,) = stored(tmp_path)
        seen.append(value)
    assert seen == sorted(seen) and seen.count(1) > 2 and seen.count(2) > 2
    assert all(other.exists() for other in others)


@pytest.mark.parametrize("later", ["save", "load", "close"])
def test_a_background_failure_that_nobody_asked_for_raises_later(tmp_path, monkeypatch, later):
    def fail(*args):
        raise CheckpointError("the disk is full")

    with regent.local_proc_mesh(dp=2) as mesh:
        checkpoint.save(tmp_path, w=spread(mesh, 1))
        monkeypatch.setattr(PendingSave, "commit", fail)
        checkpoint.save_in_background(tmp_path, w=spread(mesh, 2))
        with pytest.raises(CheckpointError, match=r"(?s)the disk is full.*background save"):
            mesh.close() if later == "close" else getattr(checkpoint, later)(tmp_path, step=0)
    assert stored(tmp_path) == {1}


def test_two_saves_to_one_folder_do_not_mix(grid, tmp_path):
    with Gate() as gate:
        weight = spread(grid, 1)
        hold_rank(gate, grid, dp=0, tp=0)
        saving = checkpoint.save_in_background(tmp_path, w=weight)
        with pytest.raises(CheckpointError, match="another save is writing"):
            PendingSave(tmp_path)
    checkpoint.save(tmp_path, w=spread(grid, 2))
    assert saving.done()
    assert stored(tmp_path) == {2}
