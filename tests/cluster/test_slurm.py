"""The Slurm launcher and reserved jobs, on a real Slurm of two nodes."""

import re
import shlex
import signal
import subprocess
import sys
from subprocess import PIPE

import psutil
import pytest

from tests.cluster.conftest import DEMO
from tests.cluster.network import ROOT
from tests.cluster.slurm import queue
from tests.launch.support import PATIENCE, ends

REGENT = (sys.executable, "-m", "regent")
AWKWARD = "a b'c\"d $(touch run) `touch run` %j\n#SBATCH --hold\n#PBS -h\r\né"

#: Runs each line of its input, and answers with a line: the value, or the error.
CONSOLE = """
import os, socket, sys, regent
from regent.launchers import Job, Slurm

class Where(regent.Actor):
    @regent.endpoint
    def host(self):
        return socket.gethostname()

    @regent.endpoint
    def variable(self, name):
        return os.environ.get(name)

def hosts(mesh):
    return mesh.spawn(os.urandom(4).hex(), Where).host.call().get().values()

def variable(mesh, name):
    return mesh.spawn(os.urandom(4).hex(), Where).variable.call(name).get().values()

def until_lost(mesh):
    for index in range(mesh.sizes["hosts"]):
        try:
            while True:
                hosts(mesh.slice(hosts=index))
        except regent.RegentError:
            pass

with regent.supervise(lambda failure: True):
    for line in sys.stdin:
        try:
            print(repr(eval(compile(line, "<input>", "eval"))), flush=True)
        except BaseException as error:
            print(repr(f"{type(error).__name__}: {error}"), flush=True)
"""


class Console:
    def __init__(self, host, *prefix):
        self.process = host.start(
            *prefix, sys.executable, "-c", CONSOLE, stdin=PIPE, stdout=PIPE, stderr=PIPE
        )

    def send(self, line):
        print(line, file=self.process.stdin, flush=True)

    def answer(self):
        return eval(self.process.stdout.readline() or pytest.fail(self.process.stderr.read()))

    def __call__(self, line):
        self.send(line)
        return self.answer()

    def close(self):
        _, errors = self.process.communicate(timeout=PATIENCE)
        assert self.process.returncode == 0, errors


def refusal(host, *arguments, **options):
    process = host.start(*REGENT, *arguments, stdout=PIPE, stderr=subprocess.STDOUT, **options)
    return process.communicate(timeout=PATIENCE)[0], process.returncode


def agent_of(pid):
    return psutil.Process(pid).parent().parent()


def test_the_demo_has_the_losses_of_one_host(login, one_host_demo):
    script, *args = DEMO
    run = ("run", "--launcher", "slurm", "--hosts", "2", "--wait", ROOT / script, *args)
    output = login.run(*REGENT, *run, cwd=login.network.home)
    assert re.search(r"Loss: \S+ at the start, \S+ at the end.*", one_host_demo, re.S)[0] in output
    job = re.match(r"Submitted Slurm job (\d+)", output)[1]
    for node in ("host1", "host2"):
        assert f"StepId={job}.0" in (login.network.home / f"slurm/slurmd-{node}.log").read_text()


@pytest.mark.parametrize("mark", ["", "\\"], ids=["percent", "backslash"])
def test_a_submitted_script_gets_its_text_and_gives_its_status(login, mark):
    (folder := login.network.home / (AWKWARD + mark + "x")).mkdir()
    (script := folder / f"{AWKWARD}.py").write_text(
        "import os, sys; print(ascii([os.getcwd(), *sys.argv[1:]])); sys.exit(3)"
    )
    args = [AWKWARD, ":", "", "--wait", "\\"]
    run = ("run", "--launcher=slurm", "--time=5", "--wait", script.name, *args)
    output, status = refusal(login, *run, cwd=folder)
    (log,) = set(folder.iterdir()) - {script}
    assert log.read_text() == ascii([str(folder), *args]) + "\n"
    assert log.name in output and log.read_text() in output
    assert status == 3


