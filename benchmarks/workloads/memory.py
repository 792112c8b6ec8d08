"""Workloads that measure memory, and so need a process that nothing else has grown."""

import os
from pathlib import Path

import torch

from benchmarks.workloads.timing import timed


def status_bytes(pid, field):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{field}:"))


def scaled(engine, what, amount, rounds):
    """So many operators in a row, tensors alive at once, or bytes up, summed and back."""

    def ops(amount):
        a = b = engine.ones(8, 8)
        for _ in range(amount):
            a = a + b
        assert engine.fetch(a)[0, 0] == amount + 1

    def tensors(amount):
        a = engine.ones(8, 8)
        assert engine.fetch([a + k for k in range(amount)][-1])[0, 0] == amount

    def bytes_(amount):
        rows = engine.split_rows(torch.ones(2, amount // 8))
        assert engine.regent.gather(rows.sum(0))[-1] == 2

    work, pids = (
        {"ops": ops, "tensors": tensors, "bytes": bytes_}[what],
        [os.getpid(), *engine.pids],
    )
    work(64)
    idle = sum(status_bytes(pid, "VmRSS") for pid in pids)
    times = sorted(timed(lambda: work(amount), 1)[0]["wall"] for _ in range(min(rounds, 3)))
    peak = sum(status_bytes(pid, "VmHWM") for pid in pids)
    return {"wall": times[len(times) // 2], "memory": peak - idle}


def _training(engine, width, layers, rows):
    """Train an MLP with AdamW for ever, yielding each step's loss without reading it."""
    with engine.active():
        blocks = [(torch.nn.Linear(width, width), torch.nn.GELU()) for _ in range(layers)]
        model = torch.nn.Sequential(*(layer for block in blocks for layer in block))
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    while True:
        with engine.active():
            x = torch.randn(rows, width)
            loss = (model(x) - x).square().mean()
            optimizer.zero_grad()
            loss.backward()
            engine.average_gradients(model)
            optimizer.step()
        yield loss.detach()


def resident_memory(engine, steps):
    """Each process's resident bytes at twenty points of a long run, the controller's first."""
    samples = []
    for step, loss in zip(range(1, steps + 1), _training(engine, 64, 3, 32), strict=False):
        if step % max(steps // 20, 1) == 0:
            assert engine.fetch(loss).isfinite()
            samples.append([status_bytes(pid, "VmRSS") for pid in (os.getpid(), *engine.pids)])
    return {"samples": samples}


def peak_memory(engine, steps, width):
    """The highest peak among the processes that hold the tensors, and its size beforehand."""
    pids = engine.pids or [os.getpid()]
    engine.fetch(next(_training(engine, 8, 1, 1)))  # So that `idle` includes the lazy imports.
    idle = max(status_bytes(pid, "VmRSS") for pid in pids)
    training = _training(engine, width, 8, 64)
    losses = [next(training) for _ in range(steps)]
    assert all(engine.fetch(loss).isfinite() for loss in losses)
    engine.fetch(engine.ones(2))  # The last optimizer step comes after the last loss.
    return {"idle": idle, "peak": max(status_bytes(pid, "VmHWM") for pid in pids)}
