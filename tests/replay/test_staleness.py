"""Whatever the Python around a compiled function does, each call gives what one process would.

A probe returns a function of one tensor, and what to change after the fourth call.
"""

import argparse
import builtins
import collections
import contextlib
import contextvars
import copy
import dataclasses
import datetime
import enum
import functools
import io
import itertools
import operator
import os
import queue
import random
import sys
import threading
import time
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import regent
from tests.replay import settings
from tests.replay.counting import counted

STEADY, RESTLESS = [], []
steady, restless = STEADY.append, RESTLESS.append
factor = 1.0


class Holder:
    scale = 1.0


def setting(owner, name, value=2.0):
    return lambda: setattr(owner, name, value)


def storing(container, key, value=2.0):
    return lambda: operator.setitem(container, key, value)


# These read something that then changes. They are replayed before that, and again after it.


@steady
def attribute_of_a_module_s_config(patch):
    class Scaled(nn.Module):
        def forward(self, x):
            return x * self.config.inner.scale

    model = Scaled()
    model.config = types.SimpleNamespace(inner=argparse.Namespace(scale=1.0))
    return model, setting(model.config.inner, "scale")


@steady
def class_attribute_by_a_computed_name(patch):
    class Config(Holder):
        pass

    config, suffix = Config(), "ale"
    return lambda x: x * getattr(config, "sc" + suffix), lambda: patch.setattr(Holder, "scale", 2.0)


def _gains_an_attribute(read):
    config, names = argparse.Namespace(), ["added_later"]
    return lambda x: x * (1 + read(config, names[0])), setting(config, names[0])


@steady
def hasattr_of_a_variable_name(patch):
    return _gains_an_attribute(lambda config, name: hasattr(config, name))


@steady
def variable_name_in_a_namespace(patch):
    return _gains_an_attribute(lambda config, name: name in config)


@steady
def listing_of_attributes(patch):
    return _gains_an_attribute(lambda config, name: name in dir(config))


@steady
def attrgetter_of_a_variable_name(patch):
    config, names = argparse.Namespace(weight_of_aux=1.0), ["weight_of_aux"]
    return lambda x: x * operator.attrgetter(names[0])(config), setting(config, names[0])


@steady
def attribute_of_a_compiled_function(patch):
    def inner(x):
        return x * compiled.weight

    inner.weight = 1.0
    compiled = regent.compile(inner)
    return lambda x: inner(x), setting(compiled, "weight")


@steady
def attribute_of_a_stream(patch):
    stream = regent.Stream("annotated")
    return lambda x: x * getattr(stream, "weight", 1.0), setting(stream, "weight")


@steady
def table_by_id(patch):
    kept = [Holder(), Holder()]
    table, chosen = {id(kept[0]): 1.0, id(kept[1]): 2.0}, kept[:1]
    return lambda x: x * table[id(chosen[0])], storing(chosen, 0, kept[1])


@steady
def labelled_for_the_profiler(patch):
    config = Holder()
    return torch.profiler.record_function("step")(lambda x: x * config.scale), setting(
        config, "scale"
    )


@steady
def transform_inside(patch):
    config = Holder()
    return torch.func.grad(lambda x: (x * config.scale).square().sum()), setting(config, "scale")


@steady
def nested_containers(patch):
    options = {"train": [({"beta": 1.0},)]}
    return lambda x: x * options["train"][0][0]["beta"], storing(options["train"][0][0], "beta")


@steady
def long_list(patch):
    table = [1.0] * 1000
    return lambda x: x * sum(table), storing(table, 777)


@steady
def members_of_a_set(patch):
    names = {"a"}
    return lambda x: x * (1 + ("b" in names)), lambda: names.add("b")


@steady
def order_of_a_dict(patch):
    table = collections.OrderedDict(a=1.0, b=2.0)
    return lambda x: x * next(iter(table.values())), lambda: table.move_to_end("a")


@steady
def deque_and_default(patch):
    table = collections.defaultdict(collections.deque, a=collections.deque([1.0, 2.0]))
    return lambda x: x * table["a"][0], table["a"].rotate


@steady
def chain_of_mappings(patch):
    first = {}
    table = collections.ChainMap(first, types.MappingProxyType({"a": 1.0}))
    return lambda x: x * table["a"], storing(first, "a")


@steady
def one_or_true(patch):
    table = [1]
    return lambda x: x * (2 if table[0] is True else 1), storing(table, 0, True)


@steady
def sign_of_zero(patch):
    table = [0.0]
    return lambda x: x.copysign(table[0]), storing(table, 0, -0.0)


@steady
def two_names_for_one_list(patch):
    table = {"a": [], "b": []}
    return lambda x: x * (1 + (table["a"] is table["b"])), lambda: table.update(b=table["a"])


