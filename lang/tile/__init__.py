"""The tile level: operations on whole tiles, lowered to the thread level's scalars, buffers and copies."""
