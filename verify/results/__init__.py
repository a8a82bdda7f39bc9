"""Proves what a kernel computes, for all inputs at one shape. docs/results.md has the argument."""
