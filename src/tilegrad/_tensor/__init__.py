"""The Tensor class and the functions that make tensors."""
