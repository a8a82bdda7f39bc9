"""Running on a card."""
