"""Fine-tune a Hugging Face model with TRL and LoRA, fully sharded over a mesh of workers.

It is an ordinary TRL script but for the three lines that name `regent`. The adapter that it saves
loads in plain PEFT.
"""

import argparse
from pathlib import Path

from datasets import Dataset
from peft import LoraConfig
from transformers import set_seed
from trl import SFTConfig, SFTTrainer

import corpus
import regent

SHORTEST_PARAGRAPH = 80


def paragraphs(text):
    """Those that are more than a heading, or else the whole text."""
    parts = [part.strip() for part in text.split("\n\n")]
    return [part for part in parts if len(part) >= SHORTEST_PARAGRAPH] or [text]


def finetune(model, text, output, steps):
    set_seed(0)
    settings = SFTConfig(
        output,
        max_steps=steps,
        per_device_train_batch_size=4,  # The script is the one device, so this is the whole batch.
        max_length=64,
        learning_rate=1e-3,
        logging_steps=1,
        save_strategy="no",
        use_cpu=model.device.type == "cpu",
        bf16=model.device.type != "cpu",
    )
    data = Dataset.from_dict({"text": paragraphs(text)})
    adapter = LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = SFTTrainer(model, settings, train_dataset=data, peft_config=adapter)
    trainer.train()
    trainer.save_model()
    return trainer


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", help="a folder for the adapter")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: Python's manual)")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args(argv)
    try:
        text = corpus.read_text(args.text) if args.text else corpus.python_manual()
    except ValueError as error:
        parser.exit(2, f"error: {error}\n")

    with regent.proc_mesh(dp=args.workers) as mesh:
        model = regent.from_pretrained(
            args.model, mesh, fully_shard="dp", data_parallel="dp", dtype="float32"
        )
        return finetune(model, text, args.output, args.steps).state.log_history


if __name__ == "__main__":
    main()