@steady
def own_global(patch):
    return lambda x: x * factor, lambda: patch.setitem(globals(), "factor", 2.0)


@steady
def another_file_s_global(patch):
    return lambda x: settings.scaled(x), lambda: patch.setattr(settings, "scale", 2.0)


@steady
def import_inside(patch):
    def function(x):
        from tests.replay.settings import scale

        return x * scale

    return function, lambda: patch.setattr(settings, "scale", 2.0)


@steady
def module_looked_up_by_name(patch):
    name = settings.__name__
    return lambda x: x * sys.modules[name].scale, lambda: patch.setattr(settings, "scale", 2.0)


@steady
def shadowed_builtin(patch):
    return lambda x: x * abs(-1.0), lambda: patch.setitem(globals(), "abs", float)


@steady
def closure_of_a_helper(patch):
    scale = 1.0

    def change():
        nonlocal scale
        scale = 2.0

    helpers = [lambda x: x * scale]
    return lambda x: helpers[0](x), change


@steady
def default_arguments(patch):
    def helper(x, *, scale=1.0):
        return x * scale

    return lambda x: helper(x), storing(helper.__kwdefaults__, "scale")


@steady
def attribute_of_a_function(patch):
    def helper(x):
        return x * helper.scale

    helper.scale = 1.0
    return helper, setting(helper, "scale")


@steady
def replaced_code(patch):
    def helper(x):
        return x + 1

    return lambda x: helper(x), setting(helper, "__code__", (lambda x: x - 1).__code__)


@steady
def partial_keywords(patch):
    helper = functools.partial(torch.mul, other=1.0)
    return helper, storing(helper.keywords, "other")


@steady
def class_attribute(patch):
    holder = type("Derived", (Holder,), {})()
    return lambda x: x * holder.scale, lambda: patch.setattr(Holder, "scale", 2.0)


@steady
def instance_shadows_its_class(patch):
    holder = Holder()
    return lambda x: x * holder.scale, setting(holder, "scale")


@steady
def subclass_shadows_its_base(patch):
    derived = type("Derived", (Holder,), {})
    return lambda x: x * derived().scale, setting(derived, "scale")


@steady
def another_class(patch):
    holder = Holder()
    return lambda x: x * holder.scale, setting(holder, "__class__", type("B", (), {"scale": 2.0}))


@steady
def attribute_that_appears(patch):
    holder = Holder()
    return lambda x: x * (1 + hasattr(holder, "extra")), setting(holder, "extra")


@steady
def computed_name(patch):
    holder, layer = Holder(), 3
    holder.scale_3 = 1.0
    return lambda x: x * getattr(holder, f"scale_{layer}"), setting(holder, "scale_3")


@steady
def name_in_a_variable(patch):
    holder, name = Holder(), "gain".upper()
    return lambda x: x * getattr(holder, name, 1.0), setting(holder, name)


@steady
def name_in_a_comprehension_that_shadows_a_closure(patch):
    holder, name, names = Holder(), "other", ["gain".upper()]

    def function(x):
        return x * bool(name) * max([getattr(holder, name, 1.0) for name in names])

    return function, setting(holder, names[0])


@steady
def attribute_slot_in_a_loop(patch):
    holder, names = Holder(), ["gain".upper(), "scale"]
    holder.GAIN = 1.0
    change = setting(holder, "GAIN")
    return lambda x: x * sum([object.__getattribute__(holder, name) for name in names]), change


@steady
def getattr_called_from_c(patch):
    holder, path = Holder(), ["gain".upper()]
    holder.GAIN = 1.0
    return lambda x: x * functools.reduce(getattr, path, holder), setting(holder, "GAIN")


@steady
def all_attributes(patch):
    holder = Holder()
    holder.first = 1.0
    return lambda x: x * sum(vars(holder).values()), setting(holder, "first")


@steady
def copied_config(patch):
    holder = Holder()
    holder.first = 1.0
    return lambda x: x * sum(copy.deepcopy(holder).__dict__.values()), setting(holder, "first")


@steady
def format_string(patch):
    holder, text = Holder(), "{0.gain}"
    holder.gain = 1.0
    return lambda x: x * float(text.format(holder)), setting(holder, "gain")


@steady
def computed_property(patch):
    class Config:
        _half = 0.5
        scale = property(lambda self: self._half * 2)

    config = Config()
    return lambda x: x * config.scale, setting(config, "_half")


@steady
def cached_property(patch):
    class Config:
        base = 1.0
        scale = functools.cached_property(lambda self: self.base)

    config = Config()
    return lambda x: x * config.scale, lambda: (delattr(config, "scale"), setting(config, "base")())


