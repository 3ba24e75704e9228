"""A model's layers, memory and training step, found without real data."""
