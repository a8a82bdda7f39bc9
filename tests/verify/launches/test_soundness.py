"""Kernels on which a proof of addresses could easily be wrong, each beside its twin."""

import random

import numpy as np
import pytest

import lanewise as lw
from support.snippets import snippet

STORE = "mad.wide.u32 %d0, %r0, 4, %a0; st.global.u32 [%d0], 0;"


def words(count):
    return np.zeros(count, np.uint32)


def test_the_first_line_says_that_it_is_about_addresses_and_a_note_what_is_left_out():
    body = ".shared .align 8 .b64 full; mbarrier.arrive.shared.b64 _, [full];"
    first, *_, last = str(lw.prove_launch(snippet(body))).splitlines()
    assert first.startswith("proved: addresses only") and "races" in last and "mbarrier is initialized" in last


def test_a_guard_is_read_before_the_instruction_writes_it():
    body = "setp.lt.u32 %p0, %t, 64; mov.pred %p1, 0; @%p0 setp.lt.u32 %p0|%p1, %t, 4; @%p1 st.global.u32 [%w0], 0;"
    assert lw.prove_launch(snippet(body, words(4))).counterexample["lane"] == 4


@pytest.mark.parametrize(
    ("before", "mask", "block", "trusted"),
    [
        ("", -1, 64, True),
        ("setp.lt.u32 %p0, %t, 5; @%p0 bra JOIN; st.global.u32 [%a0], 0; JOIN:", -1, 64, True),
        ("WAIT: ld.volatile.global.u32 %r1, [%a0]; setp.ne.u32 %p0, %r1, 0; @%p0 bra WAIT;", -1, 64, True),
        ("setp.gt.u32 %p0, %t, 40; @%p0 ret;", -1, 64, True),
        ("setp.eq.u32 %p0, %t, 3; @%p0 ret;", -1, 64, False),
        ("setp.eq.u32 %p0, %t, 3; @%p0 shfl.sync.idx.b32 %r1, 1000, 3, 31, -1;", -1, 64, False),
        ("", 0xFFF0, 64, False),
        ("", -1, 34, False),
    ],
)
def test_a_broadcast_is_trusted_only_if_its_lane_is_at_the_same_shuffle(before, mask, block, trusted):
    body = f"{before} shr.u32 %r0, %t, 5; shfl.sync.idx.b32 %r0, %r0, 3, 31, {mask}; {STORE}"
    assert lw.prove_launch(snippet(body, words(2), block=block)).verdict == ("proved" if trusted else "unknown")


@pytest.mark.parametrize(("trips", "verdict"), [("4", "proved"), ("%t", "unknown")])
def test_a_broadcast_in_a_loop_needs_the_lanes_to_run_it_in_step(trips, verdict):
    body = f"""mov.u32 %r1, 0; mov.u32 %r0, 0; L: {STORE} shfl.sync.idx.b32 %r0, %t, 0, 31, -1;
    add.u32 %r1, %r1, 1; setp.lt.u32 %p0, %r1, {trips}; @%p0 bra L;"""
    assert lw.prove_launch(snippet(body, words(1))).verdict == verdict


@pytest.mark.parametrize(
    "choice",
    [
        "selp.b32 %r0, %r1, %r2, %p0;",
        "mov.u32 %r0, %r2; @%p0 mov.u32 %r0, %r1;",
        "mov.u32 %r0, %r1; @%p0 bra JOIN; mov.u32 %r0, %r2; JOIN:",
        "mov.u32 %r3, 0; L: mov.u32 %r0, %r1; mov.u32 %r1, %r2; mov.u32 %r2, %r0;"
        "add.u32 %r3, %r3, 1; setp.lt.u32 %p1, %r3, 3; @%p1 bra L;",
    ],
)
def test_a_pointer_that_is_one_of_two_must_stay_in_the_one_that_it_is(choice):
    def proof(offset):
        body = f""".shared .align 4 .b32 small[32], large[64]; mov.u32 %r1, small; mov.u32 %r2, large;
        setp.ne.u32 %p0, %n0, 0; {choice} mad.lo.u32 %r0, %t, 4, %r0; st.shared.u32 [%r0+{offset}], 0;"""
        return lw.prove_launch(snippet(body, 1))

    assert proof(0) and proof(4).verdict == "refuted" and "byte 128 of small" in str(proof(4))


@pytest.mark.parametrize("ending", ["trap;", "exit;", "brkpt;"])
def test_a_path_ends_in_a_callee_too(ending):
    module = f""".func guard(.param .b32 i, .param .b32 n) {{ .reg .b32 %i, %n; .reg .pred %p;
    ld.param.b32 %i, [i]; ld.param.b32 %n, [n]; setp.ge.u32 %p, %i, %n; @%p {ending} ret; }}"""
    call = "{ .param .b32 i, n; st.param.b32 [i], %t; st.param.b32 [n], %n1; call guard, (i, n); }\n"

    def proof(offset):
        launch = snippet(f"{call} st.global.u32 [%w0+{offset}], 0;", words(32), 32, module=module)
        return lw.prove_launch(launch, {"n": 1}, sizes={"arg0": "4 * n"})

    assert proof(0)
    # Below 32, some thread would stop the launch before the store.
    assert proof(4).counterexample["n"] == (1 if ending == "exit;" else 32)
    assert lw.check(proof(4).launch).findings[0].kind == "out-of-bounds"


