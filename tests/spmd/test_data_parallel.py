"""An unmodified Hugging Face GPT-2 trains data-parallel under the checker, as in one process."""

import pytest
import torch
from torch.testing import assert_close
from transformers import GPT2Config, GPT2LMHeadModel

import regent
from regent import P, R, S, SpmdTypeError, V, spmd

CONFIG = GPT2Config(
    **{"vocab_size": 32, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2},
    **{"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 0, "eos_token_id": 0},
)


def build(state):
    model = GPT2LMHeadModel(CONFIG)
    model.load_state_dict(state)
    return model


def train(model, tokens, axis=None, reduces=True):
    """Two steps of two micro-batches each. With `axis`, this is one of two ranks."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
    for _ in range(2):
        for batch in tokens.unbind(1):
            loss = model(batch, labels=batch).loss
            if axis is not None:
                loss = spmd.reinterpret(loss / 2, axis, src=V, dst=P)
            loss.backward()
        for weight in model.parameters() if axis is not None and reduces else ():
            spmd.all_reduce(weight.grad, axis, dst=R, inplace=True)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


def on_remote_tensors(mesh, state, pieces, reduces):
    with mesh.activate():
        model = build(state)
        spmd.assert_type(list(model.parameters()), R)
        return train(model, pieces, "dp", reduces)


def on_plain_tensors(mesh, state, pieces, reduces):
    @regent.remote
    def rank(tokens, group):
        model = build(state)
        with spmd.set_current_mesh({"dp": group}), spmd.typecheck():
            spmd.assert_type([*model.parameters(), *model.buffers()], R)
            return train(model, spmd.assert_type(tokens, V), "dp", reduces)

    try:
        return rank(pieces, mesh.process_group("dp"))
    except regent.RemoteError as error:
        raise error.original from error


@pytest.mark.parametrize("setting", [on_remote_tensors, on_plain_tensors])
def test_it_matches_one_process_and_a_forgotten_reduction_is_refused(pair, setting):
    torch.manual_seed(0)
    state, tokens = GPT2LMHeadModel(CONFIG).state_dict(), torch.randint(32, (4, 2, 8))
    pieces = regent.distribute(tokens, pair, dp=S(0)).to_local()

    weights = setting(pair, state, pieces, reduces=True)

    expected = train(build(state), tokens)
    assert_close(regent.fetch_shards(weights).result(), [expected, expected])
    with pytest.raises(SpmdTypeError, match='Partial on axis "dp"'):
        setting(pair, state, pieces, reduces=False)
