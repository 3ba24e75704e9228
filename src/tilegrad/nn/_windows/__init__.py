"""Layers over images and sequences: convolution, pooling, padding and resizing."""
