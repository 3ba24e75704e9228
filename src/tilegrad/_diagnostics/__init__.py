"""Checks and tunes kernels on the device at hand."""
