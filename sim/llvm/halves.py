"""The CPU's own conversions between f16 bits and float32. They round to nearest, and their NaNs are arbitrary."""

from __future__ import annotations

import numpy as np

from .operations import numeric
from .values import Value


def _half_type(a: Value) -> str:
    return a.type.replace("i16", "half").replace("float", "half")


def widened(bits: Value) -> Value:
    half = bits.code.compute(f"bitcast {bits} to {_half_type(bits)}", np.float16, bits.width)
    single = bits.type.replace("i16", "float")
    return bits.code.compute(f"fpext {_half_type(bits)} {half.name} to {single}", np.float32, bits.width)


def narrowed(a: Value) -> Value:
    half = a.code.compute(f"fptrunc {numeric(a)} to {_half_type(a)}", np.float16, a.width)
    return a.code.compute(f"bitcast {_half_type(a)} {half.name} to {a.type.replace('float', 'i16')}", "u2", a.width)
