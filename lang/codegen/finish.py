"""From a builder's blocks to a tidy PTX function."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from lanewise.ptx import ir
from lanewise.ptx.flow import reachable, reads, writes
from lanewise.ptx.launches.tensor_map import TENSOR_MAP_BYTES
from lanewise.specs.architectures import DEFAULT_SHARED_BYTES
from lanewise.specs.errors import UnsupportedError
from lanewise.specs.types import TYPES

from .builder import Block, Builder

if TYPE_CHECKING:
    from lanewise.lang.storage import Storage
    from lanewise.lang.tensor_maps import MapParameter

_ARENA = "shared_memory"
_PREFIXES = {1: "p", 8: "c", 16: "h", 32: "r", 64: "rd"}
# These stay even if nothing uses their results.
KEPT = frozenset(("ld", "atom", "shfl", "vote", "elect", "mma", "wgmma", "ldmatrix", "mbarrier", "call"))
_MAP_ALIGNMENT = 64

Code = list[ir.Instruction | ir.Label | ir.Comment]


def assemble(
    builder: Builder, name: str, parameters: Sequence[ir.Variable]
) -> tuple[ir.Module, int, tuple[MapParameter, ...]]:
    """The module, the dynamic shared memory that it needs, and the tensor maps that follow its parameters."""
    for finisher in builder.finishers:
        finisher()
    if builder.agreements:
        builder.agreements.settle()
    taken = {name, _ARENA, *(parameter.name for parameter in parameters)}
    variables, symbols, dynamic = _place_shared(builder, taken)
    code = _tidy_jumps(_without_dead_code(_forward_copies(list(_linear(builder.blocks)))))
    instructions = [statement for statement in code if isinstance(statement, ir.Instruction)]
    read = {instruction.operands[-1] for instruction in instructions if instruction.opcode == "mov"}
    maps = {wanted: symbol for wanted, symbol in builder.tensor_maps.items() if symbol in read}
    for wanted, symbol in maps.items():
        symbols[symbol.name] = named = ir.Symbol(identifier(f"{wanted.name}_map", taken))
        parameters = [*parameters, ir.Variable(named.name, "param", TYPES["b8"], (TENSOR_MAP_BYTES,), _MAP_ALIGNMENT)]
    body, directives = _renamed(code, builder.names, symbols), tuple(builder.directives.items())
    externals = [item for item in builder.declarations.values() if isinstance(item, ir.Function)]
    declared = [item for item in builder.declarations.values() if isinstance(item, ir.Variable)]
    variables += tuple(variable for variable in declared if variable.space != "local")
    local = tuple(variable for variable in declared if variable.space == "local")
    function = ir.Function(name, True, tuple(parameters), (), local, body, directives, linkage="visible")
    version = (8, 7) if builder.arch.number > 90 or any(map(_is_recent, instructions)) else (8, 0)
    target = builder.arch.name + "a" * any(map(_is_for_one_card, instructions))
    return ir.Module(version, target, variables, (*externals, function)), dynamic, tuple(maps)


def _is_recent(instruction: ir.Instruction) -> bool:
    """Whether it may need more than PTX 8.0, which every CUDA 12 takes."""
    recent = r"e4m3|e5m2|ordered|^wgmma.*(s8\.u8|u8\.s8)"
    return _is_inline(instruction) or bool(re.search(recent, instruction.spelling))


def _is_for_one_card(instruction: ir.Instruction) -> bool:
    return bool(re.search(r"^(wgmma|setmaxnreg|tcgen05|tensormap\.replace)|multicast", instruction.spelling))


def _is_inline(statement: ir.Statement) -> bool:
    """Only what was parsed from the user's text has a line. Nothing is assumed of it, so it stays as it is."""
    return isinstance(statement, ir.Instruction) and statement.line > 0


def identifier(text: str, taken: set[str]) -> str:
    """A PTX name like `text` that is not yet taken; it is now."""
    name = re.sub(r"\W", "_", text, flags=re.ASCII)
    name = name if re.match(r"[A-Za-z]|_\w", name) and name != "WARP_SZ" else f"v{name}"
    while name in taken:
        name += "_"
    taken.add(name)
    return name


