"""Size buckets: graphs that differ only in their sizes share one padded program.

`families` finds which sizes keep changing, and chooses capacities for them. `padding` rebuilds a
graph at those capacities, with the true sizes as an input, by the `rules` for each operation.
"""
