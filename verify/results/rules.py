"""What arithmetic instructions mean over the reals. One that has no rule here is not followed.

A rule is given an execution and returns the marks of its results, or None for a spelling that it does not follow.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.instructions import approximate, bits, compare, convert, floating, integer, narrow_convert, warp
from lanewise.sim.numerics.formats import decode, patterns
from lanewise.sim.origins import routes
from lanewise.sim.origins.execution import Execution
from lanewise.sim.origins.marks import code_of, codes_in, format_of, heads, joined, side_by_side, split, values_in
from lanewise.specs.architectures import WARP_SIZE
from lanewise.specs.types import TYPES, ElementType

from . import nodes as n
from .graph import LOG2_E, Graph
from .nodes import INFINITY, MINUS_INFINITY, ONE, ZERO
from .reading import bit_nodes, is_integer, limits, pairs_written, read, source, written

Results = list[Array] | None
Rule = Callable[[Graph, Execution], Results]
RULES: dict[Callable[..., Any], Rule] = {}

NO_RULE = "the prover has no rule for this instruction"
IEEE_ARITHMETIC = floating.arithmetic, floating.arithmetic_on_pairs, floating.mixed_arithmetic

_F32, _TF32, _PRED = TYPES["f32"], TYPES["tf32"], TYPES["pred"]
_FUNCTIONS = {"lg2": n.LOG2, "sqrt": n.SQRT, "tanh": n.TANH, "sin": n.SIN, "cos": n.COS}
_RELATIONS = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}

# libdevice's expf takes j = floor(252 t - 126) of a t in [0, 1] by rounding down a sum in [2^23, 2^24), where an f32 is
# a whole number. It shifts that sum's low bits into an exponent, which gives 2^j, and multiplies by 2^(x log2 e - j).
_EXPF_RANGE, _EXPF_SUM, _EXPF_BIAS = 252, 3 * 2**22 + 1, 3 * 2**22 + 127
_REST_OF_LOG2_E = np.uint32(0x32A57060).view(np.float32).item()


def rule(*meanings: Callable[..., Any]) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(meanings, function))
        return function

    return register


def _sources(graph: Graph, now: Execution, wraps: bool = False) -> list[Array]:
    return [source(graph, now, name, wraps=wraps) for name in now.values]


def result_type(now: Execution) -> ElementType:
    return now.step.form.results[0].type_in(now.op).element


def _largest(element: ElementType) -> float:
    code = patterns(element).largest if element.bits >= 8 else patterns(element).sign - 1  # with no infinity or NaN
    return decode(np.array([code], element.raw), element).item()


def _floats(graph: Graph, now: Execution, d: Array) -> Results:
    op, element = now.op, result_type(now)
    if op.sat:
        d = graph.clamp(d, 0, 1)
    if "satfinite" in op.modifiers:
        d = graph.clamp(d, -_largest(element), _largest(element))
    d = graph.maximum(d, ZERO) if op.relu else d
    return [pairs_written(graph, d) if element.bits == 4 else written(d, _F32 if element is _TF32 else element)]


@rule(*IEEE_ARITHMETIC, approximate.single, approximate.divide, approximate.narrow, approximate.double)
def arithmetic(graph: Graph, now: Execution) -> Results:
    opcode, (a, *others) = now.op.opcode, _sources(graph, now)
    if now.op.oob:
        return None
    if opcode in ("add", "sub"):
        d = _sum(graph, now, a, ONE, others[0] if opcode == "add" else graph.neg(others[0]))
    elif opcode in ("fma", "mad"):
        d = _sum(graph, now, a, *others)
    elif opcode in ("mul", "div"):
        d = graph.mul(a, *others) if opcode == "mul" else graph.div(a, *others)
    elif opcode in ("rcp", "rsqrt"):
        d = graph.reciprocal(graph.function(n.SQRT, a) if opcode == "rsqrt" else a)
    else:
        d = graph.exp2(a) if opcode == "ex2" else graph.function(_FUNCTIONS[opcode], a)
    return _floats(graph, now, d)


def _sum(graph: Graph, now: Execution, a: Array, b: Any, c: Array) -> Array:
    """a * b + c, unless the kernel counts on its rounding."""
    d, element = graph.fma(a, b, c), result_type(now)
    if element.name not in ("f32", "f64") or not any(
        (graph.kind(x) == n.CONSTANT).any() for x in (a, b, c) if x is not ONE
    ):
        return d
    if (is_rest := graph.value(b) == _REST_OF_LOG2_E).any():
        x, y, _ = graph.operands(c)
        is_rest = is_rest & (graph.kind(c) == n.FMA) & (np.minimum(a, log2_e := graph.constant(LOG2_E)) == x)
        if (is_rest := is_rest & (np.maximum(a, log2_e) == y)).any():
            graph.leave_out("that log2 e is its float32, although expf adds the rest at PTX line {}")
            d = np.where(is_rest, c, d)

    def rounds_to_whole(x: Array) -> Array:
        return np.frexp(graph.value(x))[1] == element.fraction_bits + 1

    is_trick = rounds_to_whole(c) | (rounds_to_whole(a) & np.equal(b, ONE))
    if not is_trick.any():
        return d
    d = np.where(is_trick & (d >= 0), graph.unfollowed("it adds a constant that rounds the sum to a whole number"), d)
    if element is not _F32:
        return d
    is_expf = (now.op.rnd == "rm") & graph.within(a, 0, 1) & (graph.value(b) == _EXPF_RANGE)
    if (is_expf := is_expf & (graph.value(c) == _EXPF_SUM)).any():
        j = graph.function(n.FLOOR, graph.fma(a, b, graph.constant(_EXPF_SUM - _EXPF_BIAS)))
        d = np.where(is_expf, graph.add(j, graph.constant(_EXPF_BIAS)), d)
    j = _expf_power(graph, a)
    return np.where((j >= 0) & np.equal(b, ONE) & (graph.value(c) == -_EXPF_BIAS), j, d)


def _expf_power(graph: Graph, x: Array) -> Array:
    """The j of which x is the biased sum, or -1."""
    (one, b, c), rest = graph.operands(x), graph.value(x) - _EXPF_BIAS
    j, bias = np.where(graph.kind(b) == n.FLOOR, (b, c), (c, b))
    is_sum = (graph.kind(x) == n.FMA) & (one == ONE) & (graph.kind(j) == n.FLOOR) & (graph.value(bias) == _EXPF_BIAS)
    j = np.where(np.isnan(rest), np.where(is_sum, j, -1), graph.constant(np.nan_to_num(rest)))
    return np.where(graph.within(j, -126, 126), j, -1)


@rule(floating.change_sign)
def change_sign(graph: Graph, now: Execution) -> Results:
    a = source(graph, now, "a")
    return _floats(graph, now, graph.absolute(a) if now.op.opcode == "abs" else graph.neg(a))


def _without_limit(graph: Graph, d: Array, a: Array, b: Array, element: ElementType) -> Array:
    """Short of an overflow, a maximum with a type's lowest float, or a minimum with its highest, is the other value."""
    for sign, choose in ((-1, graph.maximum), (1, graph.minimum)) if element.kind == "float" else ():
        for x, y in ((a, b), (b, a)):
            if (is_limit := (graph.value(x) == sign * _largest(element)) & (graph.kind(y) != n.CONSTANT)).any():
                d = np.where(is_limit & (d == choose(a, b)), y, d)
    return d


