"""Run one model in one column, and compare its loss and gradients with one process's."""

import dataclasses
import enum
import functools
import re
import traceback
from collections.abc import Callable

import torch

import regent
from regent import S

#: A value may be off by this share of its tensor's largest element...
RELATIVE = 1e-4
#: ...plus this many times what rounding the weights differently does to it in one process.
ROUNDING = 10
#: A model whose tolerance comes to more than this share cannot be judged...
LOOSEST = 0.01
#: ...unless it is under this share of its largest gradient. A key's bias has only rounding.
NEGLIGIBLE = 1e-5
#: Among a step's results, a remark on one that is right.
NOTE = "note"


class Outcome(enum.Enum):
    RIGHT = "right"
    WRONG = "wrong"
    RAISES = "raises"
    NOT_RUN = "does not run in one process"


@dataclasses.dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    reason: str = ""
    details: str = ""
    #: How often the step waited for the workers.
    round_trips: int = 0


def step(model, batch, loss_of):
    loss = loss_of(model, batch)
    loss.backward()
    return {"loss": loss.detach()} | {name: p.grad for name, p in model.named_parameters()}


def split_by_rows(**options):
    def run(mesh, model, batch, loss_of):
        regent.parallelize(model, mesh, **options)
        return step(model, regent.distribute(batch, mesh, dp=S(0)), loss_of)

    return run


def under_torch_compile(mesh, model, batch, loss_of):
    """Workers compile what repeats, so the step that counts is the third."""
    regent.parallelize(model, mesh).compile(backend="aot_eager")
    for _ in range(3):
        model.zero_grad()
        result = step(model, regent.distribute(batch, mesh, dp=S(0)), loss_of)
    return result


def under_regent_compile(mesh, model, batch, loss_of):
    """The step that counts is the fourth, which is replayed if any is."""
    compiled = regent.compile(functools.partial(step, regent.parallelize(model, mesh)))
    for _ in range(4):
        model.zero_grad()
        result = compiled(regent.distribute(batch, mesh, dp=S(0)), loss_of)
    is_replayed = compiled.explain().endswith("was replayed.")
    return result if is_replayed else result | {NOTE: " ".join(compiled.explain().split())}


@dataclasses.dataclass(frozen=True)
class Column:
    mesh: dict[str, int]
    #: Takes the mesh and the arguments of `step`, and returns its result.
    run: Callable
    start: Callable = regent.local_proc_mesh


COLUMNS = {
    "data parallel": Column({"dp": 2}, split_by_rows()),
    "fully sharded": Column({"dp": 2}, split_by_rows(fully_shard="dp")),
    "regent.compile": Column({"dp": 2}, under_regent_compile),
    "torch.compile": Column({"dp": 2, "device": "cpu"}, under_torch_compile, regent.proc_mesh),
}


def _largest(tensor):
    return tensor.abs().max().item() if tensor.numel() else 0.0


def _rounded_differently(entry, seed):
    model, batch = entry.build()
    torch.manual_seed(seed)  # Any randomness that is left shows as a difference.
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter.mul_(1 + torch.finfo(parameter.dtype).eps * torch.randn_like(parameter))
    return step(model, batch, entry.loss)


def reference(entry):
    """One process's results, and each one's tolerance. Raises if they could hide a fault."""
    expected = step(*entry.build(), entry.loss)
    others = [_rounded_differently(entry, seed) for seed in (1, 2, 3)]
    scales = {name: _largest(value) for name, value in expected.items() if value is not None}
    largest = max((scale for name, scale in scales.items() if name != "loss"), default=0.0)
    if not largest:
        raise ValueError("every gradient is zero")
    tolerances = {}
    for name, scale in scales.items():
        if not expected[name].isfinite().all():
            raise ValueError(f"{name} is not finite")
        rounding = max(_largest(other[name] - expected[name]) for other in others)
        tolerances[name] = RELATIVE * scale + ROUNDING * rounding
        if tolerances[name] > max(LOOSEST * scale, NEGLIGIBLE * largest):
            raise ValueError(f"{name} differs from one run to the next")
    return expected, tolerances


def differences(actual, expected, tolerances):
    """A phrase for each result that is not one process's."""
    for name in sorted(actual.keys() ^ expected.keys()):
        yield f"{name} is {'missing' if name in expected else 'unexpected'}"
    for name, wanted in expected.items():
        got = actual.get(name, wanted)
        if _describe(got) != _describe(wanted):
            yield f"{name} is {_describe(got)}, not {_describe(wanted)}"
        elif wanted is not None and not (error := _largest(got - wanted)) <= tolerances[name]:
            scale = f"largest element {_largest(wanted):.1e}, tolerance {tolerances[name]:.1e}"
            yield f"{name} is off by {error:.1e} ({scale})"


def _describe(value):
    return "None" if value is None else f"{value.dtype}{list(value.shape)}"


def _failure(outcome, error):
    """The error's first line, and the innermost line of the model that led to it."""
    details = "".join(traceback.format_exception(error))
    lines = re.findall(
        r'(?:transformers|diffusers)/models/\S*?(\w+\.py)(?:", line |:)(\d+)', details
    )
    where = f" ({':'.join(lines[-1])})" if lines else ""
    message = " ".join(str(error).split())[:200]
    return Verdict(outcome, f"{type(error).__name__}: {message}{where}", details)


def judge(entry, column):
    """With no column, this only checks that the model runs in one process."""
    try:
        expected, tolerances = reference(entry)
    except Exception as error:
        return _failure(Outcome.NOT_RUN, error)
    if column is None:
        return Verdict(Outcome.RIGHT)

    found = []
    try:
        with column.start(**column.mesh) as mesh:
            actual = column.run(mesh, *entry.build(), entry.loss)
            round_trips, note = mesh.stats()["round_trips"], actual.pop(NOTE, "")
            found = list(differences(regent.gather(actual), expected, tolerances))
    except Exception as error:
        if not found:  # An error at closing does not excuse a wrong value.
            return _failure(Outcome.RAISES, error)
    if found:
        reason = f"{len(found)} of {len(expected)} differ: {found[0]}"
        return Verdict(Outcome.WRONG, reason, "\n".join(found))
    return Verdict(Outcome.RIGHT, note, round_trips=round_trips)
