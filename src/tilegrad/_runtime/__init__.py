"""Records operations on a tape, and runs each tape as a cached program."""
