"""What a controller and a listening agent say first. It is JSON, so any two versions can."""

from __future__ import annotations

import functools
import ipaddress
import json
import socket
import sys
import time
from collections.abc import Mapping
from typing import Any, TypeAlias

import zmq

from regent._common.limits import timeouts
from regent._common.version import VERSION
from regent._rpc import curve

DEFAULT_PORT = 26_600
_RETRY_SECONDS = 0.1

#: A connection, and the monitor that says when it is over.
Dialled: TypeAlias = tuple[zmq.Socket[bytes], zmq.Socket[bytes]]


@functools.cache
def versions() -> dict[str, str]:
    """Code travels as bytecode, and plans name operators, so these have to be equal."""
    import importlib.metadata  # It is slow to import, and one host does without it.

    try:
        torch = importlib.metadata.version("torch").partition("+")[0]
    except importlib.metadata.PackageNotFoundError:
        torch = "none"
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    return {"Python": python, "torch": torch, "Regent": VERSION}


def mismatches(theirs: Mapping[str, str]) -> list[str]:
    return [
        f"{name} {theirs.get(name)} there and {own} here"
        for name, own in versions().items()
        if theirs.get(name) != own
    ]


def split_address(address: str) -> tuple[str, int]:
    host, colon, port = address.strip().partition(":") if isinstance(address, str) else ("",) * 3
    if not host or (colon and not (port.isdecimal() and int(port) < 1 << 16)):
        raise ValueError(f"an agent's address is 'host' or 'host:port', got {address!r}")
    return host, int(port or DEFAULT_PORT)


def resolve(host: str) -> str:
    try:
        return socket.gethostbyname(host)
    except (OSError, UnicodeError) as error:
        raise ConnectionError(f"cannot find the host {host!r}: {error}") from None


def is_loopback(ip: str) -> bool:
    return ipaddress.ip_address(ip).is_loopback


def own_ip(toward: str) -> str:
    """The address that this host has on its route to `toward`. No packet is sent."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((resolve(toward), DEFAULT_PORT))
        return str(probe.getsockname()[0])


def dial(
    address: str, key: curve.Key, request: Mapping[str, Any], is_patient: bool = False
) -> tuple[Dialled, dict[str, Any]]:
    """Send the agent at `address` a request. If `is_patient`, it may still be starting.

    Raises `ConnectionError`, which says why, if there is no answer.
    """
    host, port = split_address(address)
    ip, deadline = resolve(host), time.monotonic() + min(timeouts.link, 600)
    may_be_dying = is_patient  # An agent that was just killed can still accept, and then drop.
    while True:
        dealer, monitor = key.dial(f"tcp://{ip}:{port}")
        poller, event = zmq.Poller(), None
        try:
            for source in (dealer, monitor):
                poller.register(source, zmq.POLLIN)
            if dealer.poll(0, zmq.POLLOUT):
                dealer.send(json.dumps({**request, "ip": ip}).encode(), zmq.NOBLOCK)
            ready = dict(poller.poll(max(int((deadline - time.monotonic()) * 1000), 1)))
            if dealer in ready:
                return (dealer, monitor), json.loads(dealer.recv())
            event = int.from_bytes(monitor.recv()[:2], sys.byteorder) if ready else None
        except zmq.Again:
            event = zmq.Event.CLOSED
        except BaseException:
            curve.hang_up(dealer, monitor)
            raise
        curve.hang_up(dealer, monitor)
        if event == zmq.Event.DISCONNECTED and may_be_dying:
            may_be_dying = False
        elif event == zmq.Event.DISCONNECTED:
            raise ConnectionError(
                f"{address} refused the connection: it has another key, or is no Regent agent"
            )
        if not is_patient or time.monotonic() >= deadline:
            raise ConnectionError(f"no agent answers at {address}")
        time.sleep(_RETRY_SECONDS)


def ask(address: str, key: curve.Key, what: str) -> dict[str, Any]:
    """One of the requests that need no session: ``describe``, ``bounce`` or ``stop``."""
    dialled, answer = dial(address, key, {"ask": what})
    curve.hang_up(*dialled)
    return answer
