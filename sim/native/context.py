"""The memory through which compiled code, its driver and Python speak. Every field is a 64-bit word."""

from __future__ import annotations

from enum import IntEnum, auto

from lanewise.specs.architectures import WARP_SIZE

WORD_BYTES = 8
MOST_ALLOCATIONS = 256  # that one run reaches from compiled code
SITE_COUNT = 256
WIDEST_ACCESS = 16


class _Fields(IntEnum):
    @staticmethod
    def _generate_next_value_(name: str, start: int, count: int, last: list[int]) -> int:
        return count

    @property
    def offset(self) -> int:
        return WORD_BYTES * self


class Context(_Fields):
    # Of the warp that runs.
    SHARED = auto()  # the host's address of its CTA's shared memory
    LOCAL = auto()  # and of the local memory of the one lane that runs, or else of lane 0
    RANK = auto()  # its CTA's, as the bits of a shared address
    LIVING = auto()  # a bit for each lane that has not exited

    # Of the batch.
    SHARED_START = auto()
    SHARED_SIZE = auto()
    SHARED_BITS = auto()  # those of an address that count in the CTA's own shared memory
    CLUSTER_SIZE = auto()  # SHARED_SIZE, or 0 if an address may be another CTA's
    LOCAL_SIZE = auto()
    CONST = auto()
    CONST_SIZE = auto()
    PARAM = auto()
    PARAM_SIZE = auto()
    ALLOCATIONS = auto()  # the address of the first `Opened`
    ALLOCATIONS_END = auto()

    # Calls.
    FRAME = auto()  # the address of the innermost `Called`
    STACK_END = auto()

    # What a function leaves behind.
    BUDGET = auto()  # steps
    CHANGED = auto()  # whether memory has
    STOPPED = auto()  # a `Reason`
    WANTED = auto()  # what that is about
    TAKEN = auto()  # the lanes that branched, when not all did
    TARGET = auto()  # their block

    # The driver's own.
    ITSELF = auto()  # the address of the context
    ONE_LANE = auto()  # and those of the two functions
    WHOLE_WARP = auto()
    ROOM = auto()  # the steps that each thread may take
    WORK = auto()  # the steps that may be taken before Python gets a look in
    LAPPED = auto()  # whether a latch was reached
    WARP = auto()  # the one that ran last
    LANE = auto()  # that is inside a call
    INNER = auto()  # its block, or 0 if no lane is
    UNTIL = auto()  # the block at which it ends its turn


# After the fields, at these offsets in bytes:
SITES = 512  # for each access, the `Opened` that it used last
ADDRESSES = SITES + WORD_BYTES * SITE_COUNT  # a word for each lane
DATA = ADDRESSES + WORD_BYTES * WARP_SIZE  # the lanes' bytes of one access, end to end
DESCRIPTORS = DATA + WIDEST_ACCESS * WARP_SIZE * 2  # for each site, what the first warp of a warpgroup gave
WORKSPACE = DESCRIPTORS + WORD_BYTES * SITE_COUNT  # of tensor-core products
CONTEXT_BYTES = WORKSPACE + (64 << 10)


class Opened(_Fields):
    """A global allocation, with the buffers of its `StagedRegion`. A size is 0 until such an access is allowed."""

    START = auto()
    DATA = auto()
    PLAIN_START = auto()  # the part, from a multiple of WIDEST_ACCESS, in which reads need leave no trace
    PLAIN_SIZE = auto()
    DISTANCE = auto()  # from START to DATA
    READ_SIZE = auto()
    WRITE_SIZE = auto()
    SIZE = auto()
    SOURCE = auto()  # from which pages are copied
    PAGES = auto()
    READ_MARKS = auto()
    WRITE_MARKS = auto()
    READ_FLAGS = auto()  # those that a page must have before it is read
    WRITE_FLAGS = auto()


class Called(_Fields):
    """A frame of the stack, which is never the host's. Its passed addresses follow, and then its registers."""

    BASE = auto()
    TOP = auto()
    CALL = auto()  # the block that made it
    PASSED = auto()


class Reason(IntEnum):
    """Why the driver has returned. A block that stops has had no effect that running it again would not have."""

    NONE = 0
    DONE = auto()  # all lanes stand where the scheduler would have them
    PAUSED = auto()
    HAND_BACK = auto()  # only the numpy engine can run some block, perhaps because it is at fault
    READ = auto()  # an allocation must be opened, for the address WANTED
    WRITE = auto()
    ROOM = auto()  # local memory must grow, for the call in the block TARGET, whose frame starts at WANTED
    ONE_LANE = auto()  # that function must be compiled
    WHOLE_WARP = auto()
