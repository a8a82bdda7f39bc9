"""Finds the matrix instruction that a full or a shortened spelling means. The simulator's table says what is legal."""

from __future__ import annotations

import difflib
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from lanewise.sim.isa.table import Form, Illegal, Op, forms
from lanewise.specs.architectures import Architecture, architecture
from lanewise.specs.errors import InputError
from lanewise.specs.fragments import MATRIX_COUNTS, MMAS, WMMAS, wgmma_shapes
from lanewise.specs.types import TYPES

OPCODES = ("mma", "wgmma", "wmma", "ldmatrix", "stmatrix", "movmatrix")
MAX_WORDS = 16
_CARDS = architecture("sm_90"), architecture("sm_120")  # a short spelling means the earliest card's instruction
_ORDERS = ("row", "col")
_SHAPE = re.compile(r"m\d+n\d+(k\d+)?")


def find_instruction(text: str) -> Op:
    """`text` may leave out whatever does not change the picture, and may go on with operands."""
    opcode, *words = re.split(r"[\s;{\[]", text.strip().lower())[0].split(".")
    if opcode not in OPCODES:
        close = difflib.get_close_matches(opcode[:40], OPCODES, 1)
        raise InputError(
            f"cannot show {text[:80]!r}{f' (did you mean {close[0]}?)' if close else ''}: give an instruction "
            f"({', '.join(OPCODES)}, tcgen05), a layout such as (8,4,2):(4L,1L,1), a Swizzle<B,M,S> or a launch file"
        )
    cased = {word.lower(): word for form in forms()[opcode] for word in form.words}
    words = [cased.get(word, word) for word in words if word][: MAX_WORDS + 1]
    family = [form for form in forms()[opcode] if opcode != "wgmma" or "mma_async" in form.words]
    family = [form for form in family if form.words.issuperset(words) and len(words) <= MAX_WORDS]
    reasons: list[str] = []
    for card, form in itertools.product(_CARDS, family):
        if op := _match(form, words, card, reasons):
            return op
    # A whole spelling that is illegal is not mended into another.
    completed = ([op for form in family for op in _completions(form, words, card)] for card in _CARDS)
    found = [] if reasons else next(filter(None, completed), [])
    found = [op for op in found if bool(op.sp) == any(word.startswith("sp") for word in words)]
    found = [op for op in found if op.fragments] or found  # a bare wmma is wmma.mma
    found = [op for op in found if _operand(op) in words] or found
    found = [op for op in found if not op.packed_bits] or found
    kinds = {(_shape(op), op.number, op.operand, _operand(op)) for op in found}
    if len(kinds) == 1:
        return min(found, key=lambda op: _unusual(op, words))
    problem = "could be several instructions" if found or not words else "matches no instruction that has fragments"
    because = f": {reasons[0]}" if reasons else ""
    raise InputError(f"{'.'.join([opcode, *words])[:120]} {problem}{because}. {_offer(opcode, words)}")


def _match(form: Form, words: Sequence[str], card: Architecture, reasons: list[str]) -> Op | None:
    try:
        op = form.match(tuple(words), card)
        return None if op is None or form.missing_target(op) else op
    except Illegal as reason:
        reasons.append(str(reason))
        return None


def _completions(form: Form, words: list[str], card: Architecture) -> Iterator[Op]:
    """The form's legal spellings that have these words, and no other optional one."""
    if form.opcode == "wgmma" and not any(_SHAPE.fullmatch(word) for word in words):
        return  # there are thousands
    choices = []
    for field in form.fields:
        given = [word for word in field.words if word in words and word not in TYPES and word not in _ORDERS]
        choices.append(given or ([""] if field.optional else field.words))
    for chosen in itertools.product(*choices):
        spelling = [word for word in chosen if word]
        op = _match(form, spelling, card, [])
        # wmma.mma does not spell its operands' type when that is f16.
        if op and not Counter(words) - Counter([*spelling, _operand(op)]) and _in_order(words, op):
            yield op


