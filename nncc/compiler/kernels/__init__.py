"""Kernel selection: each module turns a stage into the work of one template in runtime_c/."""
