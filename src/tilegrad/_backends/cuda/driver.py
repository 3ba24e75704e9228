"""The CUDA driver's calls, with their errors raised."""

import ctypes
from typing import Any

from cuda.bindings import driver

from tilegrad._backends.cuda.tensor_maps import Im2colMap, TiledMap, box_width
from tilegrad._backends.interface import DeviceError

cu: Any = driver
SUCCESS = cu.CUresult.CUDA_SUCCESS


def checked(result: tuple[Any, ...]) -> Any:
    """The value that a driver call returns, if any."""
    if result[0] != SUCCESS:
        if result[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise DeviceError("the GPU is out of memory; use a smaller batch, or bfloat16")
        raise DeviceError(f"the CUDA driver reports {result[0].name}")
    return result[1] if len(result) > 1 else None


def is_pinned(address: int) -> bool:
    """Whether CUDA has allocated or registered this host memory. It knows nothing of the rest.

    Asked for one attribute, the driver would report any other address as an error.
    """
    memory_type = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
    status, values = cu.cuPointerGetAttributes(1, [memory_type], address)
    return bool(status == SUCCESS and values[0])


def encode(source: TiledMap | Im2colMap, address: int) -> bytes:
    """The 128 bytes that describe an operand, at its buffer's `address`, to the copy engine."""
    size, box_columns = source.buffer.dtype.itemsize, box_width(source.buffer)
    name = "UINT16" if size == 2 else "TFLOAT32"  # The engine rounds float32 on its way.
    kind = getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{name}")
    address += size * source.offset
    manner = (
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )

    def wide(*numbers: int) -> list[Any]:
        return [cu.cuuint64_t(each) for each in numbers]

    def narrow(*numbers: int) -> list[Any]:
        return [cu.cuuint32_t(each) for each in numbers]

    pitches = wide(*(size * each for each in source.pitches))
    if isinstance(source, TiledMap):
        rank = len(source.sizes)
        layout = wide(*source.sizes), pitches
        box = narrow(box_columns, source.rows, *[1] * (rank - 2)), narrow(*[1] * rank)
        encoded = checked(cu.cuTensorMapEncodeTiled(kind, rank, address, *layout, *box, *manner))
    else:
        images, channels, height, width = source.windows.shape
        layout = wide(channels, width, height, images), pitches
        steps = narrow(1, *source.windows.window.stride[::-1], 1)
        walk = *source.corners, box_columns, source.rows, steps
        encoded = checked(cu.cuTensorMapEncodeIm2col(kind, 4, address, *layout, *walk, *manner))
    words = bytearray(ctypes.string_at(encoded.getPtr(), 128))
    if source.buffer.nbytes < 128 << 10 and checked(cu.cuDriverGetVersion()) <= 13010:
        words[10] &= ~0x20  # These drivers set a flag that is wrong for small tensors.
    return bytes(words)
