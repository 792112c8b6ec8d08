"""How the debugger reads a stdin that is no terminal."""

import io
import os

import pytest

from regent._actors.debugger import terminal
from regent._actors.debugger.terminal import NoInput, Terminal


@pytest.fixture
def keyboard(monkeypatch):
    reading, writing = os.pipe()
    with open(reading) as stdin, open(writing, "wb", buffering=0) as keys:
        monkeypatch.setattr("sys.stdin", stdin)
        yield keys


def test_it_takes_one_line_and_leaves_the_rest_to_the_script(keyboard):
    keyboard.write(b"continue\nthe script's\n")
    assert Terminal().read("> ") == "continue"
    assert input() == "the script's"


def test_a_silent_pipe_is_waited_for_only_once(keyboard, monkeypatch):
    reader = Terminal()
    assert reader.read("> ") is None
    monkeypatch.setattr(terminal, "SILENCE_SECONDS", -1)
    with pytest.raises(NoInput, match="was silent"):
        reader.read("> ")
    with pytest.raises(NoInput, match="still silent"):
        reader.check()


@pytest.mark.parametrize("stdin", [None, io.StringIO()])
def test_a_missing_or_captured_stdin_is_refused(stdin, monkeypatch):
    monkeypatch.setattr("sys.stdin", stdin)
    with pytest.raises(NoInput, match="closed or captured"):
        Terminal().check()
