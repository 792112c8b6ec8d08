"""Watch a function run once, and notice all that a replay of its commands depends on."""

from __future__ import annotations

import contextlib
import functools
import itertools
import pickle
import random
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from regent import _torch
from regent._common.call_sites import full_site, is_internal, user_line
from regent._common.errors import RequiresGradError
from regent._common.future import Future
from regent._ir.writes import schema_of
from regent._protocol.messages import ReplayOptions
from regent._replay.recorded_calls import RecordedCall, RefRecord
from regent._replay.variables import Variables
from regent._session import captures
from regent._session.captures import Capture
from regent._tensor.backward import remote_leaves
from regent._tensor.graph import Graph, Node
from regent._tensor.places import new_id
from regent._tensor.rng import Seed, branch, draw_seeds
from regent._tensor.tensor import StorageMeta, TensorRef, WrapperTensor, wrap
from regent._torch import get_grad, set_grad, storage_id, tree_leaves


@dataclass(eq=False)
class RecordedLeaf:
    """A tensor whose ``.grad`` the function changes.

    Normally it is recorded with that cleared, and each run's gradient is added to what is there.
    If the function's own code touches it, the earlier gradient is an input instead.
    """

    tensor: WrapperTensor
    earlier: WrapperTensor | None
    is_touched: bool = False
    #: What stands for `earlier` in the commands, once it is touched.
    proxy: TensorRef | None = None


class PendingFetch(Future[object]):
    """A fetch inside a recording. Each run makes it for real, from copies taken at this point."""

    def __init__(self, copies: list[WrapperTensor], fetch: Callable[..., Future[object]]) -> None:
        super().__init__()
        self.copies, self.fetch = copies, fetch
        self.callbacks: list[Callable[[Future[object]], object]] = []

    def _wait(self, timeout: float | None) -> None:
        if not self._done:
            captures.forbid_waiting("a fetch")
        super()._wait(timeout)

    def add_callback(self, callback: Callable[[Future[object]], object]) -> None:
        if captures.current():
            self.callbacks.append(callback)
        else:
            super().add_callback(callback)


