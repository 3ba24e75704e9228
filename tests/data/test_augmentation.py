"""Pictures that are warped and recoloured on the device, and the boxes that move with them."""

import colorsys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import tilegrad as tg
from tests.data.made_up_boxes import painted
from tilegrad._backends import registry
from tilegrad._tensor.tensor import record
from tilegrad.data import _sampler
from tilegrad.data._boxes.augmentation import BoxAugmenter, Jitter, with_size
from tilegrad.data._boxes.samples import BoxedPictures
from tilegrad.data._boxes.sources import locate
from tilegrad.data._images.crops import CropAugmenter, Crops
from tilegrad.data._images.warping import COLOUR, FILL, MATRIX, VIEW_SIZE, ColourJitter, warped
from tilegrad.data._warping_feed import WarpingFeed

SIZE = HEIGHT, WIDTH = 48, 64
RANDOM = np.random.default_rng(0)


@pytest.fixture
def samples(tmp_path):
    return BoxedPictures(locate(painted(tmp_path, 6, (96, 48))).train(None), (3, *SIZE))


def picks(count, samples):
    return _sampler.shuffled(len(samples), [count], 0, 1)[0]


def served(pixels, augmenter, batch, device="cpu", streamed=False):
    feed = WarpingFeed(pixels, augmenter, registry.device(device), streamed=streamed)
    [arguments] = feed.serve([batch])
    (images,), targets = tg.compile(feed.unpack)(*arguments)
    return images.numpy(), targets.numpy()


def test_a_picks_numbers_are_uniform_and_depend_only_on_it():
    [batch] = _sampler.shuffled(10, [4000], 0, 1)
    numbers = _sampler.uniforms(batch, 4)
    np.testing.assert_array_equal(_sampler.uniforms(batch[7:9], 4), numbers[7:9])
    np.testing.assert_allclose(np.sort(numbers, 0).T, [np.linspace(0, 1, 4000)] * 4, atol=0.03)
    np.testing.assert_allclose(np.corrcoef(numbers.T), np.eye(4), atol=0.05)


@pytest.mark.exhaustive_on("opencl")
def test_a_view_gives_pillows_warp_and_colorsys_colours(device):
    pixels, matrix = (
        RANDOM.integers(256, size=(2, 9, 12, 3), dtype=np.uint8),
        (0.8, 0.3, -0.1, -0.2, 1, 0.2),
    )
    view = np.zeros((1, 1, VIEW_SIZE), np.float32)
    view[..., MATRIX], view[..., COLOUR], view[..., FILL] = matrix, (-0.3, 1.3, 1.2), 51
    given = (tg.tensor(x, device=device) for x in (pixels, np.ones((1, 1), np.int32), view))
    [found] = record(warped, *given, (7, 10), True).numpy()

    in_pixels = np.multiply(matrix, (12 / 10, 12 / 7, 12, 9 / 10, 9 / 7, 9))
    how = (10, 7), Image.Transform.AFFINE, tuple(in_pixels), Image.Resampling.BILINEAR
    planes = (Image.fromarray(x.astype(np.float32)) for x in pixels[1].transpose(2, 0, 1))
    moved = np.stack([np.asarray(x.transform(*how, fillcolor=51)) for x in planes], 2) / 255
    for place in np.ndindex(7, 10):
        hue, saturation, value = colorsys.rgb_to_hsv(*moved[place])
        changed = (hue - 0.3) % 1, min(1, saturation * 1.3), min(1, value * 1.2)
        assert found[:, *place] == pytest.approx(colorsys.hsv_to_rgb(*changed), abs=1e-4)


