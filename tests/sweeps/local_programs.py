"""Random programs for local mode: operators, views, writes and collectives on 2 by 2 tensors.

At the end every live tensor and every gradient is compared with `meanings`.
"""

import re
from typing import NamedTuple

import torch

from tests.sweeps import meanings, programs
from tests.sweeps.meanings import AXES, DUAL, RANKS, Backward, Call, Leaf, Step, group_of
from tests.sweeps.programs import BLIND, ROWS, listed, split

# Thresholds are odd numbers, so that rounding never decides a comparison.
ADDITIVE = """
    a + b; a - b; torch.add(a, b, alpha=3); -a; a.clone(); a * 1.5; a / 4; a.cumsum(0); a.flip(1)
    a.roll(1, 0); a.sum(0) + b; a.mean() - b; a[0].expand(2, 2) + b; torch.cat([a[:1], b[1:]])
    torch.stack([a, b]).mean(0); a.reshape(4).flip(0).view(2, 2); a.tril(); a[[1, 1]]
    a.lerp(b, 0.25); a.double() + b; torch._foreach_add([a, b], [b, a])[1]; a.repeat(2, 1)[1:3]
    F.pad(a, (1, 0))[:, :2]; a + torch.zeros_like(a); a.diagonal().diag_embed()
    torch.diag_embed(a[0], 1)[:2, 1:]; a.diag_embed(0, 0, 2).sum(1)
"""
PRODUCTS = """
    a * b; a @ b; b @ a; torch.einsum('ij,kj->ik', a, b); F.linear(a, b)
    a * b.sum(); a / (2 + b * b); a / b; torch.where(b > 0.137, a, 0); a.masked_fill(b > 0.137, 0)
    a.index_select(0, (b[0] > 0.137).long()); a.gather(1, (b > 0.137).long())
    a[(b[1] > 0.137).long()]; F.embedding((b[0] > 0.137).long(), a)
    torch._foreach_mul([a, b], [b, b])[0]; a * b.detach().sum().item(); a.type_as(b) * 2
    a.expand_as(b).clone(); torch.outer(a[0], b[1]); torch.where(b > 0.137, 0.0, a)
    a.index_fill(1, (b[0] > 0.137).long(), 0); a.where(b > 0.137, torch.zeros_like(a))
"""
MIXTURES = """
    torch.where(b > 0.137, a, c); a.lerp(c, b); a.masked_fill(b > 0.137, c[0, 1])
    a.index_fill(0, (b[0, :1] > 0.137).long(), c[1, 0])
"""
BIASED = """
    torch.addmm(c, a, b); torch.addcmul(c, a, b); F.linear(a, b, c[0])
    c.index_add(0, (b[0] > 0.137).long(), a); c.scatter_add(1, (b > 0.137).long(), a)
"""
NONLINEAR = """
    a.sin(); a.tanh(); a * a; a + 1; 1 - a; a + True; a.clamp(min=0.137); a.softmax(1); a.pow(2)
    (a * 1.37).long().double(); torch.div(a, 0.731, rounding_mode='floor'); a.logsumexp(0) + b
    a.sin() * b; torch.where(a > 0.137, b, 1.0); a.masked_fill(b > 0.137, 2.0); a.prod(0) * b
    F.pad(a, (1, 0), value=1.0)[:, :2]; torch.ones_like(a); torch.full_like(a, 2)
    torch._foreach_add([a, b], 1.0)[0]; torch._foreach_sin([a, b])[1]; a.new_ones(2, 2); a.var() + b
    F.mse_loss(a, b, reduction='none'); a.nansum() + b
    a.index_fill(0, (b[0] > 0.137).long(), 1.0); torch.where(b > 0.137, a, 0.5)
    torch.where(b > 0.137, -1, a); a.masked_fill(b > 0.137, b.detach().sum().item())
"""
#: The first three are linear.
ON_SHARDS = "a * 1.5; a.flip({dim}); a.cumsum({dim}); a.sin(); a * a.sum({dim}, True)"
ZEROS = "torch.zeros(2, 2, dtype=torch.float64); torch.zeros_like(a); a.new_zeros(2, 2)"
VIEWS = """
    a.t(); a.view_as(a); a.detach(); a[:]; a[None][0]; a.unsqueeze(1).unbind(1)[0]; a.view_as(b)
"""
# Each writes to ``a``.
ADDITIVE_WRITES = """
    a.add_(b); a.sub_(b, alpha=2); a.copy_(b); a[0].add_(b[1]); a[:, 1].copy_(b[0]); a.zero_()
    a[1].zero_(); a.__setitem__(0, b[1]); a.t().add_(b); a.detach().add_(b); a.detach().copy_(b)
    a.mul_(0.5); a.neg_(); torch.add(b, c, out=a); torch.neg(b[0], out=a[1]); a.lerp_(b, 0.25)
    torch._foreach_add_([a], [b], alpha=-0.5); torch._foreach_zero_([a]); a.diagonal().copy_(b[0])
    torch._foreach_copy_([a[0], a[1]], [b[0], c[1]])
    torch._foreach_add_([a[0], a[1]], [b[0], a[0]]); a.__setitem__([1], b[:1]); a.detach().zero_()
"""
PRODUCT_WRITES = """
    a.mul_(b); a[0].mul_(b[0]); a.detach().mul_(b); a.div_(2 + b * b); torch._foreach_mul_([a], [b])
    a.masked_fill_(b > 0.137, 0); torch.mul(c, b, out=a); torch.mm(c, b, out=a)
    a.index_fill_(0, (b[0] > 0.137).long(), 0); a.__setitem__(b > 0.137, 0)
"""
BIASED_WRITES = """
    a.addcmul_(c, b); a.addmm_(c, b); a.index_add_(0, (b[0] > 0.137).long(), c)
    torch._foreach_addcmul_([a], [c], [b]); a.index_put_(((b[0] > 0.137).long(),), c, True)
"""
NONLINEAR_WRITES = """
    a.add_(1); a.fill_(2); a[0].fill_(1); a.sin_(); a.clamp_(min=0.137); a.__setitem__((0, 1), 3.0)
    torch.sin(b, out=a); a.fill_(b[0, 0]); torch._foreach_add_([a], 1.0)
    a.masked_fill_(b > 0.137, 1.0); torch.zeros(2, out=a[1]); torch.ones(2, out=a[0])
    a.add_(b.detach().sum().item()); a.index_fill_(1, (b[0] > 0.137).long(), 2)
"""


