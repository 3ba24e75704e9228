"""Graphs, compiled and run on every device, against the float64 reference."""
