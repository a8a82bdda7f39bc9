"""All that differs between the bytecodes of CPython 3.11 to 3.14.

`read` gives a function as operations that mean the same on each of them. An operation has the name of the instruction
that it is most like, so the manual of `dis` describes it. The translator has a method for each, which takes its `args`.
"""

from __future__ import annotations

import dis
from dataclasses import dataclass
from types import CodeType
from typing import Any

_NO_EFFECT = {"RESUME", "NOP", "PRECALL", "CACHE", "NOT_TAKEN", "RETURN_GENERATOR"}
_NO_EFFECT |= {"KW_NAMES"}  # the CALL that follows reads it
_NO_EFFECT |= {"MAKE_CELL", "COPY_FREE_VARS", "GET_ITER", "TO_BOOL"}  # the interpreter does these as it goes
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_UNARY = {"UNARY_NEGATIVE": "-", "UNARY_POSITIVE": "+", "UNARY_INVERT": "~", "UNARY_NOT": "not"}
_CONVERSIONS = (None, "s", "r", "a")
_FUNCTION_ATTRIBUTES = {16: "annotations", 8: "closure", 4: "annotations", 2: "keyword defaults", 1: "defaults"}

_Spelled = tuple[Any, ...]  # an operation's name, and then its arguments


@dataclass(frozen=True)
class Operation:
    name: str
    args: tuple[Any, ...]
    line: int | None
    target: int | None  # the index of the operation that it may jump to


def read(code: CodeType) -> list[Operation]:
    instructions: list[dis.Instruction] = []
    found: list[tuple[_Spelled, dis.Instruction]] = []
    starts: dict[int, int] = {}  # the first operation at each offset
    for instruction in dis.get_instructions(code):
        starts[instruction.offset] = len(found)
        if instruction.opname != "EXTENDED_ARG":  # dis has added it to the next instruction's argument
            found += [(each, instruction) for each in _operations(instruction, instructions, code)]
            instructions.append(instruction)
    return [
        Operation(
            name,
            tuple(args),
            instruction.positions.lineno if instruction.positions else None,
            starts[instruction.argval] if instruction.opcode in dis.hasjrel else None,
        )
        for (name, *args), instruction in found
    ]


def fingerprint(code: CodeType) -> list[str]:
    """The names, numbers and operators of a function, in order: what an edit changes and compiler options do not."""
    found = []
    for instruction in dis.get_instructions(code):
        is_number = instruction.opname in _CONSTANTS and type(instruction.argval) in (int, float)
        if is_number or instruction.opcode in dis.hasname or instruction.opcode in dis.haslocal:
            found.append(str(instruction.argval))
        elif instruction.opname in ("BINARY_OP", "COMPARE_OP"):
            found.append(instruction.argrepr)
    return found


def _operations(instruction: dis.Instruction, earlier: list[dis.Instruction], code: CodeType) -> list[_Spelled]:
    if instruction.opname in _NO_EFFECT:
        return [("NOP",)]
    return (
        _jumps(instruction)
        or _loads_and_stores(instruction, code)
        or _operators(instruction)
        or _containers_and_strings(instruction, earlier)
        or _functions(instruction, earlier, code)
        or [("UNSUPPORTED", instruction.opname)]
    )


def _stack_effect(instruction: dis.Instruction, jump: bool = False) -> int:
    return dis.stack_effect(instruction.opcode, instruction.arg, jump=jump)


def _jumps(instruction: dis.Instruction) -> list[_Spelled] | None:
    name = instruction.opname
    if name == "FOR_ITER":  # on its way out 3.11 drops the iterator; later ones add a slot, and END_FOR follows
        return [(name, _stack_effect(instruction, jump=True))]
    if "JUMP" not in name:
        return None
    if "_IF_" not in name:
        return [("JUMP",)]
    # 3.11 also has the direction in the name, and JUMP_IF_..._OR_POP, which keeps the value if it jumps.
    condition = name.partition("_IF_")[2].removesuffix("_OR_POP")
    return [("JUMP_IF", condition, name.endswith("_OR_POP"))]


def _loads_and_stores(instruction: dis.Instruction, code: CodeType) -> list[_Spelled] | None:
    name, value, text = instruction.opname, instruction.argval, instruction.argrepr
    if name.startswith(("LOAD_FAST", "STORE_FAST", "LOAD_DEREF", "STORE_DEREF", "LOAD_CLOSURE")):
        return _variables(name, value if isinstance(value, tuple) else (value,), code)
    match name:
        case _ if name in _CONSTANTS:
            return [("LOAD_CONST", value)]
        case "LOAD_ASSERTION_ERROR" | "LOAD_COMMON_CONSTANT" if "Assertion" in text or "ASSERTION" in name:
            return [("LOAD_ASSERTION_ERROR",)]
        case "LOAD_COMMON_CONSTANT":
            # 3.14 writes out all(), any() or tuple() of a generator as a loop, if the name is this constant. With None
            # in its place the ordinary call is taken. Its other use is in code for annotations, which never runs here.
            return [("LOAD_CONST", None)]
        case "LOAD_GLOBAL" | "LOAD_ATTR" | "LOAD_METHOD":
            # What is about to be called comes with a second slot, which before 3.13 is under a global.
            load = ("LOAD_NAME" if name == "LOAD_GLOBAL" else "LOAD_ATTR", value)
            if text.startswith("NULL + "):
                return [("PUSH_NULL",), load]
            is_called = name == "LOAD_METHOD" or text.startswith("NULL|") or " + NULL" in text
            return [load, ("PUSH_NULL",)] if is_called else [load]
        case "PUSH_NULL":
            return [(name,)]
        case "STORE_ATTR" | "DELETE_FAST" | "COPY" | "SWAP":
            return [(name, value)]
        case "POP_TOP" | "POP_ITER" | "END_FOR":
            return [("POP", -_stack_effect(instruction))]
    return None


