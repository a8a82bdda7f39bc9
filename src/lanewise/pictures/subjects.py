"""Tells what `show` was given, and hands it to the module that draws it."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lanewise.specs.errors import InputError, InputTypeError
from lanewise.specs.layouts.layout import Layout, Swizzle
from lanewise.specs.layouts.notation import parse_layout
from lanewise.specs.layouts.text import is_foreign
from lanewise.specs.types import ElementType, element_type

from .banks import swizzled_tile, tile_picture
from .layouts import as_matrix, layout_picture
from .model import Picture

Options = dict[str, Any]  # those that were given
_SWIZZLE = re.compile(r"(Swizzle|Sw|S)\s*<[^<>]*>")
_INSTRUCTION = re.compile(r"[A-Za-z_]\w*(\.|$)")


def draw(thing: Any, options: Options) -> Picture:
    if isinstance(thing, str):
        thing = thing.lstrip("\ufeff").strip()
    if isinstance(thing, os.PathLike) or (isinstance(thing, str) and thing.lower().endswith(".zip")):
        from lanewise.ptx.launches.launch import Launch

        return _launch(Launch.load(thing), options)
    if isinstance(thing, str) and is_foreign(thing):
        return _layout(thing, options)
    if isinstance(thing, str) and _SWIZZLE.fullmatch(thing):
        return _swizzle(parse_layout(f"{thing} o 1:1")[0].swizzle or Swizzle.mode(0, 2), options)
    if isinstance(thing, str) and (_INSTRUCTION.match(thing) or ":" not in thing):
        from .fragments import instruction_picture
        from .tensor_memory import tensor_memory_picture

        _only(options, "an instruction", "")
        return (tensor_memory_picture if thing.lower().startswith("tcgen05") else instruction_picture)(thing)
    if isinstance(thing, Swizzle):
        return _swizzle(thing, options)
    if isinstance(thing, str | Layout):
        return _layout(thing, options)
    return _result(thing, options)


def _only(options: Options, subject: str, allowed: str) -> None:
    if strays := [name for name in options if name not in allowed.split()]:
        raise InputError(f"{strays[0]} does not apply to {subject}")


def _element(options: Options) -> ElementType:
    element = element_type(options.get("dtype", "f16"))
    if not element.size:
        raise InputError(f"{element} is narrower than a byte; count the layout in bytes, and give u8")
    return element


def _swizzle(swizzle: Swizzle, options: Options) -> Picture:
    _only(options, "a swizzle", "shape banks dtype vector")
    shape, element = options.get("shape"), _element(options)
    if shape is not None:
        if not isinstance(shape, Sequence) or not shape or not all(isinstance(n, int | np.integer) for n in shape):
            raise InputTypeError(f"a shape is a sequence of positive integers, not {shape!r}")
        shape = tuple(map(int, shape))
    return tile_picture(*swizzled_tile(swizzle, element, shape), element, options.get("vector"))


def _layout(thing: Any, options: Options) -> Picture:
    from lanewise.verify.layouts.reading import element_of, read_one

    _only(options, "a layout", "shape banks dtype vector")
    reading = read_one(thing, options.get("shape"))
    shape = (reading.shape or (1,)) if "shape" in options or reading.is_shaped else as_matrix(reading.shape)
    if options.keys() - {"shape"}:
        element = _element({"dtype": element_of(options.get("dtype"), reading)})
        return tile_picture(reading.layout, shape, element, options.get("vector"), reading.notes)
    return layout_picture(reading.layout, shape, reading.notes)


def _launch(launch: Any, options: Options) -> Picture:
    if "banks" in options:
        from .traffic import traffic_picture

        _only(options, "a launch's banks", "banks arch")
        return traffic_picture(launch, options.get("arch", "sm_90"))
    from lanewise.backend.diff.run import diff

    from .diffs import diff_picture

    _only(options, "a launch", "against arch")
    return diff_picture(diff(launch, options.get("arch"), options.get("against", "recorded"), search=False))


def _result(thing: Any, options: Options) -> Picture:
    from lanewise.backend.compare import Difference, compare
    from lanewise.lang.dispatch import Attempt, Explanation
    from lanewise.lang.dispatch.prove import proofs_of
    from lanewise.ptx.launches.launch import Launch
    from lanewise.ptx.launches.tensor_map import TensorMap
    from lanewise.sim.debug import Debugger
    from lanewise.verify.proof import Proof

    from .diffs import diff_picture

    if isinstance(thing, TensorMap):
        return _layout(thing, options)
    if isinstance(thing, Launch):
        return _launch(thing, options)
    if isinstance(thing, Proof | Attempt | Explanation):
        from .proofs import proof_picture

        _only(options, "a proof", "warp")
        thing = proofs_of(thing)[0] if isinstance(thing, Explanation) else thing
        return proof_picture(thing.proof if isinstance(thing, Attempt) else thing, options.get("warp"))
    if isinstance(thing, Debugger):
        from .operands import operands_picture

        _only(options, "a debugger", "")
        return operands_picture(thing)
    if isinstance(thing, Difference):
        _only(options, "a diff", "")
        return diff_picture(thing)
    if "against" not in options:
        raise InputTypeError(
            "show takes an instruction, a layout, a swizzle, a proof, a diff, a launch, a debugger, or an array with "
            f"against=, not a {type(thing).__name__}"
        )
    _only(options, "an array", "against")
    actual, expected = (side if isinstance(side, Mapping) else {"array": side} for side in (thing, options["against"]))
    return diff_picture(compare(actual, expected))
