"""Matrix products: the problem, the epilogue, and the portable GPU main loop."""
