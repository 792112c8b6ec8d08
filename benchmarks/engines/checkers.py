"""Regent's type checker and that of spmd_types, on plain tensors."""

import importlib

import torch

from benchmarks.engines.plain import Plain


class Checked(Plain):
    """Plain tensors under the checker, on rank 0 of a fake process group of 2 by 2."""

    library, is_local = "regent.spmd", True

    def __init__(self, stack):
        from torch.distributed.device_mesh import init_device_mesh

        super().__init__(stack)
        self.spmd = importlib.import_module(self.library)
        self.checker = importlib.import_module(f"{self.library}.checker")
        torch.distributed.init_process_group("fake", rank=0, world_size=4)
        stack.callback(torch.distributed.destroy_process_group)
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        stack.enter_context(self.spmd.set_current_mesh(mesh))

    def active(self):
        return self.checker.typecheck(local=self.is_local)

    def ones(self, *shape):
        types = {"dp": self.spmd.S(0), "tp": self.spmd.S(1)}
        return self.spmd.assert_type(torch.ones(shape), types)

    def fetch(self, tensor):
        assert set(self.spmd.get_local_type(tensor).values()) == {self.spmd.V}
        assert self.is_local or self.spmd.get_partition_spec(tensor)
        return tensor


class CheckedGlobally(Checked):
    is_local = False


class SpmdTypes(Checked):
    library = "spmd_types"


class SpmdTypesGlobally(SpmdTypes):
    is_local = False
