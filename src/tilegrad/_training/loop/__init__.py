"""The training loop, and the trainers that make its updates."""
