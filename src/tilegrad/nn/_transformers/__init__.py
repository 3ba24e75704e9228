"""Multi-head attention and transformers, written with tensor methods alone."""