class Recorder(Capture):
    repeats = True

    def __init__(self, name: str, variables: Variables) -> None:
        super().__init__()
        self.name = f"the compiled function {name}"
        #: The tensors from outside, by id, with a wrapper of each that shares its version counter.
        self.captured: dict[int, tuple[TensorRef, WrapperTensor]] = {}
        self.plain: dict[int, tuple[torch.Tensor, int]] = {}
        self.variables = variables
        self.leaves: dict[int, RecordedLeaf] = {}
        self.fetches: list[PendingFetch] = []
        #: For each generator: its state at the start, and the distinct seeds drawn from it.
        self.draws: dict[int, tuple[torch.Generator, torch.Tensor, list[int]]] = {}
        #: For the seed of each branch of the default generator: those drawn from the branch.
        self.branches: dict[int, list[int]] = {}
        self.seeds: dict[int, Seed] = {}
        self.ran_backward = self.drew_in_python = False
        self._own_storages: dict[int, torch.Tensor] = {}
        self._first_node = _torch.next_node_number()
        self._note_generator(torch.default_generator)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        chance = _python_random_state()
        torch.clear_autocast_cache()  # Its casts would be made in one run and used in another.
        with contextlib.ExitStack() as stack:
            stack.callback(torch.clear_autocast_cache)
            stack.enter_context(self.collecting())
            stack.enter_context(_PlainWatch(self))
            stack.callback(register_module_forward_pre_hook(self._note_module).remove)
            stack.callback(register_optimizer_step_pre_hook(_refuse_optimizer).remove)
            yield
        self.variables.ignore_changed()
        self.drew_in_python = chance != _python_random_state()

    @functools.cached_property
    def graph(self) -> Graph:
        """The commands, once the function has returned."""
        specs = {id_: made.spec for id_, made in self.made.items()}
        return Graph(
            self.entries, specs | {id_: ref.spec for id_, (ref, _) in self.captured.items()}
        )

    def call(
        self,
        nodes: Sequence[Node],
        inputs: Sequence[int],
        outputs: Sequence[int],
        captured: Sequence[StorageMeta],
        options: ReplayOptions,
    ) -> RecordedCall:
        def record(id_: int) -> RefRecord:
            reference, spec, storage, offset = self.made[id_]
            ref = reference()
            return RefRecord(id_, spec, storage, offset, ref.partition if ref else None)

        homes = {id_: each.storage.state.place.route for id_, each in self.made.items()}
        given, results = [*map(record, inputs)], [*map(record, outputs)]
        return RecordedCall(self.name, nodes, given, results, captured, homes, options)

    # Tensors

    def proxy(self, tensor: WrapperTensor) -> WrapperTensor:
        """`tensor` under an id of the recording's own, which each run binds anew."""
        ref = tensor._ref
        Capture.see(self, [tensor])
        self._forget_value(ref.storage)
        stand_in = TensorRef(new_id(), ref.spec, ref.storage, ref.offset)
        stand_in.partition = ref.partition
        return wrap(stand_in, tensor)

    def see(self, tensors: Iterable[WrapperTensor]) -> None:
        for tensor in tensors:
            ref = tensor._ref
            if ref.id in self.made:
                continue
            self._forget_value(ref.storage)
            super().see([tensor])
            self.captured.setdefault(ref.id, (ref, tensor))
            node = tensor.grad_fn if torch.is_grad_enabled() else None
            if node is not None and not self._made_node(node):
                raise RequiresGradError(
                    f"{self.name} uses a tensor that was computed outside it and "
                    f"needs a gradient.\n  {user_line(full_site())}\nPass it as an argument."
                )

    def _made_node(self, node: torch.autograd.graph.Node) -> bool:
        """Each thread numbers its own nodes, so one that another may make names its capture."""
        is_later = _torch.node_number(node) >= self._first_node
        return is_later or getattr(node, "capture", None) is self

    def _forget_value(self, storage: StorageMeta) -> None:
        """The controller would not update its copy during a replay, nor see a change."""
        if storage.state.known and storage not in self.storages:
            storage.state = storage.state.but(known=False)
            if storage in self.outer:
                self.outer[storage] = self.outer[storage]._replace(state=storage.state, value=None)

    def see_plain(self, tensor: torch.Tensor) -> None:
        if tensor.layout == torch.strided and not tensor.is_inference() and not self.owns(tensor):
            self.plain.setdefault(id(tensor), (tensor, _torch.version(tensor)))

    def owns(self, tensor: torch.Tensor) -> bool:
        return tensor.layout != torch.strided or storage_id(tensor) in self._own_storages

    def own(self, tensor: torch.Tensor) -> None:
        if tensor.layout == torch.strided:  # It is kept, so that no other takes its address.
            self._own_storages.setdefault(storage_id(tensor), tensor)

    def _note_module(self, module: nn.Module, args: object) -> None:
        if captures.current() is self:
            self.variables.watch_module(module)

    def fetch(self, tensors: Sequence[Any], fetch: Callable[..., Future[object]]) -> Future[object]:
        with torch.no_grad():
            self.fetches.append(PendingFetch([tensor.clone() for tensor in tensors], fetch))
        return self.fetches[-1]

    # Seeds

    def _note_generator(self, generator: torch.Generator) -> list[int]:
        key = _torch.generator_id(generator)
        if key not in self.draws:
            self.draws[key] = (generator, generator.get_state(), [])
        return self.draws[key][2]

    def seed(self, generator: torch.Generator | None, draw: Callable[[], int]) -> int:
        """Checkpointing draws a seed again, and a replay has to repeat that too."""
        drawn, parent = self._note_generator(generator or torch.default_generator), branch.get()
        if parent is not None and drawn is self._note_generator(torch.default_generator):
            # A function that is recorded inside a branch finds it in the default generator.
            drawn = self.branches.setdefault(parent, []) if parent in self.seeds else drawn
        if (value := draw()) not in self.seeds:
            self.seeds[value] = Seed(value)
            drawn.append(value)
        return self.seeds[value]

    def number_seeds(self) -> list[tuple[torch.Generator | int, int]]:
        """What a run passes to `redraw`. Checks that this gives the seeds that were drawn."""
        sources: list[tuple[torch.Generator | int, int]] = []
        slots, same = itertools.count(), True

        def number(source: torch.Generator | int, twin: torch.Generator, drawn: list[int]) -> bool:
            for value in drawn:
                self.seeds[value].slot = next(slots)
            sources.append((source, len(drawn)))
            return draw_seeds(twin, len(drawn)) == drawn

        for generator, start, drawn in self.draws.values():
            twin = torch.Generator(generator.device).set_state(start)
            same &= number(generator, twin, drawn)
            same &= torch.equal(twin.get_state(), generator.get_state())
        for parent, drawn in self.branches.items():
            same &= number(self.seeds[parent].slot, torch.Generator().manual_seed(parent), drawn)
        if not same:
            raise RuntimeError(
                f"{self.name} seeds or restores a random generator, and a replay would not. "
                "Do that before calling it."
            )
        return [(source, count) for source, count in sources if count]

    # Gradients

    def adopt_leaf(self, twin: WrapperTensor, earlier: WrapperTensor | None) -> None:
        """`twin` stands for an argument whose ``.grad`` is `earlier`."""
        self.leaves[id(twin)] = RecordedLeaf(twin, earlier)

    def _leaf(self, tensor: WrapperTensor) -> RecordedLeaf | None:
        if id(tensor) not in self.leaves and tensor._ref.id not in self.made:
            self.leaves[id(tensor)] = RecordedLeaf(tensor, get_grad(tensor))
            set_grad(tensor, None)
        return self.leaves.get(id(tensor))

    def before_backward(self, roots: Sequence[object], accumulates: bool) -> None:
        for tensor in remote_leaves(roots) if accumulates else ():
            self.ran_backward = True
            self._leaf(tensor)

    def see_gradient(self, tensor: WrapperTensor) -> None:
        if self.runs_backward and is_internal(sys._getframe(2).f_code.co_filename):
            return  # One of the engine's own hooks.
        leaf = self._leaf(tensor) if tensor.is_leaf else None
        if leaf is not None and not leaf.is_touched:
            leaf.is_touched = True
            if leaf.earlier is not None:
                total = self.proxy(leaf.earlier)
                leaf.proxy = total._ref
                if (own := get_grad(tensor)) is not None:
                    with torch.no_grad():
                        total.add_(own)
                set_grad(tensor, total)

    def restore_gradients(self) -> None:
        for leaf in self.leaves.values():
            set_grad(leaf.tensor, leaf.earlier)


