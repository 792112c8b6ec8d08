"""The demo, held to the same training in one plain process."""

import re

import pytest
import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError

import corpus
import regent
import train_gpt2

LR = train_gpt2.FROM_SCRATCH["lr"]
PRETRAINED = "distilbert/distilgpt2"


def manual_batches(steps):
    tokens = corpus.ByteTokenizer().encode(corpus.python_manual()[:20_000])
    return corpus.batches(tokens, steps, rows=4, length=32)


def train_plainly(model, batches):
    optimizer = torch.optim.AdamW(model.parameters(), LR)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, total_iters=len(batches))
    for batch in batches:
        loss = model(batch, labels=batch).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        yield loss.detach()


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def train_side_by_side(mesh, dtype):
    """Check every step's loss and raw gradients, and return the two trained models."""
    plain, batches = train_gpt2.small_gpt2().to(dtype), manual_batches(6)
    model = train_gpt2.replicate(plain, mesh).to(dtype)
    steps = train_gpt2.train(model, mesh, batches, LR), train_plainly(plain, batches)
    for loss, expected in zip(*steps, strict=True):
        torch.testing.assert_close(regent.inspect(loss), expected)
        torch.testing.assert_close(regent.inspect(gradients(model)), gradients(plain))
    return model, plain


def test_losses_gradients_and_final_predictions_match_one_process(pair):
    model, plain = train_side_by_side(pair, torch.float32)
    (batch,) = manual_batches(1)
    with pair.activate():
        loss = model(batch, labels=batch).loss
    torch.testing.assert_close(regent.inspect(loss), plain(batch, labels=batch).loss)


def test_final_weights_match_one_process_on_every_rank(pair):
    # Attention ignores its key bias, whose gradient is therefore rounding error alone. In
    # float32, Adam scales that up into steps that depend on the order of summation.
    model, plain = train_side_by_side(pair, torch.float64)
    for weights in regent.fetch_shards(model.state_dict()).result():
        torch.testing.assert_close(weights, plain.state_dict())


@pytest.mark.parametrize("reads", [0, 1])
def test_after_two_steps_the_loop_misses_no_plan_and_waits_only_to_read(pair, reads):
    model = train_gpt2.replicate(train_gpt2.small_gpt2(), pair)
    history = []
    for loss in train_gpt2.train(model, pair, manual_batches(7), LR):
        if reads:
            loss.item()
        history.append(pair.stats())

    second, last = history[1], history[-1]
    assert last["ops"] > second["ops"]
    assert last["plan_misses"] == second["plan_misses"]
    assert last["round_trips"] - second["round_trips"] == 5 * reads


def test_the_command_trains_on_a_file_and_prints_a_sample(grid, tmp_path, capsys):
    path = tmp_path / "rhyme.txt"
    path.write_bytes(b"\xef\xbb\xbf" + b"Row, row, row your boat.\r\n" * 20)

    train_gpt2.main(["--text", str(path), "--steps", "5"])

    output = capsys.readouterr().out
    first, last = re.search(r"Loss: (\S+) at the start, (\S+) at the end", output).groups()
    assert float(last) < float(first)
    assert "500 tokens" in output
    assert "A sample:\n\nRow, row" in output


@pytest.mark.parametrize(
    ("content", "message"), [(None, "No such file"), ("", "is empty"), ("a", "is too short")]
)
def test_the_command_explains_a_bad_file(tmp_path, capsys, content, message):
    path = tmp_path / "book.txt"
    if content is not None:
        path.write_text(content)

    with pytest.raises(SystemExit, match="2"):
        train_gpt2.main(["--text", str(path)])

    assert re.fullmatch(rf"error: .*book\.txt.*{message}.*\n", capsys.readouterr().err)


@pytest.mark.timeout(600)  # The first run downloads 350 MB.
def test_fine_tuning_lowers_a_pretrained_models_loss(pair):
    try:
        hf_hub_download(PRETRAINED, "model.safetensors")
    except LocalEntryNotFoundError as error:
        pytest.skip(f"{PRETRAINED} is not cached and the model hub is unreachable: {error}")
    source, tokenizer = train_gpt2.load(PRETRAINED)
    text = torch.tensor([tokenizer.encode(corpus.python_manual()[:1000])[:32]]).view(2, 16)
    model = train_gpt2.replicate(source, pair)

    list(train_gpt2.train(model, pair, [text] * 2, train_gpt2.FINE_TUNING["lr"]))

    with torch.no_grad():
        before = source(text, labels=text).loss.item()
        with pair.activate():
            after = model.eval()(text, labels=text).loss.item()
    assert after < before
