"""Hugging Face models on a pp x dp x tp mesh match one process under every schedule."""

import copy
import gc

import pytest
import torch
import transformers as hf
from torch.testing import assert_close

import regent
from regent import S
from regent.pipelining import Pipeline
from tests import memory
from tests.parallel import models
from tests.parallel.models import assert_same, gradients

TWO_STAGES = ["transformer.h.1"]
FOUR_STAGES = ["transformer.h.0", "transformer.h.1", "transformer.ln_f"]


@pytest.fixture(scope="module")
def cube():
    with regent.local_proc_mesh(pp=2, dp=2, tp=2) as mesh:
        yield mesh


@pytest.fixture(scope="module")
def processes(grid):
    with regent.proc_mesh(pp=2, dp=2, tp=2, device="cpu") as mesh:
        yield mesh


def perturbed(build):
    """Zero biases and unit scales would hide a term that is counted twice."""
    model = build().double()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) / 10)
    return model


def text(rows=7):
    """Rows have different numbers of counted labels."""
    mask = torch.arange(6) < torch.tensor([6, 3, 5, 2, 4, 6, 3])[:rows, None]
    tokens = torch.randint(3, models.VOCABULARY, (rows, 6)) * mask
    labels = tokens.masked_fill(~mask, -100)
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}


def counted(batch):
    return (batch["labels"][:, 1:] != -100).sum()


def check(pipeline, model, reference, batch, given=None, weight=None):
    """Hugging Face computes the loss in float32, so that is the precision of all that follows."""
    loss = pipeline.step(lambda part: model(**part).loss, given or batch, weight)
    expected = reference(**batch).loss
    expected.backward()
    assert_same(loss, expected.detach())
    assert_same(gradients(model), gradients(reference))
    for parameter in model.parameters():
        assert parameter.grad.mesh == parameter.mesh
        assert regent.type_of(parameter.grad) == regent.type_of(parameter)


def gpt2_on(mesh, splits, schedule, reference, **options):
    model, plan = copy.deepcopy(reference), regent.plans.gpt2()
    return Pipeline(
        model, mesh, splits, schedule, 3, plan=plan, data_parallel="dp", **options
    ), model


@pytest.mark.parametrize(
    ("workers", "schedule", "splits"),
    [
        ("processes", "1f1b", TWO_STAGES),
        ("cube", "gpipe", TWO_STAGES),
        ("cube", "interleaved", FOUR_STAGES),
        ("cube", "zero_bubble", TWO_STAGES),
    ],
)
def test_gpt2_has_one_process_s_loss_and_gradients(request, workers, schedule, splits):
    mesh, reference = request.getfixturevalue(workers), perturbed(models.gpt2)
    pipeline, model = gpt2_on(mesh, splits, schedule, reference)
    check(pipeline, model, reference, text(7 if workers == "cube" else 6), weight=counted)
    assert model.lm_head.weight is model.transformer.wte.weight
    assert model.transformer.wte.weight.mesh == mesh.slice(pp=0)
    assert model.transformer.ln_f.weight.mesh == mesh.slice(pp=1)


def test_fully_sharded_gpt2_trains_as_one_process_with_a_new_batch_size_each_step(cube):
    reference = perturbed(models.gpt2)
    pipeline, model = gpt2_on(cube, FOUR_STAGES, "zero_bubble", reference, fully_shard="dp")
    optimizers = [
        torch.optim.AdamW(m.parameters(), eps=1e-3, foreach=True) for m in (model, reference)
    ]
    for rows in (7, 6):
        batch = text(rows)
        check(pipeline, model, reference, batch, regent.distribute(batch, cube, dp=S(0)))
        norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
        assert norm > 0.5
        assert_same(regent.clip_grad_norm_(model.parameters(), 0.5), norm)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same(model.state_dict(), reference.state_dict())
    assert regent.type_of(model.transformer.h[1].ln_1.weight)["dp"] == S(0)


def test_llama_loads_into_meta_stages_and_trains_with_checkpointed_layers(cube, tmp_path):
    reference = perturbed(models.llama)
    reference.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = models.llama().double()
    model.gradient_checkpointing_enable()
    plan = regent.plans.llama(sequence_parallel=True)
    pipeline = Pipeline(model, cube, ["model.layers.1"], "zero_bubble", plan=plan)
    regent.load_weights(model, tmp_path)
    check(pipeline, model, reference, text(4))


