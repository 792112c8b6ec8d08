"""The parts of a tensor's interface that go around the dispatcher, and dropping."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import regent
from regent import R, RankMismatchError, RemoteTensor, V, errors, inspect


def on(mesh, plain):
    with mesh.activate():
        return torch.empty(plain.shape, dtype=plain.dtype).copy_(plain)


READS = {
    "item": lambda t: t[1].item(),
    "bool": lambda t: (bool(t[0]), bool(t[1]), bool(t[1:2])),
    "numbers": lambda t: (int(t[2]), float(t[1]), complex(t[1])),
    "index": lambda t: "abc"[t.long()[2]],
    "format": lambda t: (f"{t[1]:.3f}", f"{t[1]}", f"{t.long()[2]:03d}"),
    "tolist": lambda t: (t.tolist(), t[0].tolist(), t[:0].tolist(), t.bfloat16().tolist()),
    "numpy": lambda t: (t.numpy().tolist(), np.asarray(t).dtype, np.sum(t.numpy())),
    "contains": lambda t: (1.5 in t, 9 in t),
    "iterate": lambda t: [value.item() for value in t],
    "compare": lambda t: (t.equal(t + 0), t.allclose(t + 1), torch.is_nonzero(t[1])),
    "rebuild": lambda t: torch.tensor([t[1], t[2]]).tolist(),
    "numpy operand": lambda t: ((t * np.float32(2)).tolist(), t[np.array([2, 0])].tolist()),
    "type": lambda t: (t.type(), t.type(torch.int32).tolist(), t.type_as(t.long()).dtype),
    "new": lambda t: (t.new_tensor([1, 2]).tolist(), t.new([3]).tolist(), t.new(2).shape),
    "storage": lambda t: (t.untyped_storage().nbytes(), t[1:].storage_offset()),
    "assert_close": lambda t: assert_close(t, t + 0),
}


@pytest.mark.parametrize("active", [False, True])
@pytest.mark.parametrize("name", READS)
def test_reading_gives_what_a_plain_tensor_gives(pair, name, active):
    plain = torch.tensor([0.0, 1.5, 2.0])
    tensor = on(pair, plain)
    with (pair if active else regent.no_mesh).activate():
        result = READS[name](tensor)
    assert result == READS[name](plain)


@pytest.mark.parametrize(
    "read",
    [
        *(bool, int, float, lambda t: t.item(), lambda t: range(t[0]), lambda t: bool(t[:0])),
        *(lambda t: f"{t:.2f}", lambda t: t.requires_grad_().numpy(), lambda t: int(t[:0])),
    ],
)
def test_a_bad_read_raises_what_pytorch_raises(pair, read):
    with pytest.raises(Exception) as expected:
        read(torch.ones(2))
    with pytest.raises(expected.type) as error:
        read(on(pair, torch.ones(2)))
    assert str(error.value).replace("RemoteTensor", "Tensor") == str(expected.value)


@pytest.mark.parametrize(
    "read", [bool, int, pickle.dumps, lambda t: t.tolist(), lambda t: t.view(1).nonzero()]
)
def test_reading_one_value_raises_if_ranks_disagree(grid, read):
    with pytest.raises(RankMismatchError, match="dp=1, tp=0"):
        read(grid.rank("dp"))


def test_a_varying_tensor_can_be_read_if_ranks_happen_to_agree(grid):
    zero = grid.rank("tp") * 0
    assert regent.type_of(zero) == {"dp": R, "tp": V}
    assert zero.item() == 0
    assert np.isnan((zero / 0).item())


def test_printing_shows_the_value_or_each_ranks(grid):
    with grid.activate():
        assert str(torch.ones(2)) == "tensor([1., 1.], mesh=Mesh(dp=2, tp=2))"
        assert "requires_grad=True" in repr(nn.Parameter(torch.ones(2)))
        assert f"{grid.rank('dp')}".splitlines()[1:] == [
            "[dp=0, tp=0] tensor(0)",
            "[dp=1, tp=0] tensor(1)",
        ]


def test_an_array_is_read_only_because_writes_would_be_lost(pair):
    with pytest.raises(ValueError, match="read-only"):
        on(pair, torch.ones(2)).numpy()[0] = 5


@pytest.mark.parametrize("active", [False, True])
def test_a_saved_module_loads_as_a_plain_one(pair, active):
    file = io.BytesIO()
    with pair.activate():
        model = nn.Linear(2, 3)
        model.weight.note = "kept"
    with (pair if active else regent.no_mesh).activate():
        torch.save(model, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert type(loaded.weight) is nn.Parameter
    assert loaded.weight.note == "kept"
    assert_close(loaded.state_dict(), inspect(model.state_dict()))


def test_a_deep_copy_keeps_views_together_and_apart_from_the_original(pair):
    def program(base):
        whole, row = copy.deepcopy((base, base[1]))
        row.add_(1)
        return base, whole

    assert_close(inspect(program(on(pair, torch.eye(2)))), program(torch.eye(2)))


def test_a_shallow_copy_shares_the_data(pair):
    tensor = on(pair, torch.ones(2))
    copy.copy(tensor).add_(1)
    assert tensor.tolist() == [2, 2]


def assign_data(t):
    t.data = t.double().flatten()


def assign_plain_data(t):
    t.data = torch.arange(4)


def write_in_inference_mode(t):
    with torch.inference_mode():
        t[1].view(3, 1).mul_(2)


@pytest.mark.parametrize(
    "change",
    [
        *(assign_data, assign_plain_data, write_in_inference_mode),
        *(lambda t: t.t_(), lambda t: t.unsqueeze_(1).squeeze_(), lambda t: t.resize_(5)),
        *(lambda t: t.data.mul_(2), lambda t: t.requires_grad_(), lambda t: t.set_(t[1])),
        *(lambda t: t.transpose_(0, 1).add_(1), lambda t: t.as_strided_((2,), (3,))),
        lambda t: torch.ops.aten._unsafe_view(t, [6]).zero_(),
        lambda t: torch.utils.swap_tensors(t, t.double().t().clone()),
    ],
)
def test_metadata_and_data_change_together(pair, change):
    plain = torch.arange(6.0).view(2, 3)
    tensor = on(pair, plain)
    change(plain)
    change(tensor)
    for describe in (torch.Tensor.size, torch.Tensor.stride, lambda t: (t.dtype, t.requires_grad)):
        assert describe(tensor) == describe(plain)
    assert_close(inspect(tensor + 0), plain)


def test_data_that_would_have_to_share_a_plain_tensors_memory_is_refused(pair):
    tensor, flat = on(pair, torch.zeros(2)), torch.arange(4.0)
    with pytest.raises(regent.RegentError, match="part of a plain tensor"):
        tensor.data = flat[2:]
    tensor.data = flat.view(2, 2)
    assert tensor.tolist() == [[0, 1], [2, 3]]
    flat[0] = 7
    with pytest.raises(regent.RegentError, match=r"(?s)did not reach.*tensor.data = flat.view"):
        tensor.sum().item()
    for total in 13, 17:  # As in a search that assigns each of its candidates.
        tensor.data = flat
        assert tensor.sum().item() == total
        flat += 1


def test_a_plain_tensor_cannot_take_remote_data(pair):
    plain = torch.ones(2)
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        plain.data = on(pair, torch.zeros(2))
    assert plain.tolist() == [1, 1]


@pytest.mark.parametrize(
    "use",
    [
        lambda t: t.apply_(abs),
        lambda t: t.map_(t, max),
        lambda t: t.map2_(t, t, max),
        torch.from_dlpack,
    ],
)
def test_what_needs_the_memory_here_is_refused(pair, use):
    with pytest.raises((TypeError, BufferError), match="on the workers"):
        use(on(pair, torch.ones(2)))


def test_gradients_through_written_views(pair):
    def program(x):
        y = x.requires_grad_().t() * 2
        y[0].mul_(x[1].clone())
        y.square().sum().backward()
        return x.grad

    plain = torch.arange(4.0).view(2, 2)
    assert_close(inspect(program(on(pair, plain))), program(plain))


@pytest.mark.parametrize("active", [False, True])
def test_the_gradient_of_an_unused_output_is_remote(pair, active):
    class Both(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            return a * 1, b * 1

        @staticmethod
        def backward(ctx, a, b):
            return a, b

    a, b = (on(pair, torch.ones(2)).requires_grad_() for _ in range(2))
    with (pair if active else regent.no_mesh).activate():
        Both.apply(a, b)[0].sum().backward()
    assert isinstance(b.grad, RemoteTensor)
    assert (a.grad.tolist(), b.grad.tolist()) == ([1, 1], [0, 0])


def test_plain_seeds_and_arrays_give_remote_results(pair):
    x = on(pair, torch.ones(2)).requires_grad_()
    for _ in range(2):
        x.backward(torch.ones(2))
    total = x.grad + np.arange(2)
    assert (x.grad.mesh, total.mesh, total.tolist()) == (pair, pair, [2, 3])


def test_hooks_and_retained_gradients(pair):
    x = on(pair, torch.ones(2)).requires_grad_()
    y = x * 3
    y.retain_grad()
    x.register_hook(lambda grad: grad + 1)
    y.sum().backward()
    assert (x.grad.tolist(), y.grad.tolist()) == ([4, 4], [1, 1])


def test_cuda_is_refused_on_workers_without_gpus(pair):
    tensor = on(pair, torch.ones(2))
    with pytest.raises(RuntimeError, match="have no GPUs"):
        tensor.cuda()
    assert isinstance(tensor.cpu(), RemoteTensor)


def test_dropping_frees_every_alias_once(pair):
    base = on(pair, torch.ones(2, 2))
    row, other = base[0], base + 1
    before = pair.stats()["live_tensors"]
    row.drop()
    base.drop()
    assert (base.dropped, row.dropped, other.dropped) == (True, True, False)
    assert pair.stats()["live_tensors"] <= before - 2
    assert "dropped" in repr(base)
    assert other.tolist() == [[2, 2], [2, 2]]


@pytest.mark.parametrize(
    "use",
    [
        *(lambda t: t + 1, lambda t: t[0], lambda t: t.item(), lambda t: t.reduce("dp")),
        *(inspect, copy.deepcopy, regent.remote(torch.neg), lambda t: t.to_mesh(t.mesh)),
    ],
)
def test_use_after_drop_shows_the_drop(pair, use):
    with pair.activate():
        tensor = torch.ones(1)
    use(tensor)
    tensor.drop()
    with pytest.raises(errors.DroppedError, match=r"(?s)tensor\.drop\(\)"):
        use(tensor)


def test_one_error_labels_every_offender(grid, pair):
    good, gone, far = on(pair, torch.ones(2)), on(pair, torch.ones(2)), on(grid, torch.ones(2))
    gone.drop()
    with pytest.raises(TypeError) as error:
        torch.cat([good, gone, far, torch.nn.Parameter(torch.ones(2))])
    for text in ("cat", "<dropped>", "<wrong mesh>", "<plain>", "to_mesh()"):
        assert text in str(error.value)


def test_a_plain_tensor_is_a_constant_as_of_the_call(pair):
    tensor, plain = on(pair, torch.ones(2)), torch.ones(2)
    total = tensor + plain
    plain.zero_()
    assert total.tolist() == [2, 2]
