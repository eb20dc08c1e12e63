"""The rows of the benchmark that are ONNX graphs, with the shapes of real networks."""
