"""A transformer with hand-written data, tensor and sequence parallelism, and checked types.

    python examples/tensor_parallel.py                                    # remote tensors
    torchrun --standalone --nproc-per-node 4 examples/tensor_parallel.py  # plain tensors

Both run the same code on two axes. "dp" splits the batch. "tp" splits the heads and hidden units
inside a block, and the sequence between blocks. Delete a collective, or change its axis or its
`dst`, and either the gradients stay right or the program stops with an error.

Activations are [batch, sequence, features]. Comments give their types on "tp".
"""

import contextlib

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import regent
from regent import spmd
from regent.spmd import I, R, S

DP, TP = 2, 2
BATCH, LENGTH, VOCABULARY, WIDTH, HEAD, LAYERS = 4, 8, 16, 32, 8, 2
STEPS, LR = 10, 1e-2


def shard_of(whole, dp=R, tp=R):
    """This rank's part of `whole`, a plain tensor that is the same in every process."""
    with spmd.no_typecheck():
        x = torch.zeros(whole.shape, dtype=whole.dtype).copy_(whole)  # Remote, if a mesh is active.
    spmd.assert_type(x, R)
    x = spmd.redistribute(x, "dp", src=R, dst=dp)
    x = spmd.redistribute(x, "tp", src=R, dst=tp)
    return spmd.assert_type(x, {"dp": dp, "tp": tp})


def parameter(whole, tp):
    """Parameters are R on "dp", so their gradients are P there until `train_step` sums them."""
    return nn.Parameter(shard_of(whole.detach(), tp=tp))


class Norm(nn.Module):
    """S(1) -> S(1). Each rank applies the same weights to its own positions."""

    def __init__(self, whole):
        super().__init__()
        self.weight, self.bias = parameter(whole.weight, I), parameter(whole.bias, I)

    def forward(self, x):
        # Nothing happens going forward. Backward adds up the ranks' parts of the gradient.
        weight = spmd.convert(self.weight, "tp", src=I, dst=R)
        bias = spmd.convert(self.bias, "tp", src=I, dst=R)
        return F.layer_norm(x, [WIDTH], weight, bias)


class ColumnLinear(nn.Module):
    """S(1) -> S(2). Each rank computes its own output features, at every position."""

    def __init__(self, whole):
        super().__init__()
        self.weight, self.bias = parameter(whole.weight, S(0)), parameter(whole.bias, S(0))

    def forward(self, x):
        x = spmd.all_gather(x, "tp", src=S(1), dst=R)  # R, because each rank uses it differently.
        return F.linear(x, self.weight, self.bias)


class RowLinear(nn.Module):
    """S(2) -> S(1). Each rank's input features give one term of the result."""

    def __init__(self, whole):
        super().__init__()
        self.weight, self.bias = parameter(whole.weight, S(1)), parameter(whole.bias, I)

    def forward(self, x):
        terms = F.linear(x, self.weight)  # P. A bias added here would count once for each rank.
        x = spmd.reduce_scatter(terms, "tp", dst=S(1))
        return x + spmd.convert(self.bias, "tp", src=I, dst=R)


def attend(qkv):
    """Causal attention over whichever heads `qkv` holds."""
    q, k, v = qkv.unflatten(2, (-1, 3, HEAD)).transpose(1, 2).unbind(3)
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)


class Block(nn.Module):
    """The unsharded block. Given the layers above it is the parallel one, S(1) -> S(1)."""

    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        x = x + self.out(attend(self.qkv(self.norm1(x))))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class ParallelBlock(nn.Module):
    def __init__(self, whole):
        super().__init__()
        self.norm1, self.norm2 = Norm(whole.norm1), Norm(whole.norm2)
        self.qkv, self.out = ColumnLinear(whole.qkv), RowLinear(whole.out)
        self.up, self.down = ColumnLinear(whole.up), RowLinear(whole.down)

    forward = Block.forward


