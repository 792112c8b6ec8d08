"""A stock `Trainer`'s steps, and loading and exporting a large checkpoint."""

import os
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.workloads.memory import status_bytes
from benchmarks.workloads.timing import WARM_UP_STEPS, timed

ROWS, VOCABULARY = 8, 4096


def save_llama(folder, width, layers, dtype=torch.float32):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": width, "intermediate_size": 8 * width // 3 // 64 * 64}
    config = LlamaConfig(
        vocab_size=VOCABULARY, **sizes, num_hidden_layers=layers, num_attention_heads=8
    )
    with torch.device("meta"):
        model = LlamaForCausalLM(config).to(dtype)
    torch.manual_seed(0)
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data.uniform_(-0.03, 0.03)
    model.save_pretrained(folder, max_shard_size="1GB")
    return model.get_memory_footprint()


def trainer_step(engine, count, folder, parallelism, length):
    """The last `count` steps of a new fine-tune, and the mean loss of all."""
    from transformers import Trainer, TrainerCallback, TrainingArguments

    clocks = []

    class Stopwatch(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step in (WARM_UP_STEPS, state.max_steps):
                engine.wait()
                clocks.append((time.perf_counter(), time.process_time()))

    steps = WARM_UP_STEPS + count
    torch.manual_seed(0)
    rows = torch.randint(VOCABULARY, (ROWS * steps, length))
    model, ranks, options = engine.pretrained(folder, parallelism)
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    with tempfile.TemporaryDirectory() as output:
        options |= {"max_steps": steps, "per_device_train_batch_size": ROWS // ranks}
        settings = TrainingArguments(output, use_cpu=True, **quiet, **options)
        engine.before_trainer(settings)
        data = [{"input_ids": row, "labels": row} for row in rows]
        result = Trainer(model, settings, train_dataset=data, callbacks=[Stopwatch()]).train()
    assert any(type(p) is not torch.nn.Parameter for p in model.parameters()), "it was not sharded"
    wall, cpu = ((end - start) / count for start, end in zip(*clocks, strict=True))
    return {"wall": wall, "cpu": cpu, "loss": result.training_loss}


def load_and_export(engine, folder, small):
    """Each process's rise in peak memory. Loading includes one use of every weight.

    One process only maps its files, and reads them at that use.
    """

    def load(folder):
        model, *_ = engine.pretrained(folder, "fsdp")
        return model, sum(parameter.detach().max() for parameter in model.parameters()).item()

    def export(model):
        with tempfile.TemporaryDirectory(dir=Path(folder).parent) as output:
            model.save_pretrained(output, max_shard_size="5GB")

    export(load(small)[0])  # So that `idle` includes the lazy imports.
    pids = [os.getpid(), *engine.pids]
    idle = [status_bytes(pid, "VmRSS") for pid in pids]
    for pid in pids:
        Path(f"/proc/{pid}/clear_refs").write_text("5")
    loading, (model, digest) = timed(lambda: load(folder), 1)
    exporting, _ = timed(lambda: export(model), 1)
    own, *workers = (status_bytes(pid, "VmHWM") - at for pid, at in zip(pids, idle, strict=True))
    figures = {"load": loading["wall"], "export": exporting["wall"], "loss": digest}
    return figures | {"script": own, "worker": max(workers, default=0)}
