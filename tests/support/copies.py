"""Runs one dispatched copy in a kernel of its own, and says what it should have done. Also makes random copies."""

import contextlib
import math
from dataclasses import dataclass, field, replace

import numpy as np

import lanewise as lw
from lanewise.backend.compilers.ptxas import assemble
from lanewise.backend.errors import MissingToolError
from lanewise.lang import dispatch
from lanewise.lang.dispatch import RunTime
from lanewise.ptx.ir import Instruction, Register, Symbol
from lanewise.ptx.text.printer import print_instruction
from lanewise.specs.layouts.layout import Layout, Swizzle, flatten
from lanewise.specs.types import TYPES
from lanewise.verify.copies.claim import CopyEnd

# Every thread loads its registers and helps to fill shared memory; after the copy both are written back.
TEMPLATE = """.version 8.7
.target {arch}
.address_size 64
.visible .entry copy(.param .u64 registers, .param .u64 tile, .param .u64 array,
.param .s32 v0, .param .s32 v1, .param .s32 v2)
{{
.shared .align 128 .b8 shared[{shared_bytes}];
.reg .pred %more; .reg .b32 %i, %id, %word, %at; .reg .s32 %v<3>; .reg .b64 %own, %tile, %array, %far;
.reg .b{word} %f<{words}>;
{declarations}
ld.param.u64 %own, [registers]; ld.param.u64 %tile, [tile]; ld.param.u64 %array, [array];
ld.param.s32 %v0, [v0]; ld.param.s32 %v1, [v1]; ld.param.s32 %v2, [v2];
mov.u32 %id, %tid.y; mov.u32 %i, %tid.x; mad.lo.u32 %id, %id, {block[0]}, %i;
mad.wide.u32 %own, %id, {own_bytes}, %own;
{load}
mul.lo.u32 %i, %id, 4;
FILL: setp.lt.u32 %more, %i, {shared_bytes}; mov.u32 %at, shared; add.u32 %at, %at, %i; mad.wide.u32 %far, %i, 1, %tile;
@%more ld.global.b32 %word, [%far]; @%more st.shared.b32 [%at], %word; add.u32 %i, %i, {step}; @%more bra FILL;
bar.sync 0;
setp.lt.u32 %more, %id, {first}; @%more bra DONE;
{copy}
cp.async.wait_all;
DONE: bar.sync 0;
{store}
mul.lo.u32 %i, %id, 4;
DUMP: setp.lt.u32 %more, %i, {shared_bytes}; mov.u32 %at, shared; add.u32 %at, %at, %i; mad.wide.u32 %far, %i, 1, %tile;
@%more ld.shared.b32 %word, [%at]; @%more st.global.b32 [%far], %word; add.u32 %i, %i, {step}; @%more bra DUMP;
ret;
}}
"""


class Recorder:
    """Stands in for the kernel that dispatch writes into."""

    def __init__(self):
        self.registers, self.prologue, self.code = [], [], []

    def register(self, type):
        self.registers.append(Register(f"%x{len(self.registers)}", type))
        return self.registers[-1]

    def append(self, instruction):
        self.code.append(instruction)

    def hoist(self, opcode, modifiers, operands, type):
        result = self.register(type)
        self.prologue.append(Instruction(opcode, modifiers, (result, *operands)))
        return result


def _region(name, space, layout, shape, dtype, origin, extents):
    layout = Layout.parse(layout) if isinstance(layout, str) else layout or Layout.strided(shape)
    extents = extents or shape
    dims = tuple(range(len(shape) - len(extents), len(shape)))
    return CopyEnd(name, space, TYPES[dtype], layout, shape, origin or (0,) * len(shape), extents, dims)


