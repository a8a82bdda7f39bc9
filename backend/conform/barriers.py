"""The suite's kernels for barriers and mbarriers. Every count is right by construction, so none can hang."""

from __future__ import annotations

from collections import defaultdict
from functools import cache

import numpy as np
from numpy import ndarray as Array
from numpy.random import Generator

from lanewise.sim.isa.table import Form, Op, forms
from lanewise.specs.architectures import WARP_SIZE, Architecture

from .kernel_builder import THREADS, Case, Probe
from .memory_bench import B32, B64, LEAST_LANES, MemoryBench
from .memory_spellings import in_chunks, memory_forms, sampled
from .spelling import PRED, instruction

_WARPS = THREADS // WARP_SIZE
_TRIES_OF_A_BARRIER = 6
_MOST_ARRIVALS = 6
_MBARRIERS_PER_KERNEL = 16

Spellings = list[tuple[Form, Op]]


@cache
def barrier_groups(arch: Architecture) -> dict[str, Spellings]:
    found: dict[str, Spellings] = defaultdict(list)
    for form, effects in memory_forms(arch):
        if not effects.accesses:
            kind = "cluster" if not effects.barrier else "red" if form.results else "sync"
            found[f"barrier_{kind}"] += [(form, op) for op in form.spellings(arch)]
    return dict(found)


def across_barriers(spellings: Spellings, arch: Architecture, rng: Generator, lanes: int) -> Case:
    """Each thread writes a word before the barrier, and after it reads that of a thread that it has waited for."""
    is_clustered = not spellings[0][0].effects_of(spellings[0][1]).barrier
    bench = MemoryBench(arch, rng, 0, is_clustered)
    own = bench.made(B32, f"mad.lo.u32 {{}}, %thread, 4, {bench.shared};")
    for form, op in spellings * _TRIES_OF_A_BARRIER:
        probe = Probe(form, op)
        bench.add(f"st.shared.b32 [{own}], {bench.given(B32, rng.integers(0, 1 << 32, bench.lanes))};")
        if is_clustered:
            arrives = "arrive" in op.modifiers
            bench.add(*["fence.acq_rel.cluster;"] * (op.order == "relaxed"))
            bench.add(
                *(
                    (f"{op.spelling};", "barrier.cluster.wait;")
                    if arrives
                    else ("barrier.cluster.arrive;", f"{op.spelling};")
                )
            )
            other, space = bench.in_shared(own, "shared::cluster", is_remote=True), "shared::cluster"
        else:
            partners = bench.given(B32, _meet(bench, probe))
            other, space = bench.made(B32, f"mad.lo.u32 {{}}, {partners}, 4, {bench.shared};"), "shared"
        bench.store(B32, bench.made(B32, f"ld.{space}.b32 {{}}, [{other}];"), probe)
        bench.sync()
    return bench.case(4 * THREADS)


