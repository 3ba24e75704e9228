"""Readers of the ways in which sets of labelled images are stored."""
