"""Measuring a model: loss, accuracy, results by class, and plots of them."""
