"""Random programs, on the simulator and on a card."""