def _python_random_state() -> object:
    return random.getstate(), pickle.dumps(numpy.random.get_state())


class _PlainWatch(_torch.DispatchMode):
    """The controller's own tensors are not recorded. What they give becomes a constant."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = weakref.proxy(recorder)

    def __torch_dispatch__(
        self, op: _torch.Op, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        recorder, schema, kwargs = self._recorder, schema_of(op), kwargs or {}
        plain = [
            (n, t) for n, t in schema.operands(args, kwargs) if not isinstance(t, WrapperTensor)
        ]
        is_active = recorder.is_open
        if (
            op is torch.ops.aten.lift_fresh.default
            and plain
            and args[0].untyped_storage().resizable()
        ):
            recorder.own(args[0])
        for name, tensor in plain if is_active else ():
            if name in schema.written(args, kwargs) and not recorder.owns(tensor):
                recorder.refuse(
                    "writes to a plain tensor from outside",
                    "A replay would not. Keep that tensor on the mesh, or write to it afterwards.",
                )
            recorder.see_plain(tensor)
        result = op(*args, **kwargs)
        made = [t for t in tree_leaves(result) if type(t) is torch.Tensor and not t.is_meta]
        if is_active and made and schema.draws(args, kwargs):
            recorder.refuse(
                "draws random numbers on the controller",
                "A replay would reuse them. Draw on the mesh, or pass them as an argument.",
            )
        for tensor in made if not schema.is_view else ():
            recorder.own(tensor)
        return result


def _refuse_optimizer(optimizer: torch.optim.Optimizer, args: object, kwargs: object) -> None:
    if isinstance(recorder := captures.current(), Recorder):
        recorder.refuse(
            "steps an optimizer",
            "A replay would freeze its step count and learning rate. Compile the forward and "
            "backward, and call optimizer.step() after that function.",
        )
