"""Deletes each barrier, wait and fence in turn, and checks the mutant: python bench/mutation.py CASE.zip ...

Prints the mutants that lw.check passes, for a reader to judge, and then the counts.
"""

import sys
from dataclasses import replace
from pathlib import Path

import lanewise as lw
from lanewise.ptx import ir

WAITS = {"wait_group", "wait_all", "try_wait", "test_wait", "fence", "wait"}


def orders(statement: ir.Statement) -> bool:
    if not isinstance(statement, ir.Instruction):
        return False
    is_barrier = statement.opcode in ("bar", "barrier") and "sync" in statement.modifiers
    return is_barrier or statement.opcode in ("fence", "membar") or not WAITS.isdisjoint(statement.modifiers)


def mutant(launch: lw.Launch, victim: ir.Instruction) -> lw.Launch:
    """A deleted mbarrier wait reports success at once. Lines keep their numbers, as the PTX is not printed again."""
    kernel = launch.kernel
    passes = replace(victim, opcode="mov", modifiers=("pred",), operands=(*victim.operands[:1], ir.Immediate(1)))
    stand_in = passes if victim.opcode == "mbarrier" else ir.Comment("deleted")
    function = replace(kernel.function, body=tuple(stand_in if s is victim else s for s in kernel.function.body))
    changed = launch.copy()
    changed.kernel = replace(kernel, function=function)
    return changed


total = reported = 0
for path in map(Path, sys.argv[1:]):
    launch = lw.Launch.load(path)
    assert lw.check(launch).clean, path
    victims = [statement for statement in launch.kernel.function.body if orders(statement)]
    survivors = [victim for victim in victims if not lw.check(mutant(launch, victim)).findings]
    print(f"{path.stem}: {len(victims) - len(survivors)} of {len(victims)} reported", flush=True)
    for victim in survivors:
        print(f"  passes without {launch.kernel.describe(victim)}")
    total, reported = total + len(victims), reported + len(victims) - len(survivors)
print(f"{reported} of {total} reported")
