"""Explains one element of a tensor core's result, by following the reference arithmetic through it."""

from __future__ import annotations

import contextlib
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from lanewise.sim import matmul
from lanewise.sim.instructions.tcgen05.multiplication import halved
from lanewise.sim.numerics.conversions import from_f32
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
from .products import Dot, Product
from .threads import ranges
from .values import dtype_of

RuleFor = Callable[[Architecture, str], Arithmetic]


def _numbers(dot: Dot) -> tuple[list[Any], list[Any], Any]:
    """As given, before tf32 drops any bit."""
    a, b, c = (_values(bits, t).tolist() for bits, t in zip((dot.a, dot.b, dot.c), dot.types, strict=True))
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


def explain_product(parts: Sequence[Product], row: int, column: int) -> SumExplanation:
    """For the instruction at a stop."""
    op = parts[0].op
    if len(parts[0].shape) > 2:
        raise UnsupportedError(f"{op.spelling} runs on no tensor core, but as f32 multiplications and additions")
    height, width = parts[0].shape
    row, column = _checked((row, column), (height * len(parts), width))
    part = parts[row // height]
    if not part.is_here:
        raise InputError(f"row {row} belongs to warp {part.warp}, which is not at this instruction; follow that warp")
    dot, title = part.dot(row % height, column), f"D[{row}, {column}] of {op.spelling} on {op.arch}"
    if dot.is_disabled:
        old = dot.c.view(dtype_of(dot.types[2])).flat[0]
        step = Addition("its lane of tensor memory is disabled, so nothing is added", (_start(old.item()),), old.item())
        return SumExplanation(title, old, None, (step,), dot.notes, {})
    if dot.types[2].name not in ("f16", "f32"):
        return _unfused(title, dot, part.multiply, op.logic == "xor")
    found = _fused(title, dot, part.rule_on, op.arch, part.instruction, part.compared)
    if part.element("d") is dot.types[2]:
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


def _start(value: float, kept: float | None = None) -> Addend:
    return Addend(None, None, None, value, value if kept is None else kept)


def _scales(dot: Dot, rule: Arithmetic) -> list[np.ndarray]:
    """A's and B's, with one for each product."""
    return [decode(bits, rule.scale).repeat(len(dot.a) // len(bits)) for bits in dot.scales if rule.scale]


def _exact(dot: Dot, scales: Sequence[np.ndarray] = ()) -> Fraction | None:
    a, b, c = _numbers(dot)
    factors = [a, b, *(scale.tolist() for scale in scales)]
    if not (np.isfinite(factors).all() and math.isfinite(c)):
        return None
    products = (math.prod(map(Fraction, each), start=Fraction(1)) for each in zip(*factors, strict=True))
    return sum(products, Fraction(c) / (1 << dot.halvings))


def _fused(
    title: str,
    dot: Dot,
    rule_for: RuleFor,
    card: Architecture,
    instruction: str,
    compared: Iterable[str] = INSTRUCTION_REQUIRES,
) -> SumExplanation:
    def result(rule: Arithmetic) -> np.generic:
        if dot.scales:
            bits = reference.scaled_dot(dot.a, dot.b, c, dot.scales[0], dot.scales[1], rule)
        else:
            bits = reference.dot(dot.a, dot.b, c, rule)
        return bits.view(dtype_of(rule.accumulator)).flat[0]

    with np.errstate(all="ignore"):
        rule, elsewhere, c = rule_for(card, instruction), {}, halved(dot.c, dot.halvings)
        for other, name in itertools.product(ARCHITECTURES.values(), compared):
            with contextlib.suppress(UnsupportedError):
                elsewhere[other.name, name] = result(rule_for(other, name))
        own, notes = elsewhere.pop((card.name, instruction)), [*dot.notes, *_dropped_bits(dot)]
        if rule.evidence is not Evidence.MEASURED:
            notes.append(f"the rule for {card} is {rule.evidence}, not measured by lanewise")
        steps = list((_scaled_additions if dot.scales else _additions)(replace(dot, c=c), rule))
        if dot.halvings:
            given, left = (float(decode(bits, rule.accumulator)) for bits in (dot.c, c))
            steps.insert(0, Addition(f"scale-input-d divides C by 2^{dot.halvings}", (_start(given),), left))
        return SumExplanation(title, own, _exact(dot, _scales(dot, rule)), tuple(steps), tuple(notes), elsewhere)


def _aligned(ks: list[int], terms: Iterable[Addend], result: float, exponent: int, rule: Arithmetic) -> Addition:
    step = Addition(f"k = {ranges(sorted(ks)) or 'none'}", tuple(terms), result)
    is_zero = not any(term.value for term in step.terms)
    return step if is_zero else replace(step, exponent=exponent, unit=exponent - rule.fraction_bits)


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
        previous = float(result)
        yield _aligned(ks, terms, previous, int(exponent), rule)


def _scaled_additions(dot: Dot, rule: Arithmetic) -> Iterator[Addition]:
    """One fused step. If its terms are groups of products, each of those has a step before it."""
    a, b, c = (reference.values(bits, t) for bits, t in zip((dot.a, dot.b, dot.c), dot.types, strict=True))
    u, v = _scales(dot, rule)
    exponent, kept, carried = reference.aligned(a, b, c, rule, u, v)
    values = a * b * u * v
    terms = list(map(Addend, dot.ks, *(x.tolist() for x in (a, b, values, values, u * v))))
    if rule.group > 1:
        groups, terms = [tuple(terms[k : k + rule.group]) for k in dot.ks[:: rule.group]], []
        for group in groups:
            terms.append(Addend(group[0].k, None, None, sum(term.value for term in group), 0, count=rule.group))
            yield Addition(f"k = {terms[-1].ks}, scaled and added exactly", group, terms[-1].value)
    terms = [replace(term, kept=value) for term, value in zip(terms, kept.tolist(), strict=True)]
    result = float(reference.step(a, b, c, rule, u, v))
    yield _aligned(dot.ks, (_start(float(c), float(carried)), *terms), result, int(exponent), rule)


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

    a, b, c = _numbers(dot)
    products = [x ^ y if xor else x * y for x, y in zip(a, b, strict=True)]
    terms = list(map(Addend, dot.ks, a, b, products, products))
    whole, notes = result(slice(None), dot.c), (*dot.notes, "every architecture gives the same")
    if dtype.kind == "i":
        step = Addition("an exact sum, brought into 32 bits once", (_start(c), *terms), whole.item())
        return SumExplanation(title, whole.flat[0], Fraction(step.total), (step,), notes, {})
    steps, total = [], dot.c.view(dtype)
    for k, term in enumerate(terms):
        start, total = total.item(), result(slice(k, k + 1), total.view(np.uint64))
        steps.append(Addition("a fused multiply-add", (_start(start), term), total.item()))
    return SumExplanation(title, whole.flat[0], _exact(dot), tuple(steps), notes, {})
