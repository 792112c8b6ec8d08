"""Compare PyTorch's OpInfo entries on remote tensors with plain eager.

python -m tests.sweeps.opinfo [--samples N] [--seed N] [GLOB ...]
"""

from __future__ import annotations

import argparse
import collections
import fnmatch
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db

import regent
from tests.sweeps.cases import copy_with_layout
from tests.sweeps.compare import Outcome, Subject, Verdict, judge

REQUIRED_SHARE = 0.95


def entries(globs: Sequence[str] = ("*",)) -> list[Any]:
    return [
        entry
        for entry in op_db
        if torch.float32 in entry.supported_dtypes("cpu")
        and any(fnmatch.fnmatchcase(entry.full_name, glob) for glob in globs)
    ]


def per_rank(mesh: regent.Mesh) -> Subject:
    """Tensors that every rank of `mesh` holds whole."""
    return Subject(mesh.activate, copy_with_layout, regent.inspect)


def judge_on_new_mesh(entry: Any, cap: int, seed: int = 0) -> Verdict:
    """A new mesh has no plans, and nothing that an earlier entry spoiled."""
    mesh = regent.local_proc_mesh(dp=1)
    verdict = judge(entry, per_rank(mesh), cap, seed)
    try:
        mesh.close()
    except regent.RemoteError as unfetched:
        if verdict.outcome is Outcome.PASS:
            return Verdict(Outcome.REFUSED, verdict.cases, str(unfetched))
    return verdict


def summarise(verdicts, verbose):
    """Print the verdicts as they come. Returns a line of totals, and whether they are enough."""
    tally: collections.Counter[Outcome] = collections.Counter()
    cases = 0
    for entry, verdict in verdicts:
        tally[verdict.outcome] += 1
        cases += verdict.cases
        if verbose or verdict.outcome is not Outcome.PASS:
            reason = " ".join(verdict.reason.split())
            print(f"{verdict.outcome.value:12}{entry.full_name}  {reason}", flush=True)
    total = tally.total() - tally[Outcome.SKIPPED]
    if not total:
        sys.exit("no entry ran: check the names and --samples")
    share = tally[Outcome.PASS] / total
    summary = (
        f"{tally[Outcome.PASS]} of {total} entries pass ({share:.1%}) over {cases} cases; "
        f"{tally[Outcome.REFUSED]} refused, {tally[Outcome.WRONG]} wrong."
    )
    return summary, not tally[Outcome.WRONG] and share >= REQUIRED_SHARE


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="Compare OpInfo entries with plain eager.")
    parser.add_argument("globs", nargs="*", default=["*"], help="entry names, as in 'linalg.*'")
    parser.add_argument("--samples", type=int, default=4, help="the most samples of one entry")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="list the passing entries too")
    options = parser.parse_args(argv)

    verdicts = (
        (entry, judge_on_new_mesh(entry, options.samples, options.seed))
        for entry in entries(options.globs)
    )
    summary, passed = summarise(verdicts, options.verbose)
    print(summary)
    return int(not passed)


if __name__ == "__main__":
    torch.set_num_threads(1)  # The samples are small, and the workers are threads already.
    sys.exit(main())
