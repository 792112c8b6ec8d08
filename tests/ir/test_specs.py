import pickle

import pytest
import torch

from regent._ir.specs import CPU, GPU, Spec, contiguous_strides, span

BASE = torch.arange(24.0).view(2, 3, 4)


def test_equal_specs_are_one_object_even_after_pickling():
    spec = Spec([2, 3], None, torch.float32, CPU)
    assert spec is Spec.of(torch.ones(2, 3))
    assert spec is pickle.loads(pickle.dumps(spec))
    assert spec is not Spec.of(torch.ones(3, 2).t())


def test_the_offset_and_the_gpu_index_are_left_out():
    assert Spec.of(BASE[0]) is Spec.of(BASE[1])
    assert Spec((1,), None, torch.float32, torch.device("cuda", 3)).device == GPU


@pytest.mark.parametrize("shape", [(), (3,), (2, 0, 3), (1, 4, 1)])
def test_contiguous_strides_are_pytorchs(shape):
    assert contiguous_strides(shape) == torch.empty(shape).stride()


@pytest.mark.parametrize(
    ("tensor", "elements", "dense"),
    [
        (BASE, 24, True),
        (BASE.permute(2, 0, 1), 24, True),
        (BASE[:, :, ::2], 23, False),
        (BASE[0, 0].expand(5, 4), 4, False),
        (BASE[:, :0], 0, True),
    ],
)
def test_extent_and_density(tensor, elements, dense):
    spec = Spec.of(tensor)
    assert span(spec.shape, spec.strides) == elements
    assert (spec.nbytes, spec.dense) == (4 * elements, dense)


def test_the_stride_of_a_dimension_of_size_one_is_no_part_of_the_layout():
    def spec(shape, strides):
        return Spec(shape, strides, torch.float32, CPU)

    assert spec((1, 3), (3, 1)).same_layout(spec((1, 3), (7, 1)))
    assert not spec((2, 3), (3, 1)).same_layout(spec((2, 3), (1, 2)))


def test_view_of_rebuilds_a_view_with_its_lazy_bits():
    z = torch.tensor([1 + 2j, 3 + 4j, 5 + 6j])
    for view in (z[1:].conj(), z[1:].conj().imag):
        offset = view.storage_offset() * view.itemsize
        assert torch.equal(Spec.of(view).view_of(z.untyped_storage(), offset), view)


def test_a_sparse_tensor_has_no_spec():
    with pytest.raises(NotImplementedError, match="dense"):
        Spec.of(torch.eye(2).to_sparse())
