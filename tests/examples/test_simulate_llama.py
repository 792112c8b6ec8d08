"""The large simulation, with a model small enough to take seconds."""

import sys

import simulate_llama


def test_it_simulates_a_step_and_prints_the_report(monkeypatch, capsys):
    small = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 8}
    monkeypatch.setattr(simulate_llama, "LLAMA_3_70B", simulate_llama.LLAMA_3_70B | small)
    trainer, short = simulate_llama.trainer, {"length": 16, "microbatches": 1}
    monkeypatch.setattr(simulate_llama, "trainer", lambda *args, **_: trainer(*args, **short))
    monkeypatch.setattr(sys, "argv", ["simulate_llama.py", "--dp", "2", "--hardware", "a100"])

    simulate_llama.main()

    report = capsys.readouterr().out
    assert "pp=7" in report
    assert "reduce_scatter" in report
