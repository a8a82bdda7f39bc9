"""A kernel decoded into steps, as plain data."""
