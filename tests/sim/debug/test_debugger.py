"""Stopping, stepping, and reading registers and memory."""

import _thread
import gc
import threading
import time

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

import lanewise as lw
from lanewise.sim.engine.faults import Fault
from support.snippets import line_of, snippet

SQUARES = """mul.lo.u32 %r0, %g, %g;
st.global.u32 [%w0], %r0;"""

BRANCHES = """setp.lt.u32 %p0, %t, 8;
@%p0 bra low;
add.u32 %r0, %t, 100;
mov.u32 %r1, 7;
bra join;
low:
add.u32 %r0, %t, 200;
join:
st.global.u32 [%w0], %r0;"""

LOCATED = """.loc 1 10 0
mov.u32 %r0, 0;
mov.u32 %r1, 0;
again:
.loc 1 12 0
add.u32 %r0, %r0, 1;
.loc 2 5 0, function_name name, inlined_at 1 12 0
add.u32 %r1, %r1, %r0;
.loc 1 12 0
setp.lt.u32 %p0, %r0, 3;
@%p0 bra again;
.loc 1 15 0
st.global.u32 [%w0], %r1;"""
FILES = '.file 1 "src/k.py"\n.file 2 "lib/helper.py"'


def launch_of(body, grid=1, block=32, **options):
    return snippet(body, np.zeros(grid * block, np.uint32), grid=grid, block=block, **options)


def test_it_stops_before_an_instruction_in_the_chosen_cta_and_warp():
    launch = launch_of(SQUARES, grid=4, block=64)
    with lw.debug(launch, cta=2, warp=1) as debugger:
        stop = debugger.run_to(opcode="st.global")
        assert (stop.cta, stop.warp, stop.lanes) == ((2, 0, 0), 1, tuple(range(32)))
        assert stop == debugger.where and stop.ptx_line == line_of(launch, "st.global")
        assert debugger["%r0"].tolist() == debugger.register("r0").tolist() == [g * g for g in range(160, 192)]
        assert not debugger.buffers["arg0"].any()
        debugger.step()
        assert np.flatnonzero(debugger.buffers["arg0"]).tolist() == list(range(128, 192))
        assert debugger.resume() is None and debugger.step() is None and "ended" in repr(debugger)
        assert debugger["%g"][0] == 160  # long dead in the engine
    assert not launch.buffers["arg0"].any()


def test_only_one_cta_of_a_huge_grid_runs():
    launch = snippet("mov.u32 %r0, %ctaid.y; exit;", grid=(2**31 - 1, 65535, 65535))
    debugger = lw.debug(launch, cta=(2**31 - 2, 60000, 65534))
    assert debugger.run_to(opcode="exit").cta == (2**31 - 2, 60000, 65534)
    assert debugger["%r0"][0] == 60000 and debugger.resume() is None


def test_ctas_that_communicate_all_run_as_in_simulate():
    body = "atom.global.add.u32 %r0, [%a0], 1; st.global.u32 [%w1], %r0;"
    launch = snippet(body, np.zeros(1, np.uint32), np.zeros(5 * 32, np.uint32), grid=5)
    debugger = lw.debug(launch, cta=3)
    lw.simulate(launch)  # the debugger has its own arrays
    assert debugger.resume() is None
    assert debugger["%r0"].tolist() == launch.buffers["arg1"][96:128].tolist()
    assert debugger.buffers["arg0"] == 160


def test_divergent_lanes_keep_their_own_values_and_unwritten_ones_are_masked():
    launch = launch_of(BRANCHES)
    debugger = lw.debug(launch)
    assert debugger.run_to(opcode="bra").lanes == tuple(range(8))
    with pytest.raises(lw.LanewiseError, match="no lane of warp 0 has written %r0"):
        debugger["%r0"]
    paths = {debugger.step().lanes for _ in range(4)}
    assert paths == {tuple(range(8)), tuple(range(8, 32))}
    assert debugger.step().lanes == tuple(range(32))
    assert debugger["%r0"].tolist() == [t + (200 if t < 8 else 100) for t in range(32)]
    assert debugger["%r1"].tolist() == [None] * 8 + [7] * 24
    assert "%r1" in debugger.registers and "%r2" not in debugger.registers


def test_a_warp_stops_at_an_instruction_that_all_its_lanes_skip():
    debugger = lw.debug(launch_of("setp.lt.u32 %p0, %t, 32;\n@%p0 mov.u32 %r0, 1;\nmov.u32 %r1, 2;", block=40), warp=1)
    debugger.run_to(opcode="setp")
    assert debugger.step().lanes == () and "no lane" in repr(debugger)
    assert debugger.step().lanes == tuple(range(8))
    assert debugger.registers[-1] == "%p0" and debugger["%p0"].tolist() == [False] * 8 + [None] * 24
    assert debugger.follow(0).lanes == tuple(range(32)) and debugger["%r0"].tolist() == [1] * 32


