"""A simulation's zeros never take the place of a real file."""

import os
import pickle
import types

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

import regent
from regent import S, Simulator
from regent._simulator.link import SimulatedLink


@pytest.fixture(autouse=True)
def _nothing_read_yet(monkeypatch):
    monkeypatch.setattr(SimulatedLink, "was_read", False)


def through_a_draft(tensor, path):
    torch.save(tensor, draft := path.with_suffix(".tmp"))
    if draft.exists():
        os.replace(draft, path)


SAVERS = {
    "w.pt": lambda tensor, path: torch.save({"w": tensor, "step": 3}, f=path),
    "object.pt": lambda tensor, path: torch.save(types.SimpleNamespace(w=tensor), str(path)),
    "w.safetensors": lambda tensor, path: save_file({"w": tensor}, path),
    "w.npy": lambda tensor, path: np.save(path.with_suffix(""), tensor.numpy()),
    "w.npz": lambda tensor, path: np.savez(path, w=tensor),
    "folder": lambda tensor, path: regent.checkpoint.save(path, w=tensor),
}


def files(folder):
    return {file: file.is_file() and file.read_bytes() for file in folder.rglob("*")}


def simulated(mesh):
    return regent.distribute(torch.ones(4), mesh, dp=S(0))


@pytest.mark.parametrize("name", [*SAVERS, "renamed.pt"])
def test_savers_write_nothing_inside_the_block(tmp_path, name):
    save, path = SAVERS.get(name, through_a_draft), tmp_path / name
    save(torch.ones(4), path)
    before = files(tmp_path)
    with Simulator(), regent.proc_mesh(dp=2) as mesh, pytest.warns(match="nothing is saved"):
        save(tensor := simulated(mesh), path)
        save(regent.gather(tensor).half(), path)
        if name in SAVERS:
            save(regent.gather(tensor) + 2, path)
    assert files(tmp_path) == before


@pytest.mark.parametrize("name", SAVERS)
def test_zeros_that_outlive_the_block_replace_nothing(tmp_path, name):
    save, path = SAVERS[name], tmp_path / name
    with Simulator():
        tensor = simulated(regent.proc_mesh(dp=2))
    gathered = regent.gather(tensor)
    save(torch.ones(4), path)
    before = files(tmp_path)
    with pytest.raises(FileExistsError, match="replaced with zeros"):
        save(gathered.clone(), path)
    if name != "w.npy":
        with pytest.warns(match="nothing is saved"):
            save(tensor, path)
    assert files(tmp_path) == before
    save(torch.full((4,), 2.0), path)
    assert files(tmp_path) != before


def test_the_script_cannot_empty_a_file_of_tensors_and_can_write_others(tmp_path):
    torch.save(torch.ones(4), path := tmp_path / "w.pt")
    (log := tmp_path / "log").write_text("old")
    with Simulator(), regent.proc_mesh(dp=2) as mesh:
        zeros = pickle.loads(pickle.dumps(simulated(mesh)))
        with pytest.raises(FileExistsError, match="simulation"), open(path, "wb") as file:
            torch.save(zeros, file)
        log.write_bytes(b"new")
        torch.save(torch.arange(3), tmp_path / "cache.pt")
    assert torch.load(path).tolist() == [1] * 4
    assert torch.load(tmp_path / "cache.pt").tolist() == [0, 1, 2]
    assert log.read_text() == "new"


@pytest.mark.filterwarnings("ignore:the simulator runs")
def test_save_pretrained_and_remote_functions_leave_files_alone(tmp_path):
    config = transformers.GPT2Config(n_embd=4, n_layer=1, n_head=1, n_positions=4, vocab_size=8)
    (model := transformers.GPT2Model(config)).save_pretrained(tmp_path, max_shard_size=300)
    torch.save(torch.ones(2), path := tmp_path / "w.pt")
    before = files(tmp_path)
    regent.parallelize(model, Simulator(1, 2).mesh)
    with pytest.warns(match="nothing is saved"):
        model.save_pretrained(tmp_path)
        regent.call_on_shard_and_fetch(torch.save, model.wte.weight.detach(), path).result()
    assert files(tmp_path) == before
