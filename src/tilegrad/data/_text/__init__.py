"""Text: reading its files, tokenizing it, and pretrained word vectors."""
