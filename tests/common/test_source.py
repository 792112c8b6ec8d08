"""Every operator is traced to a line of the script, whichever thread issues it."""

import threading

import torch

import regent


class Nested(torch.autograd.Function):
    """Past some depth autograd moves a nested pass to its own thread, as it does all on a GPU."""

    @staticmethod
    def forward(ctx, x, depth, threads):
        ctx.rest = x.detach(), depth, threads
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        x, depth, threads = ctx.rest
        threads.add(threading.get_ident())
        if depth:
            with torch.enable_grad():
                Nested.apply(x.requires_grad_(), depth - 1, threads).sin().backward()
        return grad, None, None


def test_backward_on_autograd_s_own_thread_has_the_line_that_called_it():
    with regent.Simulator() as simulator, regent.proc_mesh(dp=1) as mesh:
        x, threads = regent.distribute(torch.ones(()), mesh).requires_grad_(), set()
        Nested.apply(x, 70, threads).backward()
    assert len(threads) == 2
    lines = [span.line for span in simulator.report().ranks[0].spans if span.name == "cos"]
    assert len(lines) == 70
    assert all(line.startswith(__file__) and line.endswith(".backward()") for line in lines)
