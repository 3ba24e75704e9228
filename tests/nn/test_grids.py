"""grid_sample and affine_grid beside PyTorch's, with points inside, outside and on borders."""

import numpy as np
import pytest

import tilegrad as tg
import tilegrad.nn.functional as F
from tests.beside_pytorch import compare, eagerly, normal, table

ARRAYS = {
    "images": normal(2, 3, 5, 4),
    "volumes": normal(2, 2, 3, 4, 2),
    "points": normal(2, 3, 6, 2) * 1.3,
    "ties": np.round(normal(2, 4, 4, 2) * 4) / 4,
    "cloud": normal(2, 2, 3, 3, 3),
    "theta": normal(2, 2, 3),
    "pose": normal(2, 3, 4),
}


@pytest.mark.oclgrind
def test_a_spatial_transformer(device):
    grid = "F.affine_grid(theta, (2, 3, 4, 6), False)"
    compare(f"F.grid_sample(images, {grid}, align_corners=False)", ARRAYS, device)


@pytest.mark.slow
@pytest.mark.exhaustive_on("opencl")
@pytest.mark.filterwarnings("ignore:.*unit-size grids")
@table("""
    F.grid_sample(images, points, 'bilinear', 'border', True)
    F.grid_sample(images, ties, 'bilinear', 'reflection', True)
    F.grid_sample(images[..., :1], points, 'bilinear', 'reflection', True)
    F.grid_sample(images, ties, 'nearest', 'zeros', False)
    F.grid_sample(images, points, 'bicubic', 'zeros', True)
    F.grid_sample(images, points, 'bicubic', 'reflection', False)
    F.grid_sample(volumes, cloud, 'bilinear', 'reflection', False)
    F.grid_sample(volumes, F.affine_grid(pose, (2, 1, 1, 3, 2), True), 'nearest', 'border', True)
""")
def test_modes(expression, device):
    compare(expression, ARRAYS, device, eagerly)


@pytest.mark.oclgrind
def test_a_point_that_is_far_or_no_number_reads_nothing(device):
    points = tg.tensor([[[[1e30, 0], [-np.inf, 0], [np.nan, 0], [0, 0]]]], device=device)
    assert F.grid_sample(tg.ones(1, 1, 2, 2, device=device), points).tolist() == [[[[0, 0, 0, 1]]]]


def test_mistakes_are_named():
    images = tg.ones(2, 1, 3, 3)
    with pytest.raises(ValueError, match=r"\[n, rows, columns, 2\].*\[2, 2, 3, 3\]"):
        F.grid_sample(images, tg.ones(2, 2, 3, 3))
    with pytest.raises(ValueError, match="'linear'"):
        F.grid_sample(images, tg.ones(2, 3, 3, 2), "linear")
    with pytest.raises(ValueError, match=r"not \[2, 6\]"):
        F.affine_grid(tg.ones(2, 6), images.shape)
