"""printf, assert and trap."""

import struct

import numpy as np
import pytest

import lanewise as lw
from support.snippets import snippet


def strings(**texts):
    return "".join(
        f".global .b8 {name}[] = {{{', '.join(map(str, text.encode()))}, 0}};" for name, text in texts.items()
    )


def test_printf_formats_as_c_does_in_thread_order(capsys):
    template = "%d|%5u|%#x|%lld|%.2f|%g|%c|%-4s|%*d|100%%\n"
    bits = struct.unpack("Q", struct.pack("d", 2.5))[0]
    body = f""".local .align 8 .b8 args[64]; neg.s32 %r0, %t; st.local.v2.u32 [args], {{%r0, 7}};
    st.local.u32 [args+8], 255;
    st.local.u64 [args+16], -5000000000; st.local.u64 [args+24], {bits}; st.local.u64 [args+32], {bits};
    st.local.u32 [args+40], 65; cvta.global.u64 %d0, word; st.local.u64 [args+48], %d0;
    st.local.v2.u32 [args+56], {{3, 9}};
    cvta.global.u64 %d0, form; cvta.local.u64 %d1, args; call (%r1), vprintf, (%d0, %d1);"""
    module = ".extern .func (.param .b32 n) vprintf(.param .b64 a, .param .b64 b);" + strings(form=template, word="hi")
    lw.simulate(snippet(body, block=2, module=module))
    rest = "|    7|0xff|-5000000000|2.50|2.5|A|hi  |  9|100%\n"
    assert capsys.readouterr().out == f"0{rest}-1{rest}"


def test_a_failed_assertion_names_its_text_and_thread():
    module = ".extern .func __assertfail(.param .b64 a, .param .b64 b, .param .b32 c, .param .b64 d, .param .b64 e);"
    body = """setp.eq.u32 %p0, %g, 37; mov.u64 %d0, claim; mov.u64 %d1, file;
    @%p0 call __assertfail, (%d0, %d1, 12, %d0, 1);"""
    with pytest.raises(
        lw.LanewiseError, match=r"(?s)k.cu:12: assertion `i < n` failed.*CTA \(1, 0, 0\), warp 0, lane 5"
    ):
        lw.simulate(snippet(body, grid=2, module=module + strings(claim="i < n", file="k.cu")))


def test_trap_stops_the_run():
    out = np.zeros(32, np.uint32)
    with pytest.raises(lw.LanewiseError, match=r"(?s)executed trap.*lane 3"):
        lw.simulate(snippet("st.global.u32 [%w0], 1; setp.eq.u32 %p0, %t, 3; @%p0 trap;", out))
    assert not out.any()
