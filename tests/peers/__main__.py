"""Run random typed programs under both checkers. Where they differ, Regent has to be right.

The programs are those of `make sweep-types`, which shows that what Regent accepts is right. A step
that only Regent refuses is run unchecked, and has to go wrong or have one of the `REASONS`. This
runs in the peers' environment:

    PYTHONPATH=src .venv-peers/bin/python -m tests.peers --only local --count 1 --seed 7 --show
"""

import argparse
import collections
import gc
import logging
import re
import sys
import warnings
from unittest import mock

import torch

from regent._spmd.checker import composite_ops, dispatch_mode
from regent._typecheck import local
from tests.peers import names
from tests.peers.peer import opened_peer
from tests.peers.reasons import REASONS
from tests.sweeps import meanings, ranks, types
from tests.sweeps.global_programs import GlobalProgram
from tests.sweeps.local_programs import LocalProgram
from tests.sweeps.programs import ILLEGAL

PARTS = {"local": (LocalProgram, 2500), "global": (GlobalProgram, 2000)}
SHOWN_WRONG = "only Regent refuses, and it goes wrong"
NEEDLESS = "spmd_types accepts it, and it is right."


def compare(kind, setting, peer, seed):
    """The outcome of each step, and the program with a note on each difference."""
    program, outcome = types.judge(kind, setting, seed)
    if outcome in ("wrong", "void"):
        return [outcome] * (outcome == "wrong"), str(program)
    outcomes, notes = [], []
    for attempt, layouts in peer.verdicts(program):
        if (layouts is None) == bool(attempt.error):
            outcomes.append("both refuse" if attempt.error else "both accept")
        elif attempt.error:
            outcome, note = judge_refusal(program, attempt, layouts)
            outcomes.append(outcome)
            notes.append(f"{outcome}: {attempt.message} {note}")
        else:
            outcomes.append("only Regent accepts, and it is right")
    return outcomes, "\n".join([str(program), *notes])


def judge_refusal(program, attempt, layouts):
    try:
        objections = program.objections(attempt, layouts)
    except meanings.Undefined:
        return "only Regent refuses, and rounding decides it", ""
    except RuntimeError as failure:
        if not ILLEGAL.search(str(failure)):
            raise
        objections = []  # Autograd will not differentiate it, so it needs a reason.
    if objections:
        return SHOWN_WRONG, objections[0]
    for reason in REASONS:
        if re.search(reason.refusal, attempt.message):
            return f"only Regent refuses, as in {reason.__name__}", ""
    return "wrong", NEEDLESS


def check_the_comparison(setting, peer):
    """That each reason is real, and that a needless refusal would be noticed."""
    for reason in REASONS:
        outcomes, text = compare(reason, setting, peer, 0)
        assert outcomes == ["both accept"] * (len(outcomes) - 1) + [SHOWN_WRONG], text
        assert re.search(reason.refusal, text), text
    with (
        mock.patch.object(local, "_passes_sums", return_value=False),
        mock.patch.object(dispatch_mode, "_cache", {}),
        mock.patch.object(composite_ops, "_traced", {}),
    ):
        for kind, _ in PARTS.values():
            assert any(NEEDLESS in compare(kind, setting, peer, seed)[1] for seed in range(200))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", choices=PARTS, action="append", help="these parts, and not all")
    parser.add_argument("--count", type=int, help="programs in each part")
    parser.add_argument("--seed", type=int, default=0, help="that of the first program")
    parser.add_argument("--show", action="store_true", help="print the right programs too")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)  # spmd_types logs the shape errors that it then raises.
    gc.freeze()
    failed = bool(missing := list(names.unexplained()))
    print(f"Public names and arguments that are neither offered nor listed: {missing}")
    with ranks.plain() as setting, opened_peer(setting) as peer:
        check_the_comparison(setting, peer)
        for part in options.only or PARTS:
            (kind, count), counts = PARTS[part], collections.Counter()
            seeds = range(options.seed, options.seed + (options.count or count))
            for seed in seeds:
                outcomes, text = compare(kind, setting, peer, seed)
                counts.update(outcomes)
                if "wrong" in outcomes or options.show:
                    print(f"{'WRONG ' * ('wrong' in outcomes)}{part} {seed}:\n{text}\n")
            print(f"{part}: {counts['wrong']} wrong in {len(seeds)} programs. Their steps:")
            print(*[f"{n:6} {outcome}" for outcome, n in sorted(counts.items())], sep="\n")
            # If spmd_types refused everything, say for a change in its API, nothing would be wrong.
            failed |= counts["wrong"] > 0 or counts["both accept"] < counts.total() / 2
    sys.exit(failed)


if __name__ == "__main__":
    main()
