"""Triton's layouts as text: TTGIR's types and attributes, Gluon's reprs, and a printed LinearLayout."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lanewise.specs.errors import InputError
from lanewise.specs.layouts.reading import NeedsShape, Reading, Shape, by, last_name, python_tree

from .triton_encodings import Encoding, layout_of

MAX_NESTING = 8

_GLUON = {
    "BlockedLayout": "blocked",
    "SliceLayout": "slice",
    "DistributedLinearLayout": "linear",
    "DotOperandLayout": "dot_op",
    "NVMMADistributedLayout": "nvidia_mma",
    "NVMMASharedLayout": "nvmma_shared",
    "SwizzledSharedLayout": "swizzled_shared",
    "PaddedSharedLayout": "padded_shared",
    "SharedLinearLayout": "shared_linear",
}
# Gluon's names of fields, where they are not TTGIR's with underscores.
_FIELDS = {
    "regbases": "register",
    "lanebases": "lane",
    "warpbases": "warp",
    "blockbases": "block",
    "offsetbases": "offset",
    "operandindex": "opidx",
    "swizzlebytewidth": "swizzlingbytewidth",
    "intervalpaddingpairs": "padding",
}
_ALIAS = re.compile(r"#(\w+)\s*=\s*(#\w+\.\w+)")
_TYPE = re.compile(
    r"(?:tensor|!\w+\.memdesc)<(?P<shape>(?:\d{1,12}x)+)(?P<element>!tt\.ptr<[^<>]*>|\w+)\s*,\s*(?P<rest>.*)>", re.S
)
_ONE_TYPE = "after the aliases, give one type with nothing around it, and not a whole operation"
_BASIS = re.compile(r"(\w+)=(\d{1,12}) -> \(([\d, ]*)\)")


def recognises(text: str) -> bool:
    is_gluon = text.partition("(")[0].rpartition(".")[2] in _GLUON
    return is_gluon or "where out dims are" in text or bool(re.match(r"#\w|tensor<\d+x|!\w+\.memdesc<", text))


def read(text: str, shape: Shape | None) -> Reading:
    bits = None
    if "where out dims are" in text:
        encoding = _linear_layout(text)
    elif "#" not in text:
        encoding = _encoding(python_tree(text), {})
    else:
        aliases, text = _aliases(text)
        if not (typed := _TYPE.fullmatch(text)) and _TYPE.search(text):
            raise InputError(_ONE_TYPE)
        if typed:
            own = tuple(map(int, typed["shape"].split("x")[:-1]))
            if shape not in (None, own):
                raise InputError(f"it is {by(own)}, and the shape given is {by(shape or ())}")
            text, rest = _attribute(typed["rest"])
            _check_rest(own, rest)
            shape, bits = own, _bits(typed["element"])
        encoding = _encoding(_tree(text), aliases)
    shape = shape or encoding.own_shape()
    if shape is None:
        raise NeedsShape("an encoding needs a shape: give the whole type, as in tensor<64x32xf16, #mma>, or a shape")
    reading = layout_of(encoding, shape)
    if bits and reading.bits not in (None, bits):
        raise InputError(f"its elements have {bits} bits, and its encoding is for {reading.bits}")
    return replace(reading, bits=reading.bits or bits)


def _attribute(text: str) -> tuple[str, str]:
    """The attribute or alias at the start of the text, and what follows."""
    name = re.match(r"#[\w.]+", text)
    if name is None:
        raise InputError(f"an encoding starts with #, as {text[:20]!r} does not")
    end, depth = name.end(), 0
    while end < len(text) and (depth or (end == name.end() and text[end] == "<")):
        depth += (text[end] == "<") - (text[end] == ">")
        end += 1
    return text[:end], text[end:].strip()


def _aliases(text: str) -> tuple[dict[str, str], str]:
    """The definitions at the top, and what is asked about: whatever follows them, or else the last encoding."""
    aliases, text = {}, re.sub(r"^\s*#loc\d* = .*$", "", text, flags=re.M).strip()
    while defined := _ALIAS.match(text):
        aliases[defined[1]], text = _attribute(text[defined.start(2) :])
    encodings = [attribute for attribute in aliases.values() if "<" in attribute]
    return aliases, text or "".join(encodings[-1:])


def _check_rest(shape: Shape, rest: str) -> None:
    """A memdesc ends with its memory space, and if it is a view of a larger one, with that one's shape."""
    if not re.fullmatch(r"(,\s*[#\w.]+\s*)*", rest):
        raise InputError(_ONE_TYPE)
    if allocated := re.search(r",\s*(\d{1,12}(?:x\d{1,12})*)$", rest):
        whole = tuple(map(int, allocated[1].split("x")))
        if whole[-len(shape) :] != shape:
            raise InputError(f"it is a slice of {by(whole)} and does not say where; give the type of the whole")


