"""The XOR swizzle of an offset."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from lanewise.specs.errors import InputError

CHUNK_BYTES = 16  # the hardware's swizzle modes move chunks of this size
MODES = (0, 1, 2, 3)


@dataclass(frozen=True, repr=False)
class Swizzle:
    """CuTe's Swizzle<B,M,S>: the `bits` bits from bit `base` up are XORed with those `shift` places higher.

    A negative shift goes the other way. The two fields never overlap, so a swizzle is its own inverse.
    """

    bits: int
    base: int
    shift: int

    def __post_init__(self) -> None:
        if not all(isinstance(field, int) for field in (self.bits, self.base, self.shift)):
            raise InputError("a swizzle's bits, base and shift are integers")
        if self.bits < 0 or self.base < 0 or abs(self.shift) < self.bits:
            raise InputError(f"{self} is not a swizzle: B and M must not be negative, and |S| must be at least B")
        if self.bits + self.base + abs(self.shift) > 31:
            raise InputError(f"{self} reaches past bit 30 of an offset")

    @classmethod
    def mode(cls, mode: int, itemsize: int = 1) -> Swizzle:
        """Mode 0, 1, 2 or 3 (none, 32, 64 or 128 bytes), on offsets that count elements of `itemsize` bytes."""
        if mode not in MODES:
            raise InputError(f"a swizzle mode is 0, 1, 2 or 3 (none, 32, 64 or 128 bytes), not {mode!r}")
        if itemsize not in (1, 2, 4, 8, 16):
            raise InputError(f"a swizzled element has 1, 2, 4, 8 or 16 bytes, not {itemsize!r}")
        return cls(mode, (CHUNK_BYTES // itemsize).bit_length() - 1, 3)

    def __repr__(self) -> str:
        return f"Swizzle<{self.bits},{self.base},{self.shift}>"

    def __call__(self, offset: Any) -> Any:
        if not self.bits:
            return offset
        mask = ((1 << self.bits) - 1) << self.base
        if self.shift < 0:
            return offset ^ ((offset & mask) << -self.shift)
        return offset ^ ((offset >> self.shift) & mask)

    @property
    def period(self) -> int:
        """Adding a multiple of this commutes with the swizzle."""
        return 1 << (self.bits + self.base + abs(self.shift)) if self.bits else 1


WIDE_ATOM_SWIZZLE = Swizzle(2, 5, 2)  # the 128-byte mode that moves 32 bytes at a time
