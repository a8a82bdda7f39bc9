"""A card's malloc would choose other addresses than the simulator's did, and its free knows none of the simulator's.

So for a comparison both get bodies: malloc gives each thread what it got in the simulated run, and free does nothing.
"""

from __future__ import annotations

import re

import numpy as np

from lanewise.ptx.kernel import Kernel
from lanewise.ptx.launches.addresses import window_address
from lanewise.ptx.launches.launch import Launch
from lanewise.sim.engine.grid import Grid
from lanewise.specs.architectures import WARP_SIZE

TABLE = "lanewise_allocations"  # pairs of a thread's number and a pointer; a pair that is used gets the number -2
_DECLARATION = re.compile(r"\.extern(?=\s+\.func\s*(?:\([^)]*\))?\s*(malloc|free)\s*\()")
_BODIES = {
    "free": ".func free(.param .b64 pointer) { ret; }",
    "malloc": f"""
.func (.param .b64 pointer) malloc(.param .b64 size)
{{
    .reg .b32 %t, %a, %b;  .reg .b64 %me, %who, %at, %found;  .reg .pred %p;
    mov.u32 %t, %ctaid.z;  mov.u32 %a, %nctaid.y;  mov.u32 %b, %ctaid.y;  mad.lo.u32 %t, %t, %a, %b;
    mov.u32 %a, %nctaid.x;  cvt.u64.u32 %me, %ctaid.x;  mad.wide.u32 %me, %t, %a, %me;  shl.b64 %me, %me, 10;
    mov.u32 %t, %tid.z;  mov.u32 %a, %ntid.y;  mov.u32 %b, %tid.y;  mad.lo.u32 %t, %t, %a, %b;
    mov.u32 %a, %ntid.x;  mov.u32 %b, %tid.x;  mad.lo.u32 %t, %t, %a, %b;  mad.wide.u32 %me, %t, 1, %me;
    mov.u64 %at, {TABLE};
next:
    ld.relaxed.gpu.global.u64 %who, [%at];
    add.u64 %at, %at, 16;
    setp.ne.u64 %p, %who, %me;
    setp.ne.and.s64 %p, %who, -1, %p;
    @%p bra next;
    setp.eq.u64 %p, %who, %me;
    @%p st.relaxed.gpu.global.u64 [%at+-16], -2;
    ld.global.u64 %found, [%at+-8];
    st.param.b64 [pointer], %found;
    ret;
}}""",
}


def with_replayed_heap(launch: Launch, run: Grid) -> Launch:
    """`launch` as a value, with what the uncommitted `run` of it allocated."""
    if not run.kernel_heap.is_used:
        return launch
    assert run.heap is not None
    kernel, (width, height, _) = launch.kernel, launch.grid
    rows = [
        (
            (by.cta[2] * height + by.cta[1]) * width + by.cta[0] << 10 | by.warp * WARP_SIZE + by.lane,
            got.start if got else 0,
        )
        for by, got in run.kernel_heap.calls
    ]
    table = np.array([*rows, (-1, 0)], np.int64).reshape(-1)
    bodies = [_BODIES[name] for name in dict.fromkeys(_DECLARATION.findall(kernel.ptx))]
    ptx = "\n".join([_DECLARATION.sub("", kernel.ptx), f".visible .global .u64 {TABLE}[{table.size}];", *bodies, ""])
    made = [got for _, got in run.kernel_heap.calls if got]
    names = [f"new_{region.name}" for region in made]
    replayed = launch.unchecked(launch.args)
    replayed.kernel = Kernel.from_text(ptx, kernel.name, kernel.source)
    fresh = {name: region.original for name, region in zip(names, made, strict=True)}
    replayed.hold({**launch.buffers, **fresh, TABLE: table}, (*launch.variables, TABLE))
    addresses = {name: region.start for name, region in zip(names, made, strict=True)}
    replayed.addresses = {**launch.addresses, **addresses, TABLE: window_address(run.heap.reserve())}
    return replayed


def without_table(launch: Launch) -> dict[str, np.ndarray]:
    return {name: array for name, array in launch.buffers.items() if name != TABLE}
