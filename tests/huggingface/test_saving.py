"""The usual savers write from a mesh what they write from one process."""

import copy
import json
import shutil

import diffusers
import peft
import pytest
import safetensors.torch
import torch
from safetensors.torch import load_file

import regent
from regent import S
from regent._checkpoint import export, safetensors_writer
from tests.huggingface.models import (
    Causal,
    close,
    identical,
    language_model,
    traffic,
    weights,
    with_lora,
)


@pytest.fixture(autouse=True)
def _small_slabs(monkeypatch):
    monkeypatch.setattr(safetensors_writer, "_SLAB_ELEMENTS", 700)


def contents(folder):
    readers = {".safetensors": load_file, ".json": lambda file: json.loads(file.read_text())}
    return {f.name: readers[f.suffix](f) for f in folder.iterdir() if f.suffix in readers}


def assert_same_files(folder, expected):
    actual, expected = contents(folder), contents(expected)
    assert actual.keys() == expected.keys()
    for name, content in expected.items():
        if name.endswith(".json"):
            assert actual[name] == content
        else:
            identical(actual[name], content)


@pytest.mark.parametrize("size", ["5GB", "30KB"])
@pytest.mark.parametrize("kind", ["mixtral", "gpt_neox", "gpt2", "bert"])
def test_save_pretrained_writes_one_process_s_files_with_no_collective(grid, tmp_path, kind, size):
    model = language_model(kind)
    placed = regent.parallelize(copy.deepcopy(model), grid, regent.plans.auto(), "dp")
    model.save_pretrained(tmp_path / "plain", max_shard_size=size)
    made, _ = traffic(grid, lambda: placed.save_pretrained(tmp_path / "mesh", max_shard_size=size))
    assert not made
    assert_same_files(tmp_path / "mesh", tmp_path / "plain")


def test_a_save_that_fails_leaves_the_earlier_one(grid, tmp_path):
    with regent.proc_mesh(dp=2, device="cpu") as mesh:
        model = regent.parallelize(language_model(), mesh, fully_shard="dp")
        model.save_pretrained(tmp_path / "kept", max_shard_size="20KB")
    shutil.copytree(tmp_path / "kept", tmp_path / "out")
    with pytest.raises(RuntimeError, match="closed"):
        model.save_pretrained(tmp_path / "out")
    assert_same_files(tmp_path / "out", tmp_path / "kept")


def test_a_given_state_dict_is_saved_while_the_mesh_is_active(threads, tmp_path):
    model = regent.parallelize(language_model(), threads, fully_shard="dp")
    with threads.activate():
        state = {name: value.half() for name, value in model.state_dict().items()}
        model.save_pretrained(tmp_path, state_dict=state)
    identical(load_file(tmp_path / "model.safetensors"), regent.gather(state))


@pytest.mark.parametrize("save", [regent.checkpoint.export, peft.PeftModel.save_pretrained])
def test_an_adapter_reloads_in_plain_peft(threads, tmp_path, save):
    language_model(tie_word_embeddings=True).save_pretrained(base := tmp_path / "base")
    model = regent.from_pretrained(base, threads, regent.plans.auto(), "dp")
    model, ids = with_lora(model, init_lora_weights=False), torch.ones(2, 3, dtype=torch.long)
    logits = regent.gather(model(ids).logits)
    save(model, tmp_path / "out")
    assert contents(tmp_path / "out").keys() == {"adapter_config.json", "adapter_model.safetensors"}
    close(
        peft.PeftModel.from_pretrained(Causal.from_pretrained(base), tmp_path / "out")(ids).logits,
        logits,
    )


@pytest.mark.parametrize("size", ["5GB", "20KB"])
def test_a_diffusion_model_is_saved(threads, tmp_path, size):
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["UpBlock2D"]}
    model = diffusers.UNet2DModel(8, block_out_channels=[8], norm_num_groups=4, **blocks)
    placed = regent.parallelize(copy.deepcopy(model), threads, regent.plans.auto(), "dp")
    model.save_pretrained(tmp_path / "plain", max_shard_size=size)
    placed.save_pretrained(tmp_path / "mesh", max_shard_size=size)
    assert_same_files(tmp_path / "mesh", tmp_path / "plain")


def test_export_publishes_and_leaves_no_weights_of_an_earlier_one(threads, tmp_path, monkeypatch):
    config = language_model("mixtral").config
    (tmp_path / "notes.txt").write_text("kept")
    for limit in 10**9, 50_000, 90_000, 10**9:
        model = Causal.from_config(config, dtype=torch.bfloat16).float()
        regent.parallelize(model, threads, fully_shard="dp")
        monkeypatch.setattr(export, "_SHARD_BYTES", limit)
        regent.checkpoint.export(model, tmp_path)
        identical(dict(Causal.from_pretrained(tmp_path).state_dict()), weights(model))
        files = contents(tmp_path)
        index = files.get("model.safetensors.index.json", {"weight_map": {0: "model.safetensors"}})
        assert {n for n in files if n.endswith(".safetensors")} == {*index["weight_map"].values()}
    assert files["config.json"]["architectures"] == ["MixtralForCausalLM"]
    assert {file.name for file in tmp_path.iterdir()} == {*files, "notes.txt"}


def test_safetensors_saves_any_global_tensor(threads, tmp_path):
    plain = {
        "uneven": torch.randn(37, 51),
        "groups": torch.randn(24, 70).bfloat16(),
        "mask": torch.rand(3, 5) > 0.5,
        "scalar": torch.tensor(3),
        "empty": torch.zeros(0, 4),
    }
    placements = {"uneven": {"dp": S(1), "tp": S(0)}, "groups": {"tp": S(0, groups=3)}}
    placed = {k: regent.distribute(v, threads, **placements.get(k, {})) for k, v in plain.items()}
    for state in plain, placed:
        state |= {"pending": state["uneven"].round().sum(0), "plain": torch.ones(2)}
        state["transposed"] = state["uneven"].t().contiguous()
    safetensors.torch.save_file(placed, file := tmp_path / "file", {"note": "é"})
    identical(load_file(file), plain)
    identical(safetensors.torch.load(safetensors.torch.save(placed)), plain)
    assert safetensors.safe_open(file, "pt").metadata() == {"note": "é"}

    with threads.activate(), pytest.raises(regent.RankMismatchError):
        safetensors.torch.save_file({"rank": threads.rank("dp")}, file)
    identical(load_file(file), plain)
    assert [*tmp_path.iterdir()] == [file]


def test_save_model_stores_a_tied_weight_once(threads, tmp_path):
    model = language_model(tie_word_embeddings=True)
    placed = regent.parallelize(copy.deepcopy(model), threads, {"lm_head.weight": {"tp": S(1)}})
    safetensors.torch.save_model(model, tmp_path / "plain")
    safetensors.torch.save_model(placed, tmp_path / "mesh")
    identical(load_file(tmp_path / "mesh"), load_file(tmp_path / "plain"))


def test_addresses_compare_as_one_process_s_do(threads):
    def relations(a, b):
        views = [a, a.detach(), a[1], a[:, 2:], a.t(), a.view(-1)[9], b, b[1]]
        starts = [view.untyped_storage().data_ptr() for view in views]
        offsets = [view.data_ptr() - start for view, start in zip(views, starts, strict=True)]
        return offsets, [start == starts[0] for start in starts], a[:0].data_ptr()

    a, b = torch.ones(4, 6), torch.ones(4, 6)
    assert relations(*regent.distribute((a, b), threads, dp=S(0), tp=S(1))) == relations(a, b)
