"""What is said to Slurm, with stand-ins for its commands. tests/cluster has the real ones."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from regent._cli.main import main
from regent._launch import keys
from regent._launch.launchers.slurm import commands, records
from regent.launchers import Job, Slurm

AWKWARD = "a b'c\"d $(touch run) `touch run` $nl %j\n#SBATCH --hold\r\nEND\n\udcffé"


@pytest.fixture(autouse=True)
def fake(tmp_path, monkeypatch):
    """Defines a command. The path has no other, so a real Slurm is out of reach."""
    (folder := tmp_path / "bin").mkdir()
    for tool in ("sh", "cat", "touch"):
        (folder / tool).symlink_to(shutil.which(tool))
    for name, value in {"PATH": folder, "HOME": tmp_path}.items():
        monkeypatch.setenv(name, str(value))
    for name in ("SLURM_JOB_ID", "REGENT_LAUNCHER", "REGENT_HOSTS", "REGENT_PROGRAM"):
        monkeypatch.setenv(name, "")
    monkeypatch.chdir(tmp_path)

    def define(name, body):
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o700)

    return define


@pytest.fixture
def lab():
    return shutil.copytree(
        Path(__file__).parent / "fixtures/job-format-1", records.folder_of("lab")
    )


@pytest.fixture
def rl():
    return shutil.copytree(Path(__file__).parent / "fixtures/job-format-2", records.folder_of("rl"))


def test_text_stays_text_in_a_job_and_in_its_dry_run(fake):
    fake("sbatch", 'printf "%s\\0" "$@" >flags; cat >script; sh script >said; echo "7;cluster"')
    words = [AWKWARD, "", "\n", "\\", "*"]
    request = commands.Resources(AWKWARD, gpus=2, time=5)
    command = ["sh", "-c", 'printf "%s\\0" "$@"', "sh", *words]
    job = commands.BatchScript(AWKWARD, 2, request, command, Path("/100%j"))
    for submit in (job.submit, lambda: subprocess.run(["sh", "-c", str(job)], check=True)):
        submit()
        flags, said = (os.fsdecode(Path(n).read_bytes()).split("\0") for n in ("flags", "said"))
        assert said[:-1] == words
        assert {f"--partition={AWKWARD}", f"--job-name={AWKWARD}", "--output=/100%%j"} < set(flags)
        assert {"--nodes=2", "--gpus-per-node=2", "--time=5", "--exclusive"} < set(flags)
        assert b"\n#" not in Path("script").read_bytes()
        Path("said").unlink()
    assert not Path("run").exists()


def test_a_dry_run_submits_and_keeps_nothing(capsys):
    Path("train.py").write_text("raise SystemExit('ran')")
    assert not main(["run", "--launcher=slurm", "--hosts=3", "--dry-run", "train.py", "--wait"])
    assert not main(["job", "create", "a:1", "b:2:gpu", "--dry-run", "--slurm=-c4"])
    output = capsys.readouterr().out
    assert "--nodes=3 --exclusive --mem=0" in output and "train.py --wait\n" in output
    assert "--nodes=2 --partition=gpu -c4" in output
    assert not Path(".regent").exists()


def test_inside_an_allocation_the_script_just_runs(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    Path("train.py").write_text("print('ran')")
    command = [sys.executable, "-m", "regent", "run", "--launcher=slurm", "train.py"]
    assert subprocess.check_output(command, text=True) == "ran\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["job", "create", "a"], "NAME:HOSTS"),
        (["job", "create", "a:0"], "NAME:HOSTS"),
        (["job", "create", "../a:1"], "suit a folder"),
        (["job", "kill", ".."], "suit a folder"),
        (["job", "create", "a:1", "a:2"], "listed twice"),
        (["job", "create", "a:1"], "sbatch is not on the PATH"),
        (["job", "create", "a:1", "--slurm=lab"], "one word"),
        (["job", "create", "a", "--mesh=b"], "a mesh is NAME:HOSTS"),
        (["job", "create", "a", "--mesh=b/c:1"], "a mesh's name must suit a folder"),
        (["job", "create", "a", "--mesh=b:1", "--mesh=b:2"], "the mesh 'b' is listed twice"),
        (["job", "create", "a:1", "--mesh=b:1"], "only a name of its own"),
        (["job", "create", "a", "b", "--mesh=c:1"], "--mesh describes one job"),
        (["job", "create", "a:1", "--program="], "is not a command"),
        (["job", "create", "a:1", "--program=sh 'x"], "No closing quotation"),
        (["run", "--launcher=slurm", "--program=-x", __file__], "is not a command"),
        (
            ["run", "--launcher=job:a", "--program=python", __file__],
            "needs --launcher slurm or ray",
        ),
        (["job", "stop", "a"], "there is no job 'a'"),
        (["run", "--launcher=", __file__], "--launcher is empty"),
        (["run", "--wait", __file__], "--wait needs --launcher slurm"),
    ],
)
def test_bad_commands_are_refused(arguments, message, capsys):
    assert main(arguments) == 1
    assert message in capsys.readouterr().err
    assert not records.names()


def test_srun_s_failure_is_passed_on(fake):
    with pytest.raises(FileNotFoundError, match="srun is not on the PATH"):
        Slurm().start()
    fake("srun", "echo 'srun: error: no such thing' >&2; exit 1")
    with pytest.raises(ConnectionError, match="srun: error: no such thing"):
        Slurm().start()
    fake("srun", "echo 'regent-agent ended'; cat >/dev/null; echo 'No module named zmq'")
    with pytest.raises(ConnectionError, match="No module named zmq"):
        Slurm().start()


@pytest.mark.parametrize(
    ("rows", "flags"),
    [
        (["gpu:h100:8(IDX:0-7)", "nic:2,gpu:a:2(IDX:0,3),gpu:2080:4(IDX:4-7)"], ["=6"]),
        (["gpu:4(IDX:0-3)", ""], []),
        (["gpu_mem:4"], []),
    ],
)
def test_a_step_asks_for_as_many_gpus_as_every_node_has(fake, rows, flags):
    report = "".join(f"     Nodes=n{i} CPU_IDs=0-3 Mem=1 GRES={r}\n" for i, r in enumerate(rows))
    fake("scontrol", f"echo '{report}'")
    asked = commands.Resources().step_flags("7")[3:]
    assert asked == [f"--gpus-per-node{flag}" for flag in flags]


def test_no_option_of_the_script_s_own_task_is_inherited(monkeypatch):
    names = "TRES_PER_TASK CPUS_PER_TASK GPUS_PER_TASK NTASKS_PER_GPU GPU_BIND TRES_BIND GPUS"
    for name in [*names.split(), "JOB_ID", "ACCOUNT"]:
        monkeypatch.setenv(f"SLURM_{name}", "1")
    assert {"SLURM_JOB_ID", "SLURM_ACCOUNT"} <= commands.environment().keys()
    assert not {f"SLURM_{name}" for name in names.split()} & commands.environment().keys()


def test_a_record_of_format_1_opens_as_a_job_of_one_mesh(lab, fake, capsys):
    before, mesh = (lab / "job.json").read_bytes(), records.MeshRecord("lab", "4242", 2, "gpu")
    record = records.load("lab")
    assert record == records.JobRecord("lab", [mesh], program=())
    assert record.addresses(mesh) == ["127.0.0.1:40001", "127.0.0.1:40002"]
    keys.write_key(lab / "key")
    fake("squeue", "echo 'PENDING|None|regent-lab'")
    assert main(["job", "describe", "lab"]) == 0
    shown = f"lab: pending, Slurm job 4242, 2 hosts in gpu\n  log: {lab}/log\n"
    assert capsys.readouterr().out == shown
    assert (lab / "job.json").read_bytes() == before
    record.save()
    assert json.loads((lab / "job.json").read_text())["format"] == 2
    assert records.load("lab") == record


def test_a_record_of_format_2_opens_and_is_what_is_written(rl):
    before, record = (rl / "job.json").read_bytes(), records.load("rl")
    assert record.program == ("apptainer", "exec", "my image.sif", "python")
    assert record.addresses(record.meshes[1]) == ["127.0.0.1:40003"]
    assert Job("rl").meshes == {"trainer": 2, "generator": 1}
    record.save()
    assert (rl / "job.json").read_bytes() == before


def test_a_job_s_meshes_are_submitted_each_to_its_partition_and_killed_together(fake):
    fake(
        "sbatch",
        'cat >/dev/null; echo "$@" >>submitted; [ -e once ] && echo 8 || echo 7; touch once',
    )
    job = Job.create("rl", ["a:2:gpu", "b:1"], partition="cpu", program=[Path("/py")], wait=False)
    first, second = Path("submitted").read_text().splitlines()
    assert "--nodes=2 --partition=gpu" in first and "--job-name=regent-rl/a" in first
    assert "--nodes=1 --partition=cpu" in second and second.endswith("/rl/log-b")
    assert job.mesh("b") == "job:rl/b" and records.load("rl").program == ("/py",)

    fake(
        "squeue",
        'case "$*" in *=7*) echo "TIMEOUT|None|regent-rl/a";; '
        '*) echo "RUNNING|None|regent-rl/b";; esac',
    )
    with pytest.raises(ConnectionError, match="the mesh 'a' of the job 'rl' is over: timeout"):
        job.start()
    with pytest.raises(FileExistsError, match="Slurm's job 8"):
        Job.create("rl:1")
    fake("scancel", 'echo "$@" >cancelled')
    job.kill()
    assert Path("cancelled").read_text() == "8\n" and not records.names()


def test_a_mesh_that_is_refused_takes_the_others_with_it(fake):
    fake(
        "sbatch",
        "cat >/dev/null; [ -e once ] && echo 'no such partition' >&2 && exit 1; touch once; echo 7",
    )
    fake("scancel", 'echo "$@" >cancelled')
    with pytest.raises(RuntimeError, match="no such partition"):
        Job.create("rl", ["a:1", "b:1:none"])
    assert Path("cancelled").read_text() == "7\n" and not records.names()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Job.create("a", "b:1"), TypeError, "meshes must be a list"),
        (lambda: Job.create("a", [2]), TypeError, "a mesh is NAME:HOSTS"),
        (lambda: Job.create("a"), ValueError, "a job is NAME:HOSTS"),
        (lambda: Job.create("a:1", program=3), TypeError, "program must be a command"),
        (lambda: Slurm(program=["sh", None]), TypeError, "program must be a command"),
        (lambda: Slurm(program=["sh", "\0"]), ValueError, "is not a command"),
        (lambda: Job("rl").mesh("b"), ValueError, "no mesh 'b'. Choose one of 'trainer', 'gen"),
        (lambda: Job("rl", hosts=1), ValueError, "several meshes"),
    ],
)
def test_bad_arguments_are_refused(rl, call, error, message):
    with pytest.raises(error, match=message):
        call()
    assert records.names() == ["rl"]


def test_a_program_s_words_stay_text_under_srun(fake):
    fake("srun", 'while [ "$1" != sh ]; do shift; done; [ $# = 3 ] && exec "$@"')
    fake("wrapper", 'printf "%s\\0" "$@" >said; echo "no image" >&2')
    words = [AWKWARD, ":", "", "*"]
    with pytest.raises(ConnectionError, match="no image\nA worker program has to run Python"):
        Slurm(program=shlex.join(["wrapper", *words]))._run([], b"key", None)
    assert os.fsdecode(Path("said").read_bytes()).split("\0")[:5] == [*words, "-P"]
    assert not Path("run").exists()


def test_a_submitted_script_is_given_the_program(capsys):
    assert not main(["run", "--launcher=slurm", "--program=box a python", "--dry-run", __file__])
    assert " '--program=box a python' " in capsys.readouterr().out


def test_a_newer_or_damaged_record_is_refused(lab):
    (lab / "job.json").write_text(json.dumps({"format": 3}))
    with pytest.raises(ValueError, match="has format 3, and this Regent reads 1 to 2"):
        Job("lab")
    for text in ("", "[]", '{"format": 1}', '{"format": 2, "meshes": [], "program": []}'):
        (lab / "job.json").write_text(text)
        with pytest.raises(ValueError, match="damaged"):
            Job("lab")


def test_a_job_that_is_not_running_says_why(lab, fake):
    for squeue, message in {
        "echo 'PENDING|Resources|regent-lab'": r"is pending \(Resources\)",
        "echo 'TIMEOUT|None|regent-lab'": "is over: timeout",
        "echo 'error: Invalid job id specified' >&2; exit 1": "is over: ended",
    }.items():
        fake("squeue", squeue)
        with pytest.raises(ConnectionError, match=message):
            Job("lab").start()


def test_kill_spares_another_job_with_the_same_id_and_keeps_the_record_if_unsure(lab, fake):
    fake("scancel", "touch cancelled")
    fake("squeue", "echo 'Unable to contact slurm controller' >&2; exit 1")
    assert main(["job", "kill", "lab"]) == 1 and lab.exists()
    fake("squeue", "echo 'RUNNING|None|another'")
    assert main(["job", "kill", "lab"]) == 0 and not lab.exists()
    assert not Path("cancelled").exists()


def test_the_launchers_import_no_torch():
    check = "import sys, regent.launchers, regent._cli.main; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
