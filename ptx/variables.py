"""A module's variables in global and constant memory, which outlive a launch on a card."""

from __future__ import annotations

from .ir import Module, Variable


def qualified(owner: str, variable: Variable) -> str:
    """The name by which the host knows a variable. `owner` is the function that declares it, or ""."""
    return f"{owner}.{variable.name}" if owner else variable.name


def owned_variables(module: Module) -> list[tuple[str, Variable]]:
    """Each variable with its owner, in the order that ptxas gives shared memory.

    What other modules can see comes first: such variables, then those inside such functions. The rest follow likewise.
    """
    owned = [(v.linkage, "", v) for v in module.variables]
    owned += [(f.linkage, f.name, v) for f in module.functions for v in f.variables]
    return [(owner, variable) for _, owner, variable in sorted(owned, key=lambda each: not each[0])]


def lasting_variables(module: Module) -> dict[str, Variable]:
    """By their qualified names, in the constant bank's order: those that other modules can see, then by position."""
    return {
        qualified(owner, v): v
        for owner, v in sorted(owned_variables(module), key=lambda each: (not each[1].linkage, each[1].position))
        if v.space in ("global", "const") and v.linkage != "extern" and not v.opaque
    }
