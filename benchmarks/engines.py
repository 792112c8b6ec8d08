"""The contestants, behind the few calls that a workload needs.

Each imports its library only when started, because the peers' environment has no Regent and
Regent's has no Monarch.
"""

import contextlib
import os
import subprocess
import sys
import tempfile

import torch

WORKERS = 2


class Plain:
    """Eager PyTorch in this process, with the one thread that each worker gets."""

    #: The processes that hold the tensors, where they are not this one.
    pids = ()

    def __init__(self, stack: contextlib.ExitStack):
        torch.set_num_threads(1)

    def active(self):
        return contextlib.nullcontext()

    def ones(self, *shape):
        with self.active():
            return torch.ones(shape)

    def fetch(self, tensor):
        return tensor

    def average_gradients(self, model):
        pass

    def tell_followers(self, request):
        """Make the other ranks of an SPMD engine run the request too."""


class Regent(Plain):
    def __init__(self, stack):
        import regent

        self.regent = regent
        env = {"OMP_NUM_THREADS": "1"}
        self.mesh = stack.enter_context(regent.proc_mesh(dp=WORKERS, device="cpu", env=env))
        self.pids = self.mesh.pids
        self.active, self.fetch = self.mesh.activate, regent.inspect

    def average_gradients(self, model):
        self.regent.reduce_([p.grad for p in model.parameters()], "dp", "avg")


class Monarch(Plain):
    def __init__(self, stack):
        import monarch
        from monarch.actor import this_host

        mesh = this_host().spawn_procs(per_host={"gpus": WORKERS})
        stack.callback(lambda: mesh.stop().get(timeout=20))
        self.active, self.fetch = mesh.activate, monarch.inspect


class DTensor(Plain):
    """Rank 0 starts the others, which run the same requests and whose answers are dropped."""

    def __init__(self, stack):
        from torch import distributed
        from torch.distributed.device_mesh import init_device_mesh

        super().__init__(stack)
        rank = int(os.environ.get("BENCH_RANK", 0))
        folder = os.environ.get("BENCH_STORE") or stack.enter_context(tempfile.TemporaryDirectory())
        self.followers = [
            stack.enter_context(
                subprocess.Popen(
                    [sys.executable, "-m", "benchmarks.serve", "dtensor"],
                    env=os.environ | {"BENCH_RANK": str(other), "BENCH_STORE": folder},
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    text=True,
                )
            )
            for other in range(1, WORKERS if rank == 0 else 0)
        ]
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        store = distributed.FileStore(os.path.join(folder, "store"), WORKERS)
        distributed.init_process_group("gloo", store=store, rank=rank, world_size=WORKERS)
        stack.callback(distributed.destroy_process_group)
        self.mesh = init_device_mesh("cpu", (WORKERS,))

    def ones(self, *shape):
        from torch.distributed import tensor

        return tensor.ones(shape, device_mesh=self.mesh, placements=[tensor.Replicate()])

    def fetch(self, tensor):
        torch.distributed.barrier()  # So that no follower is still busy in another's round.
        return tensor.to_local()

    def tell_followers(self, request):
        for follower in self.followers:
            print(request, end="", file=follower.stdin, flush=True)


ENGINES = {"plain": Plain, "regent": Regent, "dtensor": DTensor, "monarch": Monarch}
