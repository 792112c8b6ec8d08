"""The rules for ordinary operators, in both settings. Each program is a line of Python."""

import pytest
import torch
import torch.nn.functional as F

from regent import I, P, R, SpmdTypeError, V, spmd

KINDS = {"r": R, "i": I, "v": V, "p": P}


@pytest.fixture
def run(typed):
    """In a program, ``p`` and ``p2`` are P on tp, and ``pg`` needs a gradient too; and so on."""

    def evaluate(program):
        scope = {"torch": torch, "F": F, "aten": torch.ops.aten, "index": torch.tensor([1, 0])}
        scope["mask"] = torch.eye(2) > 0
        for letter, kind in KINDS.items():
            for suffix in ("", "2", "g"):
                scope[letter + suffix] = typed((2, 2), grad=suffix == "g", tp=kind)
        return eval(program, scope)

    return evaluate


ACCEPTED = {
    R: """r + r2 | rg * rg | i + r | i * rg | r.long() | r.half() | r.type_as(v) | r.expand_as(v)
        | r.view_as(p) | r.reshape_as(v) | r.to(v) | r + 1 | torch.zeros(2) | torch.ones(2)
        | torch.full((2,), 3) | torch.arange(2) | torch.linspace(0, 1, 2) | torch.logspace(0, 1, 2)
        | torch.eye(2) | torch.tensor([1.0]) | v.new_ones(3) | v.new_zeros(3) | p.new_full((3,), 2)
        | torch.ones_like(r) | torch.ones_like(p)""",
    I: """i + i2 | ig * ig | r * ig | ig + 1 | i.long() | torch.ones_like(i) | ig * torch.ones(2)
        | ig[index] | i.relu()""",
    V: "v * v2 | r + v | rg * vg | i * vg | v.long() | torch.zeros_like(v) | v.relu() | r @ v",
    P: """p + p2 | p - p2 | -p | p.clone() | pg.detach() | p.t().contiguous() | p.sum() | p.mean(0)
        | p.cumsum(0) | torch.cat([p, p2]) | torch.stack([p, p2]) | p.reshape(4) | p.t().flatten()
        | p.expand(3, 2, 2) | p.narrow(0, 0, 1) | p.select(0, 1) | p.split(1)[1] | p.flip(0)
        | p.roll(1) | p.repeat(2, 1) | p * r | r * p | 2 * p | pg * i | p @ r | r @ p | p.mm(r)
        | p[None].bmm(r[None]) | p.mv(r[0]) | p[0].dot(r[0]) | torch.einsum("ab,bc->ac", p, r)
        | p / r | p / 2 | torch.addmm(p, p2, r) | torch.baddbmm(p[None], r[None], p2[None])
        | p[0] | p[index] | F.linear(p, r) | F.linear(v, v2, p[0]) | p.index_select(0, index)
        | F.embedding(index, p) | torch.where(mask, p, p2) | p.copy_(p2) | p.zero_() | p.add_(p2)
        | torch.zeros_like(p) | p.view_as(r) | aten.add(p, p2) | aten.add.Tensor(p, p2)
        | p.float() | p.double() | p.bfloat16() | p.mul_(2) | p.diag_embed() | p[0].diag()
        | p.masked_fill(mask, 0) | p.masked_fill_(mask, 0.0) | p.masked_fill(mask, p2[0, 0])
        | p.index_fill(0, index, 0) | p.index_fill_(0, index, p2[0, 0]) | p.where(mask, 0)
        | torch.where(mask, 0.0, pg)""",
}
REJECTED = """ig * rg | ig * v | ig * p | p * v | p + v | p + r | r - p | p + 1 | 1 - p | p + True
    | p * p2 | p * p | p @ p2 | r / p | 2 / p | p / p2 | torch.div(r, other=p) | p.relu() | p.exp()
    | torch.div(p, 2, rounding_mode="floor") | p // 2 | torch.nansum(p) | p.max() | p**2 | p > 0
    | p.long() | p.bool() | p.to(torch.int8) | p.view(torch.int32) | torch.cat([p, r])
    | torch.addmm(r, p, r2) | torch.addmm(p, r, r2) | F.linear(p, r, r2[0]) | p.softmax(0)
    | torch.where(v > 0, p, p2) | torch.where(mask, p, r) | torch.where(mask, p, 1.0)
    | p.index_select(0, (v[0] > 0).long()) | p.masked_fill(mask, 1) | F.pad(p, (1, 1), value=1)
    | p.sum().item() | p.tolist() | float(p[0, 0]) | bool(p[0, 0]) | p.add_(1) | p.relu_()
    | p.index_fill(0, index, 2) | p.masked_fill(v > 0, 0) | p.masked_fill(mask, r[0, 0])
    | torch.where(v > 0, p, 0) | p.numpy() | torch.equal(p, p2) | r.allclose(p) | 0 in p"""


