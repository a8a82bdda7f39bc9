"""Number formats and arithmetic, bit for bit."""