@pytest.mark.parametrize(
    ("settings", "streamed"),
    [
        (Jitter(jitter=0.3, resize=1.5, mosaic=True, mosaic_bound=True), True),
        pytest.param(Jitter(jitter=0.3, mosaic=True), False, marks=pytest.mark.slow),
        pytest.param(
            Jitter(jitter=0.6, resize=0.7, letter_box=True), False, marks=pytest.mark.slow
        ),
    ],
)
def test_boxes_cover_their_objects_and_nothing_else(samples, settings, streamed):
    """An object is pure red or green on black. Its edge is blurred by a pixel of the picture."""
    augmenter = BoxAugmenter(samples, settings, flip=True)
    batch = with_size(picks(40, samples), SIZE)
    images, targets = served(samples.pixels(), augmenter, batch, streamed=streamed)
    places = np.stack(
        np.meshgrid((np.arange(WIDTH) + 0.5) / WIDTH, (np.arange(HEIGHT) + 0.5) / HEIGHT), 2
    )
    expected = np.zeros((40, 2, *SIZE), bool)
    for number, rows in enumerate(targets):
        for row in rows[rows[:, 2] > 0]:
            expected[number, int(row[4])] |= (np.abs(places - row[:2]) < row[2:4] / 2).all(2)
    assert expected.mean() > 0.02
    assert ((images[:, :2] > 0.5) != expected).sum() < 0.02 * expected.sum()
    assert targets.shape[1] == 2 * (4 if settings.mosaic else 1)


def test_a_letterbox_keeps_the_proportions_on_the_mean_colour(samples):
    augmenter = BoxAugmenter(samples, Jitter(letter_box=True), flip=False)
    feed = WarpingFeed(samples.pixels(), augmenter, registry.device("cpu"), streamed=False)
    [(rows, views, _, targets)] = feed.serve([with_size(picks(1, samples), SIZE)])
    truth, path = (x[rows.item()] for x in (samples.annotations.truths, samples.annotations.paths))
    assert sorted(targets[0, :, 3]) == pytest.approx(sorted(truth.boxes[:, 3] * 2 / 3))
    assert views[0, 0, FILL] == pytest.approx(np.asarray(Image.open(Path(path))).mean((0, 1)))


def test_half_of_the_images_are_mosaics_or_mirrored_and_max_limits_their_boxes(samples):
    augmenter = BoxAugmenter(samples, Jitter(mosaic=True, most_boxes=3), flip=True)
    draw = augmenter.draw(with_size(picks(2000, samples), SIZE))
    assert draw.targets.shape == (2000, 3, 5)
    assert (draw.views[:, 0, -1] < 1).mean() == pytest.approx(0.5, abs=0.04)
    assert (draw.views[..., 0] < 0).mean() == pytest.approx(0.5, abs=0.04)


def test_crops_stay_within_what_was_asked():
    images = tg.data.Images(np.zeros((3, 8, 16, 1), np.uint8), np.arange(3), "abc")
    crops = Crops(zoom=(1.25, 2), angle=30, colour=ColourJitter(0.1, 1.5, 2))
    draw = CropAugmenter(images, crops, flip=False).draw(picks(3000, images))
    a, b, c, d, e, f = draw.views[:, 0, MATRIX].T
    np.testing.assert_allclose((a, b * 2), (e, -d / 2), atol=1e-6)  # A rotation, in pixels.
    found = 1 / np.hypot(a, b * 2), np.degrees(np.arctan2(b * 2, a)), *draw.views[:, 0, COLOUR].T
    ranges = [(1.25, 2), (-30, 30), (-0.1, 0.1), (1 / 1.5, 1.5), (0.5, 2)]
    np.testing.assert_allclose([(x.min(), x.max()) for x in found], ranges, rtol=0.02)
    assert 0.2 < np.abs([(a + b) / 2 + c - 0.5, (d + e) / 2 + f - 0.5]).max() < 0.47
    np.testing.assert_array_equal(draw.targets, draw.rows[:, 0])


@pytest.mark.slow
def test_a_crop_of_the_whole_image_only_mirrors_it():
    pixels = RANDOM.integers(256, size=(8, 5, 6, 1), dtype=np.uint8)
    images = tg.data.Images(pixels, np.arange(8), "abcdefgh")
    found, labels = served(pixels, CropAugmenter(images, Crops(), flip=True), picks(8, images))
    given = pixels[labels].transpose(0, 3, 1, 2) / 255
    same, mirrored = (
        np.isclose(found, x, atol=1e-5).all((1, 2, 3)) for x in (given, given[..., ::-1])
    )
    assert same.any() and mirrored.any() and (same | mirrored).all()
