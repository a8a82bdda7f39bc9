"""Tensor memory in the debugger, the trace and the pictures."""

import numpy as np
import pytest

import lanewise as lw
from lanewise.sim.debug.trace import trace
from lanewise.specs.errors import InputError
from support.tcgen05 import descriptor, in_rows, product, run_on


def ones_and_twos():
    a, b = np.ones((128, 16), np.float16), np.full((8, 16), 2, np.float16)
    return product("f16", a, b, np.zeros((128, 8), np.uint32), (0, 0, 1))[0]


def test_the_debugger_shows_cells_and_where_they_came_from():
    with lw.debug(ones_and_twos(), "sm_100") as debugger:
        assert debugger.tensor_memory().mask.all()
        debugger.run_to(opcode="tcgen05.mma")
        assert debugger.origins.tensor_memory()[5, 3] == "arg1[0, 5, 3]"
        assert debugger.tensor_memory("f16")[0, 16:18].tolist() == [1, 1]
        debugger.step()
        cells = debugger.tensor_memory("f32")
        assert (cells[:, :8] == 32).all() and cells.mask[:, 32:].all() and not cells.mask[:, :32].any()
        assert debugger.origins.tensor_memory()[5, [3, 32]].tolist() == ["computed", "undefined"]


def test_a_disabled_lane_keeps_its_name():
    ones = np.ones((128, 16), np.float16)
    launch, _ = product("f16", ones, ones[:8], np.zeros((128, 8), np.uint32), (0, 0, 1), operands="{2, 0, 0, 0}, %p2")
    with lw.debug(launch, "sm_100") as debugger:
        debugger.run_to(opcode="tcgen05.mma")
        debugger.step()
        assert debugger.origins.tensor_memory()[:2, 0].tolist() == ["computed", "arg1[0, 1, 0]"]


def test_data_keeps_its_name_through_a_copy_and_a_load():
    shared = in_rows(np.zeros((128, 8), np.uint32)).view(np.uint32)[None]
    text = descriptor("%d0", 0, 128, 256) + "tcgen05.cp.cta_group::1.128x256b [%r50], %d0;"
    launch, _ = run_on(text, shared, np.zeros((1, 128, 32), np.uint32))
    with lw.debug(launch, "sm_100") as debugger:
        debugger.run_to(opcode="tcgen05.ld")
        debugger.step()
        assert debugger.origins["%r1"][[1, 8]].tolist() == ["arg0[0, 5]", "arg0[0, 65]"]


def test_the_trace_names_lanes_and_columns():
    lines = []
    trace(ones_and_twos(), lines.append, "sm_100", opcodes=["tcgen05.mma", "tcgen05.alloc", "tcgen05.dealloc"])
    ends = [line.partition(" -> ")[2] for line in lines if " -> " in line]
    assert ends[0].endswith("tensor[0-127;0-31]=allocated") and ends[2] == "tensor[0-127;0-31]=freed"
    assert ends[1] == "tensor[0-127;0-7]=0x42000000 (4096 bytes in all)"


@pytest.mark.parametrize(
    ("thing", "cell"),
    [
        ("tcgen05.ld.sync.aligned.16x256b.x2.b32", "L31 r7"),
        ("tcgen05.cp.32x128b", "T16-31,48-63,80-95,112-127 c0-3"),
        ("tcgen05.mma.m64n32", "T96-111 c0-31"),
        ("tcgen05.mma.cta_group::2.m128n64.block_scale", "T112-127 c0-31"),
    ],
)
def test_show_draws_the_layouts(thing, cell):
    assert cell in " ".join(str(lw.show(thing)).split())


@pytest.mark.parametrize("thing", ["tcgen05", "tcgen05.ld.16x256b.x64", "tcgen05.cp.64x128b", "tcgen05.mma.m32n8"])
def test_show_says_what_there_is(thing):
    with pytest.raises(InputError, match=r"There are tcgen05\.ld"):
        lw.show(thing)


def test_the_trace_of_a_pair_has_both_halves_of_d_and_both_arrivals():
    a, b = np.float16([1, 2]).repeat(64 * 16).reshape(128, 16), np.ones((16, 16), np.float16)
    launch, lines = product("f16", a, b, np.zeros((128, 16), np.uint32), (0, 0, 1), ctas=2)[0], []
    trace(launch, lines.append, "sm_100", opcodes=["tcgen05.mma", "tcgen05.commit"])
    half = "tensor[0-127;0-7]={} (4096 bytes in all)"
    assert [line.partition(" -> ")[2] for line in lines] == [
        f"{half.format('0x41800000')} rank1.{half.format('0x42000000')}",
        "[m+0]=mbarrier [rank1.m+0]=mbarrier",
    ]
    trace(launch, lines.append, "sm_100", ctas=[1], warps=[1], opcodes=["tcgen05.st"], origins=True)
    assert "-> tensor[32-63;0-3]=arg1[1, 32, 0],arg1[1, 32, 1]," in lines[2]
