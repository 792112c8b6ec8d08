"""Workers load their own slices of safetensors files, or nothing is written."""

import itertools
import json
import sys

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.testing import assert_close

import regent
from regent import S
from regent._checkpoint import chunks, safetensors_files
from regent._parallel import shard_loading

PLAN = {
    "*qkv.weight": {"tp": S(0, groups=3)},
    "*embed.weight": {"dp": S(0), "tp": S(1)},
    "*norm.weight": {"tp": S(0), "dp": S(0)},
}


def body():
    layers = {"embed": nn.Embedding(7, 5), "qkv": nn.Linear(5, 9), "norm": nn.BatchNorm1d(3)}
    module = nn.ModuleDict(layers)
    module.base_model_prefix = "body"
    return module


def tied():
    module = nn.ModuleDict({"body": body(), "head": nn.Linear(5, 7, bias=False)})
    module.head.weight = module.body.embed.weight
    module.base_model_prefix = "body"
    return module


def values_for(module):
    return {k: (torch.rand(v.shape) * 99).to(v.dtype) for k, v in module.state_dict().items()}


def state(module):
    return regent.gather(dict(module.state_dict()))


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.safetensors"


def test_a_meta_model_loads_with_no_data_through_the_controller(grid, file):
    def build():
        return nn.Sequential(body(), nn.Linear(700, 501))

    save_file(values := values_for(build()), file)
    with torch.device("meta"):
        model = build()
    regent.parallelize(model, grid, {"1.weight": {"tp": S(1)}}, fully_shard="dp")
    before = grid.stats()["bytes_via_controller"]
    assert regent.load_weights(model, file.parent) == ([], [])
    assert grid.stats()["bytes_via_controller"] - before < file.stat().st_size / 20
    assert_close(state(model), values, rtol=0, atol=0)


@pytest.mark.parametrize("block", [2, 11, 1000])
def test_every_rank_gets_its_shard_under_any_sharding(threads, file, monkeypatch, block):
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", block)
    save_file({"w": (whole := torch.randn(6, 1, 9))}, file)
    choices = [regent.R, S(0), S(1), S(2), S(0, groups=2), S(2, groups=3)]
    for dp, tp in [
        *itertools.permutations(choices[:4], 2),
        *zip(choices[4:], choices[:3:-1], strict=True),
    ]:
        module = nn.Module()
        module.register_buffer("w", regent.distribute(torch.zeros(6, 1, 9), threads, dp=dp, tp=tp))
        regent.load_weights(module, file)
        expected = regent.distribute(whole, threads, dp=dp, tp=tp)
        assert_close(regent.fetch_shards(module.w).result(), regent.fetch_shards(expected).result())


def test_a_worker_reads_only_its_slices_a_block_at_a_time(threads, file, monkeypatch):
    save_file({"weight": torch.randn(12, 8)}, file)
    model = nn.Linear(8, 12, bias=False)
    regent.parallelize(model, threads, {"weight": {"tp": S(0, groups=3), "dp": S(1)}})
    sizes, real_open = [], safetensors_files._open

    class Counting:
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            return getattr(self.inner, name)

        def __enter__(self):
            return self

        def __exit__(self, *exception):
            self.inner.__exit__(*exception)

        def get_slice(self, key):
            return Counting(self.inner.get_slice(key))

        def __getitem__(self, box):
            sizes.append((part := self.inner[box]).numel())
            return part

    monkeypatch.setattr(safetensors_files, "_open", lambda name: Counting(real_open(name)))
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 8)
    regent.load_weights(model, file)
    assert (sum(sizes), max(sizes)) == (12 * 8, 4)


