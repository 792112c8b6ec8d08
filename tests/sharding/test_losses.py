import pytest
import torch
import torch.nn.functional as F

from regent._ir.specs import Spec
from regent._ir.writes import schema_of
from regent._sharding.local import LocalCall, ShardedCall
from regent._sharding.rule import Call
from regent._sharding.strategy import Split, StrategySpace
from tests.sharding.layers import aten, both, factors_of, randn, splits

reductions = pytest.mark.parametrize("reduction", ["none", "sum", "mean"])


@reductions
@pytest.mark.parametrize(("ignored", "weighted"), [(-100, False), (2, True)])
@pytest.mark.parametrize("shape", [(5,), (7, 5), (3, 5, 2, 4)])
def test_nll_splits_batch_and_classes(shape, ignored, weighted, reduction):
    rows = shape[:1] + shape[2:] if len(shape) > 1 else ()
    target = (torch.arange(torch.Size(rows).numel()) * 3 + 1) % 5
    target[1:3] = ignored
    weight = randn(5).detach().exp() if weighted else None
    name = "nll_loss2d" if len(shape) == 4 else "nll_loss"
    forward, backward = splits(
        [f"{name}_forward", f"{name}_backward"],
        F.nll_loss,
        *(randn(*shape), target.view(rows), weight),
        ignore_index=ignored,
        reduction=reduction,
    )
    assert forward == (set() if reduction == "mean" else set(range(len(shape))))
    assert backward == set(range(len(rows)) if reduction == "none" else ())


@pytest.mark.parametrize("weight", [None, torch.full((3,), 2.0).half()])
def test_a_mean_in_half_precision_does_not_overflow(weight):
    scores, target = torch.full((9000, 3), -10.0).half(), torch.arange(9000) % 3
    target[:808] = -100
    args = scores, target, weight, 1, -100
    factors, named = factors_of(aten.nll_loss_forward.default, args, [scores[0, 0]] * 2)
    loss, count = factors.decomposition(named)
    assert (loss.item(), count.item()) == (10, 8192 if weight is None else 16384)


@pytest.mark.parametrize("wrong", [-1, 6])
def test_a_target_out_of_range_raises_when_classes_are_split(wrong):
    op, scores = aten.nll_loss_forward.default, torch.zeros(2, 6)
    args, scalar = (scores, torch.tensor([1, wrong]), None, 2, -100), scores[0, 0]
    factors, named = factors_of(op, args, [scalar, scalar])
    specs = named | {name: Spec.of(named[name]) for name in ("self", "target")}
    call = Call(schema_of(op), specs, [Spec.of(scalar)] * 2)
    share = ShardedCall.of(
        (2,), StrategySpace(call, factors, (2,)).strategy([Split("class")]), factors, call.outputs
    )
    with pytest.raises(IndexError, match=f"Target {wrong} is out of bounds"):
        LocalCall(schema_of(op), share, (1,))(named | {"self": scores[:, 3:]})


@reductions
@pytest.mark.parametrize("name", ["mse_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss"])
def test_elementwise_losses_split_anywhere(name, reduction):
    args = randn(5, 4), randn(4, 5).detach().T
    forward, _ = splits(both(name), getattr(F, name), *args, reduction=reduction)
    assert forward == {0, 1}


@reductions
def test_the_weights_of_binary_cross_entropy_broadcast(reduction):
    x, target, weight = randn(5, 4), randn(4, 5).detach().T.sigmoid(), randn(5, 1).detach()
    name, options = "binary_cross_entropy", {"weight": weight, "reduction": reduction}
    forward, _ = splits(both(name), F.binary_cross_entropy, x.sigmoid(), target, **options)
    assert forward == {0, 1}
    name, options = f"{name}_with_logits", options | {"pos_weight": randn(4).detach()}
    assert splits([name], getattr(F, name), x, target, **options) == [{0, 1}]


@reductions
def test_margin_losses_split_their_rows(reduction):
    x, target = randn(5, 4), torch.arange(20).view(5, 4) % 5 - 1
    name = "multi_margin_loss"
    found = splits(both(name), F.multi_margin_loss, x, torch.arange(5) % 4, reduction=reduction)
    assert found[0] == {0}
    names = ["multilabel_margin_loss_forward", "multilabel_margin_loss_backward"]
    assert splits(names, F.multilabel_margin_loss, x, target, reduction=reduction)[0] == {0}
