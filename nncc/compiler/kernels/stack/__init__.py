"""Stacks: runs of small layers that one launch computes tile by tile, in shared memory."""
