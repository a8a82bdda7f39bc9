"""How each instruction's accesses count in the memory model."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import numpy as np

from lanewise.ptx.ir import Address, Immediate
from lanewise.sim.check.dependence import is_private
from lanewise.sim.check.provenance import Origin, Provenance
from lanewise.sim.isa.effects import CTA, Access, Queue
from lanewise.sim.program.steps import Program, Step
from lanewise.sim.program.subwords import WORD

from .clocks import Agent


class Strength(IntEnum):
    """Two accesses, one of them a write, race unless they are ordered or `SAFE` holds for their strengths."""

    PLAIN = 0
    PEEK = 1  # a volatile load that only steers branches, though nothing waits on it
    POLL = 2  # a volatile load that a loop waits on
    VOLATILE_WRITE = 3
    ATOMIC = 4
    COUNT = 5  # an atomic that adds, so that a peek sees only part of the sum


SAFE = np.zeros((len(Strength), len(Strength)), bool)
SAFE[Strength.POLL :, Strength.POLL :] = True
SAFE[Strength.VOLATILE_WRITE, Strength.VOLATILE_WRITE] = False
SAFE[Strength.PEEK, Strength.ATOMIC] = SAFE[Strength.ATOMIC, Strength.PEEK] = True

_AGENTS: dict[Queue | None, Agent] = {
    None: Agent.THREAD,
    "cp.async": Agent.COPY,
    "wgmma": Agent.WGMMA,
    "mbarrier": Agent.MBARRIER,
    "bulk": Agent.BULK,
    "tcgen05": Agent.TCGEN05,
}
_MAX_COMMIT_DEPTH = 64


def agent_of(queue: Queue | None, mode: str) -> Agent:
    """Who must be known to have got past an access."""
    return Agent.BULK_READ if (queue, mode) == ("bulk", "read") else _AGENTS[queue]


def queue_of(step: Step, access: Access) -> Queue | None:
    """A copy may read its tensor map as late as its data."""
    return step.effects.accesses[0].queue if access.proxy == "tensormap" else access.queue


@dataclass(frozen=True)
class Site:
    """One kind of access by one step: a cp.async has two."""

    step: Step
    access: Access
    strength: Strength
    sight: Agent  # the columns in which it must know of threads' earlier writes

    @property
    def writes(self) -> bool:
        return self.access.mode != "read"

    @property
    def scope(self) -> int:
        return self.step.effects.scope

    @property
    def is_coherent(self) -> bool:
        return self.access.is_coherent

    @cached_property
    def queue(self) -> Queue | None:
        return queue_of(self.step, self.access)

    @cached_property
    def agent(self) -> Agent:
        return agent_of(self.queue, self.access.mode)

    @property
    def observes(self) -> bool:
        """Whether its thread learns the value there, and so comes after the atomics that made that value."""
        return self.strength >= Strength.POLL and self.step.result_is_used

    @property
    def noun(self) -> str:
        verb = "atomic" if self.access.mode == "update" else self.access.mode
        if self.agent is Agent.THREAD:
            return verb
        if self.access.proxy == "tensormap":
            return "read of a tensor map"
        return f"{self.queue if self.agent in (Agent.COPY, Agent.TCGEN05, Agent.WGMMA) else 'asynchronous'} {verb}"


class MemoryModel:
    """The parts of the memory model that a program uses. The checker pays for no others."""

    def __init__(self, program: Program, provenance: Provenance) -> None:
        self.provenance, self.dependence = provenance, provenance.dependence
        steps = self.steps = program.steps
        self._accesses = accesses = {access for step in steps for access in step.effects.accesses}
        self.agents = _agents(steps, accesses)
        self.commit_depth = 1 + min(max(map(_groups_left_pending, steps)), _MAX_COMMIT_DEPTH)
        self.strong = [step for step in steps if step.effects.is_strong]
        self.waits = [step for step in steps if step.effects.polls and "sync" in step.effects.modes]  # at mbarriers
        self.signals = any(step.result_is_used for step in self.strong)

    def site(self, step: Step, access: Access, space: str) -> Site:
        """`space` is where the access landed."""
        strength, sight = self.strength(step, access), Agent.THREAD
        if access.proxy == "async":
            sight = Agent.FENCED_THREAD if space == "shared" else Agent.FENCED_GLOBAL
        elif Agent.PUBLISHED in self.agents and access.mode == "read" and strength is Strength.PLAIN:
            sight = Agent.PUBLISHED
        return Site(step, access, strength, sight)

    def strength(self, step: Step, access: Access) -> Strength:
        effects = step.effects
        if effects.strength != "volatile":
            is_atomic = effects.is_strong or access.mode == "update"
            return Strength.COUNT if effects.update == "count" else Strength.ATOMIC if is_atomic else Strength.PLAIN
        if access.mode != "read":
            return Strength.VOLATILE_WRITE
        # Waiting on a volatile flag is synchronisation. Passing data through volatile memory is not.
        if self.is_poll(step):
            return Strength.POLL
        return Strength.PLAIN if step in self._giving_data else Strength.PEEK

    def is_poll(self, step: Step) -> bool:
        return step in self._polls

    def is_heeded(self, wait: Step) -> bool:
        """Whether anything hangs on a wait's result. If not, the thread goes on whether or not the phase is over."""
        return wait in self.dependence.deciding

    @cached_property
    def peeks(self) -> dict[Step, set[Step]]:
        """The waits after which a thread goes on for a while whatever the result, with the steps that heed each."""
        dependence, found = self.dependence, {}
        for wait in filter(self.is_heeded, self.waits):
            heeding = {
                use for use, role in dependence.uses(wait) if dependence.decides(use, role) or use in self.relays
            }
            between = dependence.ahead_of(wait, heeding)
            if any(step.effects.barrier or not is_private(step) for step in between):
                found[wait] = heeding
        return found

    @cached_property
    def swap_loops(self) -> set[Step]:
        """The steps that give a compare-and-swap the value that it expects."""
        return self.dependence.feeding(lambda use, role: use.effects.update == "compare" and role == "b")

    @cached_property
    def relays(self) -> set[Step]:
        """The shuffles and votes by which one lane tells the others what it has polled."""
        polls = [step for step in self.steps if step.effects.polls and step.result_is_used]
        exchanges = {step for step in self.steps if step.form.sync == "members" and step.writes}
        if not (polls and exchanges):
            return set()
        return exchanges.intersection(step for step, _ in self.dependence.uses(*polls))

    @cached_property
    def increments(self) -> dict[Step, dict[Step, bool]]:
        """The stores of a sum, each with the loads of its terms that may be from the same place.

        With each load goes whether it may be another thread's, handed over by a shuffle or through shared memory.
        """
        terms = self.dependence.terms
        stores = [s for s in self.steps if s.effects.modes == {"write"} and "b" in s.reads and not is_private(s)]
        staged: dict[frozenset[Origin], dict[Step, bool]] = defaultdict(dict)  # the loads that reach shared memory
        for store in filter(_may_be_shared, stores):
            staged[self._origins(store)] |= dict.fromkeys(terms(store, "b", is_sum=True), True)
        found = {}
        for store in stores:
            origins, loads = self._origins(store), terms(store, "b")
            sources = {self._origins(load) for load in loads if _may_be_shared(load)}
            for place, relayed in staged.items():
                if any(_may_meet(place, source) and source != origins for source in sources):
                    loads = relayed | loads
            if loads := {load: far for load, far in loads.items() if _may_meet(origins, self._origins(load))}:
                found[store] = loads
        return found

    @cached_property
    def has_narrow_accesses(self) -> bool:
        narrow = (access for access in self._accesses if isinstance(access.size, int) and access.size < WORD)
        return any(not (access.space or "").startswith(("local", "param", "const")) for access in narrow)

    @cached_property
    def _polls(self) -> set[Step]:
        """Compilers peel a loop's first test, so a load counts too if it steers by what a loop waits on."""
        steering = [step for step in self.strong if step.effects.polls and step in self.dependence.steering]
        spins = [step for step in steering if self.dependence.is_spin(step)]
        awaited = {self._origins(step) for step in spins}
        places = {place for step in spins for place in (step.operands["a"], step.instruction.location) if place}

        def is_peeled(step: Step) -> bool:
            if step in self._giving_data:
                return not places.isdisjoint((step.operands["a"], step.instruction.location))
            return any(_may_meet(self._origins(step), origins) for origins in awaited)

        return set(filter(is_peeled, steering))

    @cached_property
    def _giving_data(self) -> set[Step]:
        passes_on = self.dependence.passes_on
        return self.dependence.feeding(
            lambda use, role: role != "guard" and bool(use.effects.accesses) and not passes_on(use)
        )

    def _origins(self, step: Step) -> frozenset[Origin]:
        address = step.operands.get(step.effects.accesses[0].role or "")
        return self.provenance.of(step, address) if isinstance(address, Address) else frozenset()


