"""A contestant's process: read a request, run that workload, answer, and block until the next."""

import contextlib
import json
import os
import sys

from benchmarks import engines
from benchmarks.workloads import WORKLOADS


def main(name):
    with contextlib.ExitStack() as stack:
        is_first = os.environ.get("LOCAL_RANK", "0") == "0"  # Under torchrun, one rank answers.
        answers = stack.enter_context(open(os.dup(1) if is_first else os.devnull, "w", 1))
        os.dup2(2, 1)  # Whatever a library prints must not pass for an answer.
        try:
            engine = engines.start(name, stack)
            print(json.dumps({}), file=answers)
            while request := engine.next_request(sys.stdin):
                workload, arguments = json.loads(request)
                print(json.dumps(WORKLOADS[workload](engine, **arguments)), file=answers)
        except Exception as error:
            reason = f"{type(error).__name__}: {error}".partition("\n")[0]
            print(json.dumps({"error": reason}), file=answers)
            raise


if __name__ == "__main__":
    main(sys.argv[1])