@steady
def attribute_hook(patch):
    class Config:
        def __getattr__(self, name):
            return table[name]

    table, config = {"scale": 1.0}, Config()
    return lambda x: x * config.scale, storing(table, "scale")


@steady
def slots_of_a_dataclass(patch):
    config = dataclasses.make_dataclass("Config", ["scale"], slots=True)(1.0)
    return lambda x: x * config.scale, setting(config, "scale")


@steady
def enumeration(patch):
    kinds, holder = enum.Enum("Kind", ["A", "B"]), Holder()
    holder.kind = kinds.A
    return lambda x: x * holder.kind.value, setting(holder, "kind", kinds.B)


@steady
def weak_reference(patch):
    reference = weakref.ref(holder := Holder())
    return lambda x: x * reference().scale, setting(holder, "scale")


@steady
def cleared_cache(patch):
    holder = Holder()
    scale = functools.lru_cache(lambda: holder.scale)
    return lambda x: x * scale(), lambda: (setting(holder, "scale")(), scale.cache_clear())


@steady
def cached_object(patch):
    options = functools.cache(lambda: {"scale": 1.0})
    return lambda x: x * options()["scale"], storing(options(), "scale")


@steady
def environment(patch):
    return lambda x: x * float(os.getenv("A_SCALE", "1")), lambda: patch.setenv("A_SCALE", "2")


@steady
def context_variable(patch):
    scale = contextvars.ContextVar("scale", default=1.0)
    return lambda x: x * scale.get(), lambda: scale.set(2.0)


@steady
def thread_local(patch):
    local = threading.local()
    local.scale = 1.0
    return lambda x: x * local.scale, setting(local, "scale")


@steady
def array(patch):
    scales = np.ones(3)
    return lambda x: x * float(scales.sum()), storing(scales, 1)


@steady
def plain_tensor_written_through_numpy(patch):
    scale = torch.ones(2)
    return lambda x: x * scale, storing(scale.numpy(), 0)


@steady
def plain_tensor_as_a_list(patch):
    scale = torch.ones(2)
    return lambda x: x * scale.tolist()[0], lambda: scale.data.mul_(2)


@steady
def gradient_of_a_plain_tensor(patch):
    weight = torch.ones(2, requires_grad=True)
    weight.grad = torch.ones(2)
    return lambda x: x * weight.grad, setting(weight, "grad", torch.zeros(2))


@steady
def patched_function(patch):
    return lambda x: nn.functional.relu(x), lambda: patch.setattr(nn.functional, "relu", torch.neg)


@steady
def patched_function_that_a_layer_calls(patch):
    return nn.GELU(), lambda: patch.setattr(nn.functional, "gelu", lambda x, approximate: -x)


@steady
def patched_class(patch):
    return nn.Tanh(), lambda: patch.setattr(nn.Tanh, "forward", lambda self, x: -x)


@steady
def patched_instance(patch):
    model = nn.Sequential(nn.Tanh())
    return model, setting(model[0], "forward", torch.neg)


@steady
def patched_tensor_method(patch):
    return lambda x: x.sin(), lambda: patch.setattr(torch.Tensor, "sin", torch.Tensor.cos, False)


@steady
def state_of_a_hook(patch):
    model, holder = nn.Identity(), Holder()
    model.register_forward_hook(lambda module, args, result: result * holder.scale)
    return model, setting(holder, "scale")


@steady
def global_hook(patch):
    def change():
        handle = nn.modules.module.register_module_forward_hook(lambda module, args, y: y * 2)
        patch.undone.callback(handle.remove)

    return nn.Tanh(), change


