"""Training loops that change course at random moments."""

import contextlib
import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import regent
from regent import R, S

WIDTH = 6
PARALLELISMS = {
    "data": {},
    "fully sharded": {"fully_shard": "dp"},
    "tensor": {
        "plan": {
            "blocks.*.up.weight": {"tp": S(0)},
            "blocks.*.up.bias": {"tp": S(0)},
            "blocks.*.down.weight": {"tp": S(1)},
            "blocks.*.down:output": {"tp": R},
        },
        "fully_shard": "dp",
    },
}


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.factor, None


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 8), nn.Linear(8, WIDTH)

    def forward(self, x):
        return x + F.dropout(self.down(self.up(self.norm(x)).tanh()), 0.25)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(3))

    def forward(self, x, course, seen):
        """Most courses issue the same operators, and differ only in what autograd makes of them."""
        hidden = [x]
        for at in course["order"]:
            block = self.blocks[at]
            is_recomputed = course["checkpoint"] == at
            x = checkpoint(block, x, use_reentrant=False) if is_recomputed else block(x)
            hidden.append(x)
        a, b = (hidden[at] for at in course["wiring"])
        if course["detach"]:
            a = a.detach()
        x = a * course["scale"] + (sine := b.sin()) + x
        padded = x.new_zeros(len(x), WIDTH + 2)
        window = padded[:, course["offset"] : course["offset"] + WIDTH]
        window.copy_(x)
        if course["function"]:
            Doubling.apply(window, course["function"])
        if course["hook"] == "tensor":
            x.register_hook(lambda grad: grad * 3)
        elif course["hook"] == "node":
            x.grad_fn.register_prehook(lambda grads: (grads[0] * 5,))
        elif course["hook"] == "retain":
            torch.Tensor.retain_grad(x)
        elif course["hook"] == "saved":
            sine.grad_fn._raw_saved_self.register_hooks(lambda t: t.detach() * 2, lambda t: t)
        if course["keep"] or course["hook"] == "retain":
            seen.append(x)
        if course["raise"] == "forward":
            raise KeyError
        y = (padded * torch.arange(WIDTH + 2.0)).exp2().sigmoid()
        if course["raise"] == "backward":
            y.mul_(2)
        return y.square().mean()


#: The first of each is where a loop starts.
CHOICES = {
    "order": [(0, 1, 2), (1, 0, 2), (0, 2), (0, 0, 2)],
    "wiring": [(1, 2), (2, 1), (1, 1)],
    "rows": [4, 6, 3],
    "scale": [0.5, 0.25, 0.0, -0.0],
    "offset": [0, 1, 2],
    "detach": [False, True],
    "function": [None, 2.0, 7.0],
    "hook": [None, "tensor", "node", "retain", "saved"],
    "leaf hook": [None, "tensor", "accumulated", "node"],
    "checkpoint": [None, 0],
    "frozen": [None, 0, 2],
    "keep": [False, True],
    "input gradient": [False, True],
    "autocast": [False, True],
    "between": [None, "write", "assign", "freeze", "evaluate"],
    "backward": ["once", "twice", "weighted", "inputs", "skipped"],
    "clear": ["none", "zeros", "accumulate"],
    "raise": [None, "forward", "backward"],
}


def courses(seed, steps):
    """Each lasts long enough to be replayed, and the next differs from it in one respect."""
    chance, course = random.Random(seed), {name: values[0] for name, values in CHOICES.items()}
    for name in chance.sample(["frozen", "autocast", "clear", "input gradient", "keep"], 2):
        course[name] = chance.choice(CHOICES[name])
    found = [course] * 5
    while len(found) < steps:
        name = chance.choice(list(CHOICES))
        others = [value for value in CHOICES[name] if value is not course[name]]
        changed = course | {name: chance.choice(others)}
        found += [changed] * chance.choice([1, 1, 4])
        course = changed if chance.random() < 0.2 else course
        found += [course] * chance.choice([0, 1])
    return found


def hook_leaf(kind, leaf, seen):
    if kind == "tensor":
        return leaf.register_hook(lambda grad: grad + 1)
    if kind == "accumulated":
        return leaf.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
    node = torch.autograd.graph.get_gradient_edge(leaf).node
    handle = node.register_prehook(lambda grads: (grads[0] * 2,))
    handle.node = node
    return handle


def train(mesh, parallelism, courses):
    """All that the script could see, step by step."""
    torch.manual_seed(0)
    regent.random.manual_seed(0)
    model = regent.parallelize(Net(), mesh, **PARALLELISMS[parallelism])
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.5)
    weight, history, hooked, handle = model.blocks[2].up.weight, [], None, None
    for course in courses:
        seen = []
        for at, block in enumerate(model.blocks):
            block.requires_grad_(at != course["frozen"])
        if course["leaf hook"] != hooked:
            handle and handle.remove()
            hooked, leaf = course["leaf hook"], model.blocks[1].down.weight
            handle = hooked and hook_leaf(hooked, leaf, history)
        x = regent.distribute(torch.randn(course["rows"], WIDTH), mesh, dp=S(0))
        x.requires_grad_(course["input gradient"])
        try:
            with torch.autocast("cpu") if course["autocast"] else contextlib.nullcontext():
                loss = model(x, course, seen)
            if course["between"] == "write":
                weight.data.mul_(1.5)
            elif course["between"] == "assign":
                weight.data = weight.data * 1.5
            elif course["between"] == "freeze":
                weight.requires_grad_(False)
            elif course["between"] == "evaluate":
                seen.append(model(x, course, seen).detach())
            if course["backward"] == "twice":
                loss.backward(retain_graph=True)
            if course["backward"] == "weighted":
                loss.backward(torch.rand(()))
            elif course["backward"] == "inputs":
                loss.backward(inputs=[p for p in model.parameters() if p.requires_grad][:3])
            elif course["backward"] != "skipped":
                loss.backward()
        except (KeyError, RuntimeError) as error:
            history.append(torch.tensor(list(str(error)[:40].encode())))
            optimizer.zero_grad()  # Which leaves a failed pass has reached is not defined.
            continue
        grads = [t.grad for t in (x, *model.parameters(), *seen) if t.is_leaf or t.retains_grad]
        history.append(regent.gather([loss.detach(), [t.detach() for t in seen], grads]))
        optimizer.step()
        if course["clear"] != "accumulate":
            optimizer.zero_grad(set_to_none=course["clear"] == "none")
    return regent.gather([history, [p.detach() for p in model.parameters()]])
