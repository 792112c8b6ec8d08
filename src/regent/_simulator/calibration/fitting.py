"""Find the profile with which the simulator predicts what real workers did.

Workers time their peaks and operators by themselves. That leaves out what happens between
operators, and what ranks cost each other, so four figures are then fitted to whole steps. A lone
worker gives FLOPs and memory bandwidth, and all together give contention and the network's.
"""

from __future__ import annotations

import functools
import os
import platform
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from regent._common.gpus import ACCELERATOR
from regent._common.machine import usable_cores, visible_gpus
from regent._ir.axis_types import R
from regent._remote.fetching import fetch_shards, inspect
from regent._sharding.placements import S
from regent._simulator.calibration import probes, references
from regent._simulator.calibration.probes import median_seconds
from regent._simulator.calibration.references import Step
from regent._simulator.hardware import Controller, Device, Hardware, Network
from regent._simulator.machine import Machine
from regent._simulator.report import Report
from regent._simulator.simulator import Simulator
from regent._start import proc_mesh
from regent._tensor.function_calls import Request
from regent._tensor.mesh import Mesh
from regent._tensor.sharded.distribute import distribute
from regent._torch.device import device_module

_MOST_WORKERS = 8
#: Enough rounds that ten seconds of a slow or a fast machine do not set the medians.
_ROUNDS, _STEPS = 27, 2


class Reference:
    """One step, as the simulator sees it and as long as it really takes."""

    def __init__(self, make: Callable[[Mesh], Step], ranks: int, hardware: Hardware) -> None:
        self.make, self.ranks = make, ranks
        self.times: list[float] = []
        simulator = Simulator(hardware=hardware)
        with simulator, proc_mesh(k=ranks) as mesh:
            step = make(mesh)
            for _ in range(3):
                step()
        self._history = simulator._so_far()

    def predict(self, hardware: Hardware) -> Report:
        return Machine(self._history, hardware, {}, group=True).play()

    def fit(self, vary: Callable[[float], Hardware], low: float, high: float) -> Hardware:
        """The profile that predicts its median time, of those that slow from `low` to `high`."""
        measured = statistics.median(self.times)
        for _ in range(12):
            middle = (low + high) / 2
            is_too_fast = self.predict(vary(middle)).step_seconds < measured
            low, high = (middle, high) if is_too_fast else (low, middle)
        return vary(low)


def _race(mesh: Mesh, cases: list[Reference]) -> None:
    """They take turns, so a machine whose speed drifts treats them alike."""
    steps = [case.make(mesh.slice(k=slice(case.ranks))) for case in cases]
    for round_ in range(-1, _ROUNDS):
        for case, step in zip(cases, steps, strict=True):
            started = time.perf_counter()
            fetch_shards([step() for _ in range(_STEPS)][-1].new_zeros(())).result()
            if round_ >= 0:
                case.times.append((time.perf_counter() - started) / _STEPS)


def _on_first(mesh: Mesh, function: Callable[..., object], *args: object) -> Any:
    alone = mesh.slice(k=0)._place
    request = Request(function.__name__, function, args, {}, alone)
    return request.fetch_from(alone.grid.workers[0]).result()


def _overheads(mesh: Mesh) -> tuple[float, Controller]:
    """The seconds that an operator of no size takes on a worker, and the controller's own."""
    step = references.block(mesh.slice(k=slice(1)), references.TINY)
    loss = step()
    before = mesh.stats()["ops"]
    step()
    count = 5 * (mesh.stats()["ops"] - before)

    def steps() -> None:
        inspect([step() for _ in range(5)][-1])

    clocks = time.process_time, functools.partial(_on_first, mesh, time.thread_time)
    op, on_worker = (median_seconds(steps, clock) / count for clock in clocks)
    return on_worker, Controller(op, median_seconds(lambda: inspect(loss), time.perf_counter))


def _launch_seconds(mesh: Mesh) -> float:
    rows, count = distribute(torch.ones(mesh.size()), mesh, k=S(0)), 100

    def gathers() -> None:
        inspect([rows.redistribute(k=R) for _ in range(count)][-1])

    return median_seconds(gathers, time.perf_counter) / count


def _with_device(hardware: Hardware, **fields: Any) -> Hardware:
    return replace(hardware, device=replace(hardware.device, **fields))


def _with_slowdowns(hardware: Hardware, alone: Reference, measured: dict[str, float]) -> Hardware:
    overhead, predicted = hardware.device.overhead, defaultdict[str, float](float)
    for span in alone.predict(replace(hardware, controller=Controller())).ranks[0].spans:
        predicted[span.name.rstrip("_")] += span.seconds - overhead
    worthwhile = (name for name in sorted(measured) if predicted[name] > 5 * overhead)
    return _with_device(hardware, slowdowns={n: measured[n] / predicted[n] for n in worthwhile})


def _with_flops(hardware: Hardware, halvings: float) -> Hardware:
    flops = {dtype: rate / 2**halvings for dtype, rate in hardware.device.flops.items()}
    return _with_device(hardware, flops=flops)


def _with_bandwidth(hardware: Hardware, halvings: float) -> Hardware:
    return _with_device(hardware, bandwidth=hardware.device.bandwidth / 2**halvings)


def _with_contention(hardware: Hardware, contention: float) -> Hardware:
    return _with_device(hardware, contention=contention)


def _with_network(hardware: Hardware, halvings: float) -> Hardware:
    network = replace(hardware.within_host, bandwidth=hardware.device.bandwidth / 2**halvings)
    return replace(hardware, within_host=network, between_hosts=network)


#: For each reference, the figure that is fitted to it, and its range from fast to slow.
_FIGURES = (
    (_with_flops, -1, 1),
    (_with_bandwidth, -1, 1),
    (_with_contention, 0, 4),
    (_with_network, 0, 14),
)


def fit(hardware: Hardware, cases: Sequence[Reference]) -> Hardware:
    """`cases` are a step of compute and one of bytes on one worker, then perhaps both on all."""
    for _ in range(4):  # Each step depends a little on the other figures too.
        for case, (vary, low, high) in zip(cases, _FIGURES, strict=False):
            hardware = case.fit(functools.partial(vary, hardware), low, high)
    return hardware


def calibrate() -> Hardware:
    gpus = visible_gpus()
    kind, per_host = (ACCELERATOR.type, gpus) if gpus else ("cpu", usable_cores())
    if gpus:
        name, memory = device_module.get_device_name(), device_module.mem_get_info()[1]
    else:
        name = f"one {platform.machine()} core"
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // per_host
    ranks = min(per_host, _MOST_WORKERS)
    block = functools.partial(references.block, size=references.BLOCK_SIZES[kind])
    stacks = functools.partial(references.stacks, width=references.STACK_WIDTHS[kind])
    runs = [(make, count) for count in sorted({1, ranks}) for make in (block, stacks)]
    with proc_mesh(k=ranks, device=kind, env={"OMP_NUM_THREADS": "1"}) as mesh:
        flops, bandwidth = _on_first(mesh, probes.peaks, kind)
        operators = _on_first(mesh, probes.operator_seconds, kind)
        overhead, controller = _overheads(mesh)
        network = Network(bandwidth, launch=_launch_seconds(mesh) if ranks > 1 else 0.0)
        device = Device(
            per_host, float(memory), bandwidth, flops, overhead=overhead, is_cpu=not gpus
        )
        hardware = Hardware(name, device, network, network, controller)
        cases = [Reference(make, count, hardware) for make, count in runs]
        _race(mesh, cases)
    return fit(_with_slowdowns(hardware, cases[0], operators), cases)
