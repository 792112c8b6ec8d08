"""What ``srun`` runs on each node."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from regent._common import notices
from regent._launch import handshake, keys, programs
from regent._launch.daemon import Daemon
from regent._launch.launchers.slurm import commands, records
from regent._rpc.zeromq import Key


def main(folder: str | None = None, first: str = "0", program: str = "[]") -> None:
    """With no arguments, a script's own agent. Otherwise part of the job kept in `folder`.

    `first` is the number in the job of its mesh's first node, and `program` is in JSON.
    """
    if folder is None:
        _serve_script()
    else:
        _keep_an_agent(Path(folder), int(first), json.loads(program))


def _serve_script() -> None:
    if "SLURM_PROCID" not in os.environ:
        sys.exit(f"The agent of {socket.gethostname()} was not given Slurm's variables.")
    key = keys.checked_key(sys.stdin.buffer.readline(), "the standard input")
    daemon = Daemon(Key(key), f"{_ip_toward(os.environ['SLURM_LAUNCH_NODE_IPADDR'])}:0")
    daemon.handle_signals(has_one_script=True)
    names = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_JOB_ID", "SLURMD_NODENAME")
    report = " ".join(["regent-agent", *(os.environ[name] for name in names), daemon.address])
    os.write(1, f"{report}\n".encode())
    daemon.run(lifeline=sys.stdin.fileno())


def _keep_an_agent(folder: Path, first: int, program: list[str]) -> None:
    """Until SIGTERM, one that dies comes back at the same address, where its controllers wait."""
    address = f"{_ip_toward(os.environ['SLURM_SUBMIT_HOST'], is_controller=False)}:0"
    lock, is_ending, agents = threading.Lock(), threading.Event(), list[subprocess.Popen[bytes]]()

    def pass_on(number: int) -> None:
        with lock:
            if number == signal.SIGTERM:
                is_ending.set()
            for agent in agents:
                agent.send_signal(number)

    notices.outlive(pass_on)
    key, failure = (
        keys.read_key(folder / "key"),
        f"The agent of {socket.gethostname()} could not start.",
    )
    failure += f" {programs.ADVICE}" if program else ""
    while True:
        command = programs.command(program, f"{__package__}.reserved_agent", address)
        with lock, notices.blocked():
            if is_ending.is_set():
                return
            try:
                agent = subprocess.Popen(command, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            except OSError as error:
                sys.exit(f"{error}\n{failure}")
            agents[:] = [agent]
        with agent:
            assert agent.stdin is not None and agent.stdout is not None
            with contextlib.suppress(BrokenPipeError):
                agent.stdin.write(key + b"\n")
            if not (address := programs.read_address(agent.stdout)):
                sys.exit(failure)
            records.publish(folder, first + int(os.environ["SLURM_PROCID"]), address)
            print(f"The agent at {address} ended with status {agent.wait()}.", flush=True)


def _ip_toward(host: str, is_controller: bool = True) -> str:
    """This node's address on its route to `host`, or if that is loopback, to the other nodes."""
    is_alone = os.environ.get("SLURM_JOB_NUM_NODES") == "1" and is_controller
    for target in _route_targets(host):
        with contextlib.suppress(OSError):
            if not handshake.is_loopback(ip := handshake.own_ip(target)) or is_alone:
                return ip
    return "127.0.0.1"


def _route_targets(first: str) -> Iterator[str]:
    yield first
    yield socket.gethostname()
    yield from commands.call("scontrol", "show", "hostnames").split()
