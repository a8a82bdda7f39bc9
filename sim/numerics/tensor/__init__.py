"""Tensor-core arithmetic."""