def _meet(bench: MemoryBench, probe: Probe) -> Array:
    """Deals the warps into teams, each with a barrier. Returns the thread whose word each thread may then read."""
    rng, form, op, thread = bench.rng, probe.form, probe.op, np.arange(bench.lanes) % THREADS
    only_arrives = op.action == "arrive"
    size = int(rng.choice([2, _WARPS] if only_arrives else [1, 2, _WARPS]))
    order = rng.permutation(_WARPS)
    team, seat = np.divmod(order.argsort()[thread // WARP_SIZE], size)
    numbers = rng.permutation(np.arange(1, 16))[team]
    is_whole = size == _WARPS
    given = {
        "a": str(numbers[0]) if is_whole and rng.random() < 0.5 else bench.given(B32, numbers),
        "threads": rng.choice(
            [
                str(size * WARP_SIZE),
                bench.given(B32, np.array([size * WARP_SIZE])),
                *[""] * (is_whole and not only_arrives),
            ]
        ),
    }
    partners = order[team * size + (seat + 1) % size] * WARP_SIZE + rng.integers(0, WARP_SIZE, bench.lanes)
    if only_arrives:
        waits = bench.given(PRED, seat == 0)
        bench.add(
            f"@!{waits} {instruction(form, op, {}, given)}", f"@{waits} bar.sync {given['a']}, {given['threads']};"
        )
        return np.where(seat == 0, partners, thread)
    results = {}
    if form.results:
        # Some CTAs vote all one way, or .and and .or would each have one answer.
        votes = rng.random(bench.lanes) < rng.choice([0, 0.01, 0.5, 0.99, 1], bench.ctas).repeat(THREADS)
        given["c"] = rng.choice(["", "!"]) + bench.given(PRED, votes)
        type = PRED if op.type is PRED else B32
        results["d"] = bench.register(type)
    bench.add(instruction(form, op, results, given))
    if results:
        bench.store(type, results["d"], probe)
    return partners


@cache
def mbarrier_groups(arch: Architecture) -> dict[str, list[tuple[Form, Op, bool]]]:
    """Each spelling, and whether it is tried on another CTA's mbarrier."""
    found = defaultdict(list)
    for form, effects in memory_forms(arch):
        if effects.modes == {"sync"}:
            for op in sampled(form, arch):
                action = "cp_async" if op.opcode == "cp" else op.modifiers[0]
                may_be_remote = op.space in (None, "shared::cluster") and "shared::cluster" in form.words
                for is_remote in (False, True)[: 1 + (may_be_remote and op.kind != "noComplete" and arch.has("sm_90"))]:
                    found[f"mbarrier_{action}{'_remote' * is_remote}"].append((form, op, is_remote))
    return {
        name: part
        for stem, tried in found.items()
        for name, part in in_chunks(stem, tried, _MBARRIERS_PER_KERNEL).items()
    }


def on_mbarriers(trials: list[tuple[Form, Op, bool]], arch: Architecture, rng: Generator, lanes: int) -> Case:
    bench = MemoryBench(arch, rng, 0, trials[0][2])
    own = bench.made(B32, f"mad.lo.u32 {{}}, %thread, 8, {bench.shared};")
    if trials[0][1].opcode == "cp":
        # With asynchronous arrivals on all 128 at once, an H100 that other processes share sometimes traps.
        bench.add(f"@{bench.given(PRED, np.arange(bench.lanes) % 8 != 0)} ret;")
    for form, op, is_remote in trials:
        _Mbarriers(bench, own, Probe(form, op, about="on another CTA" * is_remote), is_remote).emit()
    return bench.case(8 * THREADS)


class _Mbarriers:
    """Each thread brings an mbarrier of its own into a random state, and the instruction is run on it.

    Its bits are opaque. So the state that it leaves is shown by arriving many times, and noting each parity.
    """

    def __init__(self, bench: MemoryBench, own: str, probe: Probe, is_remote: bool) -> None:
        self.bench, self.own, self.probe, self.op, self.is_remote = bench, own, probe, probe.op, is_remote
        self.has_bytes = bench.arch.has("sm_90")
        self.expected = self._drawn(2, _MOST_ARRIVALS)
        self.pending = self._drawn(1 + (self.op.kind == "noComplete"), self.expected)
        self.owed = self._bytes() * self._drawn(0, self.has_bytes)

    def _drawn(self, least: Array | int, most: Array | int) -> Array:
        """The same in every CTA, so that a thread knows the state of its neighbour's mbarrier."""
        drawn = self.bench.rng.integers(least, np.add(most, 1), LEAST_LANES)
        return np.tile(drawn[:THREADS], LEAST_LANES // THREADS)

    def _bytes(self) -> Array:
        return self._drawn(0, (1 << self._drawn(1, 19)) - 1)

    def emit(self) -> None:
        bench, own, op = self.bench, self.own, self.op
        init = f"mbarrier.init.shared.b64 [{own}], {bench.given(B32, self.expected)};"
        bench.add(init)
        arrivals = self.expected * (self._drawn(1, 2) + (self.pending == self.expected)) - self.pending
        token = self._arrive(arrivals)
        if self.has_bytes:
            bench.add(f"mbarrier.expect_tx.shared.b64 [{own}], {bench.given(B32, self.owed)};")
        inval = f"mbarrier.inval.shared.b64 [{own}];"
        bench.add(*[inval] * ("init" in op.modifiers))

        given = {"a": f"[{bench.in_shared(own, op.space, self.is_remote)}]", **self._operands(token)}
        results = {role.name: bench.register(PRED if role.name == "done" else B64) for role in self.probe.form.results}
        if "state" in results and (self.is_remote or op.space == "shared::cluster"):
            results["state"] = "_"
        bench.sync()
        bench.add(instruction(self.probe.form, op, results, given))
        bench.add(*[init] * ("inval" in op.modifiers))
        bench.sync()

        if "done" in results:
            bench.store(PRED, results["done"], self.probe)
        if (state := results.get("state", "_")) != "_":
            bench.store(PRED, bench.made(PRED, f"mbarrier.test_wait.shared.b64 {{}}, [{own}], {state};"), self.probe)
        if op.kind == "noComplete":
            (counting,) = (form for form in forms()["mbarrier"] if "pending_count" in form.words)
            probe = Probe(counting, next(counting.spellings(bench.arch)), about=f"after {op.spelling}")
            bench.store(B32, bench.made(B32, f"{probe.op.spelling} {{}}, {state};"), probe)
        if op.opcode == "cp":  # its arrival is asynchronous, and only the end of the phase can be waited for
            self._settle_bytes()
            self._arrive(self.pending - op.noinc)
            bench.wait(own, self.probe, bench.given(B32, arrivals // self.expected % 2))
        self._show_state()
        bench.add(inval)

    def _arrive(self, times: Array) -> str:
        """One at a time. Returns the last one's token."""
        bench = self.bench
        left, token, again = bench.given(B32, times), bench.register(B64), bench.register(PRED)
        label = f"arrive{len(bench.lines)}"
        bench.add(
            f"{label}:",
            f"setp.ne.u32 {again}, {left}, 0;",
            f"@{again} mbarrier.arrive.shared.b64 {token}, [{self.own}];",
            f"sub.u32 {left}, {left}, 1;",
            f"@{again} bra {label};",
        )
        return token

    def _operands(self, token: str) -> dict[str, str]:
        """Legal ones for the state. Also notes the bytes that will be owed afterwards."""
        bench, op, rng = self.bench, self.op, self.bench.rng
        if op.phase:
            patience = rng.choice(["", "100"]) if op.action == "try_wait" else ""
            return {"phase": bench.given(B32, self._drawn(0, 1)) if op.parity else token, "patience": patience}
        if "init" in op.modifiers or "inval" in op.modifiers:
            count, self.owed = self._drawn(1, _MOST_ARRIVALS), 0 * self.owed
        elif "expect_tx" in op.modifiers or "complete_tx" in op.modifiers:
            count = np.where(self._drawn(0, 1), self._bytes(), self.owed)
            self.owed = self.owed + (count if "expect_tx" in op.modifiers else -count)
        elif op.kind or (self.has_bytes and rng.random() < 0.7):
            # The last arrival may not be a noComplete one, and a drop must leave someone to arrive.
            most = np.minimum(self.pending - bool(op.kind), self.expected - (op.action == "arrive_drop"))
            count = self._drawn(1, most)
        else:
            return {"count": ""}
        return {"count": bench.given(B32, count)}

    def _settle_bytes(self) -> None:
        for action, sizes in (("complete_tx", self.owed), ("expect_tx", -self.owed)):
            if (sizes > 0).any():
                guard, size = self.bench.given(PRED, sizes > 0), self.bench.given(B32, sizes)
                self.bench.add(f"@{guard} mbarrier.{action}.shared.b64 [{self.own}], {size};")
        self.owed = 0 * self.owed

    def _show_state(self) -> None:
        bench, own = self.bench, self.own
        history, done = bench.made(B32, "mov.u32 {}, 1;"), bench.register(PRED)
        bit, again, label = bench.register(B32), bench.register(PRED), f"show{len(bench.lines)}"
        note = (
            f"mbarrier.test_wait.parity.shared.b64 {done}, [{own}], 0;",
            f"selp.b32 {bit}, 1, 0, {done};",
            f"mad.lo.u32 {history}, {history}, 2, {bit};",
        )
        bench.add(*note)
        self._settle_bytes()
        bench.add(
            f"{label}:",
            *note,
            f"mbarrier.arrive.shared.b64 _, [{own}];",
            f"setp.lt.u32 {again}, {history}, {1 << 2 * _MOST_ARRIVALS + 2};",
            f"@{again} bra {label};",
        )
        bench.store(B32, history, self.probe)
