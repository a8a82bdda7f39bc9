"""Run-time numbers: their types and their arithmetic."""
