"""One launch for each form of mma, wmma and wgmma: the source of tests/recordings/matrix.

Each CTA has its own kind of values. Register counts are worked out here, not taken from the specs under test.
"""

import itertools
import re
import zlib

import numpy as np

import lanewise as lw
from lanewise.specs.types import TYPES
from support.tensor_values import KINDS, metadata, words

FLOATS = [("f16", "f16", "f16"), ("f16", "f16", "f32"), ("bf16", "bf16", "f32"), ("tf32", "tf32", "f32")]
FP8 = list(itertools.product(("e4m3", "e5m2"), ("e4m3", "e5m2"), ("f16", "f32")))
INT8 = list(itertools.product(("s8", "u8"), ("s8", "u8"), ("s32",)))
INT4 = list(itertools.product(("s4", "u4"), ("s4", "u4"), ("s32",)))
ROUNDINGS = ("", ".rn", ".rz", ".rm", ".rp")
POOL = 509  # words; a prime, so that no stride meets the same values again
SHARED_WORDS = 11776


class Program:
    """A kernel under construction, with its buffers."""

    def __init__(self, name, threads=32, target="sm_90a"):
        self.name, self.threads, self.target = name, threads, target
        self.rng = np.random.default_rng(zlib.crc32(name.encode()))
        self.buffers, self.lines = {}, []

    def emit(self, *lines):
        self.lines += lines

    def point(self, name, array, index):
        """Add a buffer, and set %at_NAME to its row number `index`."""
        self.buffers[name] = array
        self.emit(
            f".reg .b64 %at_{name};",
            f"ld.param.u64 %at_{name}, [p_{name}];",
            f"mad.wide.u32 %at_{name}, {index}, {array.strides[0]}, %at_{name};",
        )

    def declare(self, name, count, bits=32):
        self.emit(f".reg .{'f64' if bits == 64 else 'b32'} %{name}<{count}>;")
        return "{" + ", ".join(f"%{name}{i}" for i in range(count)) + "}"

    def load(self, name, values):
        """Give each thread its share of `values` in registers."""
        array = values.reshape(-1, values.shape[1] // self.threads)
        self.point(name, array, "%thread")
        vector = self.declare(name, array.shape[1], 8 * array.itemsize)
        for i in range(array.shape[1]):
            self.emit(f"ld.global.b{8 * array.itemsize} %{name}{i}, [%at_{name}+{i * array.itemsize}];")
        return vector

    def store(self, name, count, bits=32, ctas=None):
        self.point(name, np.zeros(((ctas or len(KINDS)) * self.threads, count), f"u{bits // 8}"), "%thread")
        self.emit(*(f"st.global.b{bits} [%at_{name}+{i * bits // 8}], %{name}{i};" for i in range(count)))

    def text(self):
        parameters = ", ".join(f".param .u64 p_{name}" for name in self.buffers)
        start = [".reg .b32 %cta, %t, %thread, %x, %y;", "mov.u32 %cta, %ctaid.x;", "mov.u32 %t, %tid.x;"]
        body = "\n    ".join([*start, f"mad.lo.u32 %thread, %cta, {self.threads}, %t;", *self.lines, "ret;"])
        header = f".version 8.7\n.target {self.target}\n.address_size 64\n"
        return f"{header}\n.visible .entry k({parameters})\n{{\n    {body}\n}}\n"

    def launch(self, ctas=None):
        return lw.Launch(lw.load_ptx(self.text()), ctas or len(KINDS), self.threads, list(self.buffers.values()))


def _mnk(spelling):
    return map(int, re.search(r"m(\d+)n(\d+)k(\d+)", spelling).groups())


def _registers(elements, name):
    return elements * min(TYPES[name].bits, 32) // (32 * 32)


def _register_bits(name):
    return max(TYPES[name].bits, 32)


def _counts(spelling, a, b, c, d):
    m, n, k = _mnk(spelling)
    sizes = [m * k // (2 if ".sp" in spelling else 1), k * n, m * n, m * n]
    if a == "f16" and "m8n8k4" in spelling:
        sizes = [4 * size for size in sizes]
    if a == "f16" and spelling.startswith("wmma"):
        sizes[:2] = 512, 512
    return [_registers(size, name) for size, name in zip(sizes, (a, b, c, d), strict=True)]


def on_registers(spelling, a, b, c, d, selector=None):
    """mma or wmma.mma on raw registers."""
    name = spelling.replace(".sync.aligned", "").replace("::ordered_metadata", "_ordered").replace(".", "_")
    program = Program(name + ("" if selector is None else f"_sel{selector}"))
    counts = _counts(spelling, a, b, c, d)
    operands = [
        program.load(role, words(program.rng, element, 32 * count, role == "c"))
        for role, element, count in zip("abc", (a, b, c), counts, strict=False)
    ]
    if selector is not None:
        program.load("e", metadata(program.rng, a, 32, "ordered" in spelling))
        operands += ["%e0", str(selector)]
    program.emit(f"{spelling} {program.declare('d', counts[3], _register_bits(d))}, {', '.join(operands)};")
    program.store("d", counts[3], _register_bits(d))
    return program


def mma_programs():
    for a, b, c in FLOATS + FP8 + INT8 + INT4:
        bits = TYPES[a].bits
        for clamp in ("", ".satfinite") if c == "s32" else ("",):
            tail = f"row.col{clamp}.{c}.{a}.{b}.{c}"
            shapes = [f"m16n8k{128 // bits}", f"m16n8k{256 // bits}"] + [f"m8n8k{128 // bits}"] * (c == "s32")
            for shape in shapes:
                yield on_registers(f"mma.sync.aligned.{shape}.{tail}", a, b, c, c)
            sparse = {256: 4, 512: 2} if bits >= 16 else {256: 2, 512: 1}
            if (a, b, c) in FP8:
                sparse = {512: 1} if c == "f32" else {}
            for (width, selectors), order in itertools.product(sparse.items(), ("", "::ordered_metadata")):
                for selector in range(selectors - 1 if order else 0, selectors):
                    yield on_registers(f"mma.sp{order}.sync.aligned.m16n8k{width // bits}.{tail}", a, b, c, c, selector)
    for shape, rounding in itertools.product(("m8n8k4", "m16n8k4", "m16n8k8", "m16n8k16"), ROUNDINGS):
        yield on_registers(f"mma.sync.aligned.{shape}.row.col{rounding}.f64.f64.f64.f64", *["f64"] * 4)
    for shape, logic in itertools.product(("m8n8k128", "m16n8k128", "m16n8k256"), ("and", "xor")):
        yield on_registers(f"mma.sync.aligned.{shape}.row.col.s32.b1.b1.s32.{logic}.popc", "b1", "b1", "s32", "s32")
    for orders in ("row.col", "row.row", "col.row", "col.col"):
        for d, c in (("f16", "f16"), ("f32", "f16"), ("f32", "f32")):
            yield on_registers(f"mma.sync.aligned.m8n8k4.{orders}.{d}.f16.f16.{c}", "f16", "f16", c, d)


def _wmma_forms():
    """(shape, operand type, C's type, D's type, the modifiers of wmma.mma after the shape)."""
    for shape in ("m16n16k16", "m32n8k16", "m8n32k16"):
        for c, d in itertools.product(("f16", "f32"), repeat=2):
            yield shape, "f16", c, d, f"{d}.{c}"
        yield shape, "bf16", "f32", "f32", "f32.bf16.bf16.f32"
        for a, clamp in itertools.product(("s8", "u8"), ("", ".satfinite")):
            yield shape, a, "s32", "s32", f"s32.{a}.{a}.s32{clamp}"
    yield "m16n16k8", "tf32", "f32", "f32", "f32.tf32.tf32.f32"
    for rounding in ROUNDINGS:
        yield "m8n8k4", "f64", "f64", "f64", f"{rounding}.f64.f64.f64.f64"[1:]
    for a, clamp in itertools.product(("s4", "u4"), ("", ".satfinite")):
        yield "m8n8k32", a, "s32", "s32", f"s32.{a}.{a}.s32{clamp}"
    for logic in ("and", "xor"):
        yield "m8n8k128", "b1", "s32", "s32", f"s32.b1.b1.s32.{logic}.popc"


def wmma_moves(shape, a, c, order, padding):
    """wmma.load of A, B and C into registers, and wmma.store from raw registers."""
    program = Program(f"wmma_move_{shape}_{a}_{c}_{order}_pad{padding}")
    m, n, k = _mnk(shape)
    counts = _counts(f"wmma.{shape}", a, a, c, c)
    for role, element, size, count in zip("abcd", (a, a, c, c), ((m, k), (k, n), (m, n), (m, n)), counts, strict=True):
        bits = TYPES[element].bits
        own_order = order if bits >= 8 else {"a": "row", "b": "col"}[role]
        lines, length = size if own_order == "row" else size[::-1]
        pitch = length + 8 * padding // bits
        memory = program.rng.integers(0, 256, (len(KINDS), lines * pitch * bits // 8), dtype=np.uint8)
        program.point(f"m{role}", memory, "%cta")
        modifiers = f"{role}.sync.aligned.{own_order}.{shape}{'.global' * (not padding)}.{element}"
        stride = f", {pitch}" * bool(padding)
        if role == "d":
            vector = program.load(role, words(program.rng, element, 32 * count))
            program.emit(f"wmma.store.{modifiers} [%at_md], {vector}{stride};")
        else:
            vector = program.declare(role, count, _register_bits(element))
            program.emit(f"wmma.load.{modifiers} {vector}, [%at_m{role}]{stride};")
            program.store(role, count, _register_bits(element))
    return program


def wmma_programs():
    for shape, a, c, d, tail in _wmma_forms():
        for orders in ("row.col", "row.row", "col.row", "col.col")[: 4 if TYPES[a].bits >= 8 else 1]:
            if orders == "row.col" or (c == d and tail.startswith(d) and "sat" not in tail):
                yield on_registers(f"wmma.mma.sync.aligned.{orders}.{shape}.{tail}", a, a, c, d)
    for shape, a, c in dict.fromkeys(form[:3] for form in _wmma_forms()):
        for order, padding in itertools.product(("row", "col"), (0, 32)):
            yield wmma_moves(shape, a, c, order, padding)


def _descriptors(rng, odd):
    """Descriptors relative to the tile. Odd ones start anywhere, with any strides and base offset."""
    count = len(KINDS)
    swizzle = rng.permutation(count) % 4
    if odd:
        start, leading, stride = rng.integers(0, 256, count), rng.integers(0, 65, count), rng.integers(0, 65, count)
        base = rng.integers(0, 8, count)
    else:
        start, leading, stride, base = 64 * rng.integers(0, 4, count), rng.choice([32, 64], count), 64, 0
        leading = np.where(swizzle == 0, 8, leading)
    return (start | leading << 16 | stride << 32 | base << 49 | swizzle << 62).astype(np.uint64).reshape(-1, 1)


def _fill(program, name, element):
    """Fill a tile of shared memory from a pool of values."""
    program.point(name, words(program.rng, element, POOL), "%cta")
    program.emit(
        f".shared .align 1024 .b32 tile_{name}[{SHARED_WORDS // 2}];",
        f".reg .b64 %from_{name};",
        "mov.u32 %i, %t;",
        f"fill_{name}:",
        f"rem.u32 %x, %i, {POOL};",
        f"mad.wide.u32 %from_{name}, %x, 4, %at_{name};",
        f"ld.global.b32 %x, [%from_{name}];",
        f"mov.u32 %y, tile_{name};",
        "mad.lo.u32 %y, %i, 4, %y;",
        "st.shared.b32 [%y], %x;",
        "add.u32 %i, %i, 128;",
        f"setp.lt.u32 %p, %i, {SHARED_WORDS // 2};",
        f"@%p bra fill_{name};",
    )


def _describe(program, name, odd, wide):
    """Set %desc_NAME to this CTA's descriptor of that tile."""
    descriptors = _descriptors(program.rng, odd)
    if wide:  # halve both strides, to stay inside the tile
        strides = np.uint64(0x3FFF_3FFF_0000)
        descriptors = descriptors & ~strides | (descriptors & strides) >> np.uint64(1) & strides
    program.point(f"desc_{name}", descriptors, "%cta")
    program.emit(
        f".reg .b64 %desc_{name}, %base_{name};",
        f"ld.global.b64 %desc_{name}, [%at_desc_{name}];",
        f"mov.u32 %x, tile_{name};",
        "shr.u32 %x, %x, 4;",
        f"cvt.u64.u32 %base_{name}, %x;",
        f"add.u64 %desc_{name}, %desc_{name}, %base_{name};",
    )
    return f"%desc_{name}"


def wgmma(n, a, b, d, *, selector=None, registers=False, odd=False, trans=(0, 0), scales=(1, 1), keep=1, extra=""):
    sparse = selector is not None
    k = (512 if sparse else 256) // TYPES[a].bits
    marks = {f"_sel{selector}": sparse, "_regs": registers, "_odd": odd, f"_trans{trans[0]}{trans[1]}": any(trans)}
    marks |= {"_nega": scales[0] < 0, "_negb": scales[1] < 0, "_overwrite": not keep, extra.replace(".", "_"): True}
    program = Program(f"wgmma_n{n}k{k}_{d}_{a}_{b}" + "".join(mark for mark, on in marks.items() if on), 128)
    program.emit(".reg .pred %p;", ".reg .b32 %i;")
    count = _registers(16 * n, d)
    program.point("c", words(program.rng, d, POOL, accumulator=True), "%cta")
    vector = program.declare("d", count)
    program.emit(".reg .b64 %from;")
    for i in range(count):
        program.emit(f"add.u32 %x, %t, {128 * i};", f"rem.u32 %x, %x, {POOL};", "mad.wide.u32 %from, %x, 4, %at_c;")
        program.emit(f"ld.global.b32 %d{i}, [%from];")
    if registers:
        operands = [program.load("a", words(program.rng, a, 4 * 128))]
    else:
        _fill(program, "a", a)
        operands = [_describe(program, "a", odd, False)]
    _fill(program, "b", b)
    operands.append(_describe(program, "b", odd, n > 96))
    if sparse:
        program.load("e", metadata(program.rng, a, 128, ordered=not odd))
        operands += ["%e0", selector]
    operands.append("%p" if odd else keep)
    if d != "s32":
        operands += [*scales, *(trans[registers:] if TYPES[a].bits == 16 else ())]
    program.emit(
        "fence.proxy.async;",
        "bar.sync 0;",
        f"setp.ne.u32 %p, %cta, {program.rng.integers(len(KINDS))};",
        "wgmma.fence.sync.aligned;",
        f"wgmma.mma_async{'.sp' * sparse}.sync.aligned.m64n{n}k{k}.{d}.{a}.{b}{extra} {vector}, "
        f"{', '.join(map(str, operands))};",
        "wgmma.commit_group.sync.aligned;",
        "wgmma.wait_group.sync.aligned 0;",
    )
    program.store("d", count)
    return program


def wgmma_programs():
    for types in FLOATS + FP8 + INT8:
        selectors = (None, 0, 1) if types in FLOATS else (None, 0)
        for selector, registers in itertools.product(selectors, (False, True)):
            for extra in ("", ".satfinite") if types in INT8 else ("",):
                yield wgmma(16, *types, selector=selector, registers=registers, odd=registers, extra=extra)
        yield wgmma(8, *types, odd=True)
        yield wgmma(8, *types, keep=0, scales=(1, 1) if types in INT8 else (-1, 1))
    for types, scales in itertools.product(FLOATS + FP8[:2], ((1, -1), (-1, -1))):
        yield wgmma(8, *types, scales=scales, registers=scales[0] < 0)
    for trans, selector, odd in itertools.product(((0, 1), (1, 0), (1, 1)), (None, 1), (False, True)):
        yield wgmma(72 if trans[1] else 8, "f16", "f16", "f16", trans=trans, selector=selector, odd=odd)
    for registers in (False, True):
        yield wgmma(24, "b1", "b1", "s32", registers=registers, odd=True, extra=".and.popc")
    for n, types in zip((40, 104, 256, 136, 248), FLOATS + FP8[:1], strict=True):
        yield wgmma(n, *types)
    yield wgmma(256, "f16", "f16", "f16", trans=(1, 1), odd=True)
    yield wgmma(256, *INT8[1])


def _tie_breakers(program):
    """Makes each sum 2^-25, a tie in f16, plus a product small enough that the floor decides whether it counts."""
    a, b = (program.buffers[name].view(np.float16) for name in "ab")
    lanes, ctas = np.arange(len(a)), np.arange(len(b)) * len(KINDS) // len(b)
    a[:], program.buffers["c"][:] = 0, 0
    a[::4, 0], a[::4, 1] = 2.0**-12, 2.0 ** -(17 + lanes[::4] // 4 % 8)
    b[:, 0::2], b[:, 1::2] = 2.0**-13, 2.0 ** -(17 + ctas[:, None])
    program.name += "_floor"
    return program


def floor_programs():
    yield _tie_breakers(on_registers("mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16", *["f16"] * 4))
    yield _tie_breakers(wgmma(8, "f16", "f16", "f16", registers=True))
    tiny = on_registers("mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32", "bf16", "bf16", "f32", "f32")
    for name in "ab":
        tiny.buffers[name][:] = tiny.buffers[name] & 0x81FF81FF | 0x1A001A00  # about 2^-74
    tiny.buffers["c"][:] = 0
    tiny.name += "_floor"
    yield tiny


def programs():
    return itertools.chain(mma_programs(), wmma_programs(), wgmma_programs(), floor_programs())
