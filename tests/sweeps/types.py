"""Soundness of the SPMD types: a random program is refused, or computes what its types mean.

The parts are in `PARTS`. To see one program:

    python -m tests.sweeps.types --only global --count 1 --seed 7 --show
"""

import argparse
import collections
import concurrent.futures
import functools
import gc
import multiprocessing
import sys
import time
import traceback
import warnings

import torch

from tests.sweeps import meanings, ranks
from tests.sweeps.global_programs import GlobalProgram, UnevenProgram
from tests.sweeps.local_programs import LocalProgram
from tests.sweeps.programs import Over

#: The programs, the tensors that they run on, and how many there are.
PARTS = {
    "local": (LocalProgram, ranks.plain, 40_000),
    "global": (GlobalProgram, ranks.plain, 20_000),
    "uneven": (UnevenProgram, ranks.plain, 8_000),
    "local-remote": (LocalProgram, ranks.remote, 1_500),
    "global-remote": (GlobalProgram, ranks.remote, 500),
}
#: Programs that a process takes at a time.
BATCH = 500


def judge(kind, setting, seed):
    """The program of this seed, and what became of it."""
    program = kind(setting, seed)
    try:
        with setting.program(seed, program.local, program.checked):
            program.write()
            claims = program.claims()
        program.faults += program.errors(program.steps, claims)
        program.settle_disputes()
    except (Over, meanings.Undefined):
        return program, "wrong" if program.faults else "void"
    except Exception:
        program.faults.append(traceback.format_exc(-4))
    return program, "wrong" if program.faults else "refused" if program.refusals else "accepted"


def sweep(kind, setting, seeds, show=False):
    """Counts the outcomes, and returns the wrong programs by seed."""
    counts, wrong = collections.Counter(), {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for seed in seeds:
            program, outcome = judge(kind, setting, seed)
            counts[outcome] += 1
            counts[f"{outcome} with gradients"] += outcome != "void" and bool(program.backwards)
            counts["steps run"] += len(program.steps)
            counts["steps refused"] += program.refusals
            if outcome == "wrong":
                wrong[seed] = str(program)
            elif show:
                print(f"{outcome}:\n{program}\n")
    return +counts, wrong


def _batch(part, show, seeds):
    kind, opened, _ = PARTS[part]
    torch.set_num_threads(1)
    gc.freeze()
    began = time.process_time()
    with opened() as setting:
        return *sweep(kind, setting, seeds, show), time.process_time() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", choices=PARTS, action="append", help="these parts, and not all")
    parser.add_argument("--count", type=int, help="programs in each part")
    parser.add_argument("--seed", type=int, default=0, help="that of the first program")
    parser.add_argument("--jobs", type=int, default=2, help="processes")
    parser.add_argument("--show", action="store_true", help="print the right programs too")
    options = parser.parse_args()
    failed, context = False, multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(options.jobs, context) as pool:
        each = map if options.jobs == 1 else pool.map
        for part in options.only or PARTS:
            seeds = range(options.seed, options.seed + (options.count or PARTS[part][2]))
            batches = [seeds[start : start + BATCH] for start in range(0, len(seeds), BATCH)]
            total, seconds = collections.Counter(), 0
            for counts, wrong, spent in each(
                functools.partial(_batch, part, options.show), batches
            ):
                total, seconds = total + counts, seconds + spent
                for seed, program in wrong.items():
                    print(f"WRONG {part} {seed}:\n{program}\n", flush=True)
            listed = ", ".join(f"{n} {outcome}" for outcome, n in sorted(total.items()))
            print(f"{part}: {total['wrong']} of {len(seeds)} wrong, in {seconds:.0f} CPU s")
            print(f"  {listed}", flush=True)
            failed |= bool(total["wrong"])
    sys.exit(failed)


if __name__ == "__main__":
    main()
