"""Time the deep step and a small GPT-2 beside plain PyTorch. Times are printed, never asserted."""

import argparse

import pytest

from benchmarks import report
from benchmarks.contestants import Field
from benchmarks.sections import SECTIONS


@pytest.mark.timeout(900)
@pytest.mark.usefixtures("start")
def test_timed_steps_have_the_losses_of_plain_pytorch(capsys):
    pytest.importorskip("transformers")
    options = argparse.Namespace(device="cuda", rounds=5, scale=1, model=None)
    with capsys.disabled(), Field() as field:
        print()
        SECTIONS["cuda"](field, options)
    assert report.record["races"]
    failures = report.record["failures"]
    assert not failures, "\n".join("{contestant}: {reason}\n{log}".format(**f) for f in failures)
