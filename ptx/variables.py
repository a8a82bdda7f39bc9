"""A module's variables in global and constant memory, which outlive a launch on a card."""

from __future__ import annotations

from .ir import Module, Variable


def qualified(owner: str, variable: Variable) -> str:
    """The name by which the host knows a variable. `owner` is the function that declares it, or ""."""
    return f"{owner}.{variable.name}" if owner else variable.name


def lasting_variables(module: Module) -> dict[str, Variable]:
    """By their qualified names."""
    owned = [(f.name, v) for f in module.functions for v in f.variables] + [("", v) for v in module.variables]
    return {qualified(owner, v): v for owner, v in owned if v.space in ("global", "const") and v.linkage != "extern"}
