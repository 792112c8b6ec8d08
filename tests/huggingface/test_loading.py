"""`from_pretrained` and `load_weights` give what Transformers loads, with no weight sent."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import regent
from regent._checkpoint.safetensors_files import StoredWeight
from regent._common.boxes import box_shape
from regent._parallel import shard_loading
from regent.pipelining import Pipeline
from tests.huggingface.models import (
    Causal,
    close,
    identical,
    language_model,
    padded_batch,
    step,
    weights,
    with_lora,
)

EXPERTS = {"num_local_experts": 12}  # More than ten, so that their order is not the alphabet's.
MODELS = {"mixtral": EXPERTS, "gpt_neox": {}, "llama": {"tie_word_embeddings": True}}


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


@pytest.mark.parametrize("kind", MODELS)
def test_a_model_loads_with_no_weight_through_the_controller(grid, tmp_path, kind):
    saved = language_model(kind, hidden_size=128, intermediate_size=512, **MODELS[kind])
    saved.generation_config.max_new_tokens = 3
    saved.save_pretrained(tmp_path, max_shard_size="2MB")
    before = grid.stats()["bytes_via_controller"]
    model = regent.from_pretrained(tmp_path, grid, regent.plans.auto(), "dp", data_parallel="dp")
    assert grid.stats()["bytes_via_controller"] - before < saved.get_memory_footprint() / 10
    assert type(model) is type(saved) and model.generation_config.max_new_tokens == 3
    identical(weights(model), dict(saved.state_dict()))
    close(step(model, batch := padded_batch()), step(saved, batch))


def test_each_worker_reads_only_its_slices_of_fused_experts(threads, tmp_path, monkeypatch):
    (saved := language_model("mixtral", **EXPERTS)).save_pretrained(tmp_path)
    sizes, read = [], StoredWeight._read

    def counted(stored, offsets, boxes):
        sizes.extend(torch.Size(box_shape(box)).numel() for box in boxes)
        return read(stored, offsets, boxes)

    monkeypatch.setattr(StoredWeight, "_read", counted)
    plan = {"*.experts.gate_up_proj": {"tp": regent.S(1, groups=2)}}
    plan |= {name: {"tp": regent.S(-1)} for name in ("*.experts.down_proj", "*.weight")}
    collectives = dict(threads.stats()["collectives"])
    model = regent.from_pretrained(tmp_path, threads, plan, "dp", dtype=torch.bfloat16)
    assert sum(sizes) == saved.num_parameters()
    assert threads.stats()["collectives"] == collectives
    expected = Causal.from_pretrained(tmp_path, dtype=torch.bfloat16)
    identical(weights(model), dict(expected.state_dict()))


@pytest.mark.parametrize("is_equal", [True, False])
def test_a_tied_head_that_is_stored_too_is_tied_only_if_equal(threads, tmp_path, is_equal):
    language_model(tie_word_embeddings=True).save_pretrained(tmp_path)
    stored = load_file(file := tmp_path / "model.safetensors")
    stored["lm_head.weight"] = stored["model.embed_tokens.weight"] + (not is_equal)
    save_file(stored, file, {"format": "pt"})
    model = regent.from_pretrained(tmp_path, threads, fully_shard="dp")
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == is_equal
    identical(weights(model), stored)


def test_a_new_head_gets_the_values_of_one_process(threads, tmp_path):
    language_model().save_pretrained(tmp_path)
    options = {"num_labels": 3, "output_loading_info": True}
    kind = transformers.AutoModelForSequenceClassification
    torch.manual_seed(1)
    expected, expected_report = kind.from_pretrained(tmp_path, **options)
    torch.manual_seed(1)
    model, report = regent.from_pretrained(tmp_path, threads, model_class=kind, **options)
    assert report == expected_report
    identical(weights(model), dict(expected.state_dict()))


def test_with_no_mesh_it_can_be_adapted_and_then_pipelined(threads, tmp_path):
    language_model().save_pretrained(tmp_path)
    torch.manual_seed(1)
    expected = with_lora(Causal.from_pretrained(tmp_path), init_lora_weights=False)
    model = with_lora(regent.from_pretrained(tmp_path, None))
    model.load_state_dict({k: v for k, v in expected.state_dict().items() if "lora" in k}, False)
    pipeline = Pipeline(model, threads, plan=regent.plans.auto(), axis="dp")
    loss = pipeline.step(lambda part: model(**part).loss, batch := padded_batch())
    gradients = {name: p.grad for name, p in model.named_parameters()}
    close(regent.gather((loss, gradients)), step(expected, batch))


def test_a_deferred_model_can_be_given_more_tokens(threads, tmp_path):
    (saved := language_model()).save_pretrained(tmp_path)
    model = regent.from_pretrained(tmp_path, None)
    model.resize_token_embeddings(100, mean_resizing=False)
    table = regent.gather(regent.parallelize(model, threads, fully_shard="dp").lm_head.weight)
    identical(table[:96], saved.lm_head.weight)
    assert table[96:].std() > 0.01


def test_an_adapter_can_be_made_from_a_deferred_model_s_weights(threads, tmp_path):
    language_model().save_pretrained(tmp_path)
    expected, model = (
        with_lora(base, init_lora_weights="olora")
        for base in (Causal.from_pretrained(tmp_path), regent.from_pretrained(tmp_path, None))
    )
    regent.parallelize(model, threads, fully_shard="dp")
    close(weights(model), dict(expected.state_dict()))


def test_a_deferred_model_saves_over_its_files_and_then_refuses_them(threads, tmp_path):
    (saved := language_model()).save_pretrained(tmp_path, max_shard_size="20KB")
    model = regent.from_pretrained(tmp_path, None)
    for each in model, saved:
        each.lm_head.weight.data.mul_(2)
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    identical(Causal.from_pretrained(tmp_path).state_dict(), saved.state_dict())
    with pytest.raises(ValueError, match="has changed since it was opened"):
        regent.parallelize(model, threads)
    regent.from_pretrained(tmp_path, None).save_pretrained(tmp_path)
    identical(Causal.from_pretrained(tmp_path).state_dict(), saved.state_dict())
    assert [file.name for file in tmp_path.glob("model*")] == ["model.safetensors"]


def test_an_adapter_s_folder_loads_with_its_base(threads, tmp_path):
    language_model().save_pretrained(tmp_path / "base")
    adapted = with_lora(Causal.from_pretrained(tmp_path / "base"), init_lora_weights=False)
    adapted.save_pretrained(tmp_path / "adapter")
    with pytest.raises(ValueError, match=r"has no config\.json.*model_class"):
        regent.from_pretrained(tmp_path / "adapter", threads)
    model = regent.from_pretrained(tmp_path / "adapter", threads, None, "dp", model_class=Causal)
    ids = padded_batch()["input_ids"]
    close(regent.gather(model(ids).logits), adapted(ids).logits)


def quantise(folder):
    stored = load_file(file := folder / "model.safetensors")
    for key in [
        key
        for key in stored
        if key.endswith(("proj.weight", "w1.weight", "w2.weight", "w3.weight"))
    ]:
        rows, columns = stored[key].shape
        stored[key] = stored[key].mul(100).to(torch.float8_e4m3fn)
        stored[f"{key}_scale_inv"] = torch.rand(rows // 16, columns // 16) / 100
    save_file(stored, file, {"format": "pt"})


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_float8_weights_are_dequantised_as_transformers_does(grid, tmp_path, kind):
    language_model(kind).save_pretrained(tmp_path)
    quantise(tmp_path)
    with pytest.raises(ValueError, match=r"quantisation scales model.*weight_scale_inv"):
        regent.from_pretrained(tmp_path, grid)
    edit_config(
        tmp_path, quantization_config={"quant_method": "fp8", "weight_block_size": [16, 16]}
    )
    undo = transformers.FineGrainedFP8Config(dequantize=True)
    expected = Causal.from_pretrained(tmp_path, quantization_config=undo)
    model = regent.from_pretrained(tmp_path, grid, regent.plans.auto(), "dp")
    identical(weights(model), dict(expected.state_dict()))


def test_what_cannot_be_loaded_is_named(threads, tmp_path):
    language_model().save_pretrained(tmp_path)
    with pytest.raises(TypeError, match="takes no device_map"):
        regent.from_pretrained(tmp_path, threads, device_map="auto")
    with pytest.raises(TypeError, match="model_class is a class"):
        regent.from_pretrained(tmp_path, threads, model_class="AutoModel")
    for plan in "auto", regent.plans.auto:
        with pytest.raises(TypeError, match=r"regent\.plans\.auto\(\)"):
            regent.from_pretrained(tmp_path, threads, plan)
    with pytest.raises(TypeError, match="with no mesh"):
        regent.from_pretrained(tmp_path, None, fully_shard="dp")
    model = regent.from_pretrained(tmp_path, None)
    whole = (file := tmp_path / "model.safetensors").read_bytes()
    file.write_bytes(whole[:-5])
    with pytest.raises(ValueError, match=r"model\.safetensors is truncated"):
        regent.from_pretrained(tmp_path, threads)
    file.unlink()
    with pytest.raises(regent.RemoteError, match=r"no file .*safetensors on .*shared disk"):
        regent.parallelize(model, threads)
    with pytest.raises(OSError, match=r"no file named model\.safetensors"):
        regent.from_pretrained(tmp_path, threads)
    for method in "gptq", "homemade":
        edit_config(tmp_path, quantization_config={"quant_method": method, "bits": 4})
        with pytest.raises(ValueError, match=f"is quantised with {method}"):
            regent.from_pretrained(tmp_path, threads)
    edit_config(tmp_path, architectures=["NovelForCausalLM"])
    with pytest.raises(ValueError, match="is a NovelForCausalLM, which Transformers"):
        regent.from_pretrained(tmp_path, threads)


def test_a_long_load_shows_progress(threads, tmp_path, monkeypatch, capsys):
    (saved := language_model()).save_pretrained(tmp_path)
    monkeypatch.setattr(shard_loading, "_PROGRESS_BYTES", 20_000)
    monkeypatch.setattr(shard_loading, "_PROGRESS_SECONDS", 0)
    identical(weights(regent.from_pretrained(tmp_path, threads)), dict(saved.state_dict()))
    assert "reading weights: 100%" in capsys.readouterr().err


def test_transformers_own_loading_is_left_plain(threads, tmp_path):
    language_model().save_pretrained(tmp_path)
    regent.from_pretrained(tmp_path, threads)
    assert {type(p) for p in Causal.from_pretrained(tmp_path).parameters()} == {torch.nn.Parameter}


def test_a_simulated_mesh_takes_a_published_model(tmp_path):
    (saved := language_model()).save_pretrained(tmp_path)
    with regent.Simulator() as simulator, regent.proc_mesh(dp=4) as mesh:
        model = regent.from_pretrained(tmp_path, mesh, fully_shard="dp", data_parallel="dp")
        model(**padded_batch()).loss.backward()
    held = simulator.report().ranks[0].peak_by_category["parameters"]
    assert held < saved.get_memory_footprint() / 2


@pytest.mark.parametrize("layout", ["published", "state dict"])
@pytest.mark.parametrize("kind", MODELS)
def test_load_weights_takes_either_layout(threads, tmp_path, kind, layout):
    saved = language_model(kind, **MODELS[kind])
    if layout == "published":
        saved.save_pretrained(tmp_path)
    else:
        regent.checkpoint.export(saved, tmp_path / "model.safetensors")
    with torch.device("meta"):
        model = Causal.from_config(saved.config)
    regent.parallelize(model, threads, regent.plans.auto(), "dp")
    assert regent.load_weights(model, tmp_path) == ([], [])
    identical(weights(model), dict(saved.state_dict()))


def test_load_weights_renames_bert_s_gamma_and_beta(tmp_path):
    saved, model = language_model("bert"), language_model("bert")
    saved.save_pretrained(tmp_path)
    stored = load_file(file := tmp_path / "model.safetensors")
    old = {"Norm.weight": "Norm.gamma", "Norm.bias": "Norm.beta"}
    for now, then in old.items():
        stored = {key.replace(now, then): value + 1 for key, value in stored.items()}
    save_file(stored, file)
    assert regent.load_weights(model, file) == ([], [])
    close(weights(model), {key: value + 2 for key, value in saved.state_dict().items()})


def test_load_weights_refuses_experts_that_are_incomplete_or_quantised(tmp_path):
    (model := language_model("mixtral")).save_pretrained(tmp_path)
    stored = load_file(file := tmp_path / "model.safetensors")
    for gone, message in (".3.w1.", "do not fit together"), (".3.w", "wrong shapes"):
        save_file({k: v for k, v in stored.items() if gone not in k}, part := tmp_path / "part")
        with pytest.raises(ValueError, match=message):
            regent.load_weights(model, part, strict=False)
    quantise(tmp_path)
    with pytest.raises(ValueError, match="quantised"):
        regent.load_weights(model, file, strict=False)
