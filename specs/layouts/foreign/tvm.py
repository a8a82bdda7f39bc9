"""TVM's TileLayout, SwizzleLayout and ComposeLayout, as they are printed or written in TVMScript."""

from __future__ import annotations

import ast
import math
import re
from dataclasses import replace
from typing import Any

from lanewise.specs.errors import InputError
from lanewise.specs.layouts.expressions import parse_expression
from lanewise.specs.layouts.layout import AXES, Layout, Swizzle, Triple
from lanewise.specs.layouts.reading import Reading, Shape, last_name, python_tree

_AXES = {**{name: (name, 1) for name in AXES if name != "tid"}, "tx": ("tid", 1), "wgid": ("warpid", 4)}
_SWIZZLE_FIELDS = ("per_element", "swizzle_len", "atom_len")


def recognises(text: str) -> bool:
    return bool(re.match(r"(\w+\.)*((Tile|Compose|Swizzle)Layout\(|S\[)", text))


def read(text: str, shape: Shape | None) -> Reading:
    tree = python_tree(re.sub(r"\b\w+\.u?int(?:32|64)\((-?\d+)\)", r"\1", text))
    layout = _layout(tree)
    # A swizzle of a plain run of offsets stands for that swizzle over a buffer of any size.
    is_bare = layout == Layout([(layout.size, 1)], swizzle=layout.swizzle)
    if shape and is_bare and _name(tree) in ("ComposeLayout", "SwizzleLayout") and math.prod(shape) % layout.size == 0:
        layout = replace(layout, shard=(Triple(math.prod(shape), 1),))
    return Reading(layout, tuple(triple.extent for triple in layout.shard))


def _name(node: ast.expr) -> str:
    return last_name(node.func) if isinstance(node, ast.Call) else ""


def _arguments(call: ast.expr, names: tuple[str, ...], required: int) -> dict[str, ast.expr]:
    assert isinstance(call, ast.Call)
    given = dict(zip(names, call.args, strict=False)) | {keyword.arg or "": keyword.value for keyword in call.keywords}
    if len(given) < len(call.args) + len(call.keywords) or not set(names[:required]) <= set(given) <= set(names):
        raise InputError(f"{_name(call)} takes {', '.join(names)}")
    return given


def _layout(node: ast.expr) -> Layout:
    if _name(node) == "TileLayout":
        return _tile(_arguments(node, ("spec",), 1)["spec"])
    if _name(node) == "SwizzleLayout":
        given = _arguments(node, (*_SWIZZLE_FIELDS, "swizzle_inner"), 3)
        swizzle = _swizzle(given)
        return Layout([(1 << swizzle.base + swizzle.bits + abs(swizzle.shift), 1)], swizzle=swizzle)
    if _name(node) != "ComposeLayout":
        return _tile(node)
    if isinstance(node, ast.Call) and len(node.args) == 2 and _name(node.args[0]) == "SwizzleLayout":
        given = _arguments(node, ("swizzle", "tile_layout"), 2)
        outer = _layout(given["swizzle"]).swizzle
    else:
        given = _arguments(node, (*_SWIZZLE_FIELDS, "tile_layout", "swizzle_inner"), 4)
        outer = _swizzle(given)
    tile = _layout(given["tile_layout"])
    if tile.swizzle or set(tile.axes) - {"m"}:
        raise InputError("a ComposeLayout swizzles a TileLayout of memory")
    return replace(tile, swizzle=outer)


def _swizzle(given: dict[str, ast.expr]) -> Swizzle:
    base, bits, shift = (_integer(given[name]) for name in _SWIZZLE_FIELDS)
    inner = given.get("swizzle_inner", ast.Constant(True))
    if not isinstance(inner, ast.Constant) or not isinstance(inner.value, int) or shift < 0:
        raise InputError("swizzle_inner is True or False, and atom_len is not negative")
    return Swizzle(bits, base, shift if inner.value else -shift)


def _integer(node: ast.expr) -> int:
    if not isinstance(value := parse_expression(ast.unparse(node)), int):
        raise InputError(f"a number is needed, not {value}")
    return value


def _summands(node: ast.expr) -> list[ast.expr]:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
        return [*_summands(node.left), *_summands(node.right)]
    return [node]


def _tile(spec: ast.expr) -> Layout:
    triples: dict[str, list[Triple]] = {}
    offset: dict[str, Any] = {}
    for part in _summands(spec):
        if isinstance(part, ast.Subscript) and (kind := last_name(part.value)) in ("S", "R") and kind not in triples:
            triples[kind] = _triples(part.slice)
        else:
            value, axis = _amount(part)
            offset[axis] = offset[axis] + value if axis in offset else value
    if "S" not in triples:
        raise InputError("a TileLayout starts with S[extents : strides]")
    return Layout(triples["S"], triples.get("R", ()), offset)


def _triples(node: ast.expr) -> list[Triple]:
    def listed(items: ast.expr) -> list[ast.expr]:
        return items.elts if isinstance(items, ast.Tuple | ast.List) else [items]

    if not isinstance(node, ast.Slice):
        return list(Layout.strided([_integer(extent) for extent in listed(node)]).shard)
    if not (node.lower and node.upper) or node.step or len(listed(node.lower)) != len(listed(node.upper)):
        raise InputError("its extents and its strides do not pair up")
    pairs = zip(listed(node.lower), listed(node.upper), strict=True)
    return [Triple(_integer(extent), *_amount(stride)) for extent, stride in pairs]


def _amount(node: ast.expr) -> tuple[Any, str]:
    name = "m"
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.MatMult):
        name, node = last_name(node.right), node.left
    if name not in _AXES:
        raise InputError(f"TVM's axis {name} is not read; those that are: {', '.join(_AXES)}")
    axis, scale = _AXES[name]
    value = parse_expression(ast.unparse(node))
    return value if scale == 1 else value * scale, axis
