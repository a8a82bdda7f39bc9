"""Other people's programs, unchanged, with a simulated card in place of a real one."""