def _extreme(graph: Graph, operation: str, element: ElementType, a: Array, b: Array) -> Array:
    return _without_limit(graph, graph.minimum(a, b) if operation == "min" else graph.maximum(a, b), a, b, element)


@rule(floating.extreme, floating.extreme_of_three, integer.extreme)
def extreme(graph: Graph, now: Execution) -> Results:
    op, operands = now.op, _sources(graph, now)
    if not op.xorsign:
        choose = functools.partial(_extreme, graph, op.opcode, result_type(now))
        return _floats(graph, now, functools.reduce(choose, map(graph.absolute, operands) if op.abs else operands))
    if op.opcode == "max":
        return None
    a, b = operands
    clamped = graph.minimum(graph.maximum(a, graph.neg(b)), b)  # which is how Triton writes a clamp to [-b, b]
    return _floats(graph, now, np.where(graph.is_positive(b), clamped, graph.unfollowed(NO_RULE)))


@rule(
    convert.float_from_float,
    convert.float_from_integer,
    convert.half_pair_from_f32,
    convert.half_pair_at_random,
    convert.fp8_pair_from_f32,
    convert.fp8_pair_from_f16,
    convert.f16_pair_from_fp8,
    convert.tf32_from_f32,
    convert.tf32_from_f32_ties_away,
    narrow_convert.narrow_pair_from_f32,
    narrow_convert.half_pair_from_narrow,
)
def conversion(graph: Graph, now: Execution) -> Results:
    if (now.op.rnd or "").endswith("i"):
        return None
    target, origin = result_type(now), now.role("a").type_in(now.op).element
    if target.fraction_bits < origin.fraction_bits:
        graph.leave_out(conversion_to(target))
    parts = [source(graph, now, name) for name in "ba" if name in now.values]  # random bits only choose how to round
    return _floats(graph, now, np.concatenate(np.broadcast_arrays(*parts), -1))


