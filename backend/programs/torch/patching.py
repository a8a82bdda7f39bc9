"""Replacing a part of torch that is not public."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from lanewise.specs.errors import UnsupportedError


def wraps_attribute(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Decorates a function that gets the original, and then the arguments."""
    if not hasattr(owner, name):
        raise UnsupportedError(f"torch {torch.__version__} has no {owner.__name__}.{name}, which lanewise's card needs")
    original = getattr(owner, name)

    def replace(function: Callable[..., Any]) -> None:
        @functools.wraps(original)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            return function(original, *args, **kwargs)

        setattr(owner, name, replacement)

    return replace
