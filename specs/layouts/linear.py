"""Maps that are linear over GF(2): each bit of the input XORs a constant into the result."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from lanewise.specs.errors import InputError

MAX_BITS = 40


@dataclass(frozen=True, repr=False)
class Xor:
    """`images[i]` is what 2**i maps to."""

    images: tuple[int, ...]

    def __post_init__(self) -> None:
        if len(self.images) > MAX_BITS or not all(isinstance(n, int) and 0 <= n < 1 << MAX_BITS for n in self.images):
            raise InputError(f"an Xor has at most {MAX_BITS} images, each an integer from 0 to 2**{MAX_BITS} - 1")

    def __repr__(self) -> str:
        return f"Xor<{','.join(map(str, self.images))}>"

    @cached_property
    def _masks(self) -> dict[int, int]:
        """For each distance, the bits that move that far up."""
        masks: dict[int, int] = defaultdict(int)
        for bit, image in enumerate(self.images):
            for target in range(image.bit_length()):
                masks[target - bit] |= (image >> target & 1) << bit
        return {distance: mask for distance, mask in masks.items() if mask}

    def __call__(self, value: Any) -> Any:
        result = value & 0
        for distance, mask in self._masks.items():
            result = result ^ ((value & mask) << distance if distance >= 0 else (value & mask) >> -distance)
        return result

    def after(self, first: Xor) -> Xor:
        return Xor(tuple(map(self, first.images)))

    def inverse(self) -> Xor:
        count = len(self.images)
        if len(independent(self.images)) < count or any(image >> count for image in self.images):
            raise InputError(f"{self} has no inverse")
        rows = [(image, 1 << bit) for bit, image in enumerate(self.images)]
        for bit in range(count):
            pivot = rows.pop(next(i for i in range(bit, count) if rows[i][0] >> bit & 1))
            rows = [
                (image ^ pivot[0], source ^ pivot[1]) if image >> bit & 1 else (image, source) for image, source in rows
            ]
            rows.insert(bit, pivot)
        return Xor(tuple(source for _, source in rows))


def independent(images: Iterable[int]) -> list[int]:
    """The positions of those that are no XOR of earlier ones."""
    reduced: list[int] = []
    positions = []
    for position, image in enumerate(images):
        for other in reduced:
            image = min(image, image ^ other)
        if image:
            reduced.append(image)
            positions.append(position)
    return positions