def _place_shared(builder: Builder, taken: set[str]) -> tuple[tuple[ir.Variable, ...], dict[str, ir.Symbol], int]:
    """Each buffer is a variable of its own if they fit, so that the checker knows its bounds. Else they share one."""
    buffers = [storage for storage in builder.shared if storage.home.placed]
    if sum(storage.nbytes + storage.alignment - 1 for storage in buffers) <= DEFAULT_SHARED_BYTES:
        names = {storage.symbol: identifier(storage.name, taken) for storage in buffers}
        variables = [ir.Variable(names[s.symbol], "shared", TYPES["b8"], (s.nbytes,), s.alignment) for s in buffers]
        return tuple(variables), {old: ir.Symbol(new) for old, new in names.items()}, 0
    offsets = _pack(buffers, builder.blocks)
    size = max(offsets[storage] + storage.nbytes for storage in buffers)
    if size > builder.arch.shared_bytes:
        raise UnsupportedError(
            f"the kernel needs {size} bytes of shared memory, and {builder.arch} has {builder.arch.shared_bytes}; "
            "use smaller buffers or tiles"
        )
    arena = ir.Variable(_ARENA, "shared", TYPES["b8"], (0,), max(s.alignment for s in buffers), "extern")
    return (arena,), {storage.symbol: ir.Symbol(_ARENA, offsets[storage]) for storage in buffers}, size


def _pack(buffers: list[Storage], blocks: list[Block]) -> dict[Storage, int]:
    """First fit. Temporaries that are never needed at the same time get the same bytes."""
    position = {block: index for index, block in enumerate(blocks)}
    loop_ends = {loop: index for index, block in enumerate(blocks) for loop in block.loops}

    def lifetime(storage: Storage) -> range:
        if storage.uses is None:
            return range(len(blocks))
        uses = [block for block in (storage.home, *storage.uses) if block.placed]
        ends = [loop_ends[loop] for block in uses for loop in block.loops if loop not in storage.home.loops]
        return range(position[storage.home], max(*ends, *(position[block] for block in uses), 0) + 1)

    lifetimes = {storage: lifetime(storage) for storage in buffers}
    offsets: dict[Storage, int] = {}
    for storage in sorted(buffers, key=lambda storage: -storage.nbytes):
        mine, offset = lifetimes[storage], 0
        for other in sorted(offsets, key=offsets.__getitem__):
            together = mine.start < lifetimes[other].stop and lifetimes[other].start < mine.stop
            if together and offset + storage.nbytes > offsets[other]:
                offset = max(offset, offsets[other] + other.nbytes)
                offset += -offset % storage.alignment
        offsets[storage] = offset
    return offsets


def _linear(blocks: list[Block]) -> Iterator[ir.Instruction | ir.Label | ir.Comment]:
    targets = {instruction.operands[0] for block in blocks for instruction in block.exit if instruction.opcode == "bra"}
    for block in blocks:
        if block.label in targets:
            yield ir.Label(block.label.name)
        yield from block.statements
        yield from block.exit


def _forward_copies(code: Code) -> Code:
    """After `mov a, b`, read b for a until either changes or paths meet. The move is then usually dead."""
    original: dict[ir.Operand, ir.Operand] = {}
    copies: dict[ir.Operand, list[ir.Operand]] = defaultdict(list)
    result: Code = []
    for statement in code:
        if isinstance(statement, ir.Label) or _is_inline(statement):
            original.clear()
        elif isinstance(statement, ir.Instruction):
            written = writes(statement)
            # A wgmma goes on reading after it is issued, when the original may change.
            if original and statement.opcode != "wgmma" and any(register in original for register in reads(statement)):
                statement = statement.mapped(lambda operand: original.get(operand, operand), skip=bool(written))
            for register in written:
                for stale in (register, *copies.pop(register, ())):
                    original.pop(stale, None)
            if statement.opcode == "mov" and not statement.guard:
                target, source = statement.operands
                if target == source:
                    continue
                if isinstance(target, ir.Register) and isinstance(source, ir.Register):
                    original[target] = source
                    copies[source].append(target)
        result.append(statement)
    return result


