"""What a contestant runs. A workload takes an engine and returns its figures by name.

Each checks its result, so that an engine cannot win by skipping the work.
"""

import os
import time
from pathlib import Path

import torch


def _timed(work, count):
    """Wall and CPU seconds for each of the `count` things that `work` does, and its result."""
    wall, cpu = time.perf_counter(), time.process_time()
    result = work()
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    return {"wall": wall / count, "cpu": cpu / count}, result


def _additions(engine, count, loop):
    a, b = engine.ones(8, 8), engine.ones(8, 8)
    with engine.active():
        engine.fetch(a)
        figures, result = _timed(lambda: engine.fetch(loop(a, b)), count)
    assert result.tolist() == [[count + 1] * 8] * 8
    return figures


def add_operator(engine, count):
    def loop(a, b):
        for _ in range(count):
            a = a + b
        return a

    return _additions(engine, count, loop)


def add_function(engine, count):
    def loop(a, b):
        for _ in range(count):
            a = torch.add(a, b)
        return a

    return _additions(engine, count, loop)


def fetch(engine, count):
    a = engine.ones(8, 8)
    with engine.active():
        engine.fetch(a)
        figures, results = _timed(lambda: [engine.fetch(a) for _ in range(count)], count)
    assert all(result.tolist() == [[1] * 8] * 8 for result in results)
    return figures


def _status_bytes(pid, field):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{field}:"))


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
            samples.append([_status_bytes(pid, "VmRSS") for pid in (os.getpid(), *engine.pids)])
    return {"samples": samples}


def peak_memory(engine, steps, width):
    """The highest peak among the processes that hold the tensors, and its size beforehand."""
    pids = engine.pids or [os.getpid()]
    engine.fetch(next(_training(engine, 8, 1, 1)))  # So that `idle` includes the lazy imports.
    idle = max(_status_bytes(pid, "VmRSS") for pid in pids)
    training = _training(engine, width, 8, 64)
    losses = [next(training) for _ in range(steps)]
    assert all(engine.fetch(loss).isfinite() for loss in losses)
    engine.fetch(engine.ones(2))  # The last optimizer step comes after the last loss.
    return {"idle": idle, "peak": max(_status_bytes(pid, "VmHWM") for pid in pids)}
