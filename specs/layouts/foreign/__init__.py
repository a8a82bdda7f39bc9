"""Layouts as other compilers print them. Each module has `recognises(text)` and `read(text, shape)`."""
