"""Says who waits for what, when nothing can run."""

from __future__ import annotations

from .execute import absent, divergence_point, lowest_bit, members_of
from .faults import Fault, Kind
from .grid import Grid
from .group import Group
from .lanes import Lanes

MOST_SHOWN = 8


def deadlock(groups: list[Group], is_full: bool) -> Fault:
    """`is_full` says that there are CTAs for which the card has no room."""
    # Lanes at a barrier are usually held up by the others, so those come first.
    waits = [_wait(group) for group in sorted(groups, key=lambda group: group.waiting is not None)[:MOST_SHOWN]]
    threads = [lanes.thread(lanes.first() or (0, 0, 0)) for lanes, _ in waits]
    lines = [f"\n  {thread} {why}" for thread, (_, why) in zip(threads, waits, strict=True)]
    if is_full and groups[0].batch.machine.program.may_await_ctas:
        lines.append(_not_resident(groups[0].batch.machine.grid))
    return Fault(Kind.DEADLOCK, "no thread can go on" + "".join(lines), waits[0][0].step.instruction.line, threads[0])


def _not_resident(grid: Grid) -> str:
    arch, most = grid.program.arch, grid.resident_ctas - grid.resident_ctas % grid.cluster_size
    return (
        f"\n  of the {grid.cluster_count * grid.cluster_size:,} CTAs, {arch.a_card} holds at most {most:,} at once, "
        f"with {grid.thread_count} threads and {grid.shared_bytes:,} bytes of shared memory each, and starts no more "
        "until some exit\n  fix: if CTAs wait for later ones, launch only as many as fit, and loop over the work"
    )


def _wait(group: Group) -> tuple[Lanes, str]:
    lanes = Lanes(group)
    lanes.step = lanes.machine.program.steps[group.pc]
    if group.waiting:
        return lanes, f"{group.waiting.why(lanes)}\n    at {lanes.place}"
    if lanes.step.form.sync and lanes.mask is not None:
        missing = lanes.at(absent(lanes, members_of(lanes)), lanes.first() or (0, 0, 0))
        if missing:
            return (
                lanes,
                f"waits for lane {lowest_bit(missing)} of its warp\n    at {lanes.place}{divergence_point(lanes)}",
            )
    if group.spins and group.spins.poll:
        lanes.step = group.spins.poll
        if group.why and "sync" in lanes.step.effects.modes:
            return lanes, group.why()
    return lanes, f"goes round a loop in which nothing will change\n    at {lanes.place}"