def test_an_index_of_several_files_in_another_dtype(threads, tmp_path):
    values = {k: v.bfloat16() for k, v in values_for(body()).items()}
    homes = {key: f"part-{at % 2}.safetensors" for at, key in enumerate(values)}
    for name in set(homes.values()):
        save_file({k: v for k, v in values.items() if homes[k] == name}, tmp_path / name)
    model = regent.parallelize(body(), threads, PLAN)
    with pytest.raises(ValueError, match="no one index"):
        regent.load_weights(model, tmp_path)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": homes}))
    regent.load_weights(model, str(tmp_path))
    assert_close(state(model), values, check_dtype=False, rtol=0, atol=0)
    assert model.qkv.weight.dtype == torch.float32

    for text, error, message in [
        ("{", ValueError, "is not an index"),
        ('{"weight_map": {"x": 3}}', ValueError, "is not an index"),
        ('{"weight_map": {"x": "gone.safetensors"}}', FileNotFoundError, "gone.safetensors"),
        ('{"weight_map": {"x": "part-0.safetensors"}}', ValueError, "says that x is in part-0"),
    ]:
        index.write_text(text)
        with pytest.raises(error, match=message):
            regent.load_weights(model, tmp_path)


@pytest.mark.parametrize("kept", ["head.weight", "body.embed.weight", "embed.weight"])
def test_a_tied_weight_is_stored_under_one_name(threads, file, kept):
    values = values_for(body())
    save_file({kept if k == "embed.weight" else k: v for k, v in values.items()}, file)
    model = regent.parallelize(tied(), threads, PLAN)
    regent.load_weights(model, file)
    assert model.head.weight is model.body.embed.weight
    assert_close(state(model.body), values)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("how", ["one parameter", "one memory"])
def test_a_tied_weight_that_is_stored_twice_must_have_one_value(threads, file, strict, how):
    model = regent.parallelize(tied(), threads, PLAN)
    if how == "one memory":
        model.head.weight = nn.Parameter(model.head.weight.data)
    before, values = state(model), values_for(model)
    save_file(values, file)
    with pytest.raises(ValueError, match=r"different values.*head.weight = torch.nn.Parameter"):
        regent.load_weights(model, file, strict)
    assert_close(state(model), before)

    untied = tied()
    untied.head.weight = nn.Parameter(untied.head.weight.detach().clone())
    regent.load_weights(regent.parallelize(untied, threads, PLAN), file, strict)
    assert_close(state(untied), values)

    values["body.embed.weight"][0, 0] = torch.nan
    values["head.weight"] = values["body.embed.weight"].clone()
    save_file(values | {"head.weight": values["head.weight"].double()}, file)
    regent.load_weights(model, file, strict)
    assert_close(state(model), values, equal_nan=True)


def test_a_checkpoint_with_two_values_does_not_fit_a_tied_weight(threads, tmp_path):
    source, model = tied(), regent.parallelize(tied(), threads, PLAN)
    source.head.weight = nn.Parameter(source.head.weight.detach().clone())
    regent.checkpoint.save(tmp_path, model=source)
    regent.checkpoint.load(tmp_path, model=model)
    assert_close(state(model), state(source))

    source.head.weight.data[-1, -1] += 1
    regent.checkpoint.save(tmp_path, model=source)
    with pytest.raises(regent.checkpoint.CheckpointError, match="stored with different values"):
        regent.checkpoint.load(tmp_path, model=model)
    (snapshots := regent.checkpoint.Snapshots()).save(0, model=source)
    with pytest.raises(regent.checkpoint.CheckpointError, match="stored with different values"):
        snapshots.restore(model=model)


@pytest.mark.parametrize(
    "stored",
    [
        {"weight": torch.float8_e4m3fn, "weight_scale_inv": torch.float32},
        {"weight": torch.int8, "SCB": torch.float32},
        {"weight": torch.int8, "weight.absmax": torch.float32},
        {"qweight": torch.int32, "scales": torch.float16},
    ],
)
def test_quantisation_scales_are_not_skipped(file, stored):
    model = nn.Sequential(nn.Linear(2, 2, bias=False))
    model._keys_to_ignore_on_load_unexpected = ["scale"]
    save_file({f"0.{k}": torch.ones(2, 2).to(dtype) for k, dtype in stored.items()}, file)
    with pytest.raises(ValueError, match=f"quantised.* no place for 0.{list(stored)[1]}"):
        regent.load_weights(model, file, strict=False)

    others = {f"1.{k}": torch.ones(2, 2).to(dtype) for k, dtype in stored.items()}
    save_file(others | {"0.weight": torch.ones(2, 2), "0.logit_scale": torch.ones(1)}, file)
    assert len(regent.load_weights(model, file, strict=False).unexpected_keys) == 3


