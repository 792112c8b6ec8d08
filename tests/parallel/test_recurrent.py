"""Recurrent layers give one process's answer, and each rank runs only its own sequences."""

import pytest
import torch
from torch import nn
from torch.nn.utils import rnn

import regent
from regent import S
from tests.parallel.placed import OPTIONS, agree, assert_only_parameters_move, backward

LAYERS = {
    "lstm": lambda: nn.LSTM(4, 3, batch_first=True),
    "deep lstm": lambda: nn.LSTM(4, 3, 2, batch_first=True, bidirectional=True, proj_size=2),
    "gru": lambda: nn.GRU(4, 3, 2, bias=False, batch_first=True, bidirectional=True),
    "rnn": lambda: nn.RNN(4, 3, nonlinearity="relu", batch_first=True),
}
pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


def batch(rows=3):
    return torch.randn(rows, 5, 4, requires_grad=True)


def packed_step(lengths, is_sorted):
    def run(model, x):
        packed = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=is_sorted)
        output, state = model(packed)
        padded, found = rnn.pad_packed_sequence(output, True, -1.0, total_length=6)
        assert found.tolist() == lengths
        return backward(padded, state)

    return run


@OPTIONS
@pytest.mark.parametrize("name", LAYERS)
def test_the_batch_stays_split(threads, name, stored):
    events = agree(threads, LAYERS[name], lambda m, x: backward(m(x)), batch(), stored=stored)
    assert_only_parameters_move(events, stored)


@OPTIONS
@pytest.mark.parametrize("name", ["deep lstm", "gru"])
def test_sorted_sequences_are_packed_where_they_are(threads, name, stored):
    events = agree(threads, LAYERS[name], packed_step([4, 2, 1], True), batch(), stored=stored)
    assert_only_parameters_move(events, stored)


def test_sorting_exchanges_rows_and_leaves_them_split(pair):
    def run(model, x):
        outputs = packed_step([2, 5, 3], False)(model, x)
        if isinstance(x, regent.RemoteTensor):
            assert [regent.type_of(out)["dp"] for out in outputs] == [S(0), S(1), S(1)]
        return outputs

    events = agree(pair, LAYERS["lstm"], run, batch())
    assert "fallback" not in {event.kind for event in events}


def test_packed_rows_can_be_read_and_written(threads):
    def run(model, x):
        packed = rnn.pack_padded_sequence(x, torch.tensor([5, 2, 2]), batch_first=True)
        packed.data[1:4].mul_(3)
        return backward(packed.data, model(packed)[0].data)

    agree(threads, LAYERS["gru"], run, batch())


def test_a_rank_without_sequences_and_a_learned_first_state(threads):
    def make():
        model = nn.GRU(4, 3)
        model.first = nn.Parameter(torch.randn(1, 1, 3))
        return model

    agree(threads, make, lambda m, x: backward(m(x.transpose(0, 1), m.first)), batch(1))


def test_a_gradient_penalty(threads):
    def run(model, x):
        (slope,) = torch.autograd.grad(model(x)[0].square().sum(), x, create_graph=True)
        return backward(slope)

    agree(threads, LAYERS["rnn"], run, batch())


def test_autocast(threads):
    def run(model, x):
        with torch.autocast("cpu", torch.bfloat16):
            outputs = model(x)
        return backward(outputs)

    agree(threads, LAYERS["gru"], run, batch(), rtol=0.03, atol=0.03)


def test_dropout_between_layers_is_the_same_in_backward(threads):
    model = regent.parallelize(nn.RNN(4, 3, 2, "relu", False, True, dropout=0.5), threads)
    x = regent.distribute(batch(4), threads, dp=S(0))
    total = model(x)[0].sum()
    total.backward()
    # Without biases the function is homogeneous in x, for the mask that forward drew.
    torch.testing.assert_close((x * x.grad).sum().item(), total.item(), rtol=1e-4, atol=1e-5)
    assert total.item() != model.eval()(x)[0].sum().item()


@pytest.mark.parametrize(
    ("lengths", "message"), [([1, 2, 3], "sorted"), ([6, 2, 1], "exceeds"), ([2, 1, 0], "than 0")]
)
def test_bad_lengths_are_refused(threads, lengths, message):
    with pytest.raises(RuntimeError, match=message):
        rnn.pack_padded_sequence(regent.distribute(batch(), threads, dp=S(0)), lengths, True)
