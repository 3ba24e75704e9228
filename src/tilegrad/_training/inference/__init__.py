"""Using a trained run: predictions, and export to ONNX."""
