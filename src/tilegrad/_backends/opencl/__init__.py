"""Any OpenCL 1.2 device, through portable source: no doubles, halves, subgroups or atomics."""
