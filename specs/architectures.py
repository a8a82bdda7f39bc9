"""Architectures and their gates."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .data import read_table
from .errors import UnsupportedError

WARP_SIZE = 32
MAX_CTA_THREADS = 1024
REGISTERS_PER_MULTIPROCESSOR = 1 << 16
DEFAULT_SHARED_BYTES = 48 << 10  # that a kernel may have without asking for more
RESERVED_SHARED_BYTES = 1024  # of an SM's shared memory, for each CTA
BLACKWELL = "sm_100f or sm_120f"  # the gate of what both families have, but not their plain targets
FROM_HOPPER = f"sm_90a or {BLACKWELL}"
_MAX_THREAD_REGISTERS = 256
_SHARED_UNIT = 128  # a CTA's shared memory is given out in these
_REGISTER_UNIT = 256  # and a warp's registers in these,
_PARTITIONS = 4  # all from one of an SM's register files


@dataclass(frozen=True)
class Architecture:
    name: str
    card: str
    shared_bytes: int
    simulated: bool = False
    multiprocessors: int = 0
    warps_per_multiprocessor: int = 0
    shared_start: int = 0
    parameter_start: int = 0
    small_parameter_bytes: int | None = None
    ctas_per_multiprocessor: int = 0
    has_own_target: bool = False
    product: Mapping[str, Any] = field(default_factory=dict, compare=False)  # what programs are told of the card

    def __str__(self) -> str:
        return self.name

    @property
    def number(self) -> int:
        return target_number(self.name)

    @property
    def target(self) -> str:
        """The target that has all of this card's instructions."""
        return self.name + "a" * self.has_own_target

    @property
    def a_card(self) -> str:
        """With its article: an H100, a B200."""
        return f"{'an' if self.card[0] in 'AHLR' else 'a'} {self.card}"

    def occupancy(self, threads: int, shared_bytes: int, registers: int = 0) -> int:
        """How many CTAs fit on one SM, by the rules of the toolkit's cuda_occupancy.h; 0 if none can be launched.

        `shared_bytes` is static and dynamic together. `registers` are each thread's, and 0 takes them to be no limit.
        """
        if not 0 < threads <= MAX_CTA_THREADS or registers > _MAX_THREAD_REGISTERS:
            return 0
        warps = _units(threads, WARP_SIZE)
        memory = _units(shared_bytes + RESERVED_SHARED_BYTES, _SHARED_UNIT) * _SHARED_UNIT
        most = min(
            self.ctas_per_multiprocessor,
            self.warps_per_multiprocessor // warps,
            (self.shared_bytes + RESERVED_SHARED_BYTES) // memory,
        )
        if not registers:
            return most
        of_warp = _units(registers * WARP_SIZE, _REGISTER_UNIT) * _REGISTER_UNIT
        return min(most, REGISTERS_PER_MULTIPROCESSOR // _PARTITIONS // of_warp * _PARTITIONS // warps)

    def resident_ctas(self, threads: int, shared_bytes: int, registers: int = 0) -> int:
        """How many such CTAs the whole card holds at once."""
        return self.multiprocessors * self.occupancy(threads, shared_bytes, registers)

    def has(self, target: str) -> bool:
        """Whether this card has what `target` introduced."""
        return runs_on(target, self.name)

    def require(self, target: str, feature: str) -> None:
        if not self.has(target):
            raise UnsupportedError(f"{feature} requires {target}, and the architecture is {self}")


def _units(amount: int, unit: int) -> int:
    return -(-amount // unit)


def runs_on(target: str, card: str) -> bool:
    """A plain target runs on every later card, sm_100f on the later ones of its family, and sm_90a on sm_90 alone.

    "sm_100f or sm_120f" runs wherever either does.
    """
    if " or " in target:
        return any(runs_on(one, card) for one in target.split(" or "))
    needed, present = target_number(target), target_number(card)
    if target.endswith("a"):
        return present == needed
    return present >= needed and (not target.endswith("f") or present // 10 == needed // 10)


def target_number(target: str) -> int:
    """90 for "sm_90" or "sm_90a"."""
    match = re.fullmatch(r"sm_([0-9]{2,3})[af]?", target) if isinstance(target, str) else None
    if not match:
        raise UnsupportedError(f"{target!r} is not an architecture; write it like 'sm_90'")
    return int(match[1])


ARCHITECTURES = {name: Architecture(name, **row) for name, row in read_table("architectures").items()}


def architecture(name: str | Architecture) -> Architecture:
    if isinstance(name, Architecture):
        return name
    found = ARCHITECTURES.get(f"sm_{target_number(name)}")
    if found is None:
        raise UnsupportedError(f"{name} is not modelled; the architectures are {', '.join(ARCHITECTURES)}")
    return found


def simulated_architecture(name: str) -> Architecture:
    arch = architecture(name)
    if not arch.simulated:
        names = ", ".join(name for name, known in ARCHITECTURES.items() if known.simulated)
        raise UnsupportedError(f"kernels run on {names}; for {name} only lanewise.mma is modelled")
    return arch
