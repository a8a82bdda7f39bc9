"""`lw.check` and the observers that it runs."""