def test_killed_agents_are_replaced_and_a_killed_script_leaves_nothing(login):
    script = Console(login)
    script.send("(m := regent.proc_mesh(launcher=(s := Slurm(2, time=5)))).pids")
    first, second = script.answer()
    key = script("s.key.decode()")
    for host in login.network.hosts:
        for process in map(psutil.Process, host.pids()):
            assert key not in str([process.cmdline(), process.environ()])
    for host, worker in zip(login.network.hosts[1:], (first, second), strict=True):
        listening = host.run(
            "ss", "--no-header", "--listening", "--tcp", "--numeric", "--processes"
        )
        (own,) = (row for row in listening.splitlines() if f"pid={agent_of(worker).pid}," in row)
        assert own.split()[3].startswith(f"{host.ip}:")
        assert agent_of(worker).environ()["SLURM_CPUS_ON_NODE"] == "4"

    agent_of(second).kill()
    assert script("until_lost(m.slice(hosts=slice(1, 2)))") is None
    assert script("hosts(m := m.repair())") == ["host1", "host2"]
    pids = script("m.pids")
    assert pids[0] == first
    assert agent_of(pids[1]).environ()["SLURM_CPUS_ON_NODE"] == "4"

    for agent in [*map(agent_of, pids)]:
        agent.kill()
    assert script("until_lost(m)") is None
    assert script("hosts(m := m.repair())") == ["host1", "host2"]
    assert script("os.fork() or __import__('signal').pause()") > 0  # As a DataLoader's would.
    script.process.kill()


def test_inside_an_allocation_the_script_uses_its_nodes(login):
    script = Console(login, "salloc", "--nodes=2", "--ntasks=4")
    assert "allocation has 2" in script("regent.proc_mesh(launcher=Slurm(3))")
    assert script("hosts(regent.proc_mesh(launcher='slurm'))") == ["host1", "host2"]
    assert queue(login) == ["RUNNING"]
    script.close()


def given_to_agents(script, login, launcher):
    """The GPUs and the number of cores on each host, and the MiB of memory on both together."""
    script(f"(m := regent.proc_mesh(launcher={launcher}, device='cpu')).sizes")
    gpus, cores, jobs, steps = (
        script(f"variable(m, {name!r})")
        for name in ("CUDA_VISIBLE_DEVICES", "SLURM_CPUS_ON_NODE", "SLURM_JOB_ID", "SLURM_STEP_ID")
    )
    step = login.run("scontrol", "show", "step", f"{jobs[0]}.{steps[0]}")
    memory, unit = re.search(r"TRES=.*mem=([\d.]+)([MG])", step).groups()
    return gpus, cores, round(float(memory) * (1024 if unit == "G" else 1))


WHOLE_NODES = ["0,1,2,3"] * 2, ["4"] * 2, 16_000


@pytest.mark.parametrize(
    ("arguments", "given"),
    [
        ("", WHOLE_NODES),
        ("partition='other'", WHOLE_NODES),
        ("gpus=2, options=['--mem=1000']", (["0,1"] * 2, ["4"] * 2, 2000)),
    ],
    ids=["DefMemPerCPU", "DefMemPerNode", "sized"],
)
def test_whole_nodes_come_with_their_memory_and_gpus(login, arguments, given):
    script = Console(login)
    assert given_to_agents(script, login, f"Slurm(2, {arguments})") == given
    script.close()


def test_a_reserved_job_has_its_nodes_memory_and_gpus(login):
    # As when it is created from within another allocation.
    outer = {"SLURM_GPUS_PER_TASK": "1", "SRUN_CPUS_PER_TASK": "1"}
    login.run(*REGENT, "job", "create", "whole:2", "--wait", env=outer)
    script = Console(login)
    assert given_to_agents(script, login, "'job:whole'") == WHOLE_NODES
    script.close()
    login.run(*REGENT, "job", "kill", "whole")


