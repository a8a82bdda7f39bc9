import numpy as np
import pytest

import lanewise as lw
from lanewise.ptx.link import link

HEAD = ".version 8.0\n.target sm_80\n.address_size 64\n"
FIRST = """.global .u32 own = 100;
.weak .global .u32 common = 1;
.extern .func (.reg .u32 y) other();
.visible .entry main(.param .u64 out) {
    .reg .b64 %at; .reg .b32 %a, %b, %c;
    call (%a), other; ld.global.u32 %b, [own]; ld.global.u32 %c, [common]; ld.param.u64 %at, [out];
    add.u32 %a, %a, %b; add.u32 %a, %a, %c; st.u32 [%at], %a;
}"""
SECOND = """.global .u32 own = 20;
.global .u64 pointer = generic(own);
.visible .global .u32 common = 3;
.visible .func (.reg .u32 y) other() { .reg .b64 %at; ld.global.u64 %at, [pointer]; ld.u32 y, [%at]; ret; }"""


def test_private_names_stay_apart_and_a_strong_definition_wins():
    out = np.zeros(1, np.uint32)
    lw.simulate(lw.Launch(lw.load_ptx(link([HEAD + FIRST, HEAD + SECOND])), 1, 1, [out]))
    assert out[0] == 123


def test_two_strong_definitions_are_refused():
    with pytest.raises(lw.LanewiseError, match="define common"):
        link([HEAD + SECOND, HEAD + SECOND])