def test_source_lines_are_visited_once_for_each_lap():
    debugger = lw.debug(launch_of(LOCATED, module=FILES))
    assert debugger.run_to(10).line == 10
    assert [(stop.line, debugger["%r0"][0]) for stop in iter(debugger.step_line, None)] == [
        (12, 0),
        (12, 1),
        (12, 2),
        (15, 3),
    ]
    debugger = lw.debug(launch_of(LOCATED, module=FILES))
    debugger.break_at("helper.py:5")
    debugger.break_at("k.py:15")
    assert [debugger["%r1"][0] for _ in iter(debugger.resume, None)] == [0, 1, 3, 6]


def test_running_to_the_first_instruction_stays_there():
    debugger = lw.debug(launch_of(SQUARES))
    first = debugger.where
    assert debugger.run_to(opcode="mov") == first != debugger.run_to(opcode="mov")
    assert debugger.step(3).instruction.startswith("ld.param")


@pytest.mark.parametrize(
    ("place", "message"),
    [
        ({"line": 11}, "k.py:11 has no instruction; the nearest lines with one are 10 and 12"),
        ({"line": "helper.py:9"}, "the nearest line with one is 5"),
        ({"line": "other.py:9"}, "the files are helper.py, k.py"),
        ({"line": "mma"}, "an instruction is an opcode"),
        ({"ptx_line": 1}, "PTX line 1 has no instruction.*nearest line with one is 10"),
        ({"opcode": "st.shared"}, "no st.shared; the nearest that it has are st.global.u32"),
        ({"line": 10, "opcode": "st"}, "no one instruction has source line 10 and opcode st"),
        ({}, "name a place"),
    ],
)
def test_a_place_without_an_instruction_is_refused_and_nothing_runs(place, message):
    debugger = lw.debug(launch_of(LOCATED, module=FILES))
    first = debugger.where
    with pytest.raises(lw.LanewiseError, match=message):
        debugger.run_to(**place)
    assert debugger.where == first


@pytest.mark.parametrize("choice", [{"cta": 1}, {"cta": (0, 1)}, {"cta": -1}, {"cta": "0"}, {"warp": 1}, {"warp": 0.0}])
def test_a_cta_or_warp_outside_the_launch_is_refused(choice):
    with pytest.raises(lw.LanewiseError, match=r"(?i)cta|warp"):
        lw.debug(launch_of(SQUARES), **choice)


def test_registers_are_read_as_they_are_used_or_as_asked():
    body = """.reg .s32 %signed; sub.u32 %signed, %t, 1;
    cvt.rn.f32.u32 %r0, %t; mov.b32 %r1, %r0; cvt.rn.bf16x2.f32 %r2, %r0, 0f3F000000;
    cvt.rn.satfinite.e4m3x2.f32 %h0, %r0, 0fC0000000; mov.b128 %q0, {%a0, %w0};"""
    debugger = lw.debug(launch_of(body))
    debugger.resume()
    assert debugger["%signed"][0] == -1 and debugger.register("%signed", "u32")[0] == 2**32 - 1
    assert debugger["%r1"].dtype == np.float32 and debugger["%r1"].tolist() == list(range(32))
    assert debugger.register("%r1", np.uint32)[1] == 0x3F800000
    assert debugger["%r2"].dtype == bfloat16 and debugger["%r2"][3].tolist() == [0.5, 3]
    assert debugger["%h0"].dtype == float8_e4m3fn and debugger.register("%h0", "e4m3x2")[3].tolist() == [-2, 3]
    assert debugger.register("%r0", "u8").shape == (32, 4) and np.diff(debugger["%q0"])[5] == 20
    for name, type in (("%r0", "f64"), ("%r0", "pred"), ("%r0", "s4"), ("%r0", "what"), ("%r99", None), (0, None)):
        with pytest.raises(lw.LanewiseError):
            debugger.register(name, type)


def test_each_call_has_its_own_registers():
    module = """.func (.reg .b32 %out) twice(.reg .b32 %in) { .reg .b32 %x;
    add.u32 %x, %in, %in;
    mov.u32 %out, %x; ret; }"""
    body = "mov.u32 %r0, 1;\nagain: call (%r0), twice, (%r0);\nsetp.lt.u32 %p0, %r0, 4; @%p0 bra again;"
    debugger = lw.debug(launch_of(body, module=module))
    for value in (1, 2):
        debugger.run_to(opcode="add")
        assert debugger.registers == ["%in"] and debugger["%in"][0] == value
    debugger.run_to(opcode="setp")
    assert debugger["%r0"][0] == 4 and "%in" not in debugger.registers