def registers(shape, layout, dtype="bf16", origin=None, extents=None, slots=None):
    region = _region("fragment", "register", layout, shape, dtype, origin, extents)
    word = TYPES[f"b{max(region.element.bits, 32)}"]
    count = -(-(slots or region.layout.span("m")) * region.element.bits // word.bits)
    return replace(region, registers=tuple(Register(f"%f{i}", word) for i in range(count)))


def shared(shape, layout=None, dtype="bf16", origin=None, extents=None, capacity=None):
    region = _region("tile", "shared", layout, shape, dtype, origin, extents)
    if capacity is None and region.layout.is_static:
        capacity = int(region.layout.holders()[1].max()) + 1
    return replace(region, base=Symbol("shared"), alignment=128, capacity=capacity)


def array(shape, layout=None, dtype="bf16", origin=None, extents=None):
    region = shared(shape, layout, dtype, origin, extents)
    return replace(region, name="array", space="global", base=Register("%array", TYPES["u64"]), alignment=16)


def run_time(number, name, multiple_of=1, low=0):
    """The value that `Copy.values[number]` gives."""
    return RunTime(Register(f"%v{number}", TYPES["s32"]), name, multiple_of, low)


@dataclass
class Copy:
    """The CTA's last scope does the copy."""

    destination: CopyEnd
    source: CopyEnd
    scope: str = "warp"
    block: tuple = (32, 1, 1)
    arch: str = "sm_90"
    values: tuple = (0, 0, 0)
    options: dict = field(default_factory=dict)

    @property
    def threads(self):
        return {"thread": 1, "warp": 32, "warpgroup": 128, "cta": math.prod(self.block)}[self.scope]

    def dispatch(self):
        self.target = Recorder()
        arguments = (self.destination, self.source, self.scope, self.arch, self.block)
        self.attempt = dispatch.copy(self.target, dispatch.Request(*arguments, **self.options))
        return self.attempt

    def _number(self, amount):
        return self.values[int(amount.register.name[2:])] if isinstance(amount, RunTime) else amount

    def places(self, region):
        """(thread, m) of every holder, straight from the definition of a layout."""
        position = [np.full((region.size, 1), self._number(start)) for start in region.origin]
        for dim, coordinate in zip(region.dims, np.unravel_index(np.arange(region.size), region.extents), strict=True):
            position[dim] += coordinate[:, None]
        layout, index = region.layout.mapped(self._number), flatten(position, region.shape)
        shape = (region.size, layout.copies)
        return tuple(np.broadcast_to(part, shape) for part in layout.holder(index, np.arange(layout.copies)))

    def launch(self, code=None, seed=0):
        """A launch on random bits, and the buffers that a right copy leaves."""
        regions = (self.destination, self.source)
        words = max(region.registers for region in regions if region.space == "register") if self._held() else ()
        word, itemsize, total = (words[0].type.size if words else 8), self.source.element.size, math.prod(self.block)
        sizes = {"register": total * max(len(words), 1) * word, "shared": 16, "global": 16}
        for region in regions:
            if region.space != "register":
                needed = max(int(self.places(region)[1].max()) + 1, region.capacity or 0) * itemsize
                sizes[region.space] = max(sizes[region.space], -(-needed // 16) * 16)
        rng = np.random.default_rng(seed)
        data = {space: rng.integers(0, 256, size, np.uint8).view(f"u{itemsize}") for space, size in sizes.items()}
        data["register"] = data["register"].reshape(total, -1)

        def index(region):
            thread, m = self.places(region)
            return (total - self.threads + thread, m) if region.space == "register" else m

        values = data[self.source.space][index(self.source)][:, :1]
        data[self.source.space][index(self.source)] = values  # replicas agree
        expected = {space: contents.copy() for space, contents in data.items()}
        expected[self.destination.space][index(self.destination)] = values
        code = self.target.prologue + self.target.code if code is None else code
        text = TEMPLATE.format(
            arch=self.arch,
            block=self.block,
            shared_bytes=sizes["shared"],
            word=8 * word,
            words=max(len(words), 1),
            own_bytes=sizes["register"] // total,
            step=4 * total,
            first=total - self.threads,
            declarations=" ".join(f".reg .{r.type} {r.name};" for r in self.target.registers),
            load=" ".join(f"ld.global.b{8 * word} %f{i}, [%own+{i * word}];" for i in range(len(words))),
            store=" ".join(f"st.global.b{8 * word} [%own+{i * word}], %f{i};" for i in range(len(words))),
            copy="\n".join(map(print_instruction, code)),
        )
        return lw.Launch(lw.load_ptx(text), 1, self.block, [*data.values(), *self.values], buffers=data), expected

    def _held(self):
        return "register" in (self.destination.space, self.source.space)

    def run(self):
        """Dispatch, assemble if ptxas is installed, simulate, and check every register and every byte of memory."""
        attempt = self.dispatch()
        launch, expected = self.launch()
        with contextlib.suppress(MissingToolError):
            # What assembles for sm_80 does so for sm_90.
            target = "sm_90" if "stmatrix" in launch.kernel.ptx else "sm_80"
            assemble(launch.kernel.ptx.replace(self.arch, target), target)
        lw.simulate(launch, self.arch, workers=1)
        for space, contents in expected.items():
            assert np.array_equal(launch.buffers[space], contents), f"{space} is wrong after {self}"
        return attempt


def _random_fragment(rng, warps, itemsize, rough):
    """A shape and a layout, often built on what ldmatrix holds."""
    lanes = [[(8, 4, "laneid")], [(4, 1, "laneid"), (2, None, "m")]]
    if rng.random() < 0.6:
        dims = rng.sample(lanes, 2)
    else:
        dims, stride = [[], []], 1
        while stride <= 16 and rng.random() < 0.9:
            extent = rng.choice([e for e in (2, 2, 3, 4, 5, 8) if e * stride <= 32])
            dim = rng.choice([*dims, *dims, *dims, []])  # lanes that no dimension takes hold nothing
            dim.insert(rng.randint(0, len(dim)), (extent, stride, "laneid"))
            stride *= extent
        rng.choice(dims).append((rng.choice((1, 2, 4, 8, 16 // itemsize)), None, "m"))
        dims[0].append((1, 1, "laneid"))
    extra = [(rng.choice((2, 2, 3, 4)), None, "m") for _ in range(rng.randrange(3))]
    replica, stride = [], 1
    for extent in {1: (), 2: (2,), 3: (3,), 4: rng.choice(((4,), (2, 2))), 8: (2, 4)}[warps]:
        (replica if rng.random() < 0.2 else extra).append((extent, stride, "warpid"))
        stride *= extent
    for triple in extra:
        rng.choice(dims).insert(0, triple)
    dims = [[list(triple) for triple in dim] for dim in dims]
    shard, innermost = dims[0] + dims[1], (dims[0][-1:] + dims[1][-1:])
    slots = [triple for triple in shard if triple[2] == "m"]
    slots.sort(key=lambda triple: (rough() or all(triple is not last for last in innermost), rng.random()))
    stride = 1 + rough()
    for triple in slots:
        triple[1], stride = stride, stride * triple[0]
    shape = tuple(math.prod(triple[0] for triple in dim) for dim in dims)
    return shape, Layout(shard, replica, {"m": rng.choice((1, 2, 5)) * rough()})


def _random_memory(rng, make, extents, dtype, values, rough):
    """A buffer with the region somewhere in it. `values` collects the run-time values."""
    itemsize = TYPES[dtype].size

    def maybe_run_time(value, name, unit):
        if len(values) == 3 or rng.random() < 0.6:
            return value
        values.append(value)
        return run_time(len(values) - 1, name, math.gcd(value, unit))

    unit = rng.choice((8, 4, 1)) if rough() else 16
    origin = [unit * rng.randrange(3) for _ in extents]
    shape = [
        -(-(start + extent + rng.choice((0, 5))) // unit) * unit for start, extent in zip(origin, extents, strict=True)
    ]
    order = rng.choice(((0, 1, 2),) * 3 + ((0, 2, 1),))
    stored = [(2, *shape)[dim] for dim in order]
    kind = rng.choice(("plain", "plain", "mode", "mode", "cute", "pitch"))
    if kind == "mode":
        mode = rng.randrange(4)
        width = (16 << mode) // itemsize
        stored[2] = -(-stored[2] // width) * width
        layout = Layout.swizzled(stored, mode, itemsize)
    else:
        step = 1 + rough()
        pitch = stored[2] * step + rng.choice((4, 1) if rough() else (0, 8))
        strides = (stored[1] * pitch, maybe_run_time(pitch, "pitch", 8) if kind == "pitch" else pitch, step)
        bits = rng.randint(1, 3)
        swizzle = Swizzle(
            bits,
            rng.randrange(3) if rough() else rng.choice((3, 4)),
            rng.choice((1, 1, 1, -1)) * (bits + rng.randrange(3)),
        )
        offset = {"m": 3 if rough() else rng.choice((0, 8))}
        layout = Layout(zip(stored, strides, strict=True), offset=offset, swizzle=swizzle if kind == "cute" else None)
    layout, shape = layout.permuted(stored, order), tuple(stored[dim] for dim in order)
    origin = (maybe_run_time(rng.randrange(2), "stage", 1), *(maybe_run_time(start, "k", unit) for start in origin))
    return make(shape, layout, dtype, origin, extents)


def random_copy(rng):
    def rough():
        """Whether to do the thing that spoils wide accesses."""
        return rng.random() < 0.1

    while True:
        scope, warps = rng.choice(
            (("warp", 1),) * 4 + (("warpgroup", 4), ("warpgroup", 4), ("cta", rng.choice((2, 3, 8))))
        )
        threads = 32 * warps * (1 if scope == "cta" else rng.choice((1, 2)))
        width = rng.choice((threads, threads, 32, 8))
        dtype = rng.choice(("bf16",) * 6 + ("f16", "u8", "f32", "f64"))
        shape, layout = _random_fragment(rng, warps, TYPES[dtype].size, rough)
        values = []
        makers = rng.choice(((None, shared),) * 4 + ((None, array), (shared, array)))
        ends = [
            _random_memory(rng, make, shape, dtype, values, rough) if make else registers(shape, layout, dtype)
            for make in makers
        ]
        options = {"asynchronous": True} if None not in makers and rng.random() < 0.5 else {}
        copy = Copy(*rng.sample(ends, 2), scope, (width, threads // width, 1), rng.choice(("sm_80", "sm_90", "sm_90")))
        copy.values, copy.options = (*values, 0, 0, 0)[:3], options
        reach = [max(int(copy.places(end)[1].max()), end.capacity or 0) * end.element.size for end in ends]
        if max(reach) < 48_000 and layout.span("m") <= 64:
            return copy
