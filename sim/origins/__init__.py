"""Follows a launch's data: which input element each byte of each register and of memory holds."""
