"""Explains one element of a tensor core's result, by following the reference arithmetic through it."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from lanewise.sim import matmul
from lanewise.sim.instructions.tensor.matrices import is_fused, product_of
from lanewise.sim.isa.table import Op
from lanewise.sim.numerics.conversions import from_f32, to_f32
from lanewise.sim.numerics.formats import decode
from lanewise.sim.numerics.tensor import reference
from lanewise.sim.numerics.tensor.products import Product as Multiply
from lanewise.specs.architectures import ARCHITECTURES, Architecture, architecture
from lanewise.specs.arithmetic import INSTRUCTION_REQUIRES, Arithmetic, arithmetic
from lanewise.specs.errors import InputError, InputTypeError, UnsupportedError
from lanewise.specs.evidence import Evidence
from lanewise.specs.host import in_default_mode
from lanewise.specs.types import TYPES, ElementType

from .explanation import Addend, Addition, SumExplanation
from .operands import Product
from .threads import ranges
from .values import dtype_of

RuleFor = Callable[[Architecture, str], Arithmetic]


@dataclass(frozen=True)
class Dot:
    """The raw bits of a row of A, a column of B and an element of C."""

    a: np.ndarray
    b: np.ndarray
    c: np.ndarray
    types: tuple[ElementType, ElementType, ElementType]
    ks: list[int]  # the k of each product, which a sparse instruction skips along

    def numbers(self) -> tuple[list[Any], list[Any], Any]:
        """As given, before tf32 drops any bit."""
        a, b, c = (_values(bits, t).tolist() for bits, t in zip((self.a, self.b, self.c), self.types, strict=True))
        return a, b, c


def _values(bits: np.ndarray, element: ElementType) -> np.ndarray:
    with np.errstate(all="ignore"):
        return decode(bits, element) if element.kind == "float" else bits.view(dtype_of(element)).astype(np.int64)


@in_default_mode
def explain_mma(
    a: Any, b: Any, c: Any, index: tuple[int, ...], arch: str = "sm_80", instruction: str = "mma"
) -> SumExplanation:
    """How `mma(a, b, c, arch, instruction)[index]` is summed. Print it, or read its `steps`."""
    a, b, c = (matmul.as_matrices(array, name) for array, name in ((a, "a"), (b, "b"), (c, "c")))
    card = architecture(arch)
    multiply = matmul.product_for(a.dtype, b.dtype, c.dtype, card, instruction)
    shape = matmul.result_shape(a.shape, b.shape, c.shape)
    *batch, row, column = place = _checked(index, shape)
    lines = (
        np.broadcast_to(a, (*shape[:-2], *a.shape[-2:]))[(*batch, row)],
        np.broadcast_to(b, (*shape[:-2], *b.shape[-2:]))[tuple(batch)][:, column],
        np.broadcast_to(c, shape)[place],
    )
    x, y, z = (np.array(line).view(f"u{line.itemsize}") for line in lines)
    accumulator = next(TYPES[name] for name in ("f16", "f32", "f64", "s32") if TYPES[name].dtype == c.dtype)
    types = matmul.operand_type(a.dtype, "a"), matmul.operand_type(b.dtype, "b"), accumulator
    dot = Dot(x, y, z, types, list(range(len(x))))
    if not len(x):
        raise InputError("K is 0, so there is no sum to explain")
    title = f"D{list(place)} of {instruction} on {card}"
    if accumulator.name in ("f16", "f32"):
        return _fused(title, dot, lambda card, instruction: arithmetic(card, instruction, *types), card, instruction)
    return _unfused(title, dot, multiply)


def explain_product(parts: list[Product], row: int, column: int) -> SumExplanation:
    """For the instruction that a warp, or the warps of a warpgroup, stand at."""
    op = parts[0].op
    if op.form is None:
        raise UnsupportedError(f"{op.spelling} runs on no tensor core, but as f32 multiplications and additions")
    height, width = parts[0].fragment("d").shape
    row, column = _checked((row, column), (height * len(parts), width))
    part = parts[row // height]
    if not part.is_here:
        raise InputError(f"row {row} belongs to warp {part.warp}, which is not at this instruction; follow that warp")
    dot, notes = _dot_of(part, row % height, column)
    title = f"D[{row}, {column}] of {op.spelling} on {op.arch}"
    if not is_fused(op):
        return _unfused(title, dot, product_of(op), op.logic == "xor")
    found = _fused(title, dot, partial(_rule_like, op), op.arch, "wgmma" if part.is_wgmma else "mma")
    found = replace(found, notes=(*notes, *found.notes))
    if op.dtype is op.accumulator:
        return found

    def narrowed(value: np.generic) -> np.generic:
        with np.errstate(all="ignore"):
            return from_f32(np.array([value]), op.dtype).view(op.dtype.dtype)[0]

    result = narrowed(found.result)
    last = Addition(f"a conversion to {op.dtype}", (_start(found.result.item()),), result.item())
    elsewhere = {key: narrowed(value) for key, value in found.elsewhere.items()}
    return replace(found, result=result, steps=(*found.steps, last), elsewhere=elsewhere)


def _checked(index: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    try:
        place = tuple(map(operator.index, index))
    except TypeError:
        raise InputTypeError(f"an element of D is named by {len(shape)} integers, not by {index!r}") from None
    if len(place) != len(shape) or not all(-extent <= i < extent for i, extent in zip(place, shape, strict=True)):
        raise InputError(f"D has shape {shape}, and no element {place}")
    return tuple(i % extent for i, extent in zip(place, shape, strict=True))


def _dot_of(part: Product, row: int, column: int) -> tuple[Dot, list[str]]:
    op, ks, notes = part.op, part.kept()[row], []
    picked = []
    for operand, at in (("a", row), ("b", (ks, column)), ("c", (row, column))):
        bits, known = part.stored(operand)
        picked.append(np.array(bits[at]))
        if not known[at].all():
            notes.append(f"some of {operand.upper()} here was never written; a GPU would have other values than these")
    a, b, c = picked
    if part.operands.get("scale_a") != part.operands.get("scale_b"):
        a = a ^ a.dtype.type(1 << op.atype.bits - 1)
        notes.append("the instruction negates its products, which is shown as the sign of a")
    if part.element("c") is not op.accumulator:
        with np.errstate(all="ignore"):
            c = to_f32(c.reshape(1), op.ctype).view(np.uint32).reshape(())
    return Dot(a, b, c, (op.atype, op.btype, op.accumulator), ks.tolist()), notes


def _rule_like(op: Op, card: Architecture, instruction: str) -> Arithmetic:
    """The rule of an instruction with the same types and K."""
    card.require(op.form.requires, op.spelling)
    rule = arithmetic(card, instruction, op.atype, op.btype, op.accumulator, op.form.sparse)
    if instruction == "wgmma" and op.form.a.shape[1] * op.atype.bits < 256:
        raise UnsupportedError("wgmma has only the widest K")
    return rule.for_k(op.form.a.shape[1])


def _start(value: float, kept: float | None = None) -> Addend:
    return Addend(None, None, None, value, value if kept is None else kept)


def _exact(dot: Dot) -> Fraction | None:
    a, b, c = dot.numbers()
    if not np.isfinite([*a, *b, c]).all():
        return None
    return sum((Fraction(x) * Fraction(y) for x, y in zip(a, b, strict=True)), Fraction(c))


def _fused(title: str, dot: Dot, rule_for: RuleFor, card: Architecture, instruction: str) -> SumExplanation:
    def result(rule: Arithmetic) -> np.generic:
        return reference.dot(dot.a, dot.b, dot.c, rule).view(dtype_of(rule.accumulator)).flat[0]

    rule, elsewhere = rule_for(card, instruction), {}
    for other in ARCHITECTURES.values():
        for name in INSTRUCTION_REQUIRES:
            with contextlib.suppress(UnsupportedError):
                elsewhere[other.name, name] = result(rule_for(other, name))
    own = elsewhere.pop((card.name, instruction))
    notes = (
        []
        if rule.evidence is Evidence.MEASURED
        else [f"the rule for {card} is {rule.evidence}, not measured by lanewise"]
    )
    with np.errstate(all="ignore"):
        steps = tuple(_additions(dot, rule))
        return SumExplanation(title, own, _exact(dot), steps, (*_dropped_bits(dot), *notes), elsewhere)


def _additions(dot: Dot, rule: Arithmetic) -> Iterator[Addition]:
    a, b, c = (reference.values(bits, t) for bits, t in zip((dot.a, dot.b, dot.c), dot.types, strict=True))
    previous = 0.0
    for positions, start, result in reference.chain(a, b, c, rule):
        if positions is None:
            yield Addition(
                f"an ordinary {rule.accumulator} add", (_start(float(start)), _start(previous)), float(result)
            )
            continue
        x, y, ks = a[positions], b[positions], [dot.ks[position] for position in positions]
        exponent, products, carried = reference.aligned(x, y, start, rule)
        terms = (_start(float(start), float(carried)), *map(Addend, ks, *(v.tolist() for v in (x, y, x * y, products))))
        previous, title = float(result), f"k = {ranges(sorted(ks)) or 'none'}"
        if any(term.value for term in terms):
            yield Addition(title, terms, previous, int(exponent), int(exponent) - rule.fraction_bits)
        else:
            yield Addition(title, terms, previous)


def _dropped_bits(dot: Dot) -> Iterator[str]:
    for name, bits, element in zip("ab", (dot.a, dot.b), dot.types, strict=False):
        given, read = decode(bits, element), reference.values(bits, element)
        changed = np.flatnonzero((given != read) & ~(np.isnan(given) & np.isnan(read)))
        if changed.size:
            first, spare = changed[0], TYPES["f32"].fraction_bits - element.fraction_bits
            ks = ranges(sorted(dot.ks[i] for i in changed))
            example = f"{given[first]} counts as {read[first]}" + ", and so on" * (changed.size > 1)
            yield f"{element} dropped the low {spare} bits of {name} at k = {ks}: {example}"


def _unfused(title: str, dot: Dot, multiply: Multiply, xor: bool = False) -> SumExplanation:
    """Integers and f64, which are alike on every architecture."""
    dtype = dtype_of(dot.types[2])

    def result(part: slice, c: np.ndarray) -> np.ndarray:
        return multiply(dot.a[None, None, part], dot.b[None, part, None], c.reshape(1, 1, 1)).view(dtype).reshape(())

    a, b, c = dot.numbers()
    products = [x ^ y if xor else x * y for x, y in zip(a, b, strict=True)]
    terms = list(map(Addend, dot.ks, a, b, products, products))
    whole, notes = result(slice(None), dot.c), ("every architecture gives the same",)
    if dtype.kind == "i":
        step = Addition("an exact sum, brought into 32 bits once", (_start(c), *terms), whole.item())
        return SumExplanation(title, whole.flat[0], Fraction(step.total), (step,), notes, {})
    steps, total = [], dot.c.view(dtype)
    for k, term in enumerate(terms):
        start, total = total.item(), result(slice(k, k + 1), total.view(np.uint64))
        steps.append(Addition("a fused multiply-add", (_start(start), term), total.item()))
    return SumExplanation(title, whole.flat[0], _exact(dot), tuple(steps), notes, {})
