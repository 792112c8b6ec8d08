"""Run random programs on several streams and meshes, and compare them with one process.

    python -m tests.sweeps.streams [--programs N] [--first SEED] [--steps N] [--threads]

A program is plain data. `Author` writes it knowing only the borrow rules, `Sequential` runs it on
plain tensors, and `Distributed` runs it on workers. Exits non-zero if any fetch disagrees.
"""

import argparse
import contextlib
import gc
import itertools
import random
import re
import sys
import traceback
from collections import Counter
from dataclasses import dataclass, field

import pytest
import torch

import regent
from regent import S
from regent._tensor.reads import whole_value
from regent._tensor.tensor import is_global
from regent.errors import BorrowedError, BorrowedWriteError, DroppedError
from tests.launch.support import PATIENCE, Gate, hold_rank

STREAMS = 3
#: The sizes of each mesh. `meshes_of` cuts them from a 2x2 one.
SHAPES = {"whole": (2, 2), "rotated": (2, 2), "first": (2,), "second": (2,), "across": (2,)}
#: A compiled block is watched, recorded and then replayed.
RUNS = 3


def meshes_of(grid):
    halves = grid.slice(dp=0), grid.slice(dp=1), grid.slice(tp=1).rename(dp="tp")
    return dict(zip(SHAPES, (grid, grid.rotate(dp=1), *halves), strict=True))


@dataclass(eq=False)
class Rights:
    """What one stream may do with a storage."""

    read_only: bool = False
    loans: list = field(default_factory=list)
    ended: bool = False

    def refusal(self, writes):
        if self.ended:
            return DroppedError
        if any(not loan.rights.read_only for loan in self.loans):
            return BorrowedError
        return BorrowedWriteError if writes and (self.read_only or self.loans) else None


@dataclass(eq=False)
class Loan:
    name: int
    lender: Rights
    rights: Rights


@dataclass
class Variable:
    name: int
    mesh: str
    stream: int
    is_global: bool
    rights: Rights
    is_contiguous: bool = True


