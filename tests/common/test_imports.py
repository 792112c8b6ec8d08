"""A patch waits for the module that it changes."""

import importlib
import sys

from regent._common.imports import when_imported


def test_actions_follow_the_import_and_do_not_cause_it(tmp_path, monkeypatch):
    (tmp_path / "watched_module.py").write_text("value = 7")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", sys.meta_path[:])
    seen = []

    when_imported("watched_module", lambda module: seen.append(module.value))
    when_imported("watched_module", lambda module: seen.append(module.value + 1))
    assert not seen and "watched_module" not in sys.modules
    importlib.import_module("watched_module")
    when_imported("watched_module", lambda module: seen.append(-module.value))
    assert seen == [7, 8, -7]