def mixtral():
    sizes = {"hidden_size": 16, "intermediate_size": 20, "num_hidden_layers": 3}
    counts = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_local_experts": 4}
    router = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
    config = hf.MixtralConfig(vocab_size=models.VOCABULARY, **sizes, **counts, **router)
    return hf.MixtralForCausalLM(config)


@pytest.mark.parametrize(
    ("build", "schedule", "rows", "options"),
    [
        (lambda: models.llama(3), "1f1b", 3, {}),
        (mixtral, "gpipe", 7, {"data_parallel": "dp", "fully_shard": "dp"}),
    ],
    ids=["llama", "mixtral"],
)
def test_three_stages_count_labels_and_routed_tokens(cube, build, schedule, rows, options):
    mesh = cube.flatten("all").split(all=("pp", "dp"), dp=2).slice(pp=slice(0, 3))
    model, splits = copy.deepcopy(reference := build()), ["model.layers.1", "model.layers.2"]
    check(Pipeline(model, mesh, splits, schedule, **options), model, reference, text(rows))


def test_evaluation_gives_the_loss_and_logits_and_no_gradients(cube):
    reference, batch = perturbed(models.gpt2), text(6)
    pipeline, model = gpt2_on(cube, TWO_STAGES, "1f1b", reference)
    found = pipeline.evaluate(lambda part: dict(model(**part, use_cache=False)), batch, counted)
    assert_same(found, dict(reference(**batch, use_cache=False)))
    assert not found["loss"].requires_grad
    assert set(gradients(model).values()) == {None}


@pytest.mark.skipif(not memory.CAN_MEASURE, reason="needs glibc 2.33")
def test_1f1b_holds_fewer_activations_than_gpipe_and_frees_them_all(processes, record_property):
    sizes = {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 64}
    config = hf.GPT2Config(vocab_size=61, bos_token_id=1, eos_token_id=2, use_cache=False, **sizes)
    config.attn_pdrop = config.resid_pdrop = config.embd_pdrop = 0
    tokens, peaks = torch.randint(61, (24, 64)), {}

    def sample(stage):
        with processes.slice(pp=stage).activate():
            return regent.call_on_shard_and_fetch(memory.allocated)

    for schedule in ("gpipe", "1f1b"):
        model, samples = hf.GPT2LMHeadModel(config), ([], [])
        options = {"plan": regent.plans.gpt2(), "data_parallel": "dp"}
        pipeline = Pipeline(model, processes, TWO_STAGES, schedule, 6, **options)

        def loss(part, model=model):
            return model(part, labels=part).loss

        pipeline.step(loss, tokens)  # Gradients and workers' caches now exist.
        for stage, layer in enumerate([model.transformer.h[0], model.lm_head]):
            layer.register_forward_hook(lambda *_, s=stage, to=samples: to[s].append(sample(s)))
        gc.collect()
        before, live = [sample(0), sample(1)], processes.stats()["live_tensors"]
        pipeline.step(loss, tokens)
        assert processes.stats()["live_tensors"] == live
        held = [max(future.result() for future in futures) for futures in samples]
        peaks[schedule] = [most - base.result() for most, base in zip(held, before, strict=True)]

    record_property("peak_bytes", peaks)
    ratios = torch.tensor(peaks["1f1b"]) / torch.tensor(peaks["gpipe"])
    assert_close(ratios, torch.tensor([2 / 6, 1 / 6]), rtol=0, atol=0.1)


@pytest.mark.parametrize(
    ("schedule", "splits", "options"),
    [
        ("1f1b", TWO_STAGES, {}),
        ("zero_bubble", TWO_STAGES, {}),
        ("interleaved", FOUR_STAGES, {"fully_shard": "dp"}),
    ],
)
def test_a_recorded_step_with_dropout_equals_an_eager_one(cube, schedule, splits, options):
    reference, batches = perturbed(models.gpt2), [text(6)["input_ids"] for _ in range(4)]
    for layer in reference.modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.p = 0.2

    def train(wrap):
        pipeline, model = gpt2_on(cube, splits, schedule, reference.train(), **options)
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
        step = wrap(lambda batch: pipeline.step(lambda x: model(x, labels=x).loss, batch))
        torch.manual_seed(0)
        for batch in batches:
            optimizer.zero_grad()
            losses.append(step(regent.distribute(batch, pipeline.meshes[0], dp=S(0))))
            optimizer.step()
        return regent.gather((losses, gradients(model)))

    assert_close(train(regent.compile), train(lambda step: step), rtol=0, atol=0)
