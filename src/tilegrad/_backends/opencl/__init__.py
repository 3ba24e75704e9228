"""Any OpenCL 1.2 device, through portable source: no doubles, halves, subgroups or atomics."""

import os

# Binaries are in our cache. PyOpenCL's own raises errors if it is read-only, full or damaged.
os.environ.setdefault("PYOPENCL_NO_CACHE", "1")