class Author:
    """Writes steps of the form ``(action, stream, *arguments)``."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.numbers = itertools.count()
        self.variables, self.loans, self.steps = [], [], []
        self.block, self.outer = None, set()
        self.fails = self.random.random() < 0.6

    def program(self, length):
        self.write(length)
        for loan in list(self.loans):
            self.end(loan)
        for variable in self.variables:
            if not variable.rights.ended:
                self.steps.append(("fetch", 0, variable.name))
        return self.steps

    def write(self, length):
        weights = {"new": 1, "combine": 4, "view": 2, "update": 5, "borrow": 5, "end_one": 2}
        weights |= {"reduce": 3, "send": 3, "dawdle": 1, "fail": self.fails, "forget": 1}
        if self.block != "compile":
            weights |= {"fetch": 2, "trespass": 2}
        if self.block is None:
            weights |= {"enclose": 1}
        for action in self.random.choices(list(weights), list(weights.values()), k=length):
            if variable := self.pick(writes=action == "update"):
                getattr(self, action)(variable)
            else:
                self.new(None)

    def pick(self, writes=False, like=None):
        def home(v):
            return v.mesh, v.stream, v.is_global

        fit = [v for v in self.variables if not v.rights.refusal(writes)]
        fit = [v for v in fit if like is None or home(v) == home(like)]
        return self.random.choice(fit + fit[-3:] * 2) if fit else None

    def define(self, action, source, *arguments, **changes):
        fields = vars(source) | {"rights": Rights(), "is_contiguous": True} | changes
        result = Variable(**fields | {"name": next(self.numbers)})
        self.variables.append(result)
        self.steps.append((action, source.stream, result.name, *arguments))
        return result

    def new(self, _):
        mesh, stream = self.random.choice(list(SHAPES)), self.random.randrange(STREAMS)
        is_global = self.random.random() < 0.4
        arguments = mesh, is_global, self.random.randrange(2), self.random.randrange(97)
        self.define("new", Variable(0, mesh, stream, is_global, None), *arguments)

    def combine(self, a):
        self.define("combine", a, a.name, self.pick(like=a).name, self.random.choice("+@"))

    def view(self, a):
        kind = self.random.choice(["transpose", "flatten"] if a.is_contiguous else ["transpose"])
        self.define("view", a, a.name, kind, rights=a.rights, is_contiguous=kind == "flatten")

    def update(self, a):
        kinds = ["add", "row", "overwrite", *([] if a.is_global else ["reduce"])]
        arguments = a.name, self.pick(like=a).name, self.random.choice(kinds)
        self.steps.append(("update", a.stream, *arguments))

    def borrow(self, a):
        mutable = not a.rights.refusal(writes=True) and self.random.random() < 0.5
        stream, rights = self.random.randrange(STREAMS), Rights(read_only=not mutable)
        changes = {"stream": stream, "rights": rights, "is_contiguous": a.is_contiguous}
        alias = self.define("borrow", a, a.name, stream, mutable, **changes)
        self.loans.append(Loan(alias.name, a.rights, rights))
        a.rights.loans.append(self.loans[-1])

    def end_one(self, _):
        if own := [loan for loan in self.loans if loan.name not in self.outer]:
            self.end(self.random.choice(own))

    def end(self, loan):
        def close(loan):
            for inner in list(loan.rights.loans):
                close(inner)
            loan.rights.ended = True
            loan.lender.loans.remove(loan)
            self.loans.remove(loan)

        if loan in self.loans:
            close(loan)
            self.steps.append(("end", self.random.randrange(STREAMS), loan.name))

    def reduce(self, a):
        if a.is_global:
            self.define("redistribute", a, a.name, self.random.randrange(2))
        else:
            self.define("reduce", a, a.name, self.random.choice([-1, 0]))

    def send(self, a):
        mesh, stream = self.random.choice(list(SHAPES)), self.random.randrange(STREAMS)
        stream = self.random.choice([None, stream])
        home = a.stream if stream is None else stream
        self.define("send", a, a.name, mesh, stream, a.is_global, mesh=mesh, stream=home)

    def dawdle(self, a):
        self.steps.append(("dawdle", a.stream, a.mesh, self.random.randrange(2)))

    def fail(self, a):
        self.define("fail", a, a.name, a.is_global, self.random.randrange(2))

    def forget(self, a):
        if a.name not in self.outer:
            self.variables.remove(a)
            self.steps.append(("forget", 0, a.name))

    def fetch(self, a):
        self.steps.append(("fetch", self.random.randrange(STREAMS), a.name))

    def trespass(self, _):
        a, writes = self.random.choice(self.variables), self.random.random() < 0.5
        if label := a.rights.refusal(writes):
            self.steps.append(("trespass", a.stream, a.name, writes, label))

    def enclose(self, _):
        before, self.steps = self.steps, []
        self.outer = {v.name for v in self.variables} | {loan.name for loan in self.loans}
        self.block = self.random.choice(["coalesce", "compile"])
        self.write(self.random.randrange(3, 12))
        for loan in [loan for loan in self.loans if loan.name not in self.outer]:
            self.end(loan)
        self.variables = [v for v in self.variables if v.name in self.outer or not v.rights.ended]
        results = [v.name for v in self.variables if v.name not in self.outer]
        before.append((self.block, 0, self.steps, results))
        self.steps, self.block, self.outer = before, None, set()


@dataclass(eq=False)
class Errors:
    """The injected errors that a storage depends on, and those that a replay may spread to it."""

    certain: frozenset = frozenset()
    possible: frozenset = frozenset()

    def __or__(self, other):
        return Errors(self.certain | other.certain, self.possible | other.possible)


class Sequential:
    """A per-rank tensor is one plain tensor, whose leading dimensions are the mesh's."""

    def __init__(self):
        self.data, self.errors, self.fetched = {}, {}, []
        #: What the enclosing compiled block has met, and the storages that it has changed.
        self.met, self.changed = Errors(), []

    def run(self, steps):
        for action, _, *arguments in steps:
            getattr(self, action)(*arguments)
        return self.fetched

    def let(self, name, value, *sources, errors=None):
        errors = errors or Errors()
        for source in sources:
            errors |= self.errors[source]
        self.data[name], self.errors[name] = value.contiguous().clone(), errors
        self.met |= errors
        self.changed.append(errors)

    def new(self, name, mesh, is_global, dim, start):
        shape = () if is_global else SHAPES[mesh]
        ranks = torch.arange(2 ** len(shape)).view(*shape, 1, 1)
        self.let(name, torch.arange(start, start + 16).view(4, 4) + ranks)

    def combine(self, name, a, b, operator):
        x, y = self.data[a], self.data[b]
        self.let(name, (x + 2 * y if operator == "+" else x @ y) % 97, a, b)

    def view(self, name, a, kind):
        self.data[name] = self.data[a].mT if kind == "transpose" else self.data[a]
        self.errors[name] = self.errors[a]
        self.met |= self.errors[a]

    def update(self, a, b, kind):
        x, y, errors = self.data[a], self.data[b] % 5, self.errors[a]
        self.met |= errors | self.errors[b]
        after = errors | self.errors[b]
        if kind == "add":
            x.add_(y)
        elif kind == "row":
            x[..., 1, :].add_(y[..., 2, :])
        elif kind == "reduce":
            x.copy_(x.amax(-3, keepdim=True))
            after = errors
        else:
            x.copy_(y)
            after = self.errors[b]
        errors.certain, errors.possible = after.certain, after.possible
        self.changed.append(errors)

    def borrow(self, name, a, stream, mutable):
        self.view(name, a, "same")
        if mutable:
            self.changed.append(self.errors[a])

    def reduce(self, name, a, axis):
        x = self.data[a]
        self.let(name, x.sum(-3 if axis else 0, keepdim=True).expand_as(x) % 97, a)

    def redistribute(self, name, a, dim):
        self.let(name, self.data[a], a)

    def send(self, name, a, mesh, stream, is_global):
        x, shape = self.data[a], () if is_global else SHAPES[mesh]
        self.let(name, x[1] if x.dim() > len(shape) + 2 else x.expand(*shape, 4, 4), a)

    def fail(self, name, a, is_global, rank):
        self.let(name, self.data[a], a, errors=Errors(frozenset([name])))

    def fetch(self, a):
        self.fetched.append((self.data[a].clone(), self.errors[a] | Errors()))

    def coalesce(self, steps, results):
        self.run(steps)

    def compile(self, steps, results):
        for _ in range(RUNS):
            self.met, self.changed = Errors(), []
            self.run(steps)
            for errors in self.changed + [self.errors[name] for name in results]:
                errors.possible |= self.met.certain | self.met.possible

    def nothing(self, *arguments):
        pass

    end = dawdle = forget = trespass = nothing


