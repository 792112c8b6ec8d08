"""Backends that tell what they were given."""

import gc

import pytest
import torch

import regent


@pytest.fixture(scope="session")
def _registered(pair):
    def register():
        def watching(graph, inputs):
            torch.watched.append([str(n.target) for n in graph.graph.nodes if "call" in n.op])
            compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
            return lambda *args: (torch.launched.append(None), compiled(*args))[1]

        def scrambling(graph, inputs):
            """Right values, in one buffer and with the dimensions in reverse order."""

            def run(*args):
                results = graph(*args)
                flat = torch.cat([each.t().flatten() for each in results])
                pieces = flat.split([each.numel() for each in results])
                return [p.view(r.t().shape).t() for p, r in zip(pieces, results, strict=True)]

            return run

        def refusing(graph, inputs):
            raise OSError("no compiler here")

        torch.watched, torch.launched = [], []
        for backend in (watching, scrambling, refusing):
            torch._dynamo.register_backend(backend)

    with pair.activate():
        regent.remote(register)()


@pytest.fixture
def runs(pair, _registered, monkeypatch):
    """Activates `pair`. Gives the operators of each run that ``watching`` has compiled."""
    names = ["aot_eager", "watching", "scrambling", "refusing", "absent"]
    monkeypatch.setattr(torch.compiler, "list_backends", lambda exclude_tags=(): names)
    gc.collect()  # Nothing is compiled while an earlier test's poisoned tensors live.
    with pair.activate():
        regent.remote(lambda: torch.watched.clear() or torch.launched.clear())()
        yield lambda: regent.call_on_shard_and_fetch(lambda: torch.watched).result()


@pytest.fixture
def launches(runs):
    """Gives how often what ``watching`` compiled has been called."""
    return lambda: regent.call_on_shard_and_fetch(lambda: len(torch.launched)).result()
