import pytest
import torch

from regent._ir.layout import Factor, Sharding, whole
from tests.sharding.options import first_rank, randn, splits, unmoved

aten = torch.ops.aten
TOKENS = torch.tensor([[0, 6, 2, 2], [5, 2, 1, 6], [3, 3, 0, 2]])


@pytest.mark.parametrize("tokens", [TOKENS, TOKENS.int(), torch.tensor(5)])
def test_a_lookup_splits_by_vocabulary_features_or_indices(tokens):
    weight = randn(7, 4)
    weight[0] = torch.inf  # Multiplying by a mask would spread this as NaN.

    assert splits(aten.embedding.default, weight, tokens, 2) == {0, 1}
    assert splits(aten.embedding.default, weight, tokens, operand=1) == set(range(tokens.ndim))


def test_a_split_vocabulary_gives_partial_sums():
    weight = Sharding((2,), ((Factor(7, (0,)),), whole(4)))
    tokens = Sharding.replicated((2,), TOKENS.shape)

    (output,) = unmoved(aten.embedding.default, [randn(7, 4), TOKENS], weight, tokens)

    assert output.partial == ((0, "sum"),)


@pytest.mark.parametrize("token", [-1, 7])
def test_a_token_outside_a_split_vocabulary_raises(token):
    run = first_rank(aten.embedding.default, [randn(7, 4), torch.tensor([0])], dim=0)
    with pytest.raises(IndexError):
        run(indices=torch.tensor([token]))


@pytest.mark.parametrize("padding", [-1, 2, 6])
@pytest.mark.parametrize(("by_frequency", "dims"), [(False, {0, 1, 2}), (True, {2})])
def test_backward_splits_indices_unless_it_counts_them(padding, by_frequency, dims):
    args = randn(3, 4, 5), TOKENS, 7, padding, by_frequency
    assert splits(aten.embedding_dense_backward.default, *args) == dims
