"""Proofs about layouts, copies and the addresses in PTX."""
