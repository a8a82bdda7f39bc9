"""A launch from a device has its own addresses, and the simulator's tensor maps. A card has others of both."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from lanewise.backend.errors import GpuError
from lanewise.ptx.calls import address_taken
from lanewise.ptx.launches.addresses import POINTER_BYTES, words_of
from lanewise.ptx.launches.launch import Launch
from lanewise.ptx.launches.memory_image import Allocation
from lanewise.ptx.launches.relocation import Range, fixed_ranges, pointing_into, unnamed
from lanewise.ptx.launches.tensor_map import TENSOR_MAP_BYTES
from lanewise.ptx.variables import lasting_variables
from lanewise.sim.engine.tensor_maps import MARK

FUNCTION_TABLE = "lanewise_function_addresses"
_MARK_WORD = np.frombuffer(MARK, np.int64)[0]
_MAP_WORDS = TENSOR_MAP_BYTES // POINTER_BYTES
_LEAST_POINTER = 1 << 32  # anything less may as well be a number


def functions_of(launch: Launch) -> list[str]:
    """Those whose addresses the launch may hold, in the order of `fixed_ranges`."""
    return list(address_taken(launch.kernel.module)) if launch.addresses else []


def with_function_table(launch: Launch) -> str:
    """The driver has no call for a device function's address, so a variable is initialised with them."""
    if not (names := functions_of(launch)):
        return launch.kernel.ptx
    return f"{launch.kernel.ptx}\n.visible .global .u64 {FUNCTION_TABLE}[{len(names)}] = {{{', '.join(names)}}};\n"


def variable_of(launch: Launch, allocation: Allocation) -> str | None:
    """The variable of the module that an allocation is, if the card can find it by name."""
    for view in (view for view in allocation.views if view.name in launch.variables):
        variable = lasting_variables(launch.kernel.module)[view.name]
        if view.nbytes != allocation.data.size:
            raise GpuError(f"on a card, the variable {view.name} cannot be a part of {allocation.name}")
        if variable.name == view.name:
            return view.name
        if variable.space != "const":  # which only its initialiser can set
            raise GpuError(f"the variable {view.name} is declared in a function, so the driver cannot reach it")
    return None


class Translation:
    def __init__(
        self,
        launch: Launch,
        memory: list[Allocation],
        starts: Sequence[int],
        functions: Sequence[int],
        encode: Callable[[bytes], bytes],
    ) -> None:
        """`starts` and `functions` are the card's addresses, and `encode` makes its tensor map from the simulator's."""
        self._fixed = [allocation for allocation in memory if allocation.address is not None]
        self._ours, self._encode = fixed_ranges(launch, memory), encode
        places = [start for start, allocation in zip(starts, memory, strict=True) if allocation.address is not None]
        self._cards = [(start, size) for start, (_, size) in zip((*places, *functions), self._ours, strict=True)]
        self._unreached = {allocation for allocation in unnamed(launch, memory) if allocation.address is not None}

    def to_card(self, data: np.ndarray, skew: int = 0) -> np.ndarray:
        moved = data.copy()
        words = words_of(moved, skew)
        reached = _move(words, self._ours, self._cards)
        self._unreached -= {self._fixed[index] for index in set(reached.tolist()) if index < len(self._fixed)}
        for last in np.flatnonzero(words[_MAP_WORDS - 1 :] == _MARK_WORD).tolist():
            tensor_map = words[last : last + _MAP_WORDS]
            tensor_map[:] = np.frombuffer(self._encode(tensor_map.tobytes()), np.int64)
        return moved

    def require_all_reached(self) -> None:
        if names := sorted(allocation.name for allocation in self._unreached):
            raise GpuError(f"no pointer leads to {', '.join(names)}: it is found by its distance, which a card changes")

    def from_card(self, result: np.ndarray, sent: np.ndarray, original: np.ndarray, skew: int) -> None:
        """Rewrites the bytes that came back. Words that the kernel left alone become what they were."""
        words, before, original = (words_of(data, skew) for data in (result, sent, original))
        kept = words == before
        known = [pair for pair in zip(self._cards, self._ours, strict=True) if pair[0][0] >= _LEAST_POINTER]
        _move(words, [card for card, _ in known], [ours for _, ours in known])
        np.copyto(words, original, where=kept)


def _move(words: np.ndarray, old: list[Range], new: list[Range]) -> np.ndarray:
    """Returns the range that each pointer was in."""
    at, which = pointing_into(words, old)
    words[at] += np.array([to - start for (start, _), (to, _) in zip(old, new, strict=True)], np.int64)[which]
    return which
