"""The address map, and where a kernel's variables lie in it.

A generic address is a window's number, shifted left by `WINDOW_BITS`, plus an address in that window. Each
state space has a window, and so has each global allocation: a stray pointer never lands in another one.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from lanewise.ptx.calls import in_reach
from lanewise.ptx.ir import Function, Module, Variable
from lanewise.ptx.kernel import Kernel
from lanewise.ptx.launches.addresses import FUNCTION_WINDOW, WINDOW_BITS as WINDOW_BITS, ZONED_WINDOWS, function_address
from lanewise.ptx.launches.memory_image import Allocation
from lanewise.ptx.variables import lasting_variables, owned_variables, qualified
from lanewise.specs.architectures import Architecture

WINDOWS = {"shared": 1, "local": 2, "const": 3, "param": 4, "function": FUNCTION_WINDOW}
FIRST_GLOBAL_WINDOW = 8

RANK_SHIFT = 24  # a shared address has its CTA's rank in the cluster from this bit up
LOCAL_START = 1024
SHARED_GRANULE = 128  # a CTA gets shared memory in units of this many bytes


def window_start(space: str) -> int:
    return WINDOWS[space] << WINDOW_BITS


def generic_start(space: str, arch: Architecture) -> int:
    """The generic address of address 0 of a state space. Parameters lie part of the way into a constant bank."""
    return window_start(space) + (arch.parameter_start if space == "param" else 0)


def global_start(index: int) -> int:
    """Where a global allocation starts: half way through its window, so that a negative index stays there too."""
    window = FIRST_GLOBAL_WINDOW + index
    window += len(ZONED_WINDOWS) * (window >= ZONED_WINDOWS.start)
    return (window << WINDOW_BITS) + (1 << WINDOW_BITS - 1)


def align_up(value: int, alignment: int) -> int:
    return -(-value // alignment) * alignment


def _aligned_shared(address: int, alignment: int, arch: Architecture) -> int:
    """ptxas aligns offsets from the first variable, so an alignment above that one's address is not kept."""
    return arch.shared_start + align_up(address - arch.shared_start, alignment)


def reserved_start(arch: Architecture, shared_bytes: int) -> int:
    """Where the shared memory that the card keeps for itself starts, in a CTA that has `shared_bytes` of its own."""
    return 0 if arch.shared_start else align_up(shared_bytes, SHARED_GRANULE)


def pack(variables: Iterable[Variable], start: int = 0) -> tuple[dict[str, int], int]:
    """The offset of each variable, laid one after another, and the end of the last."""
    offsets, end = {}, start
    for variable in variables:
        offsets[variable.name] = align_up(end, variable.alignment)
        end = offsets[variable.name] + variable.size
    return offsets, end


def parameter_addresses(entry: Function, arch: Architecture) -> list[int]:
    """Each is aligned in the constant bank, and its address counts from where the parameters start there."""
    parameters = [parameter for parameter in entry.parameters if isinstance(parameter, Variable)]
    is_large = arch.small_parameter_bytes is not None and pack(parameters)[1] > arch.small_parameter_bytes
    start, addresses = 0 if is_large else arch.parameter_start, []
    end = start
    for parameter in parameters:
        addresses.append(align_up(end, parameter.alignment) - start)
        end = start + addresses[-1] + parameter.size
    return addresses


def constant_bank(module: Module) -> dict[str, int]:
    """The address of each constant. All kernels of the module agree on them, and so on a pointer to one."""
    constants = {name: v for name, v in lasting_variables(module).items() if v.space == "const"}
    return pack(replace(variable, name=name) for name, variable in constants.items())[0]


@dataclass(frozen=True)
class Placed:
    """A variable and its address in its own state space."""

    variable: Variable
    address: int
    owner: str = ""  # the function that declares it
    index: int = 0  # among the global ones

    @property
    def name(self) -> str:
        return qualified(self.owner, self.variable)

    @property
    def is_dynamic(self) -> bool:
        return self.variable.space == "shared" and self.variable.linkage == "extern"


class AddressMap:
    """The functions that an entry can reach, and the place of every variable that they use, bar local ones."""

    def __init__(self, module: Module, entry: Function, arch: Architecture) -> None:
        callees, used = in_reach(module, entry, entry.instructions)
        self.functions = [entry, *callees]
        self.by_name = {function.name: function for function in self.functions}
        self.parameters = parameter_addresses(entry, arch)
        self._places: dict[tuple[str, str], Placed] = {}
        self.globals: list[Placed] = []
        self.constants: list[Placed] = []
        self.shared: list[Placed] = []
        self.bank = constant_bank(module)
        self.dynamic_start = arch.shared_start

        declared = owned_variables(module)
        for owner, variable in declared:
            # An instruction that names another module's variable, or a texture, is refused.
            if (owner, variable.name) in used and variable.linkage != "extern" and not variable.opaque:
                self._place(owner, variable, arch)
        self.static_end = self.dynamic_start
        alignment = 16
        self.dynamic_start = _aligned_shared(self.static_end, alignment, arch)
        for owner, variable in declared:
            if variable.space == "shared" and variable.linkage == "extern":
                alignment = max(alignment, variable.alignment)  # of all so far, used or not
                if (owner, variable.name) in used:
                    self.dynamic_start = _aligned_shared(self.static_end, alignment, arch)
                    self._places[owner, variable.name] = Placed(variable, self.dynamic_start)
                    self.shared.append(self._places[owner, variable.name])

    def _place(self, owner: str, variable: Variable, arch: Architecture) -> None:
        if variable.space == "global":
            placed = Placed(variable, global_start(len(self.globals)), owner, len(self.globals))
            self.globals.append(placed)
        elif variable.space == "const":
            placed = Placed(variable, self.bank[qualified(owner, variable)], owner)
            self.constants.append(placed)
        elif variable.space == "shared":
            placed = Placed(variable, _aligned_shared(self.dynamic_start, variable.alignment, arch))
            self.shared.append(placed)
            self.dynamic_start = placed.address + variable.size
        else:
            return
        self._places[owner, variable.name] = placed

    def place(self, allocations: Iterable[Allocation]) -> list[int]:
        """The address of each of a launch's allocations. Unless that is fixed, they follow the module's variables."""
        return [a.address or global_start(index) + a.skew for index, a in enumerate(allocations, len(self.globals))]

    def find(self, function: str, name: str) -> Placed | None:
        return self._places.get((function, name)) or self._places.get(("", name))

    def function_address(self, name: str) -> int | None:
        return function_address(name) if name in self.by_name else None

    def padded(self, kernel: Kernel, packed: bytes) -> bytes:
        """The packed parameters, each moved to its address."""
        image = bytearray()
        for parameter, offset, address in zip(
            kernel.parameters, kernel.parameter_offsets, self.parameters, strict=True
        ):
            image += bytes(address - len(image)) + packed[offset : offset + parameter.size]
        return bytes(image)

    def shared_end(self, dynamic_bytes: int) -> int:
        return self.dynamic_start + dynamic_bytes if dynamic_bytes else self.static_end


def plain_name(name: str) -> str:
    """`tile` for `_ZZ6kernelE4tile`, which is how C++ spells a variable inside a function."""
    if name.startswith("_Z") and "_param_" in name:
        return f"param_{name.rpartition('_')[2]}"
    if name.startswith("_Z"):
        for length in range(1, len(name)):
            if name[:-length].endswith((f"E{length}", f"_ZL{length}")) and not name[-length].isdigit():
                return name[-length:]
    return name
