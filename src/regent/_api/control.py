"""The public names that do not need torch."""

# mypy: implicit-reexport
from regent._actors.buffers import RemoteBuffer
from regent._actors.declarations import Actor, endpoint
from regent._actors.endpoints import Accumulator, send
from regent._actors.hosting import current_actor_id, current_actor_name, current_rank, current_size
from regent._actors.meshes import ActorMesh
from regent._actors.ports import Port
from regent._actors.supervision import ActorFailure, supervise
from regent._actors.values import ValueMesh
from regent._checkpoint.recovery import recovering
from regent._common.errors import (
    ActorError,
    DeviceAssertError,
    RankMismatchError,
    RegentError,
    RemoteError,
    SpmdTypeError,
    StallWarning,
    WorkerLostError,
)
from regent._common.future import Future, stream
from regent._common.limits import set_timeouts
from regent._start import local_proc_mesh, proc_mesh
from regent._tensor.mesh import Mesh, get_active_mesh, no_mesh
