"""Loss functions and their modules. Losses are computed and returned in float32 at least."""
