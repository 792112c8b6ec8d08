"""A script with breakpoints, which runs the scenarios that its arguments name."""

import linecache
import os
import sys
import threading

import regent

CELL = """\
class Cell(regent.Actor):
    def __init__(self):
        import pdb
        only_the_controller_has_this = 7
        pdb.set_trace()
        self.value = only_the_controller_has_this

    @regent.endpoint
    async def get(self):
        breakpoint()
        return self.value
"""


class Counter(regent.Actor):
    @regent.endpoint
    def modules(self):
        return {"pdb", "torch"} & sys.modules.keys()

    @regent.endpoint
    def count(self):
        total = 10 * regent.current_rank().rank
        breakpoint()
        total += 1
        return total


def report(name, value):
    print(f"{name}: {value}", flush=True)


def actors():
    with regent.proc_mesh(dp=2, device="cpu") as mesh:
        counters = mesh.spawn("counter", Counter)
        report("modules", counters.slice(dp=0).modules.call_one().result())
        report("counted", list(counters.count.call().result().values()))
        report("torch", "torch" in counters.slice(dp=0).modules.call_one().result())


def notebook():
    linecache.cache["<cell>"] = (len(CELL), None, CELL.splitlines(True), "<cell>")
    exec(compile(CELL, "<cell>", "exec"), globals())
    with regent.proc_mesh(dp=1, device="cpu") as mesh:
        report("cell", mesh.spawn("cell", globals()["Cell"]).get.call_one().result())


def disabled():
    with regent.proc_mesh(dp=1, device="cpu", env={"PYTHONBREAKPOINT": "0"}) as mesh:
        report("disabled", mesh.spawn("counter", Counter).count.call_one().result())


def death():
    with regent.supervise(lambda failure: True), regent.proc_mesh(dp=1, device="cpu") as mesh:
        report("death", type(mesh.spawn("counter", Counter).count.call_one().exception()).__name__)
        mesh.repair()
    report("typed", input())


def close():
    """It closes the mesh when the test has written to the descriptor in ``GATE``."""
    with regent.proc_mesh(dp=1, device="cpu") as mesh:
        counted = mesh.spawn("counter", Counter).count.call_one()
        os.read(int(os.environ["GATE"]), 1)
    report("closed", counted.result())


def interrupt():
    with regent.proc_mesh(dp=1, device="cpu") as mesh:
        mesh.spawn("counter", Counter).count.broadcast()
        threading.Event().wait()


def functions():
    import torch

    def add_up(x, group):
        if group.rank() == 1:
            breakpoint()
        torch.distributed.all_reduce(total := x.clone(), group=group)
        return total

    for start in (regent.proc_mesh, regent.local_proc_mesh):
        with start(dp=2) as mesh, mesh.activate():
            regent.inspect(x := torch.ones(1))
            function = regent.remote(add_up, propagate=lambda x, group: x.clone())
            total = function(x, mesh.process_group("dp"))
            os.read(int(os.environ["GATE"]), 1)
            previous = regent.set_timeouts(stall_warning=1, stall_error=1)
            os.read(int(os.environ["GATE"]), 1)
            regent.set_timeouts(**previous)
            report("gate", "passed")
            report("total", regent.inspect(total).tolist())


if __name__ == "__main__":
    for scenario in sys.argv[1:]:
        globals()[scenario]()
