"""Meshes of CUDA workers. These tests import nothing but torch, pytest and Regent."""

import pytest
import torch

import regent


@pytest.fixture(scope="module")
def gpus():
    """One worker for each GPU, up to four, along dp."""
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    with regent.proc_mesh(dp=min(torch.cuda.device_count(), 4), device="cuda") as mesh:
        yield mesh


@pytest.fixture
def several_gpus(gpus):
    if gpus.size() < 2:
        pytest.skip("needs two GPUs")
    return gpus
