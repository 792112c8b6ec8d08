"""Why Regent refuses some steps that spmd_types accepts, although their numbers come out right.

A checker sees types and not data, and a random program may be lucky: its V holds equal values, or
its gradient is zero. So each reason has a witness. That is a program which spmd_types accepts,
which Regent refuses in the same words, and which goes wrong.
"""

from tests.sweeps.full_tensors import Dim
from tests.sweeps.global_programs import GlobalProgram
from tests.sweeps.local_programs import LocalProgram
from tests.sweeps.meanings import Backward, Call


class LocalWitness(LocalProgram):
    def declared(self, types, requires_grad=False):
        leaf = self.random_leaf(types, requires_grad)
        return self.attempt(leaf, prefix="w" if requires_grad else "x")


class WriteThroughCast(LocalWitness):
    """A write to a V may differ by rank, and it lands in the R or I that the V was cast from."""

    refusal = "but a cast shares its memory"

    def write(self):
        cast = self.convert(self.declared("RR"), Call("reinterpret", "dp", "R", "V"))
        self.attempt("a.add_(b)", [cast, self.declared("VR")], count=0)


class VaryingUpdate(LocalWitness):
    """A write that may differ by rank makes the replicas of a parameter drift apart."""

    refusal = "which has a gradient, from (Replicate|Invariant) to Varying"

    def write(self):
        operands = [self.declared("RR", True), self.declared("VR")]
        self.attempt("torch._foreach_add_([a], [b])", operands, count=0, grad_mode=False)


class MistypedGradient(LocalWitness):
    """A gradient argument that is R where P is due counts once for each rank."""

    refusal = "needs a gradient that is"

    def write(self):
        w = self.declared("RR", True)
        operands = [self.attempt("a.sin()", [w]), self.declared("RR"), w]
        self.attempt(Backward(True, seeded=True), operands, count=0)


class ReducedUnseen(LocalWitness):
    """A reduction in place that autograd did not record leaves its backward out."""

    refusal = "overwritten behind autograd's back"

    def write(self):
        h = self.attempt("a * 2", [self.declared("PR", True)])
        call = Call("all_reduce", "dp", "P", "R", inplace=True)
        self.attempt(call, [h], count=0, grad_mode=False)
        self.attempt("a.sum()", [h])


class PartlyReduced(LocalWitness):
    """A tensor and its views have one type, which a reduction of only a part makes false."""

    refusal = "would retype a part of a larger tensor"

    def write(self):
        x = self.declared("PR")
        row = self.attempt("a.narrow(0, 0, 1)", [x], shares=self.memory[x])
        self.attempt(Call("all_reduce", "dp", "P", "R", inplace=True), [row], count=0)


class VaryingLoss(GlobalProgram):
    """Nothing says whether the ranks' losses add up. Their means do not."""

    refusal = "needs a loss that is I or P on axis .*, not Varying"
    local = True

    def write(self):
        w = self.leaf([Dim(("dp",), (2,) * 4)], "RI", True)
        self.attempt(Backward(False), [self.attempt("a.mean()", [w]), w])


REASONS = [
    WriteThroughCast,
    VaryingUpdate,
    MistypedGradient,
    ReducedUnseen,
    PartlyReduced,
    VaryingLoss,
]
