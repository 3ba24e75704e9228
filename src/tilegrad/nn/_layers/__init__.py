"""Layers that do not slide a window: dense, recurrent, normalising and elementwise ones."""
