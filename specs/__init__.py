"""What the hardware does, stated once."""
