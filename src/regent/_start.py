"""Start meshes. All that use one launcher share a session, so they can exchange tensors."""

from __future__ import annotations

import atexit
import contextlib
import gc
import importlib
import math
import os
import socket
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING

from regent._actors import supervision
from regent._actors.debugger.server import start_debug_server
from regent._common import signals
from regent._common.call_sites import call_site, user_frame
from regent._common.future import stream
from regent._common.gpus import ACCELERATOR, DEVICE_TYPES
from regent._common.grid import as_integer
from regent._common.imports import when_imported
from regent._common.limits import MAX_RANKS_PER_HOST, STOP_SECONDS, timeouts
from regent._launch import allotment
from regent._launch.hosts import HostsLink
from regent._launch.launchers import choosing
from regent._launch.launchers.base import Launcher
from regent._protocol.messages import Launch
from regent._session import exit_status, reports, status
from regent._session.links import Capacity, WorkerLink
from regent._session.session import Session, started
from regent._session.supervisor import stop_actors
from regent._session.worker_groups import finish_background
from regent._tensor.mesh import Mesh
from regent._tensor.places import Place, WorkerLease

if TYPE_CHECKING:
    import torch

#: By the choice of launcher.
_sessions: dict[Hashable, Session] = {}
_lock = threading.Lock()
#: What starts meshes instead, inside a simulator's ``with`` block.
mesh_factory: ContextVar[Callable[[dict[str, int], str | None], Mesh] | None]
mesh_factory = ContextVar("mesh", default=None)


def _load_engine() -> object:
    from regent._huggingface import integration
    from regent._launch.engine import Engine
    from regent._parallel import clipping

    integration.install()
    clipping.install()
    return Engine()


def _accept_gpu_tensors(lease: weakref.ref[WorkerLease], session: Session, torch: object) -> None:
    from regent._torch import stand_in

    stand_in.install(lambda: session.engine.gpu_properties(lease))


def proc_mesh(
    *,
    device: str | torch.device | None = None,
    launcher: Launcher | str | Sequence[str] | None = None,
    env: Mapping[str, str] | None = None,
    share_gpus: bool = False,
    **sizes: int,
) -> Mesh:
    """Start worker processes and return their mesh.

    Args:
        **sizes: The size of each dimension, outermost first, as in ``dp=2, tp=4``. A mesh
            given ``gpus`` also has ``hosts``, default 1. With no sizes, or only ``hosts``,
            ``gpus`` is the number of each host's free GPUs, or 1 without any.
        device: ``"cuda"`` gives each worker a GPU that no other has, and ``"cpu"`` none. The
            default is ``"cuda"`` if one is free for every worker. Otherwise it is ``"cpu"``, with
            a warning if the hosts have any GPUs.
        launcher: Where to place the workers: ``"local"``, ``"ray"``, ``"slurm"``, ``"torchrun"``,
            ``"job:NAME"`` or ``"job:NAME/MESH"``, agents' addresses as in ``"node[1-4]"``, or a
            `regent.launchers.Launcher`. The default is what ``regent run`` was told, or else
            ``"local"``. Ranks go to its hosts in equal row-major blocks: to all of them, unless
            the first dimension is ``hosts``.
        env: Environment variables that workers get before they import torch.
        share_gpus: Let these workers use GPUs that others have, of this mesh or another. They
            take the least used. NCCL connects the users of one GPU by its network, which is slow.

    The mesh is a context manager; leaving it calls `Mesh.close`.
    """
    sizes, env = checked_sizes(sizes), _checked_env(env)
    choice, job_mesh = choosing.split_mesh(choosing.normalise(launcher))
    if device is not None and str(device) not in DEVICE_TYPES:
        raise ValueError(f"device must be 'cpu' or {ACCELERATOR.type!r}, got {device!r}")

    def connect() -> WorkerLink:
        link = HostsLink(choosing.make(choice, sizes.get("hosts")))
        if choice is not None:  # Queued work has to finish before the launcher's exit handlers run.
            atexit.unregister(_close_at_exit)
            atexit.register(_close_at_exit)
        return link

    kind = None if device is None else str(device)
    return _start(choice, connect, sizes, kind, env, share_gpus, job_mesh)


def local_proc_mesh(**sizes: int) -> Mesh:
    """Like `proc_mesh`, with CPU workers on threads of this process: for tests and debuggers."""
    from regent._launch.threads import ThreadLink

    return _start(ThreadLink, ThreadLink, checked_sizes(sizes), "cpu", {})


def checked_sizes(sizes: Mapping[str, int]) -> dict[str, int]:
    return {name: as_integer(n, f"the size of {name!r}", least=1) for name, n in sizes.items()}


def _capacity(
    session: Session, env: Mapping[str, str], needs_gpus: bool, job_mesh: str | None
) -> Capacity:
    room = session.link.capacity(job_mesh)
    if needs_gpus and any(host.holders for host in room.gpus):
        # A mesh that the script has dropped closes once it is collected, and then its place is.
        for _ in range(2):
            gc.collect()
        for group in session.worker_groups():
            if group.closing and group.has_gpus:
                group.stopped._settles(STOP_SECONDS)
        room = session.link.capacity(job_mesh)
    return room._replace(gpus=[host.under(env) for host in room.gpus])