def _variables(name: str, variables: tuple[str, ...], code: CodeType) -> list[_Spelled]:
    """From 3.13 one instruction can do two, as STORE_FAST_LOAD_FAST does."""
    found: list[_Spelled] = []
    actions = [word for word in name.split("_") if word in ("LOAD", "STORE")]
    for action, variable in zip(actions, variables, strict=True):
        # A closure captures a cell, and from 3.12 a comprehension saves its variable. Neither need be bound.
        is_captured = variable in code.co_cellvars + code.co_freevars and "DEREF" not in name
        is_raw = action == "LOAD" and (is_captured or name == "LOAD_FAST_AND_CLEAR")
        found.append(("LOAD_RAW" if is_raw else f"{action}_NAME", variable))
    return found


def _operators(instruction: dis.Instruction) -> list[_Spelled] | None:
    name, text = instruction.opname, instruction.argrepr
    match name:
        case _ if name in _UNARY:
            return [("UNARY_OP", _UNARY[name])]
        case "CALL_INTRINSIC_1" if text == "INTRINSIC_UNARY_POSITIVE":
            return [("NOP",)]
        case "BINARY_OP" if text == "[]":  # 3.14
            return [("BINARY_SUBSCR", 1)]
        case "BINARY_OP":
            return [("INPLACE_OP", text[:-1]) if text.endswith("=") else (name, text)]
        case "COMPARE_OP":
            return [(name, instruction.argval)]
        case "IS_OP":
            return [("COMPARE_OP", "is not" if instruction.arg else "is")]
        case "CONTAINS_OP":
            return [("COMPARE_OP", "not in" if instruction.arg else "in")]
        case "BINARY_SUBSCR" | "STORE_SUBSCR":
            return [(name, 1)]
        case "BINARY_SLICE" | "STORE_SLICE":  # from 3.12
            return [(name.replace("SLICE", "SUBSCR"), 2)]
    return None


def _containers_and_strings(instruction: dis.Instruction, earlier: list[dis.Instruction]) -> list[_Spelled] | None:
    name, number = instruction.opname, instruction.arg or 0
    match name:
        case "BUILD_TUPLE" | "BUILD_LIST" | "BUILD_SET" | "BUILD_MAP" | "BUILD_SLICE" | "BUILD_STRING":
            return [(name, number)]
        case "BUILD_CONST_KEY_MAP":  # until 3.13
            return [("POP", 1), (name, earlier[-1].argval)]
        case "LIST_APPEND" | "LIST_EXTEND" | "SET_ADD" | "SET_UPDATE" | "DICT_UPDATE":
            return [("ADD_TO", number, name.partition("_")[2].lower(), 1)]
        case "DICT_MERGE":
            return [("ADD_TO", number, "update", 1)]
        case "MAP_ADD":
            return [("ADD_TO", number, "__setitem__", 2)]
        case "LIST_TO_TUPLE" | "CALL_INTRINSIC_1" if "LIST_TO_TUPLE" in name + instruction.argrepr:
            return [("LIST_TO_TUPLE",)]
        case "UNPACK_SEQUENCE":
            return [(name, number, None)]
        case "UNPACK_EX":
            after, before = divmod(number, 256)
            return [("UNPACK_SEQUENCE", before + 1 + after, before)]
        case "FORMAT_VALUE":
            return [(name, _CONVERSIONS[number & 3], bool(number & 4))]
        case "CONVERT_VALUE" | "FORMAT_SIMPLE" | "FORMAT_WITH_SPEC":  # the same in steps, from 3.13
            return [("FORMAT_VALUE", _CONVERSIONS[number], name == "FORMAT_WITH_SPEC")]
    return None


def _functions(instruction: dis.Instruction, earlier: list[dis.Instruction], code: CodeType) -> list[_Spelled] | None:
    name, number = instruction.opname, instruction.arg or 0
    match name:
        case "CALL":  # until 3.12 its keywords are in a KW_NAMES just before, or before the PRECALL of 3.11
            last = earlier[-2] if earlier[-1].opname == "PRECALL" else earlier[-1]
            return [(name, number + 2, code.co_consts[last.arg or 0] if last.opname == "KW_NAMES" else ())]
        case "CALL_KW":
            return [("POP", 1), ("CALL", number + 2, earlier[-1].argval)]
        case "CALL_FUNCTION_EX":  # 3.14 always has a slot for the keywords
            return [(name, 1 - _stack_effect(instruction))]
        case "MAKE_FUNCTION":  # from 3.13 it has no flags, and SET_FUNCTION_ATTRIBUTE follows for each
            attributes = [attribute for flag, attribute in _FUNCTION_ATTRIBUTES.items() if number & flag]
            return [("POP", 1), (name, earlier[-1].argval, attributes)]
        case "SET_FUNCTION_ATTRIBUTE":
            return [(name, _FUNCTION_ATTRIBUTES[number])]
        case "YIELD_VALUE" | "RETURN_VALUE" | "PUSH_EXC_INFO":
            return [(name,)]
        case "RETURN_CONST":  # 3.12 and 3.13
            return [(name, instruction.argval)]
        case "RAISE_VARARGS" if number:
            return [(name, number)]
    return None
