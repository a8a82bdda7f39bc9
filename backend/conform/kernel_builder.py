"""Builds a kernel in which every lane loads operands, runs instructions on them and stores each result."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy import ndarray as Array

from lanewise.ptx.kernel import Kernel
from lanewise.ptx.launches.launch import Launch
from lanewise.sim.isa.table import Form, Op
from lanewise.specs.architectures import Architecture
from lanewise.specs.types import TYPES, ElementType

from .spelling import PRED, module

THREADS = 128


@dataclass(frozen=True)
class Probe:
    """One instruction under test."""

    form: Form
    op: Op
    operands: tuple[tuple[ElementType, Array | int], ...] = ()  # bits: one per lane, or a constant
    skipped: Array | None = None  # the lanes whose guard is false
    about: str = ""  # what else tells it from other probes of the same spelling


@dataclass(frozen=True)
class Case:
    launch: Launch
    rows: dict[str, list[Probe | None]]  # for each output buffer, the instruction behind each of its rows


class Bench:
    def __init__(self, arch: Architecture, lanes: int) -> None:
        self.arch, self.lanes = arch, lanes
        self.lines: list[str] = []
        self.variables: list[str] = []  # the module's
        self.arguments: dict[str, tuple[str, Any]] = {}  # beside the rows: by name, a declaration and a value
        self.cluster: int | None = None
        self._registers: Counter[str] = Counter()
        self._inputs: dict[str, list[Array]] = defaultdict(list)
        self.rows: dict[str, list[Probe | None]] = defaultdict(list)

    def add(self, *lines: str) -> None:
        self.lines += lines

    def register(self, type: ElementType) -> str:
        self._registers[type.name] += 1
        return f"%{type}_{self._registers[type.name] - 1}"

    def load(self, type: ElementType, bits: Array) -> str:
        """A register of this type that holds `bits`, one per lane."""
        if type is PRED:
            number, register = self.load(TYPES["b16"], bits), self.register(PRED)
            self.add(f"setp.ne.b16 {register}, {number}, 0;")
            return register
        buffer, register = f"in{type.bits}", self.register(type)
        self.add(f"ld.global.{type} {register}, {self._next_row(buffer, self._inputs, type)};")
        self._inputs[buffer].append(bits.astype(type.raw))
        return register

    def store(self, type: ElementType, register: str, probe: Probe | None = None) -> None:
        if type is PRED:
            type, predicate, register = TYPES["b8"], register, self.register(TYPES["b16"])
            self.add(f"selp.b16 {register}, 1, 0, {predicate};")
        buffer = f"out{type.bits}"
        self.add(f"st.global.{type} {self._next_row(buffer, self.rows, type)}, {register};")
        self.rows[buffer].append(probe)

    def _next_row(self, buffer: str, rows: Mapping[str, Sized], type: ElementType) -> str:
        return f"[%{buffer}+{len(rows[buffer]) * self.lanes * type.size}]"

    def case(self, shared_bytes: int = 0) -> Case:
        buffers = {name: np.stack(rows) for name, rows in self._inputs.items()}
        for name, probes in self.rows.items():
            if name not in self.arguments:
                buffers[name] = np.zeros((len(probes), self.lanes), f"uint{name.removeprefix('out')}")
        head = [f".reg .{type} %{type}_<{count}>;" for type, count in self._registers.items()]
        head += [".reg .b32 %cta, %thread, %index;", "mov.u32 %cta, %ctaid.x;", "mov.u32 %thread, %tid.x;"]
        head.append(f"mad.lo.u32 %index, %cta, {THREADS}, %thread;")
        for name, array in buffers.items():
            head += [f".reg .b64 %{name};", f"ld.param.u64 %{name}, [{name}];", f"cvta.to.global.u64 %{name}, %{name};"]
            head.append(f"mad.wide.u32 %{name}, %index, {array.itemsize}, %{name};")
        declarations = [declaration for declaration, _ in self.arguments.values()]
        text = module(self.arch, list(buffers), [*head, *self.lines, "ret;"], declarations, self.variables)
        args = [*buffers.values(), *(value for _, value in self.arguments.values())]
        launch = Launch(Kernel.from_text(text), self.lanes // THREADS, THREADS, args, shared_bytes, self.cluster)
        return Case(launch, dict(self.rows))
