"""Darknet's layers, each made from one [section] of a cfg."""
