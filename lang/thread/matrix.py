"""Tensor cores at the thread level: mma, sparse mma, and ldmatrix and stmatrix on addresses of one's own."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np

from lanewise.lang.buffers import Buffer, registers
from lanewise.lang.codegen.builder import current
from lanewise.lang.storage import word_type
from lanewise.lang.values.casts import as_scalar, cast
from lanewise.lang.values.dtypes import DType, as_dtype, f32, f64, i32, tf32, u32
from lanewise.lang.values.scalar import Scalar, known
from lanewise.ptx import ir
from lanewise.specs.architectures import WARP_SIZE
from lanewise.specs.errors import InputError, InputTypeError, UnsupportedError
from lanewise.specs.fragments import MATRIX_COUNTS, MATRIX_REQUIRES, MMAS, Fragment, Mma, across_warpgroup
from lanewise.specs.types import TYPES

from .sparse import check_nibbles
from .sync import require_everyone

Operand = Buffer | Sequence[Buffer]  # a fragment, or its registers one by one


def forms(dtype: DType, sparse: bool = False) -> list[Mma]:
    """The instructions for this operand type, the largest first."""
    found = [form for form in MMAS if form.sparse == sparse and dtype.element in form.types]
    if not found:
        hint = "; for float32, convert to lw.tf32 or use .reinterpret(lw.tf32)" if dtype is f32 else ""
        raise InputTypeError(f"tensor cores do not multiply {'sparse ' * sparse}{dtype}{hint}")
    return sorted(found, key=lambda form: form.mnk, reverse=True)


def widest_form(dtype: DType) -> Mma:
    arch = current().arch
    available = [form for form in forms(dtype) if arch.has(form.requires)]
    if not available:
        raise UnsupportedError(f"mma of {dtype} is not supported on {arch}: it needs {forms(dtype)[-1].requires}")
    return available[0]


def warpgroup_form(dtype: DType) -> Mma:
    """The mma whose A and whose types are those of wgmma."""
    if dtype is f64:
        raise InputTypeError("wgmma does not multiply float64; use lw.mma_sync")
    return forms(dtype)[0]


def emit_mma(
    form: Mma,
    types: tuple[DType, DType, DType],
    d: Sequence[ir.Register],
    a: Sequence[ir.Register],
    b: Sequence[ir.Register],
    c: Sequence[ir.Register],
    sparsity: tuple[str, ir.Operand, ir.Operand] | None = None,
) -> None:
    """One instruction. `types` are A's, B's and the accumulator's."""
    left, right, accumulator = (dtype.element for dtype in types)
    variant, *extra = sparsity or ("",)
    spelling = f"mma{variant}.sync.aligned.{form.shape}.row.col.{accumulator}.{left}.{right}.{accumulator}"
    current().arch.require(form.requires, f"mma {form.shape} of {types[0]}")
    current().emit(spelling, *(ir.Vector(tuple(words)) for words in (d, a, b, c)), *extra)


def fragment(operand: str, shape: Sequence[int], dtype: Any, scope: str = "warp") -> Buffer:
    """A warp's registers for a tile of operand "a" (M × K), "b" (K × N) or "c" (M × N), in the layout of mma.

    Those of the scope "warpgroup" are for "a" or "c" of wgmma.
    """
    dtype = as_dtype(dtype)
    if operand not in ("a", "b", "c") or not isinstance(shape, tuple | list) or len(shape) != 2:
        raise InputError(f'a fragment is of operand "a", "b" or "c" and has two dimensions, not {operand!r}, {shape}')
    rows, columns = (int(extent) for extent in shape)
    if operand == "c":
        pieces = [form.c(dtype.element) for form in MMAS if dtype.element in form.accumulators]
        pieces.sort(key=lambda piece: piece.shape, reverse=True)
    else:
        pieces = [getattr(form, operand) for form in forms(dtype)]
    if not pieces:
        raise InputTypeError(f"tensor cores do not accumulate in {dtype}")
    if (scope, operand) in (("warpgroup", "a"), ("warpgroup", "c")):
        pieces = [across_warpgroup(warpgroup_form(dtype).a if operand == "a" else pieces[0])]
    elif scope != "warp":
        raise InputError(f'a fragment has the scope "warp", or for "a" and "c" "warpgroup"; {operand!r} has {scope!r}')
    for piece in pieces:
        if rows % piece.shape[0] == 0 and columns % piece.shape[1] == 0:
            counts = rows // piece.shape[0], columns // piece.shape[1]
            return registers((rows, columns), dtype, piece.layout.tiled(piece.shape, counts))
    raise InputError(f"a fragment of {operand} in {dtype} is a multiple of {pieces[-1].shape}, not {(rows, columns)}")


