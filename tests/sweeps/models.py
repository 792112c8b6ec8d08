"""Every model under every parallelism, against one process: ``python -m tests.sweeps.models``.

Arguments name the models to run. The default is all of them.
"""

import sys
import traceback

import torch

import regent
from tests.parallel.models import MODELS, check, ways


def main(names):
    total = failed = 0
    for sizes in ({"dp": 2, "tp": 2}, {"dp": 2, "tp": 3}):
        with regent.local_proc_mesh(**sizes) as mesh:
            for name in names:
                for way in ways(name):
                    torch.manual_seed(total := total + 1)
                    try:
                        check(mesh, name, way)
                    except Exception:
                        failed += 1
                        print(f"{name}, {way}, {sizes}:\n{traceback.format_exc(-4)}", flush=True)
    print(f"{total - failed} of {total} match one process")
    return failed


if __name__ == "__main__":
    sys.exit(bool(main(sys.argv[1:] or list(MODELS))))
