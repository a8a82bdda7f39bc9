"""The builder: blocks of PTX instructions, and the reuse and hoisting of pure ones."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np

from lanewise.ptx import ir
from lanewise.ptx.flow import leaves
from lanewise.specs.architectures import Architecture
from lanewise.specs.errors import InputError
from lanewise.specs.types import ElementType

if TYPE_CHECKING:
    from lanewise.lang.buffers import Buffer
    from lanewise.lang.dispatch import Attempt
    from lanewise.lang.storage import Storage
    from lanewise.lang.tensor_maps import MapParameter
    from lanewise.lang.thread.agreement import Agreements
    from lanewise.lang.tile.pipeline import Pipeline, Transfer
    from lanewise.lang.tile.tiles import Placement
    from lanewise.lang.values.scalar import Scalar

    Record = Attempt | Placement | Transfer  # a decision of the compiler, which `explain` prints

MAX_INSTRUCTIONS = 200_000
_CURRENT: ContextVar[Builder] = ContextVar("builder")
_NUMBERS = count()  # across kernels, so that a value that outlives one is never taken for another's


class TooLarge(InputError):
    """A kernel has passed a limit of size, so that there is no use in trying to unroll it."""


@dataclass(frozen=True, eq=False)
class LoopCounter:
    """The variable of a run-time loop over `range(start, stop, step)`."""

    start: Scalar
    stop: Scalar
    step: Scalar
    index: Scalar
    iteration: Scalar  # counts from 0


@dataclass(eq=False)
class RunTimeLoop:
    """A run-time loop. The other fields let the tile level prefetch its loads."""

    preheader: Block  # the last block before it, into which code is hoisted
    counter: LoopCounter | None = None  # a `while` has none
    top: Block | None = None  # the start of the body
    bottom: Block | None = None  # the end of the body, if any path goes round
    exits: list[Block] = field(default_factory=list)
    idle: list[Block] = field(default_factory=list)  # where the threads would only wait for the tensor cores
    complete: bool = False  # the whole body has been seen
    writes: set[int] = field(default_factory=set)  # the allocations that it stores to
    synchronises: bool = False  # it has an atomic, which may wait for another CTA's stores
    pipeline: Pipeline | None = None


@dataclass(eq=False)
class Block:
    """Code with one way in and one way out. `statements` may grow even after later blocks have been written."""

    number: int
    dominators: int  # bit n is set if every path here has been through block n
    loops: tuple[RunTimeLoop, ...]
    active: np.ndarray  # the threads that may be here
    conditions: tuple[Scalar, ...] = ()  # integers that are not negative here
    statements: list[ir.Instruction | ir.Label | ir.Comment] = field(default_factory=list)
    exit: list[ir.Instruction] = field(default_factory=list)  # the moves and the branch that end it
    placed: bool = False

    @property
    def label(self) -> ir.Symbol:
        return ir.Symbol(f"$L{self.number}")

    def dominates(self, other: Block) -> bool:
        return bool(other.dominators >> self.number & 1)


@dataclass(frozen=True)
class Checkpoint:
    block: Block
    blocks: int
    cost: int
    exited: np.ndarray


class Builder:
    """The state of one compilation."""

    def __init__(
        self, arch: Architecture, shape: tuple[int, int, int], cluster: tuple[int, int, int] = (1, 1, 1)
    ) -> None:
        self.arch = arch
        self.shape = shape
        self.threads = shape[0] * shape[1] * shape[2]
        self.cluster_size = cluster[0] * cluster[1] * cluster[2]
        self.directives: dict[str, tuple[int, ...]] = {"reqntid": shape}
        if self.cluster_size > 1:
            arch.require("sm_90", "a cluster")
            self.directives["reqnctapercluster"] = cluster
        self.location: ir.Location | None = None
        self.shared: list[Storage] = []  # what is in shared memory
        # Other variables, and functions that the driver supplies. Equal keys share one.
        self.declarations: dict[Hashable, ir.Variable | ir.Function] = {}
        self.names: dict[str, str] = {}  # what the user calls a register
        self.records: list[tuple[Block, ir.Location | None, Record]] = []  # what a user may ask about afterwards
        self.finishers: list[Callable[[], None]] = []  # run when the whole function has been seen
        self.thread_id: Scalar | None = None  # computed in the prologue, when it is first needed
        self.arguments: dict[ir.Operand, tuple[int, bool]] = {}  # a register's parameter, and whether it is a pointer
        self.definitions: dict[ir.Operand, ir.Instruction] = {}  # of the registers that `pure` made
        self.lanes: dict[ir.Register, np.ndarray] = {}  # of those that follow from the id: the value in each thread
        self.sums: dict[ir.Register, Scalar] = {}  # of those that hold a sum: its terms
        self.agreements: Agreements | None = None
        self.tensor_maps: dict[MapParameter, ir.Symbol] = {}
        self.mbarriers: list[tuple[Buffer, int, ir.Location | None]] = []  # with their arrivals
        self.register_counts: list[tuple[Block, int, ir.Location | None]] = []  # the calls of setmaxnreg
        self.stages = 1  # the buffers that a loop keeps for each load that it prefetches
        self.exited = np.zeros(self.threads, bool)  # threads that may have returned
        self.cost = 0  # about how many instructions there are, or will be
        self._block_numbers = count(1)
        self._homes: dict[str, Block] = {}
        self._known: dict[tuple[str, tuple[ir.Operand, ...]], list[ir.Register]] = {}
        self.prologue = self.block = Block(0, 1, (), np.ones(self.threads, bool), placed=True)
        self.blocks = [self.prologue]
        self.advance()

    @contextmanager
    def activated(self) -> Iterator[Builder]:
        token = _CURRENT.set(self)
        try:
            yield self
        finally:
            _CURRENT.reset(token)

    def register(self, type: ElementType) -> ir.Register:
        """A fresh register, which belongs to the current block."""
        register = ir.Register(f"%r{next(_NUMBERS)}", type)
        self._homes[register.name] = self.block
        return register

    def depth(self, register: ir.Register) -> int:
        return len(self._homes.get(register.name, self.prologue).loops)

    def is_outside(self, register: ir.Register, loop: RunTimeLoop) -> bool:
        return loop not in self._homes[register.name].loops

    def reaches(self, register: ir.Register) -> bool:
        """Whether every path here has set this register."""
        home = self._homes.get(register.name)
        return home is not None and home.placed and home.dominates(self.block)

    def append(self, instruction: ir.Instruction) -> None:
        self.block.statements.append(replace(instruction, location=self.location))
        self.spend(1)

    def emit(self, spelling: str, *operands: ir.Operand, guard: ir.Register | ir.Not | None = None) -> None:
        self.block.statements.append(ir.Instruction.of(spelling, *operands, guard=guard, location=self.location))
        self.spend(1)

    def new_label(self) -> ir.Symbol:
        """For a branch within one block."""
        return ir.Symbol(f"$W{next(_NUMBERS)}")

    def place(self, label: ir.Symbol) -> None:
        self.block.statements.append(ir.Label(label.name))

    def leave(self, spelling: str, *operands: ir.Operand, guard: ir.Register | ir.Not | None = None) -> None:
        """Add to the end of the block, after whatever may still be emitted into it."""
        self.block.exit.append(ir.Instruction.of(spelling, *operands, guard=guard, location=self.location))

    def spend(self, instructions: int) -> None:
        self.cost += instructions
        if self.cost > MAX_INSTRUCTIONS:
            raise TooLarge(f"the kernel passes {MAX_INSTRUCTIONS} instructions; use smaller tiles or run-time loops")

    def pure(self, spelling: str, type: ElementType, *operands: ir.Operand, hoist: bool = True) -> ir.Register:
        """The result of an instruction without effects: computed once, and outside every loop that it can leave."""
        known = self._known.setdefault((spelling, operands), [])
        for register in known:
            if self.reaches(register):
                return register
        here = self.block
        if hoist and here.loops:
            sources = [leaf for operand in operands for leaf in leaves(operand) if isinstance(leaf, ir.Register)]
            loop = next((loop for loop in here.loops if all(self.is_outside(r, loop) for r in sources)), None)
            self.block = loop.preheader if loop else here
        result = self.register(type)
        self.emit(spelling, result, *operands)
        self.definitions[result] = ir.Instruction.of(spelling, result, *operands)
        self.block = here
        known.append(result)
        return result

    def hoist(
        self, opcode: str, modifiers: Sequence[str], operands: Sequence[ir.Operand], type: ElementType
    ) -> ir.Register:
        """`pure`, as dispatch calls it."""
        return self.pure(".".join((opcode, *modifiers)), type, *operands)

    def record(self, fact: Record) -> None:
        self.records.append((self.block, self.location, fact))

    @contextmanager
    def at(self, block: Block, location: ir.Location | None = None) -> Iterator[None]:
        """Add straight-line code to an earlier block."""
        before = self.block, self.location
        self.block, self.location = block, location or self.location
        try:
            yield
        finally:
            self.block, self.location = before

    def after(self, block: Block, **changes: Any) -> Block:
        """A block that only `block` leads to. It has no place in the code until it is entered."""
        number = next(self._block_numbers)
        dominators = block.dominators | 1 << number
        return replace(block, number=number, dominators=dominators, statements=[], exit=[], placed=False, **changes)

    def enter(self, block: Block) -> Block:
        if not block.placed:
            block.placed = True
            self.blocks.append(block)
        self.block = block
        return block

    def advance(self, **changes: Any) -> Block:
        return self.enter(self.after(self.block, **changes))

    def reserve(self) -> Block:
        """An empty block at this point, to be filled later."""
        reserved = self.advance()
        self.advance()
        return reserved

    def meeting(self, sources: Sequence[Block], loops: tuple[RunTimeLoop, ...]) -> Block:
        """A block that all of `sources` will lead to."""
        first, *others = sources
        common = replace(first)
        for other in others:
            common.dominators &= other.dominators
            common.active = common.active | other.active
            common.conditions = tuple(c for c in common.conditions if any(c is d for d in other.conditions))
        return self.after(common, loops=loops)

    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.block, len(self.blocks), self.cost, self.exited)

    def roll_back(self, checkpoint: Checkpoint) -> None:
        """Drop the blocks made since. What was added to earlier blocks stays, and is still right."""
        for block in self.blocks[checkpoint.blocks :]:
            block.placed = False
        del self.blocks[checkpoint.blocks :]
        checkpoint.block.exit.clear()
        self.block, self.cost, self.exited = checkpoint.block, checkpoint.cost, checkpoint.exited


def current() -> Builder:
    builder = _CURRENT.get(None)
    if builder is None:
        raise InputError("this works only inside a kernel, while it compiles; call it from an @lw.kernel function")
    return builder
