"""Integer terms, and the solver that decides them."""
