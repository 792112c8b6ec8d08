"""What torchrun's ranks do: hold their nodes' agents until the script ends.

Rank 0 leads. Every other rank keeps an encrypted connection to it, says on it where its agent
listens, and hears the script's status. So they also end when rank 0 is killed, which torchrun's
store would not tell them.
"""

from __future__ import annotations

import contextlib
import json
import sys
import threading

import zmq

from regent._common.limits import HEARTBEAT_SECONDS
from regent._launch.launchers.agent_process import AgentProcess
from regent._rpc import curve

_FAREWELL_MILLISECONDS = 5_000


class KeptAgent:
    """An agent that comes back at its address. torchrun never hears that it died."""

    def __init__(self, key: bytes, ip: str) -> None:
        self._key, self._agent = key, AgentProcess(key, f"{ip}:0")
        self.address = self._agent.address
        self._lock, self._is_closed = threading.Lock(), False
        threading.Thread(target=self._keep, name="regent-agent-keeper", daemon=True).start()

    def _keep(self) -> None:
        while True:
            status = self._agent.wait()
            with self._lock:
                if self._is_closed:
                    return
                _say(f"the agent at {self.address} ended with status {status}; starting another")
                self._agent.close()
                try:
                    self._agent = AgentProcess(self._key, self.address)
                except OSError as error:
                    return _say(str(error))

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._agent.close()


class Leader:
    def __init__(self, key: bytes, ip: str, ranks: int) -> None:
        self._router = curve.Key(key).serve(f"tcp://{ip}:*")
        self.address = self._router.getsockopt_string(zmq.LAST_ENDPOINT).removeprefix("tcp://")
        self._ranks, self._status = ranks, list[int]()
        #: By rank: its connection, and its agent's address if it has one.
        self._followers: dict[int, tuple[bytes, str | None]] = {}
        self._all_came = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="regent-leader", daemon=True)
        self._thread.start()

    def agents(self, seconds: float) -> list[str]:
        """Those of the other ranks, in their order."""
        if self._ranks > 1 and not self._all_came.wait(seconds):
            absent = [rank for rank in range(1, self._ranks) if rank not in self._followers]
            raise TimeoutError(
                f"torchrun's ranks {absent} did not join within {seconds:g} s. Each has to run "
                "the same command, and to have the same key file."
            )
        return [address for _, (_, address) in sorted(self._followers.items()) if address]

    def end(self, status: int) -> None:
        self._status.append(status)
        self._thread.join()

    def _serve(self) -> None:
        while not self._status:
            if self._router.poll(int(HEARTBEAT_SECONDS * 1000)):
                identity, frame = self._router.recv_multipart()
                rank, address = json.loads(frame)
                self._followers[rank] = identity, address
                self._tell(identity, None)
                if len(self._followers) == self._ranks - 1:
                    self._all_came.set()
        # Leaving before they have answered could lose the message.
        unanswered = sum(self._tell(each, self._status[0]) for each, _ in self._followers.values())
        while unanswered and self._router.poll(_FAREWELL_MILLISECONDS):
            self._router.recv_multipart()
            unanswered -= 1
        self._router.close()

    def _tell(self, identity: bytes, status: int | None) -> bool:
        try:
            self._router.send_multipart([identity, json.dumps(status).encode()], zmq.NOBLOCK)
        except zmq.ZMQError:
            return False
        return True


def follow(key: bytes, leader: str, rank: int, ip: str | None) -> int:
    """Wait for the script's status. With an `ip`, keep an agent there meanwhile."""
    with contextlib.ExitStack() as stack:
        agent = stack.enter_context(contextlib.closing(KeptAgent(key, ip))) if ip else None
        hello, has_joined = json.dumps([rank, agent and agent.address]).encode(), False
        while heard := _listen(curve.Key(key), leader, hello):  # A link that was cut may be back.
            if heard[-1] is not None:
                return heard[-1]
            has_joined = True
    _say(
        f"rank {rank} lost the script at {leader}"
        if has_joined
        else f"rank {rank} could not join the script at {leader}. Is the key file the same there?"
    )
    return 1


def _listen(key: curve.Key, leader: str, hello: bytes) -> list[int | None]:
    """All that the leader says on one connection: a welcome, which is None, and the status."""
    heard: list[int | None] = []
    dealer, monitor = key.dial(f"tcp://{leader}")
    poller = zmq.Poller()
    for source in (dealer, monitor):
        poller.register(source, zmq.POLLIN)
    with contextlib.suppress(zmq.Again):
        dealer.send(hello, zmq.NOBLOCK)
        while dealer in dict(poller.poll()):
            heard.append(json.loads(dealer.recv()))
            if heard[-1] is not None:
                dealer.send(b"", zmq.NOBLOCK)
                monitor.poll(_FAREWELL_MILLISECONDS)
                break
    curve.hang_up(dealer, monitor)
    return heard


def _say(text: str) -> None:
    print(f"regent: {text}", file=sys.stderr, flush=True)