@pytest.mark.parametrize(
    "request_",
    [
        "--ntasks-per-node=3 --gpus-per-task=1 --cpus-per-task=1",
        # Slurm 22.05 needs this to pass --cpus-per-task on, as other versions do by themselves.
        "--ntasks-per-node=3 --gres=gpu:3 env SRUN_CPUS_PER_TASK=1",
        "--gpus=6 --ntasks-per-node=3 --gpus-per-task=1 --mem-per-gpu=100",
    ],
    ids=["gpus", "cores", "total"],
)
def test_an_agent_gets_all_of_its_node_s_share_and_not_one_task_s(login, request_):
    script = Console(login, "salloc", "--nodes=2", *request_.split())
    assert given_to_agents(script, login, "'slurm'") == (["0,1,2"] * 2, ["3"] * 2, 600)
    agent_of(script("m.pids")[1]).kill()
    assert script("until_lost(m.slice(hosts=slice(1, 2)))") is None
    assert script("variable(m.repair(), 'CUDA_VISIBLE_DEVICES')") == ["0,1,2"] * 2
    script.close()


def test_slurm_s_refusals_are_passed_on(login):
    script = Console(login)
    assert "invalid partition" in script("regent.proc_mesh(launcher=Slurm(partition='none'))")
    assert "--nonsense" in script("regent.proc_mesh(launcher=Slurm(options=['--nonsense']))")
    script.close()
    output, status = refusal(login, "job", "create", "good:1", f"bad:1:{AWKWARD}")
    assert status == 1 and "invalid partition" in output
    assert login.run(*REGENT, "job", "describe") == "There are no jobs.\n"


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "kill"])
def test_a_wait_in_the_queue_is_announced_and_ends_with_the_script(login, ending):
    script = Console(login)
    script.send("regent.proc_mesh(launcher=Slurm(2, partition='closed'))")
    assert any("queued and waiting" in line for line in script.process.stderr)
    assert queue(login) == ["PENDING"]
    script.process.send_signal(ending)
    if ending == signal.SIGINT:
        assert script.answer().startswith("KeyboardInterrupt")
        assert not queue(login)
        script.close()


def test_a_job_outlives_its_scripts(login):
    def job(*arguments):
        return login.run(*REGENT, "job", *arguments)

    name, connect = AWKWARD, f"hosts(m := regent.proc_mesh(launcher={'job:' + AWKWARD!r}))"
    job("create", f"{name}:2:main", "--wait")
    assert re.search(r"running.*host1 at 10.77.0.2:.*host2 at 10.77.0.3:", job("describe"), re.S)
    assert "exists" in refusal(login, "job", "create", f"{name}:1")[0]
    first = Console(login)
    assert first(connect) == ["host1", "host2"]
    first.close()

    second = Console(login)
    assert second(connect) == ["host1", "host2"]
    assert job("describe", name).count("1 controllers, 1 workers") == 2
    for action in ("bounce", "stop", None):
        pids = second("m.pids")
        if action:
            job(action, name)
        else:
            for agent in [*map(agent_of, pids)]:
                agent.kill()
        assert all(map(ends, pids))
        assert second("until_lost(m)") is None
        assert second("hosts(m := m.repair())") == ["host1", "host2"]
    second.close()

    folder = login.network.home / ".regent/jobs" / name
    assert (folder / "key").read_text().strip() not in (folder / "log").read_text()
    assert folder.stat().st_mode & 0o077 == 0
    job("kill", name)
    assert not folder.exists()
    assert "there is no job" in refusal(login, "job", "describe", name)[0]


def container(login):
    """A worker program that prints a banner, and hides the jobs' folder and the script's path."""
    (wrapper := login.network.home / "the wrapper").write_text(
        '#!/bin/sh\necho "a banner"\nexport BOX="$1$2"\nshift 2\nexec unshare --mount sh -c '
        """'mkdir -p ~/.regent; mount -t tmpfs none ~/.regent && exec "$@"' sh "$@"\n"""
    )
    wrapper.chmod(0o700)
    return [str(wrapper), AWKWARD, ":", sys.executable]


