"""Run the steps of a typed program on four ranks, as plain tensors or as remote ones."""

import contextlib
import functools
import threading

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import regent
from regent import spmd
from regent._spmd.adapters import adapter_of
from tests.sweeps.full_tensors import NAMES, Layout
from tests.sweeps.meanings import AXES, RANKS, Backward, Call, Leaf, function_of, group_of


@functools.cache
def _spelled(kinds, axes):
    letters = [(str(kinds.on(axis) or "?"), axis in kinds.loose) for axis in axes]
    return "".join(letter.lower() if is_loose else letter for letter, is_loose in letters)


class Setting:
    #: What the script calls each of `AXES`.
    axes: dict
    #: Whether a step that raised had got as far as communicating.
    communicated = False
    library = spmd

    def _placement(self, side):
        return self.library.S(side) if isinstance(side, int) else getattr(self.library, side)

    def declare(self, tensor, types, spec):
        kinds = dict(zip(("dp", "tp"), map(self._placement, types), strict=True))
        entries = [entry[0] if len(entry) == 1 else entry or None for entry in spec or ()]
        spec = self.library.PartitionSpec(*entries) if any(entries) else None
        self.library.assert_type(tensor, kinds, partition_spec=spec)

    def execute(self, step, names, rank):
        operands = [names[name] for name in step.operands]
        with step.mode():
            results = self._results(step.action, operands, rank)
        names.update(zip(step.results, results, strict=False))
        for name in step.operands if step.action is None else ():
            del names[name]

    def _results(self, action, operands, rank):
        match action:
            case str():
                return [function_of(action)(*operands)]
            case Leaf(_, types, requires_grad, spec):
                tensor = self.own(action, rank).requires_grad_(requires_grad)
                if types and self.is_checked(rank):
                    self.declare(tensor, types, spec)
                return [tensor]
            case Call(function, axis, src, dst):
                options = {"src": self._placement(src), "dst": self._placement(dst)}
                options |= action.options(rank)
                return [getattr(self.library, function)(operands[0], self.axes[axis], **options)]
            case Backward(accumulates, seeded, create_graph):
                loss, seed = operands[0], operands[1].clone() if seeded else None
                if accumulates:
                    loss.backward(seed, retain_graph=True)
                    return []
                inputs = operands[1 + seeded :]
                return torch.autograd.grad(
                    loss, inputs, seed, True, create_graph, allow_unused=True
                )
        return []

    def types_of(self, tensor):
        return _spelled(adapter_of(tensor).metadata(tensor).storage.types, self.keys)

    def parts_of(self, axis):
        return (NAMES[self.keys.index(axis)],)

    def layout_of(self, tensor):
        entries = self.library.get_partition_spec(tensor) or [None] * tensor.dim()
        entries = [e if type(e) is tuple else () if e is None else (e,) for e in entries]
        spec = tuple(sum(map(self.parts_of, entry), ()) for entry in entries)
        return Layout(self.types_of(tensor), spec)

    @contextlib.contextmanager
    def aside(self):
        """A block that computes on plain tensors, unseen by the checker."""
        with spmd.no_typecheck(), torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            yield