def _without_dead_code(code: Code) -> Code:
    writers: dict[str, list[int]] = defaultdict(list)
    kept = []
    for index, statement in enumerate(code):
        if isinstance(statement, ir.Instruction) and (written := writes(statement)):
            for register in written:
                writers[register.name].append(index)
            if not _is_inline(statement) and (statement.opcode not in KEPT or "param" in statement.modifiers):
                continue
        kept.append(index)

    def sources(index: int) -> list[int]:
        statement = code[index]
        if not isinstance(statement, ir.Instruction):
            return []
        read = reads(statement) + (writes(statement) if _is_inline(statement) else [])
        return [writer for register in read for writer in writers.pop(register.name, ())]

    return [code[index] for index in sorted(reachable(kept, sources))]


def _target(statement: ir.Statement) -> str | None:
    if isinstance(statement, ir.Instruction) and statement.opcode == "bra":
        return statement.operands[0].name  # type: ignore[union-attr]
    return None


def _tidy_jumps(code: Code) -> Code:
    """Follow jumps to jumps, and drop what that leaves unreachable, unused or pointless."""
    while True:
        places = {statement.name: index for index, statement in enumerate(code) if isinstance(statement, ir.Label)}
        used = set(map(_target, code))
        result: Code = []
        is_reached = True
        for index, statement in enumerate(code):
            if isinstance(statement, ir.Label):
                if statement.name not in used:
                    continue
                is_reached = True
            elif not is_reached:
                continue
            elif isinstance(statement, ir.Instruction):
                if target := _target(statement):
                    if _landing(code, places[target]) == _landing(code, index + 1):
                        continue
                    statement = replace(statement, operands=(ir.Symbol(_final(code, places, target)),))
                is_reached = statement.opcode not in ("bra", "ret") or statement.guard is not None
            result.append(statement)
        if result == code:
            return result
        code = result


def _landing(code: Code, index: int) -> int:
    while index < len(code) and isinstance(code[index], ir.Label):
        index += 1
    return index


def _final(code: Code, places: dict[str, int], label: str) -> str:
    seen = set()
    while label not in seen:
        seen.add(label)
        index = _landing(code, places[label])
        if index < len(code) and not getattr(code[index], "guard", None):
            label = _target(code[index]) or label
    return label


def _renamed(code: Code, hints: dict[str, str], symbols: dict[str, ir.Symbol]) -> tuple[ir.Statement, ...]:
    """Number the registers and labels from 0, and call registers what the user calls them."""
    labels = [statement.name for statement in code if isinstance(statement, ir.Label)]
    symbols = symbols | {label: ir.Symbol(f"$L{number}") for number, label in enumerate(labels)}
    registers: dict[str, ir.Register] = {}
    counts: Counter[str] = Counter()

    def change(operand: ir.Operand) -> ir.Operand:
        if isinstance(operand, ir.Symbol) and operand.name in symbols:
            return replace(symbols[operand.name], offset=symbols[operand.name].offset + operand.offset)
        if not isinstance(operand, ir.Register):
            return operand
        if operand.name not in registers:
            kind = operand.type if operand.type.kind == "pred" else TYPES[f"b{operand.type.bits}"]
            hint = hints.get(operand.name, "")
            prefix = f"{hint}_" if re.fullmatch(r"[A-Za-z]\w*", hint, re.ASCII) else _PREFIXES[operand.type.bits]
            registers[operand.name] = ir.Register(f"%{prefix}{counts[prefix]}", kind)
            counts[prefix] += 1
        return registers[operand.name]

    def renamed(statement: ir.Statement) -> ir.Statement:
        if isinstance(statement, ir.Label):
            return ir.Label(symbols[statement.name].name)
        return statement.mapped(change) if isinstance(statement, ir.Instruction) else statement

    return tuple(map(renamed, code))
