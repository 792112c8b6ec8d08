"""Random programs for global mode, on tensors of many shapes and partition specs.

At the end every tensor and every gradient is compared with `full_tensors`.
"""

import math
import random
from typing import NamedTuple

from tests.sweeps import full_tensors, programs
from tests.sweeps.full_tensors import NAMES, Dim, dims_of, random_leaf
from tests.sweeps.meanings import AXES, RANKS, Backward, Call, Step, group_of
from tests.sweeps.programs import BLIND, REFUSALS, ROWS, listed, split

# {i} and {j} are dimensions of ``a``. Sizes come only from local shapes. After a bar are the
# dimensions of ``b`` and ``c``: * broadcasts with ``a``, = is all of its dimensions, i is that one,
# 0, 1 and l are its first, second and last, n is a new one, k one that is not sharded, and - none.
ADDITIVE = """
    a + b | *; torch.sub(a, b, alpha=3) | *; a.clone().add_(b) | *; a.lerp(b, 0.25) | *; -a; a / 4
    torch.empty_like(a).copy_(b) | =; torch.zeros_like(a).add_(b) | *; torch.stack([a, b], {i}) | =
    a.sum({i}); a.sum({i}, keepdim=True); a.sum(); a.sum(({i}, {j})); a.mean({i}); a.mean()
    a.mean({i}, keepdim=True); a - a.mean({i}, keepdim=True); a.transpose({i}, {j}); a.contiguous()
    a.flatten(min({i}, {j}), max({i}, {j})); a.unflatten({i}, (-1, 2)); a.unsqueeze({i})
    a.squeeze({i}); a.expand(2, *a.shape); a.repeat_interleave(2, {i}); a.movedim({i}, {j})
    a.flatten(); a.diag_embed(); torch.diag_embed(a, 1, 0, -1); a.tril()
    a.diagonal(0, {i}, {j}); F.pad(a, (1, 0)); F.avg_pool1d(a, 1, 2); b.expand_as(a) + a | *
    (t := a.new_zeros(a.shape), t.copy_(a))[0]; (t := a.clone(), t.__setitem__(..., b))[0] | *
    (t := a.clone(), t.transpose({i}, {j}).sub_(b.transpose({i}, {j})))[0] | =; a.trace(); a.diag()
    a.clone().transpose_({i}, {j}); a.clone().unsqueeze_({i}); a.squeeze(); a.flatten().view_as(a)
    torch._foreach_add([a, b], [b, a])[1] | *; a.mean({i}) - b.mean({i}) | =; a.mean({i}).sum()
    a.ravel(); torch.column_stack([a, b]) | =; torch.vstack([a, b]) | =; torch.dstack([a, b]) | =
    torch.atleast_3d(a); a.tile(2, *[1] * a.dim())
    F.pixel_unshuffle(a, 2); F.pixel_shuffle(a, 2); F.channel_shuffle(a, 2)
    F.interpolate(a, scale_factor=2); torch.sub(*torch.meshgrid(b, a, indexing='ij')) | n
"""
ADDITIVE_ALONG = """
    a.cumsum({i}); a.flip({i}); a.roll(1, {i}); a.select({i}, 0); a.chunk(2, {i})[0]
    a[(slice(None),) * {i} + (slice(1, None),)]; a[(slice(None),) * {i} + (slice(None, None, 2),)]
    a.unbind({i})[-1]; torch.cat([a, -a], {i}); torch.cat([a, b], {i}) | =
    a.repeat([1 + (dim == {i}) for dim in range(a.dim())])
    a.index_select({i}, torch.tensor([0, 0])); a.index_fill({i}, torch.tensor([0]), 0)
    a.unfold({i}, 1, 2); a.diff(dim={i}); a.tensor_split(2, {i})[1]
    (t := a.clone(), t.select({i}, 0).add_(b.select({i}, -1)))[0] | =
"""
PRODUCTS = """
    a * b | *; a / (2 + b * b) | *; a.clone().mul_(b) | *; a.masked_fill(b > 0.137, 0) | *
    torch.where(b > 0.137, a, 0) | *; torch.where(b > 0.137, 0.0, a) | *; a @ b | ln; a @ b | l
    b @ a | n0; F.linear(a, b) | nl; F.linear(a, b, c) | nl n; torch.addmm(c, a, b) | ln n
    torch.tensordot(a, b, ([{i}], [0])) | in; torch.einsum('i...j,...j->...i', a, b) | l
    torch.einsum('bij,bjk->bik', a, b) | 0ln; (a * b).sum({i}) | *; (a * b).mean({i}) | *
    a[..., None] * b | n; F.conv1d(a, b, padding=1) | n1k; a[-(b > 0.137).long()] | n
    F.embedding((b > 0.137) * (a.shape[0] - 1), a) | n; torch.inner(a, b) | nl
    torch.linalg.vecdot(a, b, dim={i}) | =; F.bilinear(a, b, c) | = nll
    torch.outer(a, b) | n; torch.kron(a, b) | k; torch.baddbmm(c, a, b) | 0ln n; a.mean() * b | *
    torch.addcmul(c, a, b) | * *; a.masked_fill(b > 0.137, c) | * -; a @ b | 0ln
    torch.dot(a, b) | =; torch.kron(b, a) | =; torch.addr(c, a, b) | n n
"""
PRODUCTS_ALONG = """
    a.gather({i}, b.argsort({i})) | =; a.index_fill({i}, -(b > 0.137).long(), 0) | k
    torch.zeros_like(a).scatter_add({i}, (b > 9).long(), a) | =
"""
NONLINEAR = """
    a.tanh(); a.sin(); a * a; a + 1; torch.where(a > 0.137, a, b) | *; a @ a.transpose(-1, -2)
    a.masked_fill(b > 0.137, 1.5) | *; torch.where(b > 0.137, a, 2.0) | *
    torch.where(b > 0.137, -1, a) | *; F.batch_norm(a, None, None, training=True)
    F.group_norm(a, a.shape[1]); F.mse_loss(a, b, reduction='sum') | =; F.mse_loss(a, b) | =
    F.cross_entropy(a, b.sigmoid()) | =; F.kl_div(a, b.sigmoid(), reduction='batchmean') | =
    F.scaled_dot_product_attention(a[None], b[None], b[None]) | =
    F.scaled_dot_product_attention(*[a[None]] * 3, is_causal=True); a.max(); a.norm()
    F.nll_loss(a, b.argmax(1)) | =; F.cross_entropy(a, b.argmax(1), reduction='sum') | =
    F.instance_norm(a); F.prelu(a, b) | 1; torch.cdist(a, b) | nl; F.max_pool1d(a, 1)
    F.cross_entropy(a, b.argmax(1), reduction='none') | =; torch.cartesian_prod(a, b) | k
"""
NONLINEAR_ALONG = """
    a.var({i}, correction=0); a.amax({i}); a.argmax({i}).double(); a.prod({i}); a.norm(dim={i})
    a.norm(p=1, dim={i}); a.logsumexp({i}); a.softmax({i}); a.sort({i}).values
    F.layer_norm(a, a.shape[{i}:]); F.rms_norm(a, a.shape[{i}:])
    a.index_fill({i}, torch.tensor([0]), 1.5); a.topk(1, {i}).values; F.normalize(a, dim={i})
    a.log_softmax({i}); a.cumprod({i}); F.cosine_similarity(a, b, {i}) | =
    a.take_along_dim(b.argsort({i}), {i}) | =; a.quantile(0.37, {i}); a.std({i}, correction=0)
"""