def _may_meet(a: frozenset[Origin], b: frozenset[Origin]) -> bool:
    return not a or not b or not a.isdisjoint(b)


def _may_be_shared(step: Step) -> bool:
    return step.effects.accesses[0].space != "global"


def may_arrive_out_of_scope(step: Step) -> bool:
    """Whether it is an arrival for its own CTA's scope, at an mbarrier that may be another's."""
    effects = step.effects
    is_narrow = effects.arrives == "thread" and effects.scope == CTA
    return is_narrow and effects.accesses[0].space in (None, "shared::cluster")


def _agents(steps: list[Step], accesses: set[Access]) -> list[Agent]:
    found = {Agent.THREAD, Agent.PROGRESS, *(agent_of(access.queue, access.mode) for access in accesses)}
    if any(access.mode == "sync" for access in accesses):
        found.add(Agent.MBARRIER)
    if any(map(may_arrive_out_of_scope, steps)):
        found.add(Agent.PUBLISHED)
    if any(access.proxy == "async" for access in accesses):
        if any(step.effects.fence == "async" and "global" in step.effects.fenced_spaces for step in steps):
            found.add(Agent.FENCED_GLOBAL)
        found |= {Agent.FENCED_THREAD, Agent.FENCED_COPY} if Agent.COPY in found else {Agent.FENCED_THREAD}
    return sorted(found)


def _groups_left_pending(step: Step) -> int:
    pending = step.operands.get("pending") if step.effects.waits else None
    return pending.value if isinstance(pending, Immediate) else 0
