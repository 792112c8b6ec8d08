"""A model built without data starts from what its constructor asked for, or raises."""

import copy
import math

import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn
from torch.testing import assert_close

import regent
from regent import S
from regent._parallel.deferred import graph
from regent.pipelining import Pipeline

SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}


def llama():
    config = transformers.LlamaConfig(**SIZES, num_attention_heads=2, tie_word_embeddings=True)
    return transformers.LlamaForCausalLM(config)


def values(model):
    return regent.gather(dict(model.named_parameters()) | dict(model.named_buffers()))


def deferred(build):
    with regent.deferred_init():
        return build()


def on_meta(build):
    with torch.device("meta"):
        return build()


@pytest.fixture(params=["on the mesh", "small ones here"])
def _either_way(request, monkeypatch):
    if request.param == "on the mesh":
        monkeypatch.setattr(graph, "_SMALL", 0)


class Exact(nn.Module):
    """Every value is fixed, each in another way."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(5, 7)
        nn.init.zeros_(self.head.weight)
        self.head.bias.data.fill_(-4)
        self.embed = nn.Embedding(7, 5)
        self.embed.weight = self.head.weight
        self.gates = nn.Parameter(torch.Tensor(9))
        nn.init.ones_(self.gates)
        self.gates.data[3:6] = 2
        self.assigned = nn.Parameter(torch.empty(2))
        self.assigned.data = torch.arange(6.0).reshape(2, 3).t().contiguous()
        self.listed = nn.Parameter(torch.tensor([1.0, 2.0]))
        self.listed.data = self.listed.data * torch.full((2,), 3.0)
        self.eye = nn.Parameter(nn.init.eye_(torch.empty(3, 4)), requires_grad=False)
        self.register_buffer("inv_freq", 1 / 100 ** (torch.arange(0, 8, 2) / 8), persistent=False)
        scale = torch.ones(3)
        self.register_buffer("before", scale * 2)
        self.register_buffer("after", scale.add_(torch.tensor([1.0, 2.0, 3.0])))
        self.register_buffer("turned", torch.arange(6).view(2, 3).clone().t_().unsqueeze_(0))
        self.register_buffer("found", (torch.arange(7) % 3).nonzero())
        self.register_buffer("out", torch.cumsum(torch.ones(4), 0, out=torch.zeros(4)))
        self.rates = [rate.item() for rate in torch.linspace(0, 1, 3)] + torch.ones(1).tolist()
        self.masks = {"causal": torch.ones(3, 3).tril()}
        self.half = copy.deepcopy(self.head).to(torch.bfloat16)


@pytest.mark.filterwarnings("ignore:aten.eye")
@pytest.mark.usefixtures("_either_way")
def test_fixed_values_are_those_of_one_process(threads):
    model, reference = deferred(Exact), Exact()
    regent.parallelize(model, threads, {"head.weight": {"tp": S(1)}}, fully_shard="dp")
    assert_close(values(model), values(reference), rtol=0, atol=0)
    assert model.embed.weight is model.head.weight
    assert [p.requires_grad for p in model.parameters()] == [
        p.requires_grad for p in reference.parameters()
    ]
    assert model.rates == reference.rates
    assert type(model.masks["causal"]) is torch.Tensor
    assert_close(model.masks, reference.masks)


class Drawn(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.Linear(6, 6)
        self.layers = nn.Sequential(*(copy.deepcopy(layer) for _ in range(2)))
        self.a = nn.Parameter(torch.randn(90, 200).t() / 4)
        self.cut = nn.Parameter(nn.init.trunc_normal_(torch.empty(99, 99), 1.0, 2.0, -1.0, 3.0))
        self.orthogonal = nn.Parameter(nn.init.orthogonal_(torch.empty(4, 6)))
        self.seen = nn.Parameter(torch.rand(5))
        self.total = self.seen.sum().item()
        self.register_buffer("order", torch.randperm(9))
        self.register_buffer("own", torch.rand(3, generator=torch.Generator().manual_seed(1)))

    def forward(self, x):
        return self.layers(x)


def test_random_values_follow_the_seed_on_any_mesh_and_keep_their_relations(threads):
    def build(seed):
        torch.manual_seed(seed)
        return deferred(Drawn)

    model, staged, other = build(1), build(1), build(2)
    state = torch.get_rng_state()
    found = values(regent.parallelize(model, threads, fully_shard=("dp", "tp")))
    assert torch.equal(torch.get_rng_state(), state)
    Pipeline(staged, threads.rename(dp="pp"), ["layers.1"])
    assert_close(values(staged), found)
    other = values(regent.parallelize(other, threads))
    assert not torch.equal(other["a"], found["a"])
    assert torch.equal(other["own"], found["own"])

    assert torch.equal(found["layers.0.weight"], found["layers.1.weight"])
    assert found["a"].std().item() == pytest.approx(0.25, rel=0.03)
    assert -1 <= found["cut"].min() < found["cut"].max() <= 3
    expected = nn.init.trunc_normal_(torch.empty(99, 99), 1.0, 2.0, -1.0, 3.0)
    assert_close(torch.std_mean(found["cut"]), torch.std_mean(expected), rtol=0, atol=0.05)
    assert_close(found["orthogonal"] @ found["orthogonal"].T, torch.eye(4))
    assert found["seen"].sum().item() == model.total
    assert sorted(found["order"].tolist()) == list(range(9))


def test_a_copy_made_before_placing_has_the_same_values_or_raises(threads):
    twin = copy.deepcopy(model := deferred(lambda: nn.Linear(3, 3)))
    regent.parallelize(model, threads)
    with pytest.raises(regent.RegentError, match="parallelize on its module too"):
        twin.weight.tolist()
    assert_close(values(regent.parallelize(twin, threads, fully_shard="dp")), values(model))


def test_no_process_holds_a_whole_weight(pair):
    def build():
        layer = nn.Linear(512, 512)
        nn.init.trunc_normal_(layer.weight)
        layer.extra = nn.Parameter(torch.randn(512, 512) * 0.02)
        return layer.bfloat16()

    before = copy.deepcopy(pair.stats())
    with torch.profiler.profile(profile_memory=True) as profile:
        model = regent.parallelize(deferred(build), pair, fully_shard="dp")
    assert max(event.cpu_memory_usage for event in profile.events()) < 1 << 14
    assert pair.stats()["collectives"] == before["collectives"]
    assert pair.stats()["bytes_via_controller"] - before["bytes_via_controller"] < 1 << 17
    assert model.extra.float().std().item() == pytest.approx(0.02, rel=0.02)


def test_changes_after_the_block_are_recorded_and_the_default_dtype_is_kept(threads):
    def build():
        torch.set_default_dtype(torch.float64)
        try:
            model = nn.Linear(2, 3)
            model.register_buffer("thirds", torch.arange(3) / 3)
        finally:
            torch.set_default_dtype(torch.float32)
        return model

    model, reference = deferred(build), build()
    model.load_state_dict({"weight": reference.weight}, strict=False)
    for each in (model, reference):
        nn.init.constant_(each.bias, math.pi)
    assert_close(values(regent.parallelize(model, threads)), values(reference), rtol=0, atol=0)


class Wrapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.head = llama(), nn.Linear(32, 2)
        self.head.weight.data.zero_()

    def forward(self, ids):
        return self.head(self.inner(ids).logits)


@pytest.mark.parametrize(("how", "build"), [(deferred, Wrapper), (on_meta, llama)])
def test_a_transformers_model_starts_as_in_one_process(threads, how, build):
    model, reference = regent.parallelize(how(build), threads, fully_shard="dp"), build()
    found = values(model)
    for name, expected in values(reference).items():
        if expected.dim() == 1 and "head" not in name:
            assert_close(found[name], expected, rtol=0, atol=0)
        elif expected.dim() == 2:
            assert found[name].std().item() == pytest.approx(expected.std().item(), rel=0.3)


def test_a_wrapped_meta_model_raises_until_it_is_loaded(threads, tmp_path):
    reference, ids = Wrapper(), torch.arange(8).view(2, 4)
    nn.init.normal_(reference.head.weight)
    state = {k: v.clone() for k, v in reference.state_dict().items()}
    save_file({k: v for k, v in state.items() if k != "head.bias"}, tmp_path / "w.safetensors")
    model = regent.parallelize(on_meta(Wrapper), threads)
    with pytest.raises(regent.RegentError, match=r"inner.\S*weight has no .*deferred_init"):
        model(ids)
    regent.load_weights(model, tmp_path, strict=False)
    with pytest.raises(regent.RegentError, match=r"head\.bias has no values"):
        model(ids)
    model.load_state_dict({"head.bias": state["head.bias"]}, strict=False)
    assert_close(regent.gather(model(ids)), reference(ids))


class Custom(nn.Linear):
    def __init__(self):
        super().__init__(4, 5)


def unfilled(mesh):
    return regent.parallelize(on_meta(Custom), mesh, {"*": {"dp": S(0)}})


@pytest.mark.parametrize(
    "use",
    [
        lambda model: model(torch.ones(4)),
        lambda model: regent.gather(model.state_dict()),
        lambda model: model.weight.data.mul_(2),
        lambda model: model.weight.data[:, 0].zero_(),
        lambda model: model.weight.data[0].zero_(),
        lambda model: model.weight.view(-1).sum(),
        lambda model: model.double().weight.sum(),
        lambda model: copy.deepcopy(model).weight.sum(),
        lambda model: regent.remote(torch.relu)(regent.as_dtensor(model.weight.detach())),
    ],
)
def test_any_use_of_an_unknown_tensor_names_it(threads, use):
    model = unfilled(threads)
    for _ in range(2):
        with pytest.raises(regent.RegentError, match=r"(weight|bias) has no values yet"):
            use(model)


@pytest.mark.parametrize(
    "fill",
    [
        lambda weight: nn.init.kaiming_uniform_(weight),
        lambda weight: nn.init.trunc_normal_(weight),
        lambda weight: nn.init.orthogonal_(weight),
        lambda weight: nn.init.eye_(weight),
        lambda weight: weight.data.view(-1).fill_(1),
        lambda weight: weight.data.copy_(torch.ones(5, 4)),
        lambda weight: setattr(weight, "data", torch.ones_like(weight)),
    ],
)
@pytest.mark.filterwarnings("ignore:aten.eye")
def test_overwriting_all_of_it_makes_it_usable(threads, fill):
    model = unfilled(threads)
    fill(model.weight)
    assert 0 < regent.gather(model.weight).abs().max() <= 2
    with pytest.raises(regent.RegentError, match="bias has no values yet"):
        model(torch.ones(4))


def test_a_fully_sharded_model_needs_only_the_values_that_it_uses(threads, tmp_path):
    def build():
        model = nn.Sequential(Custom(), nn.Tanh())
        model[0].spare = Custom()
        return model

    reference, x = build(), torch.randn(3, 4)
    model = regent.parallelize(on_meta(build), threads, fully_shard="dp")
    with pytest.raises(regent.RegentError, match=r"0.(weight|bias) has no values yet"):
        model(x)
    save_file(dict(reference[0].named_parameters("0", recurse=False)), tmp_path / "w.safetensors")
    regent.load_weights(model, tmp_path, strict=False)
    assert_close(regent.gather(model(x)), reference(x))
    with pytest.raises(regent.RegentError, match=r"spare.weight has no values yet"):
        model[0].spare.weight.sum()


def test_a_checkpoint_fills_unknown_tensors_and_cannot_be_made_of_them(threads, tmp_path):
    regent.checkpoint.save(tmp_path, model=(reference := Custom()))
    model = unfilled(threads)
    with pytest.raises(regent.RegentError, match="has no values yet"):
        regent.checkpoint.save(tmp_path, model=model)
    regent.checkpoint.load(tmp_path, model=model)
    assert_close(values(model), values(reference))


def test_of_stock_layers_only_what_the_script_left_alone_is_known(threads):
    model = on_meta(lambda: nn.Sequential(*(nn.Linear(3, 3) for _ in "ab"), nn.BatchNorm1d(3)))
    nn.init.zeros_(model[0].weight)
    model[1].bias = nn.Parameter(torch.zeros(3, device="meta"))
    regent.parallelize(model.double(), threads)
    for name, tensor in model.state_dict().items():
        if name in ("0.weight", "1.bias"):
            with pytest.raises(regent.RegentError, match=f"{name} has no values"):
                tensor.tolist()
        else:
            assert regent.gather(tensor).abs().max() <= 1
    assert model[2].running_var.tolist() == [1, 1, 1]


def test_meta_weights_that_the_script_tied_or_that_only_seem_to_have_values_raise(threads):
    tied = on_meta(lambda: nn.Sequential(nn.Embedding(3, 3), nn.Linear(3, 3)))
    tied[1].weight = tied[0].weight
    config = transformers.XLNetConfig(vocab_size=8, d_model=4, n_layer=1, n_head=1, d_inner=4)
    xlnet = on_meta(lambda: transformers.XLNetModel(config))
    for model, weight in (tied, tied[0].weight), (xlnet, xlnet.mask_emb):
        regent.parallelize(model, threads)
        with pytest.raises(regent.RegentError, match="has no values yet"):
            weight.sum()


def test_a_parameter_that_was_left_empty_raises(threads):
    model = deferred(lambda: nn.ParameterList([torch.empty(3)]).double())
    with pytest.raises(regent.RegentError, match="left it empty"):
        regent.parallelize(model, threads)[0].sum()


def test_deferred_tensors_are_refused_where_memory_is_needed(threads):
    model = deferred(lambda: nn.Linear(2, 2))
    with pytest.raises(RuntimeError, match="parallelize first"):
        regent.distribute(model.weight, threads)
    with pytest.raises(RuntimeError, match="incompatible"):
        torch.ones(2).data = model.bias.data


@pytest.mark.parametrize("how", [deferred, on_meta, lambda build: build()])
def test_parameters_that_share_memory_still_do(threads, how):
    model = how(lambda: nn.Linear(2, 2))
    model.other = nn.Parameter(model.bias.data)
    regent.parallelize(model, threads, fully_shard="dp")
    nn.init.ones_(model.bias)
    assert model.other.tolist() == [1, 1]


@pytest.mark.parametrize("how", [deferred, lambda build: build()])
def test_a_parameter_that_is_part_of_another_is_refused(threads, how):
    model = how(lambda: nn.Linear(2, 2))
    model.other = nn.Parameter(model.weight.data[1])
    with pytest.raises(ValueError, match="weight and other share memory"):
        regent.parallelize(model, threads)


def test_a_simulation_needs_no_values():
    mesh = regent.Simulator(1, 2).mesh
    for how in (on_meta, deferred):
        assert regent.parallelize(how(Custom), mesh)(torch.ones(4)).shape == (5,)
