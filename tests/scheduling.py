"""Which files `make test` runs, which run first under xdist, and on which cores."""

import contextlib
import os

#: Whole programs and searches, which `make test-long` runs.
LONG = (
    "tests/autoplan/test_stages.py",
    "tests/checkpoint/test_interchange.py",
    "tests/emulation/test_emulation.py",
    "tests/examples/",
    "tests/faults/",
    "tests/hosts/test_allotment.py",
    "tests/hosts/test_new_hosts.py",
    "tests/huggingface/test_on_gpus.py",
    "tests/huggingface/test_published.py",
    "tests/huggingface/test_trainers.py",
    "tests/test_gpu_check.py",
    "tests/test_install.py",
    "tests/test_site.py",
    "tests/parallel/test_gpu_moving.py",
    "tests/parallel/test_gpu_transfers.py",
    "tests/parallel/test_pipeline_models.py",
    "tests/parallel/test_pipeline_transfers.py",
    "tests/simulator/test_calibration.py",
    "tests/simulator/test_scaling.py",
    "tests/spmd/test_tensor_parallel.py",
    "tests/spmd/test_debug_mode.py",
    "tests/tensor/sharded/test_cuda_operators.py",
    "tests/tensor/test_raw_kernels.py",
    "tests/zoo/",
)

#: These start first, so that no worker is left to finish a long file alone.
FIRST = (
    "tests/replay/test_backward_traces.py",
    "tests/launch/test_endings.py",
    "tests/test_docs.py",
    "tests/remote/test_pipes.py",
    "tests/hosts/test_hosts.py",
)

#: These compare the values of many small collectives, which cost far less when no rank has to wake
#: another core. Tests of failures, streams and lifetimes keep every core, so that races can show.
ON_ONE_CORE = (
    "tests/examples/",
    "tests/spmd/",
    "tests/tensor/gradients/",
    "tests/tensor/sharded/",
    "tests/tensor/test_everyday.py",
    "tests/tensor/test_opinfo.py",
    "tests/tensor/test_programs.py",
    "tests/verify/",
    "tests/parallel/",
)
EXCEPT = ("tests/tensor/sharded/test_failures.py", "tests/parallel/test_pipelines.py")

_CORES = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


def choose_cores(file):
    """Move this process and its descendants to the cores for `file`, if xdist fills them all."""
    if not 1 < len(_CORES) <= int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0)):
        return
    cores = _CORES
    if file.startswith(ON_ONE_CORE) and file not in EXCEPT:
        worker = int(os.environ["PYTEST_XDIST_WORKER"].removeprefix("gw"))
        cores = [_CORES[worker % len(_CORES)]]
    if os.sched_getaffinity(0) == set(cores):
        return
    import psutil  # `make gpu-check` runs without it.

    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            for thread in process.threads():
                with contextlib.suppress(ProcessLookupError):
                    os.sched_setaffinity(thread.id, cores)
