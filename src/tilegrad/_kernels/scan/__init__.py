"""Recurrences along segments of rows."""
