"""The operands of the tensor-core instruction at a stop, as whole matrices."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lanewise.sim.instructions.tcgen05.mma import mma as tcgen05_mma
from lanewise.sim.instructions.tensor.narrow_mma import narrow_mma, scaled_mma
from lanewise.sim.origins.follower import UNDEFINED, Follower
from lanewise.sim.origins.marks import opaque
from lanewise.sim.program.steps import Step
from lanewise.specs.errors import InputError, UnsupportedError
from lanewise.specs.fragments import WARPGROUP_WARPS

from .cell_products import CellProduct
from .products import SCALES, Bits, Product
from .session import Visit
from .state import ClusterState
from .values import as_elements, masked
from .warp_products import NarrowProduct, WarpProduct

PRODUCTS = "mma, wmma.mma, wgmma.mma_async or tcgen05.mma"
_GIVEN = ("a", "b", "c", *SCALES)
# For each other matrix, the operand whose type it has.
_READERS: dict[str, tuple[str, Callable[[Product], Bits]]] = {
    "a": ("a", lambda product: product.dense_a()),
    "d": ("d", lambda product: product.result()),
    "stored": ("a", lambda product: product.stored("a")),
    "metadata": ("", lambda product: product.metadata()),
}


def is_product(step: Step) -> bool:
    return step.effects.multiplies or step.form.meaning is tcgen05_mma


def products(state: ClusterState, follower: Follower, arrival: Visit, rank: int, warp: int) -> Sequence[Product]:
    """The warp's product, or those of its warpgroup in the order of their rows."""
    meaning = arrival.step.form.meaning
    if not is_product(arrival.step):
        raise InputError(f"matrices are operands of {PRODUCTS}, not of {arrival.lanes.place}")
    if meaning is tcgen05_mma:
        return [CellProduct(state, follower, arrival, rank, warp)]
    own = (NarrowProduct if meaning in (narrow_mma, scaled_mma) else WarpProduct)(state, arrival, rank, warp)
    if not own.is_here:
        raise InputError(f"not all 32 lanes of warp {warp} execute {arrival.lanes.place}")
    if not own.is_wgmma:
        return [own]
    first = warp - warp % WARPGROUP_WARPS
    if first + WARPGROUP_WARPS > state.shape[1]:
        raise UnsupportedError(f"warp {warp} is in no whole warpgroup")
    return [WarpProduct(state, arrival, rank, other) for other in range(first, first + WARPGROUP_WARPS)]


def _checked(parts: Sequence[Product], operand: Any, names: Sequence[str]) -> str:
    if not isinstance(operand, str) or operand.lower() not in names:
        raise InputError(f"an operand is one of {', '.join(dict.fromkeys(names))}, not {operand!r}")
    if operand.lower() in SCALES and not parts[0].scale:
        raise InputError(f"only an instruction with .block_scale has scales, and this is {parts[0].op.spelling}")
    return operand.lower()


def matrix(parts: Sequence[Product], operand: Any) -> np.ndarray:
    """The rows of a warp that is not yet at the instruction, or is past it, are not known."""
    operand = _checked(parts, operand, (*_GIVEN, *_READERS))
    role, read = _READERS.get(operand, (operand, lambda product: product.stored(operand)))
    here = [part for part in parts if part.is_here]
    pieces = {part: read(part) for part in (here[:1] if role == "b" else here)}
    bits, known = pieces[here[0]]
    if role != "b":
        absent = np.zeros_like(bits), np.zeros_like(known)
        bits, known = map(np.concatenate, zip(*(pieces.get(part, absent) for part in parts), strict=True))
    return masked(as_elements(bits, here[0].element(role)) if role else bits, known)


def _stacked(
    parts: Sequence[Product], operand: Any, read: Callable[[Product, str], np.ndarray], absent: Any
) -> np.ndarray:
    operand = _checked(parts, operand, _GIVEN)
    first = read(next(part for part in parts if part.is_here), operand)
    if operand == "b" or len(parts) == 1:
        return first
    return np.concatenate([read(part, operand) if part.is_here else np.full_like(first, absent) for part in parts])


def marks(parts: Sequence[Product], follower: Follower, operand: Any) -> np.ndarray:
    return _stacked(parts, operand, lambda part, role: part.marks(follower, role), opaque(UNDEFINED))


def holders(parts: Sequence[Product], operand: Any) -> np.ndarray:
    return _stacked(parts, operand, lambda part, role: part.holders(role), -1)
