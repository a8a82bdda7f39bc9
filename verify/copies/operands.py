"""Proves that the descriptors which some code computes make wgmma read an operand's elements, each in its place."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from lanewise.ptx.ir import Immediate, Instruction, Operand
from lanewise.verify.layouts.descriptors import ADDRESS_BITS, describe, operand_pattern, split_start
from lanewise.verify.proof import Proof
from lanewise.verify.terms.evaluation import evaluate
from lanewise.verify.terms.terms import unsigned

from .claim import CopyClaim
from .deliveries import Counterexample
from .follow import values_after
from .placement import Corner, Walk, check_walks, differ, verdict
from .prove import check_inside, counterexample


def prove_operand(
    claim: CopyClaim,
    code: Sequence[Instruction],
    descriptors: Mapping[Corner, Operand],
    extent: int,
    trans: bool,
    timeout: float,
) -> Proof:
    """The claim's source is the operand, with M or N first and then K. Each descriptor is for the box at its corner."""
    tile = claim.source

    def check() -> None:
        check_inside(claim, tile, timeout)
        read, walks = values_after(claim, code), []
        for corner, operand in descriptors.items():
            descriptor = unsigned(operand.value if isinstance(operand, Immediate) else read(operand), 64)
            start, rest = split_start(descriptor)
            fields = evaluate(rest, claim.sample)
            if (point := counterexample(claim, differ(rest, fields, 64), timeout)) is not None:
                raise Counterexample(f"more than the start changes, in {describe(evaluate(descriptor, point))}", point)
            walks.append(Walk(corner, start, *operand_pattern(fields, extent, tile.element.size, trans)))
        check_walks(claim, tile, walks, "wgmma reads", ADDRESS_BITS, timeout)

    return verdict(claim, f"wgmma finds each element of {tile.name} in its place", claim.assumptions, check)
