"""What a form declares about itself beside its meaning. Whatever analyses PTX asks this, and not the spelling."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Literal

from lanewise.specs.architectures import WARP_SIZE

Mode = Literal["read", "write", "update", "sync"]  # an update is atomic; "sync" is any use of an mbarrier
Proxy = Literal["generic", "async", "tensormap"]

# An asynchronous operation's queue says how late it can take effect: at the wait for its group, or when its mbarrier's
# phase completes. A seeded schedule calls its meaning then, and any other at once.
Queue = Literal["cp.async", "wgmma", "bulk", "mbarrier", "tcgen05"]

# The state space of tensor memory. Its accesses are not runs of bytes, and observers hear of them as `cells`.
TENSOR = "tensor"

# Scopes, from narrow to wide. One GPU is all there is, so .sys is no wider.
CTA, CLUSTER, GPU = range(3)


def scope_named(word: str | None, default: int = GPU) -> int:
    return default if word is None else {"cta": CTA, "cluster": CLUSTER}.get(word, GPU)


class Control(Enum):
    NONE = auto()
    JUMP = auto()
    TABLE = auto()
    CALL = auto()
    RETURN = auto()
    EXIT = auto()
    LATCH = auto()  # no instruction's: the step that takes a loop's back edge


class Depends(Enum):
    """What an instruction's result is a function of."""

    LANE = auto()  # its own operands
    WARP = auto()  # the operands of every lane in its warp
    MEMORY = auto()  # what was stored earlier
    SCHEDULE = auto()  # the order in which threads ran
    MACHINE = auto()  # an address or an opaque handle, which differs between machines by design


@dataclass(frozen=True, eq=False)
class Access:
    """One way in which an instruction touches memory. Its meaning can make no access that is not declared."""

    role: str | None  # the operand that says where; None if that takes more than an operand
    mode: Mode
    space: str | None = None  # as PTX writes it; None for a generic address
    size: int | str | None = None  # the bytes from there, or the operand that counts them; None if they are not a run
    alignment: int | None = None  # by default the size
    queue: Queue | None = None
    proxy: Proxy = "generic"
    lanes: int = WARP_SIZE  # only this many, the first of each warp, give an address
    is_row: bool = False  # each address is that of one row of a matrix
    confined: Literal["cta", "global"] | None = None  # where a generic address must lie: "cta" is its own shared memory
    is_coherent: bool = True  # False if it may miss what this launch has written

    @property
    def may_be_global(self) -> bool:
        return self.space in (None, "global")


@dataclass(frozen=True)
class Effects:
    """The defaults describe plain arithmetic. Operands are named by their roles."""

    accesses: tuple[Access, ...] = ()
    control: Control = Control.NONE

    # Ordering, in the terms of the ISA's memory model.
    strength: Literal["weak", "volatile", "atomic"] = "weak"
    acquires: bool = False
    releases: bool = False
    scope: int = GPU
    update: Literal["exchange", "compare", "count"] | None = None  # with the operand `b`; None for any other atomic
    commutes: bool = False  # its updates leave the same bits in any order
    fence: Proxy | Literal["alias", "registers"] | None = None  # the proxy that it orders; "registers" are wgmma's
    fenced_spaces: tuple[str, ...] = ("shared", "global")
    barrier: Literal["aligned", "unaligned"] | None = None  # a CTA's; an operand `threads` may limit who takes part
    cluster_barrier: Literal["arrive", "wait"] | None = None
    arrives: Literal["thread", "cp.async", "tcgen05"] | None = (
        None  # whose work so far an mbarrier's arrival stands for
    )
    commits: Queue | None = None
    waits: Queue | None = None  # for all groups but the latest `pending`, if it has that operand
    settles: Literal["read", "write"] | None = None  # it waits for its warp's loads or stores of tensor memory
    columns: Literal["allocate", "free"] | None = None  # of tensor memory
    relinquishes: bool = False  # its CTA may allocate no more of them
    polls: bool = False  # its result can show what another thread has done since
    may_complete: bool = True  # False for an arrival that must not end its mbarrier's phase
    grids: Literal["wait", "launch_dependents"] | None = None  # what it does about the launches before and after it
    cancels: bool = False  # it may take a cluster of its grid that has not started
    registers: Literal["inc", "dec"] | None = None  # it changes the warp's share of the register file to `count`

    # Values.
    pointer_from: tuple[str, ...] = ()  # the result keeps the provenance of these
    pointer_cancels: str | None = None  # if this one is a pointer too, the result is a distance
    depends: Depends | None = None  # by default, as `Decoded.depends` works it out
    moves: bool = False  # the results are the bits of the sources
    selects: str | None = None  # the result is `a` where this predicate holds, and `b` elsewhere
    multiplies: bool = False  # `a` and `b` are the matrices of a tensor-core product
    accumulates: str | None = None  # the result's registers are read too, but only where this predicate holds

    @property
    def is_strong(self) -> bool:
        """Whether this is an access through which threads may signal one another."""
        return self.strength != "weak"

    @cached_property
    def modes(self) -> frozenset[Mode]:
        return frozenset(access.mode for access in self.accesses)

    @cached_property
    def is_asynchronous(self) -> bool:
        return any(access.queue for access in self.accesses)

    @cached_property
    def uses_tensor_memory(self) -> bool:
        return bool(self.columns) or any(access.space == TENSOR for access in self.accesses)

    @cached_property
    def issues(self) -> Queue | None:
        """The queue whose next committed group it joins."""
        return next((access.queue for access in self.accesses if access.queue not in (None, "mbarrier")), None)

    @cached_property
    def copies(self) -> bool:
        """Whether what it writes to memory is what it reads from memory."""
        return "read" in self.modes and bool(self.modes & {"write", "update"}) and self.control is Control.NONE

    def access(self, mode: Mode, role: str | None = None) -> Access:
        """The one through that operand. No operand need be named where all of this mode are alike."""
        if access := self._by_use.get((mode, role)):
            return access
        if role is None and mode in self.modes:
            raise LookupError(f"the form declares several {mode} accesses; say which with role=")
        raise LookupError(f"the form declares no {mode} access" + (f" through {role}" if role else ""))

    @cached_property
    def _by_use(self) -> dict[tuple[Mode, str | None], Access]:
        found = {(access.mode, access.role): access for access in self.accesses}
        for mode in self.modes:
            plain = [access for access in self.accesses if access.mode == mode and access.proxy != "tensormap"]
            if len({(access.space, access.size, access.queue, access.proxy) for access in plain}) == 1:
                found.setdefault((mode, None), plain[0])
        return found


def ordered(order: str | None, scope: str | None, *accesses: Access, default: str = "weak") -> Effects:
    """For accesses with a memory order and a scope as PTX writes them."""
    order = order or default
    return Effects(
        accesses,
        strength="weak" if order == "weak" else "volatile" if order == "volatile" else "atomic",
        acquires=order in ("acquire", "acq_rel"),
        releases=order in ("release", "acq_rel"),
        scope=scope_named(scope),
    )


NO_EFFECTS = Effects()
OPAQUE = Effects(depends=Depends.MACHINE)


def keeps_pointer(*roles: str) -> Effects:
    return Effects(pointer_from=roles)