class Remote(Setting):
    name, gradual = "remote", True
    axes = {"dp": "dp", "tp": "tp", "both": ("dp", "tp")}
    keys = ("dp", "tp")

    def __init__(self, mesh):
        self.mesh = mesh

    def is_checked(self, rank):
        return True

    def own(self, leaf, rank):
        rows = [piece.tolist() for piece in leaf.data]
        if leaf.types is None:
            return torch.tensor(rows[0], dtype=torch.float64)
        with spmd.no_typecheck():
            table = torch.tensor(rows, dtype=torch.float64)
            return table.index_select(0, self.mesh.rank().view(1))[0].clone()

    @contextlib.contextmanager
    def program(self, seed, local=True, checked=None):
        self.names = {}
        mode = contextlib.nullcontext() if local else spmd.typecheck(local=False)
        with self.mesh.activate(), mode:
            yield

    def run(self, step):
        self.execute(step, self.names, None)

    def catch_up(self):
        return {}

    def copies(self, name):
        return [self.names[name] for _ in RANKS]

    def held(self):
        """For each rank, the tensors that have names, and their gradients."""
        tensors = {name: t.detach() for name, t in with_gradients(self.names).items()}
        return [regent.inspect(tensors, dp=rank // 2, tp=rank % 2) for rank in RANKS]


class Abandoned(BaseException):
    """Another rank will not join this collective."""


class Plain(Setting):
    """Each rank is a thread, and they take turns from one collective to the next.

    The caller is one rank, and by default the only one that is checked. The others repeat its steps
    with checking off, so the values are right only if checking changes nothing. This object is
    their ``dist`` too.
    """

    name, gradual = "plain", False

    def __init__(self, mesh):
        self.mesh = mesh
        self.axes = {"dp": "dp", "tp": "tp", "both": spmd.MeshAxis.of(4, 1)}
        self.keys = (spmd.MeshAxis.of(2, 2), spmd.MeshAxis.of(2, 1))
        self._axis_of = {mesh.get_group("dp"): "dp", mesh.get_group("tp"): "tp"}
        self._seat, self._is_closed = 0, False
        self._turns = [threading.Lock() for _ in RANKS]
        for turn in self._turns:
            turn.acquire()
        self._threads = [threading.Thread(target=self._follow, daemon=True) for _ in RANKS[1:]]
        for seat, thread in enumerate(self._threads, 1):
            thread.seat = seat
            thread.start()

    def close(self):
        self._is_closed = True
        for thread in self._threads:
            self._turns[thread.seat].release()
            thread.join()

    def is_checked(self, rank):
        return rank in self._checked

    def own(self, leaf, rank):
        with spmd.no_typecheck() if self.is_checked(rank) else contextlib.nullcontext():
            return leaf.data[rank].clone()

    @contextlib.contextmanager
    def program(self, seed, local=True, checked=None):
        self._leader, self._steps, self._is_over, self._failures = seed % 4, [], False, {}
        self._local, self._checked = local, [self._leader] if checked is None else checked
        self._names, self._posted = [{} for _ in RANKS], [[] for _ in RANKS]
        self.names, self._done = self._names[self._leader], [0 for _ in RANKS]
        try:
            with self._checking(self._leader):
                yield
        finally:
            self._is_over = True
            self._pass_turn()

    def _checking(self, rank):
        is_checked = self.is_checked(rank)
        return spmd.typecheck(local=self._local) if is_checked else contextlib.nullcontext()

    def run(self, step):
        self._steps.append(step)
        self.communicated = False
        try:
            self.execute(step, self.names, self._leader)
        except Exception:
            if not self.communicated:
                self._steps.pop()
            raise

    def catch_up(self):
        """Let the other ranks finish the steps so far. Returns what they raised, by rank."""
        self._pass_turn()
        failures, self._failures = self._failures, {}
        if self._done.count(len(self._steps)) < 3:
            raise RuntimeError("other ranks wait in a collective that this one did not call")
        return failures

    def copies(self, name):
        return [names.get(name) for names in self._names]

    def held(self):
        for rank, failure in self._failures.items():
            raise RuntimeError(f"rank {rank} raised {failure!r}")
        return [with_gradients(names) for names in self._names]

    @property
    def _rank(self):
        return (self._leader + self._seat) % 4

    def _pass_turn(self):
        seat, self._seat = self._seat, (self._seat + 1) % 4
        self._turns[self._seat].release()
        self._turns[seat].acquire()

    def _follow(self):
        self._turns[threading.current_thread().seat].acquire()
        with spmd.set_current_mesh(self.mesh):
            while not self._is_closed:
                rank = self._rank
                while self._done[rank] < len(self._steps):
                    try:
                        with self._checking(rank):
                            self.execute(self._steps[self._done[rank]], self._names[rank], rank)
                    except (Exception, Abandoned) as failure:
                        self._failures.setdefault(rank, failure)
                    self._done[rank] += 1
                self._pass_turn()

    def _meet(self, what, tensor, group, sizes=None):
        """The tensors that the ranks of `group` bring to this collective."""
        axis, own = self._axis_of.get(group, "both"), self._posted[self._rank]
        if self._is_over:
            raise Abandoned
        self.communicated, count = True, len(own)
        sent = tensor.detach().clone()
        own.append((what, axis, sent if sizes is None else sent.split(list(sizes))))
        self._pass_turn()
        if any(
            len(posted) <= count or posted[count][:2] != (what, axis) for posted in self._posted
        ):
            raise RuntimeError(f"the ranks do not all call {what} over {axis}: {self._failures}")
        brought = [self._posted[peer][count][2] for peer in group_of(self._rank, axis)]
        if sizes is None and any(other.shape != sent.shape for other in brought):
            raise RuntimeError(f"the ranks bring different shapes to {what} over {axis}")
        return brought

    def get_world_size(self, group):
        return 2 ** len(AXES[self._axis_of.get(group, "both")])

    def get_rank(self, group):
        return group_of(self._rank, self._axis_of.get(group, "both")).index(self._rank)

    def all_reduce(self, tensor, group):
        first, *others = self._meet("all_reduce", tensor, group)
        tensor.copy_(sum(others, first))

    def all_gather_single(self, output, tensor, group):
        torch.cat(self._meet("all_gather", tensor, group), out=output)

    def reduce_scatter_single(self, output, tensor, group):
        first, *others = terms = self._meet("reduce_scatter", tensor, group)
        output.copy_(sum(others, first).chunk(len(terms))[self.get_rank(group)])

    def all_to_all_single(self, output, tensor, received, sent, group):
        rows, index = self._meet("all_to_all", tensor, group, sent), self.get_rank(group)
        for target, parts in zip(output.split(list(received)), rows, strict=True):
            target.copy_(parts[index].view_as(target))  # Backends only count elements.

    all_gather_into_tensor, reduce_scatter_tensor = all_gather_single, reduce_scatter_single


def with_gradients(names):
    tensors = {name: tensor for name, tensor in names.items() if tensor is not None}
    leaves = {name: tensor for name, tensor in tensors.items() if name.startswith("w")}
    return tensors | {f"{name}.grad": w.grad for name, w in leaves.items() if w.grad is not None}


@contextlib.contextmanager
def plain():
    with contextlib.ExitStack() as stack:
        dist.init_process_group("fake", rank=0, world_size=4)
        stack.callback(dist.destroy_process_group)
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        stack.enter_context(spmd.set_current_mesh(mesh))
        setting = stack.enter_context(contextlib.closing(Plain(mesh)))
        spmd.set_dist(setting)
        stack.callback(spmd.set_dist, None)
        yield setting


@contextlib.contextmanager
def remote():
    with regent.local_proc_mesh(dp=2, tp=2) as mesh:
        yield Remote(mesh)
