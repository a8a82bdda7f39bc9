"""How each instruction's accesses count in the memory model."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

from lanewise.ptx.ir import Immediate
from lanewise.sim.check.dependence import Dependence
from lanewise.sim.isa.effects import GPU, Access, Queue
from lanewise.sim.program.steps import Program, Step

from .clocks import Agent


class Strength(IntEnum):
    """Two accesses race unless they are ordered, or their strengths add up to `SAFE`."""

    PLAIN = 0
    VOLATILE_PEEK = 1  # a volatile load that steers a branch, though nothing waits on it
    VOLATILE = 2
    ATOMIC = 3


SAFE = 2 * Strength.VOLATILE


_AGENTS: dict[Queue | None, Agent] = {
    None: Agent.THREAD,
    "cp.async": Agent.COPY,
    "wgmma": Agent.WGMMA,
    "mbarrier": Agent.MBARRIER,
    "bulk": Agent.BULK,
}
_MAX_COMMIT_DEPTH = 64


def agent_of(access: Access) -> Agent:
    """Who must be known to have got past an access."""
    return Agent.BULK_READ if (access.queue, access.mode) == ("bulk", "read") else _AGENTS[access.queue]


@dataclass(frozen=True)
class Site:
    """One kind of access by one step: a cp.async has two."""

    step: Step
    access: Access
    strength: Strength
    needs_proxy_fence: bool

    @property
    def writes(self) -> bool:
        return self.access.mode != "read"

    @property
    def agent(self) -> Agent:
        return agent_of(self.access)

    @property
    def observes(self) -> bool:
        """Whether its thread learns the value there, and so comes after the atomics that made that value."""
        return self.strength >= Strength.VOLATILE and self.step.result_is_used

    @property
    def noun(self) -> str:
        verb = "atomic" if self.access.mode == "update" else self.access.mode
        if self.agent is Agent.THREAD:
            return verb
        return f"{self.access.queue if self.agent in (Agent.COPY, Agent.WGMMA) else 'asynchronous'} {verb}"


class MemoryModel:
    """The parts of the memory model that a program uses. The checker pays for no others."""

    def __init__(self, program: Program, dependence: Dependence) -> None:
        self.dependence = dependence
        steps = program.steps
        accesses = {access for step in steps for access in step.effects.accesses}
        self.uses_async_proxy = any(access.proxy == "async" for access in accesses)
        self.agents = _agents(accesses, self.uses_async_proxy)
        self.commit_depth = 1 + min(max(map(_groups_left_pending, steps)), _MAX_COMMIT_DEPTH)
        self._fences_global_proxy = any(
            step.effects.fence == "async" and "global" in step.effects.fenced_spaces for step in steps
        )

        strong = [step for step in steps if step.effects.is_strong]
        self.signals = bool(strong)
        self.waits_on_memory = any(map(dependence.is_spin, strong))
        self.has_narrow_scopes = any(step.effects.scope < GPU for step in strong)
        self._compares = any(step.effects.update == "compare" for step in strong)

        # Waiting on a volatile flag is synchronisation. Passing data through volatile memory is not.
        volatile = [step for step in strong if step.effects.strength == "volatile" and "read" in step.effects.modes]
        spins = any(map(dependence.is_spin, volatile))
        self._volatile_data = {step for step in volatile if not (spins and step in dependence.steering)}

    @property
    def reads_imply_fences(self) -> bool:
        """Volatile loads pass by the cache, so code in CUDA's manual puts no fence between a flag and them."""
        return bool(self._volatile_data)

    def site(self, step: Step, access: Access, space: str) -> Site:
        """`space` is where the access landed. Proxy fences for global memory are not followed, but trusted."""
        needs_fence = access.proxy == "async" and (space == "shared" or not self._fences_global_proxy)
        return Site(step, access, self._strength(step, access), needs_fence)

    def _strength(self, step: Step, access: Access) -> Strength:
        if step in self._volatile_data:
            return Strength.VOLATILE_PEEK if step in self._guarding else Strength.PLAIN
        if step.effects.strength == "volatile":
            return Strength.VOLATILE
        if step.effects.is_strong or access.mode == "update" or self._starts_a_swap(step):
            return Strength.ATOMIC
        return Strength.PLAIN

    def _starts_a_swap(self, step: Step) -> bool:
        """A compare-and-swap loop starts from a plain load, and the swap fails if that was stale."""
        return self._compares and not step.form.sync and step in self._compared

    @cached_property
    def _guarding(self) -> set[Step]:
        return self.dependence.feeding(lambda use, role: role == "guard")

    @cached_property
    def _compared(self) -> set[Step]:
        return self.dependence.feeding(lambda use, role: use.effects.update == "compare" and role == "b")


def _agents(accesses: set[Access], uses_async_proxy: bool) -> list[Agent]:
    found = {Agent.THREAD, *map(agent_of, accesses)}
    if any(access.mode == "sync" for access in accesses):
        found.add(Agent.MBARRIER)
    if uses_async_proxy:
        found |= {Agent.FENCED_THREAD, Agent.FENCED_COPY} if Agent.COPY in found else {Agent.FENCED_THREAD}
    return sorted(found)


def _groups_left_pending(step: Step) -> int:
    pending = step.operands.get("pending") if step.effects.waits else None
    return pending.value if isinstance(pending, Immediate) else 0
