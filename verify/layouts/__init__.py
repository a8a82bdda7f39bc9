"""Proofs about layouts."""
