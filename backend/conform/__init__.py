"""The instruction suite: every spelling in the table, on the simulator and on a card."""
