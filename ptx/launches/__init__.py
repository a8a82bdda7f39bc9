"""A launch, its arguments and its file."""
