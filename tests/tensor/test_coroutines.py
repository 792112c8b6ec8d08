"""A pipeline's forward and a generator's backward run on other threads, in the caller's state."""

import contextlib
import contextvars
import functools
import operator
import threading
from unittest import mock

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import regent
from regent import spmd
from regent._common.call_sites import full_site, user_frame
from regent._common.roles import on_a_worker, role
from regent._tensor.coroutines import ThreadCoroutine
from regent.pipelining import Pipeline

variable = contextvars.ContextVar("variable", default=None)


@pytest.fixture(params=["pipeline", "grad_generator"])
def call_on_helper(request, threads):
    """Gives what a function returns when a microbatch's forward, or a gradient hook, calls it."""
    seen = []

    def note(function):
        assert threading.current_thread() is not threading.main_thread()
        seen.append(function())

    def in_forward(function):
        pipeline.evaluate(lambda x: note(function) or model(x), torch.ones(2, 2))
        return seen[-1]

    def in_backward(function):
        functions.append(function)
        list(regent.grad_generator(losses.pop(), leaf))
        return seen[-1]

    if request.param == "pipeline":
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        pipeline = Pipeline(model, threads, ["1"], microbatches=1, axis="dp")
        return in_forward
    leaf, functions = torch.ones(2, requires_grad=True), []
    losses = [leaf.sum() for _ in range(2)]
    for loss in losses:
        loss.register_hook(lambda grad: note(functions.pop()))
    return in_backward


class Dispatching(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        return result + 1 if op is torch.ops.aten.eye.default else result


class Overriding(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return result + 1 if function is torch.eye else result


def eye_is_changed():
    return torch.eye(1).item() == 2


def saved_tensor_is_changed():
    with torch.enable_grad():
        result = torch.zeros((), requires_grad=True).exp()
    return result.grad_fn._saved_result.item() == 0


def autocasts_to_half():
    return (torch.ones(1, 1) @ torch.ones(1, 1)).dtype == torch.float16


@contextlib.contextmanager
def variable_set():
    token = variable.set("set")
    yield
    variable.reset(token)


def zeroing_hooks():
    return torch.autograd.graph.saved_tensors_hooks(torch.zeros_like, lambda saved: saved)


STATES = {
    "inference mode": (torch.inference_mode, torch.is_inference_mode_enabled),
    "autocast": (lambda: torch.autocast("cpu", torch.float16), autocasts_to_half),
    "dispatch mode": (Dispatching, eye_is_changed),
    "function mode": (Overriding, eye_is_changed),
    "saved-tensor hooks": (zeroing_hooks, saved_tensor_is_changed),
    "context variable": (variable_set, lambda: variable.get() == "set"),
    "type checking": (spmd.typecheck, spmd.is_type_checking),
    "worker's role": (lambda: mock.patch.object(role, "is_worker", True), on_a_worker),
}


@pytest.mark.parametrize("name", STATES)
def test_the_callers_state_arrives(call_on_helper, name):
    block, is_in_force = STATES[name]
    with block():
        assert call_on_helper(is_in_force)
    assert not call_on_helper(is_in_force)


def test_the_callers_accelerator_stream_arrives(call_on_helper):
    """A GPU's current stream belongs to a thread. So does this mock's."""
    local = threading.local()
    local.stream = "the caller's"
    device_module = mock.Mock(
        is_initialized=lambda: True,
        current_stream=lambda: local.stream,
        stream=lambda stream: mock.patch.object(local, "stream", stream, create=True),
    )
    with mock.patch("regent._tensor.coroutines.device_module", device_module):
        assert call_on_helper(lambda: local.stream) == "the caller's"


@pytest.mark.parametrize("enabled", [False, True])
def test_grad_mode_and_the_scripts_line_arrive(enabled):
    """Autograd's engine turns grad mode off for hooks, so this asks a coroutine directly."""
    seen = []
    with torch.set_grad_enabled(enabled):
        functions = [torch.is_grad_enabled, full_site]
        consume = functools.partial(seen.extend, map(operator.call, functions))
        coroutine = ThreadCoroutine(consume, "helper", full_site())
    coroutine.resume()
    assert seen[0] == enabled
    assert user_frame(seen[1]).line.startswith("coroutine = ThreadCoroutine(")


def test_one_that_is_closed_unwinds_and_leaves_no_thread():
    log = []

    def function():
        try:
            coroutine.pause()
            log.append("resumed")
        finally:
            log.append(threading.current_thread())

    coroutine = ThreadCoroutine(function, "helper", None)
    coroutine.resume()
    coroutine.close()
    (thread,) = log
    assert coroutine.is_finished and not thread.is_alive()
