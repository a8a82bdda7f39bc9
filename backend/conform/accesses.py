"""The suite's kernels for loads, stores, atomics and copies, made from the accesses that each form declares.

Each lane has a cell of 16 bytes, or 32 for a wide access, behind each address operand. The cells are filled, the
instruction runs somewhere in them and is waited for, and then its results and the whole of every cell that it wrote are
compared.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from numpy import ndarray as Array
from numpy.random import Generator

from lanewise.sim.instructions.load_store import WIDE_BYTES
from lanewise.sim.isa.effects import Access, Effects
from lanewise.sim.isa.table import Form, Op, Role
from lanewise.specs.architectures import Architecture
from lanewise.specs.types import TYPES, ElementType

from .kernel_builder import THREADS, Case, Probe
from .memory_bench import B16, B32, B64, B128, CLUSTER, MemoryBench
from .memory_spellings import in_chunks, is_wide, memory_forms, needs_global, sampled
from .spelling import PRED, instruction, literal, register_type, sources, vector
from .values import operand_values, random_bits

_CELL = 16
_CELLS = _CELL * THREADS  # those of one operand in a CTA
_RUN = 8  # a bulk copy is issued by one lane in so many, and may cover the cells of them all
_PROBES_PER_KERNEL = 40
_ARITHMETIC_LANES = 2048  # enough to cross every two edge values
_HOMES = {"shared::cta": "shared", "param::entry": "param"}


@dataclass(frozen=True)
class Trial:
    form: Form
    op: Op
    home: str  # what its first address points to: a state space, or "remote" for another CTA's shared memory


def _data_accesses(effects: Effects) -> list[Access]:
    return [access for access in effects.accesses if access.mode != "sync"]


def _homes(form: Form, op: Op) -> list[str]:
    effects = form.effects_of(op)
    first = effects.accesses[0]
    if first.space == "shared::cluster" or (first.space is None and first.queue):
        return ["shared"] if op.multicast else ["remote"] if first.queue else ["shared", "remote"]
    if first.space:  # a function's parameters, and those that a call passes, have no address to give
        home = _HOMES.get(first.space, first.space)
        return [] if home == "param::func" or (home == "param" and first.mode != "read") else [home]
    if needs_global(op):
        return ["global"]
    shareable = ["global", "shared", *["remote"] * op.arch.has("sm_90")]
    return shareable if effects.is_strong else [*shareable, "local", *["const", "param"] * (first.mode == "read")]


@cache
def groups(arch: Architecture) -> dict[str, list[Trial]]:
    """The trials of each kernel, under its name. They share a kind of instruction, a home and a type."""
    found = defaultdict(list)
    for form, effects in memory_forms(arch):
        if _data_accesses(effects) and form.opcode != "tensormap" and "tensor" not in form.words:
            kind = [form.opcode, *(word for word in ("reduce", "async", "bulk") if word in form.words)]
            for op in sampled(form, arch):
                for home in _homes(form, op):
                    words = ["access", *kind, *["wide"] * is_wide(op), home, *[str(op.type)] * bool(op.type)]
                    found["_".join(words)].append(Trial(form, op, home))
    return {
        name: part
        for stem, trials in found.items()
        for name, part in in_chunks(stem, trials, _PROBES_PER_KERNEL).items()
    }


def on_cells(trials: list[Trial], arch: Architecture, rng: Generator, lanes: int) -> Case:
    effects = [trial.form.effects_of(trial.op) for trial in trials]
    is_clustered = any(trial.home == "remote" or trial.op.multicast for trial in trials)
    bench = MemoryBench(arch, rng, min(lanes, _ARITHMETIC_LANES if "update" in effects[0].modes else 0), is_clustered)
    cells = _Cells(bench, trials[0].op.type or B32, WIDE_BYTES if is_wide(trials[0].op) else _CELL)
    for number, trial in enumerate(trials):
        _Attempt(cells, trial, number).emit()
    bench.sync()  # no CTA leaves while another may use its shared memory
    return bench.case(2 * _CELLS + 8 * len(trials))


class _Cells:
    """What the cells and the operands hold. Element by element, those are values that are hard to combine."""

    def __init__(self, bench: MemoryBench, type: ElementType, size: int) -> None:
        self.bench, self.type, self.size = bench, type, size
        element = B64 if type is B128 else type
        rng, per_cell = bench.rng, size // element.size
        # A scalar meets the element at its own offset, so each lane's cell holds one pair of edge values there.
        drawn = [
            bits.reshape(per_cell, -1).T.copy() for bits in operand_values(rng, [element] * 2, per_cell * bench.lanes)
        ]
        self.offsets = rng.integers(0, per_cell, bench.lanes) * element.size
        columns = (np.arange(per_cell) - self.offsets[:, None] // element.size) % per_cell
        self.old, self.new = (np.take_along_axis(bits, columns, 1).view(np.uint8) for bits in drawn)
        self.own = bench.made(B32, f"mad.lo.u32 {{}}, %thread, {_CELL}, {bench.shared};")
        self._read_only: dict[tuple[str, bool], str] = {}
        self._words = {
            is_new: [bench.given(B64, half) for half in self.bits(is_new).view(np.uint64).T] for is_new in (False, True)
        }
        bench.add(f".local .align {_CELL} .b8 own[{_CELL}];")

    def bits(self, is_new: bool) -> Array:
        return self.new if is_new else self.old

    def elements(self, is_new: bool, offsets: Array, index: int) -> Array:
        """The bits of each lane's element that lies `index` places after its offset."""
        size = self.type.size
        found = np.take_along_axis(self.bits(is_new), offsets[:, None] + index * size + np.arange(size), 1)
        return found.view(np.uint64 if self.type is B128 else self.type.raw).reshape(-1)

    def filled(self, home: str, access: Access, is_source: bool, probe: Probe) -> tuple[ElementType, str]:
        """The address of each lane's cell, as the access takes it."""
        bench, words = self.bench, vector(self._words[is_source])
        if home in ("shared", "remote"):
            address = bench.made(B32, f"add.u32 {{}}, {self.own}, {_CELLS * is_source};")
            bench.add(f"st.shared.v2.b64 [{address}], {words};")
            return B32 if access.space else B64, bench.in_shared(address, access.space, home == "remote")
        if home == "local":
            bench.add(f"st.local.v2.b64 [own], {words};")
            address = bench.made(B64, "mov.u64 {}, own;")
        elif access.mode != "read":
            start = bench.pointer(self.old.view(np.uint64).reshape(1, -1).copy(), probe)
            address = bench.made(B64, f"mad.wide.u32 {{}}, %index, {self.size}, {start};")
        else:
            if (home, is_source) not in self._read_only:
                self._read_only[home, is_source] = self._table(home, self.bits(is_source))
            lane = "%index" if home == "global" else "%thread"
            if probe.op.opcode == "ldu":  # every lane of a warp must give the same address
                lane = bench.made(B32, f"and.b32 {{}}, {lane}, -32;")
            address = bench.made(B64, f"mad.wide.u32 {{}}, {lane}, {self.size}, {self._read_only[home, is_source]};")
        return B64, address if access.space else bench.made(B64, f"cvta.{home}.u64 {{}}, {address};")

    def _table(self, home: str, bits: Array) -> str:
        bench, data = self.bench, bits[:THREADS].tobytes()
        if home == "global":
            return bench.pointer(bits.copy())
        if home == "param":
            return bench.made(B64, f"mov.u64 {{}}, {bench.parameter(data, _CELLS)};")
        bench.variables.append(f".const .align {_CELL} .b8 table[{_CELLS}] = {vector(list(map(str, data)))};")
        return bench.made(B64, "mov.u64 {}, table;")

    def compare(self, home: str, probe: Probe) -> None:
        """Global cells are a buffer, which is compared as it is."""
        if home != "global":
            halves = [self.bench.register(B64), self.bench.register(B64)]
            space, address = ("local", "own") if home == "local" else ("shared", self.own)
            self.bench.add(f"ld.{space}.v2.b64 {vector(halves)}, [{address}];")
            for half in halves:
                self.bench.store(B64, half, probe)


