"""Runs a launch on the GPU."""

from __future__ import annotations

import atexit
import hashlib
import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

import numpy as np

from lanewise.backend.compilers.ptxas import assemble, assembler
from lanewise.backend.errors import GpuError, NoGpuError
from lanewise.backend.pipeline import ahead
from lanewise.ptx.launches.launch import Launch
from lanewise.ptx.launches.memory_image import Allocation, allocations, pack_parameters
from lanewise.sim.engine.tensor_maps import encode
from lanewise.specs.architectures import runs_on, target_number
from lanewise.specs.errors import InputError, InputTypeError, LanewiseError
from lanewise.specs.host import in_default_mode
from lanewise.specs.signals import uninterrupted

from .addresses import FUNCTION_TABLE, Translation, functions_of, variable_of, with_function_table
from .driver import Card, Job
from .relay import Borrowed, Relay
from .tensor_maps import map_arguments
from .worker import Worker

DEFAULT_TIMEOUT = 60.0
_MAX_TIMEOUT = 1e6
# No simple fill pattern or small number looks like these bytes.
_GUARD = hashlib.shake_128(b"guard").digest(4096)

_lock = threading.RLock()
_worker: Worker | None = None
_relay: Relay | None = None
_prints = True


def card() -> Card:
    """The GPU that launches run on. Raises NoGpuError, which says what is missing."""
    return _relay.card if _relay and _relay.is_inherited else _current_worker().card


def has_gpu() -> bool:
    try:
        card()
    except NoGpuError:
        return False
    return True


@atexit.register
def release() -> None:
    """Lets go of the GPU until it is next needed."""
    if _worker:
        _worker.close()


def silence() -> None:
    """From now on, what kernels print on the card is dropped."""
    global _prints
    if _prints:
        _prints = False
        release()


@in_default_mode
def run_on_gpu(launch: Launch, timeout: float = DEFAULT_TIMEOUT) -> None:
    """Runs the launch on the first visible GPU, and writes into its arrays. On any error they stay as they were."""
    if not isinstance(launch, Launch):
        raise InputTypeError(f"run_on_gpu takes a Launch, not a {type(launch).__name__}")
    check_timeout(timeout)
    run_cubin(launch, cubin_for(launch, card()), timeout)


def run_many(launches: Iterable[Launch], timeout: float = DEFAULT_TIMEOUT) -> list[LanewiseError | None]:
    """`run_on_gpu` for each, with the assembling done on every core. Returns each one's error, or None."""
    check_timeout(timeout)
    errors: list[LanewiseError | None] = []
    for launch, cubin in ahead(partial(cubin_for, gpu=card()), launches):
        try:
            run_cubin(launch, cubin.result(), timeout)
            errors.append(None)
        except LanewiseError as error:
            errors.append(error)
    return errors


def check_timeout(timeout: float) -> None:
    if not isinstance(timeout, int | float) or not 0 < timeout <= _MAX_TIMEOUT:
        raise InputError(f"timeout is a number of seconds, above 0 and up to {_MAX_TIMEOUT:.0f}, not {timeout!r}")


def cubin_for(launch: Launch, gpu: Card, optimise: bool = True) -> bytes:
    target = launch.kernel.module.target
    needed, present = target_number(target), target_number(gpu.arch)
    where = f"the {gpu.name} is {gpu.arch}"
    if needed > present:
        raise GpuError(f"the PTX is for {target}, but {where}, which is older")
    if not runs_on(target, gpu.arch):
        raise GpuError(f"PTX for {target} runs on no other architecture, and {where}")
    if launch.cluster != (1, 1, 1) and present < 90:
        raise GpuError(f"clusters require sm_90, and {where}")
    if launch.shared_bytes > gpu.shared_bytes:
        raise GpuError(f"shared_bytes is {launch.shared_bytes}, but the {gpu.name} gives a CTA {gpu.shared_bytes}")
    ptx = with_function_table(launch)
    return assemble(ptx, gpu.arch + target.lstrip("sm_0123456789"), launch.fmad, optimise, gpu.driver)


