"""Tables: reading their files, and encoding their columns as a model's inputs and labels."""
