"""Kernels of any length, in the shapes on which an analysis can take quadratic time or memory."""

from support.ptx_text import over_array

# The i-th piece of each, which leaves its result in v{j}, where j = i + 1. %f0 is loaded and %f1 accumulates.
SHAPES = {
    "straight": "mul.f32 w{i}, v{i}, %f0; add.f32 v{j}, w{i}, %f0;",
    "one register": "mul.f32 %f2, %f1, %f0; add.f32 %f1, %f2, %f0;",
    "branches": "setp.gt.u32 %p1, %i, {lane}; @%p1 bra L{i}; mul.f32 %f2, %f1, %f0; add.f32 %f1, %f2, %f0; L{i}:",
    "guards": "setp.gt.u32 %p1, %i, {lane}; mul.f32 %f2, %f1, %f0; @%p1 add.f32 %f1, %f2, %f0;",
    "early exits": "mul.f32 w{i}, %f1, %f0; add.f32 %f1, w{i}, %f0; setp.eq.u32 %p1, %i, 99; @%p1 bra end;",
    "copies": "mov.f32 v{j}, v{i}; mul.f32 %f2, v{j}, %f0; add.f32 %f1, %f1, %f2;",
    "signs": "neg.f32 v{j}, v{i}; selp.f32 %f2, v{j}, %f1, %p0; add.f32 %f1, %f1, %f2;",
    "constants": "setp.eq.u32 %p1, %i, 99; @%p1 bra L{i}; mov.f32 %f3, 3.0; L{i}: div.full.f32 %f1, %f1, %f3;",
    "guarded writes": "@%p0 mov.f32 w{i}, %f0; @!%p0 mov.f32 w{i}, %f1; @!%p0 bra L{i}; mul.f32 %f1, w{i}, %f0; L{i}:",
    "loops": "mov.u32 %r2, 0; L{i}: mul.f32 w{i}, %f1, %f0; add.f32 %f1, w{i}, %f0; add.u32 %r2, %r2, 1;"
    "setp.lt.u32 %p1, %r2, 2; @%p1 bra L{i};",
}


def long_kernel(shape, instructions):
    """It is all inside one loop, of one trip."""
    count = instructions // SHAPES[shape].count(";")
    pieces = "\n".join(SHAPES[shape].format(i=i, j=i + 1, lane=i % 32) for i in range(count))
    return over_array(
        f""".reg .f32 v<{count + 1}>, w<{count}>; ld.global.f32 %f0, [%at]; setp.lt.u32 %p0, %i, 99;
        mov.f32 %f1, %f0; mov.f32 v0, %f0; mov.f32 v{count}, %f0; mov.f32 %f3, 3.0; again: {pieces}
        @!%p0 bra again; end: add.f32 %f1, %f1, v{count}; st.global.f32 [%at], %f1;"""
    )