def provenance(launch: Launch, gpu: Card) -> dict[str, str]:
    """What a recording of the launch says of how it was made."""
    program = assembler(gpu.arch, gpu.driver, launch.kernel.ptx, launch.fmad)
    return {"gpu": gpu.name, "arch": gpu.arch, "assembler": program}


def run_cubin(launch: Launch, cubin: bytes, timeout: float) -> None:
    memory, function_count = allocations(launch), len(functions_of(launch))
    variables = [variable_of(launch, allocation) for allocation in memory]
    # A variable lies where its module puts it, so it has no guards.
    guards = [
        (b"", b"") if name else (_GUARD + _GUARD[: a.skew], _GUARD) for a, name in zip(memory, variables, strict=True)
    ]
    sizes = [len(before) + a.data.size + len(after) for a, (before, after) in zip(memory, guards, strict=True)]
    with _turn() as worker:
        places = worker.call("load", cubin, list(zip(variables, sizes, strict=True)))
        starts = [place + len(before) for place, (before, _) in zip(places, guards, strict=True)]
        functions = worker.call("pointers_in", FUNCTION_TABLE, function_count) if function_count else []
        translation = Translation(
            launch, memory, starts, functions, lambda descriptor: worker.call("encode", map_arguments(descriptor))
        )
        originals = [allocation.data.copy() for allocation in memory]  # other threads may write to the arrays meanwhile
        sent = [
            data if a.address is None else translation.to_card(data, a.skew)
            for a, data in zip(memory, originals, strict=True)
        ]
        packed = translation.to_card(np.frombuffer(pack_parameters(launch, memory, starts, encode), np.uint8))
        translation.require_all_reached()
        worker.call(
            "upload", [b"".join((before, data.data, after)) for data, (before, after) in zip(sent, guards, strict=True)]
        )
        worker.call("launch", _job(launch, packed.tobytes(), timeout), seconds=timeout)
        images = worker.call("download")
    changes = []
    for allocation, image, guard, original, data in zip(memory, images, guards, originals, sent, strict=True):
        result = _within(allocation, image, guard)
        if allocation.address is not None:
            translation.from_card(result, data, original, allocation.skew)
        if (changed := result != original).any():
            if not allocation.writable:
                raise InputError(f"the kernel wrote to {allocation.name}, which is a read-only array")
            changes.append((allocation.data, result, changed))
    with uninterrupted():
        for target, result, changed in changes:
            np.copyto(target, result, where=changed)


def _job(launch: Launch, packed: bytes, timeout: float) -> Job:
    kernel, cluster = launch.kernel, launch.cluster if launch.is_clustered else None
    parameters = [packed[at : at + p.size] for at, p in zip(kernel.parameter_offsets, kernel.parameters, strict=True)]
    shape = launch.grid, launch.block, cluster, launch.shared_bytes
    return Job(kernel.name, *shape, launch.cooperative, parameters, timeout)


def _turn() -> AbstractContextManager[Worker | Borrowed]:
    """The card, for one launch."""
    return _relay.borrow() if _relay and _relay.is_inherited else _own_turn()


@contextmanager
def _own_turn() -> Iterator[Worker]:
    with _lock:
        yield _current_worker()


def _current_worker() -> Worker:
    global _worker, _relay
    with _lock:
        if _worker is None or not _worker.is_usable:
            _worker = Worker(_prints)
            if _worker.card.exclusive and _relay is None:
                _relay = Relay(_worker.card, _own_turn)
        return _worker


def _within(allocation: Allocation, image: bytearray, guards: tuple[bytes, bytes]) -> np.ndarray:
    """The allocation's bytes after the run, if the kernel kept to them."""
    (before, after), size = guards, allocation.data.size
    found = np.frombuffer(image, np.uint8)
    for start, guard in ((len(before) + size, after), (0, before)):
        stray = (
            np.flatnonzero(found[start : start + len(guard)] != np.frombuffer(guard, np.uint8)) + start - len(before)
        )
        if stray.size:
            raise GpuError(
                f"the kernel wrote outside {allocation.name}, which has {size} bytes: "
                f"{stray.size} bytes changed, at offsets {stray[0]} to {stray[-1]}"
            )
    return found[len(before) : len(before) + size]
