"""The calling convention: every argument and result travels in a parameter variable of the caller.

The callee works on those variables in place, so a call copies nothing.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from lanewise.ptx import ir
from lanewise.ptx.calls import Call
from lanewise.ptx.text.constants import as_single
from lanewise.specs.types import TYPES, ElementType

ALLOCA_AREA = ir.Variable("<alloca>", "local", TYPES["b8"], (4096,), align=1024)
_FLAG, _FALSE, _TRUE = ir.Register("<flag>", TYPES["b16"]), ir.Immediate(0), ir.Immediate(1)


def _is_predicate(operand: ir.Operand) -> bool:
    """Memory cannot hold one, so it travels as a byte."""
    return isinstance(operand, ir.Register) and operand.type.kind == "pred"


def through_memory(function: ir.Function, callees: Mapping[str, ir.Function]) -> ir.Function:
    """The function with a variable in place of each register or constant that it passes or is passed."""
    statements = function.body or ()
    opcodes = {s.opcode for s in statements if isinstance(s, ir.Instruction)}
    variables = [*function.variables, ALLOCA_AREA] if "alloca" in opcodes else list(function.variables)
    if function.is_entry and "call" not in opcodes:
        return replace(function, variables=tuple(variables))

    signatures: dict[str, tuple[ir.Variable | ir.Register, ...]] = {}  # of the function's own prototypes and tables

    def parameters_of(name: str) -> tuple[ir.Variable | ir.Register, ...]:
        return signatures.get(name, callees[name].parameters if name in callees else ())

    for statement in statements:
        if isinstance(statement, ir.Prototype):
            signatures[statement.name] = statement.parameters
        elif isinstance(statement, ir.Targets):
            signatures[statement.name] = parameters_of(statement.names[0])

    def converted(call: ir.Instruction) -> tuple[ir.Operand, ...]:
        """A call's arguments, with each double that is passed as an f32 rounded to one."""
        named = (operand.name for operand in call.operands if isinstance(operand, ir.Symbol))
        singles = {i for name in named for i, formal in enumerate(parameters_of(name)) if formal.type.name == "f32"}
        return tuple(
            as_single(a) if i in singles and isinstance(a, ir.Immediate) and a.float_bits == 64 else a
            for i, a in enumerate(Call.of(call).arguments)
        )

    def variable(name: str, element: ElementType) -> ir.Variable:
        return ir.Variable(f"<{name}>", "param", TYPES[f"b{max(element.bits, 8)}"])

    def load(register: ir.Operand, home: ir.Variable, like: ir.Instruction) -> list[ir.Instruction]:
        address = ir.Address(ir.Symbol(home.name))
        if not _is_predicate(register):
            return [like.derived(f"ld.param.{home.type}", register, address)]
        return [like.derived("ld.param.b8", _FLAG, address), like.derived("setp.ne.b16", register, _FLAG, _FALSE)]

    def store(value: ir.Operand, home: ir.Variable, like: ir.Instruction) -> list[ir.Instruction]:
        address = ir.Address(ir.Symbol(home.name))
        if not _is_predicate(value):
            return [like.derived(f"st.param.{home.type}", address, value)]
        return [like.derived("selp.b16", _FLAG, _TRUE, _FALSE, value), like.derived("st.param.b8", address, _FLAG)]

    def spill(operands: tuple[ir.Operand, ...]) -> tuple[ir.Arguments, list[tuple[ir.Operand, ir.Variable]]]:
        symbols: list[ir.Operand] = []
        moved: list[tuple[ir.Operand, ir.Variable]] = []
        for operand in operands:
            if not isinstance(operand, ir.Symbol):
                single = isinstance(operand, ir.Immediate) and operand.float_bits == 32
                element = operand.type if isinstance(operand, ir.Register) else TYPES["b32" if single else "b64"]
                variables.append(variable(str(len(variables)), element))
                moved.append((operand, variables[-1]))
                operand = ir.Symbol(variables[-1].name)
            symbols.append(operand)
        return ir.Arguments(tuple(symbols)), moved

    formals = (*function.parameters, *function.results)
    homes = {r: variable(r.name, r.type) for r in formals if isinstance(r, ir.Register)}
    ret = ir.Instruction("ret")
    body: list[ir.Statement] = [i for r, home in homes.items() if r in function.parameters for i in load(r, home, ret)]
    for statement in (*statements, ret):
        after = []
        if isinstance(statement, ir.Instruction) and statement.opcode == "ret":
            body += [i for r, home in homes.items() if r in function.results for i in store(r, home, statement)]
        elif isinstance(statement, ir.Instruction) and statement.opcode == "call" and Call.of(statement).target:
            call = Call.of(statement)
            (results, returned), (arguments, passed) = spill(call.results), spill(converted(statement))
            body += [i for value, home in passed for i in store(value, home, statement)]
            after = [i for register, home in returned for i in load(register, home, statement)]
            statement = replace(statement, operands=(results, call.target, arguments))  # type: ignore[arg-type]
        body += [statement, *after]

    def housed(items: tuple[ir.Variable | ir.Register, ...]) -> tuple[ir.Variable, ...]:
        return tuple(homes[item] if isinstance(item, ir.Register) else item for item in items)

    return replace(
        function,
        parameters=housed(function.parameters),
        results=housed(function.results),
        variables=tuple(variables),
        body=None if function.body is None else tuple(body),
    )
