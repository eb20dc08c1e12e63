"""From an ONNX graph to a plan, kernels and packed weights."""
