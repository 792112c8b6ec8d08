"""`local_map` and ``no_typecheck(out_types=)`` put declared types around a function."""

import collections

import pytest
import torch

from regent import I, P, R, S, SpmdTypeError, V, spmd
from regent.spmd import Infer, PartitionSpec, SpmdType

Pair = collections.namedtuple("Pair", "first second")


def on_tp(tensor):
    """Its type there, as S(i) if it has a spec."""
    dims = [dim for dim, entry in enumerate(spmd.get_partition_spec(tensor) or ()) if entry]
    return S(*dims) if dims else spmd.get_axis_local_type(tensor, "tp")


def test_the_body_is_checked_locally_and_global_mode_resumes(typed):
    x = typed((2, 4), tp=S(1))
    with spmd.typecheck(local=False):
        y = spmd.local_map(out_types={"tp": S(1)})(lambda x: x.softmax(1))(x)
        assert on_tp(y) == S(1)
        with pytest.raises(SpmdTypeError):
            y.softmax(1)


@pytest.mark.parametrize(
    "leaf",
    [
        {"tp": S(1)},
        PartitionSpec(None, "tp"),
        ({"dp": R}, PartitionSpec(None, "tp")),
        SpmdType({"tp": V}, PartitionSpec(None, "tp")),
    ],
    ids=["dict", "spec", "pair", "SpmdType"],
)
@pytest.mark.parametrize("decorator", [spmd.local_map, spmd.no_typecheck])
def test_types_mirror_the_structure_of_the_values(typed, decorator, leaf):
    @decorator(in_types=(leaf, None), out_types={"a": [leaf, None], "b": Pair(leaf, leaf)})
    def function(x, n):
        return {"a": [x * n, n], "b": Pair(x + n, x - n)}

    result = function(typed((2, 4), tp=S(1)), 3)
    assert [on_tp(y) for y in (result["a"][0], *result["b"])] == [S(1)] * 3
    with pytest.raises(SpmdTypeError, match=r"said to be S\(1\)"):
        function(typed((2, 4), tp=S(0)), 3)


@pytest.mark.parametrize(
    ("body", "out_types", "expected"),
    [
        (lambda x: x * 2, {"tp": R}, "said to be Replicate"),
        (lambda x: x * 2, None, "does not describe the tensor"),
        (lambda x: (x, x), ({"tp": P},), "1 entries, for 2 values"),
        (lambda x: (x, 3), (P, P), "does not describe int"),
        (lambda x: (x, x), ({"tp": P}, Infer), "Infer"),
        (torch.relu, {"tp": P}, "relu"),
    ],
)
def test_a_wrong_body_or_declaration_is_refused(typed, body, out_types, expected):
    with pytest.raises(SpmdTypeError, match=expected):
        spmd.local_map(out_types=out_types)(body)(typed(3, dp=P, tp=P))


def test_out_types_cannot_be_inferred():
    with pytest.raises(SpmdTypeError, match="out_types must be given"):
        spmd.local_map(out_types=Infer)


def test_without_checking_nothing_is_asserted():
    x = torch.ones(2)
    for decorator in (spmd.local_map, spmd.no_typecheck):
        y = decorator(in_types=({"tp": R},), out_types={"tp": V})(torch.neg)(x)
        assert (y.tolist(), spmd.has_local_type(y)) == ([-1, -1], False)


def test_no_typecheck_believes_its_out_types_and_gradients_follow_them(typed):
    x = typed(3, grad=True, dp=I, tp=P)
    y = spmd.no_typecheck(out_types={"dp": I, "tp": P})(lambda x: x + 0.0)(x)
    y.sum().backward()
    assert (on_tp(y), on_tp(x.grad)) == (P, R)


def test_no_typecheck_does_not_retype_an_argument_whose_view_is_returned(typed):
    x = typed(3)
    assert (on_tp(spmd.no_typecheck(out_types=V)(lambda x: x.view(-1))(x)), on_tp(x)) == (V, R)


def test_a_block_cannot_declare_types():
    with pytest.raises(TypeError, match="as a decorator"), spmd.no_typecheck(out_types=R):
        pass
