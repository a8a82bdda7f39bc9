"""Triton's kernels as launches."""
