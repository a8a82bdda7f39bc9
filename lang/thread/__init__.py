"""The thread level: a Python function as the program of one thread."""
