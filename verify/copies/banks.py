"""The bank conflicts of a proved copy, and a layout that has none."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from lanewise.specs.architectures import WARP_SIZE
from lanewise.specs.banks import BANK_ROW_BYTES, BANKS, WORD_BYTES, phase_degrees, phase_lanes
from lanewise.specs.layouts.layout import Layout, Swizzle
from lanewise.verify.proof import Proof, given, named
from lanewise.verify.terms.evaluation import Point, evaluate
from lanewise.verify.terms.terms import unknowns, walk

from .claim import CopyClaim, CopyEnd
from .deliveries import Touched
from .follow import CopyCase, Flow

MAX_POINTS = 1024
CLAIM = "no bank conflicts"


def prove_conflict_free(claim: CopyClaim, touched: Sequence[Touched]) -> Proof:
    """The degree is exact: it is counted for every phase at every value of the unknowns that can change it."""
    worst = Proof(CLAIM, "proved", counterexample={})
    for region in dict.fromkeys(item.region for item in touched if item.region.space == "shared"):
        accesses = [item for item in touched if item.region == region]
        points, complete = _points(claim, region)
        degree, point = max(((_degree(region, accesses, point), point) for point in points), key=lambda pair: pair[0])
        if degree > worst.counterexample.get("degree", 1):  # type: ignore[operator]
            worst = _refutation(claim, region, accesses, point, points, complete)
        elif not complete and worst:
            worst = Proof(
                CLAIM, "unknown", f"there are none at {len(points)} values of the unknowns, but there are more values"
            )
    return worst


def _points(claim: CopyClaim, region: CopyEnd) -> tuple[list[Point], bool]:
    """Values of the region's unknowns, and whether every other value has the conflicts of one of them."""
    strides = unknowns(*(triple.stride for triple in region.layout.shard))
    terms = unknowns(*region.origin, *region.layout.amounts)
    # An unknown that only scales and shifts addresses puts them in the same banks again one period on.
    period = max(BANK_ROW_BYTES // region.element.size, region.layout.swizzle.period if region.layout.swizzle else 1)
    periodic = set(unknowns(*region.layout.amounts)) - set(unknowns(*region.origin)) if _is_linear(region) else set()
    ranges = []
    for term in terms:
        # A stride's period is counted from the sample, where rows have stopped sharing words.
        settled = claim.sample[term] if term in strides else term.low
        start = settled if claim.strides_keep_apart else term.low
        stop = settled + period // math.gcd(period, term.operands[1]) if term in periodic else term.high + 1
        ranges.append(range(start, min(stop, start + MAX_POINTS + 1, term.high + 1)))
    values = list(itertools.islice(itertools.product(*ranges), MAX_POINTS + 1))
    points = [claim.sample | dict(zip(terms, value, strict=True)) for value in values]
    allowed = [point for point in points if evaluate(claim.assumed, point)]
    complete = len(points) <= MAX_POINTS and (len(allowed) == len(points) or not periodic)
    return allowed or [claim.sample], complete


def _is_linear(region: CopyEnd) -> bool:
    return all(term.operator in ("unknown", "sum", "product") for term in walk(*region.layout.amounts))


def _addresses(offsets: np.ndarray, item: Touched) -> tuple[np.ndarray, np.ndarray]:
    """Byte addresses and activity, as (warps, 32)."""
    padding = -len(item.elements) % WARP_SIZE
    addresses = np.pad(offsets[item.elements[:, 0]].astype(np.int64) * item.region.element.size, (0, padding))
    return addresses.reshape(-1, WARP_SIZE), np.pad(item.access.active, (0, padding)).reshape(-1, WARP_SIZE)


def _degrees(offsets: np.ndarray, item: Touched) -> np.ndarray:
    addresses, active = _addresses(offsets, item)
    return phase_degrees(addresses, item.access.size, active)


def _degree(region: CopyEnd, accesses: Sequence[Touched], point: Point) -> int:
    offsets = region.offsets(point)
    return max(int(_degrees(offsets, item).max()) for item in accesses)


def _refutation(
    claim: CopyClaim, region: CopyEnd, accesses: list[Touched], point: Point, points: list[Point], complete: bool
) -> Proof:
    offsets = region.offsets(point)
    degrees = [_degrees(offsets, item) for item in accesses]
    degree = max(int(found.max()) for found in degrees)
    item, phases = next(pair for pair in zip(accesses, degrees, strict=True) if pair[1].max() == degree)
    values: dict[str, object] = dict(named(point, unknowns(*region.origin, *region.layout.amounts)))
    spelling = item.access.instruction.spelling
    lines = [f"{given(values)}{spelling} has {'' if complete else 'at least '}{degree}-way conflicts in {region.name}"]
    lines += _picture(claim, offsets, item, *np.argwhere(phases == degree)[0])
    if len(accesses) > 1:
        lines.append(f"degree of each instruction: {' '.join(str(found.max()) for found in degrees)}")
    values["degree"] = degree
    for kind, layouts in (("swizzle", _swizzles(region, accesses)), ("padding", _paddings(region, accesses))):
        cure = next((layout for layout in layouts if _cures(replace(region, layout=layout), accesses, points)), None)
        if cure is not None:
            values[kind] = cure
            lines.append(f"this {kind} removes every conflict of this copy: {cure}")
    case = CopyCase(claim, Flow([item.access for item in accesses]), point)
    return Proof(CLAIM, "refuted", "\n".join(lines), values, case=case)


def _picture(claim: CopyClaim, offsets: np.ndarray, item: Touched, warp: int, phase: int) -> Iterator[str]:
    """The worst phase: a line for each lane, with a mark on the banks that it touches."""
    addresses, active = _addresses(offsets, item)
    size, lanes = item.access.size, phase_lanes(item.access.size)
    for lane in range(phase * lanes, (phase + 1) * lanes):
        if active[warp, lane]:
            first = addresses[warp, lane] // WORD_BYTES % BANKS
            marks = "".join("#" if 0 <= bank - first < max(size // WORD_BYTES, 1) else "." for bank in range(BANKS))
            yield f"  {marks}  {claim.name_thread(warp * WARP_SIZE + lane)}, byte {addresses[warp, lane]}"


def _cures(region: CopyEnd, accesses: Sequence[Touched], points: list[Point]) -> bool:
    """Whether the same accesses are still whole and aligned under another layout, and have no conflict."""
    for point in points:
        offsets = region.offsets(point)
        for item in accesses:
            places = offsets[item.elements[item.access.active]]
            count = places.shape[1]
            if (places != places[:, :1] // count * count + np.arange(count)).any() or _degrees(offsets, item).max() > 1:
                return False
    return True


def _vector(accesses: Sequence[Touched]) -> int:
    return max(item.elements.shape[1] for item in accesses)


def _swizzles(region: CopyEnd, accesses: Sequence[Touched]) -> Iterator[Layout]:
    """Swizzles that keep the widest access whole and the buffer's elements inside it, the simplest first."""
    if not region.layout.is_static:
        return
    cycle = (BANK_ROW_BYTES // region.element.size).bit_length() - 1
    lowest = max(_vector(accesses), WORD_BYTES // region.element.size).bit_length() - 1
    span = region.layout.span("m")
    for bits in range(1, cycle - lowest + 1):
        for base in range(lowest, cycle - bits + 1):
            for shift in range(bits, min(span.bit_length(), 30) - base - bits + 1):
                if not region.capacity or -(-span // (1 << base + bits)) << base + bits <= region.capacity:
                    yield replace(region.layout, swizzle=Swizzle(bits, base, shift))


def _paddings(region: CopyEnd, accesses: Sequence[Touched]) -> Iterator[Layout]:
    """The buffer as a plain array, in the order of its strides, with longer rows."""
    if not region.layout.is_static or len(region.shape) < 2:
        return
    plain = replace(region.layout, swizzle=None)
    units = np.eye(len(region.shape), dtype=int) * (np.array(region.shape) > 1)
    distance = [abs(plain.at(region.shape, unit.tolist())["m"] - plain(0)["m"]) or math.inf for unit in units]
    fastest, *others = sorted(range(len(region.shape)), key=distance.__getitem__)
    step = _vector(accesses)
    for padding in range(0, BANK_ROW_BYTES // region.element.size + 1, step):
        strides, stride = {fastest: 1}, -(-region.shape[fastest] // step) * step + padding
        if distance[others[0]] != math.inf:
            stride = max(stride, -(-int(distance[others[0]]) // step) * step + padding)
        for dim in others:
            strides[dim] = stride
            stride *= region.shape[dim]
        yield Layout.strided(region.shape, [strides[dim] for dim in range(len(region.shape))])
