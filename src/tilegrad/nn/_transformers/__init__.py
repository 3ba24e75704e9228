"""Multi-head attention, transformers and their norm, written with tensor methods alone."""
