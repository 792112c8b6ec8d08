"""A job's named meshes, with agents on loopback addresses. tests/cluster has a real Slurm."""

import os

import psutil
import pytest

import regent
from regent._cli.main import main
from regent._launch import keys
from regent._launch.launchers.slurm import commands, records
from regent._launch.spawn import AgentProcess
from tests.actors.cast import Counter
from tests.launch.support import everywhere


@pytest.fixture(scope="module")
def agents(tmp_path_factory):
    """The process ids of the trainer's two, and of the generator's one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        patch.setattr(commands, "status", lambda *_: commands.JobStatus("RUNNING"))
        (folder := records.folder_of("rl")).mkdir(parents=True)
        key = keys.read_key(keys.write_key(folder / "key"))
        started = [AgentProcess(key, "127.0.0.1:0") for _ in range(3)]
        for index, agent in enumerate(started):
            records.publish(folder, index, agent.address)
        meshes = [("trainer", "1", 2, "gpu"), ("generator", "2", 1, None)]
        records.JobRecord("rl", [records.MeshRecord(*mesh) for mesh in meshes]).save()
        yield [agent._process.pid for agent in started]
        for agent in started:
            agent.close()


def agents_of(mesh):
    return [psutil.Process(pid).parent().ppid() for pid in mesh.pids]


def test_each_mesh_has_its_own_hosts_and_they_reach_each_other(agents):
    generator = regent.launchers.Job("rl").mesh("generator")
    with (
        regent.proc_mesh(dp=2, device="cpu", launcher=generator) as generators,
        regent.proc_mesh(dp=2, device="cpu", launcher="job:rl/trainer") as trainers,
    ):
        assert agents_of(trainers) == agents[:2] and agents_of(generators) == [agents[2]] * 2
        assert everywhere(trainers.rank("dp").to_mesh(generators)) == [0, 1]

        class Asker(regent.Actor):
            @regent.endpoint
            def ask(self, other):
                return other.ids().result().values()

        counters = generators.spawn("counter", Counter)
        asked = trainers.spawn("asker", Asker).ask.choose(counters)
        assert asked.result() == counters.ids().result().values()


def test_a_mesh_is_sized_by_and_grows_onto_its_own_hosts_only(agents):
    with pytest.raises(ValueError, match="2 hosts were asked for, and the launcher has 1"):
        regent.proc_mesh(hosts=2, launcher="job:rl/generator")
    with regent.proc_mesh(hosts=1, device="cpu", launcher="job:rl/trainer") as mesh:
        grown = mesh.grow(hosts=2)
        assert sorted(agents_of(grown)) == sorted(agents[:2])
        with pytest.raises(ConnectionError, match="none to spare"):
            grown.grow(hosts=3)


@pytest.mark.parametrize(
    ("launcher", "problem"),
    [("job:rl", "several meshes"), ("job:rl/judge", "no mesh 'judge'"), ("job:rl/", "no mesh ''")],
)
def test_the_mesh_has_to_be_one_of_the_job_s(agents, launcher, problem):
    with pytest.raises(ValueError, match=f"{problem}. Choose one of 'trainer', 'generator'"):
        regent.proc_mesh(dp=1, launcher=launcher)


def test_describe_lists_each_mesh_with_its_agents(agents, capsys):
    assert main(["job", "describe", "rl"]) == 0
    trainer, generator = capsys.readouterr().out.split("rl/generator: running, Slurm job 2")
    assert trainer.startswith("rl/trainer: running, Slurm job 1, 2 hosts in gpu")
    assert [text.count(f"{os.uname().nodename} at ") for text in (trainer, generator)] == [2, 1]