def _arrange(
    sizes: dict[str, int], room: Capacity, is_local: bool, needs_free: bool
) -> tuple[dict[str, int], int]:
    """The mesh's whole shape, and how many of its ranks share a host."""
    if sizes.keys() <= {"hosts"}:
        hosts = sizes.get("hosts", room.hosts)
        taken = sorted(room.gpus, key=allotment.preference)[:hosts]
        free = min((len(host.free()) for host in taken), default=0) if needs_free else 0
        gpus = free or min((len(host.visible()) for host in taken), default=0)
        sizes = {"hosts": hosts, "gpus": max(gpus // (hosts if is_local else 1), 1)}
    if "gpus" in sizes and "hosts" not in sizes:
        sizes = {"hosts": 1} | sizes
    hosts = sizes["hosts"] if next(iter(sizes)) == "hosts" and not is_local else room.hosts
    if hosts > room.hosts:
        raise ValueError(f"{hosts} hosts were asked for, and the launcher has {room.hosts}")
    if (per_host := -(-math.prod(sizes.values()) // hosts)) > MAX_RANKS_PER_HOST:
        raise ValueError(
            f"{per_host} ranks were asked for on one host, which runs at most {MAX_RANKS_PER_HOST}"
        )
    return sizes, per_host


def _owner(sizes: Mapping[str, int]) -> str:
    """How another mesh's error names this one."""
    frame, shape = user_frame(call_site()), ", ".join(f"{n}={size}" for n, size in sizes.items())
    where = f"{os.path.basename(frame.filename)}:{frame.lineno}"
    return f"the mesh ({shape}) from {where} (pid {os.getpid()} on {socket.gethostname()})"


def _checked_env(env: Mapping[str, str] | None) -> dict[str, str]:
    if env is not None and not isinstance(env, Mapping):
        raise TypeError(f"env must map strings to strings, got {type(env).__name__}")
    for name, value in (env or {}).items():
        if not (isinstance(name, str) and isinstance(value, str)):
            raise TypeError(f"env must map strings to strings, got {name!r}: {value!r}")
        if not name or "=" in name or "\0" in name + value:
            raise ValueError(f"{name!r}: {value!r} is not a valid environment variable")
    return dict(env or {})


def _threads_per_worker(ranks: int, cores: int, environ: Mapping[str, str]) -> int:
    if (asked := environ.get("OMP_NUM_THREADS", "")).isdecimal():
        return max(int(asked), 1)
    return max(cores // ranks, 1)


def _start(
    choice: Hashable,
    connect: Callable[[], WorkerLink],
    sizes: dict[str, int],
    device: str | None,
    env: dict[str, str],
    shares: bool = False,
    job_mesh: str | None = None,
) -> Mesh:
    signals.install()
    if (simulate := mesh_factory.get()) is not None:
        return simulate(sizes, device)
    with _lock:
        if choice not in _sessions or not _sessions[choice].stays():
            if ended := _sessions.pop(choice, None):
                ended.shut_down()  # Its launcher has to be closed before it is started again.
            _sessions[choice] = Session(connect(), _load_engine, timeouts)
            started.append(weakref.ref(_sessions[choice], started.remove))
        session, controller = _sessions[choice], start_debug_server()
    try:
        needs_free = device != "cpu" and not shares
        job_mesh = session.link.job_mesh(job_mesh)
        room = _capacity(session, env, needs_free, job_mesh)
        sizes, per_host = _arrange(sizes, room, session.link.is_local or choice is None, needs_free)
        ranks = math.prod(sizes.values())
        device = allotment.choose_device(device, room.gpus, ranks, per_host, shares)
        worker_group = session.reserve(sizes, device)
    finally:
        session.may_leave()
    status.serve()
    lease, preload = WorkerLease(session, worker_group), "torch" in sys.modules
    try:
        if worker_group.has_gpus:
            when_imported("torch", partial(_accept_gpu_tensors, weakref.ref(lease), session))
        launch = Launch(
            workers={worker: position for position, worker in enumerate(worker_group.grid.workers)},
            per_host=per_host,
            job=f"regent-{os.urandom(12).hex()}",
            device=worker_group.device,
            threads=_threads_per_worker(per_host, room.cores, {**os.environ, **env}),
            preload=preload,
            env=env,
            environ=dict(os.environ),
            path=[os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)],
            cwd=os.getcwd(),
            controller=controller,
            sizes=tuple(sizes.items()),
            shares_gpus=shares,
            owner=_owner(sizes),
            job_mesh=job_mesh,
        )
        session.launch(worker_group, session.link.prepare(launch))
        if preload:
            session.engine  # noqa: B018  # It loads while the workers start.
            importlib.import_module("regent._ir.inference").warm_up()
        for start in stream(worker_group.started.values()):
            start.result()
    except BaseException:
        session.stop(worker_group, drain=False).result()
        raise
    return Mesh._of(Place.of(worker_group.grid, (lease,)))


@atexit.register
def _close_at_exit() -> None:
    """Finish queued work unless the script is dying, and show the errors that nobody fetched."""
    dying = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    dying |= supervision.script.has_failed
    for session in _sessions.values():
        with contextlib.suppress(KeyboardInterrupt):
            groups = session.worker_groups()
            for failure in finish_background(groups, wait=not dying, but=exit_status.saves):
                reports.print_error(failure)
            stop_actors(session, groups, drain=not dying)
            for worker_group in session.worker_groups():
                worker_group.unattended = True
                session.stop(worker_group, drain=not dying).result()
        session.shut_down()
    if supervision.script.has_failed:
        supervision.exit_now(1)


def _forget_after_fork() -> None:
    """A forked child, such as a DataLoader's, must not use or keep alive the parent's workers."""
    global _lock
    for session in _sessions.values():
        session.disown()
    _sessions.clear()
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_forget_after_fork)
