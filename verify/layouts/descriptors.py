"""Whether a matrix descriptor reads a tile's elements from where TMA, or any layout, has put them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from lanewise.specs.errors import InputError, InputTypeError
from lanewise.specs.host import in_default_mode
from lanewise.specs.layouts.foreign.tma import BOX_ALIGNMENT
from lanewise.specs.layouts.reading import Reading, by
from lanewise.specs.layouts.swizzle import CHUNK_BYTES, MODES, Swizzle
from lanewise.verify.errors import Unfollowable
from lanewise.verify.proof import Proof

from .reading import Described, element_of, read_one

if TYPE_CHECKING:
    from lanewise.sim.instructions.tcgen05.descriptors import SharedMatrix

_TCGEN05 = 1 << 46  # the version, in bits that wgmma leaves at 0
_WIDE_ATOMS = 1 << 61
_ATOM = 8  # rows of 16 bytes
_FIELD = 0x3FFF
_REACH = (_FIELD + 1) * CHUNK_BYTES
ADDRESS_BITS = (_REACH - 1).bit_length()  # that a descriptor keeps


@in_default_mode
def prove_descriptor(
    descriptor: int,
    tile: Described,
    extent: int,
    *,
    dtype: object = None,
    trans: bool = False,
    sparse: bool = False,
    address: int = 0,
    origin: Sequence[int] | None = None,
    shape: Sequence[int] | None = None,
) -> Proof:
    """Prove that one wgmma's operand is a box of `tile`, each element in its place. Every element is compared.

    `tile` is a tensor map or a layout, at `address` in shared memory. `extent` is 64 for A and N for B, `trans` is the
    operand's imm-trans, and `sparse` is for the B of wgmma.sp. The box starts at `origin`, or by default wherever the
    descriptor does. A descriptor with tcgen05's version is read as that of a tcgen05.mma, for one CTA's `extent`.
    """
    for name, value in (("descriptor", descriptor), ("extent", extent), ("address", address)):
        if not isinstance(value, int | np.integer):
            raise InputTypeError(f"{name} is an integer, not {value!r}")
    if not -(1 << 63) <= descriptor < 1 << 64 or extent not in range(_ATOM, 257, _ATOM):
        raise InputError("a descriptor has 64 bits, and an operand's extent is a multiple of 8 up to 256")
    reading = read_one(tile, shape)
    element = element_of(dtype, reading)
    is_tcgen05 = _is_tcgen05(int(descriptor), sparse)
    if element.bits not in ((16,) if trans and not is_tcgen05 else (8, 16, 32)):
        raise InputError("a descriptor's elements have 8, 16 or 32 bits, and 16 if wgmma transposes them")
    if trans and extent * element.size % CHUNK_BYTES:
        raise InputError("a transposed operand of 8-bit elements has an extent that is a multiple of 16")
    if origin is not None and not (
        isinstance(origin, Sequence) and len(origin) == 2 and all(isinstance(n, int | np.integer) for n in origin)
    ):
        raise InputTypeError(f"an origin is a row and a column, not {origin!r}")
    operand = _Operand(
        _places(reading, element.size, int(address)), element.size, int(extent), bool(trans), bool(sparse)
    )
    proof = operand.prove(int(descriptor) % (1 << 64), None if origin is None else (int(origin[0]), int(origin[1])))
    stated = f"the tile is at shared address {address}, or it and the descriptor's start are a multiple of 1024 further"
    return replace(proof, assumptions=(stated,), notes=(*proof.notes, *(() if reading.on_address else reading.notes)))


def _places(reading: Reading, size: int, address: int) -> np.ndarray:
    """The address of each element."""
    layout = reading.layout
    if layout.has_threads or layout.copies > 1 or len(reading.shape) != 2:
        raise InputError(f"the tile is a layout of memory with 2 dimensions, and {layout} is {by(reading.shape)}")
    if not 0 <= address < _REACH or address % (BOX_ALIGNMENT if reading.on_address and layout.swizzle else CHUNK_BYTES):
        raise InputError(
            f"a tile starts below {_REACH}, at a multiple of 16 bytes, or of 128 if the hardware swizzles it"
        )
    if reading.on_address:
        layout = replace(layout, offset=(("m", dict(layout.offset).get("m", 0) + address // size),))
    places = (0 if reading.on_address else address) + layout.holders()[1].reshape(reading.shape) * size
    if places.min() < 0 or places.max() >= _REACH:
        raise InputError(f"the tile lies from {places.min()} to {places.max()}; a descriptor reaches 0 to {_REACH - 1}")
    return places


def _is_tcgen05(descriptor: int, sparse: bool = False) -> bool:
    return descriptor & 7 * _TCGEN05 == _TCGEN05 and not sparse


def _matrix(extent: int, size: int, trans: bool) -> SharedMatrix:
    from lanewise.sim.instructions.tcgen05.descriptors import SharedMatrix

    return SharedMatrix.of(extent, size, trans)


def mode_of(descriptor: int) -> int:
    return -(descriptor >> 62) % 4


def split_start(descriptor: Any) -> tuple[Any, Any]:
    """The address at which it starts, and the descriptor without that."""
    field = descriptor & _FIELD
    return field * CHUNK_BYTES, descriptor - field


def operand_addresses(descriptor: int, extent: int, size: int, trans: bool, sparse: bool = False) -> np.ndarray:
    """The address of each element of an operand, by [M or N, K]."""
    from lanewise.sim.instructions.tensor.descriptors import row_addresses

    if _is_tcgen05(descriptor, sparse):
        chunks = _matrix(extent, size, trans).addresses(descriptor).astype(np.int64)
        lines = (chunks[..., None] + np.arange(0, CHUNK_BYTES, size)).reshape(len(chunks), -1)
        return lines.T if trans else lines
    rows = row_addresses(descriptor, 4 if sparse else 2, extent // _ATOM, trans).astype(np.int64)
    elements = rows[..., None] + np.arange(0, CHUNK_BYTES, size)  # [atom along K, atom along M or N, row, :]
    return elements.transpose((1, 3, 0, 2) if trans else (1, 2, 0, 3)).reshape(extent, -1)


def operand_pattern(rest: int, extent: int, size: int, trans: bool) -> tuple[np.ndarray, Swizzle]:
    """The same for any start: each element is at swizzle(start + pattern)."""
    if rest >> 49 & 7:
        raise Unfollowable("the descriptor has a base offset")
    swizzle = Swizzle.mode(mode_of(rest))
    return swizzle(operand_addresses(rest, extent, size, trans)), swizzle


def find_descriptor(
    wanted: np.ndarray, size: int, trans: bool, sparse: bool = False, like: int = 0, modes: Sequence[int] = MODES
) -> int | None:
    """One that reads these addresses, by [M or N, K]. An offset that does not matter is that of `like`.

    Each offset is the distance from the first atom to one that is a power of two away, before the swizzle.
    """
    swizzles = {-mode % 4 << 62: Swizzle.mode(mode) for mode in modes}
    if _is_tcgen05(like, sparse):
        from lanewise.sim.instructions.tcgen05.descriptors import swizzle_of

        matrix, tops = _matrix(len(wanted), size, trans), (top | _TCGEN05 for top in (*swizzles, _WIDE_ATOMS))
        swizzles = {top: swizzle_of(top) for top in tops if not (matrix.flaw(top) or matrix.unmodelled(top))}
    for top, swizzle in swizzles.items():
        plain = swizzle(wanted)
        steps = [1 << bit for bit in range(2, 8)]
        gaps = [
            int(line[n] - line[0]) // CHUNK_BYTES for line in (plain[0], plain[:, 0]) for n in steps if n < len(line)
        ]
        choices = (dict.fromkeys([like >> shift & _FIELD, *gaps]) for shift in (16, 32))
        for leading, stride in itertools.product(*choices):
            fields = (int(plain[0, 0]) // CHUNK_BYTES, leading, stride)
            found = top | sum((field & _FIELD) << 16 * i for i, field in enumerate(fields))
            if (operand_addresses(found, len(wanted), size, trans, sparse) == wanted).all():
                return found
    return None


def describe(descriptor: int) -> str:
    start, leading, stride = ((descriptor >> shift & _FIELD) * CHUNK_BYTES for shift in (0, 16, 32))
    mode, base = mode_of(descriptor), descriptor >> 49 & 7
    swizzle = f"{CHUNK_BYTES << mode}-byte swizzle" if mode else "no swizzle"
    if _is_tcgen05(descriptor):
        swizzle = (
            f"{'128-byte swizzle of 32-byte atoms' if descriptor & 7 << 61 == _WIDE_ATOMS else swizzle}, for tcgen05"
        )
    offsets = f"start {start}, leading offset {leading}, stride offset {stride}{f', base offset {base}' * bool(base)}"
    return f"{descriptor:#018x} ({offsets}, {swizzle})"


@dataclass(frozen=True)
class _Operand:
    places: np.ndarray
    size: int
    extent: int
    trans: bool
    sparse: bool

    @property
    def contiguous(self) -> int:
        """The dimension along which the tile's elements are neighbours, as the hardware's 16-byte rows must be."""
        return int(self.places.shape[1] > 1 and self.places[0, 1] - self.places[0, 0] == self.size)

    @property
    def depth(self) -> int:
        """The tile's dimension that is K."""
        return self.contiguous ^ self.trans

    def reads(self, descriptor: int) -> np.ndarray:
        """The address of each element of the operand, in the order of the tile's dimensions."""
        by_k = operand_addresses(descriptor, self.extent, self.size, self.trans, self.sparse)
        return by_k if self.depth else by_k.T

    def element_at(self, address: int) -> tuple[int, ...] | None:
        return next((tuple(found) for found in np.argwhere(self.places == address).tolist()), None)

    def prove(self, descriptor: int, origin: tuple[int, ...] | None) -> Proof:
        reads, claim = self.reads(descriptor), f"the descriptor {describe(descriptor)} reads"
        if _is_tcgen05(descriptor, self.sparse):
            matrix = _matrix(self.extent, self.size, self.trans)
            if flaw := matrix.flaw(descriptor):
                return Proof(f"{claim} a box of the tile", "refuted", flaw)
            if what := matrix.unmodelled(descriptor):
                return Proof(f"{claim} a box of the tile", "unknown", f"{what} are not modelled")
        origin = origin or self.element_at(reads[0, 0])
        if origin is None:
            where = f"the tile lies from {self.places.min()} to {self.places.max() + self.size - 1}"
            detail = f"no element starts at its first address, {reads[0, 0]}; {where}"
            return Proof(f"{claim} a box of the tile", "refuted", detail, {"address": int(reads[0, 0])})
        box = tuple(slice(start, start + length) for start, length in zip(origin, reads.shape, strict=True))
        claim += f" tile[{', '.join(f'{s.start}:{s.stop}' for s in box)}], with K along dimension {self.depth}"
        if min(origin) < 0 or (wanted := self.places[box]).shape != reads.shape:
            return Proof(claim, "refuted", f"the tile is only {by(self.places.shape)}", {"origin": origin})
        if (wanted == reads).all():
            if len(np.unique(self.places)) < self.places.size:
                return Proof(
                    claim, "refuted", "the tile's layout is not one-to-one, so its elements overwrite each other"
                )
            return Proof(claim, "proved")
        first = tuple(np.argwhere(wanted != reads)[0])
        meant, met = tuple(int(a + b) for a, b in zip(origin, first, strict=True)), self.element_at(reads[first])
        detail = f"for tile{list(meant)}, at byte {wanted[first]}, it reads byte {reads[first]}, "
        detail += f"which is tile{list(met)}" if met else "where no element starts"
        detail += f"; {np.count_nonzero(wanted == reads)} of {reads.size} elements are right"
        values: dict[str, object] = {"element": meant, "address": int(reads[first])}
        cure = find_descriptor(wanted if self.depth else wanted.T, self.size, self.trans, self.sparse, descriptor)
        if cure is not None:
            values["descriptor"] = cure
        detail += (
            "\nno descriptor without a base offset reads it" if cure is None else f"\nthis one does: {describe(cure)}"
        )
        return Proof(claim, "refuted", detail, values)
