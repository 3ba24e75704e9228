"""Batches made on the device are the images that the host would have picked."""

import itertools

import numpy as np
import pytest

import tilegrad as tg
from tilegrad._backends import registry
from tilegrad.data import Images
from tilegrad.data._feed import feed_for
from tilegrad.data._images.preprocessing import Preprocessing
from tilegrad.data._images.stream import Stream
from tilegrad.data._sampler import shuffled


def random_images(count, height, width, channels):
    pixels = np.random.default_rng(0).integers(0, 256, (count, height, width, channels), np.uint8)
    return Images(pixels, np.arange(count), [str(each) for each in range(count)])


def streamed(images):
    stream = Stream(np.arange(len(images)), images.pixels.__getitem__, images.pixels.shape[1:])
    return Images(stream, images.labels, images.classes)


def served(feed, batches):
    step = tg.compile(feed.unpack)
    found = [step(*arguments) for arguments in feed.serve(batches)]
    inputs, labels = zip(*[(x.numpy(), y.numpy()) for (x,), y in found], strict=True)
    return np.concatenate(inputs), np.concatenate(labels)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.slow_on("opencl")
def test_batches_follow_the_order_and_are_normalised(device, channels):
    images = random_images(11, 5, 7, channels)
    mean, std = (0.5, 0.4, 0.1)[:channels], (0.2, 0.3, 2.0)[:channels]
    feed = feed_for(images, Preprocessing(images.shape, mean, std), registry.device(device))
    for epoch in 1, 2:
        inputs, labels = served(feed, batches := shuffled(11, [4, 4, 3], 0, epoch))
        order = np.concatenate(batches)[:, 0]
        expected = ((images.pixels[order] / 255 - mean) / std).transpose(0, 3, 1, 2)
        assert sorted(order) == list(range(11))
        np.testing.assert_array_equal(labels, order)
        np.testing.assert_allclose(inputs, expected, atol=1e-6)


IMAGES = random_images(200, 9, 17, 3)
UNCHANGED = Preprocessing(IMAGES.shape, (0, 0, 0), (1 / 255,) * 3)


def test_each_image_gets_its_own_shift_and_flip(device):
    feed = feed_for(IMAGES, UNCHANGED, registry.device(device), augment=True, flip=True)
    padded = np.pad(IMAGES.pixels, [(0, 0), (1, 1), (2, 2), (0, 0)], "reflect")
    moves = list(itertools.product(range(3), range(5), (1, -1)))
    candidates = np.stack([padded[:, y : y + 9, x : x + 17][:, :, ::way] for y, x, way in moves])

    def moves_of(epoch):
        inputs, labels = served(feed, shuffled(200, [200], 0, epoch))
        matches = (candidates == inputs[labels.argsort()].transpose(0, 2, 3, 1)).all((2, 3, 4))
        assert (matches.sum(0) == 1).all()
        return matches.argmax(0).tolist()

    first, second = moves_of(1), moves_of(2)
    assert first != second
    assert set(first + second) == set(range(len(moves)))


@pytest.mark.parametrize("images", [IMAGES, streamed(IMAGES)], ids=["resident", "streamed"])
def test_any_part_of_an_epoch_can_be_served_alone(images):
    def feed(images):
        return feed_for(images, UNCHANGED, registry.device("cpu"), augment=True, flip=True)

    whole = served(feed(IMAGES), shuffled(200, [200], 3, 2))
    later_halves = [batch[1::2] for batch in shuffled(200, [40] * 5, 3, 2)[2:]]
    for part, expected in zip(served(feed(images), later_halves), whole, strict=True):
        np.testing.assert_array_equal(part, expected[81::2])


def test_statistics_are_measured_by_channel():
    pixels = np.zeros((2, 1, 1, 3), np.uint8)
    pixels[0, 0, 0], pixels[1, 0, 0] = (0, 51, 102), (255, 51, 204)
    measured = Preprocessing.measure(Images(pixels, [0, 0], ["a"]))
    assert (measured.mean, measured.std) == ((0.5, 0.2, 0.6), (0.5, 1.0, 0.2))
