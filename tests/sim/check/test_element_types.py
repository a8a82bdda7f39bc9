"""The warning about an array of one of numpy's default types."""

import warnings

import numpy as np
import pytest

import lanewise as lw
from support.ptx_text import kernel_of
from support.snippets import line_of, snippet

WIDE = "mad.wide.u32 %d0, %t, 16, %a0;"


@pytest.mark.parametrize("run", [lw.simulate, lw.check])
@pytest.mark.parametrize(
    ("dtype", "body"),
    [
        ("float64", "ld.global.f32 %r0, [%w0]; cvt.f64.f32 %d0, %r0;"),
        ("float64", "ld.global.b32 %r0, [%w0];"),
        ("float64", "ld.global.v2.b32 {%r0, %r1}, [%a0]; add.f32 %r0, %r0, %r1;"),
        ("int64", "ld.global.f32 %r0, [%w0];"),
    ],
)
def test_an_array_that_is_read_as_narrower_gets_a_warning(run, dtype, body):
    launch = snippet(body, np.zeros(64, dtype))
    with pytest.warns(UserWarning, match=rf"(?s)arg0 is {dtype}.*PTX line {line_of(launch, body)}: ld.global"):
        run(launch)


@pytest.mark.parametrize(
    ("dtype", "body"),
    [
        ("float32", "ld.global.f32 %r0, [%w0];"),
        ("float64", WIDE + "ld.global.f64 %d1, [%d0]; cvt.rn.f32.f64 %r0, %d1; st.global.f32 [%w1], %r0;"),
        ("float64", WIDE + "ld.global.v4.b32 {%r0, %r1, %r2, %r3}, [%d0];"),
        ("float64", WIDE + "ld.global.v2.b32 {%r0, %r1}, [%d0]; mov.b64 %d1, {%r0, %r1}; cvt.rn.f32.f64 %r0, %d1;"),
        ("int64", WIDE + "ld.global.u32 %r0, [%d0]; cvt.rn.f32.u32 %r0, %r0;"),
    ],
)
def test_one_that_may_be_meant_gets_none(dtype, body):
    with warnings.catch_warnings(action="error"):
        lw.simulate(snippet(body, np.zeros(64, dtype), np.zeros(32, np.float32)))


def test_a_pointer_in_a_struct_gets_one_too():
    body = ".reg .b64 a; .reg .f32 f; ld.param.u64 a, [s+8]; ld.global.f32 f, [a];"
    argument = lw.Struct(bytes(16), {0: np.zeros(1), 8: np.zeros(1)})
    with pytest.warns(UserWarning, match="s_8 is float64") as found:
        lw.simulate(lw.Launch(kernel_of(body, ".param .u32 n, .param .align 8 .b8 s[16]"), 1, 1, [0, argument]))
    assert len(found) == 1
