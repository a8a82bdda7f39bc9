"""The suite's kernels for copies through tensor maps. Each probe has a random map, tensor and place in it."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from numpy import ndarray as Array
from numpy.random import Generator

from lanewise.ptx.launches.tensor_map import CORNER_BITS, INTERLEAVES, SWIZZLES, TENSOR_MAP_BYTES, TensorMap
from lanewise.ptx.launches.values import Scratch
from lanewise.sim.engine.tensor_maps import COUNTS, DESCRIPTOR, ELEMENTS, TF32_CODES, counts, encode
from lanewise.sim.instructions.tensor_copy import REDUCED_TYPES
from lanewise.sim.isa.table import Form, Op, forms
from lanewise.specs.architectures import Architecture
from lanewise.specs.types import TYPES, ElementType

from .kernel_builder import THREADS, Case, Probe
from .memory_bench import B16, B32, B64, CLUSTER, MemoryBench
from .memory_spellings import in_chunks, memory_forms, sampled
from .spelling import PRED, instruction, vector
from .values import operand_values

_WINDOW = 8192  # the shared memory that is filled, and compared after a load
_MOST_BOX_BYTES = _WINDOW - 2048  # the rest lets a box start anywhere in the swizzle's pattern
_MOST_TENSOR_BYTES = 1 << 15
_DRAFT, _MBARRIERS = _WINDOW, _WINDOW + TENSOR_MAP_BYTES
_PROBES_PER_KERNEL = 16
_TYPES = [(name, False) for name in dict.fromkeys(ELEMENTS)] + [("f32", True), ("tf32", True)]  # and ftz


@dataclass(frozen=True)
class TensorTrial:
    form: Form
    op: Op
    interleave: int = 0
    type: tuple[str, bool] | None = None  # if given, the box is a whole tensor of its edge values
    editor: Probe | None = None  # the instruction under test, if the kernel builds the map itself


@cache
def groups(arch: Architecture) -> dict[str, list[TensorTrial]]:
    found: dict[str, list[TensorTrial]] = defaultdict(list)
    for form, effects in memory_forms(arch):
        if "tensor" in form.words:
            kind = "reduce" if "update" in effects.modes else "store" if effects.issues else "load"
            for op in sampled(form, arch):
                for interleave in INTERLEAVES if op.rank in CORNER_BITS else (0,):
                    name = f"tma_{kind}_{'im2col' if op.is_im2col else 'tiled'}_{op.rank}d"
                    found[name + f"_interleave{interleave}" * bool(interleave)].append(
                        TensorTrial(form, op, interleave)
                    )
                if op.rank == 2 and not (op.mode or op.hint or op.multicast or op.to == "shared::cta"):
                    found[f"tma_{kind}_types"] += [TensorTrial(form, op, type=type) for type in _types_for(op)]
    tiled = [t for name, trials in found.items() if "_tiled_" in name and "_reduce_" not in name for t in trials]
    for form in forms()["tensormap"]:
        for op in (op for op in form.spellings(arch) if op.field != "swizzle_atomicity"):
            name = f"tma_replace_{op.field}" if op.field else "tma_publish"
            for _ in range(4):
                copy = tiled[37 * sum(map(len, found.values())) % len(tiled)]
                found[name].append(replace(copy, editor=Probe(form, op)))
    whole = {name: trials * max(_PROBES_PER_KERNEL // len(trials), 1) for name, trials in found.items()}
    return {
        name: part
        for stem, trials in whole.items()
        for name, part in in_chunks(stem, trials, _PROBES_PER_KERNEL).items()
    }


def _types_for(op: Op) -> list[tuple[str, bool]]:
    allowed = REDUCED_TYPES[op.operation].split() if op.operation else ELEMENTS
    return [(name, ftz) for name, ftz in _TYPES if name.replace("tf32", "f32") in allowed]


def through_maps(trials: list[TensorTrial], arch: Architecture, rng: Generator, lanes: int) -> Case:
    bench = MemoryBench(arch, rng, 0, is_clustered=True)
    for number, trial in enumerate(trials):
        _copy(bench, trial, _MBARRIERS + 8 * number)
    return bench.case(_MBARRIERS + 8 * len(trials))


def _copy(bench: MemoryBench, trial: TensorTrial, mbarrier_offset: int) -> None:
    rng, form, op = bench.rng, trial.form, trial.op
    is_store = bool(form.effects_of(op).issues)
    tensor_map, window = _edge_map(rng, *trial.type) if trial.type else _random_map(rng, trial, is_store)
    probe = replace(trial.editor or Probe(form, op), about=f"through {tensor_map}")
    address = (
        _built(bench, tensor_map, probe, is_store) if trial.editor else _passed(bench, tensor_map, probe, is_store)
    )

    starts = np.stack([_start(rng, tensor_map, is_store) * (not trial.type) for _ in range(bench.ctas)])
    box = bench.made(B32, f"add.u32 {{}}, {bench.shared}, {0 if trial.type else 128 * rng.integers(8)};")
    given = {"tensor": f"[{address}, {vector([bench.given(B32, x) for x in starts.T[::-1]])}]", "source": f"[{box}]"}
    # Stores from several CTAs would overlap, and so would multicasts.
    senders = np.arange(bench.lanes) % THREADS == rng.integers(THREADS)
    if is_store or op.multicast:
        senders &= bench.ranks == rng.integers(CLUSTER)
    if op.hint:
        given["policy"] = bench.hint()
    if not is_store:
        is_remote = op.to == "shared::cluster" and not op.multicast and rng.random() < 0.5
        masks = bench.receivers(is_remote, bool(op.multicast))
        mbarrier = bench.expecting(
            mbarrier_offset, bench.received(_box_bytes(tensor_map, padded=False) * senders, masks)
        )
        given |= {
            role: f"[{bench.in_shared(at, op.to, is_remote)}]" for role, at in (("to", box), ("signal", mbarrier))
        }
        given["ranks"] = bench.given(B16, masks)
        given["offsets"] = vector([bench.given(B16, x) for x in rng.integers(0, 3, (op.offset_count, bench.ctas))])

    own = bench.made(B32, f"mad.lo.u32 {{}}, %thread, 8, {bench.shared};")
    rows = range(0, _WINDOW, 8 * THREADS)
    filling = bench.made(B64, f"mad.wide.u32 {{}}, %thread, 8, {bench.pointer(window)};")
    for row in rows:
        bench.add(f"st.shared.b64 [{own}+{row}], {bench.made(B64, f'ld.global.b64 {{}}, [{filling}+{row}];')};")
    guard = bench.given(PRED, senders)
    bench.sync(for_async_proxy=True)
    bench.add(f"@{guard} {instruction(form, op, {}, given)}")
    if is_store:
        bench.add("cp.async.bulk.commit_group;", "cp.async.bulk.wait_group 0;")
    else:
        bench.wait(mbarrier, probe)
        for row in rows:
            bench.store(B64, bench.made(B64, f"ld.shared.b64 {{}}, [{own}+{row}];"), probe)
    bench.sync()


def _values(rng: Generator, type: ElementType, *sizes: int) -> list[Array]:
    """Arrays of one row and these many bytes, which begin with the edge values crossed with each other."""
    drawn = operand_values(rng, [TYPES["f32"] if type.name == "tf32" else type] * 2, max(*sizes, _WINDOW) // type.size)
    return [bits[: size // type.size].reshape(1, -1).copy() for bits, size in zip(drawn, sizes, strict=True)]


def _dtype(type: ElementType) -> object:
    return "tf32" if type.name == "tf32" else type.dtype


def _edge_map(rng: Generator, name: str, ftz: bool) -> tuple[TensorMap, Array]:
    """A map, and what shared memory holds before the copy."""
    type = TYPES[name]
    tensor, window = _values(rng, type, _WINDOW, _WINDOW)
    shape = _WINDOW // 128, 128 // type.size
    return TensorMap(tensor, shape, shape=shape, dtype=_dtype(type), ftz=ftz), window


def _random_map(rng: Generator, trial: TensorTrial, is_store: bool) -> tuple[TensorMap, Array]:
    types, rank, interleave = _types_for(trial.op), trial.op.rank, trial.interleave
    name, ftz = types[rng.integers(len(types))]
    type = TYPES[name]
    chunk, unit = 16 // type.size, max(16, interleave) // type.size
    while True:
        swizzle = int(rng.choice(SWIZZLES))
        shape = rng.integers(1, [8] * (rank - 1) + [12 if interleave else 6 * chunk]).tolist()
        if not interleave and rng.random() < 0.6:
            shape[-1] = -(-shape[-1] // chunk) * chunk
        strides = [interleave // type.size or 1]
        for extent in shape[::-1]:
            strides.insert(0, (-(-strides[0] * extent // unit) + int(rng.integers(2))) * unit)
        row = chunk * int(rng.integers(1, (swizzle or 96) // 16 + 1))
        box, corners = [*rng.integers(1, 6, rank - 1).tolist(), row], None
        if trial.op.is_im2col:
            spatial = np.array(shape[2:] if interleave else shape[1:-1])
            lower = rng.integers(0 if is_store else -2, np.minimum(spatial, 2))
            box, corners = (
                [int(rng.integers(1, 80)), row],
                (lower, rng.integers(np.maximum(lower - spatial + 1, -2), 1 if is_store else 3)),
            )
        if strides[0] * type.size > _MOST_TENSOR_BYTES:
            continue
        tensor_map = TensorMap(
            np.empty((1, strides[0]), type.raw),
            box,
            swizzle,
            shape=shape,
            strides=strides[1:],
            dtype=_dtype(type),
            element_strides=rng.integers(1, rng.choice([2, 4, 9]), rank),
            nan_fill=type.kind == "float" and rng.random() < 0.5,
            ftz=ftz,
            interleave=interleave,
            im2col=corners,
        )
        if _box_bytes(tensor_map, padded=True) <= _MOST_BOX_BYTES:
            tensor, window = _values(rng, type, tensor_map.array.nbytes, _WINDOW)
            return tensor_map.over(rng.permuted(tensor, axis=1)), window


def _box_bytes(tensor_map: TensorMap, padded: bool) -> int:
    """What a copy moves, or with `padded` the shared memory that it spans."""
    taken = [-(-extent // step) for extent, step in zip(tensor_map.box, tensor_map.element_strides, strict=False)]
    if tensor_map.interleave:
        return tensor_map.interleave * (tensor_map.box[0] if tensor_map.im2col else math.prod(taken) // taken[1])
    rows = tensor_map.box[0] if tensor_map.im2col else math.prod(taken[:-1])
    return rows * max(tensor_map.box[-1] * tensor_map.element.size, tensor_map.swizzle * padded)


def _start(rng: Generator, tensor_map: TensorMap, is_store: bool) -> Array:
    """Coordinates from which a copy may start, outermost first. Most are inside the tensor."""
    shape = np.array(tensor_map.shape)
    margin = rng.random(len(shape)) < 0.2
    least, end = -2 * margin * (not is_store), shape + margin
    if tensor_map.im2col:
        spatial = slice(2, None) if tensor_map.interleave else slice(1, -1)
        least[spatial], end[spatial] = tensor_map.im2col[0], shape[spatial] + tensor_map.im2col[1]
    start = rng.integers(least, end)
    if not tensor_map.interleave:
        start[-1] -= start[-1] % (16 // tensor_map.element.size)
    return start


def _passed(bench: MemoryBench, tensor_map: TensorMap, probe: Probe, is_store: bool) -> str:
    name = bench.parameter(tensor_map, TENSOR_MAP_BYTES, probe if is_store else None)
    return bench.made(B64, f"cvta.param.u64 {{}}, {name};")


def _built(bench: MemoryBench, tensor_map: TensorMap, probe: Probe, is_store: bool) -> str:
    """The address of the same map, which each CTA makes by replacing every field of zeros, or of another map."""
    rng, op = bench.rng, probe.op
    in_shared = not op.field or op.space == "shared::cta" or (op.space is None and rng.random() < 0.5)
    tensor = bench.pointer(tensor_map.array, probe if is_store else None)
    home = bench.made(
        B64, f"mad.wide.u32 {{}}, %cta, {TENSOR_MAP_BYTES}, {bench.pointer(Scratch(TENSOR_MAP_BYTES * bench.ctas))};"
    )
    space, draft = (
        ("shared", bench.made(B32, f"add.u32 {{}}, {bench.shared}, {_DRAFT};")) if in_shared else ("global", home)
    )
    # A map that has been tf32 stays so.
    other_type = "tf32" if tensor_map.element.name == "f32" and rng.random() < 0.5 else np.float32
    other = TensorMap(
        np.zeros((2, 3, 4, 8), np.float32), (2, 2, 2, 8), 32, dtype=other_type, element_strides=(1, 2, 3, 1)
    )
    original = bench.parameter(other, TENSOR_MAP_BYTES) if rng.random() < 0.5 else None
    for at in range(0, TENSOR_MAP_BYTES, 8):
        word = bench.made(B64, f"ld.param.b64 {{}}, [{original}+{at}];") if original else 0
        bench.add(f"@{bench.first} st.{space}.b64 [{draft}+{at}], {word};")

    written = op.space if op.field else "shared::cta"
    target = bench.in_shared(draft, written) if in_shared else home
    for field, operands in _fields(bench, tensor_map, tensor):
        words = (
            "tensormap.replace.tile",
            field,
            written,
            "b1024",
            f"b{64 if DESCRIPTOR[field].base.itemsize == 8 else 32}",
        )
        bench.add(f"@{bench.first} {'.'.join(filter(None, words))} [{target}], {operands};")
    if in_shared:
        publish = "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned"
        first_warp = bench.made(PRED, "setp.lt.u32 {}, %thread, 32;")
        bench.add("bar.sync 0;", f"@{first_warp} {publish if op.field else op.spelling} [{home}], [{draft}], 128;")
    else:
        bench.add("fence.proxy.tensormap::generic.release.gpu;")
    bench.add("bar.sync 0;", f"fence.proxy.tensormap::generic.acquire.gpu [{home}], 128;")
    return home


def _fields(bench: MemoryBench, tensor_map: TensorMap, tensor: str) -> list[tuple[str, str]]:
    """Each field of the map, and the operands that set it."""
    fields, rank = np.frombuffer(encode(tensor_map, 0), DESCRIPTOR)[0], len(tensor_map.shape)
    codes = {name: int(fields[name]) for name in ("rank", "elemtype", "interleave_layout", "swizzle_mode", "fill_mode")}
    if fields["is_tf32"]:
        codes["elemtype"] = next(code for code, plain in TF32_CODES.items() if plain == codes["elemtype"])
    found = [("global_address", tensor), *((name, str(code)) for name, code in codes.items())]
    lists = {name: (B32, counts(fields, name)[:rank]) for name in COUNTS}
    for name, (type, values) in (lists | {"global_stride": (B64, fields["global_stride"][: rank - 1])}).items():
        for dimension, value in enumerate(values):
            operand = bench.given(type, np.array([value])) if bench.rng.random() < 0.5 else value
            found.append((name, f"{dimension}, {operand}"))
    return [found[i] for i in bench.rng.permutation(len(found))]
