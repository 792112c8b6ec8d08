"""What the random typed programs of local and global mode have in common.

A program is written one step at a time. Most steps suit the types that the checker has given so
far, and the rest are blind. A refused step must change nothing, so the program goes on without it.
"""

import itertools
import random
import re
from typing import NamedTuple

import regent
from tests.sweeps.full_tensors import Layout
from tests.sweeps.meanings import Backward, Step
from tests.sweeps.ranks import with_gradients


def listed(text):
    return [item.strip() for item in re.split("[;\n]", text) if item.strip()]


#: Function, source and destinations. X is V or a sharded dimension.
TABLE = """
    all_reduce P RI; all_reduce V RI; all_gather X RI; reduce_scatter P X; reduce_scatter V X
    all_to_all X X; convert I RXP; convert R IXP; convert X P; convert X V; reinterpret V P
    reinterpret R VPI; reinterpret I VPR
"""
ROWS = [(f, src, dst) for f, src, goals in map(str.split, listed(TABLE)) for dst in goals]
#: How often a step ignores the types.
BLIND = 0.12
#: What PyTorch itself refuses, on one process too.
ILLEGAL = re.compile(
    "in-?place operation|modified inplace|don't support automatic differentiation|"
    "leaf variable has been moved|is not implemented|does not require grad"
)
REFUSALS = (regent.SpmdTypeError, regent.RankMismatchError)


class Over(Exception):
    """A step was refused when part of it had happened, so nothing can be compared."""


class Attempt(NamedTuple):
    step: Step
    #: How many steps had run before it.
    position: int
    #: Of its results, if it was accepted.
    layouts: dict[str, Layout]
    #: What it raised, and the first line of the message.
    error: type[Exception] | None = None
    message: str = ""


def split(rng, length, count):
    """`count` lengths that add up to `length`. Some may be 0."""
    ends = sorted(rng.randint(0, length) for _ in range(count - 1))
    return tuple(end - start for start, end in itertools.pairwise([0, *ends, length]))


class Program:
    """A subclass can `write` itself, and list the checker's `claims` and the `errors` in those."""

    #: The options of ``setting.program``.
    local, checked = True, None

    def __init__(self, setting, seed):
        self.setting, self.seed, self.random = setting, seed, random.Random(seed)
        #: The steps that ran, and every attempt.
        self.steps, self.log = [], []
        self.faults, self.disputes = [], []
        self.refusals = self.backwards = 0
        #: The tensors that steps may use.
        self.pool = []
        self._numbers = itertools.count()

    def new_names(self, prefix, count=1):
        return tuple(f"{prefix}{next(self._numbers)}" for _ in range(count))

    def passes(self, step):
        try:
            self.setting.run(step)
        except Exception as error:
            self.failed(step, error)
            is_refusal = isinstance(error, REFUSALS)
            if not (is_refusal or self.is_illegal(step, error)):
                raise
            is_late = "but backward made" in str(error) or not is_refusal
            if self.setting.communicated or (isinstance(step.action, Backward) and is_late):
                raise Over from None
            return False
        made = {name: self.setting.names[name] for name in step.results}
        layouts = {name: self.setting.layout_of(t) for name, t in made.items() if t is not None}
        self.log.append(Attempt(step, len(self.steps), layouts))
        return True

    def failed(self, step, error):
        self.refusals += isinstance(error, REFUSALS)
        message = str(error).partition("\n")[0]
        self.log.append(Attempt(step, len(self.steps), {}, type(error), message))

    def is_illegal(self, step, error):
        return bool(ILLEGAL.search(str(error)))

    def objections(self, attempt, layouts):
        """What goes wrong if a step that was refused runs all the same, with checking off.

        `layouts` are what a checker that accepts it says of the tensors afterwards. The values
        that it computes are compared with one process's, and so are the gradients through it.
        """
        setting, steps, step = self.setting, [], attempt.step

        def run(step):
            setting.run(step)
            for failure in setting.catch_up().values():
                raise failure
            steps.append(step)

        def errors_in(claims):
            live = with_gradients(setting.names)
            return self.errors(steps, {name: claims[name] for name in claims if name in live})

        def gradient_errors(backward):
            inputs = backward.operands[1 + backward.action.seeded :]
            names = backward.results or [f"{name}.grad" for name in inputs]
            return errors_in({g: layouts[x].dual for g, x in zip(names, inputs, strict=True)})

        with setting.program(self.seed, checked=()):
            for earlier in self.steps[: attempt.position]:
                run(earlier)
            run(step)
            steps[-1] = self.completed(step, layouts)
            if isinstance(step.action, Backward):
                return gradient_errors(step)
            output = (step.results or step.operands)[0]
            errors = errors_in({name: layouts[name] for name in self.affected(step, layouts)})
            if errors or not self.needs_grad(output):
                return errors
            leaves, (seed,) = [name for name in layouts if name[0] == "w"], self.new_names("x")
            run(Step(self.grad_output_for(output, layouts[output]), (), (seed,)))
            gradients = self.new_names("x", len(leaves))
            backward = Step(Backward(False, True), (output, seed, *leaves), gradients)
            run(self.completed(backward, layouts | {seed: layouts[output].dual}))
            return gradient_errors(backward)

    def settle_disputes(self):
        """A step that only some ranks refuse has to be wrong."""
        for attempt, layouts in self.disputes:
            if not self.objections(attempt, layouts):
                self.faults.append(f"{attempt.step.results} is right, and some ranks refuse it")

    def offer(self, name):
        self.pool += [name] * bool(name)
        return name

    def claims(self):
        live = with_gradients(self.setting.names)
        return {name: self.setting.layout_of(tensor) for name, tensor in live.items()}

    def types(self, name):
        return self.setting.types_of(self.setting.names[name])

    def needs_grad(self, name):
        return self.setting.names[name].requires_grad

    def pick(self, names=None):
        """Recent tensors more often, so that steps build on each other."""
        names = names or self.pool
        return names[int(len(names) * self.random.random() ** 0.6)]

    def chance(self, probability):
        return self.random.random() < probability

    def __str__(self):
        lines = []
        for step, *_, message in self.log:
            line = f"{', '.join(step.results) or '_'} = {step.action or 'del'}"
            line += f" of {', '.join(step.operands)}" * bool(step.operands)
            line += " under no_grad" * (not step.grad_mode)
            lines.append(line + f"  # {message}" * bool(message))
        return "\n".join([*lines, *self.faults])
