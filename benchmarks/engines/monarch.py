"""Monarch's tensor engine."""

from benchmarks.engines.plain import WORKERS, Plain


class Monarch(Plain):
    def __init__(self, stack):
        import monarch
        from monarch.actor import this_host

        mesh = this_host().spawn_procs(per_host={"gpus": WORKERS})
        stack.callback(lambda: mesh.stop().get(timeout=20))
        self.active, self.fetch = mesh.activate, monarch.inspect

    def compile(self, function):
        from monarch.common._coalescing import compile

        return compile(function)
