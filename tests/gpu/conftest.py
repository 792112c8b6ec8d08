"""Meshes of CUDA workers. Only the timing of models needs more than torch, pytest and Regent.

Their ranks are NCCL's, whatever the number of GPUs: where there are too few, ranks share one.
"""

import contextlib
import functools

import pytest
import torch

import regent

RANKS = 4
_shared = contextlib.ExitStack()


def _start(**sizes):
    shares = torch.cuda.device_count() < RANKS
    return regent.proc_mesh(**sizes, device="cuda", share_gpus=shares)


@functools.cache
def _shared_mesh():
    _shared.callback(_shared_mesh.cache_clear)
    return _shared.enter_context(_start(dp=RANKS))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """A failure may leave a GPU stuck, so the next test gets new workers."""
    try:
        return (yield)
    except BaseException as error:
        _shared.__exit__(type(error), error, None)
        raise


@pytest.fixture(scope="session")
def start():
    """`proc_mesh`, for a test that needs workers of its own."""
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    with _shared:
        yield _start


@pytest.fixture
def gpus(start):
    """Four workers, along dp."""
    return _shared_mesh()


@pytest.fixture
def square(gpus):
    """The same workers, as dp=2 by tp=2."""
    return gpus.split(dp=("dp", "tp"), tp=2)
