"""The operations behind tensors' methods, as pure functions on nodes."""
