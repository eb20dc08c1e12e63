"""Writes a compiled model out as a CUDA C project."""
