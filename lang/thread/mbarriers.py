"""mbarriers: counters in shared memory on which threads wait for other threads, and for bulk copies."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from lanewise.lang.buffers import Buffer, shared
from lanewise.lang.codegen.builder import current
from lanewise.lang.storage import guard_of
from lanewise.lang.values.casts import as_scalar, cast
from lanewise.lang.values.dtypes import bool_, i32, is_integer, u64
from lanewise.lang.values.scalar import Scalar, known
from lanewise.ptx import ir
from lanewise.specs.errors import InputError, InputTypeError

from . import ids
from .sync import barrier

MAX_COUNT = (1 << 20) - 1  # of arrivals, and of bytes
MAX_MBARRIERS = 1024  # from one call; one thread sets them up


@dataclass(frozen=True, eq=False)
class Mbarrier:
    """One mbarrier, or several to be indexed. A phase ends when every arrival and every expected byte has come."""

    cells: Buffer

    def __repr__(self) -> str:
        return f"{self.cells.name} ({self.cells.size} mbarrier{'s' * (self.cells.size != 1)})"

    def __len__(self) -> int:
        return self.cells.size

    def __iter__(self) -> Any:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: Any) -> Mbarrier:
        return Mbarrier(self.cells.sliced(index))

    def remote(self, rank: Any) -> Mbarrier:
        """The same in another CTA of the cluster."""
        return Mbarrier(self.cells.remote(rank))

    @property
    def is_remote(self) -> bool:
        return self.cells.space != "shared"

    @property
    def address(self) -> Scalar:
        if known(self.cells.size == 1) is not True:
            raise InputTypeError(f"this needs one mbarrier; index {self}")
        return self.cells.address()

    def arrive(self, expect: Any = 0) -> None:
        """Count one arrival for each thread that gets here. The phase then also waits for `expect` more bytes."""
        arrive_where(None, self, expect)

    def wait(self, phase: Any) -> None:
        """Wait for the end of this phase, counted from 0. Only its parity counts, so phase -1 is over at once."""
        if self.is_remote:
            raise InputError("a thread can only wait on an mbarrier of its own CTA")
        builder, parity = current(), _integer(phase, "a phase") & 1
        operands, done = (self.address.address, parity.operand), builder.register(bool_.holder)
        builder.place(again := builder.new_label())
        builder.emit(f"mbarrier.try_wait.parity.acquire.{_scope()}.shared::cta.b64", done, *operands)
        builder.emit("bra", again, guard=ir.Not(done))


def _scope() -> str:
    return "cluster" if current().cluster_size > 1 else "cta"


def _integer(value: Any, what: str) -> Scalar:
    if as_scalar(value).dtype.is_float:
        raise InputTypeError(f"{what} is an integer, not {value!r}")
    return cast(value, i32)


def arrive_where(condition: Scalar | None, target: Mbarrier, expect: Any = 0) -> None:
    nbytes = _integer(expect, "a count of bytes")
    if nbytes.is_constant and not 0 <= nbytes.constant <= MAX_COUNT:
        raise InputError(f"an mbarrier can expect 0 to {MAX_COUNT} bytes, not {nbytes.constant}")
    extra = [] if known(nbytes == 0) is True else [nbytes.operand]
    order = "release.cluster.shared::cluster" if target.is_remote else "release.cta.shared::cta"
    spelling = f"mbarrier.arrive{'.expect_tx' * len(extra)}.{order}.b64"
    current().emit(spelling, ir.Sink(), target.address.address, *extra, guard=guard_of(condition))


def mbarrier(arrivals: int = 1, count: int = 1) -> Mbarrier:
    """`count` mbarriers, each of whose phases takes `arrivals` arrivals. They are ready when the kernel starts."""
    builder, arrivals, count = current(), known(arrivals), known(count)
    builder.arch.require("sm_90", "lw.mbarrier")
    if not (is_integer(arrivals) and is_integer(count) and 1 <= arrivals <= MAX_COUNT and 1 <= count <= MAX_MBARRIERS):
        raise InputError(
            f"mbarriers take compile-time counts: 1 to {MAX_COUNT} arrivals, not {arrivals!r}, and 1 to "
            f"{MAX_MBARRIERS} mbarriers, not {count!r}"
        )
    if builder.block.loops:
        raise InputError("an mbarrier is set up once, when the kernel starts; make it before the loop")
    cells = shared(count, u64)
    cells.storage.name = "mbarrier"
    if not builder.mbarriers:
        builder.finishers.append(_set_up)
    builder.mbarriers.append((cells, arrivals, builder.location))
    return Mbarrier(cells)


def _set_up() -> None:
    """In the prologue, where no thread has branched or returned yet, so that one barrier serves them all."""
    builder = current()
    made = [entry for entry in builder.mbarriers if entry[0].storage.home.placed]
    for cells, arrivals, location in made:
        with builder.at(builder.prologue, location):
            first = guard_of(ids.thread_id() == 0)
            for cell in Mbarrier(cells):
                builder.emit("mbarrier.init.shared::cta.b64", cell.address.address, ir.Immediate(arrivals), guard=first)
    if made:
        with builder.at(builder.prologue, made[0][2]):
            builder.emit("fence.mbarrier_init.release.cluster")
            builder.emit("fence.proxy.async.shared::cta")
            barrier(_scope())
