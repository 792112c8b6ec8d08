"""Sparse gradients, and sparse matrices in products."""

import copy
import io

import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close

import regent
from regent import S
from tests.parallel.placed import OPTIONS, agree, backward, plain

pytestmark = pytest.mark.filterwarnings("ignore:Sparse (invariant checks|CSR tensor)")
IDS = torch.tensor([[1, 2, 2], [0, 6, 1], [4, 0, 0]])
OPTIMIZERS = {
    "sgd": lambda p: optim.SGD(p, 0.1, momentum=0.9, foreach=True),
    "adagrad": lambda p: optim.Adagrad(p, 0.1),
    "sparse adam": lambda p: optim.SparseAdam(p, 0.1),
}


def graph():
    return torch.randn(5, 5).mul_(torch.rand(5, 5) < 0.5).to_sparse()


@OPTIONS
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_embedding_trains_only_the_rows_that_it_looked_up(threads, name, stored):
    def run(model, ids):
        optimizer = OPTIMIZERS[name](model.parameters())
        for step in range(2):
            optimizer.zero_grad(set_to_none=not step)
            backward(model(ids + step), model(ids[:, :1]) * 0)
            assert model.weight.grad.is_sparse
            optimizer.step()

    agree(threads, nn.Embedding(9, 2, sparse=True), run, IDS, stored=stored)


@pytest.mark.filterwarnings("ignore:.*no sharding rule")
def test_a_sparse_gradient_joins_a_dense_one(threads):
    def run(model, ids):
        return backward(model(ids) @ model.weight.t())

    agree(threads, nn.Embedding(9, 2, padding_idx=2, sparse=True), run, IDS)


@OPTIONS
@pytest.mark.parametrize("sparse", [True, False])
@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_bags(threads, mode, sparse, stored):
    def run(model, ids, weights):
        offsets, weights = torch.tensor([0, 0, 2, 7]), weights if mode == "sum" else None
        return backward(model(ids, None, weights), model(ids.flatten(), offsets))

    model, weights = nn.EmbeddingBag(9, 2, mode=mode, sparse=sparse), torch.randn(3, 3)
    events = agree(threads, model, run, IDS, weights.requires_grad_(), stored=stored)
    assert "fallback" not in {event.kind for event in events}


def test_bags_with_padding_and_a_last_offset(threads):
    model = nn.EmbeddingBag(9, 2, padding_idx=0, include_last_offset=True)
    offsets = torch.tensor([0, 3, 7, 9])
    agree(threads, model, lambda m, ids: backward(m(ids, offsets)), IDS.flatten())


class Convolution(nn.Linear):
    def __init__(self, adjacency):
        super().__init__(4, 3)
        self.register_buffer("adjacency", adjacency)

    def forward(self, x):
        h = torch.sparse.mm(self.adjacency, super().forward(x)).relu()
        return self.adjacency.t() @ h


@OPTIONS
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_graph_convolution(threads, layout, stored):
    def make():
        return Convolution(graph().to_sparse(layout=layout))

    x = torch.randn(5, 4, requires_grad=True)
    events = agree(threads, make, lambda m, x: backward(m(x)), x, stored=stored)
    assert "fallback" not in {event.kind for event in events}


def test_a_plain_matrix_on_either_side(pair):
    matrix = graph()

    def run(model, x):
        h = model(x)
        return backward(matrix @ h, h @ matrix, torch.addmm(h, matrix, h, beta=2), matrix.mv(h[0]))

    agree(pair, nn.Linear(4, 5), run, torch.randn(5, 4))


@pytest.mark.filterwarnings("ignore:.*no sharding rule")
def test_values_that_are_learned(threads):
    edges = torch.tensor([[0, 1, 4, 4], [2, 1, 0, 3]])

    def run(model, x):
        matrix = torch.sparse_coo_tensor(edges, model.bias, (5, 5))
        return backward(torch.sparse.mm(torch.sparse.softmax(matrix, 1), model(x)))

    agree(threads, nn.Linear(4, 4), run, torch.randn(5, 4))


def test_a_placed_matrix_is_saved_loaded_copied_and_cast(threads):
    first, second = Convolution(graph()), Convolution(graph())
    model = regent.parallelize(copy.deepcopy(first), threads)
    torch.save(model.state_dict(), file := io.BytesIO())
    file.seek(0)
    assert_close(torch.load(file), first.state_dict())
    twin = copy.deepcopy(model).double()
    model.load_state_dict(second.state_dict())
    assert_close(plain(model.adjacency), second.adjacency.to_dense())
    assert_close(plain(twin.adjacency), first.adjacency.to_dense().double())


def test_bad_uses_are_named(threads):
    x = regent.distribute(torch.ones(5, 2), threads, dp=S(0))
    with pytest.raises(TypeError, match="needs a gradient"):
        graph().requires_grad_() @ x
    with pytest.raises(RuntimeError, match="inner sizes"):
        graph() @ x[:4]
    with pytest.raises(regent.RemoteError, match="out of column bound"):
        (torch.sparse_coo_tensor([[0, 1], [0, 7]], [1.0, 1.0], (5, 5)) @ x).tolist()
    with pytest.raises(TypeError, match="sparse parameter"):
        regent.parallelize(nn.ParameterList([graph()]), threads)