def _in_order(words: list[str], op: Op) -> bool:
    """Types and orders are read as PTX writes them, but in a pair the accumulator may come last, as in .f16.f32."""
    types = [word for word in words if word in TYPES]
    orders = [word for word in words if word in _ORDERS]
    if orders != [word for word in op.modifiers if word in _ORDERS][: len(orders)]:
        return False
    rest = iter(op.modifiers)
    short = ([_operand(op)], [_operand(op), str(op.dtype)], [str(op.dtype), _operand(op)])
    return types in short or all(word in rest for word in types)


def _shape(op: Op) -> str:
    return next(filter(_SHAPE.fullmatch, op.modifiers))


def _operand(op: Op) -> str:
    return str(op.atype or ("f16" if op.opcode == "mma" else op.type))


def _unusual(op: Op, words: list[str]) -> tuple[object, ...]:
    """Unless told otherwise: one type for A and B, one for C and D and that the widest, A by rows and B by columns."""
    named = str(op.dtype) in Counter(words) - Counter([_operand(op)])
    types = op.btype is not op.atype, op.ctype is not op.dtype, not named, -op.dtype.bits if op.dtype else 0
    return *types, op.aorder == "col", op.border == "row", len(op.modifiers)


def _offer(opcode: str, words: list[str]) -> str:
    """What exists: with the shape or the type that was named, if there is any such."""
    if opcode == "movmatrix":
        return "There is movmatrix.sync.aligned.m8n8.trans.b16"
    if opcode in ("ldmatrix", "stmatrix"):
        halves = ", ".join(f"{opcode}.x{count}" for count in MATRIX_COUNTS)
        of_bytes = (f"{opcode}.{_shape(op)}.{op.number}" for op in _added_by_blackwell(opcode))
        return f"There are {halves}, each also with .trans; and for bytes {', '.join(dict.fromkeys(of_bytes))}"
    if opcode == "mma" and any(word.startswith(("kind", "block", "scale", "e2m", "e3m", "ue")) for word in words):
        ops = [op for op in _added_by_blackwell(opcode) if op.atype.bits == 4 and op.stype is not TYPES["ue4m3"]]
        ops = [op for op in ops if not op.scale_vec or op.kind == "kind::mxf4nvf4"]
        kept = ("m16", "kind", "scale_vec")
        names = (".".join((opcode, *(word for word in op.modifiers if word.startswith(kept)), "e2m1")) for op in ops)
        return f"There are {', '.join(dict.fromkeys(names))}; with k32 also e2m3, e3m2, e4m3 and e5m2"
    sparse = opcode != "wmma" and any(word.startswith("sp") for word in words)
    name = opcode + ".sp" * sparse
    if opcode == "wgmma":
        types = [t for t in _wgmma_types(sparse) if t in words] or _wgmma_types(sparse)
        ranges = [f"{name}.{wgmma_shapes(t, sparse)[0]}.{t} to {wgmma_shapes(t, sparse)[-1]}" for t in types]
        return f"There are {', '.join(ranges)}; N is a multiple of 8, or for integers past 32, of 16"
    if opcode == "wmma":
        pairs = [(shape, str(element)) for shape, element in WMMAS]
    else:
        pairs = [(form.shape, str(t)) for form in MMAS if form.sparse == sparse for t in form.types]
        pairs += [] if sparse else [("m8n8k4", "f16")]
    near = [pair for pair in pairs if set(pair) & set(words)] or pairs
    return f"There are {', '.join(f'{name}.{shape}.{element}' for shape, element in near)}"


def _added_by_blackwell(opcode: str) -> list[Op]:
    """The spellings with a .kind, or on matrices of bytes."""
    family = (form for form in forms()[opcode] if any(word.startswith(("kind::", "b8")) for word in form.words))
    return [op for form in family for op in form.spellings(_CARDS[-1])]


def _wgmma_types(sparse: bool) -> list[str]:
    fields = [field for form in forms()["wgmma"] if ("sp" in form.words) == sparse for field in form.fields]
    return list(dict.fromkeys(word for field in fields if field.name == "atype" for word in field.words))
