"""Train an unmodified Hugging Face GPT-2, data-parallel on a mesh of worker processes.

With no arguments, a small byte-level model learns from Python's own manual. With
`--model distilbert/distilgpt2 --text FILE`, a pretrained model is fine-tuned on your file.
"""

import argparse
import statistics
from pathlib import Path

import torch
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel

import corpus
import regent

FROM_SCRATCH = {"steps": 350, "rows": 8, "length": 64, "lr": 4e-3}
FINE_TUNING = {"steps": 20, "rows": 1, "length": 64, "lr": 5e-5}


def small_gpt2():
    """A byte-level GPT-2. It sees too little text to overfit, so dropout is off."""
    sizes = {"vocab_size": 256, "n_positions": 64, "n_embd": 96, "n_layer": 2, "n_head": 4}
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    # The default initial scale, 0.02, suits wide models. One this narrow learns slowly from it.
    config = GPT2Config(
        **sizes, **no_dropout, initializer_range=0.08, bos_token_id=0, eos_token_id=0
    )
    return GPT2LMHeadModel(config)


def replicate(source, mesh):
    """Give every worker a copy of the controller's model."""
    with mesh.activate():
        model = type(source)(source.config)
        model.load_state_dict(source.state_dict())
        model.loss_type = "ForCausalLM"  # Transformers' default, which it warns about choosing.
        return model.to(mesh.device)


def train(model, mesh, batches, lr):
    """Take one step on each batch, and yield its mean loss, which is still on the workers."""
    optimizer = torch.optim.AdamW(model.parameters(), lr)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, total_iters=len(batches))
    model.train()
    for batch in batches:
        with mesh.activate():
            # Every rank gets the whole batch and picks its own rows.
            share = len(batch) // mesh.size("dp")
            mine = mesh.rank("dp") * share + torch.arange(share)
            rows = torch.index_select(batch, 0, mine).to(mesh.device)

            loss = model(rows, labels=rows).loss
            optimizer.zero_grad()
            loss.backward()
            regent.reduce_([p.grad for p in model.parameters()], "dp", "avg")
            optimizer.step()
            schedule.step()
        yield loss.detach().reduce("dp", "avg")


def sample(model, mesh, prompt, length):
    """Continue `prompt`. The ranks hold equal weights and seeds, so they draw the same tokens."""
    with mesh.activate():
        tokens = torch.tensor([prompt], device=mesh.device)
        return (
            model.eval()
            .generate(
                tokens,
                attention_mask=torch.ones_like(tokens),
                max_length=length,
                do_sample=True,
                temperature=0.7,
                pad_token_id=model.config.eos_token_id,
            )[0]
            .tolist()
        )


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def load(name):
    """The model to start from, and its tokenizer."""
    if name is None:
        return small_gpt2(), corpus.ByteTokenizer()
    try:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        return model, AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot load the model {name}: {error}") from None


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a pretrained model's name or folder, to fine-tune")
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: Python's manual)")
    parser.add_argument("--steps", type=positive, help="optimizer steps")
    parser.add_argument("--workers", type=positive, default=2, help="processes (default: 2)")
    args = parser.parse_args(argv)
    recipe = FINE_TUNING if args.model else FROM_SCRATCH
    steps, length = args.steps or recipe["steps"], recipe["length"]

    torch.manual_seed(0)
    try:
        text = corpus.read_text(args.text) if args.text else corpus.python_manual()
        source, tokenizer = load(args.model)
        tokens = tokenizer.encode(text, verbose=False)
        if len(tokens) < 2:
            raise ValueError(f"{args.text} is too short: training needs at least two tokens.")
        mesh = regent.proc_mesh(dp=args.workers)
    except ValueError as error:
        parser.exit(2, f"error: {error}\n")

    with mesh:
        print(f"{source.num_parameters():,} parameters, {len(tokens):,} tokens, on {mesh}")
        model = replicate(source, mesh)
        batches = corpus.batches(tokens, steps, recipe["rows"] * args.workers, length)
        losses = []
        progress = tqdm(train(model, mesh, batches, recipe["lr"]), total=steps, unit="step")
        for loss in progress:
            losses.append(loss.item())  # The only line of the loop that waits for the workers.
            progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
        span = max(steps // 10, 1)
        first, last = statistics.mean(losses[:span]), statistics.mean(losses[-span:])
        print(f"Loss: {first:.3f} at the start, {last:.3f} at the end. A sample:\n")
        print(tokenizer.decode(sample(model, mesh, tokens[:8], length)).rstrip())


if __name__ == "__main__":
    main()
