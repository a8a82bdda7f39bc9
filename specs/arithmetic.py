"""The parameters of tensor-core arithmetic on each architecture."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from .architectures import ARCHITECTURES, Architecture
from .data import read_table
from .errors import InputError, UnsupportedError
from .evidence import Evidence
from .types import TYPES, ElementType

_TABLE = read_table("arithmetic")

INSTRUCTION_REQUIRES = {"mma": "sm_70", "wgmma": "sm_90a"}
NO_FLOOR = -1000


@dataclass(frozen=True)
class Arithmetic:
    """How a tensor core adds floating-point products of A and B into an accumulator."""

    a: ElementType
    b: ElementType
    accumulator: ElementType
    length: int  # products in one step
    fraction_bits: int  # kept below the largest exponent
    floor: int  # the least that the largest exponent can be
    evidence: Evidence
    expanded_k: int = 0  # if not 0, each run of this many k is two steps from zero and an ordinary add
    is_narrow: bool = False  # it is Blackwell's step on fp8, fp6 and fp4
    scale: ElementType | None = None  # of the factor that each block of a row of A, and of a column of B, has
    group: int = 1  # products that are added exactly before they are aligned

    @property
    def result_bits(self) -> int:
        """The fraction bits of a result."""
        return min(self.fraction_bits, self.accumulator.fraction_bits)

    def min_exponent(self, operand: ElementType) -> int:
        """The exponent at which a subnormal operand is aligned."""
        return 1 - (TYPES["f16"] if self.expanded_k else operand).bias

    def for_k(self, k: int) -> Arithmetic:
        """The arithmetic of an instruction that has only `k` products."""
        if self.expanded_k:
            return replace(self, length=k // 2, expanded_k=k)
        return replace(self, length=min(self.length, k))


def index_steps(rows: list[dict[str, Any]]) -> dict[tuple[str, str, str], dict[str, Any]]:
    """The table's rows, checked, by architecture, instruction and operand type."""
    steps = {}
    for row in rows:
        for arch, instruction, operand in itertools.product(row["evidence"], row["instructions"], row["length"]):
            key, length = (ARCHITECTURES[arch].name, instruction, TYPES[operand].name), row["length"][operand]
            if key in steps:
                raise InputError(f"there are two steps for {key}")
            # The compiled step adds its products in 32 bits.
            if length.bit_count() != 1 or length << row["fraction_bits"] + 2 > 1 << 31:
                raise InputError(f"a step cannot have {length} products of {row['fraction_bits']} fraction bits")
            steps[key] = row
    return steps


_STEPS = index_steps(_TABLE["step"])


@cache
def arithmetic(
    arch: Architecture, instruction: str, a: ElementType, b: ElementType, accumulator: ElementType, sparse: bool = False
) -> Arithmetic:
    """The rule for the widest form of `instruction`, "mma" or "wgmma", on these types."""
    arch.require(INSTRUCTION_REQUIRES[instruction], instruction)
    if a.bits == b.bits == 8 and instruction == "mma" and arch.name in _TABLE["expanded_fp8"]:
        half = arithmetic(arch, instruction, TYPES["f16"], TYPES["f16"], accumulator, sparse)
        evidence = half.evidence if sparse else Evidence(_TABLE["expanded_fp8"][arch.name])
        return replace(half, a=a, b=b, expanded_k=2 * half.length, evidence=evidence)
    if a.bits <= 8 and instruction == "mma" and arch.name in _TABLE["narrow"]["evidence"]:
        rule = narrow_arithmetic(arch, a, b, accumulator)
        return replace(rule, evidence=Evidence.INFERRED) if sparse else rule
    row = _STEPS.get((arch.name, instruction, a.name))
    if row is None:
        first = next(key[0] for key in _STEPS if key[1:] == (instruction, a.name))
        raise UnsupportedError(f"{instruction} of {a} requires {first}, and the architecture is {arch}")
    evidence = Evidence(_TABLE["sparse"].get(arch.name, "inferred") if sparse else row["evidence"][arch.name])
    floor = row["floor"].get(accumulator.name, NO_FLOOR)
    return Arithmetic(a, b, accumulator, row["length"][a.name], row["fraction_bits"], floor, evidence)


@cache
def narrow_arithmetic(
    arch: Architecture,
    a: ElementType,
    b: ElementType,
    accumulator: ElementType,
    scale: ElementType | None = None,
    packed: bool = False,
) -> Arithmetic:
    """The rule of .kind::f8f6f4, or with a `scale` of .kind::mxf8f6f4; if `packed`, of .kind::mxf4 and mxf4nvf4.

    `sim/numerics/tensor/narrow.py` applies it.
    """
    row = _TABLE["packed_fp4" if packed else "narrow"]
    if arch.name not in row["evidence"]:
        raise UnsupportedError(f"this product requires {' or '.join(row['evidence'])}, and the architecture is {arch}")
    shape = row["length"], row["fraction_bits"], row["floor"][accumulator.name]
    evidence = Evidence(row["evidence"][arch.name])
    return Arithmetic(a, b, accumulator, *shape, evidence, is_narrow=True, scale=scale, group=row.get("group", 1))


def exact_evidence(arch: Architecture) -> Evidence:
    """For integer, single-bit and f64 operands."""
    return Evidence(_TABLE["exact"].get(arch.name, "published"))
