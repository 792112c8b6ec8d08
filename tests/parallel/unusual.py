"""Layers that do unusual things in forward. Each maps rows of `WIDTH` numbers to the same."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

WIDTH = 6
LAYERS = {}
#: Those that change their own state at each call, so that microbatches are not one batch.
STATEFUL = set()


def layer(cls):
    LAYERS[cls.__name__] = cls
    return cls


def stateful(cls):
    STATEFUL.add(cls.__name__)
    return layer(cls)


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(WIDTH, WIDTH)


@layer
class FunctionalCall(Base):
    def forward(self, x):
        doubled = {name: 2 * p for name, p in self.inner.named_parameters()}
        return torch.func.functional_call(self.inner, doubled, x)


@layer
class Vmap(Base):
    def forward(self, x):
        return torch.func.vmap(self.inner)(x)


@layer
class Grad(Base):
    def forward(self, x):
        return torch.func.grad(lambda x: self.inner(x).tanh().sum())(x)


@layer
class Jvp(Base):
    def forward(self, x):
        return sum(torch.func.jvp(self.inner, (x,), (x.cos(),)))


class _Again(torch.autograd.Function):
    @staticmethod
    def forward(ctx, module, x, *parameters):
        ctx.module = module
        ctx.save_for_backward(x, *parameters)
        return module(x)

    @staticmethod
    def backward(ctx, grad):
        x, *parameters = ctx.saved_tensors
        with torch.enable_grad():
            y = ctx.module(x := x.detach().requires_grad_())
        return None, *torch.autograd.grad(y, [x, *parameters], grad)


@layer
class Adjoint(Base):
    def forward(self, x):
        return _Again.apply(self.inner, x, *self.inner.parameters())


@layer
class Checkpointed(Base):
    def forward(self, x):
        return checkpoint(lambda x: self.inner(x).sin(), x, use_reentrant=False)


@stateful
class AssignsData(Base):
    def forward(self, x):
        self.inner.weight.data = self.inner.weight.data.renorm(2, 0, 0.4)
        return self.inner(x)


@stateful
class WritesInPlace(Base):
    def forward(self, x):
        with torch.no_grad():
            self.inner.weight.clamp_(-0.2, 0.2)
            self.inner.weight[:, 1] = 0.1
            self.inner.bias[4].zero_()
        return self.inner(x)


@stateful
class MaxNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(WIDTH, WIDTH, max_norm=1.0)

    def forward(self, x):
        return x + self.table((x[:, :5] > 0).sum(-1))


@layer
class InspectsParameters(Base):
    def __init__(self):
        super().__init__()
        self.inner.weight.scale = 3.0

    def forward(self, x):
        own = [p for p in self.parameters() if isinstance(p, nn.Parameter) and p.is_leaf]
        return self.inner(x) + sum(getattr(p, "scale", 1.0) * p.square().mean() for p in own)


@layer
class SlicesWeights(nn.Module):
    def __init__(self):
        super().__init__()
        self.fused = nn.Parameter(torch.randn(2 * WIDTH, WIDTH) / 3)
        self.experts = nn.Parameter(torch.randn(3, WIDTH, WIDTH) / 3)

    def forward(self, x):
        gate, up = self.fused.chunk(2)
        return (F.linear(x, gate).sigmoid() * F.linear(x, up)) @ self.experts[1]


@layer
class UsedTwiceOrNever(Base):
    def __init__(self):
        super().__init__()
        self.again, self.unused = self.inner, nn.Linear(2, 2)

    def forward(self, x):
        return self.again(self.inner(x).tanh()) @ self.inner.weight


@layer
class Hooked(Base):
    def __init__(self):
        super().__init__()
        self.inner.register_forward_pre_hook(lambda module, args: args[0] + module.bias)
        self.inner.register_forward_hook(lambda module, args, y: y @ module.weight)
        self.inner.register_full_backward_pre_hook(lambda module, grads: (grads[0] * 0.5,))

    def forward(self, x):
        return self.inner(x)


@layer
class KeepsOnSelf(Base):
    def forward(self, x):
        self.gate = x.detach().sigmoid()
        return self.inner(x) * self.gate


@stateful
class Counts(Base):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(WIDTH))
        self.total = torch.zeros(())

    def forward(self, x):
        self.mean.lerp_(x.detach().mean(0), 0.5)
        self.total += x.detach().abs().mean()
        return self.inner(x - self.mean) / self.total.clone()


@layer
class FillsItsOwn(Base):
    def forward(self, x):
        out = torch.zeros(len(x), WIDTH, device=x.device)
        out[:, :2] = x[:, 4:]
        return out.index_add_(1, torch.tensor([5, 2, 2]), self.inner(x)[:, :3])


@layer
class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(2, 2, batch_first=True)

    def forward(self, x):
        return self.gru(x.view(-1, 3, 2))[0].flatten(1)


@layer
class WeightNorm(Base):
    def __init__(self):
        super().__init__()
        nn.utils.parametrizations.weight_norm(self.inner)

    def forward(self, x):
        return self.inner(x)


@layer
class MasksWithInfinity(Base):
    def forward(self, x):
        scale = torch.tensor([1.0] * (WIDTH - 1) + [-torch.inf])
        return x * ((self.inner(x).detach().abs() + 1) * scale).softmax(-1) + self.inner(x)


@layer
class ReshapesInPlace(Base):
    def forward(self, x):
        y = self.inner(x) * 2
        column = y[:, 0]
        return y.unsqueeze_(1)[:, 0] + column[:, None]


class Stack(nn.Module):
    """With `tied`, the last layer's result also meets a weight that lies before the first."""

    def __init__(self, names, tied):
        super().__init__()
        self.entry, self.tied = nn.Linear(WIDTH, WIDTH), tied
        self.layers = nn.ModuleList(LAYERS[name]() for name in names)

    def forward(self, x):
        x = self.entry(x)
        for each in self.layers:
            x = x + each(x).tanh()
        return x @ self.entry.weight if self.tied else x
