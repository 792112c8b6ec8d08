"""Ray probes the network as it starts, so it runs only on hosts that have no route out."""

import contextlib
import os
import secrets
import signal
import subprocess
import sys
import textwrap

import pytest

from tests.cluster.conftest import DEMO
from tests.cluster.network import Network
from tests.cluster.watching import left_behind, most_workers

OURS = ("regent agent", "regent._", "ray::RayHost")
PRELUDE = """
import os, signal, socket, sys, time
import psutil, ray, regent

class Probe(regent.Actor):
    @regent.endpoint
    def look(self):
        return socket.gethostname(), os.environ["CUDA_VISIBLE_DEVICES"]

    @regent.endpoint
    def write_late(self, path):
        time.sleep(2)
        open(path, "w").close()

def look(mesh, name):
    return sorted(mesh.spawn(name, Probe).look.call().get().values())

def await_release():
    while any(group["state"] != "REMOVED" for group in ray.util.placement_group_table().values()):
        time.sleep(0.1)
"""


def start_node(host, *role):
    """It claims to have two GPUs."""
    sizes = ("--num-cpus=1", "--num-gpus=2", "--object-store-memory=80000000")
    role = role or (f"--address={host.network.env['RAY_ADDRESS']}",)
    with open(log := host.network.home / f"{host.name}.log", "w") as output:
        command = ("ray", "start", *role, *sizes, f"--node-ip-address={host.ip}")
        status = host.start(*command, stdout=output, stderr=output).wait(100)
    assert status == 0, log.read_text()


@pytest.fixture(scope="module")
def cluster():
    """A head, a second node, and a host that has not joined."""
    with Network(3) as network:
        (network.home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        network.env.pop("CUDA_VISIBLE_DEVICES", None)
        network.env |= {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_TMPDIR": str(network.home),
            "RAY_ADDRESS": f"{network.hosts[0].ip}:6379",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_health_check_period_ms": "500",
        }
        start_node(network.hosts[0], "--head", "--include-dashboard=false")
        start_node(network.hosts[1])
        yield network


@pytest.fixture
def hosts(cluster):
    yield cluster.hosts
    assert left_behind(cluster.hosts, *OURS) == {}


def python(text):
    return sys.executable, "-c", PRELUDE + textwrap.dedent(text)


def test_the_demo_has_the_losses_of_one_host(hosts, one_host_demo):
    run = (sys.executable, "-m", "regent", "run", "--launcher", "ray")
    demo = hosts[0].start(*run, *DEMO, stdout=subprocess.PIPE)
    workers = most_workers(hosts[:2], demo)
    output, _ = demo.communicate()
    assert demo.returncode == 0
    assert output.partition("Loss:")[1:] == one_host_demo.partition("Loss:")[1:]
    assert min(workers) >= 2


def test_a_script_with_its_own_connection_repairs_and_releases(cluster, hosts):
    text = """
        ray.init(address="auto")
        launcher = regent.launchers.Ray()
        with (
            regent.proc_mesh(dp=2, device="cpu", launcher=launcher) as mesh,
            regent.supervise(lambda failure: True),
        ):
            probes = mesh.spawn("first", Probe)
            agent = psutil.Process(mesh.pids[1]).parent().parent()
            print(sorted(agent.environ()["CUDA_VISIBLE_DEVICES"].split(",")))
            assert launcher.key.decode() not in str([agent.environ(), agent.cmdline()])
            agent.kill()
            try:
                while True:
                    probes.look.call().get()
            except regent.RegentError:
                print([name for name, _ in look(mesh.repair(), "repaired")])
        await_release()
        try:
            regent.proc_mesh(dp=3, launcher=regent.launchers.Ray(hosts=3, timeout=1))
        except TimeoutError as error:
            print(error)
        await_release()
        assert ray.get(ray.remote(lambda: 1).remote()) == 1
        print(launcher.key.decode())
    """
    gpus, names, error, key = hosts[0].run(*python(text), timeout=90).splitlines()[-4:]
    assert (gpus, names) == ("['0', '1']", "['host0', 'host1']")
    assert "on each of 3 nodes within 1 s. Of its 2 nodes, 2 are large enough" in error
    logs = [path for path in cluster.home.glob("ray/session_2*/logs/**/*") if path.is_file()]
    assert logs and not any(key.encode() in path.read_bytes() for path in logs)


def test_agents_start_in_the_program(hosts):
    text = """
        launcher = regent.launchers.Ray(program=["env", "BOX=yes", sys.executable])
        with regent.proc_mesh(dp=2, device="cpu", launcher=launcher) as mesh:
            print([psutil.Process(pid).environ()["BOX"] for pid in mesh.pids])
    """
    assert "['yes', 'yes']" in hosts[0].run(*python(text), timeout=90)


def test_an_agent_s_actor_outlives_sigterm_and_passes_it_on(hosts):
    text = """
        with regent.proc_mesh(dp=2, device="cpu", launcher="ray") as mesh:
            psutil.Process(mesh.pids[1]).parents()[2].terminate()
            while not regent.preemption.noticed():
                assert mesh.healthy
                time.sleep(0.01)
            print([name for name, _ in look(mesh, "after")])
    """
    assert hosts[0].run(*python(text), timeout=90).splitlines()[-1] == "['host0', 'host1']"


def test_a_killed_script_frees_its_nodes_and_one_that_ends_finishes_its_work(hosts, tmp_path):
    start = "mesh = regent.proc_mesh(dp=2, device='cpu', launcher='ray')\n"
    killed = hosts[0].start(*python(start + "os.kill(os.getpid(), signal.SIGKILL)"))
    assert killed.wait(90) == -9
    assert left_behind(hosts, *OURS) == {}
    work = f"mesh.spawn('late', Probe).write_late.broadcast({str(tmp_path / 'done')!r})"
    hosts[0].run(*python(start + work), timeout=90)  # It needs all that the first had reserved.
    assert (tmp_path / "done").exists()


def test_an_address_with_no_cluster_is_an_error(hosts):
    text = """
        for address in ("host0:1", None):
            try:
                regent.proc_mesh(dp=2, launcher=regent.launchers.Ray(address=address))
            except ConnectionError as error:
                print(error)
    """
    output = hosts[2].run(*python(text), env={"RAY_ADDRESS": "host2:6379"}, timeout=60)
    assert "no running Ray cluster at 'host0:1'" in output
    assert "no running Ray cluster at 'host2:6379'" in output


def test_a_dead_nodes_workers_move_to_another(hosts):
    """It comes last, because it changes the cluster."""
    text = """
        with (
            regent.proc_mesh(dp=2, device="cpu", launcher="ray") as mesh,
            regent.supervise(lambda failure: True),
        ):
            probes = mesh.spawn("first", Probe)
            print("started", flush=True)
            input()
            try:
                while True:
                    probes.look.call().get()
            except regent.RegentError:
                print([name for name, _ in look(mesh.repair(), "repaired")])
    """
    script = hosts[0].start(*python(text), stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert "started\n" in script.stdout
    start_node(hosts[2])
    for pid in hosts[1].pids():
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    assert "['host0', 'host2']" in script.communicate("\n", timeout=90)[0]
