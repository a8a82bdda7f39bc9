"""`lw.diff`: whether two runs differ, and at which instruction."""
