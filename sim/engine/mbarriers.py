"""mbarrier objects. The ISA leaves their 64 bits opaque; ours hold, from the top:

valid (1) | unused (1) | phase parity (1) | expected arrivals (20) | pending arrivals (20) | pending bytes (21, signed)
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.numerics.compiled import compiled
from lanewise.specs.architectures import WARP_SIZE

from .faults import Kind
from .lanes import Lanes
from .memory import ABSENT, gather, peek, poke
from .spaces import Pointer

MBARRIER_BYTES = 8
MAX_COUNT = (1 << 20) - 1
_BYTES = (1 << 21) - 1
_PENDING_AT, _EXPECTED_AT, _PARITY_AT, _VALID_AT = 21, 41, 61, 63
_FINE, _COMPLETED, _INVALID, _OVERDRAWN, _OVERRUN, _OVERFLOWN = range(6)
# The fields of `Batch.mbarrier_history`. A step is counted from 1, so that 0 is none.
_PHASE, _EXPECTED, _DELIVERED, _EXPECTED_BY, _DELIVERED_BY, _ARRIVED_BY = range(6)


def fresh(count: Array) -> Array:
    count = count.astype(np.int64)
    return np.int64(-1) << _VALID_AT | count << _EXPECTED_AT | count << _PENDING_AT


def parity(state: Array) -> Array:
    return state >> _PARITY_AT & 1


def pending(state: Array) -> Array:
    return state >> _PENDING_AT & MAX_COUNT


@dataclass(frozen=True)
class Found:
    """The mbarrier that each lane names, in the lanes' full shape."""

    offsets: Array

    @staticmethod
    def at(lanes: Lanes, address: Pointer) -> Found:
        offsets = np.full(lanes.shape, ABSENT)
        for span in lanes.reach(address, MBARRIER_BYTES, "sync"):
            lanes.fault(Kind.INVALID_OPERAND, span.region.space != "shared", "an mbarrier must be in shared memory")
            offsets[...] = span.offsets
        return Found(offsets)

    def _states(self, lanes: Lanes) -> Array:
        states = np.empty((1, self.offsets.size), np.uint64)
        gather(lanes.batch.shared.bytes, self.offsets.reshape(-1), states)
        return states.view(np.int64).reshape(self.offsets.shape)

    def still_valid(self, lanes: Lanes) -> Found:
        return Found(np.where(self._states(lanes) < 0, self.offsets, ABSENT))

    def read(self, lanes: Lanes) -> Array:
        found = self._states(lanes)
        self._require_valid(lanes, (found >= 0) & (self.offsets != ABSENT))
        return found

    def _require_valid(self, lanes: Lanes, invalid: Array) -> None:
        lanes.fault(Kind.UNINITIALIZED, invalid, lambda at: f"{self.name(lanes, at)} has had no mbarrier.init")

    def name(self, lanes: Lanes, index: tuple[int, int, int]) -> str:
        batch = lanes.batch
        return f"the mbarrier at {batch.name_place(batch.shared, self.offsets[index] % batch.shared_stride)}"

    def update(self, lanes: Lanes, arrivals: Array | int = 0, expect: Array | int = 0, drop: bool = False) -> Array:
        """Lane after lane, expects more bytes (fewer, if negative) and arrives. Returns the states before."""
        flat = [np.full(self.offsets.shape, values, np.int64).reshape(-1) for values in (arrivals, expect)]
        before, outcomes = np.zeros(self.offsets.shape, np.int64), np.zeros(self.offsets.shape, np.int8)
        data, history = lanes.batch.shared.for_writing(), lanes.batch.mbarrier_history
        _update(
            data,
            history,
            lanes.step.pc + 1,
            self.offsets.reshape(-1),
            *flat,
            drop,
            before.reshape(-1),
            outcomes.reshape(-1),
        )
        lanes.machine.changed()
        self._require_valid(lanes, outcomes == _INVALID)
        lanes.fault(Kind.INVALID_OPERAND, outcomes > _INVALID, lambda at: self._misuse(lanes, at, outcomes, before))
        if lanes.observer:
            lanes.observer.mbarrier(lanes, self.offsets, "update", outcomes == _COMPLETED)
        return before

    def _misuse(self, lanes: Lanes, index: tuple[int, int, int], outcomes: Array, before: Array) -> str:
        """A card traps on each of these."""
        causes = {
            _OVERDRAWN: f"gets more arrivals than the {pending(before[index])} that it still expects",
            _OVERRUN: "gets more arrivals from this warp at once than its phase still expects",
            _OVERFLOWN: f"would have more than {MAX_COUNT} bytes outstanding",
        }
        return f"{self.name(lanes, index)} {causes[outcomes[index]]}"

    def explain(self, lanes: Lanes, index: tuple[int, int, int]) -> str:
        state = self.read(lanes)[index]
        told, arrivals = lanes.batch.mbarrier_history[self.offsets[index] // 8], state >> _EXPECTED_AT & MAX_COUNT
        text = (
            f"waits on {self.name(lanes, index)}, in phase {told[_PHASE]}: {arrivals - pending(state)} of {arrivals} "
            f"arrivals, {told[_EXPECTED]} bytes expected and {told[_DELIVERED]} delivered\n    at {lanes.place}"
        )
        labels = {_EXPECTED_BY: "bytes expected", _DELIVERED_BY: "bytes delivered"}
        for field, label in (
            labels if told[_EXPECTED] != told[_DELIVERED] else {_ARRIVED_BY: "latest arrival"}
        ).items():
            if told[field]:
                instruction = lanes.machine.program.steps[told[field] - 1].instruction
                text += f"\n    {label} at {lanes.machine.kernel.describe(instruction)}"
        return text


@compiled
def _update(
    data: Array,
    history: Array,
    step: int,
    offsets: Array,
    arrivals: Array,
    expect: Array,
    drop: bool,
    before: Array,
    outcomes: Array,
) -> None:
    last_completed = -WARP_SIZE
    for lane in range(offsets.size):
        if offsets[lane] == ABSENT:
            continue
        state = before[lane] = peek(data, offsets[lane], before)
        phase, expected = state >> _PARITY_AT & 1, (state >> _EXPECTED_AT & MAX_COUNT) - drop * arrivals[lane]
        waiting = (state >> _PENDING_AT & MAX_COUNT) - arrivals[lane]
        owed = ((state & _BYTES) ^ (MAX_COUNT + 1)) - (MAX_COUNT + 1) + expect[lane]
        if state >= 0 or waiting < 0 or expected < 0:
            outcomes[lane] = _INVALID if state >= 0 else _OVERDRAWN
        elif abs(owed) > MAX_COUNT:
            outcomes[lane] = _OVERFLOWN
        elif arrivals[lane]:  # a warp's lanes arrive as one, so they cannot end a phase and begin the next
            for earlier in range(lane - lane % WARP_SIZE, last_completed + 1):
                if outcomes[earlier] == _COMPLETED and offsets[earlier] == offsets[lane]:
                    outcomes[lane] = _OVERRUN
        if outcomes[lane] != _FINE:
            continue
        told = history[offsets[lane] // 8]
        if expect[lane] > 0:
            told[_EXPECTED], told[_EXPECTED_BY] = told[_EXPECTED] + expect[lane], step
        elif expect[lane] < 0:
            told[_DELIVERED], told[_DELIVERED_BY] = told[_DELIVERED] - expect[lane], step
        if arrivals[lane]:
            told[_ARRIVED_BY] = step
        if waiting == 0 and owed == 0:
            told[_PHASE], told[_EXPECTED], told[_DELIVERED] = told[_PHASE] + 1, 0, 0
            phase, waiting, outcomes[lane] = phase ^ 1, expected, _COMPLETED
            last_completed = lane
        fields = phase << _PARITY_AT | expected << _EXPECTED_AT | (waiting & MAX_COUNT) << _PENDING_AT | owed & _BYTES
        poke(data, offsets[lane], np.int64(-1) << _VALID_AT | fields)
