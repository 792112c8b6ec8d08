"""Single operators, fetches and collectives, many times over."""

import functools

import torch

from benchmarks.workloads.timing import timed


def _additions(engine, count, loop):
    a, b = engine.ones(8, 8), engine.ones(8, 8)
    with engine.active():
        engine.fetch(a)
        figures, result = timed(lambda: engine.fetch(loop(a, b)), count)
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


@functools.cache
def _chain(engine, length):
    def chain(a, b):
        for _ in range(length):
            a = a + b
        return a

    compiled = engine.compile(chain)
    with engine.active():
        a, b = engine.ones(8, 8), engine.ones(8, 8)
        for _ in range(4):  # To record it, verify it, and have the workers check their first run.
            a = compiled(a, b)
        engine.fetch(a)
    return compiled


def add_replayed(engine, count, length):
    """`count` calls of a function of `length` additions. The figures are per addition."""
    chain = _chain(engine, length)

    def loop(a, b):
        for _ in range(count):
            a = chain(a, b)
        return a

    return _additions(engine, count * length, loop)


def replay_call(engine, count, length):
    """What the controller spends on issuing one replay."""
    chain, a, b = _chain(engine, length), engine.ones(8, 8), engine.ones(8, 8)
    for _ in range(4):  # With no mesh active, the call has a recording of its own.
        engine.fetch(chain(a, b))

    def work():
        result = a
        for _ in range(count):
            result = chain(result, b)
        return result

    figures, result = timed(work, count)
    assert engine.fetch(result).tolist() == [[count * length + 1] * 8] * 8
    return figures


def fetch(engine, count):
    a = engine.ones(8, 8)
    with engine.active():
        engine.fetch(a)
        figures, results = timed(lambda: [engine.fetch(a) for _ in range(count)], count)
    assert all(result.tolist() == [[1] * 8] * 8 for result in results)
    return figures


def all_reduce(engine, count, nbytes):
    tensor = engine.ones(nbytes // 4).zero_()
    engine.sum_over_ranks(check := engine.ones(nbytes // 4))
    assert engine.fetch(check[-1:]).item() == 2

    def work():
        for _ in range(count):
            engine.sum_over_ranks(tensor)
        engine.wait()

    engine.wait()
    return timed(work, count)[0]
