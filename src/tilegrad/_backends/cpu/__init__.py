"""Any CPU: kernels printed as LLVM IR with explicit vectors, run by a pool of threads."""
