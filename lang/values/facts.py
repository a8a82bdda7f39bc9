"""What the compiler knows about a run-time integer."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from lanewise.specs.types import is_power_of_two


class Facts(NamedTuple):
    low: int
    high: int
    divisor: int = 1  # 0 if the value is 0
    ones: int = -1  # the bits that may be set, in two's complement

    @classmethod
    def of(cls, low: int, high: int, divisor: int = 1, ones: int = -1) -> Facts:
        """These facts, each as tight as the others make it."""
        if divisor:
            ones &= -(divisor & -divisor)
        if low >= 0:
            ones &= (1 << high.bit_length()) - 1
        if ones >= 0:
            low, high = max(low, 0), min(high, ones)
        if ones == 0 or divisor == 0:
            return cls(0, 0, 0, 0)
        divisor = math.lcm(divisor, ones & -ones)
        return cls(low + -low % divisor, high - high % divisor, divisor, ones)

    @classmethod
    def exactly(cls, value: int) -> Facts:
        return cls(value, value, abs(value), value)

    @classmethod
    def listing(cls, values: np.ndarray) -> Facts:
        low, high = int(values.min()), int(values.max())
        return cls(low, high, abs(int(np.gcd.reduce(values))), int(np.bitwise_or.reduce(values)))

    def times(self, factor: int) -> Facts:
        if factor == 1:
            return self
        ends = self.low * factor, self.high * factor
        ones = self.ones * factor if factor > 0 and is_power_of_two(factor) else -1
        return Facts.of(min(ends), max(ends), self.divisor * abs(factor), ones)

    def plus(self, other: Facts) -> Facts:
        ones = -1 if self.ones & other.ones else self.ones | other.ones
        return Facts.of(self.low + other.low, self.high + other.high, math.gcd(self.divisor, other.divisor), ones)

    def either(self, other: Facts) -> Facts:
        low, high = min(self.low, other.low), max(self.high, other.high)
        return Facts.of(low, high, math.gcd(self.divisor, other.divisor), self.ones | other.ones)

    def fits(self, limits: tuple[int, int]) -> bool:
        return limits[0] <= self.low and self.high <= limits[1]

    def wrapped(self, limits: tuple[int, int]) -> Facts:
        """What is still known after wrapping into a type with these limits."""
        if self.fits(limits):
            return self
        return Facts.of(*limits, math.gcd(self.divisor, limits[1] - limits[0] + 1))


def log2(number: int) -> int:
    return number.bit_length() - 1
