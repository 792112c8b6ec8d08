"""Random operators. Each element depends on the call's seed and its global index alone.

Element i of the whole tensor, counted row-major, gets output i of a SplitMix64 stream, which
can be computed without those before it. So a rank draws only what it holds, and every mesh
gives the same values. The ``generator`` argument plays no part.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from regent._ir.layout import Factor, Sharding
from regent._ir.schemas import NamedArgs
from regent._ir.specs import Spec, contiguous_strides
from regent._sharding.rank_context import Shard
from regent._sharding.rule import Call, Factors, labels, rule, table

#: Turns 64 random bits per element into values, given the arguments. It may overwrite the bits.
Draw: TypeAlias = Callable[[Tensor, NamedArgs, torch.dtype], Tensor]

_STEP = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
_SIGN, _WORD = 1 << 63, 1 << 64
#: Elements hashed at a time: what fits a CPU's cache, or what hides a GPU's launch cost.
_CPU_BLOCK, _GPU_BLOCK = 1 << 15, 1 << 22


def _signed(number: int) -> int:
    """The int64 with the same low 64 bits."""
    return (number + _SIGN) % _WORD - _SIGN


def _origin(seed: int) -> int:
    """Where a seed's stream starts. Hashing it keeps the streams of related seeds apart."""
    word = (seed + _STEP) % _WORD
    for shift, multiplier in _ROUNDS:
        word = (word ^ word >> shift) * multiplier % _WORD
    return word ^ word >> 31


def _xorshift(bits: Tensor, shift: int, scratch: Tensor | None = None) -> Tensor:
    shifted = torch.bitwise_right_shift(bits, shift, out=scratch)
    return bits.bitwise_xor_(shifted.bitwise_and_((1 << 64 - shift) - 1))


