"""What to say of two accesses that conflict: the cause, and the least that would order them."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from lanewise.ptx.ir import Immediate
from lanewise.sim.check.languages import BY_THE_COMPILER
from lanewise.sim.check.report import Log
from lanewise.sim.engine.faults import Kind, Thread
from lanewise.sim.isa.effects import CLUSTER, CTA, GPU
from lanewise.sim.program.steps import Step
from lanewise.specs.architectures import WARP_SIZE

from .clocks import Agent
from .conflicts import INCOHERENT, UNFENCED_READ
from .knowledge import Knowledge
from .memory_model import Site, Strength, may_arrive_out_of_scope
from .ordering import Ordering
from .tensor_memory import committing

ANOTHER_LANE_WAITS = "the wait at {} covers only its own thread's copies: let the lane that issued this one execute it"
_WIDEN = "widen the scope"
_UNORDERED = "does not order them: both must be inside the lock, or the wait must cover every writer"
_ACROSS_CTAS = "give each CTA its own elements, use atomics, or signal with a release and an acquire"


@dataclass(frozen=True)
class Side:
    site: Site
    thread: Thread
    index: int  # of the thread in its batch
    cluster: int  # its number in the grid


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
    stamp: int  # of the earlier access
    space: str

    @property
    def is_near(self) -> bool:
        """Whether both are in one cluster, and so in that batch."""
        return self.earlier.cluster == self.later.cluster

    def explain(self, why: int, is_lost_update: bool) -> Explanation:
        earlier, later, words = self.earlier.site, self.later.site, self.log.language
        if why == INCOHERENT:
            headline = "a non-coherent load of {} may miss what this launch has written there"
            return Explanation(Kind.RACE, headline, words.coherent_load, self._cause(later.step))
        if why == UNFENCED_READ and later.sight is Agent.PUBLISHED:
            headline = f"the {later.noun} of {{}} may miss another CTA's {earlier.noun}"
            return Explanation(Kind.RACE, headline, self._narrow_arrival(), _WIDEN)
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
        if signal := self._handover() or self._signal(self.earlier, self.later) or self._stale_signal():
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

    def _between(self, steps: list[Step]) -> list[Step]:
        """Those that lie on some path from the earlier access to the later."""
        dependence = self.ordering.model.dependence
        onward = dependence.onward(self.earlier.site.step, steps)
        return [step for step in onward if dependence.leads_to(step, self.later.site.step)]

    def _narrow_arrival(self) -> str:
        model = self.ordering.model
        arrivals = list(filter(may_arrive_out_of_scope, model.steps))
        arrival = (model.dependence.onward(self.earlier.site.step, arrivals) or arrivals)[0]
        why = "with .cta, the default, it hands no writes to another CTA"
        return f"{_WIDEN} of the arrival at {self._line(arrival)} to .cluster: {why}"

    def _proxy_fence(self) -> str:
        model, fence = self.ordering.model, self.log.language.proxy_fence
        fences = [step for step in model.steps if step.effects.fence == "async"]
        between = self._between(fences)
        if between and not any(self.space in step.effects.fenced_spaces for step in between):
            other = between[0].effects.fenced_spaces[0]
            return f"the {fence} at {self._line(between[0])} covers only {other} memory: make it cover {self.space} too"
        fences = [step for step in fences if self.space in step.effects.fenced_spaces]
        verb = f"move or repeat the {fence} of {self._line(fences[0])}: it must come" if fences else f"put {fence}"
        return f"{verb} after the write, before the barrier that leads to the read"

    def _wait(self) -> str:
        site, thread, knowledge, words = self.earlier.site, self.earlier.index, self.knowledge, self.log.language
        model = self.ordering.model
        if not self.is_near:
            return f"{_ACROSS_CTAS} once the {site.noun} is complete"
        if site.agent is Agent.MBARRIER:
            if ignored := [step for step in model.waits if not model.is_heeded(step)]:
                return f"repeat the wait at {self._line(ignored[0])} until it succeeds: it may return early"
            check = "; check which mbarrier, parity and byte count the wait has" if model.waits else ""
            return f"the access must follow the phase of the copy's mbarrier that counts its bytes{check}"
        if site.agent is Agent.TCGEN05:
            return committing(knowledge, thread, self.stamp, site.step)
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
        if waiter := knowledge.waiter_beside(queue, thread):
            return ANOTHER_LANE_WAITS.format(self._line(waiter))
        if waits := [step for step in model.steps if step.effects.waits == queue]:
            nearest = min(waits, key=lambda step: abs(step.pc - self.later.site.step.pc))
            pending = nearest.operands.get("pending")
            wait = wait if pending else wait.replace("cp.async.wait_group", "cp.async.wait_all")
            fewer = ", and leave fewer groups pending" if isinstance(pending, Immediate) and pending.value else ""
            return f"the {wait} at {self._line(nearest)} must come first{then}{fewer}"
        return f"wait for {what} ({wait}){then}"

    def _handover(self) -> tuple[Step, str] | None:
        """If the threads' latest arrivals and waits show what went wrong, the step at fault and its cure."""
        knowledge, steps, words = self.knowledge, self.ordering.model.steps, self.log.language
        if words.is_automatic and self.space == "shared":
            return None
        if self._lacks_only_an_acquire():
            time, pc = knowledge.glimpsed[:, self.later.index]
            step, fenced_at = steps[pc], knowledge.fenced_at.get(CTA)
            if "sync" in step.effects.modes:
                return step, f"the wait at {self._line(step)} acquires nothing: drop .relaxed, or put a fence after it"
            if fenced_at is None or fenced_at[self.later.index] < time:  # or else a fence is too narrow
                return step, f"the read of the signal at {self._line(step)} acquires nothing: {words.acquire}"
        if not self.is_near:
            return None
        turns = (self.earlier, self.later, self.stamp), (self.later, self.earlier, self.ordering.now)
        for side, _, accessed in turns:
            time, pc = knowledge.gave_up[:, side.index]
            if 0 < time < accessed:
                return steps[pc], f"repeat the wait at {self._line(steps[pc])} until it succeeds: it may return early"
        return self._short_arrival() or self._early_arrival(*turns[0]) or self._early_arrival(*turns[1])

    def _fences(self, start: Step, end: Step) -> list[Step]:
        model = self.ordering.model
        fences = model.dependence.onward(start, (step for step in model.steps if step.effects.fence == "generic"))
        return [fence for fence in fences if model.dependence.leads_to(fence, end)]

    def _lacks_only_an_acquire(self) -> bool:
        """Whether a fence just before the later access would have ordered them."""
        knowledge, clocks = self.knowledge, self.ordering.clocks
        clock = knowledge.awareness(np.array([self.later.index]))
        if not self.is_near:
            if not clocks.trees.levels:
                return False
            clock = clocks.trees.at(clocks.rows[clock, -1], np.array([self.earlier.cluster]))
        reached = clocks.rows[clock, knowledge.column(Agent.THREAD, np.array([self.earlier.index]))]
        return bool(knowledge.glimpsed[0, self.later.index] and reached[0] >= self.stamp)

    def _short_arrival(self) -> tuple[Step, str] | None:
        """An arrival after the earlier access, by its thread or its warp, that does not release it."""
        knowledge, steps, thread = self.knowledge, self.ordering.model.steps, self.earlier.index
        time, pc = knowledge.arrived[:, thread]
        if time > self.stamp:
            if steps[pc].effects.releases:
                return None
            is_wide = self.earlier.thread.cta != self.later.thread.cta
            fences = self._fences(self.earlier.site.step, steps[pc])
            cure = f"put fence.acq_rel.{'cluster' if is_wide else 'cta'} before it"
            if any(fence.effects.scope >= (CLUSTER if is_wide else CTA) for fence in fences):
                return None
            cure = f"widen the fence at {self._line(fences[0])} to .cluster" if fences else cure
            return steps[pc], f"the arrival at {self._line(steps[pc])} releases nothing: drop .relaxed, or {cure}"
        warp = thread - thread % WARP_SIZE + np.arange(WARP_SIZE)
        times, pcs = knowledge.arrived[:, warp]
        heard = (times > self.stamp) & knowledge.knows(np.full(WARP_SIZE, self.later.index), warp, times)
        if not heard.any() or self.later.index in warp:
            return None
        step, barrier = steps[pcs[heard.argmax()]], self.log.language.warp_barrier
        return step, f"the arrival at {self._line(step)} covers only the lane that executes it: put {barrier} before it"

    def _early_arrival(self, side: Side, other: Side, accessed: int) -> tuple[Step, str] | None:
        """An arrival that the other thread has waited for, and that stands ahead of this side's access."""
        time, pc = self.knowledge.arrived[:, side.index]
        step = self.ordering.model.steps[pc]
        is_ahead = 0 < time < accessed and pc < side.site.step.pc and (step.effects.barrier or step.effects.arrives)
        if not is_ahead or not self.knowledge.knows(np.array([other.index]), np.array([side.index]), time)[0]:
            return None
        what = f"the arrival at {self._line(step)} lets the other thread on before the {side.site.noun}"
        return step, f"{what}: move it after the {side.site.noun}, or add another arrival and wait there"

    def _stale_signal(self) -> tuple[Step, str] | None:
        """A read that got past its wait before the write, though the signal after that write lacks nothing."""
        if self.earlier.site.writes or not (found := self._signal(self.later, self.earlier)):
            return None
        send, fix = found
        if not fix.endswith(_UNORDERED):
            return None
        cure = "make its wait pass only on that signal's value; or, if it is for an older write, signal back after it"
        return send, f"the read gets ahead of this write's signal at {self._line(send)}: {cure}"

    def _signal(self, sender: Side, receiver: Side) -> tuple[Step, str] | None:
        """If a lock or a flag stands between the accesses, its signal and what that lacks."""
        model, words, executed = self.ordering.model, self.log.language, self.ordering.executors
        first, then, dependence = sender.site.step, receiver.site.step, model.dependence
        others = [s for s in model.strong if s not in (first, then) and model.strength(s, s.effects.accesses[0])]
        sends = dependence.onward(first, (step for step in others if step.effects.modes != {"read"}))
        receives = [step for step in others if step in dependence.deciding and dependence.leads_to(step, then)]
        if not (sends and receives):
            return None
        send = min(sends, key=lambda step: (step.pc < first.pc, abs(step.pc - first.pc)))
        receive = min(receives, key=lambda step: (step.pc > then.pc, abs(step.pc - then.pc)))
        before = [fence for fence in self._fences(first, send) if fence.effects.releases]
        after = [fence for fence in self._fences(receive, then) if fence.effects.acquires]
        releases, acquires = before + [send] * send.effects.releases, after + [receive] * receive.effects.acquires
        sent, seen = f"the signal at {self._line(send)}", f"the read of the signal at {self._line(receive)}"
        lacks = [f"{sent} releases nothing: {words.release}"] * (not releases)
        if not acquires and then.effects.strength != "volatile":
            lacks.append(f"{seen} acquires nothing: {words.acquire}")
        needed = CTA if self.earlier.thread.cta == self.later.thread.cta else CLUSTER if self.is_near else GPU
        for steps in ([send], [receive], releases, acquires):
            if steps and not lacks and max(step.effects.scope for step in steps) < needed:
                lacks.append(f"{_WIDEN} at {self._line(steps[0])} to one that holds both threads")
        barriers = [step for step in model.steps if step.effects.barrier]
        for side, signal, start, end, where in (
            (sender, send, first, send, f"before {sent}"),
            (receiver, receive, receive, then, f"after {seen}"),
        ):
            is_between = any(start.pc < step.pc < end.pc for step in barriers)
            if signal in executed and not executed[signal][side.index % self.knowledge.per_cta] and not is_between:
                lacks.append(f"put {words.barrier} {where}, which covers only the thread that executes it")
        return send, "; and ".join(lacks) or f"{sent} {_UNORDERED}"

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