def test_extra_state_and_what_the_index_leaves_out_are_loaded(tmp_path):
    class Counting(nn.Linear):
        count = 0

        def get_extra_state(self):
            return torch.tensor(self.count)

        def set_extra_state(self, state):
            self.count = int(state)

    model = Counting(2, 2)
    save_file(values := values_for(model), tmp_path / "a.safetensors")
    index = {"weight_map": {"weight": "a.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert regent.load_weights(model, tmp_path) == ([], [])
    assert_close(state(model), values)


def test_a_base_model_loads_from_a_file_with_its_prefix_and_obsolete_keys(file):
    model = body()
    model.register_buffer("table", torch.ones(2), persistent=False)
    model._keys_to_ignore_on_load_unexpected = [r"\.mask$"]
    values = values_for(model)
    extras = {"table": torch.zeros(2), "qkv.mask": torch.zeros(2)}
    save_file({f"body.{k}": v for k, v in (values | extras).items()}, file)
    assert sorted(regent.load_weights(model, file)[1]) == ["body.qkv.mask", "body.table"]
    assert_close(state(model), values)
    assert model.table.tolist() == [1, 1]


def test_a_file_that_does_not_fit_writes_nothing(threads, file):
    model = regent.parallelize(body(), threads, PLAN)
    before, values = state(model), values_for(model)
    save_file(values | {"qkv.weight": torch.zeros(5, 9)}, file)
    with pytest.raises(ValueError, match=r"qkv.weight is \[9, 5\] in the module and \[5, 9\]"):
        regent.load_weights(model, file, strict=False)
    whole = file.read_bytes()
    for damaged in (whole[:-3], whole[:20], b"", b"version https://git-lfs"):
        file.write_bytes(damaged)
        with pytest.raises(ValueError, match="truncated, or is not a safetensors file"):
            regent.load_weights(model, file)
    file.unlink()
    for absent in (file, file.parent):
        with pytest.raises(FileNotFoundError, match=str(absent)):
            regent.load_weights(model, absent)
    values["qkv.bais"] = values.pop("qkv.bias")
    save_file(values, file)
    with pytest.raises(ValueError, match=r"missing: qkv.bias.*'qkv.bais'.\n.*unexpected: qkv.bais"):
        regent.load_weights(model, file)
    assert_close(state(model), before)

    assert regent.load_weights(model, file, strict=False) == (["qkv.bias"], ["qkv.bais"])
    assert_close(regent.gather(model.qkv.bias), before["qkv.bias"])
    assert_close(regent.gather(model.qkv.weight), values["qkv.weight"])


def test_a_read_error_on_one_worker_is_raised_and_a_second_try_works(threads, file, monkeypatch):
    model = regent.parallelize(body(), threads, PLAN)
    save_file(values := values_for(model), file)
    read = shard_loading._read

    def failing(shard, stored, sharding, point):
        if point == (1, 0):
            raise OSError("input/output error")
        read(shard, stored, sharding, point)

    with monkeypatch.context() as patch:
        patch.setattr(shard_loading, "_read", failing)
        with pytest.raises(regent.RemoteError, match="input/output error") as caught:
            regent.load_weights(model, file)
    assert caught.value.coords == {"dp": 1, "tp": 0}
    regent.load_weights(model, file)
    assert_close(state(model), values)


def test_what_is_lacking_is_named(file, monkeypatch):
    save_file(values_for(body()), file)
    with pytest.raises(ValueError, match="parallelize first"):
        regent.load_weights(body().to("meta"), file)
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(ImportError, match=r"torchregent\[safetensors\]"):
        regent.load_weights(body(), file)
