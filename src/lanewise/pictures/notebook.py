"""Lets a notebook draw a bare Layout, Swizzle, Proof or Diff. Their own parts may not import this one."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from lanewise.specs.errors import LanewiseError

from .model import Picture

# By name, so that registering imports nothing.
_TYPES = {
    "specs.layouts.layout": "Layout",
    "specs.layouts.swizzle": "Swizzle",
    "verify.proof": "Proof",
    "backend.compare": "Difference",
}


def register(show: Callable[[Any], Picture]) -> None:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is None:
        return

    def draw(thing: Any) -> str | None:
        """None leaves the notebook with the text, which says more than a picture when nothing is wrong."""
        if getattr(thing, "verdict", "refuted") != "refuted":
            return None
        try:
            return show(thing)._repr_svg_()
        except LanewiseError:
            return None

    formatter = shell.display_formatter.formatters["image/svg+xml"]
    for module, name in _TYPES.items():
        formatter.for_type_by_name(f"lanewise.{module}", name, draw)