class Form(NamedTuple):
    expression: str
    #: The dimensions of the other operands.
    patterns: list[str]
    #: The type that they have where ``a`` is P. None if it may not be.
    beside_partial: str | None
    #: Whether dimension i has to be whole.
    is_along: bool


def _forms(beside_partial, anywhere, along):
    return [
        Form(expression, patterns.split(), beside_partial, text is along)
        for text in (anywhere, along)
        for expression, _, patterns in (row.partition(" | ") for row in listed(text))
    ]


LINEAR = [*_forms("P", ADDITIVE, ADDITIVE_ALONG), *_forms("R", PRODUCTS, PRODUCTS_ALONG)]
FORMS = [*LINEAR, *_forms(None, NONLINEAR, NONLINEAR_ALONG)]
#: The rows that take a full tensor to a full tensor. X is a sharded dimension, and V a mean.
MOVES = [row for row in ROWS if row[2] != "V"]
#: What PyTorch raises for shapes that do not fit.
MISFITS = (RuntimeError, ValueError, IndexError, ZeroDivisionError)
#: Bounds on full tensors.
MOST_ELEMENTS, MOST_DIMS = 2048, 4
ONE = Dim((), (1,) * 4)


class GlobalProgram(programs.Program):
    local = False

    def __init__(self, setting, seed):
        super().__init__(setting, seed)
        self.layouts, self.dims, self.full = {}, {}, {}
        # A shard of length 1 is the hard case, because operators cannot tell it from a whole.
        self._lengths = self.random.choice([[1, 2, 2, 3, 4], [2, 2, 3, 4], [1, 1, 1, 2]])

    def write(self):
        rng = self.random
        dims = []
        for _ in range(rng.choice([1, 2, 2, 2, 3, 3])):
            dims.append(self.new_dim(dims, 0.35))
        self.offer(self.leaf(rng.sample(dims, len(dims)), rng.choices("RRRIP", k=2), True))
        moves = [self.operator, self.collective, self.reshape]
        for move in rng.choices(moves, [6, 4, 1.5], k=rng.randint(1, 6)):
            move()
        self.backward()
        if self.chance(0.25):
            for move in rng.choices(moves[:2], k=rng.randint(1, 2)):
                move()
            if self.chance(0.5):
                self.backward()

    def attempt(self, action, operands=(), *, prefix="x", count=1, meaning=None):
        """Returns the name of the first result, or None if the step is left out."""
        step = Step(action, tuple(operands), self.new_names(prefix, count), meaning=meaning)
        if (full := self.in_one_process(step)) is None:
            return None
        if not (self.passes(step) and self.passes_elsewhere(step)):
            return None
        self.steps.append(step)
        for name, tensor in zip(step.results, full, strict=True):
            if layout := self.log[-1].layouts.get(name):
                self.layouts[name], self.full[name] = layout, tensor
                self.dims[name] = dims_of(layout.spec, self.setting.copies(name))
        return step.results[0] if step.results else ""

    def in_one_process(self, step):
        """The results, unless one process cannot compute them or they are of no use."""
        with self.setting.aside():
            try:
                full = full_tensors.results(step, [self.full[name] for name in step.operands])
            except MISFITS:
                return None
            fit = all(0 < t.numel() <= MOST_ELEMENTS and t.dim() <= MOST_DIMS for t in full)
            return full if fit and all(t.abs().max() < 1e6 for t in full) else None

    def passes_elsewhere(self, step):
        for rank, failure in self.setting.catch_up().items():
            raise RuntimeError(f"rank {rank} raised {failure!r}")
        return True

    def is_illegal(self, step, error):
        """Shards need not fit a call that the full tensors do."""
        is_misfit = isinstance(step.action, str) and isinstance(error, MISFITS)
        # PyTorch's pixel_unshuffle gives an empty tensor the wrong shape.
        is_misfit |= "PixelShuffleBackward0 returned an invalid gradient" in str(error)
        return is_misfit or super().is_illegal(step, error)

    # Operands

    def new_dim(self, others, probability):
        """Each axis that shards none of the `others` shards it with this probability."""
        free = [axis for axis in NAMES if not any(axis in dim.axes for dim in others)]
        axes = [axis for axis in self.random.sample(free, len(free)) if self.chance(probability)]
        return Dim(tuple(axes), self.lengths(axes))

    def lengths(self, axes):
        return (self.random.choice(self._lengths),) * 4

    def leaf(self, dims, kinds, requires_grad):
        """`kinds` are for the axes that shard nothing."""
        sharding = [axis for dim in dims for axis in dim.axes]
        if len(set(sharding)) < len(sharding):
            return None
        types = "".join("V" if a in sharding else k for a, k in zip(NAMES, kinds, strict=True))
        with self.setting.aside():
            leaf = random_leaf(self.random, types, dims, requires_grad)
        return self.attempt(leaf, prefix="w" if requires_grad else "x")

    def partner(self, a, form, pattern, letters):
        """Another operand, which mostly suits `a`."""
        rng, own = self.random, self.dims[a]
        if pattern == "*":
            dims = own[rng.randint(0, len(own)) * self.chance(0.4) :]
            dims = [ONE if self.chance(0.15) else dim for dim in dims]
        else:
            dims = own if pattern == "=" else [letters[letter] for letter in pattern.strip("-")]
        spec, shape = tuple(dim.axes for dim in dims), tuple(dim.length for dim in dims)
        alike = [name for name in self.pool if name != a and self.full[name].shape == shape]
        if alike and (self.layouts[other := self.pick(alike)].spec == spec or self.chance(BLIND)):
            return other
        dims = self.resharded(dims) if self.chance(1.5 * BLIND) else dims
        beside = {"P": form.beside_partial or "R", "I": "I"}
        kinds = [beside.get(kind, "R") for kind in self.layouts[a].types.upper()]
        if self.chance(2 * BLIND):
            kinds[rng.randrange(2)] = rng.choice("RIPP")
        return self.leaf(dims, kinds, self.chance(0.6))

    def resharded(self, dims):
        """The same full dimensions, with dp and tp swapped, or with other axes for one of them."""
        if not dims or self.chance(0.6):
            return [dim.swapped for dim in dims]
        axes = self.random.choice([(), ("dp",), ("tp",), NAMES, NAMES[::-1]])
        at, count = self.random.randrange(len(dims)), 2 ** len(axes)
        if dims[at].length % count:
            return dims
        return [*dims[:at], Dim(axes, (dims[at].length // count,) * 4), *dims[at + 1 :]]

    # Moves

    def operator(self):
        rng, a, is_blind = self.random, self.pick(), self.chance(BLIND)
        layout, dims = self.layouts[a], self.dims[a] or [ONE]
        is_pending = "P" in layout.types or layout.has_means
        form = rng.choice(LINEAR if is_pending and not is_blind else FORMS)
        places = range(len(dims))
        whole = [at for at in places if not dims[at].axes]
        if form.is_along and not (whole or is_blind):
            return
        i, j = rng.choice(whole if form.is_along and not is_blind else places), rng.choice(places)
        letters = {"i": dims[i], "0": dims[0], "1": dims[:2][-1], "l": dims[-1]}
        taken = [Dim((axis,), ()) for axis in NAMES if layout.on(axis) != "R" and not is_blind]
        letters |= {"n": self.new_dim(taken, 0.4), "k": self.new_dim((), 0)}
        others = [self.partner(a, form, pattern, letters) for pattern in form.patterns]
        if None not in others:
            self.offer(self.attempt(form.expression.format(i=i, j=j), [a, *others]))

    def reshape(self):
        """To any local sizes. They mean the full sizes that the result's spec makes of them."""
        rng, a = self.random, self.pick()
        left, sizes = math.prod(dim.lengths[0] for dim in self.dims[a]), []
        for _ in range(rng.randint(0, 2)):
            sizes.append(rng.choice([n for n in range(1, left + 1) if left % n == 0]))
            left //= sizes[-1]
        sizes.append(left)
        if self.chance(0.4):
            sizes[rng.randrange(len(sizes))] = -1
        if x := self.attempt(f"a.reshape({sizes})", [a], meaning="a.flatten()"):
            self.steps[-1] = self.completed(self.steps[-1], self.layouts)
            (self.full[x],) = self.in_one_process(self.steps[-1])
            self.offer(x)

    def collective(self):
        rng, x = self.random, self.pick()
        axis, places = rng.choice(["dp", "tp", "dp", "tp", "both"]), range(len(self.dims[x]))
        (found, *others), is_blind = self.sides(x, axis), self.chance(BLIND)
        if not (is_blind or all(other == found for other in others)):
            return
        source = "X" if isinstance(found, int) else found
        function, src, dst = rng.choice([row for row in MOVES if is_blind or row[1] == source])
        if "X" in (src, dst) and not places:
            return
        if src == "X":
            src = rng.choice(places) if is_blind else found
        dst = rng.choice(places) if dst == "X" else dst
        self.offer(self.convert(x, Call(function, axis, src, dst)))

    def sides(self, x, axis):
        return [self.layouts[x].on(NAMES[at]) for at in AXES[axis]]

    def convert(self, x, call):
        """Moving a tensor means nothing to one process, but for the two cases here."""
        if (call := self.fitted(x, call)) is None:
            return None
        if call.function == "all_to_all" and call.src == call.dst:
            order = f"torch.tensor({self.exchanged(self.dims[x][call.src], call)})"
            return self.attempt(call, [x], meaning=f"a.index_select({call.src}, {order})")
        # The sum of N copies, or of N means, is N times one.
        copies = call.function == "reinterpret" and call.dst == "P" and call.src != "V"
        sums = call.src in ("V", "P")
        factor = 2 ** sum(copies or (sums and side == "V") for side in self.sides(x, call.axis))
        is_plain = call.function != "reinterpret" and call.src != "V" and not call.sizes
        if is_plain and self.chance(0.15):
            call = call._replace(function="redistribute")
        return self.attempt(call, [x], meaning=f"a * {factor}")

    def fitted(self, x, call):
        """`call`, if it leaves the shards even."""
        length = self.dims[x][call.dst].lengths[0] if isinstance(call.dst, int) else 0
        return None if length % 2 ** len(AXES[call.axis]) else call

    def exchanged(self, dim, call):
        """The order that an ``all_to_all`` within one dimension leaves its indices in."""
        order = []
        for rank in dim.holders(0):
            group = group_of(rank, call.axis)
            for peer in group:
                sizes = call.sizes[peer] if call.sizes else [dim.lengths[peer] // len(group)] * 4
                start = dim.span(peer).start + sum(sizes[: group.index(rank)])
                order += range(start, start + sizes[group.index(rank)])
        return order

    def backward(self):
        if not (outputs := [name for name in self.pool if self.needs_grad(name)]):
            return
        loss = self.pick(outputs)
        if seeded := self.chance(0.3) and not self.layouts[loss].has_means:
            operands = [loss, self.grad_output(loss)]
        else:
            operands = [self.finished(loss)]
        if None in operands:
            return
        if self.chance(0.6):
            inputs = [name for name in self.layouts if name.startswith("w")]
            if self.attempt(Backward(True, seeded), [*operands, *inputs], count=0) is None:
                return
            inputs = [name for name in inputs if self.setting.names[name].grad is not None]
            gradients = [self.attempt("a.grad.clone()", [name]) for name in inputs]
        else:
            inputs = [n for n in self.layouts if n in outputs or n.startswith("w")]
            inputs = [name for name in inputs if not self.layouts[name].has_means]
            inputs = self.random.sample(inputs, min(3, len(inputs)))
            action = Backward(False, seeded, create_graph=self.chance(0.3))
            if self.attempt(action, [*operands, *inputs], count=len(inputs)) is None:
                return
            gradients = self.steps[-1].results
        self.backwards += 1
        for name, gradient in zip(inputs, gradients, strict=True):
            if found := self.layouts.get(gradient):
                self.offer(gradient)
                if found != self.layouts[name].dual and found.types != "rr":
                    self.faults.append(f"{name} is {self.layouts[name]}, and its gradient {found}")

    def grad_output(self, x):
        """Mostly laid out as the gradient of `x`."""
        dims, kinds = self.dims[x], self.layouts[x].dual.types.replace("V", "R")
        other = self.resharded(dims) if self.chance(2 * BLIND) else dims
        dims = other if [dim.lengths for dim in other] == [dim.lengths for dim in dims] else dims
        return self.leaf(dims, kinds, False)

    def finished(self, x):
        """A scalar that is mostly I or P."""
        is_pending = "P" in self.layouts[x].types or self.layouts[x].has_means
        x = self.attempt("a.sum()" if is_pending else "a.sin().sum()", [x])
        for axis in NAMES:
            kind = x and self.layouts[x].on(axis)
            if kind == "V" or (kind == "R" and not self.chance(BLIND / 3)):
                calls = [("convert", "R", "P"), ("convert", "R", "I")]
                if kind == "V":
                    calls = [("reinterpret", "V", "P"), ("all_reduce", "V", "I")]
                function, src, dst = self.random.choice(calls)
                x = self.convert(x, Call(function, axis, src, dst))
        return x

    # The verdict

    def claims(self):
        return {
            n: claim for n, claim in super().claims().items() if n.split(".")[0] in self.layouts
        }

    def errors(self, steps, layouts):
        return full_tensors.faults(steps, layouts, self.setting.held())

    # For `objections`

    def completed(self, step, layouts):
        if not str(step.action).startswith("a.reshape"):
            return step
        dims = dims_of(layouts[step.results[0]].spec, self.setting.copies(step.results[0]))
        return step._replace(meaning=f"a.reshape({[dim.length for dim in dims]})")

    def affected(self, step, names):
        return step.results

    def grad_output_for(self, name, layout):
        dims = dims_of(layout.spec, self.setting.copies(name))
        return random_leaf(self.random, layout.dual.types, dims, False)


class UnevenProgram(GlobalProgram):
    """Shards differ in length, and some are empty. So the ranks' checkers see different calls."""

    checked = RANKS

    def lengths(self, axes):
        if not axes:
            return super().lengths(axes)
        lengths = split(self.random, self.random.randint(1, 4 * len(axes) + 2), 2 ** len(axes))
        dim = Dim(tuple(axes), ())
        return tuple(lengths[dim.holders(rank).index(rank)] for rank in RANKS)

    def reshape(self):
        """Literal sizes would have to differ by rank."""
        self.collective()

    def passes_elsewhere(self, step):
        failures, setting = list(self.setting.catch_up().values()), self.setting
        for failure in failures:
            if not (isinstance(failure, REFUSALS) or self.is_illegal(step, failure)):
                raise failure
        if isinstance(step.action, Backward) and not all(isinstance(f, REFUSALS) for f in failures):
            raise programs.Over
        layouts = self.log[-1].layouts
        # The mean of means is the mean only where the shards are even, which nothing tracks.
        if any(layout.has_means for layout in layouts.values()):
            return False
        if failures:
            self.log.pop()
            self.failed(step, failures[0])
            # On a short shard a wrong call can look harmless, and then the others are to refuse it.
            dims = [dim for name in step.operands for dim in self.dims[name] if dim.axes]
            is_typical = all(dim.lengths[self.seed % 4] > 1 for dim in dims)
            if is_typical and all(isinstance(failure, REFUSALS) for failure in failures):
                self.disputes.append((self.log[-1], self.layouts | layouts))
            return False
        for name in layouts:
            found = set(map(setting.layout_of, setting.copies(name)))
            if not self.needs_grad(name):  # R and I then stand for each other.
                found = {each._replace(types=each.types.replace("I", "R")) for each in found}
            if len(found) > 1:
                self.faults.append(f"the ranks type {name} as {' and '.join(map(str, found))}")
                raise programs.Over
        return True

    def fitted(self, x, call):
        """`call`, with the lengths that it needs to be told."""
        function, axis, src, dst, *_ = call
        dims, count, salt = self.dims[x], 2 ** len(AXES[axis]), self.random.random()

        def cut(dim, rank, key=0):
            """Alike wherever the length is, so that replicas agree."""
            return split(random.Random(salt + key), dims[dim].lengths[rank], count)

        groups = [group_of(rank, axis) for rank in RANKS]
        if function == "reduce_scatter":
            return call._replace(sizes=tuple(cut(dst, rank) for rank in RANKS))
        if function == "all_gather":
            sizes = tuple(tuple(dims[src].lengths[peer] for peer in group) for group in groups)
            return call._replace(sizes=sizes)
        if function == "all_to_all" and src == 0 and self.chance(0.8):
            sizes = tuple(cut(0, rank, groups[rank].index(rank)) for rank in RANKS)
            return call._replace(dst=0, sizes=sizes)
        if isinstance(src, int) and len(set(dims[src].lengths)) > 1:
            return None  # These take no lengths.
        if function == "all_to_all" and any(length % count for length in dims[dst].lengths):
            return None
        return call
