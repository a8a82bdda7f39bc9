"""Run-time numbers: their types and their arithmetic."""

from . import scalar  # noqa: F401  (first: it and the modules that give its operators their meaning import each other)
