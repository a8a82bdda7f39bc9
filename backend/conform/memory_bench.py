"""A bench for instructions that touch memory: buffers of its own, clusters, and waits that cannot hang."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import ndarray as Array
from numpy.random import Generator

from lanewise.specs.architectures import Architecture
from lanewise.specs.types import TYPES, ElementType

from .kernel_builder import THREADS, Bench, Probe
from .spelling import PRED

B16, B32, B64, B128 = (TYPES[f"b{bits}"] for bits in (16, 32, 64, 128))
CLUSTER = 4
LEAST_LANES = CLUSTER * THREADS
_MOST_POLLS = 1 << 18


class MemoryBench(Bench):
    """In a cluster, a CTA's neighbour is the one of the next rank."""

    def __init__(self, arch: Architecture, rng: Generator, lanes: int, is_clustered: bool) -> None:
        super().__init__(arch, max(lanes // LEAST_LANES, 1) * LEAST_LANES)
        self.rng, self.cluster = rng, CLUSTER if is_clustered else None
        self.ctas = self.lanes // THREADS
        self.ranks = np.arange(self.lanes) // THREADS % CLUSTER
        self.first = self.made(PRED, "setp.eq.u32 {}, %thread, 0;")
        self.shared = self.made(B32, "mov.u32 {}, memory;")
        self.neighbour = self.given(B32, (self.ranks + 1) % CLUSTER)

    def made(self, type: ElementType, line: str) -> str:
        """A new register, written by the line in which it stands for `{}`."""
        register = self.register(type)
        self.add(line.replace("{}", register))
        return register

    def given(self, type: ElementType, bits: Array) -> str:
        """As `load`, from one value for each lane or for each CTA. A b128 comes as two u64 for each lane."""
        if type is B128:
            low, high = (self.load(B64, half) for half in bits.reshape(-1, 2).T)
            return self.made(B128, f"mov.b128 {{}}, {{{low}, {high}}};")
        return self.load(type, bits.repeat(self.lanes // len(bits)))

    def keep(self, type: ElementType, register: str, probe: Probe) -> None:
        """As `store`, and for b128 too."""
        if type is not B128:
            return self.store(type, register, probe)
        halves = self.register(B64), self.register(B64)
        self.add(f"mov.b128 {{{', '.join(halves)}}}, {register};")
        for half in halves:
            self.store(B64, half, probe)

    def parameter(self, value: Any, size: int | None = None, probe: Probe | None = None) -> str:
        """The name of a new one: a pointer, or a value of `size` bytes. An array of one row may be a probe's result."""
        name = f"argument{len(self.arguments)}"
        self.arguments[name] = f".u64 {name}" if size is None else f".align 64 .b8 {name}[{size}]", value
        if probe:
            self.rows[name].append(probe)
        return name

    def pointer(self, value: Any, probe: Probe | None = None) -> str:
        """A register with the address of a new argument. It is both global and generic."""
        return self.made(B64, f"ld.param.u64 {{}}, [{self.parameter(value, probe=probe)}];")

    def in_shared(self, address: str, space: str | None, is_remote: bool = False) -> str:
        """An address of this CTA's shared memory as an instruction of that space takes it, or its neighbour's twin."""
        if is_remote:
            address = self.made(B32, f"mapa.shared::cluster.u32 {{}}, {address}, {self.neighbour};")
        if space:
            return address
        wide = self.made(B64, f"cvt.u64.u32 {{}}, {address};")
        return self.made(B64, f"cvta.shared{'::cluster' * is_remote}.u64 {{}}, {wide};")

    def hint(self) -> str:
        return self.made(B64, "createpolicy.fractional.L2::evict_last.b64 {}, 0.5;")

    def sync(self, for_async_proxy: bool = False) -> None:
        if for_async_proxy:
            self.add("fence.proxy.async;")
        self.add(*(("barrier.cluster.arrive;", "barrier.cluster.wait;") if self.cluster else ("bar.sync 0;",)))

    def expecting(self, offset: int, sizes: Array) -> str:
        """The address of a new mbarrier, whose phase ends when each CTA has been sent that many bytes."""
        address, size = self.made(B32, f"add.u32 {{}}, {self.shared}, {offset};"), self.given(B32, sizes)
        self.add(
            f"@{self.first} mbarrier.init.shared.b64 [{address}], 1;",
            f"@{self.first} mbarrier.arrive.expect_tx.shared.b64 _, [{address}], {size};",
        )
        return address

    def wait(self, mbarrier: str, probe: Probe, parity: str = "0") -> None:
        """Whether the phase ended is a result: a wrong count of bytes shows as a difference, and not as a hang."""
        self.sync()
        polls, done, again = self.made(B32, "mov.u32 {}, 0;"), self.register(PRED), self.register(PRED)
        label, order = f"poll{len(self.lines)}", ".acquire.cluster" * bool(self.cluster)
        self.add(
            f"{label}:",
            f"mbarrier.test_wait.parity{order}.shared.b64 {done}, [{mbarrier}], {parity};",
            f"add.u32 {polls}, {polls}, 1;",
            f"setp.lt.and.u32 {again}, {polls}, {_MOST_POLLS}, !{done};",
            f"@{again} bra {label};",
        )
        self.store(PRED, done, probe)

    def received(self, sizes: Array, masks: Array) -> Array:
        """The bytes that each CTA gets, if each lane sends its size to the ranks in its mask."""
        sent = sizes[:, None] * (masks[:, None] >> np.arange(CLUSTER) & 1)
        return sent.reshape(-1, LEAST_LANES, CLUSTER).sum(1).reshape(-1)

    def receivers(self, is_remote: bool, is_multicast: bool) -> Array:
        """For each lane, a mask of the ranks that it writes to."""
        if is_multicast:
            return self.rng.integers(1, 1 << CLUSTER, self.lanes)
        return 1 << (self.ranks + is_remote) % CLUSTER
