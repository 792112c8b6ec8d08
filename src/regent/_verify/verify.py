"""Check a step on a mesh against the same step in one process.

Both are measured against a float64 run. The plain run's distance from that is rounding by
definition, so a mesh that is much further away has a bug.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import nn

from regent._common.grid import Dims
from regent._common.tables import format_table
from regent._parallel.deferred.graph import default_dtype
from regent._parallel.deferred.tensor import has_memory
from regent._parallel.parallelize import parallelize
from regent._parallel.plan_reading import PlanOrFunction
from regent._sharding.placements import Placements
from regent._tensor.activation import Activation
from regent._tensor.containers import map_tensors
from regent._tensor.mesh import Mesh
from regent._tensor.sharded.distribute import distribute, gather
from regent._tensor.tensor import WrapperTensor
from regent._torch.device import device_module
from regent._verify.tracing import BoundaryKey, BoundaryTracer

_LOSS = object()
_SHOWN = 8
#: Models have float32 parts whatever their dtype, so no more precision than that is asked for.
_FINEST = torch.finfo(torch.float32).eps
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
_ALPHA_DROPOUTS = (nn.AlphaDropout, nn.FeatureAlphaDropout)


@dataclass(frozen=True)
class Check:
    """One value's distances from the float64 run's, as Euclidean norms."""

    what: str
    #: The norm of the float64 value.
    size: float
    plain: float
    mesh: float
    allowed: float

    def __bool__(self) -> bool:
        return self.mesh <= self.allowed < math.inf


@dataclass(frozen=True)
class VerifyReport:
    """True if the loss and every gradient differ by no more than rounding."""

    loss: Check
    gradients: dict[str, Check]
    #: The first module that diverges, ``""`` being the root or the step itself, and whether in
    #: ``"forward"`` or ``"backward"``. None if all is well.
    module: str | None = None
    phase: str | None = None
    #: The value that shows it.
    evidence: Check | None = None
    notes: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return all((self.loss, *self.gradients.values()))

    def __repr__(self) -> str:
        count = len(self.gradients)
        if self:
            verdict = f"OK: the loss and {count} gradients match one process up to rounding."
            return "\n".join([verdict, *self.notes])
        wrong = [check for check in self.gradients.values() if not check]
        loss = "matches" if self.loss else "differs"
        lines = [f"FAILED: the loss {loss}, and {len(wrong)} of {count} gradients differ."]
        checks = [self.loss, *wrong[:_SHOWN]]
        if self.evidence is not None:
            where = repr(self.module) if self.module else "the root module, or the step itself,"
            lines.append(f"The first to diverge is {where} in {self.phase}.")
            checks = list(dict.fromkeys([self.evidence, *checks]))
        rows = [("distance from float64", "one process", "mesh", "allowed", "")]
        for check in checks:
            figures = [f"{x / (check.size or 1):.1e}" for x in (check.plain, check.mesh)]
            allowed = f"{check.allowed / (check.size or 1):.1e}"
            rows.append((check.what, figures[0], figures[1], allowed, "" if check else "<"))
        lines.append(format_table(rows))
        if wrong[_SHOWN:]:
            lines.append(f"... and {len(wrong) - _SHOWN} more in .gradients")
        return "\n".join([*lines, *self.notes])


def verify(
    module: nn.Module,
    step: Callable[..., torch.Tensor],
    mesh: Mesh,
    plan: PlanOrFunction | None = None,
    *,
    fully_shard: Dims | None = None,
    inputs: Sequence[object] = (),
    placements: Placements | Sequence[Placements | None] | None = None,
) -> VerifyReport:
    """Run ``step(model, *inputs).backward()`` in float64, plainly and on `mesh`, and compare.

    Each run has its own copy of `module`, which is plain and stays untouched. A mesh draws other
    random numbers than one process, so dropout is off in the copies, and a step that still draws
    is refused. This process holds the float64 activations, so use a small batch.

    Args:
        step: Returns the loss.
        plan, fully_shard: As for `parallelize`.
        placements: How to `distribute` the inputs: one ``{axis: placement}`` for all, or a
            sequence with one for each.

    Returns:
        A report that is true if all is well, and otherwise names the first module that diverges.
    """
    _check_module(module)
    if not isinstance(inputs, tuple | list):
        raise TypeError("inputs is a tuple of the step's arguments, as in inputs=(batch,)")
    if placements is None or isinstance(placements, Mapping):
        placements = [placements] * len(inputs)
    if len(placements) != len(inputs):
        raise ValueError(f"placements has {len(placements)} entries, for {len(inputs)} inputs")

    with Activation(None), torch.enable_grad(), torch.random.fork_rng(_gpus()):
        template = copy.deepcopy(module)
        template.zero_grad()
        dropouts = _turn_off_dropout(template)
        inputs = gather(list(inputs))
        placed = parallelize(copy.deepcopy(template), mesh, plan, fully_shard)
        sharded = [distribute(x, mesh, **p or {}) for x, p in zip(inputs, placements, strict=True)]
        comparison = _ReferenceValues()
        with default_dtype(torch.float64):
            wide = copy.deepcopy(template).double()
            tracer = _run("float64", wide, step, map_tensors(_widened, inputs), comparison.keep)
        _run("plain", template, step, map_tensors(_cloned, inputs), comparison.measure_plain)
        _run("mesh", placed, step, sharded, comparison.measure_mesh)
        names = [name for name, _ in template.named_parameters()]
        return _report(comparison, tracer, names, dropouts)


def _check_module(module: nn.Module) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(f"verify takes an nn.Module, got {type(module).__name__}")
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if isinstance(tensor, WrapperTensor) or not has_memory(tensor):
            where = "on a mesh" if isinstance(tensor, WrapperTensor) else "deferred"
            where = "on the meta device" if tensor.is_meta else where
            raise ValueError(
                f"verify needs a plain module with values, and {name} is {where}. "
                "Pass the module as it was before parallelize, and its plan."
            )


# The three runs


def _turn_off_dropout(root: nn.Module) -> int:
    """Training mode stays on, because batch norm has other code for it."""
    count = 0
    for module in root.modules():
        for name, value in list(vars(module).items()):
            is_layer = name == "p" and isinstance(module, _DROPOUTS + _ALPHA_DROPOUTS)
            is_rate = any(word in name for word in ("dropout", "pdrop", "drop_prob", "drop_path"))
            if (is_layer and value) or (is_rate and isinstance(value, float) and 0 < value <= 1):
                setattr(module, name, 0.0)
                count += 1
    return count


def _gpus() -> range:
    return range(device_module.device_count() if device_module.is_initialized() else 0)


def _random_state() -> torch.Tensor:
    return torch.cat([torch.get_rng_state(), *map(device_module.get_rng_state, _gpus())])


def _cloned(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return _cloned(tensor.double() if tensor.is_floating_point() else tensor)


def _run(
    name: str,
    model: nn.Module,
    step: Callable[..., torch.Tensor],
    inputs: Sequence[object],
    observe: Callable[[Hashable, torch.Tensor], None],
) -> BoundaryTracer:
    state = _random_state()

    def refuse_draws(module: str) -> None:
        if name == "float64" and not torch.equal(state, _random_state()):
            raise ValueError(
                f"{repr(module) if module else 'the step'} draws random numbers, and a mesh would "
                "draw others. Call module.eval() first, or pass the random values as inputs."
            )

    try:
        tracer = BoundaryTracer(model, observe, refuse_draws)
        loss = step(model, *inputs)
        refuse_draws("")
        if not (torch.is_tensor(loss) and loss.numel() == 1):
            got = f"shape {list(loss.shape)}" if torch.is_tensor(loss) else type(loss).__name__
            raise TypeError(f"the step must return the loss, a tensor of one element; got {got}")
        observe(_LOSS, loss)
        if loss.requires_grad:
            loss.backward()
        for key, p in model.named_parameters():
            if p.requires_grad:
                observe(key, torch.zeros_like(p) if p.grad is None else p.grad)
    except Exception as error:
        error.add_note(f"This was in the {name} run of regent.verify.")
        raise
    return tracer


# Comparing them


def _plain(value: torch.Tensor) -> torch.Tensor:
    value = gather(value).detach()
    value = value.to_dense() if value.is_sparse else value
    return value.to("cpu", torch.promote_types(value.dtype, torch.float64), copy=True)


def _norm(value: torch.Tensor) -> float:
    norm = torch.linalg.vector_norm(value).item()
    return math.inf if math.isnan(norm) else norm


class _ReferenceValues:
    """Holds the float64 values, and of the other runs only their distances."""

    def __init__(self) -> None:
        self._exact: dict[Hashable, torch.Tensor] = {}
        self._plain: dict[Hashable, tuple[float, float]] = {}
        self._mesh: dict[Hashable, float] = {}

    def keep(self, key: Hashable, value: torch.Tensor) -> None:
        self._exact[key] = _plain(value)

    def measure_plain(self, key: Hashable, value: torch.Tensor) -> None:
        epsilon = max(torch.finfo(value.dtype).eps, _FINEST)
        self._plain[key] = self._distance(key, value), epsilon

    def measure_mesh(self, key: Hashable, value: torch.Tensor) -> None:
        self._mesh[key] = self._distance(key, value)

    def _distance(self, key: Hashable, value: torch.Tensor) -> float:
        exact = self._exact.get(key)
        if exact is None or exact.shape != value.shape:
            return math.inf
        # Masks hold infinities, and the two of them are no distance apart.
        value = _plain(value)
        return _norm(torch.where(value == exact, 0, value - exact))

    def size(self, key: Hashable) -> float:
        return _norm(self._exact[key].nan_to_num(0, 0, 0))

    def has(self, key: Hashable) -> bool:
        return key in self._exact and key in self._plain and key in self._mesh

    def check(self, key: Hashable, what: str, neighbours: Sequence[Hashable] = ()) -> Check:
        (plain, epsilon), size = self._plain[key], self.size(key)
        # If its terms cancel, as a bias's do before a norm, its size says nothing about theirs.
        largest = max([size, *map(self.size, neighbours)])
        scale = largest if size <= max(8 * plain, _FINEST * largest) else size
        noise = max(plain, scale * epsilon / 2)
        # Another order of summation can round many times worse. Only fine noise has room for that.
        allowed = max(4 * noise, min(64 * noise, 1e-3 * scale))
        return Check(what, size, plain, self._mesh[key], allowed)


def _report(
    comparison: _ReferenceValues, tracer: BoundaryTracer, names: list[str], dropouts: int
) -> VerifyReport:
    owned: dict[str, list[str]] = {}
    for name in filter(comparison.has, names):
        owned.setdefault(name.rpartition(".")[0], []).append(name)
    loss = comparison.check(_LOSS, "loss")
    gradients = {
        name: comparison.check(name, f"gradient of {name}", siblings)
        for siblings in owned.values()
        for name in siblings
    }
    notes = ["Dropout was off in all three runs."] if dropouts else []
    if any(check.allowed == math.inf for check in (loss, *gradients.values())):
        notes.append("Some values are not finite in one process either, so they cannot be judged.")
    if not all((loss, *gradients.values())):
        for module, phase, check in _checks_in_order(comparison, tracer, loss, gradients, owned):
            if check.mesh > check.allowed:
                return VerifyReport(loss, gradients, module, phase, check, notes)
    return VerifyReport(loss, gradients, notes=notes)


def _checks_in_order(
    comparison: _ReferenceValues,
    tracer: BoundaryTracer,
    loss: Check,
    gradients: Mapping[str, Check],
    owned: Mapping[str, list[str]],
) -> Iterator[tuple[str, str, Check]]:
    """Every value in the order that it is computed, with the module whose code computes it."""

    def at(boundary: BoundaryKey, caller: str, backward: bool) -> Iterator[tuple[str, str, Check]]:
        if comparison.has(key := (boundary, backward)):
            what = f"{boundary.side} {boundary.position} of {boundary.module or 'the root'}"
            culprit = boundary.module if (boundary.side == "input") == backward else caller
            check = comparison.check(key, f"gradient of {what}" if backward else what)
            yield culprit, "backward" if backward else "forward", check

    for entry in tracer.order:
        if not isinstance(entry, str):
            yield from at(*entry, backward=False)
    yield "", "forward", loss
    # A gradient is complete when backward has passed the first use of its parameter.
    began = {e: k for k, e in reversed(list(enumerate(tracer.order))) if isinstance(e, str)}
    complete: dict[int, list[str]] = {}
    for owner in owned:
        user = owner
        while user and user not in began:  # Never called, as a ParameterList is not.
            user = user.rpartition(".")[0]
        complete.setdefault(began.get(user, -1), []).append(owner)
    for position in reversed(range(-1, len(tracer.order))):
        for owner in complete.get(position, ()):
            yield from ((owner, "backward", gradients[name]) for name in owned[owner])
        if position >= 0 and not isinstance(entry := tracer.order[position], str):
            yield from at(*entry, backward=True)
