"""``regent simulate`` and ``regent calibrate``"""

import sys

import pytest

from regent._cli.main import main
from regent._simulator import hardware
from regent._simulator.calibration import fitting

SCRIPT = """
import sys, torch, regent

with regent.proc_mesh(dp=int(sys.argv[1]), device="cuda") as mesh:
    model = regent.parallelize(torch.nn.Linear(8, 8, device="cuda").to("cuda:0").cuda(), mesh)
    optimizer = torch.optim.SGD(model.parameters())
    while True:
        x = regent.distribute(torch.ones(32, 8).cuda(), mesh, dp=regent.S(0)).cuda()
        with torch.autocast("cuda", torch.bfloat16):
            y = model(x)
        y.sum().backward()
        torch.cuda.synchronize()
        print(y.dtype)
        try:
            optimizer.step()
        except Exception:
            pass
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", sys.argv[:])
    monkeypatch.setattr(sys, "path", sys.path[:])
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "empty.py").write_text("raise SystemExit")
    return tmp_path


def regent(line):
    return main(line.split())


def test_an_endless_cuda_script_is_stopped_reported_and_replayed(folder, capsys):
    assert regent("simulate --steps 2 --hardware a100 --history h --html p train.py 16") == 0
    *printed, report = capsys.readouterr().out.split("\n", 2)
    assert printed == ["torch.bfloat16"] * 2
    assert "16 x A100" in report and "the last of 2" in report and "train.py:11" in report
    assert regent("simulate --replay h --hardware a100 --trace t") == 0
    assert capsys.readouterr().out == report
    assert (folder / "p").stat().st_size and (folder / "t").stat().st_size


def test_a_script_with_its_own_simulator_is_reported(folder, capsys):
    source = "import regent\nwith regent.Simulator(hardware='a100'): regent.proc_mesh(k=3).rank()"
    (folder / "own.py").write_text(source)
    assert regent("simulate --html page own.py") == 0
    printed = capsys.readouterr()
    assert "3 x A100" in printed.out and "its own Simulator" in printed.err
    assert (folder / "page").stat().st_size


def test_a_failed_assertion_says_that_reads_are_zero(folder):
    (folder / "checks.py").write_text("import regent\nassert regent.proc_mesh(k=1).rank().item()")
    with pytest.raises(AssertionError, match="reads is zero"):
        regent("simulate checks.py")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("simulate", "either a script or --replay"),
        ("simulate --replay h train.py", "either a script or --replay"),
        ("simulate --replay h --steps 2", "--steps needs a script"),
        ("simulate --replay train.py", "not a command history"),
        ("simulate missing.py", "no script missing.py"),
        ("simulate --hardware b200 train.py", "no hardware profile 'b200'"),
        ("simulate --html no/page train.py", "there is no folder"),
        ("simulate --trace train.py train.py", "would overwrite train.py"),
        ("simulate empty.py", "started no mesh"),
        ("calibrate -o train.py", "train.py exists"),
    ],
)
def test_a_bad_command_gets_one_line(line, message, capsys):
    assert regent(line) == 1
    (error,) = capsys.readouterr().err.splitlines()
    assert message in error


def test_a_link_to_nothing_is_refused_before_the_work(folder, capsys):
    (folder / "link").symlink_to("nowhere/profile.toml")
    assert regent("calibrate -o link") == 1
    assert "link to nothing" in capsys.readouterr().err


def test_calibrate_writes_a_profile_that_loads(monkeypatch, capsys):
    measured = hardware.load("a100")
    monkeypatch.setattr(fitting, "calibrate", lambda: measured)
    assert (regent("calibrate"), capsys.readouterr().out) == (0, measured.to_toml())
    assert regent("calibrate -o here.toml") == regent("calibrate --force -o here.toml") == 0
    assert hardware.load("here.toml") == measured
