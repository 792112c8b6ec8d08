"""The Ray actor that holds one host's agent, and the way that the job's key gets to it.

Ray's channels may be plaintext, so the key takes an encrypted connection of its own. Ray carries
only what may be overheard: the public key of the actor's socket, by which the controller knows
it, and a digest of the job's key, by which the actor tells that from anything a stranger sends.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import threading
import time
from collections.abc import Iterator, Sequence

import zmq

from regent._common import notices
from regent._common.gpus import ACCELERATOR
from regent._launch.spawn import AgentProcess

_MAX_KEY_BYTES = 4096


def digest(key: bytes) -> bytes:
    return hashlib.blake2b(key, person=b"regent letterbox").digest()


@contextlib.contextmanager
def sending(key: bytes, endpoint: str, public: bytes) -> Iterator[None]:
    """Offer `key` to the socket at `endpoint` for as long as the block lasts."""
    with zmq.Context() as context, context.socket(zmq.PUSH) as socket:
        socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
        socket.curve_serverkey, socket.linger = public, 0
        socket.connect(endpoint)
        socket.send(key)
        yield


class RayHost:
    _agent: AgentProcess | None = None

    def open_key_socket(self, ip: str | None = None) -> tuple[str, bytes]:
        """Returns its endpoint and public key. `ip` is by default the Ray node's."""
        if ip is None:
            import ray

            ip = ray.util.get_node_ip_address()
        self._ip, self._context = ip, zmq.Context()
        self._socket = socket = self._context.socket(zmq.PULL)
        public, socket.curve_secretkey = zmq.curve_keypair()
        socket.curve_server, socket.maxmsgsize = True, _MAX_KEY_BYTES
        return f"tcp://{ip}:{socket.bind_to_random_port(f'tcp://{ip}')}", public

    def start_agent(
        self, expected: bytes, has_gpus: bool, seconds: float, program: Sequence[str] = ()
    ) -> str:
        """Wait for the key whose digest is `expected`. Returns the agent's address."""
        try:
            key = self._receive(expected, time.monotonic() + seconds)
        finally:
            self._context.destroy(linger=0)
        # Not every version of Ray hides a node's GPUs from an actor that has reserved none.
        env = None if has_gpus else {**os.environ, ACCELERATOR.visibility_variable: ""}
        self._agent = AgentProcess(key, f"{self._ip}:0", env, program)
        if threading.current_thread() is threading.main_thread():
            notices.outlive(self._agent.give_notice)
        return self._agent.address

    def _receive(self, expected: bytes, deadline: float) -> bytes:
        while (left := deadline - time.monotonic()) > 0:
            has_message = self._socket.poll(int(min(left, 60) * 1000))
            if has_message and digest(key := self._socket.recv()) == expected:
                return key
        raise TimeoutError(f"the script's host did not reach {self._ip}. Is a firewall between?")

    def stop_agent(self) -> None:
        if self._agent is not None:
            self._agent.close()
