"""What the table of operations points to: choices of kernels, layouts, and their launches."""
