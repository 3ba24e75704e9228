"""The graph of whole-tensor operations: its nodes, shape rules, gradients and reference."""
