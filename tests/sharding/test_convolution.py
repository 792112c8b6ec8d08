import pytest
import torch
import torch.nn.functional as F

from tests.sharding.layers import both, randn, splits


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("groups", [1, 2, 4])
@pytest.mark.parametrize("transposed", [False, True])
def test_convolution_splits_batch_and_channels(transposed, groups, biased):
    function = F.conv_transpose2d if transposed else F.conv2d
    weight = randn(4, 8 // groups, 2, 3) if transposed else randn(8, 4 // groups, 2, 3)
    args = randn(3, 4, 5, 4), weight, randn(8) if biased else None
    found = splits(both("convolution"), function, *args, stride=2, padding=1, groups=groups)
    assert found == [{0, 1}] * 2


def test_the_older_spelling_of_convolution():
    args = randn(3, 4, 5), randn(6, 2, 2), randn(6), [1], [0], [1], False, [0], 2, *[False] * 4
    assert splits(["_convolution"], torch._convolution, *args) == [{0, 1}]


@pytest.mark.parametrize("leading", [(4,), (3, 4)])
@pytest.mark.parametrize("space", [2, 3])
@pytest.mark.parametrize(
    ("function", "name"),
    [
        ("avg_pool{}d", "avg_pool{}d"),
        ("max_pool{}d", "max_pool{}d_with_indices"),
        ("adaptive_avg_pool{}d", "_adaptive_avg_pool{}d"),
        ("adaptive_max_pool{}d", "adaptive_max_pool{}d"),
    ],
)
def test_pooling_splits_all_but_space(function, name, space, leading):
    x = randn(*leading, *[5] * space)
    found = splits(both(name.format(space)), getattr(F, function.format(space)), x, 2)
    assert found == [set(range(len(leading)))] * 2


@pytest.mark.parametrize("space", [2, 3])
def test_unpooling_splits_all_but_space(space):
    pool, name = getattr(F, f"max_pool{space}d"), f"max_unpool{space}d"
    pooled = pool(randn(3, 4, *[4] * space), 2, return_indices=True)
    assert splits([name], getattr(F, name), *pooled, 2) == [{0, 1}]


@pytest.mark.parametrize(
    ("name", "space", "mode"),
    [
        *((f"upsample_nearest{n}d", n, "nearest") for n in (1, 2, 3)),
        *((f"_upsample_nearest_exact{n}d", n, "nearest-exact") for n in (1, 2, 3)),
        ("upsample_linear1d", 1, "linear"),
        ("upsample_trilinear3d", 3, "trilinear"),
        *((f"upsample_{mode}2d", 2, mode) for mode in ("bilinear", "bicubic")),
        *((f"_upsample_{mode}2d_aa", 2, mode) for mode in ("bilinear", "bicubic")),
    ],
)
def test_upsampling_splits_all_but_space(name, space, mode):
    x, options = randn(3, 4, *[3] * space), {"mode": mode, "antialias": name.endswith("_aa")}
    assert splits(both(name), F.interpolate, x, scale_factor=1.7, **options) == [{0, 1}] * 2