class Transformer(nn.Module):
    """The unsharded program, which the parallel one has to match."""

    def __init__(self):
        super().__init__()
        self.words = nn.Parameter(torch.randn(VOCABULARY, WIDTH))
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.blocks = nn.Sequential(*[Block() for _ in range(LAYERS)])
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens, targets):
        x = F.embedding(tokens, self.words) + self.positions
        logits = self.head(self.norm(self.blocks(x)))
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


class ParallelTransformer(nn.Module):
    def __init__(self, whole):
        super().__init__()
        self.words = parameter(whole.words, S(1))
        self.positions = parameter(whole.positions, S(0))
        self.blocks = nn.Sequential(*map(ParallelBlock, whole.blocks))
        self.norm, self.head = Norm(whole.norm), ColumnLinear(whole.head)

    def forward(self, tokens, targets):
        """The loss: P on "dp", where each rank has its rows' share, and I on "tp"."""
        x = F.embedding(tokens, self.words)  # S(2)
        x = spmd.all_to_all(x, "tp", src=S(2), dst=S(1)) + self.positions
        logits = self.head(self.norm(self.blocks(x)))  # S(2)
        logits = spmd.all_gather(logits, "tp", src=S(2), dst=I)  # I: all ranks do the same with it.
        total = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
        return total / (BATCH * LENGTH)


def train_step(model, optimizer, batch):
    """Returns the loss before the step, and leaves the finished gradients on the parameters."""
    optimizer.zero_grad()
    loss = model(*[shard_of(whole, dp=S(0)) for whole in batch])
    loss.backward()
    for weight in model.parameters():
        weight.grad = spmd.all_reduce(weight.grad, "dp", dst=R)
    optimizer.step()
    return spmd.all_reduce(loss.detach(), "dp", dst=I).item()


def unsharded():
    """The plain model after one backward, its loss, and the batch: runs of consecutive tokens."""
    torch.manual_seed(0)
    model = Transformer().double()
    text = (torch.randint(VOCABULARY, (BATCH, 1)) + torch.arange(LENGTH + 1)) % VOCABULARY
    batch = text[:, :-1], text[:, 1:]
    loss = model(*batch)
    loss.backward()
    return model, loss.item(), batch


def check_gradients(model, whole):
    for (name, weight), expected in zip(model.named_parameters(), whole.parameters(), strict=True):
        spec = spmd.get_partition_spec(weight)
        sharded = [S(dim) for dim, axis in enumerate(spec or ()) if axis is not None]
        wanted = shard_of(expected.grad, tp=sharded[0] if sharded else R)
        with spmd.no_typecheck():
            if not torch.allclose(weight.grad, wanted, rtol=1e-9, atol=1e-12):
                raise AssertionError(f"the gradient of {name} is not the unsharded program's")


@contextlib.contextmanager
def ranks():
    """Enter the mesh, in whichever way this script was started. Yields whether to print."""
    if dist.is_torchelastic_launched():
        mesh = init_device_mesh("cpu", (DP, TP), mesh_dim_names=("dp", "tp"))
        with spmd.set_current_mesh(mesh):
            yield dist.get_rank() == 0
        dist.destroy_process_group()
    else:
        with regent.proc_mesh(dp=DP, tp=TP, device="cpu") as mesh, mesh.activate():
            yield True


def main():
    whole, expected, batch = unsharded()
    with ranks() as prints, spmd.typecheck(local=False):
        model = ParallelTransformer(whole)
        optimizer = torch.optim.AdamW(model.parameters(), LR)
        losses = [train_step(model, optimizer, batch)]
        torch.testing.assert_close(losses[0], expected)
        check_gradients(model, whole)
        losses += [train_step(model, optimizer, batch) for _ in range(STEPS - 1)]
        if prints:
            print("The loss and all gradients match the unsharded program's.")
            for step, loss in enumerate(losses, 1):
                print(f"step {step:2}  loss {loss:.4f}")


if __name__ == "__main__":
    main()
