"""Batches made on the device are the images that the host would have picked."""

import itertools

import numpy as np
import pytest

import tilegrad as tg
from tilegrad._backends import registry
from tilegrad.data import Images
from tilegrad.data._feed import Feed
from tilegrad.data._preprocessing import Preprocessing


def random_images(count, height, width, channels):
    pixels = np.random.default_rng(0).integers(0, 256, (count, height, width, channels), np.uint8)
    return Images(pixels, np.arange(count), [str(each) for each in range(count)])


@pytest.mark.parametrize("channels", [1, 3])
def test_batches_follow_the_order_and_are_normalised(device, channels):
    images = random_images(11, 5, 7, channels)
    mean, std = (0.5, 0.4, 0.1)[:channels], (0.2, 0.3, 2.0)[:channels]
    feed = Feed(images, Preprocessing(images.shape, mean, std), registry.device(device))
    step = tg.compile(feed.next)
    for seed in range(2):
        feed.restart(order := np.random.default_rng(seed).permutation(11))
        inputs, labels = zip(*[step(size) for size in (4, 4, 3)], strict=True)
        expected = ((images.pixels[order] / 255 - mean) / std).transpose(0, 3, 1, 2)
        np.testing.assert_array_equal(np.concatenate([x.numpy() for x in labels]), order)
        np.testing.assert_allclose(np.concatenate([x.numpy() for x in inputs]), expected, atol=1e-6)


def test_each_image_gets_its_own_shift_and_flip(device):
    images = random_images(200, 9, 17, 3)
    unchanged = Preprocessing(images.shape, (0, 0, 0), (1 / 255,) * 3)
    feed = Feed(images, unchanged, registry.device(device), augment=True)
    step = tg.compile(feed.next)
    padded = np.pad(images.pixels, [(0, 0), (1, 1), (2, 2), (0, 0)], "reflect")
    moves = list(itertools.product(range(3), range(5), (1, -1)))
    candidates = np.stack([padded[:, y : y + 9, x : x + 17][:, :, ::way] for y, x, way in moves])

    def moves_of_an_epoch():
        feed.restart()
        pixels = step(200)[0].numpy().transpose(0, 2, 3, 1)
        matches = (candidates == pixels).all((2, 3, 4))
        assert (matches.sum(0) == 1).all()
        return matches.argmax(0).tolist()

    tg.manual_seed(0)
    first, second = moves_of_an_epoch(), moves_of_an_epoch()
    assert first != second
    assert set(first + second) == set(range(len(moves)))


def test_statistics_are_measured_by_channel():
    pixels = np.zeros((2, 1, 1, 3), np.uint8)
    pixels[0, 0, 0], pixels[1, 0, 0] = (0, 51, 102), (255, 51, 204)
    measured = Preprocessing.measure(Images(pixels, [0, 0], ["a"]))
    assert (measured.mean, measured.std) == ((0.5, 0.2, 0.6), (0.5, 1.0, 0.2))
