"""NVIDIA GPUs: kernels compiled by NVRTC, replayed as a CUDA graph."""
