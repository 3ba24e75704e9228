"""The path by which many model files import Parameter."""

from tilegrad.nn._parameter import Buffer, Parameter

__all__ = ["Buffer", "Parameter"]
