"""Proofs about the code of a copy."""
