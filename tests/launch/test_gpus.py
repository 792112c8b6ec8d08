"""Which device a mesh takes, and which GPU each of its workers."""

import pytest

from regent._common import gpus
from regent._start import _choose_device


def test_each_worker_sees_its_own_gpu_first():
    settings = gpus.environment(1, "b", {"CUDA_VISIBLE_DEVICES": "4,6,7"})
    assert settings["CUDA_VISIBLE_DEVICES"] == "6,4,7"
    assert "NCCL_HOSTID" not in settings


def test_workers_that_share_a_gpu_are_separate_hosts_to_nccl():
    inherited = {"CUDA_VISIBLE_DEVICES": "0,1", gpus.SHARE_GPUS: "1", "NCCL_SOCKET_IFNAME": "eth0"}
    first, third = gpus.environment(0, "a", inherited), gpus.environment(2, "c", inherited)
    assert first["CUDA_VISIBLE_DEVICES"] == third["CUDA_VISIBLE_DEVICES"] == "0,1"
    assert first["NCCL_HOSTID"] != third["NCCL_HOSTID"]
    assert "NCCL_SOCKET_IFNAME" not in first


def test_too_few_gpus_are_shared_only_on_request():
    assert _choose_device(None, 4, 1, shares=True) == "cuda"
    with pytest.warns(UserWarning, match="share_gpus"):
        assert _choose_device(None, 4, 1, shares=False) == "cpu"
    with pytest.raises(ValueError, match="share_gpus"):
        _choose_device("cuda", 4, 1, shares=False)
