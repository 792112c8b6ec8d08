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
from tests.sweeps.meanings import AXES, RANKS, Backward, Call, Leaf, function_of, group_of


def _placement(side):
    return spmd.S(side) if isinstance(side, int) else getattr(spmd, side)


@functools.cache
def _spelled(kinds, axes):
    letters = [(str(kinds.on(axis) or "?"), axis in kinds.loose) for axis in axes]
    return "".join(letter.lower() if is_loose else letter for letter, is_loose in letters)


class Setting:
    #: What the script calls each of `AXES`.
    axes: dict
    #: Whether a step that raised had got as far as communicating.
    communicated = False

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
            case Leaf(_, types, requires_grad):
                tensor = self.own(action, rank).requires_grad_(requires_grad)
                if types and self.is_checked(rank):
                    dp, tp = map(_placement, types)
                    spmd.assert_type(tensor, {"dp": dp, "tp": tp})
                return [tensor]
            case Call(function, axis, src, dst, inplace):
                options = {"src": _placement(src), "dst": _placement(dst)}
                if inplace or function in ("convert", "reinterpret"):
                    options["inplace" if inplace else "expert_mode"] = True
                return [getattr(spmd, function)(operands[0], self.axes[axis], **options)]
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


class Remote(Setting):
    name, gradual = "remote", True
    axes = {"dp": "dp", "tp": "tp", "both": ("dp", "tp")}
    keys = ("dp", "tp")

    def __init__(self, mesh):
        self._mesh = mesh

    def is_checked(self, rank):
        return True

    def own(self, leaf, rank):
        rows = [piece.tolist() for piece in leaf.data]
        if leaf.types is None:
            return torch.tensor(rows[0], dtype=torch.float64)
        with spmd.no_typecheck():
            table = torch.tensor(rows, dtype=torch.float64)
            return table.index_select(0, self._mesh.rank().view(1))[0].clone()

    @contextlib.contextmanager
    def program(self, seed):
        self.names = {}
        with self._mesh.activate():
            yield

    def run(self, step):
        self.execute(step, self.names, None)

    def held(self):
        """For each rank, the tensors that have names, and their gradients."""
        tensors = {name: t.detach() for name, t in with_gradients(self.names).items()}
        return [regent.inspect(tensors, dp=rank // 2, tp=rank % 2) for rank in RANKS]


class Abandoned(BaseException):
    """Another rank will not join this collective."""


class Plain(Setting):
    """Each rank is a thread, and they take turns from one collective to the next.

    The caller is the one rank that is checked. The others repeat its steps with checking off, so
    the values are right only if checking changes nothing. This object is their ``dist`` too.
    """

    name, gradual = "plain", False

    def __init__(self, mesh):
        self._mesh = mesh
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
        return rank == self._leader

    def own(self, leaf, rank):
        with spmd.no_typecheck() if self.is_checked(rank) else contextlib.nullcontext():
            return leaf.data[rank].clone()

    @contextlib.contextmanager
    def program(self, seed):
        self._leader, self._steps, self._is_over, self._failure = seed % 4, [], False, None
        self._names, self._posted = [{} for _ in RANKS], [[] for _ in RANKS]
        self.names = self._names[self._leader]
        try:
            with spmd.typecheck():
                yield
        finally:
            self._is_over = True
            self._pass_turn()

    def run(self, step):
        self._steps.append(step)
        self.communicated = False
        try:
            self.execute(step, self.names, self._leader)
        except Exception:
            if not self.communicated:
                self._steps.pop()
            raise

    def held(self):
        if self._failure:
            raise self._failure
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
        with spmd.set_current_mesh(self._mesh):
            while not self._is_closed:
                try:
                    for step in self._steps:  # The leader is ahead, and appends to them.
                        self.execute(step, self._names[self._rank], self._rank)
                except (Exception, Abandoned) as failure:
                    self._failure = self._failure or RuntimeError(f"one rank raised {failure!r}")
                while not self._is_over:
                    self._pass_turn()
                self._pass_turn()

    def _meet(self, what, tensor, group):
        """The tensors that the ranks of `group` bring to this collective."""
        axis, own = self._axis_of.get(group, "both"), self._posted[self._rank]
        if self._is_over:
            raise Abandoned
        self.communicated, count = True, len(own)
        own.append((what, axis, tensor.detach().clone()))
        self._pass_turn()
        if any(
            len(posted) <= count or posted[count][:2] != (what, axis) for posted in self._posted
        ):
            raise self._failure or RuntimeError(f"the ranks do not all call {what} over {axis}")
        return [self._posted[peer][count][2] for peer in group_of(self._rank, axis)]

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
        rows, index = self._meet("all_to_all", tensor, group), self.get_rank(group)
        torch.cat([row.split(sent)[index] for row in rows], out=output)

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