def _bits(element: str) -> int | None:
    width = re.match(r"[a-z]+(\d{1,3})", element)
    return 64 if element.startswith("!") else max(int(width[1]), 8) if width else None


def _tree(attribute: str) -> ast.expr:
    """With other brackets, an attribute is a Python call like Gluon's."""
    text = re.sub(r"<\s*(\[[\d:+, ]*\])", lambda pairs: f"<padding={_padding(pairs[1])},", attribute)
    text = re.sub(r"#\w+\.(\w+)<", r"\1(", text).replace(">", ")")
    return python_tree(re.sub(r"[{}#]", "", text))


def _padding(text: str) -> str:
    return re.sub(r"(\d+):\+(\d+)", r"[\1, \2]", text)


def _encoding(node: ast.expr, aliases: Mapping[str, str], depth: int = 0) -> Encoding:
    if depth > MAX_NESTING:
        raise InputError(f"encodings nest at most {MAX_NESTING} deep")
    if isinstance(node, ast.Name):
        if node.id not in aliases:
            raise InputError(f"#{node.id} is not defined; put its line `#{node.id} = ...` first")
        return _encoding(_tree(aliases[node.id]), aliases, depth + 1)
    if not isinstance(node, ast.Call) or node.args:
        raise InputError("an encoding is written as Triton prints it, with the name of each field")
    fields: dict[str, Any] = {}
    for keyword in node.keywords:
        name = (keyword.arg or "").replace("_", "").lower()
        value = _encoding(keyword.value, aliases, depth + 1) if name == "parent" else _value(keyword.value)
        fields[_FIELDS.get(name, name)] = value
    if isinstance(version := fields.pop("version", None), list) and len(version) == 2:
        fields["versionmajor"], fields["versionminor"] = version
    return Encoding(_GLUON.get(last_name(node.func), last_name(node.func)), fields)


def _value(node: ast.expr) -> Any:
    match node:
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [_value(item) for item in items]
        case ast.Constant(value=int() as value):
            return value
        case ast.Name(id="true" | "false" as word):
            return word == "true"
    raise InputError(f"`{ast.unparse(node)}` is not a number or a list of numbers")


def _linear_layout(text: str) -> Encoding:
    listed, _, dimensions = text.partition("where out dims are")
    sizes = re.findall(r"(\w+) \(size (\d{1,12})\)", dimensions)
    order = sorted(range(len(sizes)), key=lambda position: sizes[position][0])
    if not sizes or [sizes[position][0] for position in order] != [f"dim{i}" for i in range(len(sizes))]:
        raise InputError("the out dims of a linear layout must be a tensor's: dim0, dim1 and so on")
    fields: dict[str, Any] = {"shape": [int(sizes[position][1]) for position in order]}
    if stray := re.sub(r"\w+ is a size 1 dimension|[\s-]", "", _BASIS.sub("", listed)):
        raise InputError(f"cannot read {stray[:40]!r} as a basis, such as `lane=4 -> (1, 0)`")
    for name, value, image in _BASIS.findall(listed):
        bases, coordinates = fields.setdefault(name, []), re.findall(r"\d{1,12}", image)
        if name == "shape" or int(value) != 1 << len(bases) or len(coordinates) != len(sizes):
            raise InputError(f"{name}={value} is out of order, or does not have {len(sizes)} coordinates")
        bases.append([int(coordinates[position]) for position in order])
    return Encoding("shared_linear" if "offset" in listed else "linear", fields)
