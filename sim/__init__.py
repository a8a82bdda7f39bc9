"""Runs a launch on the CPU."""
