"""Convolution's backward passes for a gradient that is mostly zeros."""