class _Attempt:
    """One trial. Whether it has a guard, constants, wide registers and optional operands is drawn at random."""

    def __init__(self, cells: _Cells, trial: Trial, number: int) -> None:
        self.cells, self.bench, self.rng, self.number = cells, cells.bench, cells.bench.rng, number
        self.form, self.op, self.home = trial.form, trial.op, trial.home
        self.effects = self.form.effects_of(self.op)
        self.first = self.effects.accesses[0]
        self.probe = Probe(self.form, self.op, about=f"in {self.home} memory")
        self.given: dict[str, str] = {}
        self.active = np.ones(self.bench.lanes, bool)
        self.sizes, self.offsets = self._extents()

    def _extents(self) -> tuple[Array, Array]:
        """How many bytes each lane accesses, and where in its cell they start."""
        bench, rng, size, lane = self.bench, self.rng, self.first.size, np.arange(self.bench.lanes)
        if self.first.proxy == "async":
            # A multicast writes to several CTAs, so each run of cells has its one sender in the whole cluster.
            self.active = (lane % _RUN == 0) & ((lane // _RUN % CLUSTER == bench.ranks) | (not self.op.multicast))
            sizes = np.minimum(rng.integers(0, 2 * _RUN, bench.lanes), _RUN) * _CELL
            self.given["size"] = bench.given(B32, sizes)
            return sizes, np.zeros_like(sizes)
        if not isinstance(size, int):
            size = _CELL if self.op.cache == "cg" else int(rng.choice([4, 8, 16]))
            self.given["size"] = str(size)
        if rng.random() < 0.25:
            self.active = rng.random(bench.lanes) < 0.6
        offsets = self.cells.offsets[lane // 32 * 32 if self.op.opcode == "ldu" else lane]
        return np.full(bench.lanes, size), offsets // size * size

    def emit(self) -> None:
        bench, effects, op = self.bench, self.effects, self.op
        for role in sources(self.form, op):
            if role.mark != "[" and role.name not in self.given and role.name != "ranks":
                self.given[role.name] = self._operand(role)
        offset = bench.given(B32, self.offsets)
        for access in _data_accesses(effects):
            assert access.role
            is_source = access is not self.first
            home = (access.space or "").partition("::")[0] if is_source else self.home
            self.given[access.role] = self._displaced(*self.cells.filled(home, access, is_source, self.probe), offset)
        if "sync" in effects.modes:
            masks = bench.receivers(self.home == "remote", bool(op.multicast))
            mbarrier = bench.expecting(2 * _CELLS + 8 * self.number, bench.received(self.sizes * self.active, masks))
            self.given["signal"] = f"[{bench.in_shared(mbarrier, self.first.space, self.home == 'remote')}]"
            self.given["ranks"] = bench.given(B16, masks)
        results = {role.name: self._results(role) for role in self.form.results}
        guard = "" if self.active.all() else f"@{bench.given(PRED, self.active)} "
        written = {name: _listed([register for _, register in registers]) for name, registers in results.items()}

        bench.sync(self.first.proxy == "async")
        bench.add(guard + instruction(self.form, op, written, self.given))
        if "sync" in effects.modes:
            bench.wait(mbarrier, self.probe)
        elif effects.issues:
            stem = "cp.async.bulk" if effects.issues == "bulk" else "cp.async"
            bench.add(f"{stem}.commit_group;", f"{stem}.wait_group 0;")
        bench.sync()

        for type, register in (pair for registers in results.values() for pair in registers):
            bench.keep(type, register, self.probe)
        if self.first.mode != "read":
            self.cells.compare(self.home, self.probe)

    def _displaced(self, type: ElementType, cell: str, offset: str) -> str:
        """The address operand, with a part of it written as a constant."""
        constant = int(self.rng.choice([0, 0, 16, -48]))
        moved = self.bench.made(type, f"mad.{'wide' if type is B64 else 'lo'}.u32 {{}}, {offset}, 1, {cell};")
        return f"[{self.bench.made(type, f'sub.s{type.bits} {{}}, {moved}, {constant};')}+{constant}]"

    def _register_type(self, role: Role) -> ElementType:
        type = role.type_in(self.op)
        may_widen = role.loose and type.bits < 64 and (type.kind != "float" or role in self.form.results)
        may_widen = may_widen and not is_wide(self.op)  # ptxas 13.0 can crash on a .v8 load into wider registers
        return (
            TYPES[f"b{self.rng.choice([n for n in (16, 32, 64) if n >= type.bits])}"]
            if may_widen
            else register_type(type)
        )

    def _results(self, role: Role) -> list[tuple[ElementType, str]]:
        type = self._register_type(role)
        before = [self.bench.made(type, f"mov.{type} {{}}, {0x5A5A + i};") for i in range(role.count_in(self.op) or 1)]
        return [(type, register) for register in before]

    def _operand(self, role: Role) -> str:
        bench, rng, cells, type = self.bench, self.rng, self.cells, role.type_in(self.op)
        if role.name == "policy":
            return bench.hint()
        if role.when == "" and rng.random() < 0.3:
            return ""
        if type is PRED:
            return bench.given(PRED, rng.random(bench.lanes) < 0.5)
        if role.name == "wanted":
            wanted = rng.integers(0, self.sizes + 1)
            return str(wanted[0]) if rng.random() < 0.3 else bench.given(B32, wanted)
        values = [cells.elements(True, self.offsets, i) for i in range(role.count_in(self.op) or 1)]
        if self.op.compares and role.name == "b":  # half of the comparisons succeed
            agree = (rng.random(bench.lanes) < 0.5).repeat(len(values[0]) // bench.lanes)
            values = [np.where(agree, cells.elements(False, self.offsets, 0), np.roll(values[0], 2))]
        if type is not B128 and literal(0, type) and rng.random() < 0.2:
            constants = [int(rng.choice(bits)) for bits in values]
            self.probe = replace(self.probe, operands=(*self.probe.operands, *((type, bits) for bits in constants)))
            return _listed([str(literal(bits, type)) for bits in constants])
        wide = self._register_type(role)
        if wide.bits > type.bits:
            values = [bits | random_bits(rng, wide.raw, bench.lanes) << type.bits for bits in values]
        return _listed([bench.given(wide, bits) for bits in values])


def _listed(items: list[str]) -> str:
    return vector(items) if len(items) > 1 else items[0]
