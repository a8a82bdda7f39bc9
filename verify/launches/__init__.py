"""Proofs about the addresses in any PTX."""