def test_a_job_s_meshes_run_in_its_program_and_reach_each_other(login):
    script, meshes = Console(login), ["a:1:main", f"{AWKWARD}:1:other"]
    create = f"(job := Job.create('rl', {meshes!r}, program={container(login)!r})).meshes"
    assert script(create) == {"a": 1, AWKWARD: 1}
    first = script("hosts(a := regent.proc_mesh(launcher='job:rl/a'))")
    second = script(f"hosts(m := regent.proc_mesh(launcher=job.mesh({AWKWARD!r})))")
    assert sorted(first + second) == ["host1", "host2"]
    assert script("variable(a, 'BOX') + variable(m, 'BOX')") == [f"{AWKWARD}:"] * 2
    assert script("(a.rank('hosts') + 5).to_mesh(m).item()") == 5
    assert script("variable(m, 'SLURM_JOB_PARTITION')") == ["other"]

    agent_of(script("m.pids")[0]).kill()
    assert script("until_lost(m)") is None
    assert script("hosts(m := m.repair()) + variable(m, 'BOX')") == [*second, f"{AWKWARD}:"]
    assert login.run(*REGENT, "job", "describe", "rl").count("1 controllers, 1 workers") == 2
    assert script("a.close() or m.close() or job.kill()") is None
    script.close()
    assert not list(login.network.home.rglob("run"))


def test_a_submitted_script_s_workers_run_in_the_program(login):
    (script := login.network.home / "boxed.py").write_text(
        "import os, regent\n"
        "class Box(regent.Actor):\n"
        "    @regent.endpoint\n"
        "    def get(self): return os.environ['BOX']\n"
        "print(ascii(regent.proc_mesh().spawn('box', Box).get.call().get().values()))"
    )
    run = ("run", "--launcher=slurm", "--hosts=2", f"--program={shlex.join(container(login))}")
    output = login.run(*REGENT, *run, "--wait", script, cwd=login.network.home)
    assert ascii([f"{AWKWARD}:"] * 2) in output


def test_a_program_that_fails_says_why_and_leaves_nothing(login):
    script = Console(login)
    for call in ("regent.proc_mesh(launcher=Slurm(program={}))", "Job.create('a:1', program={})"):
        answer = script(call.format("'no-such-box python'"))
        assert "no-such-box" in answer and "A worker program has to run Python" in answer
    script.close()
    assert login.run(*REGENT, "job", "describe") == "There are no jobs.\n"


def test_a_pending_or_ended_job_says_so(login):
    slurm_id = re.search(r"job (\d+)", login.run(*REGENT, "job", "create", "late:1:closed"))[1]
    script = Console(login)
    assert "'late' is pending" in script("regent.proc_mesh(launcher=Job('late'))")
    login.run("scancel", slurm_id)
    assert "'late' is over: cancelled" in script("regent.proc_mesh(launcher=Job('late'))")
    script.close()
    login.run(*REGENT, "job", "create", "late:1:closed")
    login.run(*REGENT, "job", "kill", "late")


def test_the_doctor_tries_both_nodes(login):
    report = login.run(*REGENT, "doctor", "--launcher=slurm", "--hosts=2", "--time=5")
    assert "host1 reached host2" in report and "all-reduce over 2 ranks" in report


def test_a_failed_node_takes_no_other_with_it(login):
    script, update = Console(login), ("scontrol", "update", "nodename=host2")
    assert script("hosts(m := regent.proc_mesh(hosts=2, launcher='slurm'))") == ["host1", "host2"]
    login.run(*update, "state=down", "reason=test")
    try:
        assert script("until_lost(m.slice(hosts=slice(1, 2)))") is None
        assert "no other to take its place" in script("m.repair()")
        assert script("hosts(m.repair(shrink='hosts'))") == ["host1"]
        script.close()
    finally:
        login.run(*update, "state=resume")
