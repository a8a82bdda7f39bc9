"""One module for each family of instructions; `sim.table` imports them all."""
