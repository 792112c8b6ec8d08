"""Give each worker of a dp by tp mesh its own data, and collect what it computes."""

import tempfile
from pathlib import Path

import torch

import regent
from regent import spmd

BOTH = ("dp", "tp")
#: The ranks of each group, in order.
TEAMS = {
    "dp": [[0, 2], [1, 3]],
    "tp": [[0, 1], [2, 3]],
    BOTH: [[0, 1, 2, 3]],
    ("tp", "dp"): [[0, 2, 1, 3]],
}


def on_plain_tensors(mesh, function):
    """Each rank's ``function(rank, groups)``, with dp and tp as its current mesh."""

    @regent.remote
    def run(place, folder, groups):
        rank = place.rank("dp") * 2 + place.rank("tp")
        with spmd.set_current_mesh({name: groups[name] for name in BOTH}), torch.enable_grad():
            torch.save(function(rank, groups), Path(folder, str(rank)))
        return torch.zeros(())

    with tempfile.TemporaryDirectory() as folder, mesh.activate():
        collect(run(mesh, folder, {axis: mesh.process_group(axis) for axis in (*BOTH, BOTH)}))
        return [torch.load(Path(folder, str(rank)), weights_only=False) for rank in range(4)]


def spread(mesh, values):
    """An undeclared remote tensor that is ``values[k]`` on rank k."""
    with mesh.activate(), spmd.no_typecheck():
        rows = torch.tensor(torch.stack(values).tolist(), dtype=values[0].dtype)
        return rows.index_select(0, mesh.rank(*BOTH).view(1))[0].clone()


def collect(tree):
    return regent.fetch_shards(tree).result()
