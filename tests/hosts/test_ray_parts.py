"""The parts of the Ray launcher that need no Ray."""

import subprocess
import sys
import types

import psutil
import pytest

import regent
from regent._launch import handshake, keys
from regent._launch.launchers import on_ray, ray_host
from regent._rpc.zeromq import Key

HEAD, PLAIN, FOUR, EIGHT = {}, {"CPU": 8}, {"CPU": 8, "GPU": 4}, {"CPU": 8, "GPU": 8}


@pytest.mark.parametrize(
    ("nodes", "hosts", "asked", "expected"),
    [
        ([HEAD, PLAIN, PLAIN], None, {}, (2, {"CPU": 1})),
        ([PLAIN, FOUR, EIGHT], None, {}, (2, {"CPU": 1, "GPU": 4})),
        ([PLAIN, FOUR, EIGHT], 1, {}, (1, {"CPU": 1, "GPU": 8})),
        ([PLAIN, FOUR, EIGHT], None, {"GPU": 0}, (3, {"CPU": 1})),
        ([PLAIN, FOUR], 5, {"GPU": 2, "CPU": 4}, (5, {"CPU": 4, "GPU": 2})),
        ([PLAIN | {"fast": 1}, FOUR], None, {"fast": 1}, (1, {"CPU": 1, "fast": 1})),
        ([HEAD], None, {}, (1, {"CPU": 1})),
    ],
)
def test_what_is_reserved(nodes, hosts, asked, expected):
    assert on_ray.reservation(nodes, hosts, asked) == expected


@pytest.mark.parametrize(
    "wrong",
    [
        {"hosts": 0},
        {"address": 1},
        {"resources": 4},
        {"resources": {"GPU": -1}},
        {"timeout": 0},
        {"program": ""},
    ],
)
def test_a_bad_argument_is_named(wrong):
    with pytest.raises((TypeError, ValueError), match=next(iter(wrong))):
        regent.launchers.Ray(**wrong)


def test_without_ray_the_error_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ImportError, match=r"torchregent\[ray\]"):
        regent.proc_mesh(dp=2, launcher="ray")


def test_a_cluster_is_never_started(monkeypatch):
    stand_in = types.SimpleNamespace(is_initialized=lambda: False)
    for name in ("ray", "ray.util", "ray.util.scheduling_strategies"):
        monkeypatch.setitem(sys.modules, name, stand_in)
    monkeypatch.setenv("RAY_ADDRESS", "local")
    with pytest.raises(ValueError, match="would start a cluster"):
        regent.proc_mesh(dp=2, launcher="ray")


def test_importing_launchers_imports_neither_ray_nor_torch():
    check = "import sys, regent.launchers; assert not {'ray', 'torch'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_a_host_starts_its_agent_with_the_program():
    key, host = keys.new_key(), ray_host.RayHost()
    program = ["sh", "-c", 'echo "a banner"; BOXED=yes exec "$@"', "sh", sys.executable]
    with ray_host.sending(key, *host.open_key_socket("127.0.0.1")):
        address = host.start_agent(ray_host.digest(key), False, 30, program)
    try:
        pid = handshake.ask(address, Key(key), "describe")["pid"]
        assert psutil.Process(pid).environ()["BOXED"] == "yes"
    finally:
        host.stop_agent()
    with (
        ray_host.sending(key, *host.open_key_socket("127.0.0.1")),
        pytest.raises(ConnectionError, match=r"status 1\. A worker program has to run Python"),
    ):
        host.start_agent(ray_host.digest(key), False, 30, ["false"])


def test_a_host_takes_only_the_key_that_was_announced():
    key, other, host = keys.new_key(), keys.new_key(), ray_host.RayHost()
    with ray_host.sending(other, *host.open_key_socket("127.0.0.1")), pytest.raises(TimeoutError):
        host.start_agent(ray_host.digest(key), False, 0.2)
    with ray_host.sending(key, *host.open_key_socket("127.0.0.1")):
        address = host.start_agent(ray_host.digest(key), False, 30)
    try:
        assert handshake.ask(address, Key(key), "describe")["gpus"] == 0
    finally:
        host.stop_agent()
