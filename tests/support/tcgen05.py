"""Kernels that use tensor memory, and a product whose operands are laid out here, apart from specs/."""

import numpy as np

from .snippets import snippet
from .twins import wait

ARCH = {"target": "sm_100a", "block": 128}
GROUP = "cta_group::1"


def allocate(columns=32, group=GROUP, barrier="bar.sync 0;"):
    """%r50 is the allocation and %r51 the warp's quarter of it, %p8 is true in warp 0, and m is an mbarrier."""
    return f""".shared .b32 base; setp.lt.u32 %p8, %t, 32;
@%p8 tcgen05.alloc.{group}.sync.aligned.shared::cta.b32 [base], {columns};
@%p9 mbarrier.init.shared.b64 [m], 1; fence.proxy.async; {barrier}
ld.shared.u32 %r50, [base]; and.b32 %r51, %t, 96; mad.lo.u32 %r51, %r51, 65536, %r50;
"""


def free(columns=32, group=GROUP, barrier="bar.sync 0;"):
    return f"{barrier}\n@%p8 tcgen05.dealloc.{group}.sync.aligned.b32 %r50, {columns};\n"


def descriptor(register, offset, leading, stride, mode=0):
    """Of the operand at that offset in s."""
    fields = offset >> 4 | leading >> 4 << 16 | stride >> 4 << 32 | 1 << 46 | mode << 61
    return f"bfe.u32 %r59, %r60, 4, 14; cvt.u64.u32 {register}, %r59; add.u64 {register}, {register}, {fields};\n"


def shape(m, n, a=0, b=0, d=1, flags=0):
    return d << 4 | a << 7 | b << 10 | n >> 3 << 17 | m >> 4 << 24 | flags


def registers(count, first=0):
    return "{" + ", ".join(f"%r{first + i}" for i in range(count)) + "}"


def in_rows(data):
    """Rows of 32 bytes, with no swizzle: the leading offset is 128 and the stride 256."""
    return data.view(np.uint8).reshape(-1, 8, 2, 16).swapaxes(1, 2).reshape(-1)


def run_on(text, shared, cells, ctas=1):
    """Thread 0 of the first CTA issues `text`, on these bytes of s and these cells, which are (CTAs, 128, columns).

    Gives the launch, and the array that gets the cells afterwards.
    """
    group, columns, size = f"cta_group::{ctas}", cells.shape[2], shared[0].nbytes
    meet = "barrier.cluster.arrive; barrier.cluster.wait;" if ctas == 2 else "bar.sync 0;"
    multicast = (".multicast::cluster", ", ranks") if ctas == 2 else ("", "")

    def sweep(label, array, move):
        return f"""mad.wide.u32 %d9, %g, {4 * columns}, {array}; mov.u32 %r8, %r51; add.u32 %r9, %r51, {columns};
{label}: {move} add.u64 %d9, %d9, 16; add.u32 %r8, %r8, 4; setp.lt.u32 %p0, %r8, %r9; @%p0 bra {label};
"""

    four = registers(4)
    body = f""".shared .align 1024 .b8 s[{size}]; .shared .align 8 .b64 m; mov.u32 %r60, s; setp.eq.u32 %p9, %t, 0;
mul.lo.u32 %r8, %t, 4; mad.wide.u32 %d8, %s0, {size}, %a0;
FILL: cvt.u64.u32 %d9, %r8; add.u64 %d9, %d9, %d8; ld.global.u32 %r0, [%d9]; add.u32 %r9, %r60, %r8;
st.shared.u32 [%r9], %r0; add.u32 %r8, %r8, 512; setp.lt.u32 %p0, %r8, {size}; @%p0 bra FILL;
{allocate(columns, group)}
{sweep("IN", "%a1", f"ld.global.v4.u32 {four}, [%d9]; tcgen05.st.sync.aligned.32x32b.x4.b32 [%r8], {four};")}
tcgen05.wait::st.sync.aligned; {meet} setp.ne.u32 %p1, %g, 0; setp.eq.u32 %p2, %g, 0; @%p1 bra WAIT;
{text} .reg .b16 ranks; mov.b16 ranks, 3;
tcgen05.commit.{group}.mbarrier::arrive::one.shared::cluster{multicast[0]}.b64 [m]{multicast[1]};
WAIT: {wait("m", 0)}
{sweep("OUT", "%a2", f"tcgen05.ld.sync.aligned.32x32b.x4.b32 {four}, [%r8]; st.global.v4.u32 [%d9], {four};")}
{free(columns, group, meet)}"""
    after = np.zeros_like(cells)
    return snippet(body, shared, cells, after, grid=ctas, **ARCH, **({"cluster": 2} if ctas == 2 else {})), after


def places(m, n, ctas=1):
    """The CTA, lane and column of each element of D."""
    row, column = np.indices((m, n))
    cta, row = np.divmod(row, m // ctas)
    if (m, ctas) == (64, 1):
        return cta, row // 16 * 32 + row % 16, column
    if (m, ctas) == (128, 2):
        return cta, row + column // (n // 2) * 64, column % (n // 2)
    return cta, row, column


def product(kind, a, b, c, codes, ctas=1, a_in_cells=False, scales=None, flags=0, operands="%p2"):
    """A launch, and a function that then gives D. `a` and `b` have rows of 32 bytes; `scales` has a word for each."""
    (m, n), columns = c.shape, 32
    while columns < n + 24:
        columns *= 2
    shared, cells = np.zeros((ctas, 12288), np.uint8), np.zeros((ctas, 128, columns), np.uint32)
    cells[places(m, n, ctas)] = c
    shared[:, : a.nbytes // ctas] = in_rows(a).reshape(ctas, -1)
    shared[:, 4096 : 4096 + b.nbytes // ctas] = in_rows(b).reshape(ctas, -1)
    cta, lane, _ = places(m, n, ctas)
    for side in (0, -1):
        cells[cta[:, side], lane[:, side], n : n + 8] = a.view(np.uint32)
    if scales:
        for quarter, row, column in np.ndindex(4, 32, 8):
            rows, half = m // ctas, n // 2 if (m, ctas) == (128, 2) else 0
            at, own = (slice(None), 32 * quarter + row), 32 * column + row
            if own < rows:
                cells[*at, n + 8 + column] = scales[0].view(np.uint32).reshape(ctas, -1)[:, own]
            if own < n - half:
                cells[*at, n + 16 + column] = scales[1].view(np.uint32)[own + quarter // 2 * half, 0]
        operands = f"[%r50+{n + 8}], [%r50+{n + 16}], {operands}"
    text = descriptor("%d0", 0, 128, 256) + descriptor("%d1", 4096, 128, 256)
    first = f"[%r50+{n}]" if a_in_cells else "%d0"
    text += (
        f"tcgen05.mma.cta_group::{ctas}.kind::{kind} [%r50], {first}, %d1, {shape(m, n, *codes, flags)}, {operands};"
    )
    launch, after = run_on(text, shared, cells, ctas)
    return launch, lambda: after[places(m, n, ctas)]