def _blocks(
    seed: int, owned: Sequence[range], sizes: Sequence[int], device: torch.device
) -> Iterator[tuple[tuple[int | slice, ...], Tensor]]:
    """``(where, bits)`` for each block of the box `owned` of a tensor of these sizes.

    SplitMix64's last xorshift leaves the high bits alone, so it is left to draws that need it.
    """
    limit = _CPU_BLOCK if device.type == "cpu" else _GPU_BLOCK
    lengths = [len(span) for span in owned]
    steps = [stride * _STEP for stride in contiguous_strides(sizes)]
    cut = next(dim for dim in range(len(sizes)) if math.prod(lengths[dim + 1 :]) <= limit)
    rows = min(lengths[cut], limit // math.prod(lengths[cut + 1 :]))
    # The counters of any two blocks differ by a constant.
    pattern = torch.zeros((), dtype=torch.int64, device=device)
    for length, step in zip([rows, *lengths[cut + 1 :]], steps[cut:], strict=True):
        pattern = pattern[..., None] + torch.arange(length, device=device).mul_(_signed(step))
    buffer, spare = torch.empty_like(pattern), torch.empty_like(pattern)
    first = _origin(seed) + sum(span.start * step for span, step in zip(owned, steps, strict=True))
    for corner in itertools.product(*map(range, lengths[:cut]), range(0, lengths[cut], rows)):
        start, count = corner[-1], min(rows, lengths[cut] - corner[-1])
        offset = first + sum(at * step for at, step in zip(corner, steps, strict=False))
        bits = torch.add(pattern[:count], _signed(offset), out=buffer[:count])
        scratch = spare[:count]
        for shift, multiplier in _ROUNDS:
            _xorshift(bits, shift, scratch).mul_(_signed(multiplier))
        yield (*corner[:-1], slice(start, start + count)), bits


def _fill(
    out: Tensor, sharding: Sharding | None, shard: Shard, draw: Draw, args: NamedArgs
) -> Tensor:
    """Fill `out`, this rank's shard of a tensor. Tensors in `args` broadcast to it."""
    assert sharding is not None
    if not out.numel():
        return out
    factors = [factor for cut in sharding.cuts for factor in cut] or [Factor(1)]
    owned = [factor.owned(shard.mesh, shard.point) for factor in factors]
    lengths = [len(span) for span in owned]
    box = out.view(lengths)
    tensors = {k: v.expand(out.shape).view(lengths) for k, v in args.items() if torch.is_tensor(v)}
    for where, bits in _blocks(shard.seed, owned, [f.size for f in factors], out.device):
        box[where].copy_(draw(bits, args | {k: v[where] for k, v in tensors.items()}, out.dtype))
    return out


def _require(holds: Tensor, message: str) -> None:
    if holds.device.type != "cpu":  # An index out of range raises without a wait for the device.
        holds.new_empty(1).index_select(0, holds.all().logical_not().long().view(1))
    elif not holds.all():
        raise RuntimeError(message)


def _centred(bits: Tensor) -> Tensor:
    """Uniform on (-1, 1), without the ends."""
    return bits.bitwise_right_shift_(11).bitwise_or_(1).double().mul_(2.0**-52)


def _unit(bits: Tensor) -> Tensor:
    """Uniform on (0, 1), without the ends."""
    return _centred(bits).add_(1).mul_(0.5)


def _bernoulli(bits: Tensor, args: NamedArgs, dtype: torch.dtype) -> Tensor:
    p = args["p" if "p" in args else "self"]
    if isinstance(p, Tensor):
        _require((p >= 0) & (p <= 1), "bernoulli expects every probability to be in [0, 1]")
        return _unit(bits) < p
    return bits.lt_(min(int(p * _WORD), _WORD - 1) - _SIGN)


def _uniform(bits: Tensor, args: NamedArgs, dtype: torch.dtype) -> Tensor:
    low, high = args.get("from", 0.0), args.get("to", 1.0)
    values = _unit(bits).mul_(high - low).add_(low).to(dtype)
    return values.masked_fill_(values == high, low)  # Rounding can reach the excluded end.


def _normal(bits: Tensor, args: NamedArgs, dtype: torch.dtype) -> Tensor:
    mean, std = args.get("mean", 0.0), args.get("std", 1.0)
    if isinstance(std, Tensor):
        _require(std >= 0, "normal expects all elements of std >= 0.0")
    return _centred(bits).erfinv_().mul_(math.sqrt(2)).mul_(std).add_(mean)


def _log_normal(bits: Tensor, args: NamedArgs, dtype: torch.dtype) -> Tensor:
    return _normal(bits, args, dtype).exp_()


def _exponential(bits: Tensor, args: NamedArgs, dtype: torch.dtype) -> Tensor:
    values = _unit(bits).log_().mul_(-1 / args.get("lambd", 1.0))
    # Samplers divide by these, so none may round to zero.
    return values.clamp_(min=torch.finfo(dtype).tiny * torch.finfo(dtype).eps)


def _cauchy(bits: Tensor, args: NamedArgs, dtype: torch.dtype) -> Tensor:
    return _centred(bits).mul_(math.pi / 2).tan_().mul_(args["sigma"]).add_(args["median"])


def _geometric(bits: Tensor, args: NamedArgs, dtype: torch.dtype) -> Tensor:
    return _unit(bits).log_().mul_(1 / math.log1p(-args["p"])).ceil_()


def _integers(bits: Tensor, args: NamedArgs, dtype: torch.dtype) -> Tensor:
    low: int = args["from"] if "from" in args else args.get("low", 0)
    high = args.get("to", args.get("high"))
    if high is None and dtype.is_floating_point:
        high = int(2 / torch.finfo(dtype).eps) + 1
    elif high is None:
        high = 2 if dtype == torch.bool else torch.iinfo(dtype).max + 1
    bits, span = _xorshift(bits, 31), high - low
    if span < _SIGN:
        return bits.remainder_(span).add_(low)
    if span < _WORD:  # The same remainder, of the unsigned number ``bits + 2**63``.
        bits = torch.where(bits < span - _SIGN, bits, bits - _signed(span))
    return bits.add_(_signed(low + _SIGN))


def _sample(draw: Draw, spec: Spec, in_place: bool, shard: Shard, args: NamedArgs) -> Tensor:
    # On empty tensors the kernel checks the other arguments, and draws nothing.
    shard.kernel({k: v.new_empty(0) if torch.is_tensor(v) else v for k, v in args.items()})
    out = args["self"] if in_place else spec.with_shape(shard.shape()).empty()
    return _fill(out, shard.outputs[0], shard, draw, args)


def _elementwise(draw: Draw, call: Call) -> Factors | None:
    out = call.output
    if out.dtype.is_complex or not call.operands or isinstance(call.get("high"), Spec):
        return None
    local = partial(_sample, draw, out, call.op.overloadpacket.__name__.endswith("_"))
    return Factors([labels(spec) for spec in call.operands], [labels(out)], local=local)


_DRAWS: dict[str, Draw] = {
    "bernoulli": _bernoulli,
    **dict.fromkeys(("uniform", "rand_like"), _uniform),
    **dict.fromkeys(("normal", "normal_functional", "randn_like"), _normal),
    **dict.fromkeys(("random", "randint_like"), _integers),
    "log_normal": _log_normal,
    "exponential": _exponential,
    "cauchy": _cauchy,
    "geometric": _geometric,
}
table({name: partial(_elementwise, draw) for name, draw in _DRAWS.items()})


@rule("native_dropout")
def _dropout(call: Call) -> Factors:
    dims = labels(call["input"])
    return Factors([dims], [dims, dims], local=None if call["train"] is False else _drop)


def _drop(shard: Shard, args: NamedArgs) -> tuple[Tensor, Tensor]:
    x, keep = args["input"], 1 - args["p"]
    if not 0 <= keep <= 1:
        raise RuntimeError(f"dropout probability has to be between 0 and 1, but got {args['p']}")
    mask = torch.empty_like(x, dtype=torch.bool)
    _fill(mask, shard.outputs[1], shard, _bernoulli, {"p": keep})
    return (x * mask).mul_(1 / keep if keep else 0.0), mask


@rule("multinomial")
def _multinomial(call: Call) -> Factors:
    dims = labels(call["self"], [-1])
    return Factors([dims], [dims], local=_choose)


def _choose(shard: Shard, args: NamedArgs) -> Tensor:
    weights, count = args["self"], args["num_samples"]
    if count <= 0 or not weights.is_floating_point():
        return shard.kernel(args)  # It refuses these.
    _require(
        (weights >= 0) & weights.isfinite() & (weights > 0).any(-1, keepdim=True),
        "multinomial expects finite, non-negative probabilities with a positive sum",
    )
    if args["replacement"] and count > 1:
        totals = weights.cumsum(-1, dtype=torch.float64).contiguous()
        points = _fill(totals.new_empty(shard.shape()), shard.outputs[0], shard, _uniform, {})
        return torch.searchsorted(totals / totals[..., -1:], points, right=True)
    # A race: each category arrives after an exponential wait, at a rate that is its weight.
    waits = torch.empty_like(weights, dtype=torch.float64)
    _fill(waits, shard.inputs[0], shard, _exponential, {})
    speeds = torch.where(weights > 0, weights / waits, -waits)
    return speeds.topk(count).indices
