"""A simulated card that outlives a launch."""
