"""Tensors cross to and from other libraries without a copy."""

import ctypes
import gc
import mmap
import weakref

import numpy as np
import pytest

import tilegrad as tg
import tilegrad.nn.functional as F
from tests.beside_pytorch import normal, torch
from tilegrad import nn


@pytest.mark.parametrize("name", ["float32", "bfloat16", "int64", "int32", "uint8", "bool"])
def test_every_type_goes_there_and_back_in_one_memory(name):
    theirs = torch.arange(6).reshape(2, 3).to(getattr(torch, name))
    ours = tg.from_dlpack(theirs)
    assert (ours.dtype, ours.tolist()) == (getattr(tg, name), theirs.tolist())
    back = torch.from_dlpack(ours)
    assert (back.dtype, back.data_ptr(), back.stride()) == (theirs.dtype, theirs.data_ptr(), (3, 1))
    old_style = tg.from_dlpack(torch.to_dlpack(theirs))
    assert torch.from_dlpack(old_style.__dlpack__()).data_ptr() == theirs.data_ptr()


def test_any_order_of_axes_is_shared_and_the_rest_is_copied():
    base = normal(2, 3, 4)
    for array in (
        base.transpose(2, 0, 1),
        base[1],
        base.ravel()[1:],
        base[0, 0, 0, ...],
        base[:, None],
    ):
        back = np.from_dlpack(tg.from_dlpack(array, copy=False))
        assert np.shares_memory(back, base) and np.array_equal(back, array)
    for array in (
        base[:, ::2],
        base[::-1],
        np.broadcast_to(base, (2, 2, 3, 4)),
        (base * 9).astype(np.int16),
    ):
        np.testing.assert_array_equal(tg.from_dlpack(array).numpy(), array)
        with pytest.raises(BufferError, match="contiguous copy"):
            tg.from_dlpack(array, copy=False)
    assert not np.shares_memory(np.from_dlpack(tg.from_dlpack(base, copy=True)), base)
    assert np.from_dlpack(tg.from_dlpack(base[:0])).shape == (0, 3, 4)


def test_each_side_keeps_the_others_memory_for_just_as_long_as_it_needs():
    array = np.ones(5, np.float32)
    alive, back = weakref.ref(array), torch.from_dlpack(tg.from_dlpack(array))
    del array
    gc.collect()
    assert alive() is not None
    del back
    assert alive() is None
    lent = np.from_dlpack(tg.full((5,), 7.0))
    others = [tg.zeros(5) for _ in range(4)]
    assert (lent.tolist(), others[0].tolist()) == ([7] * 5, [0] * 5)


def test_each_side_sees_what_the_other_writes():
    array = np.ones(5, np.float32)
    borrowed, weight = tg.from_dlpack(array), nn.Parameter(tg.ones(5))
    lent = np.from_dlpack(weight), np.asarray(weight, copy=False)
    copied = np.from_dlpack(weight, copy=True)
    tg.from_dlpack(array).add_(1)

    @tg.compile
    def step():
        borrowed.add_(1)
        weight.data.add_(borrowed)

    step()
    array += 1
    step()
    assert [each.tolist() for each in (array, borrowed)] == [[5] * 5] * 2
    assert [each.tolist() for each in (*lent, weight, copied)] == [[9] * 5] * 3 + [[1] * 5]


def test_read_only_memory_is_never_written():
    array = np.ones(5, np.float32)
    array.flags.writeable = False
    assert (tg.from_dlpack(array).add_(1).tolist(), array.tolist()) == ([2] * 5, [1] * 5)


def at_the_end_of_memory(array):
    """A copy, at an odd address, after which nothing can be read."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert (
        ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data + size), mmap.PAGESIZE, 0) == 0
    )
    copy = pages[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def test_kernels_need_neither_alignment_nor_padding():
    @tg.compile
    def work(x, w):
        return F.conv2d(x, w, padding=1), x.flatten(1) @ x.flatten(1).T, x.sum(3), x * 2

    arrays = normal(3, 5, 7, 9), normal(7, 5, 3, 3)
    shared = [tg.from_dlpack(at_the_end_of_memory(each), copy=False) for each in arrays]
    for ours, expected in zip(work(*shared), work(*arrays), strict=True):
        np.testing.assert_array_equal(ours.numpy(), expected.numpy())


def test_every_device_reaches_numpy_and_all_but_opencl_share(device):
    x = tg.tensor([[1.0, 2, 3], [4, 5, 6]], device=device)
    assert np.asarray(x).tolist() == np.from_dlpack(x, device="cpu").tolist() == x.tolist()
    assert tg.from_dlpack(np.ones(2, np.float32), device=device).device == device
    if device.startswith("opencl"):
        with pytest.raises(BufferError, match=r"\.cpu\(\)"):
            x.__dlpack__()
    else:
        twin = tg.from_dlpack(x, copy=False)
        assert (twin.device, (twin * 2).tolist()) == (device, (x * 2).tolist())
        address = x._device.address
        assert address(twin._cell.storage.allocation.memory) == address(
            x._cell.storage.allocation.memory
        )


def test_mistakes_are_named():
    with pytest.raises(TypeError, match="list does not support DLPack"):
        tg.from_dlpack([1.0])
    with pytest.raises(TypeError, match="complex64"):
        tg.from_dlpack(np.zeros(2, np.complex64))
    tg.from_dlpack(capsule := np.zeros(2).__dlpack__())
    with pytest.raises(BufferError, match="used up"):
        tg.from_dlpack(capsule)
