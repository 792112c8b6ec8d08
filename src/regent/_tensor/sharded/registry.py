"""Sharding rules for users' own operators."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from regent import _torch
from regent._sharding.placements import nearest
from regent._sharding.rule import RULES, Rule, key_of
from regent._tensor.places import Place


def register_rule(
    op: Any,
    notation: str,
    *,
    linear: str | Sequence[Sequence[int]] = (),
    whole: str = "",
    once: Sequence[int] = (),
) -> None:
    """Say how a custom operator runs on shards, as in ``"m k, k n -> m n"``.

    Words label the dimensions of each tensor argument and result. The operator must give the
    right shard when all dimensions of one label are split alike. Splitting a label that a result
    lacks must give terms of a sum. ``...`` is any number of dimensions and ``_`` one that is
    never split.

    Args:
        op: A `torch.library.custom_op`, or an operator under ``torch.ops``.
        linear: Where pending sums may pass through: ``"separately"`` if it is linear in each
            tensor, ``"jointly"`` if in all together, or sets of tensor positions.
        whole: Labels that must not be split, separated by spaces.
        once: Positions of terms, such as a bias, that one rank alone must add to a sum.
    """
    operator = _torch.as_operator(op)
    if operator is None:
        raise TypeError(f"expected a custom_op or an operator under torch.ops, got {op!r}")
    rule = Rule(notation, linear=linear, whole=whole, once=once)
    labels, count = re.findall(r"\w+", notation), notation.partition("->")[0].count(",") + 1
    for label in whole.split():
        if label not in labels:
            raise ValueError(f"the rule has no label {label!r}.{nearest(label, labels)}")
    for positions in (once, *(() if isinstance(linear, str) else linear)):
        if not isinstance(positions, Sequence) or any(at not in range(count) for at in positions):
            raise ValueError(f"expected positions among {count} tensors, got {positions!r}")
    RULES[key_of(operator)] = rule
    Place.forget_plans()
