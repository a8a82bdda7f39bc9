"""What to say of two accesses that conflict: the cause, and the least that would order them."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from lanewise.sim.check.languages import BY_THE_COMPILER
from lanewise.sim.check.report import Log
from lanewise.sim.engine.faults import Kind, Thread
from lanewise.sim.isa.effects import CLUSTER, CTA, GPU
from lanewise.sim.program.steps import Step

from .clocks import Agent
from .conflicts import INCOHERENT, UNFENCED_READ
from .knowledge import Knowledge
from .memory_model import Site, Strength
from .ordering import Ordering

_WIDEN = "widen the scope"
_ACROSS_CTAS = "give each CTA its own elements, use atomics, or signal with a release and an acquire"


@dataclass(frozen=True)
class Side:
    site: Site
    thread: Thread
    index: int  # of the thread in its batch


@dataclass(frozen=True)
class Explanation:
    kind: Kind
    headline: str  # with a gap for the address
    fix: str
    remedy: Hashable = None  # conflicts with the same one are one finding; without one, those that share a line are


@dataclass(frozen=True)
class Clash:
    ordering: Ordering
    log: Log
    knowledge: Knowledge  # of the later access's batch
    earlier: Side
    later: Side
    is_near: bool  # both are in one cluster, and so in that batch
    stamp: int  # of the earlier access
    space: str

    def explain(self, why: int, is_lost_update: bool) -> Explanation:
        earlier, later, words = self.earlier.site, self.later.site, self.log.language
        if why == INCOHERENT:
            headline = "a non-coherent load of {} may miss what this launch has written there"
            return Explanation(Kind.RACE, headline, words.coherent_load, self._cause(later.step))
        if why == UNFENCED_READ:
            headline = (
                f"the {later.noun} of {{}} is in the async proxy, and no proxy fence lets it see an earlier write"
            )
            return Explanation(Kind.ASYNC_HAZARD, headline, self._automatic() or self._proxy_fence())
        if earlier.agent is not Agent.THREAD:
            headline = f"the {later.noun} of {{}} does not wait for the {earlier.noun} before it"
            fix = self._automatic() or self._wait()
            return Explanation(Kind.ASYNC_HAZARD, headline, fix, (self._cause(earlier.step), earlier.writes, fix))
        a, b = self.earlier.thread, self.later.thread
        who = "CTAs" if a.cta != b.cta else "warps" if a.warp != b.warp else "lanes"
        both = f"two {later.noun}s" if earlier.noun == later.noun else f"the {earlier.noun} and the {later.noun}"
        kind = Kind.RACE if later.agent is Agent.THREAD else Kind.ASYNC_HAZARD
        headline = f"{both} of {{}} by different {who} are not ordered"
        if min(earlier.strength, later.strength) >= Strength.ATOMIC:
            return Explanation(kind, headline, f"{_WIDEN} of both to one that holds both CTAs", _WIDEN)
        if signal := self._signal():
            send, fix = signal
            return Explanation(kind, headline, fix, _WIDEN if fix.startswith(_WIDEN) else self._cause(send))
        if is_lost_update and earlier.step is later.step:
            return Explanation(kind, f"{headline}, so an update is lost", "use an atomic, as several threads add to it")
        return Explanation(kind, headline, self._automatic() or self._barrier(who))

    def _cause(self, step: Step) -> Hashable:
        return self.log.cause(step.instruction)

    def _line(self, step: Step) -> str:
        return self.log.line(step.instruction)

    def _automatic(self) -> str | None:
        """The advice for an author who has no say in shared memory or in asynchronous operations."""
        sites = [site for site in (self.earlier.site, self.later.site) if site.agent is not Agent.THREAD]
        if not self.log.language.is_automatic or (self.space == "global" and not sites):
            return None
        if self.space == "shared":
            return BY_THE_COMPILER
        if self.earlier.thread.cta != self.later.thread.cta:
            return _ACROSS_CTAS
        if any(site.agent is Agent.COPY for site in sites):
            return "the load was pipelined, and so moved ahead of earlier rounds' stores: give its loop num_stages=1"
        return "descriptors are not ordered with other accesses: use tl.load and tl.store for what the kernel rereads"

    def _proxy_fence(self) -> str:
        model, fence = self.ordering.model, self.log.language.proxy_fence
        fences = [s for s in model.steps if s.effects.fence == "async" and self.space in s.effects.fenced_spaces]
        verb = f"move or repeat the {fence} of {self._line(fences[0])}: it must come" if fences else f"put {fence}"
        return f"{verb} after the write, before the barrier that leads to the read"

    def _wait(self) -> str:
        site, thread, knowledge, words = self.earlier.site, self.earlier.index, self.knowledge, self.log.language
        model = self.ordering.model
        if not self.is_near:
            return f"{_ACROSS_CTAS} once the {site.noun} is complete"
        if site.agent is Agent.MBARRIER:
            waits = [step for step in model.steps if step.effects.polls and "sync" in step.effects.modes]
            if ignored := [step for step in waits if not model.is_heeded(step)]:
                return f"repeat the wait at {self._line(ignored[0])} until it succeeds: it may return early"
            check = "; check which mbarrier, parity and byte count the wait has" if waits else ""
            return f"the access must follow the phase of the copy's mbarrier that counts its bytes{check}"
        queue, what = site.queue or "", "the wgmma" if site.agent is Agent.WGMMA else "the copy"
        wait = words.waits["bulk read" if site.agent is Agent.BULK_READ else queue]
        is_own = self.earlier.thread == self.later.thread
        if knowledge.own[site.agent, thread] >= self.stamp:
            return f"{what} has been waited for, but only by its own thread: put {words.barrier} after the wait"
        then = "" if is_own else ", before the barrier or arrival that lets the other thread on"
        if knowledge.committed(queue, thread) < self.stamp and queue in words.commits:
            if commits := model.dependence.onward(site.step, (s for s in model.steps if s.effects.commits == queue)):
                return f"commit {what} and wait for it ({wait}) first{then}: {self._line(commits[0])} comes too late"
            return f"commit {what} and wait for it ({words.commits[queue]}, then {wait}){then}"
        if site.agent is Agent.BULK and knowledge.own[Agent.BULK_READ, thread] >= self.stamp:
            return f"the wait covers only the copy's source: make the {wait} cover its writes too{then}"
        if waits := [step for step in model.steps if step.effects.waits == queue]:
            nearest = min(waits, key=lambda step: abs(step.pc - self.later.site.step.pc))
            return f"the {wait} at {self._line(nearest)} must come first{then}, and leave fewer groups pending"
        return f"wait for {what} ({wait}){then}"

    def _signal(self) -> tuple[Step, str] | None:
        """If a lock or a flag stands between the accesses, its signal and what that lacks."""
        model, words, executed = self.ordering.model, self.log.language, self.ordering.executors
        first, then, dependence = self.earlier.site.step, self.later.site.step, model.dependence
        others = [s for s in model.strong if s not in (first, then) and model.strength(s, s.effects.accesses[0])]
        sends = dependence.onward(first, (step for step in others if step.effects.modes != {"read"}))
        receives = [step for step in others if step in dependence.deciding and dependence.leads_to(step, then)]
        if not (sends and receives):
            return None
        send = min(sends, key=lambda step: (step.pc < first.pc, abs(step.pc - first.pc)))
        receive = min(receives, key=lambda step: (step.pc > then.pc, abs(step.pc - then.pc)))
        fences = [step for step in model.steps if step.effects.fence == "generic"]
        before = [f for f in dependence.onward(first, fences) if f.effects.releases and dependence.leads_to(f, send)]
        after = [f for f in dependence.onward(receive, fences) if f.effects.acquires and dependence.leads_to(f, then)]
        releases, acquires = before + [send] * send.effects.releases, after + [receive] * receive.effects.acquires
        sent, seen = f"the signal at {self._line(send)}", f"the read of the signal at {self._line(receive)}"
        lacks = [f"{sent} releases nothing: {words.release}"] * (not releases)
        if not acquires and self.later.site.step.effects.strength != "volatile":
            lacks.append(f"{seen} acquires nothing: {words.acquire}")
        needed = CTA if self.earlier.thread.cta == self.later.thread.cta else CLUSTER if self.is_near else GPU
        for steps in ([send], [receive], releases, acquires):
            if steps and not lacks and max(step.effects.scope for step in steps) < needed:
                lacks.append(f"{_WIDEN} at {self._line(steps[0])} to one that holds both threads")
        barriers = [step for step in model.steps if step.effects.barrier]
        for side, signal, start, end, where in (
            (self.earlier, send, first, send, f"before {sent}"),
            (self.later, receive, receive, then, f"after {seen}"),
        ):
            is_between = any(start.pc < step.pc < end.pc for step in barriers)
            if signal in executed and not executed[signal][side.index % self.knowledge.per_cta] and not is_between:
                lacks.append(f"put {words.barrier} {where}, which covers only the thread that executes it")
        unordered = f"{sent} does not order them: both must be inside the lock, or the wait must cover every writer"
        return send, "; and ".join(lacks) or unordered

    def _barrier(self, who: str) -> str:
        earlier, later, words = self.earlier.site, self.later.site, self.log.language
        if who == "CTAs":
            return f"put {words.cluster_barrier} between them" if self.space == "shared" else _ACROSS_CTAS
        if earlier.step is later.step:
            return "give each thread its own element, or use an atomic; in a loop, put a barrier between the rounds"
        time, pc = self.knowledge.partial_barrier[:, self.later.index]
        fix = f"put {words.barrier if who == 'warps' else words.warp_barrier} between them"
        if time > self.stamp:
            step = self.ordering.model.steps[pc]
            if who == "lanes" or step.effects.barrier:
                return f"the barrier at {self._line(step)} leaves one of the two threads out: widen it to both"
            return f"the barrier at {self._line(step)} joins only one warp: make it {words.barrier}"
        if who == "lanes" and words.warp_barrier != words.barrier:
            fix += ", or a CTA barrier if other warps join in"
        is_update = self._cause(earlier.step) == self._cause(later.step) and earlier.writes != later.writes
        if is_update and not (earlier.strength or later.strength):
            fix += ". If several threads update this one element, use an atomic instead"
        return fix
