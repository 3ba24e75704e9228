"""The passes over finished kernels: when each is launched, and where its buffers lie."""