def test_shared_memory_is_read_through_a_layout():
    @lw.kernel(threads=32)
    def staged(x: lw.f16[16, 64]):
        tiles = lw.shared((2, 16, 64), lw.f16, swizzle=128)
        lw.copy(tiles[1], x)

    x = np.random.default_rng(0).standard_normal((16, 64)).astype(np.float16)
    debugger = lw.debug(staged.launch(1, x))
    assert debugger.shared().mask.all()
    debugger.resume()
    layout = lw.Layout.swizzled((16, 64), 3, 2)
    assert debugger.shared("tiles", "f16", (16, 64), layout, offset=x.nbytes).tolist() == x.tolist()
    assert debugger.shared("tiles", lw.f16, layout=str(layout), offset=x.nbytes).tolist() == x.tolist()
    plain = debugger.shared("tiles", np.float16, (2, 16, 64))
    assert plain[0].mask.all() and plain[1, 0].tolist() == x[0].tolist() and plain[1, 1].tolist() != x[1].tolist()
    for wrong, message in (
        ({"name": "tile"}, "not 'tile': tiles"),
        ({"shape": (3, 16, 64)}, "tiles has 2048 elements"),
        ({"layout": "(2):(2048)"}, "reaches from element 0 to 2048"),
        ({"layout": "(32):(1L)"}, "over threads"),
        ({"layout": layout, "shape": 5}, "lays out 1024"),
        ({"offset": -2}, "the offset counts bytes"),
    ):
        with pytest.raises(lw.LanewiseError, match=message):
            debugger.shared(**{"type": "f16"} | wrong)


def test_another_cta_of_the_cluster_can_be_followed():
    body = "mov.u32 %r0, %cluster_ctarank; st.shared.u32 [own], %s0; barrier.cluster.arrive; barrier.cluster.wait;"
    debugger = lw.debug(launch_of(body, grid=4, cluster=2, module=".shared .u32 own;"), cta=3)
    debugger.run_to(opcode="barrier")
    assert (debugger["%r0"][0], debugger.shared("own")) == (1, 3)
    assert debugger.follow(0, cta=2).cta == (2, 0, 0)
    assert (debugger["%r0"][0], debugger.shared("own")) == (0, 2)
    with pytest.raises(lw.LanewiseError, match="outside the cluster"):
        debugger.follow(0, cta=1)


@pytest.mark.parametrize(
    ("body", "opcode", "warp", "lanes"),
    [
        ("st.global.u32 [%w0+4], %t;", "st", 1, range(32)),
        ("setp.lt.u32 %p0, %t, 32; @%p0 bra apart;\nbar.sync 1, 64; ret;\napart: bar.sync 2, 64;", "bar", 1, range(32)),
        ("setp.lt.u32 %p0, %t, 36;\n@!%p0 trap;", "trap", 1, range(4, 32)),
        (
            "setp.gt.u32 %p0, %t, 47; @%p0 exit;\nmovmatrix.sync.aligned.m8n8.trans.b16 %r0, %t;",
            "movmatrix",
            1,
            range(16),
        ),
    ],
)
def test_a_fault_is_raised_as_in_simulate_and_leaves_the_state_readable(body, opcode, warp, lanes):
    launch = launch_of(body, block=64)
    with pytest.raises(lw.LanewiseError) as plain:
        lw.simulate(launch)
    debugger = lw.debug(launch)
    for go in (debugger.resume, debugger.step):
        with pytest.raises(type(plain.value)) as raised:
            go()
        assert str(raised.value) == str(plain.value)
    stop = debugger.where
    assert opcode in stop.instruction and (stop.warp, stop.lanes) == (warp, tuple(lanes))
    assert debugger["%t"][0] == 32 * warp and "failed, at" in repr(debugger)


def test_what_the_kernel_prints_appears_once_it_has_run(capsys):
    @lw.kernel(threads=1)
    def greet(n: lw.i32):
        lw.printf("n is %d\n", n)

    debugger = lw.debug(greet.launch(1, 4))
    debugger.run_to(opcode="call")
    assert capsys.readouterr().out == ""
    debugger.step()
    debugger.resume()
    assert capsys.readouterr().out == "n is 4\n"
    with pytest.raises(lw.LanewiseError, match="values that it has had: %n_0"):
        debugger["n"]


def test_a_read_only_array_stays_read_only():
    out = np.zeros(32, np.uint32)
    out.flags.writeable = False
    with pytest.raises(Fault, match="read-only"):
        lw.debug(snippet(SQUARES, out)).resume()


def test_an_interrupt_stops_an_endless_kernel_where_it_is():
    debugger = lw.debug(launch_of("mov.u32 %r0, 0; again: add.u32 %r0, %r0, 1; bra again;"))
    debugger.run_to(opcode="bra")

    def interrupt():
        while debugger["%r0"][0] < 100:
            time.sleep(0.001)
        _thread.interrupt_main()

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        debugger.resume()
    laps = debugger["%r0"][0]
    debugger.step(2)
    assert debugger["%r0"][0] == laps + 1


def test_no_thread_outlives_a_debugger_that_is_closed_or_dropped():
    gc.collect()
    before = set(threading.enumerate())
    closed, dropped = lw.debug(launch_of(SQUARES)), lw.debug(launch_of(SQUARES))
    closed.run_to(opcode="st")
    dropped.run_to(opcode="st")
    assert len(set(threading.enumerate()) - before) == 2
    closed.close()
    del dropped
    assert set(threading.enumerate()) <= before
    assert closed["%r0"][3] == 9
    with pytest.raises(lw.LanewiseError, match="closed"):
        closed.step()
