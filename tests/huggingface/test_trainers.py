"""Stock trainers take a parallelized model, and give one process's weights and metrics."""

import accelerate
import datasets
import lightning
import peft
import pytest
import tokenizers
import torch
import transformers
import trl

import regent
from tests.huggingface.models import Causal, close, language_model, padded_batch, weights

WORDS = ["<pad>", "<eos>", *(f"w{number}" for number in range(94))]


@pytest.fixture
def base(tmp_path):
    vocabulary = tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<pad>")
    (
        words := tokenizers.Tokenizer(vocabulary)
    ).pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "<eos>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)
    for part in tokenizer, language_model(eos_token_id=1, tie_word_embeddings=True):
        part.save_pretrained(tmp_path / "base")
    return tmp_path / "base"


@pytest.fixture
def loaders(grid, base):
    """Functions that load the model: on the mesh, and in one process."""
    how = {"plan": regent.plans.auto(), "fully_shard": "dp", "data_parallel": "dp"}
    yield (lambda: regent.from_pretrained(base, grid, **how), lambda: Causal.from_pretrained(base))
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def examples(count):
    batches = [padded_batch() for _ in range(-(-count // 4))]
    return [{key: rows[at] for key, rows in b.items()} for b in batches for at in range(4)][:count]


def text(count):
    lengths = torch.randint(3, 9, (count,)).tolist()
    return [" ".join(WORDS[at] for at in torch.randint(2, 96, (n,))) + " " for n in lengths]


def arguments(kind, folder, **options):
    common = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "bf16": False}
    steps = {"max_steps": 4, "logging_steps": 1, "save_steps": 2, "eval_steps": 2}
    batches = {"per_device_train_batch_size": 3, "per_device_eval_batch_size": 3}
    # With the default epsilon, Adam would magnify the rounding of gradients that are nearly zero.
    optimizer = {"learning_rate": 0.01, "adam_epsilon": 1e-3, "gradient_accumulation_steps": 2}
    return kind(folder, eval_strategy="steps", **common | steps | batches | optimizer | options)


def outcome(trainer):
    is_clock = ("runtime", "per_second")
    rows = trainer.state.log_history
    history = [{k: v for k, v in row.items() if not k.endswith(is_clock)} for row in rows]
    return weights(trainer.model), history


@pytest.mark.parametrize(
    "options",
    [{}, {"gradient_checkpointing": True, "label_smoothing_factor": 0.1}],
    ids=["plain", "smoothed"],
)
def test_trainer_evaluates_accumulates_and_resumes(loaders, tmp_path, options):
    train, held_out = examples(16), examples(5)

    def metrics(predicted):
        return {"mean": predicted.predictions.mean()}

    def run(load, name, resume=None):
        settings = arguments(
            transformers.TrainingArguments, tmp_path / name, load_best_model_at_end=True, **options
        )
        data = {"train_dataset": train, "eval_dataset": held_out}
        trainer = transformers.Trainer(load(), settings, **data, compute_metrics=metrics)
        trainer.train(resume_from_checkpoint=resume)
        return outcome(trainer)

    on_mesh, plain = loaders
    close(run(on_mesh, "mesh"), expected := run(plain, "plain"))
    for load, written_by in (on_mesh, "plain"), (plain, "mesh"):
        close(run(load, "resumed", tmp_path / written_by / "checkpoint-2")[0], expected[0])


def test_trainer_does_not_use_data_parallel_for_the_script_s_gpus(loaders, tmp_path):
    settings = arguments(transformers.TrainingArguments, tmp_path)
    assert settings.n_gpu == 0
    settings._n_gpu = 4
    data = {"train_dataset": examples(8), "eval_dataset": examples(3)}
    trainer = transformers.Trainer(model := loaders[0](), settings, **data)
    assert trainer._wrap_model(model) is model
    assert len(next(iter(trainer.get_train_dataloader()))["input_ids"]) == 3


@pytest.mark.parametrize("has_adapter", [True, False])
@pytest.mark.parametrize("method", ["SFT", "DPO"])
def test_trl_trains_as_in_one_process(loaders, tmp_path, method, has_adapter):
    columns = ["text"] if method == "SFT" else ["prompt", "chosen", "rejected"]
    data = datasets.Dataset.from_dict({name: text(12) for name in columns})
    splits = {"train_dataset": data, "eval_dataset": data}

    def run(load):
        settings = arguments(getattr(trl, f"{method}Config"), tmp_path / "out", max_steps=2)
        adapter = peft.LoraConfig(r=4, target_modules="all-linear") if has_adapter else None
        reference = {"ref_model": load()} if method == "DPO" and not has_adapter else {}
        torch.manual_seed(0)
        trainer = getattr(trl, f"{method}Trainer")(
            load(), args=settings, **splits, peft_config=adapter, **reference
        )
        trainer.train()
        return outcome(trainer)

    close(*map(run, loaders))


def test_accelerate_trains_saves_and_resumes(loaders, tmp_path):
    data = examples(8)

    def run(load, folder, resume=None):
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
        optimizer = torch.optim.AdamW((model := load()).parameters(), 0.01, eps=1e-3)
        loader = torch.utils.data.DataLoader(data, 2)
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        if resume:
            accelerator.load_state(resume)
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(loss := model(**batch).loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
        accelerator.save_state(folder)
        return weights(model), accelerator.gather(loss).item()

    on_mesh, plain = loaders
    close(run(on_mesh, tmp_path / "mesh"), run(plain, tmp_path / "plain"))
    close(
        run(on_mesh, tmp_path / "a", tmp_path / "plain"),
        run(plain, tmp_path / "b", tmp_path / "mesh"),
    )


class Task(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model.train()

    def training_step(self, batch):
        self.log("loss", loss := self.model(**batch).loss, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.log("held out", self.model(**batch).loss)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01, eps=1e-3)


@pytest.mark.filterwarnings("ignore:.*(workers|logger|Checkpoint directory|LeafSpec)")
def test_lightning_fits_validates_and_resumes(loaders, tmp_path):
    loader = torch.utils.data.DataLoader(examples(8), 2)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = quiet | {"accelerator": "cpu", "accumulate_grad_batches": 2, "gradient_clip_val": 1}

    def run(load):
        checkpoint = None
        for epochs in 1, 2:
            trainer = lightning.Trainer(max_epochs=epochs, default_root_dir=tmp_path, **options)
            trainer.fit(task := Task(load()), loader, loader, ckpt_path=checkpoint)
            checkpoint = trainer.checkpoint_callback.best_model_path
        return weights(task), regent.gather(dict(trainer.callback_metrics))

    close(*map(run, loaders))
    with pytest.raises(ValueError, match="would run 2 copies of the script"):
        lightning.Trainer(devices=2, **options).fit(Task(loaders[0]()), loader)
