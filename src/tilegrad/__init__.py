"""Train neural networks on any CPU, OpenCL GPU or CUDA GPU."""
