"""``regent agent`` and ``regent key``"""

from __future__ import annotations

import argparse
from typing import Any

from regent._launch import keys
from regent._launch.daemon import Daemon, serve_attached
from regent._launch.handshake import DEFAULT_PORT
from regent._rpc.curve import Key

KEY_FILE = "the key's file (default: $REGENT_KEY_FILE, or ~/.regent/key)"


def add_to(commands: Any) -> None:
    agent = commands.add_parser("agent", help="let scripts that have the key run workers here")
    agent.add_argument(
        "--listen",
        default="0.0.0.0",
        metavar="HOST[:PORT]",
        help=f"default: every interface, on port {DEFAULT_PORT}. Port 0 is any free one",
    )
    source = agent.add_mutually_exclusive_group()
    source.add_argument("--key-file", metavar="FILE", help=KEY_FILE)
    source.add_argument(
        "--attached",
        action="store_true",
        help="for launchers: read the key from standard input, and end when that does",
    )
    agent.set_defaults(handle=_agent)

    key = commands.add_parser("key", help="make a new key, for agents that you start by hand")
    key.add_argument("file", nargs="?", help=KEY_FILE)
    key.set_defaults(handle=_key)


def _agent(arguments: argparse.Namespace) -> None:
    if arguments.attached:
        return serve_attached(arguments.listen)
    daemon = Daemon(Key(keys.read_key(arguments.key_file)), arguments.listen)
    print(daemon.address, flush=True)
    daemon.run()


def _key(arguments: argparse.Namespace) -> None:
    try:
        print(
            f"Wrote {keys.write_key(arguments.file)}. Copy it to every host, and keep it private."
        )
    except FileExistsError as error:
        raise FileExistsError(f"{error.filename} exists, and was left as it is") from None
