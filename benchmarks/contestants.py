"""Start the contestants' processes, and take turns among them."""

import contextlib
import json
import math
import os
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
PEERS_PYTHON = ROOT / ".venv-peers" / "bin" / "python"


class Unavailable(Exception):
    """This machine cannot run a peer."""


def _isolated_launcher(distribution, home):
    """Monarch and Ray run only in a network namespace with no route out, and a scratch home."""
    if not PEERS_PYTHON.exists():
        raise Unavailable("it is not installed; run `make peers`")
    path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
    unshare, ip = shutil.which("unshare", path=path), shutil.which("ip", path=path)
    if not (unshare and ip):
        raise Unavailable("isolating it from the network takes the `unshare` and `ip` commands")
    flags = "-n" if os.geteuid() == 0 else "-rn"
    isolated = [unshare, flags, "sh", "-c", '"$0" link set lo up && exec "$@"', ip]
    Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    quiet = ["RAY_USAGE_STATS_ENABLED=0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0"]
    isolated += ["env", f"HOME={home}", f"TMPDIR={home}", *quiet, PEERS_PYTHON]
    found = f"import importlib.metadata as m; m.version({distribution!r})"
    trial = subprocess.run([*isolated, "-c", found], capture_output=True, text=True)
    if trial.returncode:
        raise Unavailable(trial.stderr.strip().rpartition("\n")[2])
    return isolated


def _torchrun_launcher():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    addresses = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=1", "--nproc-per-node=2"]
    return ["env", "OMP_NUM_THREADS=1", *torchrun, *addresses]


def _spmd_types_launcher():
    found = [PEERS_PYTHON, "-c", "import importlib.metadata as m; m.version('spmd_types')"]
    if not PEERS_PYTHON.exists() or subprocess.run(found, capture_output=True).returncode:
        raise Unavailable("it is not installed; run `make peers`")
    return [PEERS_PYTHON]


def _gpu_launcher():
    found = [sys.executable, "-c", "import torch; assert torch.cuda.is_available()"]
    if subprocess.run(found, capture_output=True).returncode:
        raise Unavailable("torch sees no GPU")
    return [sys.executable]


def _launcher(name, scratch):
    if "cuda" in name:
        return _gpu_launcher()
    if name.startswith("spmd_types"):
        return _spmd_types_launcher()
    if name.startswith(("monarch", "ray")):
        return _isolated_launcher("ray" if name.startswith("ray") else "torchmonarch", scratch)
    return _torchrun_launcher() if name in ("torchrun", "dtensor") else [sys.executable]


class Contestant:
    """A process that runs workloads on one engine, and is blocked on a read between them."""

    def __init__(self, name):
        self.name = name
        program = "actors" if name.endswith("-actor") else "serve"
        with contextlib.ExitStack() as stack:
            scratch = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            self._log = stack.enter_context(tempfile.TemporaryFile("w+"))
            self._process = subprocess.Popen(
                [*_launcher(name, scratch), "-m", f"benchmarks.{program}", name],
                cwd=ROOT,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                text=True,
                start_new_session=True,
            )
            stack.callback(self._stop)
            self.greeting = self._answer()
            self.close = stack.pop_all().close

    def run(self, workload, **arguments):
        print(json.dumps([workload, arguments]), file=self._process.stdin, flush=True)
        return self._answer()

    def _answer(self):
        if not (line := self._process.stdout.readline()):
            self._log.seek(0)
            raise RuntimeError(f"the {self.name} contestant failed:\n{self._log.read()[-4000:]}")
        return json.loads(line)

    def _stop(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=10)
        self._process.terminate()  # torchrun's ranks are outside the group. It passes this on.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=10)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


class Field(contextlib.ExitStack):
    """The contestants of one section, each started when first needed."""

    def __init__(self):
        super().__init__()
        self._started = {}

    def get(self, name):
        """The contestant, or None if it is a peer that cannot run here."""
        if name not in self._started:
            try:
                self._started[name] = Contestant(name)
                self.callback(self._started[name].close)
            except Unavailable as reason:
                print(f"  {name} is not measured: {reason}")
                self._started[name] = None
        return self._started[name]

    def race(self, workload, counts, rounds, loss_tolerance=None, **arguments):
        """Each contestant's median figures. `counts` maps contestants to repetitions a round.

        With `loss_tolerance`, their losses must agree that closely, relatively, in every round.
        """
        present = [contestant for name in counts if (contestant := self.get(name))]
        for contestant in present:  # Warm up.
            contestant.run(workload, count=max(counts[contestant.name] // 4, 1), **arguments)
        results = {contestant.name: [] for contestant in present}
        for _ in range(rounds):
            for contestant in present:
                figures = contestant.run(workload, count=counts[contestant.name], **arguments)
                results[contestant.name].append(figures)
            if loss_tolerance is not None:
                _check_losses({n: rows[-1]["loss"] for n, rows in results.items()}, loss_tolerance)
            present.append(present.pop(0))
        return {name: medians(rows) for name, rows in results.items()}


def _check_losses(losses, tolerance):
    first = next(iter(losses.values()))
    if not all(math.isclose(loss, first, rel_tol=tolerance) for loss in losses.values()):
        raise RuntimeError(f"the contestants' losses differ: {losses}")


def medians(rows):
    return {figure: statistics.median(row[figure] for row in rows) for figure in rows[0]}
