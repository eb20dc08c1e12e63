"""nncc compiles ONNX models into readable, self-contained CUDA C projects."""
