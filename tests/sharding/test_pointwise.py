import pytest
import torch
import torch.nn.functional as F

from tests.sweeps.rules import record
from tests.sweeps.validator import validate

aten = torch.ops.aten
MESHES = [(3,), (2, 2)]


def x(*shape):
    return torch.randn(shape or (5, 4), dtype=torch.float64)


def options(op, *args, **kwargs):
    """Validates the call. Returns the output dims that split and the operand sets that pass."""
    verdict = validate(op, args, kwargs, meshes=MESHES)
    assert verdict.kind == "rule"
    found = [s for s in verdict.strategies if s.outputs[0].mesh == (3,)]
    dims = {d for s in found for d, cut in enumerate(s.outputs[0].cuts) if any(f.axes for f in cut)}
    passes = {tuple(at for at, i in enumerate(s.inputs) if i.partial) for s in found}
    return dims, passes - {()}


CASES = [
    (aten.neg.default, (x(),), {(0,)}),
    (aten.clone.default, (x(),), {(0,)}),
    (aten.exp.default, (x(),), set()),
    (aten.add.Tensor, (x(5, 1), x(4)), {(0, 1)}),
    (aten.add_.Tensor, (x(), x()), {(0, 1)}),
    (aten.add.Tensor, (x(), 1), set()),
    (aten.rsub.Scalar, (x(), 1), set()),
    (aten.sub.Tensor, (x(), x()), {(0, 1)}),
    (aten.mul.Tensor, (x(), x(4)), {(0,), (1,)}),
    (aten.mul.Tensor, (x(), 3), {(0,)}),
    (aten.div.Tensor, (x(), x()), {(0,)}),
    (aten.where.self, (x() > 0, x(), x(4)), {(1, 2)}),
    (aten.masked_fill.Scalar, (x(), x(4) > 0, 2), set()),
    (aten.lerp.Scalar, (x(), x(), 0.3), {(0, 1)}),
    (aten.addcmul.default, (x(), x(), x()), {(0, 1), (0, 2)}),
    (aten.addcdiv.default, (x(), x(), x()), {(0, 1)}),
    (aten.copy_.default, (x(), x(4)), {(0, 1)}),
    (aten._to_copy.default, (x(),), {(0,)}),
    (aten.fill_.Scalar, (x(), 1), set()),
    (aten.fill_.Tensor, (x(), torch.tensor(2.0)), {(0, 1)}),
    (aten.zero_.default, (x(),), {(0,)}),
    (aten.threshold_backward.default, (x(), x(), 0), {(0,)}),
    (aten.native_dropout_backward.default, (x(), x() > 0, 2.0), {(0,)}),
    (aten.rrelu_with_noise_backward.default, (x(), x(), x(), 0.1, 0.3, True, False), {(0,)}),
    (aten.floor_divide.default, (x(), x()), set()),
    (aten.complex.default, (x(), x()), set()),
    (aten.polar.default, (x(), x()), set()),
    (aten._add_relu.Tensor, (x(), x()), set()),
    (aten.__lshift__.Scalar, (x().long(), 2), set()),
    (aten.__rshift__.Scalar, (x().long(), 1), set()),
    (aten.tril.default, (x(), -1), {(0,)}),
    (aten.triu_.default, (x(), 1), {(0,)}),
    (aten.isin.Tensor_Tensor, (x().long(), torch.tensor([0, 1])), set()),
    (aten.isin.Tensor_Scalar, (x().long(), 1), set()),
    (aten.bucketize.Tensor, (x(), torch.tensor([-1.0, 0.0, 1.0])), set()),
    (aten._foreach_add_.List, ([x()], [x()]), {(0, 1)}),
    (aten._foreach_add.Scalar, ([x()], 1), set()),
    (aten._foreach_mul_.Tensor, ([x()], torch.tensor(2.0)), {(0,)}),
    (aten._foreach_lerp_.Scalar, ([x()], [x()], 0.1), {(0, 1)}),
    (aten._foreach_addcdiv_.Tensor, ([x()], [x()], [x()], x(1)), {(0, 1)}),
]


@pytest.mark.parametrize(("op", "args", "passes"), CASES, ids=[str(case[0]) for case in CASES])
def test_every_dimension_splits_and_sums_pass_only_where_linear(op, args, passes):
    assert options(op, *args) == ({0, 1}, passes)


def test_rounding_ends_linearity():
    assert options(aten.div.Tensor_mode, x(), x(), rounding_mode="floor")[1] == set()
    assert options(aten._to_copy.default, x(), dtype=torch.int64)[1] == set()
    assert options(aten._to_copy.default, x(), dtype=torch.bfloat16)[1] == set()


@pytest.mark.parametrize(
    "function",
    [
        *(F.elu, F.hardshrink, F.hardsigmoid, F.hardswish, F.hardtanh, F.leaky_relu, F.logsigmoid),
        *(F.mish, F.softplus, F.softshrink, F.gelu, F.silu, torch.tanh, F.glu),
        lambda t: t.sigmoid().logit(),
        lambda t: aten._prelu_kernel(t, x(1, 4)),
    ],
)
def test_activations_pass_partial_gradients(function):
    calls = record(function, x().requires_grad_())
    found = {str(op): options(op, *a, **k) for op, a, k in calls if "detach" not in str(op)}
    backward = [passes for name, (_, passes) in found.items() if "backward" in name]
    assert backward and all(passes == {(0,)} for passes in backward)


def test_a_cross_product_keeps_its_vectors_whole():
    assert options(aten.linalg_cross.default, x(5, 3), x(1, 3))[0] == {0}


def test_fused_optimizers_split_like_their_parameter():
    adam = {"lr": 0.1, "beta1": 0.9, "beta2": 0.99, "weight_decay": 0.1, "eps": 1e-8}
    state = [x()], [x()], [x()], [x().abs()], [], [torch.tensor(3.0)]
    flags = {"amsgrad": False, "maximize": False}
    assert options(aten._fused_adamw_.default, *state, **adam, **flags) == ({0, 1}, set())


@pytest.mark.parametrize(
    ("op", "args", "kind"),
    [
        (aten.equal.default, (x(), x()), "none"),
        (aten._foreach_neg.default, ([x(), x(3)],), "none"),
        (aten._foreach_norm.Scalar, ([x()], 3), "pieces"),
        (aten._foreach_max.default, ([x()],), "pieces"),
    ],
)
def test_what_only_looks_elementwise_is_not_split_as_such(op, args, kind):
    assert validate(op, args).kind == kind
