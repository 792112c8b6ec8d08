"""The manual's examples run and print what it says, and its links and commands exist."""

import contextlib
import importlib
import os
import re
import shlex
import sys
from unittest import mock

import pytest

import make_reference as reference
import regent
from regent._cli.main import make_parser
from tests.launch.support import own_notices
from tests.markdown import ROOT, examples

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
#: A page's examples, in order, make one program. The README's downloads a model, so
#: `test_install.py` runs it.
PROGRAMS = [page for page in PAGES[1:] if examples(page)]


def name(page):
    return str(page.relative_to(ROOT))


def run(page, capsys):
    """Execute the examples of `page`, check what they print, and return their globals."""
    scope = {"__name__": "__main__"}
    try:
        for line, code, output in examples(page):
            exec(compile("\n" * (line - 1) + code, str(page), "exec"), scope)
            assert capsys.readouterr().out == output, f"{name(page)}:{line}"
    finally:
        if isinstance(scope.get("mesh"), regent.Mesh):
            scope["mesh"].close()
    return scope


@pytest.mark.parametrize("page", PROGRAMS, ids=name)
@pytest.mark.usefixtures("grid")  # While it is open, a page's own mesh takes only a fork.
def test_examples_print_what_the_page_says(page, capsys):
    with own_notices():
        run(page, capsys)


def test_the_tutorial_runs_unchanged_on_agents_that_the_ssh_launcher_starts(
    tmp_path, monkeypatch, capsys
):
    ssh = tmp_path / "ssh"  # Drops the host and the word "regent", and runs the rest here.
    ssh.write_text(f'#!/bin/sh\nshift 2\nexec {shlex.quote(sys.executable)} -m regent "$@"\n')
    ssh.chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    with contextlib.closing(run(DOCS / "clusters.md", capsys)["Ssh"](["127.0.0.1"] * 2)) as hosts:
        key = tmp_path / "key"
        key.touch(0o600)
        key.write_bytes(hosts.key)
        monkeypatch.setenv("REGENT_KEY_FILE", str(key))
        monkeypatch.setenv("REGENT_LAUNCHER", ",".join(hosts.start()))
        addresses = regent.launchers.Addresses
        with mock.patch.object(
            addresses, "start", autospec=True, side_effect=addresses.start
        ) as spy:
            run(DOCS / "tutorial.md", capsys)
    assert spy.called


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_no_block_escapes_the_tests(page):
    fences = re.findall(r"^([ >]*(?:```|~~~).*)", page.read_text(encoding="utf-8"), re.M)
    languages = ("python", "text", "sh", "console", "toml", "yaml")
    assert set(fences[::2]) <= {f"```{language}" for language in languages}
    assert fences.count("```python") == len(examples(page))


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_make_targets_and_regent_commands_exist(page):
    text = page.read_text(encoding="utf-8")
    shell = "".join(re.findall(r"^```sh\n(.*?)^```", text, re.M | re.S)).replace("\\\n", "")
    targets = re.findall(r"^([\w-]+):(?!=)", (ROOT / "Makefile").read_text(), re.M)
    named = re.findall(r"^make ([\w-]+)", shell, re.M) + re.findall(r"`make ([\w-]+)", text)
    assert set(named) <= set(targets)
    for command in re.findall(r"(?:^|-m )regent (.*)", shell, re.M):
        make_parser().parse_args(shlex.split(command, comments=True))  # Exits if it cannot.
    for path in re.findall(r"\bexamples/\w+\.py", text):
        assert (ROOT / path).exists(), path


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=name)
def test_every_file_of_examples_has_tests(example):
    tests = ROOT.glob(f"tests/*/test_{example.name}")
    assert any(f"\nimport {example.stem}\n" in test.read_text(encoding="utf-8") for test in tests)


def test_the_contents_have_a_row_for_every_page():
    text = (contents := DOCS / "README.md").read_text(encoding="utf-8")
    listed = {DOCS / path for path in re.findall(r"^\| \[.*?\]\((.*?)\)", text, re.M)}
    assert set(DOCS.rglob("*.md")) - listed == {contents}


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_no_row_is_cut_off_from_its_table(page):
    prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.S)
    tables = re.findall(r"(?:^\|.*\n)+", prose, re.M)
    assert [table for table in tables if not re.match(r".*\n\|[ :]*--", table)] == []


def test_each_line_of_the_parallelisms_is_one_that_the_page_checks():
    text = (page := DOCS / "parallelism.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| \[.*\| `(.*)` \| `(.*)` \|$", text, re.M)
    checked = re.findall(
        r'^with on\((.*)\):\n +check\(".*?", (.*)\)$', examples(page)[0].code, re.M
    )
    assert rows and rows == checked


def test_every_error_class_has_an_entry_and_every_entry_a_class():
    """A private class that derives from plain `Exception` is control flow, which no user sees."""
    classes = {
        name
        for _, name, value in reference.public_names()
        if isinstance(value, type) and issubclass(value, BaseException)
    }
    for path in (ROOT / "src").rglob("*.py"):
        source = path.read_text(encoding="utf-8")
        classes.update(re.findall(r"^class ([A-Z]\w*)\(.*(?:Error|Warning)\b", source, re.M))
    text = (DOCS / "errors.md").read_text(encoding="utf-8")
    entries = re.findall(r"^\| `([\w.]*?)([A-Z]\w+)` \| .+ \| .+ \|$", text, re.M)
    assert {name for _, name in entries} == classes
    for module, name in entries:
        if module:
            assert hasattr(importlib.import_module(f"regent.{module[:-1]}"), name)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_to_a_file_and_a_heading(page):
    prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