def _forms(terms, *texts):
    """Each expression with its number of operands, and the operands that may be P together."""
    return [
        (expression, max(map(" abc".index, re.findall(r"\b[abc]\b", expression)), default=0), terms)
        for text in texts
        for expression in listed(text)
    ]


OPERATORS = [
    *_forms((0, 1, 2), ADDITIVE),
    *_forms((0, 2), PRODUCTS, MIXTURES, BIASED),
    *_forms((), NONLINEAR),
]
WRITES = [
    *_forms((0, 1, 2), ADDITIVE_WRITES),
    *_forms((0, 2), PRODUCT_WRITES, BIASED_WRITES),
    *_forms((), NONLINEAR_WRITES),
]
WITH_BIAS = {*listed(BIASED), *listed(BIASED_WRITES)}
PIECES = list(torch.randn(500, 2, 2, generator=torch.Generator().manual_seed(0)).double())


class Memory(NamedTuple):
    storage: str
    #: Reinterpreting as P gives the same bytes another meaning.
    meaning: str


class LocalProgram(programs.Program):
    def __init__(self, setting, seed):
        super().__init__(setting, seed)
        self.memory = {}
        #: Written under another meaning, so that only their replicas can be compared.
        self.unknown = set()
        self._palette = [self.random.choice(["RV", "RV", "RRP", "IIV", "I", "RIVP"]) for _ in "dt"]

    def write(self):
        rng = self.random
        for _ in range(rng.choice([1, 2, 2, 3])):
            self.leaf()
        moves = [self.operator, self.view, self.mutate, self.collective, self.zeros, self.delete]
        moves += [self.leaf, self.backward, self.uneven]
        weights = [6, 2, 5, 5, 1, 0.5, 0.5, 0.3, 0 if self.setting.gradual else 1.5]
        for move in rng.choices(moves, weights, k=rng.randint(2, 7)):
            move()
        self.backward()
        if rng.random() < 0.25:
            for move in rng.choices(moves[:4], k=rng.randint(1, 3)):
                move()
            if rng.random() < 0.5:
                self.backward()

    def attempt(self, action, operands=(), *, count=1, prefix="x", grad_mode=True, shares=None):
        """Returns the name of the first result, or None if the step is refused."""
        results = self.new_names(prefix, count)
        types = tuple(map(self.types, operands)) if isinstance(action, Call) else ()
        if not self.passes(step := Step(action, tuple(operands), results, grad_mode, types)):
            return None
        self.steps.append(self.with_types(step, self.types))
        self.memory.update({name: shares or Memory(name, name) for name in results})
        return results[0] if results else ""

    def with_types(self, step, types):
        """Record them, where the meaning of a step that has run depends on them."""
        action, operands, results, *_ = step
        if isinstance(action, Backward) or (isinstance(action, str) and action in WITH_BIAS):
            typed = [*operands, *(results or operands[:1]) * isinstance(action, str)]
            return step._replace(types=tuple(types(name).upper() for name in typed))
        return step

    def suit(self, operands, terms, grad_mode):
        """A guess at whether an operator that is linear in `terms` takes these."""
        wanted = [grad_mode and self.needs_grad(name) for name in operands]
        for column in zip(*[self.types(name).upper() for name in operands], strict=True):
            partial = [at for at, kind in enumerate(column) if kind == "P"]
            if partial and ("V" in column or partial != [at for at in terms if at < len(column)]):
                return False
            kinds = {kind for kind, w in zip(column, wanted, strict=True) if w or kind in "VP"}
            if "I" in kinds and len(kinds) > 1:
                return False
        return True

    # Moves

    def leaf(self):
        requires_grad = self.chance(0.6) or not self.pool
        prefix = "w" if requires_grad else "x"
        if len(self.pool) > 2 and self.chance(0.6):
            source = self.pick()
            action = "a.detach().requires_grad_()"
            return self.offer(
                self.attempt(action, [source], prefix="w", shares=self.memory[source])
            )
        types = "".join(self.random.choice(kinds) for kinds in self._palette)
        types = None if self.setting.gradual and self.chance(0.15) else types
        return self.offer(self.attempt(self.random_leaf(types, requires_grad), prefix=prefix))

    def random_leaf(self, types, requires_grad):
        pieces = self.random.sample(PIECES, 4)
        dp, tp = (kind in "VP" for kind in types or "RR")
        return Leaf([pieces[rank & (2 * dp + tp)] for rank in RANKS], types, requires_grad)

    def operator(self):
        is_blind, grad_mode = self.chance(BLIND), self.chance(0.95)
        for _ in range(8):
            expression, count, terms = self.random.choice(OPERATORS)
            operands = [self.pick() for _ in range(count)]
            if is_blind or self.suit(operands, terms, grad_mode):
                return self.offer(self.attempt(expression, operands, grad_mode=grad_mode))

    def view(self):
        expression, operands = self.random.choice(listed(VIEWS)), [self.pick(), self.pick()]
        self.offer(self.attempt(expression, operands, shares=self.memory[operands[0]]))

    def zeros(self):
        self.offer(self.attempt(self.random.choice(listed(ZEROS)), [self.pick()]))
        if self.chance(0.7):
            self.mutate(self.pool[-1])

    def delete(self):
        if len(self.pool) > 3 and not (name := self.random.choice(self.pool)).startswith("w"):
            self.pool.remove(name)
            self.attempt(None, [name], count=0)

    def mutate(self, zeros=None):
        is_blind = self.chance(2 * BLIND)
        for _ in range(8):
            expression, count, terms = self.random.choice(WRITES)
            target = zeros or self.pick()
            storage = self.memory[target].storage
            others = [name for name in self.pool if self.memory[name].storage != storage]
            if not others:
                return
            operands = [target, *(self.pick(others) for _ in range(count - 1))]
            is_leaf = storage.startswith("w") and self.needs_grad(target)
            # Autograd has no derivative for out=, nor for a list with two views of one tensor.
            is_opaque = "out=" in expression or "[a[0], a[1]]" in expression
            grad_mode = not (is_leaf or is_opaque or self.chance(0.25))
            typed = [operands[-1], *operands[1:]] if zeros else operands
            if is_blind or self.suit(typed, terms, grad_mode):
                if self.attempt(expression, operands, count=0, grad_mode=grad_mode) is not None:
                    self.written(target)
                return

    def written(self, target):
        storage, meaning = self.memory[target]
        for name, memory in self.memory.items():
            if memory.storage == storage and memory.meaning != meaning:
                self.unknown.add(name)
        self.pool = [name for name in self.pool if name not in self.unknown]

    def collective(self):
        rng, x = self.random, self.pick()
        axis = rng.choice(["dp", "tp", "dp", "tp", "both"])
        kinds = {self.types(x)[at].upper() for at in AXES[axis]}
        if self.chance(BLIND):
            rows = ROWS
        elif len(kinds) == 1:
            rows = [row for row in ROWS if row[1].replace("X", "V") in kinds]
        else:
            return
        function, *sides = rng.choice(rows)
        src, dst = (rng.choice(["V", 0, 1]) if side == "X" else side for side in sides)
        if function == "convert" and src == dst:
            src = 0
        if function == "all_reduce" and self.chance(0.4):
            grad_mode = self.chance(0.6) and not self.memory[x].storage.startswith("w")
            call = Call(function, axis, src, dst, inplace=True)
            if self.attempt(call, [x], count=0, grad_mode=grad_mode) is not None:
                self.written(x)
        else:
            self.offer(self.convert(x, Call(function, axis, src, dst), self.chance(0.93)))

    def convert(self, x, call, grad_mode=True):
        """Steps around the call make the shapes that it needs, and a 2 by 2 result."""
        function, axis, src, dst, *_ = call
        cuts = dst not in ("R", "I", "P") and not call.shares_memory
        joins = src not in ("R", "I", "P") and function not in ("all_reduce", "reduce_scatter")
        stacks = isinstance(src, str) and isinstance(dst, str)
        if cuts:
            pieces = ", ".join(["a", "a.flip(0)", "a.t()", "-a"][: 2 ** len(AXES[axis])])
            dim = 0 if dst == "V" else dst
            x = self.attempt(f"torch.{'stack' if stacks else 'cat'}([{pieces}], {dim})", [x])
            if x is None:
                return None
        shares = self.memory[x] if call.shares_memory else None
        if shares and dst == "P":
            shares = shares._replace(meaning=f"sum {len(self.log)}")
        y = self.attempt(call, [x], grad_mode=grad_mode, shares=shares)
        if y is None or not joins or call.shares_memory:
            return y
        start = self.random.randrange(2 ** len(AXES[axis]))
        part = f"a[{start}]" if stacks else f"a.narrow({int(src == 1)}, {min(start + 1, 2)}, 2)"
        return self.attempt(part, [y], grad_mode=grad_mode, shares=self.memory[y])

    def uneven(self):
        """Cut into shards of different lengths, some of them empty, work on those, and join."""
        rng, x = self.random, self.pick()
        axis, dim, length = rng.choice(list(AXES)), rng.randrange(2), rng.choice([1, 2, 3, 5, 6])
        count, kinds = 2 ** len(AXES[axis]), {self.types(x)[at] for at in AXES[axis]}
        if len(kinds) > 1:
            return
        kind = rng.choice("RIVP") if self.chance(BLIND) else kinds.pop()
        x = self.attempt(f"torch.cat([a, a.t(), -a], {dim}).narrow({dim}, 0, {length})", [x])
        if kind in "RI":
            lengths = [*map(len, torch.arange(length).chunk(count)), 0, 0, 0][:count]
            call = Call("convert", axis, kind, dim)
        else:
            lengths = split(rng, length, count)
            call = Call("reduce_scatter", axis, kind, dim, sizes=(lengths,) * 4)
        x = x and self.attempt(call, [x])
        # One rank is checked, and if its shard is empty it has no reason to refuse the others.
        forms = listed(ON_SHARDS)[: 3 if x and "P" in self.types(x) else None]
        x = x and self.attempt(rng.choice(forms).format(dim=dim), [x])
        if dim == 0 and self.chance(0.6):
            sent = [split(rng, own, count) for own in lengths]
            sizes = tuple(sent[group_of(rank, axis).index(rank)] for rank in RANKS)
            lengths, sides = list(map(sum, zip(*sent, strict=True))), rng.choices(["V", 0], k=2)
            x = x and self.attempt(Call("all_to_all", axis, *sides, sizes=sizes), [x])
        if self.chance(0.7):
            call = Call("all_gather", axis, dim, rng.choice("RI"), sizes=(tuple(lengths),) * 4)
            x = x and self.attempt(call, [x])
        folded = f"torch.stack([a.sum({dim}), a.cumsum({dim}).sum({dim})])"
        self.offer(x and self.attempt(folded, [x]))

    def backward(self):
        if not (outputs := [name for name in self.pool if self.needs_grad(name)]):
            return
        loss, seeds = self.pick(outputs), []
        if self.chance(0.15):
            dual = self.types(loss).translate(DUAL)
            is_blind = self.chance(0.3)
            seeds = [name for name in self.pool if is_blind or self.types(name) == dual]
        if seeds:
            seeds = [
                self.attempt("a.detach()", [seed := self.pick(seeds)], shares=self.memory[seed])
            ]
        else:
            loss = self.finished(loss)
        if loss is None or None in seeds:
            return
        if self.chance(0.6):
            self.accumulate(loss, seeds)
        else:
            self.differentiate(loss, seeds, self.random.sample(outputs, min(3, len(outputs))))

    def finished(self, x):
        """A scalar that is mostly I or P."""
        for axis, kind in zip(("dp", "tp"), self.types(x).upper(), strict=True):
            if x and kind in "RV" and not self.chance(BLIND / 3):
                calls = [("convert", "R", "P"), ("convert", "R", "I")]
                if kind == "V":
                    calls = [("reinterpret", "V", "P"), ("all_reduce", "V", "I")]
                function, src, dst = self.random.choice(calls)
                x = self.convert(x, Call(function, axis, src, dst))
        return x and self.attempt("a.cumsum(0).cumsum(1).sum()", [x])

    def accumulate(self, loss, seeds):
        names = self.setting.names
        leaves = [name for name in names if name.startswith("w")]
        fresh = [name for name in leaves if names[name].grad is None]
        if self.attempt(Backward(True, bool(seeds)), [loss, *seeds, *leaves], count=0) is None:
            return
        self.backwards += 1
        for name in leaves:
            if name not in fresh:
                self.written(f"{name}.grad")
            elif names[name].grad is not None:
                gradient = self.offer(self.attempt("a.grad", [name]))
                self.memory[f"{name}.grad"] = self.memory[gradient]
                self.require_dual(name, gradient)

    def differentiate(self, loss, seeds, inputs):
        action = Backward(False, bool(seeds), create_graph=self.chance(0.3))
        if self.attempt(action, [loss, *seeds, *inputs], count=len(inputs)) is None:
            return
        self.backwards += 1
        for name, gradient in zip(inputs, self.steps[-1].results, strict=True):
            if self.setting.names[gradient] is not None:
                self.require_dual(name, gradient)
                self.offer(self.attempt("a.clone()", [gradient]))  # They may alias each other.

    def require_dual(self, name, gradient):
        types, found = self.types(name), self.types(gradient)
        # A program of constants alone has gradients that are constants too.
        if found != types.upper().translate(DUAL) and found != "rr":
            self.faults.append(f"{name} is {types}, and its gradient is {found}")

    # The verdict

    def errors(self, steps, layouts):
        values, held, errors = meanings.interpret(steps), self.setting.held(), []
        for name in [name for name in values if name.startswith("w")]:
            if values[name][0].grad is not None:
                values[f"{name}.grad"] = [copy.grad for copy in values[name]]
                if f"{name}.grad" not in held[0] and any(copy.grad.any() for copy in values[name]):
                    errors.append(f"{name} has no gradient")
        with torch.no_grad():
            for name, (types, _) in layouts.items():
                meant = None if name in self.unknown else values[name]
                if fault := meanings.fault(types, [rank[name] for rank in held], meant):
                    errors.append(f"{name} {fault}")
        return errors

    # For `objections`

    def completed(self, step, layouts):
        return self.with_types(step, lambda name: layouts[name].types)

    def affected(self, step, names):
        if step.results:
            return step.results
        storage = self.memory[step.operands[0]].storage
        return [name for name in names if self.memory[name].storage == storage]

    def grad_output_for(self, name, layout):
        types, rng = layout.dual.types, torch.Generator().manual_seed(self.seed)
        own = [torch.randn(t.shape, generator=rng).double() for t in self.setting.copies(name)]
        dp, tp = (kind in "VP" for kind in types)
        return Leaf([own[rank & (2 * dp + tp)] for rank in RANKS], types, False)
