"""Using a trained run: predictions, detection, and export to ONNX or C."""
