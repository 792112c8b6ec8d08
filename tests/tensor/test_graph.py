"""The graph says what the queued commands say, and gives them back unchanged."""

import pytest
import torch

import regent
from regent._protocol.messages import CallFunction, Collect, Put
from regent._tensor.graph import Fetch, Free, Graph, Run


@pytest.fixture(scope="module")
def entries():
    sent = []
    with regent.local_proc_mesh(dp=2) as mesh:
        observers = mesh._place.session.outbox.observers
        observers.append(tap := lambda seq, route, entries: sent.extend(entries))
        x = regent.distribute(torch.ones(4, 3), mesh, dp=regent.S(0))
        values, _ = (x * 2.5).max(1)
        local = regent.remote(torch.neg, propagate="mocked")(values.add_(1).to_local())
        alias, borrow = (side := regent.Stream("side")).borrow(local)
        with borrow, side.activate():
            assert regent.inspect(alias, dp=1).tolist() == [-3.5, -3.5]
        mesh._place.session.flush()
        observers.remove(tap)
    return sent


def test_each_node_encodes_as_the_command_it_came_from(entries):
    nodes = Graph(entries).nodes
    assert {Put, Run, CallFunction, Collect, Fetch, Free} <= {type(node.op) for node in nodes}
    assert [node.encode() for node in nodes] == [command for _, command, *_ in entries]


def test_values_flow_from_node_to_node_with_their_specs(entries):
    nodes = Graph(entries).nodes
    named = {node.effects.name: node for node in nodes}
    upload, product, maximum, update = (
        named[name]
        for name in ("distribute", "aten.mul.Tensor", "aten.max.dim", "aten.add_.Tensor")
    )
    assert product.inputs == upload.outputs and product.op.scalars == (2.5,)
    assert [tuple(spec.shape) for spec in maximum.input_specs] == [(4, 3)]
    assert [value.spec.dtype for value in maximum.outputs] == [torch.float32, torch.int64]
    assert update.mutates == maximum.writes[:1] and not (update.outputs or maximum.mutates)
    assert [tuple(spec.shape) for spec in named["fetch"].input_specs] == [(2,)]
