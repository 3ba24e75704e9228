"""From the options of `tilegrad train` to a model, its data and its recipe."""
