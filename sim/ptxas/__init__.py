"""The rewrites by ptxas that change bits."""
