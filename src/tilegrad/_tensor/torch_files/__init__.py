"""Reads the files of `torch.save`, without PyTorch and without running anything in them."""
