"""Decides which lanes run next. This schedule depends on the launch alone; seeded.py has others."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Iterator

import numpy as np

from lanewise.sim.isa.effects import Control
from lanewise.sim.isa.refused import require_defined
from lanewise.sim.program.decode import blaming
from lanewise.sim.program.steps import Routine, Step
from lanewise.specs.errors import RunError

from .batch import Batch
from .contention import Contention
from .deadlock import deadlock
from .device_calls import LIBRARY
from .execute import absent, execute, guard_of, meet, members_of, write
from .faults import Kind, StillRunning
from .group import Group, Lap, merged
from .lanes import Lanes
from .machine import Machine
from .tier import NO_STOP, Tier

MAX_CALL_DEPTH = 1024


class Scheduler:
    """Runs batches one after another, and starts the next early only when every lane so far is blocked.

    `tick` is called often, with the number of CTAs that have just finished, and may raise to end the run.
    """

    patience = 64  # laps of a polling loop, after which other lanes get a turn
    sets_losers_aside = True

    def __init__(
        self, machine: Machine, batches: Iterator[np.ndarray], limit: int, tick: Callable[[int], None]
    ) -> None:
        self.machine, self.batches, self.limit, self.tick = machine, batches, limit, tick
        self.steps = machine.program.steps
        self.tier: Tier | None = None
        self.groups: list[Group] = []
        self.resident: list[Batch] = []
        self.contention = Contention(machine, self.sets_losers_aside)
        self.next_clusters = next(batches, None)
        self.started = 0  # batches
        self.finished = 0  # CTAs
        self.fresh_laps = 0  # those in which something changed
        self.stuck: deque[Hashable] = deque(maxlen=64)  # the latest states in which no lane could go on

    def run(self) -> None:
        with np.errstate(all="ignore"):
            while self.groups or self.contention.widen(self.groups) or self._admit():
                group = self._choose()
                if group:
                    self.contention.trim(group)
                    self._advance(group)
                elif not (self._meet() or self._make_way()):
                    raise deadlock(self.groups, self.next_clusters is not None and self._room() == 0)

    def _room(self) -> int:
        """How many more clusters the card can hold."""
        grid = self.machine.grid
        living = sum(int(batch.live.any((1, 2)).sum()) for batch in self.resident)
        return max((grid.resident_ctas - living) // grid.cluster_size, 0)

    def _admit(self) -> bool:
        """Starts the next batch, or as much of it as can be resident if that matters."""
        clusters = self.next_clusters
        if clusters is None:
            return False
        count = self._room() if self.groups or self.machine.program.may_await_ctas else len(clusters)
        if not count:
            return False
        batch = Batch(self.machine, self.started, self._take(count))
        batch.cancel_cluster = self._cancel
        group = Group(batch, self.machine.program.routines[0])
        batch.make_room(group.frame)
        self.started += 1
        self.resident.append(batch)
        if observer := self.machine.observer:
            observer.start(batch)
            observer.enter(group)
        self.groups += self._begin(group)
        return True

    def _take(self, count: int) -> np.ndarray:
        clusters = self.next_clusters
        assert clusters is not None
        self.next_clusters = clusters[count:] if count < len(clusters) else next(self.batches, None)
        return clusters[:count]

    def _cancel(self) -> int | None:
        if self.next_clusters is None:
            return None
        self.finished += self.machine.grid.cluster_size
        self.tick(self.machine.grid.cluster_size)
        return int(self._take(1)[0])

    def _begin(self, group: Group) -> list[Group]:
        """The groups in which a batch starts, given all its lanes as one."""
        return [group]

    def _choose(self) -> Group | None:
        """Merges groups that stand together, and returns one that can run."""
        if len(self.groups) > 1:
            self.groups = merged(self.groups)
        events, writes = self.machine.events, self.machine.writes
        return self._pick(
            g for g in self.groups if g.blocked_at != events and g.dozes_at != writes and g.polls < self.patience
        )

    def _pick(self, ready: Iterator[Group]) -> Group | None:
        return next(ready, None)

    def _make_way(self) -> bool:
        """Starts more CTAs for the blocked ones to wait on, and lets those that gave way run again."""
        patient = self._hear_again()
        if self.contention.is_narrow:
            return patient or self.contention.widen(self.groups)
        return (self.machine.program.communicates and self._admit()) or patient or self._go_round_again()

    def _hear_again(self) -> bool:
        patient = [group for group in self.groups if group.polls >= self.patience]
        for group in patient:
            group.polls = 0
        return bool(patient)

    def _go_round_again(self) -> bool:
        """A loop in which nothing changes may still hold a barrier, for warps in which something does."""
        state = self.machine.writes, self.fresh_laps, tuple(group.position for group in self.groups)
        if state in self.stuck or not any(group.waiting for group in self.groups):
            return False
        self.stuck.append(state)
        loops = [self.steps[group.spins.next : group.spins.pc] for group in self.groups if group.spins]
        self.machine.events += 1
        return any(step.effects.releases or step.control is Control.CALL for loop in loops for step in loop)

    def _stop(self, group: Group) -> int:
        """The step at which a group catches up with another."""
        stop = NO_STOP
        for other in self.groups:
            if other is not group and other.is_mate_of(group) and (pc := other.pc_in(group.frame)) is not None:
                pc += pc == group.pc and len(other.frame.path) > len(group.frame.path)  # inside the call here
                stop = pc if group.pc < pc < stop else stop
        return stop

    def _advance(self, group: Group) -> None:
        """Runs a group until it splits, blocks, leaves its function or catches up with another."""
        group.blocked_at = None
        if group.waiting:
            self._resume(group)
            return
        lanes, steps, first, before, stop = Lanes(group), self.steps, group.pc, group.steps, self._stop(group)
        # Compiled code does not report its laps, which bound how long clusters stay aside.
        if tier := None if self.contention.is_narrow else self.tier:
            if self._run_compiled(tier, group, stop):
                return
            stop = min(stop, tier.next_door(group, self.groups))
        registers, blank = group.registers, self.machine.blank[group.frame.routine]
        going = True
        while going and group.pc < stop:
            step = lanes.step = steps[group.pc]
            group.steps += 1
            if step.control is not Control.NONE:
                going = self._transfer(lanes, step)
                continue
            if step.guard is None and (lanes.mask is None or step.form.sync is None):
                wait = execute(lanes)
                if wait:
                    group.waiting = wait
                    break
            elif not self._execute_partly(lanes, step):
                break
            for slot in step.dead:
                registers[slot] = blank[slot]
            group.pc = step.next
        count = group.steps - before
        group.age += count
        group.batch.steps += count
        if tier:
            tier.note(group, first, count)
        if group.steps > self.limit and group.most_steps() > self.limit:
            raise StillRunning(
                f"the kernel is still running after {self.limit:,} instructions; if it does end, raise "
                f"max_instructions\n  at {lanes.place}"
            )
        self.tick(0)

    def _run_compiled(self, tier: Tier, group: Group, stop: int) -> bool:
        """Says whether compiled code has taken the group's turn."""
        handed = tier.run(group, self.groups, stop)
        if handed is None:
            return False
        self.groups.remove(group)
        self.groups += handed.groups
        self.fresh_laps += handed.has_lapped
        if handed.exited:
            self.groups.append(handed.exited)
            self._exit(Lanes(handed.exited))
        self.tick(0)
        return True

    def _guarded(self, lanes: Lanes, step: Step) -> Lanes | None:
        """The lanes that pass the step's guard."""
        if step.guard is None:
            return lanes
        if lanes.observer:
            lanes.observer.guard(lanes)
        guard = guard_of(step, lanes.group)
        if np.count_nonzero(guard) == guard.size:
            return lanes
        part = lanes.only(guard)
        assert part.mask is not None
        return part if np.count_nonzero(part.mask) else None

    def _execute_partly(self, lanes: Lanes, step: Step) -> bool:
        """Executes a step that some lanes skip or are late for. Says whether the group can go on as it is."""
        part = self._guarded(lanes, step)
        if part is None:
            return True
        late = None
        if step.form.sync and part.mask is not None:
            late = (absent(part, members_of(part)) != 0) & part.mask
        if late is None or not late.any():
            wait = execute(part)
            if wait:
                self._split(lanes.group, part.mask, step.next).waiting = wait
            return wait is None
        punctual = part.only(~late)
        if punctual.first() is not None:
            execute(punctual)
        self._split(lanes.group, late, step.next).blocked_at = self.machine.events
        return False

    def _split(self, group: Group, chosen: np.ndarray | None, others_pc: int) -> Group:
        """The group of the chosen lanes, of which there must be some. The others go to `others_pc`."""
        inside, outside = (group, None) if chosen is None else group.split(chosen)
        assert inside is not None
        if outside:
            inside.diverged_at = outside.diverged_at = self.steps[group.pc]
            outside.pc = others_pc
            self.groups.append(outside)
        return inside

    def _resume(self, group: Group) -> None:
        wait, step = group.waiting, self.steps[group.pc]
        assert wait is not None
        lanes = Lanes(group)
        lanes.step = step
        ready = wait.ready(lanes)
        if not (ready & lanes.active).any():
            group.blocked_at = self.machine.events
            return
        lanes.mask = self._split(group, ready, step.pc).mask
        write(lanes, wait.result(lanes))
        group.waiting, group.pc = None, step.next

    def _meet(self) -> bool:
        """Lets lanes at different copies of one warp-level instruction complete it together."""
        alike: dict[tuple[int, int, int], list[Group]] = {}
        for group in self.groups:
            step = self.steps[group.pc]
            if step.form.sync == "members" and not group.waiting and group.polls < self.patience:
                alike.setdefault((group.batch.number, group.team, id(step.op)), []).append(group)
        for groups in alike.values():
            steps = [self.steps[group.pc] for group in groups]
            if len(groups) > 1 and (done := meet(groups, steps)) is not None:
                for group, step in zip(groups, steps, strict=True):
                    if (done & group.mask).any():
                        self._split(group, done, step.pc).pc = step.next
                self.machine.events += 1
                return True
        return False

    # Control flow

    def _transfer(self, lanes: Lanes, step: Step) -> bool:
        """Says whether the group can go on without a look at the others."""
        group = lanes.group
        if step.control is Control.LATCH:
            self._take_back_edge(group, step)
            self.contention.lap(self.groups, group, step)
            return False
        part = self._guarded(lanes, step)
        if part is None:
            group.pc = step.next
            return True
        if lanes.observer and step.written:
            lanes.observer.before(part)
            lanes.observer.after(part)
        count = len(self.groups)
        lanes.mask = self._split(group, None if part is lanes else part.mask, step.next).mask
        if step.control is Control.JUMP:
            group.pc = step.targets[0]
            return len(self.groups) == count
        if step.control is Control.EXIT:
            self._exit(lanes)
        elif step.control is Control.RETURN:
            assert group.frame.caller is not None
            group.pc, group.frame = self.steps[group.frame.path[-1]].next, group.frame.caller
            group.registers, group.laps = group.suspended.pop()
        else:
            self._dispatch(lanes, step)
        return False

    def _take_back_edge(self, group: Group, latch: Step) -> None:
        group.pc, writes = latch.next, self.machine.writes
        group.shrink()
        lap = group.laps.get(latch.pc)
        quiet = lap is not None and lap.writes == writes
        if lap and quiet and group.repeats(lap, latch.ignored):
            group.blocked_at, group.polls = self.machine.events, 0
            group.spins = latch
            return
        # Most loops write memory. Keeping their old registers would only hold on to large arrays.
        kept = list(group.registers) if quiet or latch.poll else None
        group.laps[latch.pc] = Lap(writes, group.roll(), kept)
        group.polls += latch.poll is not None
        self.fresh_laps += 1

    def _exit(self, lanes: Lanes) -> None:
        batch = lanes.batch
        self.groups.remove(lanes.group)
        self.machine.events += 1
        self.contention.exit()
        if self.contention.sidelines.holds(batch) or any(group.batch is batch for group in self.groups):
            self._leave(lanes)
        else:
            lanes.group.why = None
            self._finish(batch)

    def _leave(self, lanes: Lanes) -> None:
        batch = lanes.batch
        batch.live[lanes.ctas[:, None], lanes.warps] &= False if lanes.mask is None else ~lanes.mask
        batch.barriers.settle(lanes)
        batch.cluster_barrier.settle(lanes)

    def _finish(self, batch: Batch) -> None:
        self.resident.remove(batch)
        self.contention.forget(batch)
        if observer := self.machine.observer:
            observer.finish(batch)
        # Without these cycles the batch's memory is freed now, and not whenever Python next collects.
        del batch.barriers, batch.cluster_barrier
        self.machine.steps += batch.steps
        self.finished += batch.cta_count
        self.tick(batch.cta_count)

    def _dispatch(self, lanes: Lanes, step: Step) -> None:
        """Sends each lane where its own operand says: a branch through a table, or a call."""
        choice = step.form.meaning(lanes, step.op, *lanes.sources())
        if step.control is Control.TABLE:
            count = len(step.targets)
            lanes.fault(Kind.INVALID_OPERAND, choice >= count, f"the index is past the {count} labels of the table")
        group: Group | None = lanes.group
        for value in np.unique(np.broadcast_to(choice, lanes.shape)[lanes.active]).tolist():
            assert group is not None
            chosen, group = group.split(choice == value)
            assert chosen is not None
            self.groups += [group] if group else []
            if step.control is Control.TABLE:
                chosen.pc = step.targets[value]
            else:
                self._call(chosen, step, value)

    def _call(self, group: Group, step: Step, address: int) -> None:
        lanes = Lanes(group)
        lanes.step = step
        callee = self._callee(lanes, address)
        passed = tuple(read(lanes).item() for read in self.machine.bound[step.pc].passed)
        if callee.function.body is None:
            LIBRARY[callee.function.name](lanes, *passed)
            group.pc = step.next
            return
        if len(group.frame.path) >= MAX_CALL_DEPTH:
            raise RunError(f"calls are nested more than {MAX_CALL_DEPTH} deep\n  at {lanes.place}")
        group.enter(callee, passed, step.pc)
        group.batch.make_room(group.frame)
        if lanes.observer:
            lanes.observer.enter(group)

    def _callee(self, lanes: Lanes, address: int) -> Routine:
        callee = self.machine.program.callees.get(address)
        lanes.fault(Kind.INVALID_OPERAND, callee is None, f"calls {address:#x}, which is no function")
        assert callee is not None
        with blaming(self.machine.kernel, lanes.step.instruction):
            require_defined(callee.function)
        unfit = len(callee.formals) != len(lanes.step.passed)
        lanes.fault(Kind.INVALID_OPERAND, unfit, f"calls {callee.function.name}, which cannot take these arguments")
        return callee
