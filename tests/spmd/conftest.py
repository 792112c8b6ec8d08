"""The two settings of typed code: plain tensors on a fake process group, and remote tensors."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from regent import R, spmd


@pytest.fixture(scope="module")
def _device_mesh():
    dist.init_process_group("fake", rank=0, world_size=4)
    yield init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    dist.destroy_process_group()


@pytest.fixture
def fake_mesh(_device_mesh):
    """Rank 0 of dp=2 by tp=2, as the current mesh. Its collectives move no data."""
    with spmd.set_current_mesh(_device_mesh):
        yield _device_mesh


def _declared(data, grad=False, **types):
    tensor = data if torch.is_tensor(data) else torch.randn(data)
    return spmd.assert_type(tensor.requires_grad_(grad), types, R)


@pytest.fixture(params=["plain", "remote"])
def typed(request):
    """``typed(shape, grad=False, tp=P)`` makes a tensor that is R on the axes left out.

    Checking is on, and factories make tensors of that setting.
    """
    if request.param == "plain":
        request.getfixturevalue("fake_mesh")
        with spmd.typecheck():
            yield _declared
    else:
        with request.getfixturevalue("threads").activate():
            yield _declared
