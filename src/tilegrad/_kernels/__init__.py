"""Kernels that are written once for every device."""
