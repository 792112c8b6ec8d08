"""Time the simulation of Llama 3 70B, in an interpreter of its own."""

import json
import statistics
import sys
import time

ROUNDS = 3


def _start(**sizes):
    import regent
    from simulate_llama import LLAMA_3_70B, LlamaConfig, trainer

    with regent.Simulator() as simulator:
        mesh = regent.proc_mesh(**sizes)
    return simulator, mesh, trainer(mesh, LlamaConfig(**LLAMA_3_70B), length=4096, microbatches=8)


def _cpu_per_op(mesh, step):
    ops, started = mesh.stats()["ops"], time.process_time()
    step()
    return (time.process_time() - started) / (mesh.stats()["ops"] - ops)


def main():
    started = time.perf_counter()
    sys.path.insert(0, "examples")
    simulator, *large = _start(pp=8, dp=64, tp=8)
    for _ in range(2):
        _cpu_per_op(*large)
    figures = {"step": simulator.report().step_seconds, "wall": time.perf_counter() - started}
    from benchmarks.workloads.memory import status_bytes  # It imports torch, which is timed.

    figures["peak"] = status_bytes("self", "VmHWM")  # getrusage would give the parent's, if higher.
    _, *small = _start(pp=2, dp=2, tp=2)
    _cpu_per_op(*small)
    rounds = [(_cpu_per_op(*large), _cpu_per_op(*small)) for _ in range(ROUNDS)]
    cpu, cpu_on_8 = map(statistics.median, zip(*rounds, strict=True))
    print(json.dumps(figures | {"cpu": cpu, "cpu_on_8": cpu_on_8}))


if __name__ == "__main__":
    main()
