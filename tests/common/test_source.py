"""Every operator is traced to a line of the script, whichever thread issues it."""

import threading

import torch

import regent
from regent._common.call_sites import call_site, library_line, user_frame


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


def test_pytorch_is_known_by_its_modules_wherever_its_files_are():
    def site_inside(name, path):
        names = {"__name__": name, "__file__": path, "call_site": call_site}
        exec(compile("site = call_site(1)", path, "exec"), names)
        return names["site"]

    assert user_frame(site_inside("torch.nn.new", "/checkout/nn/new.py")).filename == __file__
    other = site_inside("other.torch.new", "/site-packages/other/torch/new.py")
    assert library_line(other).startswith("new.py:1")
