"""Training a model from start to end, and the run folder that holds the result."""
