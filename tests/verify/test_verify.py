"""`verify` passes rounding, fails bugs, and says where they are."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import regent
from regent import I, P, R, S

PLAN = {"up.weight": {"tp": S(0)}, "up.bias": {"tp": S(0)}, "down.weight": {"tp": S(1)}}


class Net(nn.Module):
    def __init__(self, middle=None):
        super().__init__()
        self.first, self.norm = nn.Linear(6, 8), nn.BatchNorm1d(8)
        self.up, self.down = nn.Linear(8, 8), nn.Linear(8, 3)
        self.middle, self.drop = middle or nn.GELU(), nn.Dropout(0.5)
        self.unused = nn.Parameter(torch.ones(2))

    def forward(self, x):
        x = self.norm(self.first(x))
        return self.down(self.drop(self.middle(self.up(x))) + x)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def step(model, x, labels):
    return nn.functional.cross_entropy(model(x), labels)


def verify(model, mesh, step=step, rows=8, **options):
    inputs = torch.randn(rows, 6, dtype=model.up.weight.dtype), torch.randint(3, (rows,))
    options = {"inputs": inputs, "placements": {"dp": S(0)}} | options
    return regent.verify(model, step, mesh, PLAN, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_a_correct_run_passes(threads, dtype):
    report = verify(Net().to(dtype), threads, rows=15)
    assert report, report
    assert (report.module, report.phase) == (None, None)
    assert repr(report) == (
        "OK: the loss and 9 gradients match one process up to rounding.\n"
        "Dropout was off in all three runs."
    )


def test_the_module_and_the_random_state_are_untouched(grid):
    model, inputs = Net(), (torch.randn(7, 6), torch.randint(3, (7,)))
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    options = {"fully_shard": "dp", "inputs": inputs, "placements": [{"dp": S(0)}, None]}
    report = regent.verify(model, step, grid, PLAN, **options)
    assert report, report
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(type(p) is nn.Parameter and p.grad is None for p in model.parameters())
    assert model.drop.p == 0.5
    assert torch.equal(torch.get_rng_state(), random_state)
    assert torch.get_default_dtype() == torch.float32


def test_in_place_layers_and_recomputation_pass(threads):
    def recomputing(model, x, labels):
        return nn.functional.cross_entropy(checkpoint(model, x, use_reentrant=False), labels)

    report = verify(Net(nn.ReLU(inplace=True)), threads, recomputing)
    assert report, report


@torch.library.custom_op("regent_verify::centre", mutates_args=())
def centre(x: torch.Tensor) -> torch.Tensor:
    return x - x.mean(-1, keepdim=True)


centre.register_fake(torch.empty_like)
centre.register_autograd(lambda ctx, grad: grad - grad.mean(-1, keepdim=True))
regent.register_rule(centre, "b d -> b d")  # It lacks whole="d".


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_wrong_rule_is_found_in_forward(threads, dtype):
    model = Net(nn.Sequential(nn.Tanh(), Apply(lambda x: centre(x).tanh()))).to(dtype)
    report = verify(model, threads)
    assert not report
    assert (report.module, report.phase) == ("middle.1", "forward")
    assert "The first to diverge is 'middle.1' in forward." in repr(report)


def on_pieces(function, told, result):
    types = {"in_types": {"dp": S(0), "tp": told}, "out_types": {"dp": S(0), "tp": result}}
    mapped = regent.local_map(function, **types)
    return Apply(lambda x: mapped(x) if isinstance(x, regent.RemoteTensor) else x * 1)


def test_i_in_place_of_r_raises_at_its_line(threads):
    def term(x):
        return x * (threads.rank("tp") + 1) / 3

    assert verify(Net(on_pieces(term, R, P)), threads)
    with pytest.raises(regent.SpmdTypeError, match=r"(?s)src=I, dst=R.*in the mesh run"):
        verify(Net(on_pieces(term, I, P)), threads)


class SumGradients(torch.autograd.Function):
    """Takes its gradients for terms, as those of R are. Those of I are whole already."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.reduce("tp")


def test_i_that_is_treated_as_r_is_found_in_backward(threads):
    report = verify(Net(on_pieces(SumGradients.apply, I, R)), threads)
    assert report.loss
    assert not report
    assert (report.module, report.phase) == ("middle", "backward")
    assert report.gradients["down.weight"]
    assert not report.gradients["up.weight"]


def off_on_the_mesh(x, forward=1.0, backward=1.0):
    if not isinstance(x, regent.RemoteTensor):
        return x * 1
    return x.detach() * forward + (x - x.detach()) * backward


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_small_fault_between_children_is_the_parents(threads, phase):
    class Parent(nn.Sequential):
        def forward(self, x):
            return self[1](off_on_the_mesh(self[0](x), **{phase: 1.001}))

    report = verify(Net(Parent(nn.Linear(8, 8), nn.Linear(8, 8))), threads)
    assert (report.module, report.phase) == ("middle", phase)

    report = verify(Net(), threads, lambda *args: off_on_the_mesh(step(*args), **{phase: 1.001}))
    assert (report.module, report.phase) == ("", phase)


def test_values_that_are_not_finite_never_pass(threads):
    report = verify(Net(Apply(lambda x: off_on_the_mesh(x, torch.nan))), threads)
    assert (bool(report), report.module) == (False, "middle")
    report = verify(Net(Apply(lambda x: x * torch.nan)), threads)
    assert not report
    assert "cannot be judged" in repr(report)


def test_what_cannot_be_compared_is_refused(threads):
    with pytest.raises(ValueError, match="'middle' draws random numbers"):
        verify(Net(Apply(lambda x: x + torch.randn_like(x))), threads)
    with pytest.raises(TypeError, match=r"must return the loss.*shape \[8, 3\]"):
        verify(Net(), threads, lambda model, x, labels: model(x))
    with pytest.raises(ValueError, match="is on a mesh"):
        verify(regent.parallelize(Net(), threads), threads)
    with pytest.raises(TypeError, match="inputs is a tuple"):
        verify(Net(), threads, inputs=torch.ones(2, 6))
    with pytest.raises(ValueError, match="1 entries, for 2 inputs"):
        verify(Net(), threads, placements=[None])
    assert torch.get_default_dtype() == torch.float32
