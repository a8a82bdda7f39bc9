"""The descriptors of a wgmma's operand, found from its layout in shared memory and then proved."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

from lanewise.ptx.ir import Immediate, Operand, Vector
from lanewise.specs.layouts.swizzle import CHUNK_BYTES, MODES
from lanewise.verify.copies.claim import CopyClaim
from lanewise.verify.copies.operands import prove_operand
from lanewise.verify.copies.placement import Corner, address_of, elements_in
from lanewise.verify.copies.prove import CopyProof
from lanewise.verify.layouts.descriptors import ADDRESS_BITS, describe, find_descriptor, split_start
from lanewise.verify.terms.evaluation import evaluate
from lanewise.verify.terms.solver import DEFAULT_TIMEOUT
from lanewise.verify.terms.terms import Value

from .bulk import corners, unswizzled
from .call import Declined
from .lowering import TermWriter
from .registry import Attempt

DEPTH_BYTES = 32  # one instruction's K


@dataclass(frozen=True)
class Descriptors:
    """Proved code that leaves a descriptor for each instruction's box of the operand in a register."""

    attempt: Attempt
    descriptors: dict[Corner, Operand]
    trans: bool


def _assembled(out: TermWriter, address: Value, rest: int) -> Operand:
    """From two halves, since ptxas 13.0 crashes on some descriptors that are sums of 64 bits."""
    skipped = CHUNK_BYTES.bit_length() - 1
    start = out.compute("bfe.u32", "b32", out.value(address, 32), skipped, ADDRESS_BITS - skipped)
    high, low = divmod(rest, 1 << 32)
    return out.compute("mov.b64", "b64", Vector((out.compute("or.b32", "b32", start, low), Immediate(high))))


@lru_cache(maxsize=256)
def describe_operand(claim: CopyClaim, extent: int) -> Descriptors:
    """For the claim's source, M or N by K, in boxes of `extent` by one instruction's K. Declines with the reason."""
    tile, size = claim.source, claim.source.element.size
    box, places = (extent, DEPTH_BYTES // size), tile.offsets(claim.sample) * size
    across, along = (int(places[neighbour] - places[0]) for neighbour in (tile.long_extents[1], 1))
    trans = along != size
    if trans and (across != size or size != 2):
        allowed = "K, or for 16-bit elements along M or N" if size != 2 else "K, M or N"
        raise Declined(f"its elements have to be adjacent along {allowed}; along K they are {along} bytes apart")
    own = tile.layout.swizzle.bits if tile.layout.swizzle else 0
    modes = sorted(MODES, key=lambda mode: mode != own)
    out, descriptors, first = TermWriter(claim), {}, None
    for corner in corners(tile.long_extents, box):
        elements = elements_in(tile, corner, box)
        found = find_descriptor(places[elements], size, trans, like=first or 0, modes=modes)
        if found is None:
            ends = " to ".join(tile.describe(element, claim.sample) for element in (elements[0, 0], elements[-1, -1]))
            raise Declined(
                f"no descriptor reaches {ends}. It reads blocks of 8 rows of {CHUNK_BYTES} aligned bytes, whose "
                "rows are 16 bytes apart, or as far apart as a swizzle of 32, 64 or 128 bytes is wide"
            )
        first, (start, rest) = first or found, split_start(found)
        address = address_of(claim, unswizzled(tile), corner)
        address += start - evaluate(address - claim.base(tile), claim.sample)
        descriptors[corner] = _assembled(out, address, rest)
    proof = prove_operand(claim, out.code, descriptors, extent, trans, DEFAULT_TIMEOUT)
    if not proof:
        raise Declined(
            f"its descriptors are {'refuted' if proof.verdict == 'refuted' else 'not proved'}: {proof.detail}"
        )
    assert first is not None
    what = f"{len(descriptors)} for {tile.name}{', transposed' * trans}, from {describe(first)}"
    attempt = Attempt("descriptors", 0, "proved", code=tuple(out.code), result=CopyProof(claim, proof), what=what)
    return Descriptors(attempt, descriptors, trans)
