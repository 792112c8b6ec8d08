"""The TRL example on SmolLM2, held to the same script in one plain process."""

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import corpus
import finetune

NAME, STEPS = "HuggingFaceTB/SmolLM2-135M-Instruct", 3


@pytest.mark.timeout(400)
def test_it_lowers_the_loss_as_one_process_does_and_its_adapter_loads(tmp_path):
    def base():
        return AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")

    def losses(history):
        return [row["loss"] for row in history if "loss" in row]

    # One batch, so that each step sees the same text.
    text = "\n\n".join(finetune.paragraphs(corpus.python_manual())[:4])
    (file := tmp_path / "text.txt").write_text(text, encoding="utf-8")
    history = finetune.main([str(tmp_path / "mesh"), "--text", str(file), "--steps", str(STEPS)])
    plain = finetune.finetune(base(), text, tmp_path / "plain", STEPS)
    assert losses(history) == pytest.approx(losses(plain.state.log_history), rel=1e-4)
    assert losses(history)[-1] < losses(history)[0] - 0.1

    ids = AutoTokenizer.from_pretrained(NAME)(text[:200], return_tensors="pt").input_ids
    with torch.no_grad():
        loaded = peft.PeftModel.from_pretrained(base(), tmp_path / "mesh")
        expected = plain.model.eval()(ids, labels=ids).loss
        torch.testing.assert_close(loaded(ids, labels=ids).loss, expected, rtol=1e-3, atol=0)
