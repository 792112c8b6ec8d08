"""The environment variables that give a worker its GPU, and set NCCL up. It imports no torch."""

from __future__ import annotations

from collections.abc import Mapping

from regent._common.machine import gpus_by_driver

#: Set for the workers of a mesh that may use one GPU several times.
SHARE_GPUS = "REGENT_SHARE_GPUS"


def environment(seat: int, name: str, inherited: Mapping[str, str]) -> dict[str, str]:
    """For the worker that is number `seat` of its mesh on this host. No other has its `name`."""
    listed = inherited.get("CUDA_VISIBLE_DEVICES")
    gpus = listed.split(",") if listed else [str(index) for index in range(gpus_by_driver())]
    # Each worker sees its own GPU as cuda:0, and the others too, which NCCL needs.
    gpus.insert(0, gpus.pop(seat % len(gpus)))
    settings = {"CUDA_VISIBLE_DEVICES": ",".join(gpus)}
    # Regent aborts a broken communicator itself. PyTorch's watchdog would end the process.
    defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}
    if SHARE_GPUS in inherited:
        # NCCL refuses one GPU twice only within what it calls a host.
        settings["NCCL_HOSTID"] = name
        defaults |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_NET": "Socket"}
    return {key: value for key, value in defaults.items() if key not in inherited} | settings
