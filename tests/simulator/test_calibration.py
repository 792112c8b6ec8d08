"""Calibration fits figures to steps. How well they predict others is the benchmark's to say."""

import functools
from dataclasses import replace

import pytest

from regent import Simulator
from regent._cli.main import main
from regent._simulator import hardware
from regent._simulator.calibration import fitting, references
from regent._simulator.hardware import Device, Hardware, Network
from tests.simulator.test_simulator import ones, simulated


def machine(flops, bandwidth, contention, network):
    device = Device(2, 1e10, bandwidth, {"float32": flops}, contention=contention, is_cpu=True)
    return Hardware("made up", device, Network(network), Network(network))


@pytest.mark.parametrize(("is_cpu", "seconds"), [(False, 2e-3), (True, 2e-3 + 1.2e-3)])
def test_a_core_waits_for_its_memory_and_a_gpu_does_not(is_cpu, seconds):
    profile = machine(1e9, 1e8, 0, 1e9)
    simulator, mesh = simulated(
        replace(profile, device=replace(profile.device, is_cpu=is_cpu)), k=1
    )
    x = ones(mesh, 100, 100)
    before = simulator.report().seconds
    x @ x.mT
    assert simulator.report().seconds - before == pytest.approx(seconds)


@pytest.mark.parametrize(("ranks", "factor"), [(1, 1), (2, 1.5), (6, 1.5)])
def test_only_the_ranks_of_a_host_contend(ranks, factor):
    simulator, mesh = simulated(machine(1e9, 1e30, 0.5, 1e9), k=ranks)
    ones(mesh, 100, 100) @ ones(mesh, 100, 100)
    assert simulator.report().seconds == pytest.approx(2e-3 * factor)


def test_fitting_recovers_the_machine_that_the_times_came_from():
    truth, guess = machine(7e10, 1.4e10, 0.2, 9e8), machine(1e11, 1e10, 0, 1e10)
    block = functools.partial(references.block, size=references.BLOCK_SIZES["cpu"])
    stacks = functools.partial(references.stacks, width=references.STACK_WIDTHS["cpu"])
    cases = [fitting.Reference(make, ranks, guess) for ranks in (1, 2) for make in (block, stacks)]
    for case in cases:
        case.times = [factor * case.predict(truth).step_seconds for factor in (0.9, 1, 5)]
    found = fitting.fit(guess, cases)
    device = found.device
    figures = device.flops["float32"], device.bandwidth, device.contention
    assert (*figures, found.within_host.bandwidth) == pytest.approx((7e10, 1.4e10, 0.2, 9e8), 0.02)


@pytest.mark.timeout(180)
def test_the_command_measures_real_workers(tmp_path, monkeypatch):
    monkeypatch.setitem(references.BLOCK_SIZES, "cpu", (64, 2, 32))
    monkeypatch.setitem(references.STACK_WIDTHS, "cpu", 128)
    monkeypatch.setattr(fitting, "visible_gpus", lambda: 0)
    monkeypatch.setattr(fitting, "usable_cores", lambda: 2)
    assert main(["calibrate", "-o", str(tmp_path / "here.toml")]) == 0
    measured = hardware.load(tmp_path / "here.toml")
    assert measured.device.is_cpu
    assert measured.device.slowdowns["mm"] > 0
    assert min(measured.controller.op, measured.within_host.launch, measured.device.overhead) > 0
    assert Simulator(hardware=measured).mesh.sizes == {"hosts": 1, "gpus": 2}
