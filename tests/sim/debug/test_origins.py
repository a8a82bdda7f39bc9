"""Which input element each lane, each place in shared memory and each operand holds."""

import re

import numpy as np
import pytest

import lanewise as lw
from support import tensor_launches
from support.results import named, small_matmul, with_trans
from support.snippets import line_of

BODY = """ld.global.b32 %r0, [%w0];
shfl.sync.bfly.b32 %r1, %r0, 1, 31, -1;
prmt.b32 %r2, %r0, %r1, 0x5410;
and.b32 %r3, %r0, 0xFFFF0000;
mov.b32 {%h0, %h1}, %r0; cvt.f32.f16 %r4, %h1;
add.f32 %r5, %r4, %r4;
shr.u32 %r6, %r0, 24;
setp.lt.u32 %p0, %t, 2; @%p0 mov.b32 %r7, %r0;
mov.u32 %r8, tile; mad.lo.u32 %r8, %t, 4, %r8; @%p0 st.shared.b32 [%r8+4], %r1;
st.global.b32 [%w1], %r2;"""


def example():
    buffers = {"A": np.zeros((8, 8), np.float16), "out": np.zeros(64, np.float16)}
    return named(BODY, **buffers, module=".shared .align 4 .b16 tile[8];")


def test_registers_and_shared_memory_name_their_elements():
    with lw.debug(example()) as debugger:
        debugger.resume()
        origins = debugger.origins
        assert [origins[f"%r{i}"][5] for i in range(9)] == [
            "A[1, 2]|A[1, 3]",
            "A[1, 0]|A[1, 1]",
            "A[1, 2]|A[1, 0]",
            "constant|A[1, 3]",
            "A[1, 3]",
            "computed",
            "A[1, 3].b1|constant",
            "undefined",
            "constant",
        ]
        assert origins.register("r7")[1] == "A[0, 2]|A[0, 3]"
        wanted = [["undefined"] * 2, ["A[0, 2]", "A[0, 3]"], ["A[0, 0]", "A[0, 1]"], ["undefined"] * 2]
        assert origins.shared("tile", "f16", (4, 2)).tolist() == wanted
        with pytest.raises(lw.LanewiseError, match="not at a tensor-core instruction"):
            origins.matrix("a")


def test_a_gather_names_the_element_that_this_run_took():
    body = "ld.global.u32 %r0, [%w1]; mad.wide.u32 %d0, %r0, 4, %a0; ld.global.b32 %r1, [%d0];"
    with lw.debug(named(body, x=np.zeros(32, np.float32), i=np.arange(32, dtype=np.int32)[::-1].copy())) as debugger:
        debugger.resume()
        assert debugger.origins["%r1"][:2].tolist() == ["x[31]", "x[30]"]


PRODUCTS = [
    tensor_launches.on_registers("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32", "f16", "f16", "f32", "f32"),
    tensor_launches.on_registers("mma.sp.sync.aligned.m16n8k32.row.col.f32.f16.f16.f32", "f16", "f16", "f32", "f32", 1),
    tensor_launches.on_registers("wmma.mma.sync.aligned.row.col.m16n16k16.f32.f32", "f16", "f16", "f32", "f32"),
    tensor_launches.wgmma(16, "f16", "f16", "f32", trans=(1, 0)),
    tensor_launches.wgmma(8, "f16", "f16", "f32", registers=True, trans=(0, 1)),
]


@pytest.mark.parametrize("program", PRODUCTS, ids=lambda program: program.name)
def test_each_element_of_an_operand_has_the_value_of_the_input_that_it_names(program):
    types = {"a": np.float16, "b": np.float16, "c": np.float32}
    buffers = {name: array.view(types.get(name, array.dtype)) for name, array in program.buffers.items()}
    launch = lw.Launch(program.launch().kernel, 1, program.threads, list(buffers.values()), buffers=buffers)
    with lw.debug(launch) as debugger:
        debugger.run_to(ptx_line=line_of(launch, "mma" + "_async" * ("wgmma" in program.name) + "."))
        for operand in "abc":
            named_values = [
                0 if text == "constant" else eval(text, {}, buffers) for text in debugger.origins.matrix(operand).flat
            ]
            lw.assert_same_bits(np.array(named_values, types[operand]), debugger.matrix(operand).ravel())


def test_a_stray_trans_is_shown_beside_what_should_be():
    with lw.debug(small_matmul()) as right, lw.debug(with_trans(small_matmul())) as wrong:
        right.run_to(opcode="mma"), wrong.run_to(opcode="mma")
        assert wrong.origins.matrix("a")[0, :2].tolist() == ["a[0, 0]", "a[1, 0]"]
        for operand in "ab":
            assert (wrong.origins.expected(operand) == right.origins.matrix(operand)).all()
        assert wrong.origins.lanes("a")[1, 2] == 5
        assert "should hold" not in str(lw.show(right)).partition("No element is seen")[0]
        assert re.search(r"what it holds.*\*1,0 +L0.*what it should hold.*224 elements", str(lw.show(wrong)), re.S)
        with pytest.raises(lw.LanewiseError, match="only the operands a and b"):
            wrong.origins.expected("c")
