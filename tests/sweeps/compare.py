"""Judge one OpInfo entry: does it do on remote tensors what it does on plain ones?"""

from __future__ import annotations

import contextlib
import enum
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.sweeps.cases import Case, Place, cases_of, copy_with_layout

#: Entries whose results hold whatever was in memory.
UNINITIALISED = {
    *("empty", "empty_like", "empty_permuted", "empty_strided"),
    *("new_empty", "new_empty_strided"),
}
DRAWS = 48
#: The Kolmogorov-Smirnov distance that two sets of draws from one distribution exceed
#: once in a million times.
_DISTANCE = math.sqrt(math.log(2 / 1e-6) / DRAWS)

Seen = dict[str, list[Any]]


class Outcome(enum.Enum):
    PASS = "pass"
    REFUSED = "refused"
    WRONG = "WRONG VALUE"
    #: Plain PyTorch ran none of the entry's cases.
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    cases: int
    reason: str = ""


@dataclass(frozen=True)
class Subject:
    """The kind of tensor under test."""

    #: Entered around each run, so that factories make such tensors.
    context: Callable[[], contextlib.AbstractContextManager[Any]]
    #: Makes one from a plain tensor, inside `context`.
    to_remote: Place
    #: Makes plain tensors of those in a container.
    to_plain: Callable[[Any], Any]
    #: Makes the plain tensor that is laid out as the result of `to_remote` is.
    to_reference: Place = copy_with_layout
    #: Another subject whose random values this one must reproduce exactly.
    draws_like: Subject | None = None
    #: Says how the last run was set up.
    describe: Callable[[], str] = str

    def observe(self, case: Case, expected: Seen) -> Seen:
        with self.context():
            seen = case.run(self.to_remote)
        _same_metadata(seen, expected)
        return self.to_plain(seen)


class Mismatch(Exception):
    """The subject gave an answer, and it is not plain PyTorch's."""


def judge(
    entry: Any,
    subjects: Subject | Callable[[Case], Subject],
    cap: int,
    seed: int = 0,
    dtype: torch.dtype = torch.float32,
    device: str = "cpu",
) -> Verdict:
    count, refusal = 0, ""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for case in cases_of(entry, cap, seed, dtype, device):
            subject = subjects(case) if callable(subjects) else subjects
            try:
                expected = case.run(subject.to_reference)
            except Exception:
                continue
            count += 1
            try:
                _compare(case, expected, subject)
            except Mismatch as error:
                if not _eager_reads_garbage(case, expected, subject.to_reference):
                    return Verdict(Outcome.WRONG, count, f"{case}{subject.describe()}: {error}")
                count -= 1
            except Exception as error:
                refusal = refusal or f"{case}{subject.describe()}: {type(error).__name__}: {error}"
    if refusal:
        return Verdict(Outcome.REFUSED, count, refusal)
    return Verdict(Outcome.PASS if count else Outcome.SKIPPED, count)


def _compare(case: Case, expected: Seen, subject: Subject) -> None:
    wanted = expected
    if _is_random(case):
        if subject.draws_like is None:
            draws = _draws(lambda: subject.observe(case, expected))
            _same_distribution(draws, _draws(lambda: case.run(subject.to_reference)))
            return
        torch.default_generator.manual_seed(0)
        wanted = subject.draws_like.observe(case, expected)
    # The first run makes the plans and is checked by the workers. The second takes the fast path.
    for cache in ("cold", "warm"):
        torch.default_generator.manual_seed(0)
        if difference := _difference(case, subject.observe(case, expected), wanted):
            raise Mismatch(f"{cache}, {difference}")


def _difference(case: Case, seen: Seen, expected: Seen) -> str | None:
    for label, actual, wanted in _pairs(seen, expected):
        if case.entry.name in UNINITIALISED and not label.startswith("inputs"):
            continue
        if isinstance(wanted, torch.Tensor | float | complex):
            try:
                torch.testing.assert_close(actual, wanted, equal_nan=True, check_device=False)
            except AssertionError as error:
                return f"{label}: {error}"
        elif actual != wanted:
            return f"{label}: {actual!r} is not {wanted!r}"
    return None


def _eager_reads_garbage(case: Case, expected: Seen, place: Place) -> bool:
    """Whether plain PyTorch has no one answer: it changes when new memory is filled with NaN."""
    if _is_random(case):
        return False
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        return _difference(case, case.run(place), expected) is not None
    finally:
        torch.use_deterministic_algorithms(False)


def _pairs(seen: Seen, expected: Seen) -> Any:
    for part, values in expected.items():
        if len(seen[part]) != len(values):
            raise Mismatch(f"{len(seen[part])} {part} instead of {len(values)}")
        for index, pair in enumerate(zip(seen[part], values, strict=True)):
            yield f"{part}[{index}]", *pair


def _same_metadata(seen: Seen, expected: Seen) -> None:
    def metadata(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.shape, value.dtype, value.device.type, value.requires_grad
        return type(value)

    for label, actual, wanted in _pairs(seen, expected):
        if metadata(actual) != metadata(wanted):
            raise Mismatch(f"{label} is {metadata(actual)} instead of {metadata(wanted)}")


def _generator_states() -> torch.Tensor:
    on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return torch.cat([torch.get_rng_state(), *on_gpus])


class _DrawDetector(TorchDispatchMode):
    drew = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **(kwargs or {}))
        before = _generator_states()
        result = func(*args, **(kwargs or {}))
        self.drew |= not torch.equal(before, _generator_states())
        return result


def _is_random(case: Case) -> bool:
    with _DrawDetector() as detector, contextlib.suppress(Exception):
        case.run(copy_with_layout)
    return detector.drew


def _draws(observe: Callable[[], Seen]) -> torch.Tensor:
    """One row of statistics for each of many independent runs."""
    rows = []
    for seed in range(DRAWS):
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(seed)
        with mock.patch("torch.manual_seed"):  # OpInfo pins the seed of most random entries.
            seen = observe()
        tensors = [v for values in seen.values() for v in values if isinstance(v, torch.Tensor)]
        rows.append([number for tensor in tensors for number in _statistics(tensor)])
    return torch.tensor(rows, dtype=torch.float64).nan_to_num()


def _statistics(tensor: torch.Tensor) -> list[float]:
    flat = tensor.detach().flatten().double()
    if not len(flat):
        return []
    summaries = (flat.mean(), flat.std(correction=0), flat.min(), flat.max(), flat[0], flat[-1])
    return [summary.item() for summary in summaries]


def _same_distribution(actual: torch.Tensor, wanted: torch.Tensor) -> None:
    for a, b in ((actual, wanted), (wanted, actual)):
        # A statistic that never varies may still differ by float32's rounding.
        reach = a + 1e-5 + 1.3e-6 * a.abs()
        lead = (a[:, None] <= a).double().mean(0) - (b[:, None] <= reach).double().mean(0)
        if lead.numel() and lead.max() > _DISTANCE:
            raise Mismatch(f"the distributions are {lead.max():.2f} apart")
