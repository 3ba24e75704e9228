"""The passes from a frozen graph to kernels. `program` runs them in order."""
