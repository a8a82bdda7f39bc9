"""What a layout's text says, and what the readers of each compiler's text share."""

from __future__ import annotations

import ast
from dataclasses import dataclass

from lanewise.specs.errors import InputError

from .layout import Layout

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Reading:
    layout: Layout
    shape: Shape
    is_shaped: bool = False  # the text means this shape, and not any with as many elements
    bits: int | None = None  # of an element, if the text says
    on_address: bool = False  # the swizzle acts on the address, as the hardware's does, and not on the offset
    notes: tuple[str, ...] = ()
    is_cute: bool = False  # the text is surely CuTe's, in which a single index runs down the first mode


class NeedsShape(InputError):
    """The text is a pattern, which becomes a layout once the tile's shape is known."""


class Unheld(InputError):
    """The text says what each thread holds, and leaves some element with no holder."""


def python_tree(text: str) -> ast.expr:
    try:
        return ast.parse(" ".join(text.split()), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise InputError("its brackets or commas are not as they are printed") from None


def last_name(node: ast.expr) -> str:
    """`TileLayout` for `T.TileLayout`."""
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def by(shape: Shape) -> str:
    return " × ".join(map(str, shape))
