"""The algebra of layouts, and their notation."""
