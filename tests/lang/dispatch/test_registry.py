import numpy as np
import pytest

import lanewise as lw
from lanewise.lang import dispatch
from lanewise.lang.dispatch import DispatchError
from support.copies import Copy, array, registers, run_time, shared

ROWS = registers((32, 4), "(32,4):(1L,1)", "f32")
TILE = shared((32, 4), dtype="f32")


@pytest.fixture
def register():
    made = []

    def add(name, lower, priority=30, **options):
        made.append(lw.copy_variant(name, priority, **options)(lower))

    yield add
    for variant in made:
        variant.unregister()


def pairs(call):
    return [call.load(call.table[:, slot], [slot, slot + 1]) for slot in (0, 2)]


def test_variants_go_by_priority_and_then_by_name(register):
    register("b", pairs)
    register("a", pairs)
    register("c", pairs, 5)
    assert Copy(ROWS, TILE).run().variant == "a"
    order = [
        attempt.variant
        for attempt in dispatch.explain(dispatch.Request(ROWS, TILE, "warp", "sm_90", (32, 1, 1))).attempts
    ]
    assert order[:2] == ["a", "b"] and order[-4:] == ["vector", "c", "move", "scalar"]


def test_a_variant_is_registered_for_its_operations_and_targets(register):
    register("ampere", pairs, targets="sm_80")
    assert Copy(ROWS, TILE, arch="sm_80").run().variant == "ampere"
    assert Copy(ROWS, TILE).run().variant == "vector"
    assert Copy(ROWS, TILE, arch="sm_80", options={"asynchronous": True}).run().variant == "vector"


def test_a_call_may_force_a_variant_that_exists():
    assert Copy(ROWS, TILE, options={"variant": "scalar"}).run().instructions == {"ld.shared.b32": 4}
    with pytest.raises(lw.LanewiseError, match=r"no variant 'fastest'.*warp_ldmatrix"):
        Copy(ROWS, TILE, options={"variant": "fastest"}).dispatch()


def test_every_predicate_is_evaluated_and_a_lowering_may_still_decline(register):
    register(
        "picky",
        pairs,
        predicates={"first": lambda call: False, "fine": lambda call: True, "last": lambda call: "too small"},
    )
    register("shy", lambda call: call.decline("not today"))
    assert Copy(ROWS, TILE).run().variant == "vector"
    picky, shy, *_ = dispatch.explain(dispatch.Request(ROWS, TILE, "warp", "sm_90", (32, 1, 1))).attempts
    assert (picky.verdict, picky.reasons) == ("rejected", ("first: not so", "last: too small"))
    assert (shy.verdict, shy.reasons) == ("declined", ("not today",))


def test_one_error_lists_the_call_and_every_variant():
    with pytest.raises(DispatchError) as caught:
        Copy(shared((32, 4), "(32,4):(2,1)", "f32"), ROWS).dispatch()
    message = str(caught.value)
    assert "copy to tile (shared f32[32, 4]" in message and "at warp scope for sm_90" in message
    for part in ("warp_stmatrix (priority 25): rejected", "b16 elements", "scalar (priority 0): refuted", "overlap"):
        assert part in message


def test_a_users_wrong_variant_is_never_emitted(register):
    register("swapped", lambda call: [call.load(call.table[:, 0], [1, 0, 2, 3])])
    assert Copy(ROWS, TILE).run().variant == "vector"
    forced = Copy(ROWS, TILE, options={"variant": "swapped"})
    with pytest.raises(DispatchError, match=r"lane 0, slot 0 .* should get tile\[0, 0\] .* but gets tile\[0, 1\]"):
        forced.dispatch()
    assert not forced.target.code and not forced.target.prologue


def test_a_users_variant_cannot_use_what_the_architecture_lacks(register):
    fragment = registers((8, 8), "(8,4,2):(4L,1L,1)")
    register("eager", lambda call: [call.stmatrix(np.arange(32) % 8 * 8, [0, 1])])
    assert Copy(shared((8, 8)), fragment).run().variant == "eager"
    assert Copy(shared((8, 8)), fragment, arch="sm_80").run().variant == "vector"


def test_a_name_can_be_registered_again_unless_it_is_built_in(register):
    register("mine", lambda call: call.decline("first draft"))
    register("mine", pairs)
    assert Copy(ROWS, TILE).run().variant == "mine"
    with pytest.raises(lw.LanewiseError, match="own variants"):
        register("vector", pairs)


def test_equal_copies_share_one_proof():
    assert Copy(ROWS, TILE).dispatch() is Copy(ROWS, TILE).dispatch()


@pytest.mark.parametrize(
    ("multiple", "spelling"), [(8, "cp.async.cg.shared.global"), (2, "cp.async.ca.shared.global"), (1, "ld.global.b16")]
)
def test_an_asynchronous_copy_is_as_wide_as_the_pitch_allows(multiple, spelling):
    layout = lw.Layout.strided((40, 64), (run_time(0, "pitch", multiple), 1))
    source = array((40, 64), layout, origin=(run_time(1, "row"), 32), extents=(24, 24))
    copy = Copy(
        shared((24, 24)), source, "cta", (64, 1, 1), values=(64 + multiple, 9, 0), options={"asynchronous": True}
    )
    assert spelling in copy.run().instructions


def test_narrowed_threads_share_a_copy_between_memories():
    copy = Copy(array((8, 40)), shared((8, 40)), "cta", (64, 1, 1), options={"active": {"tid": (35, 42)}})
    assert copy.run().instructions == {"ld.shared.v4.b32": 8, "st.global.v4.b32": 8}


def test_one_thread_copies_for_itself():
    copy = Copy(registers((3, 5), None, "u8"), array((4, 8), dtype="u8", origin=(1, 2), extents=(3, 5)), "thread")
    assert copy.run().variant == "vector"


def test_regions_of_one_buffer_may_not_overlap():
    def half(start):
        return shared((16, 8), origin=(start, 0), extents=(8, 8))

    assert Copy(half(8), half(0)).run().variant == "vector"
    with pytest.raises(DispatchError, match="offset 32 is both read and written"):
        Copy(half(4), half(0)).dispatch()


def test_registers_are_moved_within_a_thread_but_not_between_threads():
    assert (
        Copy(registers((32, 2, 3), "(32,2,3):(1L,1,2)"), registers((32, 2, 3), "(32,2,3):(1L,3,1)")).run().variant
        == "move"
    )
    with pytest.raises(DispatchError, match="through shared memory"):
        Copy(registers((32, 2), "(32,2):(1L,1)"), registers((32, 2), "(2,32):(1,1L)")).dispatch()
