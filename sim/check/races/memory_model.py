"""How each instruction's accesses count in the memory model."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

from lanewise.sim.check.dependence import Dependence
from lanewise.sim.program.decode import Program, Step

from .clocks import Agent
from .knowledge import CLUSTER, CTA, GPU

_SCOPES = {"cta": CTA, "cluster": CLUSTER}


class Strength(IntEnum):
    """Two accesses race unless they are ordered, or their strengths add up to `SAFE`."""

    PLAIN = 0
    VOLATILE_PEEK = 1  # a volatile load that steers a branch, though nothing waits on it
    VOLATILE = 2
    ATOMIC = 3


SAFE = 2 * Strength.VOLATILE


@dataclass(frozen=True)
class Site:
    """One kind of access by one step: a cp.async has two."""

    step: Step
    writes: bool
    strength: Strength
    scope: int
    agent: Agent  # who must be known to have got past it
    is_async_proxy: bool

    @property
    def observes(self) -> bool:
        """Whether its thread learns the value there, and so comes after the atomics that made that value."""
        return self.strength >= Strength.VOLATILE and any(slot not in self.step.dead for slot in self.step.writes)

    @property
    def noun(self) -> str:
        verb = "atomic" if self.writes and self.step.op.operation else "write" if self.writes else "read"
        if self.agent is Agent.THREAD:
            return verb
        return f"{ {Agent.COPY: 'cp.async', Agent.WGMMA: 'wgmma'}.get(self.agent, 'asynchronous') } {verb}"


def scope_of(step: Step) -> int:
    return _SCOPES.get(step.op.scope, GPU)


class MemoryModel:
    """The parts of the memory model that a program uses."""

    def __init__(self, program: Program, dependence: Dependence) -> None:
        self.dependence = dependence
        steps = program.steps
        spellings = {step.op.spelling for step in steps}

        def uses(*starts: str) -> bool:
            return any(spelling.startswith(starts) for spelling in spellings)

        copies = any(step.op.opcode == "cp" and step.op.cache for step in steps)
        self.uses_async_proxy = uses("cp.async.bulk", "cp.reduce", "wgmma")
        wanted = {
            Agent.COPY: copies,
            Agent.FENCED_THREAD: self.uses_async_proxy,
            Agent.FENCED_COPY: self.uses_async_proxy and copies,
            Agent.BULK_READ: any("bulk_group" in spelling for spelling in spellings),
            Agent.BULK: any("bulk_group" in spelling for spelling in spellings),
            Agent.WGMMA: uses("wgmma"),
            Agent.MBARRIER: any("mbarrier" in spelling for spelling in spellings),
        }
        self.agents = [agent for agent in Agent if wanted.get(agent, True)]
        self.signals = any(step.is_strong for step in steps)
        self.waits_on_memory = any(step.is_strong and dependence.is_spin(step) for step in steps)
        self.has_narrow_scopes = any(step.is_strong and scope_of(step) < GPU for step in steps)
        self.fences_global_proxy = bool(spellings & {"fence.proxy.async", "fence.proxy.async.global"})
        waits = [step for step in steps if "wait_group" in step.op.modifiers]
        self.commit_depth = 1 + min(max([0, *(step.readers[0](None) for step in waits)]), 64)  # type: ignore[arg-type]

        # Waiting on a volatile flag is synchronisation. Passing data through volatile memory is not.
        volatile = [step for step in steps if step.op.opcode == "ld" and step.op.order == "volatile"]
        spins = any(dependence.is_spin(step) for step in volatile)
        self._volatile_data = {step for step in volatile if not (spins and dependence.branches_on(step))}
        self._compares = any(step.op.compares for step in steps)

    @property
    def reads_imply_fences(self) -> bool:
        """Volatile loads pass by the cache, so code in CUDA's manual puts no fence between a flag and them."""
        return bool(self._volatile_data)

    def site(self, step: Step, writes: bool, queue: str | None, space: str) -> Site:
        agents = {"cp.async": Agent.COPY, "wgmma": Agent.WGMMA, "mbarrier": Agent.MBARRIER}
        agent = (
            (Agent.BULK if writes else Agent.BULK_READ) if queue == "bulk" else agents.get(queue or "", Agent.THREAD)
        )
        is_async_proxy = queue == "wgmma" or "bulk" in step.op.modifiers
        checked = is_async_proxy and queue != "tensormap" and (space == "shared" or not self.fences_global_proxy)
        return Site(step, writes, self._strength(step, writes), scope_of(step), agent, checked)

    def _strength(self, step: Step, writes: bool) -> Strength:
        if step in self._volatile_data:
            steers = any(role == "guard" for _, role in self.dependence.uses(step))
            return Strength.VOLATILE_PEEK if steers else Strength.PLAIN
        if step.op.order == "volatile":
            return Strength.VOLATILE
        if step.is_strong or (writes and step.op.operation):
            return Strength.ATOMIC
        # A compare-and-swap loop starts from a plain load, and the swap fails if that was stale.
        guesses = self._compares and any(use.op.compares and role == "b" for use, role in self.dependence.uses(step))
        return Strength.ATOMIC if guesses and step.op.opcode == "ld" else Strength.PLAIN