def test_an_access_that_another_threads_trap_prevents_is_not_refuted():
    body = "setp.eq.u32 %p0, %t, 7; @%p0 trap; bar.sync 0;\nst.global.u32 [%w0], 0;"
    assert lw.prove_launch(snippet(body, words(16))).verdict == "unknown"


def test_a_parameter_that_is_partly_overwritten_is_not_read_stale():
    module = ".func put(.param .b64 where) { .reg .b64 %p; ld.param.b64 %p, [where]; st.u32 [%p], 0; ret; }"
    body = "{{ .param .b64 a; st.param.b64 [a], %a0; {} call put, (a); }}"
    assert lw.prove_launch(snippet(body.format(""), words(1), module=module))
    assert not lw.prove_launch(snippet(body.format("st.param.b32 [a+4], 0;"), words(1), module=module))


def test_a_local_variable_ends_with_its_function():
    module = """.func (.param .b64 out) leak() { .local .align 4 .b32 mine[4]; .reg .b64 %p;
    mov.u64 %p, mine; st.local.u32 [%p], 0; st.param.b64 [out], %p; ret; }"""
    body = "{ .param .b64 p; call (p), leak, (); ld.param.b64 %d0, [p]; }\nst.local.u32 [%d0], 0;"
    assert [part.verdict for part in lw.prove_launch(snippet(body, module=module)).parts] == ["proved", "refuted"]


def test_a_read_only_array_may_not_be_written():
    array = words(32)
    array.flags.writeable = False
    assert lw.prove_launch(snippet("ld.global.u32 %r0, [%w0];", array))
    assert "read-only" in lw.prove_launch(snippet("st.global.u32 [%w0], 0;", array)).parts[0].detail


@pytest.mark.parametrize(
    ("body", "good", "bad", "says"),
    [
        ("bar.sync %n0;", 15, 16, "barrier 16"),
        ("bar.sync 0, %n0;", 32, 48, "48 threads"),
        ("T: .branchtargets A, B; brx.idx %n0, T; A: B:", 1, 2, "label 2 of a table of 2"),
    ],
)
def test_operands_that_are_no_address_have_their_rules_too(body, good, bad, says):
    proof = lw.prove_launch(snippet(body, bad))
    assert lw.prove_launch(snippet(body, good)) and proof.verdict == "refuted" and says in str(proof)
    assert "operands are legal" in proof.claim and lw.check(proof.launch).findings[0].kind == "invalid-operand"


def test_a_tensor_store_may_fill_the_last_16_bytes_of_a_row():
    body = ".shared .align 128 .b8 tile[32]; cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [%a0, {0}], [tile];"
    verdicts = [lw.prove_launch(snippet(body, lw.TensorMap(words(n), (8,)))).verdict for n in (8, 7)]
    assert verdicts == ["proved", "unknown"]


def test_a_row_that_is_loaded_twice_is_a_note():
    body = """.shared .align 16 .b8 tile[256]; mov.u32 %r0, tile; and.b32 %r1, %t, 3; mad.lo.u32 %r0, %r1, 16, %r0;
    ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r2}, [%r0];"""
    (part,) = lw.prove_launch(snippet(body)).parts
    assert part and "one-to-one" not in part.detail and "lane 0 gives the same row as lane 4" in part.notes[0]


def test_a_counter_that_is_not_summarised_keeps_its_alignment():
    body = """mov.u32 %r0, 0; L: and.b32 %r1, %r0, 127; cvt.u64.u32 %d0, %r1; add.u64 %d0, %d0, %a0;
    ld.global.u32 %r2, [%d0]; mad.lo.u32 %r0, %r2, {}, %r0; setp.ne.u32 %p0, %r2, 0; @%p0 bra L;"""
    assert lw.prove_launch(snippet(body.format(12), words(33)))
    assert not lw.prove_launch(snippet(body.format(6), words(33)))


def test_a_result_in_a_register_is_the_last_value_written_to_it():
    module = """.func (.reg .b32 y) zero() { .reg .pred q; mov.u32 y, 0; setp.eq.u32 q, y, 1; @q exit; ret; }
    .func (.reg .b32 y) seven() { call (y), zero, (); add.u32 y, y, 7; ret; }"""
    launches = (snippet(f"call (%r0), seven, (); {STORE}", words(n), module=module) for n in (8, 7))
    assert [lw.prove_launch(launch).verdict for launch in launches] == ["proved", "refuted"]


