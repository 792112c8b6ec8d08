"""The public names that need torch."""

import regent.checkpoint as checkpoint
import regent.pipelining as pipelining
import regent.plans as plans
import regent.profiler as profiler
import regent.random as random
from regent._actors.worlds import init_process_group
from regent._rules.opaque import OpaqueRef
from regent._rules.sharding.placements import S
from regent._rules.types import I, P, R, V
from regent._tensor import engine as _engine
from regent._tensor.borrows import Borrow, Stream, get_active_stream
from regent._tensor.communication import reduce, reduce_, slice_mesh, to_mesh
from regent._tensor.fetching import (
    call_on_shard_and_fetch,
    fetch_shard,
    fetch_shards,
    inspect,
    show,
)
from regent._tensor.gradients.closures import grad_function
from regent._tensor.gradients.generators import (
    GradGenerator,
    grad_generator,
    gradient_execution_order,
)
from regent._tensor.logs import log_remote, set_remote_log_level
from regent._tensor.methods import type_of
from regent._tensor.objects.methods import (
    ControllerRemoteClass,
    OpaqueObject,
    WorkerRemoteClass,
    opaque_method,
    remote_method,
)
from regent._tensor.objects.modules import OpaqueModule
from regent._tensor.pipes.pipe import Pipe, create_pipe, remote_generator
from regent._tensor.recording.coalescing import coalescing
from regent._tensor.recording.compiled import compile
from regent._tensor.remote import remote
from regent._tensor.remote_autograd import remote_autograd_function
from regent._tensor.sharded.crossing import from_local, local_map
from regent._tensor.sharded.distribution import distribute, gather
from regent._tensor.sharded.dtensors import as_dtensor
from regent._tensor.sharded.explain import explain, strict
from regent._tensor.sharded.registry import register_rule
from regent._tensor.tensor import RemoteTensor
from regent._tools.planning.plan import Plan
from regent._tools.planning.search import plan
from regent._tools.simulator.simulator import Simulator
from regent._tools.verify import verify
from regent._tools.visualize import visualize
from regent._train.clipping import clip_grad_norm_
from regent._train.deferred.context import deferred_init
from regent._train.parallelize import parallelize
from regent._train.weights import load_weights
