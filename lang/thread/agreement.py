"""Values that all threads of a scope have to share. Each is shown to be shared, refused, or compared at run time."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from lanewise.lang.buffers import Buffer, shared
from lanewise.lang.codegen.builder import Block, current
from lanewise.lang.codegen.divergence import Flow, Meeting
from lanewise.lang.scopes import scope_threads
from lanewise.lang.storage import store
from lanewise.lang.values.casts import cast
from lanewise.lang.values.dtypes import i32, i64
from lanewise.lang.values.scalar import Scalar
from lanewise.ptx import ir
from lanewise.specs.architectures import WARP_SIZE
from lanewise.specs.errors import InputError

from . import ids
from .sync import barrier, shuffle


@dataclass(frozen=True, eq=False)
class _Shared:
    value: Scalar
    register: ir.Register
    what: str
    scope: str
    complaint: str
    block: Block  # for the comparison
    location: ir.Location | None


@dataclass
class Agreements:
    """They are judged when the kernel is finished, since a loop's later lines can change a value."""

    values: list[_Shared] = field(default_factory=list)
    slots: dict[str, Buffer] = field(default_factory=dict)  # by scope: where its first thread shows its value

    def settle(self) -> None:
        builder, doubtful = current(), []
        flow = Flow(builder)
        for each in (each for each in self.values if each.block.placed):
            builder.location = each.location
            meeting = Meeting(flow, each.block, scope_threads(each.scope, builder.threads))
            if meeting.differs(each.register):
                raise InputError(each.complaint)
            if not meeting.agrees(each.register):
                doubtful.append((each, meeting))
        for each, meeting in doubtful:
            builder.location = each.location
            with builder.at(each.block):
                value = each.value if each.value.dtype.is_integer else cast(each.value, i32)
                differs = (value != self._of_first(value, each, meeting)).register
                builder.names[differs.name] = f"differs_within_{each.scope}"
                builder.emit("trap", guard=differs)

    def _of_first(self, value: Scalar, each: _Shared, meeting: Meeting) -> Scalar:
        """The value as the first thread of the scope has it."""
        masks = {sum(1 << int(thread % WARP_SIZE) for thread in group) for group in meeting.groups}
        if meeting.in_one_warp and len(masks) == 1:
            return shuffle(value, int(meeting.groups[0][0] % WARP_SIZE), mask=masks.pop())
        threads, thread = current().threads, ids.thread_id()
        for scope in ("cta", "warpgroup"):
            size = scope_threads(scope, threads)
            if all(len(group) == size and group[0] % size == 0 for group in meeting.groups):
                if scope not in self.slots:
                    self.slots[scope] = shared(-(-threads // size), i64)
                    self.slots[scope].storage.call(f"first_of_{scope}")
                store("shared", self.slots[scope].address([thread // size]), [cast(value, i64)], thread % size == 0)
                barrier(scope)
                first = self.slots[scope][thread // size]
                barrier(scope)
                return cast(first, value.dtype)
        raise InputError(
            f"{each.what} may differ between the threads of one {each.scope}, and those that get here have no barrier "
            "at which to compare it; pass it through shared memory, or move this out of the branch"
        )


def require_agreement(value: Scalar, what: str, scope: str, why: str, is_settled: bool = False) -> None:
    """`why` ends the refusal. A value that `is_settled` is the compiler's own, and gets only the look at its ids."""
    builder = current()
    threads = scope_threads(scope, builder.threads)
    if threads == 1 or value.is_constant:
        return
    complaint = f"{what} differs between the threads of one {scope}, {why}"
    if _comes_from_ids(value, threads):
        raise InputError(complaint)
    register = value.register
    if is_settled or not builder.block.active.any():
        return
    builder.agreements = builder.agreements or Agreements()
    builder.agreements.values.append(
        _Shared(value, register, what, scope, complaint, builder.reserve(), builder.location)
    )


def _comes_from_ids(value: Scalar, threads: int) -> bool:
    """Whether a value was computed from an id that differs within a scope."""
    active = current().block.active
    scopes = np.flatnonzero(active) // threads
    waiting, seen = [value], set()
    while waiting:
        terms = waiting.pop().terms
        by_id = sum(atom.lanes * coefficient for atom, coefficient in terms if atom.lanes is not None)
        if isinstance(by_id, np.ndarray) and len(set(zip(scopes, by_id[active], strict=True))) > len(set(scopes)):
            return True
        others = [atom for atom, _ in terms if atom.lanes is None and atom not in seen]
        seen.update(others)
        waiting += [source for atom in others for source in atom.sources]
    return False
