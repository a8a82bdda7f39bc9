"""Where each card puts shared memory and parameters."""

import numpy as np
import pytest

import lanewise as lw
from support.ptx_text import kernel_of
from support.snippets import snippet, words

REVERSE = """shl.b32 %r0, %t, 2; st.shared.u32 [%r0], %t; bar.sync 0;
    sub.u32 %r0, 2044, %r0; ld.shared.u32 %r1, [%r0]; st.global.u32 [%w0], %r1;"""


@pytest.mark.parametrize(("arch", "start", "count"), [("sm_80", 0, 108), ("sm_90", 1024, 132)])
def test_each_card_has_its_own_shared_base_and_multiprocessors(arch, start, count):
    body = "mov.u32 %r0, tile; mov.u32 %r1, %nsmid; st.global.v2.u32 [%a0], {%r0, %r1};"
    assert words(body, 2, block=1, arch=arch, module=".shared .b32 tile[8];").tolist() == [start, count]


@pytest.mark.parametrize(("arch", "begin"), [("sm_80", 256), ("sm_90", 0)])
def test_the_reserved_shared_memory_is_apart_from_the_kernels(arch, begin):
    body = """st.shared.u32 [tile], 7; mov.u32 %r0, %reserved_smem_offset_0; st.shared.u32 [%r0], 8;
        mov.u32 %r2, %reserved_smem_offset_cap; st.shared.u32 [%r2+-4], 9;
        ld.shared.u32 %r1, [tile]; st.global.v2.u32 [%a0], {%r0, %r1};"""
    assert words(body, 2, block=1, arch=arch, module=".shared .b32 tile[40];").tolist() == [begin, 7]


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_a_kernel_with_no_shared_variable_counts_from_zero(arch):
    launch = snippet(REVERSE, np.zeros(512, np.uint32), block=512, shared_bytes=2048, target="sm_80")
    assert lw.check(launch, arch).clean and lw.prove_launch(launch, arch=arch)
    lw.simulate(launch, arch)
    assert launch.buffers["arg0"].tolist() == list(range(511, -1, -1))


@pytest.mark.parametrize(("arch", "shared_bytes"), [("sm_80", 2044), ("sm_90", 1020), ("sm_90", 0)])
def test_it_still_has_only_what_the_card_gives_it(arch, shared_bytes):
    launch = snippet(REVERSE, np.zeros(512, np.uint32), block=512, shared_bytes=shared_bytes, target="sm_80")
    assert lw.check(launch, arch).findings[0].kind == "out-of-bounds" and not lw.prove_launch(launch, arch=arch)


@pytest.mark.parametrize(("arch", "address"), [("sm_80", 0x20), ("sm_90", 0x30)])
def test_a_parameter_is_aligned_in_the_constant_bank(arch, address):
    body = """.reg .b64 a, d, g; .reg .b32 r; ld.param.u64 a, [o]; mov.u64 d, s; cvta.param.u64 g, d; ld.u8 r, [g+5];
        and.b64 g, g, 63; st.global.v2.u64 [a], {d, g}; st.global.u32 [a+16], r;"""
    out = np.zeros(3, np.uint64)
    lw.simulate(lw.Launch(kernel_of(body, ".param .u64 o, .param .align 64 .b8 s[8]"), 1, 1, [out, b"abcdefgh"]), arch)
    assert out.tolist() == [address, 0, ord("f")]


def test_a_kernel_with_no_registers_or_shared_memory_runs_on_sm_80():
    assert lw.check(
        lw.Launch(lw.load_ptx(".version 8.0\n.target sm_80\n.address_size 64\n.entry k() { ret; }"), 1, 1), "sm_80"
    ).clean
