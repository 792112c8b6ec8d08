"""``flex_attention`` on global tensors, split by batch and head."""

import copy

import pytest
import torch
import transformers
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from torch.testing import assert_close

import regent
from regent import S

pytestmark = pytest.mark.filterwarnings(
    "ignore:flex_attention called without", "ignore:return_lse", "ignore:.*without the backend"
)
B, H, LENGTH = 4, 4, 6


@pytest.fixture
def differentiable(monkeypatch):
    """PyTorch refuses a gradient on CPUs, although its unfused form has one."""
    monkeypatch.setattr(flex, "_validate_device", lambda *tensors: None)


def operands(mesh=None, heads=H, grad=False):
    generator = torch.Generator().manual_seed(0)
    sizes = [(B, LENGTH, count, 4) for count in (H, heads, heads)]
    tensors = [torch.randn(size, generator=generator) for size in sizes]
    if mesh is not None:
        tensors = [regent.distribute(t, mesh, dp=S(0), tp=S(2)) for t in tensors]
    return [t.transpose(1, 2).requires_grad_(grad) for t in tensors]


def collectives(mesh):
    return dict(mesh.stats()["collectives"])


@pytest.mark.parametrize(("heads", "compiles"), [(H, False), (2, True)])
def test_mods_see_global_indices_and_nothing_is_gathered(threads, differentiable, heads, compiles):
    documents = torch.randint(2, (B, LENGTH)).cumsum(1)
    slopes, bias = torch.rand(H), torch.randn(B, H, LENGTH, LENGTH)

    def run(mesh, attend, documents, slopes, bias):
        def mask_mod(b, h, q, k):
            return (documents[b, q] == documents[b][k]) & (q > k)  # So some rows are empty.

        def score_mod(score, b, h, q, k):
            return score * (1 + b - h / 3) + slopes[h] * (k - q) + bias[b, h, q, k]

        inputs = operands(mesh, heads, grad=True)
        mask = create_block_mask(mask_mod, B, None, LENGTH, LENGTH, "cpu", BLOCK_SIZE=2)
        output, lse = attend(*inputs, score_mod, mask, enable_gqa=True, return_lse=True)
        loss = output.square().sum(-1) + lse.clamp(min=-9)
        grads = torch.autograd.grad(loss, inputs, torch.ones_like(loss))
        return output, lse, grads, mask.q_indices

    expected = run(None, flex_attention, documents, slopes, bias)
    documents = regent.distribute(documents, threads, dp=S(0))
    bias = regent.distribute(bias, threads, dp=S(0), tp=S(1))
    before = collectives(threads)
    attend = torch.compile(flex_attention) if compiles else flex_attention
    found = run(threads, attend, documents, slopes, bias)
    assert collectives(threads) == before
    assert regent.type_of(found[0]) == {"dp": S(0), "tp": S(1)}
    assert found[0].stride() == expected[0].stride()
    assert_close(regent.gather(found), expected)


def test_a_captured_tensor_can_be_learnt(threads):
    def run(mesh, table):
        def score_mod(score, b, h, q, k):
            return score + table[h, q - k + LENGTH] + table[1, q]

        flex_attention(*operands(mesh), score_mod).square().sum().backward()
        return table.grad

    table = torch.randn(H, 2 * LENGTH)
    found = run(threads, regent.distribute(table.clone(), threads, tp=S(0)).requires_grad_())
    assert_close(regent.gather(found), run(None, table.requires_grad_()))


def test_a_cpu_has_no_backward_as_in_pytorch(threads):
    with pytest.raises(NotImplementedError, match="backward on CPU"):
        flex_attention(*operands(threads, grad=True))


def test_inductor_goes_by_the_listed_blocks(threads):
    counts, indices = torch.ones(1, 1, 2).int(), torch.tensor([[[[1, 0], [0, 1]]]]).int()
    mask = BlockMask.from_kv_blocks(counts, indices, BLOCK_SIZE=3)
    found = torch.compile(flex_attention)(*operands(threads), block_mask=mask)
    halves = torch.arange(LENGTH) // 3
    expected = torch.nn.functional.scaled_dot_product_attention(
        *operands(), halves[:, None] != halves
    )
    assert_close(regent.gather(found), expected)


def test_autocast(threads):
    with torch.autocast("cpu"):
        found, expected = (flex_attention(*operands(mesh)) for mesh in (threads, None))
    assert_close(regent.gather(found), expected)


def test_plain_tensors_still_trace_as_one_graph(threads):
    def attend(*inputs):
        mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, LENGTH, LENGTH, "cpu")
        return flex_attention(*inputs, block_mask=mask)

    found = torch.compile(attend, backend="eager", fullgraph=True)(*operands())
    expected = torch.nn.functional.scaled_dot_product_attention(*operands(), is_causal=True)
    assert_close(found, expected)


@pytest.mark.filterwarnings("ignore:_compile flag")
def test_transformers(threads, differentiable):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "vocab_size": 32, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **sizes)
    plain = transformers.LlamaForCausalLM(config)
    model = copy.deepcopy(plain)
    model.set_attn_implementation("flex_attention")
    regent.parallelize(model, threads, regent.plans.llama())
    ids = torch.randint(32, (B, LENGTH))
    mask = (torch.arange(LENGTH) < torch.tensor([[6], [3], [4], [5]])).long()
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids}
    plain(**batch).loss.backward()
    before = collectives(threads).get("all_gather")
    model(**regent.distribute(batch, threads, dp=S(0))).loss.backward()
    assert collectives(threads).get("all_gather") == before
    found = regent.gather([parameter.grad for parameter in model.parameters()])
    assert_close(found, [parameter.grad for parameter in plain.parameters()])
