"""The approximate instructions as ptxas evaluates them on constants: correctly rounded, unlike the GPU's results."""

from __future__ import annotations

from collections.abc import Callable
from decimal import Context, Decimal, localcontext

import numpy as np

from lanewise.sim.numerics import approx, floats
from lanewise.sim.numerics.approx import TINY

_CONTEXT = Context(prec=150)  # each doubling of an angle costs a bit, and the largest needs about 230


def _cos_and_sin(angle: Decimal) -> tuple[Decimal, Decimal]:
    doublings = 100 + int(abs(angle)).bit_length()
    small = angle / 2**doublings
    cos, sin = 1 - small**2 / 2 + small**4 / 24, small - small**3 / 6
    for _ in range(doublings):
        cos, sin = cos * cos - sin * sin, 2 * sin * cos
    return cos, sin


_FUNCTIONS: dict[str, Callable[[Decimal], Decimal]] = {
    "ex2": lambda x: (x * Decimal(2).ln()).exp(),
    "lg2": lambda x: x.ln() / Decimal(2).ln(),
    "rcp": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.sqrt(),
    "sqrt": lambda x: x.sqrt(),
    "sin": lambda x: _cos_and_sin(x)[1],
    "cos": lambda x: _cos_and_sin(x)[0],
}
FOLDED = frozenset(_FUNCTIONS)
_UNSCALE = {"rsqrt": 2.0**12, "sqrt": 2.0**-12}


def _unit(name: str, x: np.ndarray) -> np.ndarray:
    """The bare operation. Where it meets or gives a zero, an infinity or a NaN, ptxas agrees with the GPU."""
    measured = getattr(approx, name)(x, True)
    is_wave = name in ("sin", "cos")
    if not (TINY <= abs(x) < np.inf and (is_wave or TINY <= abs(measured) < np.inf)):
        return measured
    with localcontext(_CONTEXT):
        return np.full(x.shape, float(_FUNCTIONS[name](Decimal(x.item()))), np.float32)


def fold(name: str, x: np.ndarray, ftz: bool) -> np.ndarray:
    """The instruction on an array of one f32, with the scaling that ptxas puts round the unit."""
    if ftz or name in ("sin", "cos"):
        return _unit(name, x)
    if name == "ex2":
        return _unit(name, x * 0.5) ** 2 if x < -126 else _unit(name, x)
    if name == "rcp":
        scale = approx.divisor_scale(x, ftz, full=True)
        return floats.mul(_unit(name, x * scale), scale)
    if not abs(x) < TINY:
        return _unit(name, x)
    y = _unit(name, x * 2**24)
    return (
        floats.add(y, np.full(1, -24, np.float32))
        if name == "lg2"
        else floats.mul(y, np.full(1, _UNSCALE[name], np.float32))
    )
