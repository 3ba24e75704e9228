"""Tile products on the tensor cores, for attention."""
