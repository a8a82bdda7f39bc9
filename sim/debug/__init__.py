"""Stepping through a launch, tracing it, and explaining a tensor core's sums."""

from .debugger import Debugger, debug
from .sums import explain_mma

__all__ = ["Debugger", "debug", "explain_mma"]