def test_a_shuffles_guard_is_the_last_value_written_to_it():
    module = ".func (.reg .pred q) yes() { mov.pred q, 1; @!q exit; ret; }"
    body = f"""call (%p0), yes, (); setp.eq.u32 %p0, %t, 3; @%p0 shfl.sync.idx.b32 %r1, 1000, 3, 31, -1;
    shr.u32 %r0, %t, 5; shfl.sync.idx.b32 %r0, %r0, 3, 31, -1; {STORE}"""
    assert lw.prove_launch(snippet(body, words(1), module=module)).verdict == "unknown"


def entry(parameters, body, *args, module="", **options):
    text = f""".version 8.4\n.target sm_90a\n.address_size 64\n{module}
    .entry k({parameters}) {{ .reg .b64 %d<2>; .reg .b32 %r; {body} }}"""
    return lw.Launch(lw.load_ptx(text), 1, 1, args, **options)


def agreed(launch):
    """The verdict, which must be the checker's too."""
    proof, kinds = lw.prove_launch(launch), {finding.kind for finding in lw.check(launch).findings}
    assert proof.verdict == ("refuted" if kinds & {"out-of-bounds", "misaligned", "invalid-operand"} else "proved")
    return proof.verdict


@pytest.mark.parametrize(
    ("before", "alignment", "verdict"), [(64, 8, "refuted"), (48, 8, "proved"), (8, 64, "proved"), (64, 64, "proved")]
)
def test_a_tensor_map_is_aligned_where_the_card_puts_the_parameters(before, alignment, verdict):
    body = """.shared .align 128 .b8 tile[32]; mov.u64 %d0, map; cvta.param.u64 %d0, %d0;
    cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [%d0, {0}], [tile];"""
    parameters = f".param .b8 first[{before}], .param .align {alignment} .b8 map[128]"
    assert agreed(entry(parameters, body, bytes(before), lw.TensorMap(words(8), (8,)))) == verdict


@pytest.mark.parametrize(("size", "verdict"), [(4, "refuted"), (16, "proved")])
def test_a_local_variable_lies_where_the_simulator_puts_it(size, verdict):
    body = f".param .align 4 .b8 x[{size}]; .local .align 4 .b32 own[4]; st.local.v4.u32 [own], {{0, 0, 0, 0}};"
    assert agreed(entry("", body)) == verdict


def test_a_callee_cannot_read_the_kernels_parameters_as_its_own():
    module = ".func f(.reg .b64 at) { .reg .b32 v; ld.param.u32 v, [at]; ret; }"
    assert agreed(entry(".param .u32 n", "mov.u64 %d0, n; call f, (%d0);", 1, module=module)) == "refuted"


@pytest.mark.parametrize(("array", "verdict"), [(words(4), "proved"), (np.frombuffer(bytes(16), "u4"), "refuted")])
def test_a_variable_is_the_array_that_is_given_for_it(array, verdict):
    launch = entry("", "st.global.u32 [v+12], 0;", module=".global .b32 v[4];", variables={"v": array})
    assert agreed(launch) == verdict
    with pytest.raises(lw.LanewiseError, match="size is fixed"):
        lw.prove_launch(launch, sizes={"v": 4})


@pytest.mark.parametrize(
    ("options", "says"), [({"shared_bytes": 200_000}, "bytes of shared memory"), ({"cluster": 2}, "cluster")]
)
def test_a_launch_that_the_card_refuses_gets_no_verdict(options, says):
    launch = snippet("st.global.u32 [%w0], 0;", words(64), grid=2, target="sm_80", **options)
    assert lw.prove_launch(launch)
    with pytest.raises(lw.LanewiseError, match=says):
        lw.prove_launch(launch, arch="sm_80")


def test_a_view_holds_only_its_own_elements():
    rng, verdicts = random.Random(0), []
    for _ in range(60):
        cuts = tuple(slice(rng.randrange(2), rng.choice((3, 4)), rng.choice((1, 1, 2))) for _ in range(3))
        view = np.flip(words(64).reshape(4, 4, 4)[cuts].transpose(rng.sample(range(3), 3)), rng.randrange(3))
        element = sum(stride * rng.randrange(extent) for stride, extent in zip(view.strides, view.shape, strict=True))
        body = f"st.global.u32 [%a0+{element + rng.choice((0, 4, -4, 16))}], 0;"
        verdicts.append(agreed(snippet(body, view, block=1)))
    assert min(map(verdicts.count, ("proved", "refuted"))) > 15
    assert "between its elements" in str(lw.prove_launch(snippet("st.global.u32 [%w0], 0;", words(64)[::2])))


def test_gaps_that_no_slice_makes_are_an_assumption():
    view = np.lib.stride_tricks.as_strided(words(64), (3, 3), (16, 24))
    assert "gaps between the elements of arg0" in str(lw.prove_launch(snippet("st.global.u32 [%a0], 0;", view)))