def _parts(operand: Operand, role: str) -> list[Buffer]:
    parts: list[Any] = list(operand) if isinstance(operand, list | tuple) else [operand]
    if not parts or not all(isinstance(part, Buffer) and part.space == "register" for part in parts):
        raise InputTypeError(
            f"operand {role} has to be registers, or a list of slices of them such as [r[0:2], r[6:8]], not {operand!r}"
        )
    if len({part.dtype for part in parts}) > 1:
        raise InputTypeError(f"the registers of operand {role} differ in type")
    return parts


def _is_tile(parts: list[Buffer]) -> bool:
    return len(parts) == 1 and parts[0].is_distributed and parts[0].ndim == 2


def words_for(parts: list[Buffer], piece: Fragment, role: str, at: tuple[int, int] = (0, 0)) -> list[ir.Register]:
    """The registers of one instruction's operand: as given, or found in a tile's layout, which has to fit."""
    if not _is_tile(parts):
        words = [word for part in parts for word in part.words()]
        if len(words) != piece.registers:
            raise InputError(f"operand {role} takes {piece.registers} registers in each lane, and has {len(words)}")
        return words
    (rows, columns), tile = piece.shape, parts[0]
    top, left = at[0] * rows, at[1] * columns
    threads, slots = tile.sliced((slice(top, top + rows), slice(left, left + columns))).holders()
    lanes, slots = (array[..., 0].ravel()[piece.table] for array in (threads, slots))
    count = len(piece.table)
    name, unit, scope = ("mma", "lane", "") if count == WARP_SIZE else ("wgmma", "thread", ', scope="warpgroup"')
    wrong = (lanes != lanes[0, 0] // count * count + np.arange(count)[:, None]) | (slots != slots[0])
    if wrong.any():
        lane, slot = map(int, np.argwhere(wrong)[0])
        row, column = divmod(int(piece.table[lane, slot]), columns)
        raise InputError(
            f"the layout of {tile} is not that of operand {role}: {name} wants element [{top + row}, {left + column}] "
            f"in {unit} {lane}, slot {slots[0, slot]}, and {tile.layout} puts it in {unit} {lanes[lane, slot]}, "
            f'slot {slots[lane, slot]}; allocate it with lw.fragment("{role.replace("d", "c")}", ...{scope})'
        )
    if (name == "mma" and "wid_in_wg" in tile.layout.axes) or lanes[0, 0] or threads.max() >= count:
        group = "warp" if name == "mma" else "warpgroup"
        raise InputError(
            f"{tile} is spread over several {group}s, and {name} works on one; give each {group} a tile of its own"
        )
    return tile.words_at(slots[0].tolist())


def _extents(parts: list[Buffer], piece: Fragment) -> tuple[int, ...] | None:
    """How many instructions' worth of an operand this is, along each dimension."""
    if not _is_tile(parts):
        return (1, 1) if sum(len(part.words()) for part in parts) == piece.registers else None
    counts = [divmod(extent, size) for extent, size in zip(parts[0].shape, piece.shape, strict=True)]
    return None if any(rest for _, rest in counts) else tuple(count for count, _ in counts)


def _multiply(operands: dict[str, Operand | None], sparsity: tuple[str, Scalar, int] | None) -> None:
    require_everyone("mma", "warp")
    parts = {role: _parts(operand, role) for role, operand in operands.items() if operand is not None or role != "c"}  # type: ignore[arg-type]
    left, right, accumulator = types = parts["a"][0].dtype, parts["b"][0].dtype, parts["d"][0].dtype
    family = [form for form in forms(left, bool(sparsity)) if right.element in form.types]
    if not family:
        raise InputTypeError(f"mma cannot multiply {left} by {right}; give a and b one type")
    if parts.get("c", parts["d"])[0].dtype is not accumulator or accumulator.element not in family[0].accumulators:
        allowed = " or ".join(map(str, family[0].accumulators))
        raise InputTypeError(f"mma of {left} accumulates in {allowed}, and c and d need that one type")
    for form in sorted(family, key=lambda form: not current().arch.has(form.requires)):
        pieces = {"a": form.a, "b": form.b} | dict.fromkeys("cd", form.c(accumulator.element))
        counts = {role: _extents(parts[role], pieces[role]) for role in parts}
        (m, k), (_, n) = counts["a"] or (0, 0), counts["b"] or (0, 0)
        expected = {"a": (m, k), "b": (k, n), "c": (m, n), "d": (m, n)}
        if all(counts[role] == expected[role] for role in parts) and not (sparsity and m * k > 1):
            break
    else:
        given = ", ".join(f"{role} = {' + '.join(map(repr, parts[role]))}" for role in parts)
        shapes = "; ".join(
            f"{f.shape} takes {f.a.slots} and {f.b.slots} elements of a and b in each lane" for f in family
        )
        raise InputError(f"no mma fits {given}. {shapes}")
    extra = None
    if sparsity:
        form.metadata(sparsity[2])  # refuses a selector that this shape does not have
        extra = sparsity[0], sparsity[1].register, ir.Immediate(sparsity[2])
    inputs = {word for role in "ab" for part in parts[role] for word in part.words()}
    if m * n * k > 1 and inputs & set(parts["d"][0].words()):
        raise InputError("d shares registers with a or b, which a product of several instructions still needs")
    for step, i, j in product(range(k), range(m), range(n)):
        d = words_for(parts["d"], pieces["d"], "d", (i, j))
        if step or "c" in parts:
            c = d if step else words_for(parts["c"], pieces["c"], "c", (i, j))
        else:
            kind = word_type(accumulator)
            c = [current().pure(f"mov.{kind}", kind, ir.Immediate(0))] * len(d)
        a, b = words_for(parts["a"], form.a, "a", (i, step)), words_for(parts["b"], form.b, "b", (step, j))
        emit_mma(form, types, d, a, b, c, extra)


def mma_sync(d: Operand, a: Operand, b: Operand, c: Operand | None = None) -> None:
    """d = a × b + c on the tensor cores, by the whole warp. Without c, it adds zero.

    Operands are each lane's own registers for one instruction, whose shape follows from their sizes; or tiles with
    layouts, as lw.fragment makes them, which are checked against the hardware's and may take many instructions.
    """
    _multiply({"d": d, "a": a, "b": b, "c": c}, None)


def mma_sparse(
    d: Operand, a: Operand, b: Operand, c: Operand | None, metadata: Any, selector: int = 0, ordered: bool = False
) -> None:
    """The same with a 2:4 sparse a, of which the kept half is stored. `metadata` is each lane's 32-bit word."""
    word, selector = as_scalar(metadata), known(selector)
    if word.dtype not in (i32, u32) and not word.is_constant:
        raise InputTypeError(f"the metadata of a lane is one 32-bit integer, not {word.dtype}")
    if not isinstance(selector, int):
        raise InputTypeError("the sparsity selector has to be a compile-time integer")
    word = cast(word, u32)
    if word.is_constant:
        check_nibbles(np.array([word.constant], np.uint32), ordered, _parts(a, "a")[0].dtype is tf32)
    _multiply({"d": d, "a": a, "b": b, "c": c}, (".sp::ordered_metadata" if ordered else ".sp", word, selector))


def _matrix_move(opcode: str, operand: Operand, row: Buffer, trans: bool) -> tuple[str, ir.Vector, ir.Address]:
    current().arch.require(MATRIX_REQUIRES[opcode], opcode)
    require_everyone(opcode, "warp")
    words = [word for part in _parts(operand, "registers") for word in part.words()]
    if len(words) not in MATRIX_COUNTS or words[0].type is not TYPES["b32"]:
        raise InputError(f"{opcode} moves 1, 2 or 4 32-bit registers in each lane, not {len(words)} of {words[0].type}")
    if not isinstance(row, Buffer) or row.space != "shared":
        raise InputTypeError(
            f"{opcode} needs the slice of shared memory at which this lane points, like tile[r, c : c + 8]"
        )
    spelling = f"{opcode}.sync.aligned.m8n8.x{len(words)}{'.trans' * bool(trans)}.shared.b16"
    return spelling, ir.Vector(tuple(words)), row.address().address


def ldmatrix(destination: Operand, row: Buffer, trans: bool = False) -> None:
    """Load one 8 × 8 matrix into each register. Lane 8j + r points at row r of matrix j; nothing is proved."""
    current().emit(*_matrix_move("ldmatrix", destination, row, trans))


def stmatrix(row: Buffer, source: Operand, trans: bool = False) -> None:
    spelling, words, address = _matrix_move("stmatrix", source, row, trans)
    current().emit(spelling, address, words)