def conversion_to(element: ElementType) -> str:
    return f"that conversions to {element}, as at PTX line {{}}, are exact"


def _holds(graph: Graph, now: Execution) -> Array:
    relation, a, b = now.op.relation, source(graph, now, "a"), source(graph, now, "b")
    if relation in ("nan", "num"):
        return graph.given_defined(relation == "num", a, b)
    return graph.compare(_RELATIONS.get(relation, relation.removesuffix("u")), a, b)


def truth(graph: Graph, now: Execution, role: str) -> Array:
    """A predicate operand, which may be written with a `!`."""
    found = source(graph, now, role)
    return np.where(now.marks(role) > 0, graph.inverted(found), found) if now.is_negated(role) else found


def _combined(graph: Graph, now: Execution, holds: Array) -> Array:
    return graph.logic(now.op.combine, holds, truth(graph, now, "c")) if now.op.combine else holds


@rule(compare.setp, compare.setp_pairs)
def setp(graph: Graph, now: Execution) -> Results:
    holds = _holds(graph, now)
    both = (holds, graph.inverted(holds)) if holds.shape[-1] == 1 else (holds[..., :1], holds[..., 1:])
    return [written(_combined(graph, now, one), _PRED) for one in both]


@rule(compare.set_value)
def set_value(graph: Graph, now: Execution) -> Results:
    holds, element = _combined(graph, now, _holds(graph, now)), now.op.dtype.element
    if element.kind == "float":
        return [written(holds, element)]
    return [written(graph.neg(holds), TYPES[f"s{element.bits // holds.shape[-1]}"])]


def _is_plain_float(element: ElementType) -> bool:
    """One that fills its bytes alone."""
    return element.kind == "float" and element.bits >= 8 and element.count == 1


def selection(graph: Graph, now: Execution) -> Results:
    """By a predicate that is data. The instruction's type may be bits, so the operands' marks say what they are."""
    codes = {int(code) for name in "ab" for code in np.unique(codes_in(now.marks(name))[now.marks(name) > 0])}
    formats = [element for element in map(format_of, codes) if element and _is_plain_float(element)]
    element = now.op.type if now.op.type.kind == "float" else TYPES[f"s{now.op.type.bits}"]
    element = next((known for known in formats if known.bits <= element.bits), element)
    a, b = (source(graph, now, name, element, wraps=True) for name in "ab")
    d = _without_limit(graph, graph.select(truth(graph, now, "c"), a, b), a, b, element)
    return [written(d, element if element.kind == "float" else _wrapped(element))]


@rule(bits.logic, bits.invert, bits.lop3)
def logic(graph: Graph, now: Execution) -> Results:
    if now.op.type is _PRED:
        a, *b = (truth(graph, now, name) for name in now.values)
        return [written(graph.logic(now.op.opcode, a, *b) if b else graph.inverted(a), _PRED)]
    return None


