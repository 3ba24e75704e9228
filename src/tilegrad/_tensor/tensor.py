"""Tensors."""

from tilegrad._tensor.base import TensorBase


class Tensor(TensorBase):
    pass