def programs(text):
    return [program.strip() for program in text.split("|")]


@pytest.mark.parametrize(
    ("program", "kind"), [(line, k) for k, text in ACCEPTED.items() for line in programs(text)]
)
def test_a_correct_program_has_its_type(run, program, kind):
    result = run(program)
    assert spmd.get_axis_local_type(result, "tp") is kind
    assert spmd.get_axis_local_type(result, "dp") is R


@pytest.mark.parametrize("program", programs(REJECTED))
def test_a_wrong_program_is_rejected_every_time(run, program):
    for _ in range(2):  # The second call finds the caches warm.
        with pytest.raises(SpmdTypeError, match='axis "tp"'):
            run(program)


@pytest.mark.parametrize("fill", ["p.masked_fill(mask, {})", "p.index_fill(0, index, {})"])
def test_a_fill_that_passed_with_zero_is_refused_with_another_number(run, fill):
    run(fill.format(0.0))
    with pytest.raises(SpmdTypeError, match="once for each rank"):
        run(fill.format(1.0))


def test_axes_are_typed_independently(typed):
    product = typed(2, dp=P, tp=V) * typed(2, tp=V)
    assert [spmd.get_axis_local_type(product, axis) for axis in ("dp", "tp")] == [P, V]
    with pytest.raises(SpmdTypeError, match='axis "dp"'):
        product.relu()


def test_all_outputs_share_the_type(run):
    assert {spmd.get_axis_local_type(out, "tp") for out in run("(r + v).sort()")} == {V}


def test_an_invariant_adapts_while_no_gradient_is_recorded(run):
    invariant, varying = run("ig, v")
    with torch.no_grad():
        assert spmd.get_axis_local_type(invariant * varying, "tp") is V
    with pytest.raises(SpmdTypeError, match="Invariant"):
        invariant * varying


@pytest.mark.parametrize("method", ["type_as", "expand_as", "view_as", "reshape_as", "to"])
def test_an_argument_that_gives_only_metadata_retypes_nothing(run, method):
    replicated, varying = run("r, v")
    getattr(replicated, method)(varying)
    assert spmd.get_axis_local_type(replicated, "tp") is R


@pytest.mark.parametrize("kind", [R, I, V, P])
@pytest.mark.parametrize("show", [repr, str, "{}".format])
def test_every_type_can_be_printed(typed, kind, show):
    for shape in ((2,), ()):
        assert "7.5" in show(typed(torch.empty(shape).fill_(7.5), grad=bool(shape), tp=kind))


def test_a_dtype_option_cannot_truncate_the_terms_of_a_sum(typed):
    finished = spmd.all_reduce(typed(2, tp=P), "tp", dst=R, out_dtype=torch.long)
    assert finished.dtype == torch.long
    with pytest.raises(SpmdTypeError, match='pending on axis "tp"'):
        spmd.all_reduce(typed(2, tp=P), "tp", dst=R, op_dtype=torch.long)
    with pytest.raises(SpmdTypeError, match='pending on axis "dp"'):
        spmd.all_gather(typed(2, dp=P, tp=V), "tp", dst=R, out_dtype=torch.long)


@pytest.mark.parametrize("function", [lambda w: w * 0.02, lambda w: 1 - w, lambda w: w**2 / 3])
def test_a_python_number_takes_the_type_of_its_tensor(typed, function):
    assert list(spmd.get_local_type(function(typed(2, tp=I))).values()) == [R, I]