def float_masks(graph: Graph, now: Execution, marks: Array) -> Array:
    """`marks`, the result of a bitwise instruction, where it changes a float's sign or cuts it to a tf32."""
    sources = [now.marks(name).clip(0) for name in routes.bitwise_roles(now)]
    data, count, (low, high) = sum(sources), sum(marks > 0 for marks in sources), routes.extremes(now)
    for element in filter(None, map(format_of, np.unique(codes_in(np.asarray(data))).tolist())):
        if not _is_plain_float(element) or element.size > marks.shape[-1]:
            continue
        first, sign = heads(split(np.where(count == 1, data, 0), element.size)), 1 << element.bits - 1
        zeros, ones = (np.ascontiguousarray(x).view(element.raw) for x in (low, high))
        is_float = (first > 0) & (codes_in(first) == code_of(element))
        x = np.where(is_float, values_in(first), ZERO)
        cases: list[tuple[Array, Callable[[Array], Array], ElementType]]
        cases = [(is_float & (zeros == sign) & (ones == sign - 1), graph.neg, element)]
        cases += [(is_float & (zeros == 0) & (ones == sign - 1), graph.absolute, element)]
        cases += [
            (is_float & (zeros == sign) & (ones == 2 * sign - 1), lambda x: graph.neg(graph.absolute(x)), element)
        ]
        cases += [(is_float & (zeros == 0) & (ones == 0xFFFFE000), np.asarray, _TF32)] if element.bits == 32 else []
        for where, change, result in cases:
            if where.any():
                changed = split(written(change(np.where(where, x, ZERO)), result), element.size)
                marks = joined(np.where(where[..., None], changed, split(marks, element.size)))
    return marks


def single_bits(graph: Graph, now: Execution, bit_routes: Callable[[], Array]) -> Array:
    """The marks of a bitwise or routed result, each byte put together from its bits."""
    if names := routes.routed_roles(now):
        given = np.broadcast_arrays(*(bit_nodes(graph, now.marks(name), now.bits(name)) for name in names))
        found = routes.picked(np.concatenate(given, -1), bit_routes())
    else:
        a, *others = (bit_nodes(graph, now.marks(name), now.bits(name)) for name in routes.bitwise_roles(now))
        if now.op.opcode == "lop3":
            found = _looked_up(graph, now.values["table"], [a, *others])
        else:
            found = graph.logic(now.op.opcode, a, *others) if others else graph.inverted(a)
    return written(graph.assembled(split(found, 8), False), TYPES["u8"])


def _looked_up(graph: Graph, table: int, inputs: list[Array]) -> Array:
    if not inputs:
        return np.array(table & 1)
    half = 1 << len(inputs) - 1
    lower, upper = (_looked_up(graph, part, inputs[1:]) for part in (table, table >> half))
    chosen = graph.logic("xor", lower, graph.logic("and", inputs[0], graph.logic("xor", lower, upper)))
    return np.where(lower == upper, lower, chosen)  # nothing else knows that a bit is its own square


# Integers. Sums and products are right modulo the register's width; whatever else reads one checks its bounds.


def _wrapped(element: ElementType) -> ElementType:
    return TYPES[f"b{element.bits}"]


@rule(integer.add, integer.add_pairs, integer.sub, integer.neg, integer.mul, integer.mad)
def ring(graph: Graph, now: Execution) -> Results:
    if now.op.half == "hi":
        return None
    operands, opcode = _sources(graph, now, wraps=True), now.op.opcode
    d = written(getattr(graph, "fma" if opcode == "mad" else opcode)(*operands), _wrapped(result_type(now)))
    if opcode == "add" and result_type(now).bits == 32:  # half of a tf32's last place, before the rest is ignored
        x, half = heads(now.marks("a"))[..., None], operands[1] == graph.constant(0x1000)
        d = np.where((x > 0) & (codes_in(x) == code_of(_F32)) & half, written(values_in(x), _TF32), d)
    if packing := routes.packed(now):
        is_number = [(x == 0) | is_integer(x) for x in (heads(now.marks(name))[..., None] for name in now.values)]
        d = np.where(packing[1] & ~functools.reduce(np.logical_and, is_number), packing[0], d)
    return [d]


