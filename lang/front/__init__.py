"""The front end: runs a Python function on values that emit PTX, for the thread level and the tile level alike."""
