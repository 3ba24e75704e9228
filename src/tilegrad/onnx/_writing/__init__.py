"""From a traced graph to an ONNX one."""