@rule(integer.mul_wide, integer.mad_wide)
def wide_product(graph: Graph, now: Execution) -> Results:
    c = source(graph, now, "c", wraps=True) if "c" in now.values else ZERO
    return [written(graph.fma(source(graph, now, "a"), source(graph, now, "b"), c), _wrapped(now.op.double))]


@rule(integer.absolute)
def absolute(graph: Graph, now: Execution) -> Results:
    return [written(graph.absolute(source(graph, now, "a")), _wrapped(now.op.type))]


@rule(integer.dp4a, integer.dp2a)
def small_dot(graph: Graph, now: Execution) -> Results:
    op = now.op
    a = source(graph, now, "a", TYPES[f"{op.atype.name[0]}{16 if op.half else 8}"])
    b = source(graph, now, "b", TYPES[f"{op.btype.name[0]}8"])[..., 2 * (op.half == "hi") :][..., : a.shape[-1]]
    return [written(graph.dot(a, b, source(graph, now, "c", wraps=True)[..., 0])[..., None], TYPES["b32"])]


def shifted_left(graph: Graph, now: Execution, marks: Array) -> Array:
    """`marks`, the result of a shl, where that multiplies an integer or is expf's 2^j."""
    first, count = heads(now.marks("a"))[..., None], now.values["count"][..., None]
    x = np.where(first > 0, values_in(first), ZERO)
    if (is_product := is_integer(first) & (count < now.op.type.bits)).any():
        product = graph.mul(np.where(is_product, x, ZERO), graph.constant(2.0 ** (count % 64)))
        marks = np.where(is_product, written(product, now.op.type), marks)
    if (is_float := (first > 0) & (codes_in(first) == code_of(_F32)) & (count == 23)).any():
        j = _expf_power(graph, np.where(is_float, x, ZERO))
        marks = np.where(j >= 0, written(graph.exp2(j.clip(0)), _F32), marks)
    return marks


def extended(graph: Graph, marks: Array, data: Array, origin: ElementType, target: ElementType) -> Array:
    """A signed integer in a wider type. Bytes that are not one integer may be packed values, and stay as they are."""
    wide = written(read(graph, marks, data, origin), target if target.kind == "signed" else _wrapped(target))
    return np.where(is_integer(heads(marks))[..., None], wide, side_by_side([marks, wide[..., origin.size :]]))


@rule(convert.integer_from_integer)
def integer_conversion(graph: Graph, now: Execution) -> Results:
    op = now.op
    if op.sat:
        return (
            [written(graph.clamp(source(graph, now, "a"), *limits(op.dtype)), op.dtype)] if op.dtype.bits < 64 else None
        )
    if op.atype.kind == "signed" and op.dtype.bits > op.atype.bits:
        return [extended(graph, now.marks("a"), now.bits("a"), op.atype, op.dtype)]
    return None


@rule(warp.redux, warp.redux_of_floats)
def warp_reduction(graph: Graph, now: Execution) -> Results:
    given, op = now.exchanged, now.op
    if given is None or op.operation not in ("add", "min", "max"):
        return None
    values = read(graph, given.marks, given.bits, op.type, wraps=op.operation == "add")
    values = graph.absolute(values) if op.abs else values
    is_counted = given.members[..., None] >> np.arange(WARP_SIZE, dtype=np.uint32) & 1 == 1
    if op.operation == "add":
        return [written(graph.sum(np.where(is_counted, values.swapaxes(2, 3), ZERO))[..., None], TYPES["b32"])]
    terms = np.where(is_counted, values.swapaxes(2, 3), INFINITY if op.operation == "min" else MINUS_INFINITY)
    return [written(graph.reduce(functools.partial(_extreme, graph, op.operation, op.type), terms)[..., None], op.type)]