@steady
def state_of_a_custom_backward(patch):
    class Reverse(torch.autograd.Function):
        scale = 1.0
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, grad: grad * Reverse.scale)

    def function(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(Reverse.apply(x).sum(), x)[0]

    return function, setting(Reverse, "scale")


@steady
def state_of_a_generator_made_inside(patch):
    holder = Holder()

    @contextlib.contextmanager
    def scale():
        yield holder.scale

    def function(x):
        with scale() as value:
            return x * value

    return function, setting(holder, "scale")


@steady
def write_that_changes_nothing_at_first(patch):
    holder = Holder()

    def function(x):
        earlier, holder.scale = holder.scale, 1.0
        return x * earlier

    return function, setting(holder, "scale")


if sys.version_info >= (3, 15):

    @steady
    def frozen_dict_with_a_sentinel(patch):
        table = builtins.frozendict(scales=[1.0], absent=builtins.sentinel("ABSENT"))
        return lambda x: x * table["scales"][0], storing(table["scales"], 0)

    @steady
    def lazy_imports(patch):
        source = (
            "lazy import wave; lazy from tests.replay import settings\n"
            "function = lambda x: x * settings.scale if x.dim() else wave"
        )
        exec(source, names := {"__name__": "lazily"})
        return names["function"], lambda: patch.setattr(settings, "scale", 2.0)


# These change something themselves, or ask the world. Their Python has to run every time.


@restless
def counter_of_a_module(patch):
    class WarmUp(nn.Module):
        steps = 0

        def forward(self, x):
            self.steps += 1
            return x * (1.0 if self.steps <= 4 else 2.0)

    return WarmUp()


@restless
def counter_in_a_closure(patch):
    steps = 0

    def function(x):
        nonlocal steps
        steps += 1
        return x * (steps // 5)

    return function


@restless
def appended_list(patch):
    seen = []
    append = seen.append
    return lambda x: (append(None), x * (len(seen) // 5))[1]


@restless
def mutable_default(patch):
    def function(x, seen=[]):  # noqa: B006
        seen += [None]
        return x * (len(seen) // 5)

    return function


@restless
def kept_tensor(patch):
    holder = Holder()

    def function(x):
        holder.scale = x + holder.scale
        return holder.scale * 1

    return function


@restless
def generator(patch):
    scales = (step // 5 for step in itertools.count())
    return lambda x: x * next(scales)


@restless
def iterator_in_a_loop(patch):
    scales = iter([1] * 5 + [2] * 5)

    def function(x):
        for scale in scales:
            return x * scale

    return function


@restless
def method_of_an_iterator(patch):
    take = itertools.count().__next__
    return lambda x: x * (take() // 5)


@restless
def python_s_generator(patch):
    random.seed(0)
    return lambda x: x * (random.random() < 0.35)


@restless
def generator_called_from_c(patch):
    draw = functools.partial(random.Random(0).random)
    return lambda x: x * (draw() < 0.35)


@restless
def numpy_s_generator(patch):
    np.random.seed(0)
    return lambda x: x * float(np.random.rand() < 0.5)


@restless
def numpy_generator_of_its_own(patch):
    own = np.random.default_rng(0)
    return lambda x: x * float(own.random() < 0.8)


@restless
def draw_on_the_controller(patch):
    own = torch.Generator().manual_seed(0)
    return lambda x: x * torch.rand(2, generator=own)


@restless
def counter_in_a_plain_tensor(patch):
    steps = torch.zeros(())
    return lambda x: x * (int(steps.add_(1)) // 5)


@restless
def counter_in_an_array(patch):
    steps = np.zeros(1)
    return lambda x: x * float(np.add(steps, 1, out=steps)[0] // 5)


@restless
def clock(patch):
    return lambda x: x * (time.monotonic() > 0)


@restless
def clock_after_a_generator_expression_that_could_not_start(patch):
    def function(x):
        for _ in range(4):
            try:  # noqa: SIM105
                sum(each for each in x.dim())
            except TypeError:
                pass
        return x * (time.monotonic() > 0)

    return function


@restless
def calendar(patch):
    return lambda x: x * (datetime.datetime.now().year > 0)


@restless
def lines_of_a_file(patch):
    lines = io.StringIO("1\n" * 5 + "2\n" * 5)
    return lambda x: x * float(lines.readline())


@restless
def file_system(patch):
    return lambda x: x * os.path.exists(__file__)


@restless
def filled_queue(patch):
    scales = queue.SimpleQueue()
    for step in range(10):
        scales.put(step // 5)
    return lambda x: x * scales.get()


@restless
def number_of_threads(patch):
    return lambda x: x * torch.get_num_threads()


@restless
def evaluated_text(patch):
    return lambda x: x * eval("factor")


class Patch(pytest.MonkeyPatch):
    undone: contextlib.ExitStack


@contextlib.contextmanager
def patching():
    with Patch.context() as patch, contextlib.ExitStack() as patch.undone:
        yield patch


def run(probe, x, wrap):
    """Each call's result, and whether its Python ran."""
    with patching() as patch:
        function, change = probe(patch) if probe in STEADY else (probe(patch), lambda: None)
        (function, runs), results, ran = wrap(function), [], []
        for step in range(9):
            if step == 4:
                change()
            before = len(runs)
            results.append(function(x).tolist())
            ran.append(len(runs) > before)
    return results, ran, getattr(function, "explain", str)()


@pytest.mark.parametrize("probe", [*STEADY, *RESTLESS], ids=lambda probe: probe.__name__)
def test_no_call_is_stale(threads, probe):
    plain = torch.tensor([1.0, 2.0])
    expected, _, _ = run(probe, plain, lambda function: (function, []))
    results, ran, why = run(probe, regent.distribute(plain, threads, dp=regent.S(0)), counted)
    torch.testing.assert_close(results, expected)
    if probe in STEADY:
        assert expected[3] != expected[4]
        assert (ran[3], ran[4], ran[8]) == (False, True, False), why
    else:
        assert all(ran)
