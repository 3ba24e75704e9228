"""What scripts set in `torch.backends`. It can be set and read, and changes nothing."""

from tilegrad.backends import cuda, cudnn, mps

__all__ = ["cuda", "cudnn", "mps"]
