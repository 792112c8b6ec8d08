"""A contestant's process: read a request, run that workload, answer, and block until the next."""

import contextlib
import json
import os
import sys

from benchmarks import workloads
from benchmarks.engines import ENGINES


def main(name):
    with contextlib.ExitStack() as stack:
        answers = stack.enter_context(os.fdopen(os.dup(1), "w"))
        os.dup2(2, 1)  # Whatever a library prints must not pass for an answer.
        engine = ENGINES[name](stack)
        print(json.dumps("ready"), file=answers, flush=True)
        for request in sys.stdin:
            engine.tell_followers(request)
            workload, arguments = json.loads(request)
            figures = getattr(workloads, workload)(engine, **arguments)
            print(json.dumps(figures), file=answers, flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
