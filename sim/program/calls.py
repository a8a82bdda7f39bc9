"""The calling convention: every argument and result travels in a parameter variable of the caller.

The callee works on those variables in place, so a call copies nothing.
"""

from __future__ import annotations

from dataclasses import replace

from lanewise.ptx import ir
from lanewise.ptx.calls import Call
from lanewise.specs.types import TYPES, ElementType

ALLOCA_AREA = ir.Variable("<alloca>", "local", TYPES["b8"], (4096,), align=1024)


def through_memory(function: ir.Function) -> ir.Function:
    """The function with a variable in place of each register or constant that it passes or is passed."""
    statements = function.body or ()
    opcodes = {s.opcode for s in statements if isinstance(s, ir.Instruction)}
    variables = [*function.variables, ALLOCA_AREA] if "alloca" in opcodes else list(function.variables)
    if function.is_entry and "call" not in opcodes:
        return replace(function, variables=tuple(variables))

    def variable(name: str, element: ElementType) -> ir.Variable:
        return ir.Variable(f"<{name}>", "param", TYPES[f"b{max(element.bits, 8)}"])

    def load(register: ir.Operand, home: ir.Variable, like: ir.Instruction) -> ir.Instruction:
        operands = (register, ir.Address(ir.Symbol(home.name)))
        return replace(like, opcode="ld", modifiers=("param", home.type.name), operands=operands)

    def store(value: ir.Operand, home: ir.Variable, like: ir.Instruction) -> ir.Instruction:
        operands = (ir.Address(ir.Symbol(home.name)), value)
        return replace(like, opcode="st", modifiers=("param", home.type.name), operands=operands)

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
    body: list[ir.Statement] = [load(r, home, ret) for r, home in homes.items() if r in function.parameters]
    for statement in (*statements, ret):
        after = []
        if isinstance(statement, ir.Instruction) and statement.opcode == "ret":
            body += [store(r, home, statement) for r, home in homes.items() if r in function.results]
        elif isinstance(statement, ir.Instruction) and statement.opcode == "call" and Call.of(statement).target:
            call = Call.of(statement)
            (results, returned), (arguments, passed) = spill(call.results), spill(call.arguments)
            body += [store(value, home, statement) for value, home in passed]
            after = [load(register, home, statement) for register, home in returned]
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