def _zeros_or_raise(like, mesh, rank, name):
    if mesh.rank() == rank:
        raise ValueError(f"injected error {name}.")
    return torch.zeros_like(like)


def _dawdle(mesh, rank):
    sum(range(200_000 * (mesh.rank() == rank)))


# Workers need not be able to import this module.
_zeros_or_raise.__module__ = _dawdle.__module__ = "__main__"


class Distributed:
    def __init__(self, grid, streams):
        self.meshes, self.streams = meshes_of(grid), streams
        self.tensors, self.borrows, self.futures = {}, {}, []

    def run(self, steps):
        for action, stream, *arguments in steps:
            with self.streams[stream].activate():
                getattr(self, action)(*arguments)
        return self.futures

    def new(self, name, mesh, is_global, dim, start):
        mesh = self.meshes[mesh]
        with mesh.activate(global_view=is_global):
            x = torch.arange(start, start + 16).view(4, 4)
        self.tensors[name] = x.redistribute(tp=S(dim)).clone() if is_global else x + mesh.rank()

    def combine(self, name, a, b, operator):
        x, y = self.tensors[a], self.tensors[b]
        self.tensors[name] = ((x + 2 * y if operator == "+" else x @ y) % 97).contiguous()

    def view(self, name, a, kind):
        x = self.tensors[a]
        self.tensors[name] = x.t() if kind == "transpose" else x.view(16).view(4, 4)

    def update(self, a, b, kind):
        x = self.tensors[a]
        if kind == "reduce":
            x.reduce_("tp", "max")
        elif kind == "row":
            x[1].add_((self.tensors[b] % 5)[2])
        else:
            (x.add_ if kind == "add" else x.copy_)(self.tensors[b] % 5)

    def borrow(self, name, a, stream, mutable):
        alias, self.borrows[name] = self.streams[stream].borrow(self.tensors[a], mutable)
        self.tensors[name] = alias

    def end(self, name):
        self.borrows.pop(name).drop()

    def reduce(self, name, a, axis):
        x = self.tensors[a]
        self.tensors[name] = (x.reduce(x.mesh.names[axis]) % 97).contiguous()

    def redistribute(self, name, a, dim):
        self.tensors[name] = self.tensors[a].redistribute(tp=S(dim)).clone().contiguous()

    def send(self, name, a, mesh, stream, is_global):
        x, mesh = self.tensors[a], self.meshes[mesh]
        stream = None if stream is None else self.streams[stream]
        if is_global:
            result = x.to_mesh(mesh, stream, tp=S(1))
        else:
            senders = x.slice_mesh(dp=1) if len(x.mesh.names) > len(mesh.names) else x
            result = senders.to_mesh(mesh, stream)
        with result.stream.activate():
            self.tensors[name] = result.contiguous()

    def dawdle(self, mesh, rank):
        with self.meshes[mesh].activate():
            regent.remote(_dawdle, propagate="inspect")(self.meshes[mesh], rank)

    def fail(self, name, a, is_global, rank):
        x = self.tensors[a]
        mesh = x.mesh
        shape = (2, 4 // len(mesh.names)) if is_global else (4, 4)
        with mesh.activate():
            like = torch.zeros(shape, dtype=torch.int64) + mesh.rank()
        call = regent.remote(_zeros_or_raise, propagate=lambda like, *_: torch.zeros_like(like))
        zeros = call(like, mesh, rank, name)
        if is_global:
            zeros = regent.from_local(zeros, **{n: S(d) for d, n in enumerate(mesh.names)})
        self.tensors[name] = (x + zeros).contiguous()

    def forget(self, name):
        del self.tensors[name]

    def fetch(self, a):
        x = self.tensors[a]
        self.futures.append(_fetch(x))

    def trespass(self, a, writes, label):
        x = self.tensors[a]
        with pytest.raises(label):
            x.add_(1) if writes else x.neg()

    def coalesce(self, steps, results):
        with regent.coalescing():
            self.run(steps)

    def compile(self, steps, results):
        @regent.compile
        def block():
            outer, self.tensors = self.tensors, dict(self.tensors)
            self.run(steps)
            made, self.tensors = [self.tensors[name] for name in results], outer
            return made

        for _ in range(RUNS):
            made = block()
        self.tensors.update(zip(results, made, strict=True))


def _fetch(x):
    """A future of the whole value, or of every rank's."""
    return whole_value(x) if is_global(x) else regent.fetch_shards(x)


def check(grid, streams, seed, length=40):
    """Run one program, and count its fetches by outcome."""
    steps, outcomes = Author(seed).program(length), Counter()
    live = grid.stats()["live_tensors"]
    with Gate() as gate:  # One stream starts late, so the others run as far ahead as they may.
        with streams[seed % STREAMS].activate():
            hold_rank(gate, grid, **[{}, {"dp": 1}, {"tp": 0}, {"dp": -1}][seed % 4])
        futures = Distributed(grid, streams).run(steps)
        grid.stats()
    for future, (expected, errors) in zip(futures, Sequential().run(steps), strict=True):
        error = future.exception(PATIENCE)
        outcomes["errors" if error else "values"] += 1
        if error is None:
            assert not errors.certain, f"seed {seed}: no error, where {errors} was due"
            value = future.result()
            value = torch.stack(value).view(expected.shape) if isinstance(value, list) else value
            assert torch.equal(value, expected), f"seed {seed}: {value} is not {expected}"
            continue
        found = isinstance(error, regent.RemoteError) and re.search(r"error (\d+)\.", str(error))
        allowed = errors.certain | errors.possible
        allowed = allowed if errors.possible else sorted(allowed)[:1]
        assert found and int(found[1]) in allowed, f"seed {seed}: {errors}, and got {error}"
    if grid.stats()["live_tensors"] > live:
        gc.collect()
        assert grid.stats()["live_tensors"] <= live, f"seed {seed} left tensors behind"
    return outcomes


@contextlib.contextmanager
def workers(start):
    """A mesh and streams. Injected errors that no fetch depends on do not count at the end."""
    grid = start(dp=2, tp=2)
    try:
        yield grid, [regent.get_active_stream(), *map(regent.Stream, "ab")]
    finally:
        with contextlib.suppress(regent.RemoteError):
            grid.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--programs", type=int, default=500)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--threads", action="store_true", help="use in-process workers")
    options, totals = parser.parse_args(), Counter()
    with workers(regent.local_proc_mesh if options.threads else regent.proc_mesh) as setting:
        for seed in range(options.first, options.first + options.programs):
            try:
                totals += check(*setting, seed, options.steps) + Counter(passed=1)
            except (Exception, pytest.fail.Exception):
                totals["failed"] += 1
                print(f"seed {seed}: {traceback.format_exc()}", flush=True)
    print(dict(totals))
    return bool(totals["failed"])


if __name__ == "__main__":
    sys.exit(main())
