"""The accesses that sm_100 and sm_120 add, where they differ from their elders."""

import numpy as np
import pytest

import lanewise as lw
from support.twins import SIGNAL, twins, wait

EIGHT = "{%r0, %r1, %r2, %r3, %r4, %r5, %r6, %r7}"
GENERIC = "cvta.shared.u64 %d0, s;\n"
OPTIONS = {"target": "sm_120a", "version": "8.8", "grid": 2, "cluster": 2}
CASES = {
    "32 bytes of shared memory": (f"{GENERIC} ld.v8.b32 {EIGHT}, [«%a0¦%d0»];", "is not in global memory"),
    "32 bytes at a multiple of 16": (f"ld.global.v8.b32 {EIGHT}, [%a0+«32¦16»];", "is not a multiple of 32"),
    "a fill of global memory": (f"{GENERIC} st.bulk [«%d0¦%a1»], 8, 0;", "is not in shared memory"),
    "a fill of part of a word": ("st.bulk.shared::cta [s], «24¦20», 0;", "fills 20 bytes"),
    "a fill whose size has 64 bits": ("st.bulk.shared::cta [s], «8¦0x100000008», 0;", "touches 4294967304 bytes"),
    "a fill with ones": ("st.bulk.shared::cta [s], 8, «0¦1»;", "can only write zeros"),
    "a fill of another CTA": (f"{GENERIC}«¦mapa.u64 %d0, %d0, 1;»\nst.bulk [%d0], 8, 0;", "works only in its own"),
}


@pytest.mark.parametrize("name", CASES)
def test_a_fault_is_refuted_and_its_twin_is_proved(name):
    text, phrase = CASES[name]
    fixed, faulty = (lw.prove_launch(launch, arch="sm_120") for launch in twins(text, **OPTIONS))
    assert fixed, fixed
    assert faulty.verdict == "refuted" and phrase in str(faulty), faulty


def test_a_gather_writes_four_rows():
    rows = lw.TensorMap(np.zeros((8, 32), np.uint32), (1, 32))
    copy = f"cp.async.bulk.tensor.2d.shared::cta.global.tile::gather4.{SIGNAL}"
    text = f"@%p9 mbarrier.init.shared.b64 [m], 1;\n@%p9 {copy} [s+«3584¦3712»], [%a0, {{0, 7, 2, 9, 1}}], [m];"
    fixed, faulty = (lw.prove_launch(launch, arch="sm_120") for launch in twins(text, rows, **OPTIONS))
    assert fixed and faulty.verdict == "refuted" and "touches 512 bytes" in str(faulty), (fixed, faulty)


def test_a_cancelled_cta_may_have_any_id():
    text = f"""@!%p9 ret; mbarrier.init.shared.b64 [m], 1; mbarrier.arrive.expect_tx.shared.b64 _, [m], 16;
    clusterlaunchcontrol.try_cancel.async.shared::cta.{SIGNAL}.b128 [s], [m]; {wait("m", 0)}
    ld.shared.b128 %q0, [s]; clusterlaunchcontrol.query_cancel.get_first_ctaid::x.b32.b128 %r0, %q0;
    «min.u32 %r0, %r0, 1023;» mad.wide.u32 %d0, %r0, 4, %a1;\n st.global.u32 [%d0], 1;"""
    clamped, plain = (lw.prove_launch(launch, arch="sm_120") for launch in twins(text, **OPTIONS))
    assert clamped, clamped
    assert plain.verdict == "unknown" and "the result of clusterlaunchcontrol.query_cancel" in str(plain), plain
