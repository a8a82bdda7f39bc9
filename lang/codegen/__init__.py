"""Builds a PTX function."""
