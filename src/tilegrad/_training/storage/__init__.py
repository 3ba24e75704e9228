"""Run folders: saved models, checkpoints and reports."""
