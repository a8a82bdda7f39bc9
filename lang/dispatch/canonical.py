"""Turns a kernel's regions into a claim that names none of its registers, so that equal copies share one proof."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lanewise.ptx.ir import Operand, Register, Symbol
from lanewise.specs.errors import InputError
from lanewise.specs.layouts.layout import AXES
from lanewise.specs.types import TYPES
from lanewise.verify.copies.claim import ADDRESS_BITS, CopyClaim, CopyEnd
from lanewise.verify.terms.terms import Value, multiple

Block = tuple[int, int, int]
Narrowing = tuple[tuple[str, int, int], ...]


@dataclass(frozen=True)
class RunTime:
    """An integer that the kernel computes, the same in every thread of the scope, and what is known about it."""

    register: Register
    name: str
    multiple_of: int = 1
    low: int | None = None
    high: int | None = None

    def __repr__(self) -> str:
        return self.name if self.name.isidentifier() else f"({self.name})"


def narrowing(active: Mapping[str, Sequence[int]], threads: int, block: Block) -> tuple[tuple[bool, ...], Narrowing]:
    """Which threads of a scope get past branches on id ranges, and the ranges that cut into it."""
    total = math.prod(block)
    ids = np.arange(total - total % threads).reshape(-1, threads)
    passed = np.ones(ids.shape, dtype=bool)
    cutting = []
    for axis, (start, stop) in active.items():
        step, extent, _ = AXES[axis]
        values = ids // step % (extent or total)
        inside = (start <= values) & (values < stop)
        passed &= inside
        if (inside != inside[:, :1]).any():
            cutting.append((axis, start, stop))
    # Only threads that are there in every scope that runs the copy can be given work.
    entered = passed[passed.any(axis=1)]
    return tuple(bool(column.all()) for column in entered.T), tuple(cutting)


def base_address(name: str, region: CopyEnd) -> Value:
    return multiple(name, 0, (1 << ADDRESS_BITS[region.space]) - 1, region.alignment or region.element.size)


class Canonical:
    """`claim` speaks of stand-in operands; `actual` maps each back to the kernel's."""

    def __init__(self, destination: CopyEnd, source: CopyEnd, active: tuple[bool, ...], block: Block) -> None:
        self._stand_ins: dict[Operand, Any] = {}
        self._inputs: dict[Operand, Value] = {}
        self._assumptions: list[str] = []
        self._values = self._run_time_values((destination, source))
        if self._values and len(active) > 1:
            self._assumptions.append("every thread names the same views")
        regions = self._region(destination), self._region(source)
        spaces = {destination.space, source.space}
        may_be_one_cta = "shared::cluster" in spaces and spaces <= {"shared", "shared::cluster"}
        if may_be_one_cta or (destination.base is not None and destination.base == source.base and self._values):
            self._assumptions.append("the two regions do not overlap")
        inputs, assumptions = tuple(self._inputs.items()), tuple(dict.fromkeys(self._assumptions))
        self.claim = CopyClaim(*regions, active, block, inputs, assumptions=assumptions, strides_keep_apart=True)
        self.actual = {stand_in: operand for operand, stand_in in self._stand_ins.items()}

    def _stand_in(self, operand: Operand) -> Any:
        if operand not in self._stand_ins:
            name = f"operand{len(self._stand_ins)}"
            if isinstance(operand, Register):
                self._stand_ins[operand] = Register(f"%{name}", TYPES[f"b{operand.type.bits}"])
            else:
                self._stand_ins[operand] = Symbol(name)
        return self._stand_ins[operand]

    def _run_time_values(self, regions: Sequence[CopyEnd]) -> dict[Register, Value]:
        uses: dict[Register, list[RunTime]] = {}
        for region in regions:
            for dim, start in enumerate(region.origin):
                if isinstance(start, RunTime):
                    uses.setdefault(start.register, []).append(
                        _named(_inside(region, dim, start), f"{region.name}.start[{dim}]")
                    )
            for i, amount in enumerate(region.layout.amounts):
                if isinstance(amount, RunTime):
                    role = f"stride[{i}]" if i < len(region.layout.shard) else "offset"
                    uses.setdefault(amount.register, []).append(_named(amount, f"{region.name}.{role}"))
        values: dict[Register, Value] = {}
        names: set[str] = set()
        for register, facts in uses.items():
            name, bits = facts[0].name, register.type.bits
            while name in names:
                name += "'"
            names.add(name)
            floor = -(1 << bits - 1) if register.type.kind == "signed" else 0
            low = max([floor, *(fact.low for fact in facts if fact.low is not None)])
            high = min([floor + (1 << bits) - 1, *(fact.high for fact in facts if fact.high is not None)])
            step = math.lcm(*(max(fact.multiple_of, 1) for fact in facts))
            if -(-low // step) > high // step:
                raise InputError(f"the region is out of range for every value that {name} can have")
            values[register] = self._inputs[self._stand_in(register)] = multiple(name, low, high, step)
            known = [f"a multiple of {step}"] * (step > 1) + [f"at least {low}"] * (low > floor)
            if known := known + [f"at most {high}"] * (high < floor + (1 << bits) - 1):
                self._assumptions.append(f"{name} is {', '.join(known)}")
        return values

    def _value(self, amount: Any) -> Value:
        if isinstance(amount, RunTime):
            return self._values[amount.register]
        if not isinstance(amount, int | np.integer):
            raise InputError(f"a copy's layouts need numbers or run-time values, and {amount} is neither")
        return int(amount)

    def _region(self, region: CopyEnd) -> CopyEnd:
        layout, origin = region.layout.mapped(self._value), tuple(map(self._value, region.origin))
        region = replace(region, layout=layout, origin=origin, shape=tuple(region.shape), extents=tuple(region.extents))
        if region.base is None:
            return replace(region, registers=tuple(map(self._stand_in, region.registers)))
        base = self._stand_in(region.base)
        self._inputs.setdefault(base, base_address(f"&{region.name}{len(self._inputs)}", region))
        self._assumptions.append(
            f"{region.name} starts at a multiple of {region.alignment or region.element.size} bytes"
        )
        sized = region.bounded and layout.is_static
        if not sized:
            self._assumptions.append(region.lies_inside)
        if not all(isinstance(triple.stride, int) for triple in layout.shard):
            self._assumptions.append(f"the strides of {region.name} keep its elements apart")
        return replace(region, base=base, capacity=region.capacity if sized else None)


def _named(value: RunTime, otherwise: str) -> RunTime:
    return value if value.name else replace(value, name=otherwise)


def _inside(region: CopyEnd, dim: int, start: RunTime) -> RunTime:
    """A run-time origin is taken to keep the region inside its buffer: the branches that ensure it are not visible."""
    if not region.bounded:
        return start
    reach = replace(region, origin=(0,) * len(region.origin)).in_buffer([extent - 1 for extent in region.extents])[dim]
    low, high = max(-reach, 0), region.shape[dim] - 1 - max(reach, 0)
    return replace(
        start,
        low=low if start.low is None else max(start.low, low),
        high=high if start.high is None else min(start.high, high),
    )
