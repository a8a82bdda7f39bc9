import random

import numpy as np
import pytest

import lanewise as lw
from lanewise.specs.data import read_table
from lanewise.specs.fragments import MATRIX_COUNTS, MMAS, matrix_fragment, wgmma_accumulator
from lanewise.specs.layouts.layout import Layout, Swizzle


def test_a_stride_of_32_where_64_is_needed_is_not_one_to_one():
    proof = lw.prove_layout("((4,8),8):((32,1),8)")
    assert proof.counterexample == {"first": (0, 4), "second": (1, 0), "thread": 0, "m": 32}
    assert "256 elements share 160 offsets, and 160..255 have no owner" in str(proof)
    assert lw.prove_layout("((4,8),8):((64,1),8)", one_to_one=True, covers=256)


def test_an_interleave_in_groups_of_32_overflows_16_rows():
    assert lw.prove_layout("(2,8):(1,4)", shape=(16,), within=16).counterexample == {"element": (4,), "m": 16}
    assert lw.prove_layout("(4,8):(1,4)", one_to_one=True, within=32, covers=32)


def test_a_symbolic_pitch_is_proved_under_its_assumption_and_refuted_without():
    layout = "Swizzle<3,3,3> o (128,64):(pitch,1)"
    assert lw.prove_layout(layout, assume="pitch >= 64")
    assert lw.prove_layout(layout, assume="pitch >= 63").counterexample["pitch"] == 63
    assert lw.prove_layout("(128,64):(pitch,1)", within="128 * pitch", assume="pitch >= 64")
    assert (
        lw.prove_layout("(128,64):(pitch,1)", covers="128 * pitch", assume="pitch >= 64").counterexample["pitch"] == 65
    )


def test_equal_layouts_may_be_written_differently():
    assert lw.prove_layout("(4,32):(1W,1L) + R(2,2):(1,2)", equals="(128):(1T) + R(4):(1)")
    assert lw.prove_layout("(8,64):(64,1)", equals="Swizzle<3,3,3> o (8,64):(64,1)").counterexample == {
        "element": (1, 0)
    }


@pytest.mark.parametrize("assume", ["k < 0", ["k > 3", "k * k < 9"], "j > 0", "k + 1", "__import__('os')"])
def test_assumptions_that_are_impossible_or_malformed_prove_nothing(assume):
    with pytest.raises(lw.LanewiseError):
        lw.prove_layout("(4):(k)", assume=assume)


def random_layout(rng, extents):
    shard = [
        (extent, rng.choice((-3, 0, 1, 1, 2, 3, 4, 6, 8, 12)), rng.choice(("m", "m", "laneid"))) for extent in extents
    ]
    replica = [(2, rng.choice((1, 16)), "laneid")] * (rng.random() < 0.2)
    return Layout(shard, replica, {"m": rng.choice((0, 0, 5))}, Swizzle(rng.randrange(2), rng.randrange(2), 2))


def test_verdicts_equal_enumeration():
    rng, verdicts = random.Random(0), set()
    for _ in range(40):
        extents = [rng.choice((2, 2, 3, 4)) for _ in range(rng.randint(1, 3))]
        layout, size = random_layout(rng, extents), rng.randint(1, 20)
        other = rng.choice((random_layout(rng, extents), layout.merged()))
        holders, theirs = (
            [set(zip(*row, strict=True)) for row in zip(*x.holders(), strict=True)] for x in (layout, other)
        )
        places = set().union(*holders)
        threads = 32 * (max(thread for thread, _ in places) // 32 + 1) if "laneid" in layout.axes else 1
        expected = [
            len(places) == sum(map(len, holders)),
            all(0 <= m < size and 0 <= thread < 32 for thread, m in places),
            places >= set(np.ndindex(max(threads, 1), size)),
            holders == theirs,
        ]
        proof = lw.prove_layout(layout, one_to_one=True, within=size, covers=size, equals=other)
        assert [part.verdict for part in proof.parts] == ["proved" if holds else "refuted" for holds in expected], proof
        verdicts |= set(enumerate(expected))
    assert len(verdicts) >= 7


def layouts_in(table):
    for value in table.values() if isinstance(table, dict) else ():
        yield from [value] if isinstance(value, str) and "):(" in value else layouts_in(value)


def test_every_fragment_layout_is_one_to_one():
    layouts = {Layout.parse(text) for text in layouts_in(read_table("fragments"))}
    layouts |= {matrix_fragment(count, trans).layout for count in MATRIX_COUNTS for trans in (False, True)}
    layouts |= {form.metadata(selector).layout for form in MMAS if form.sparse for selector in range(form.selectors)}
    layouts |= {wgmma_accumulator(n, MMAS[0].accumulators[0]).layout for n in (8, 24, 256)}
    assert len(layouts) > 30
    for layout in layouts:
        proof = lw.prove_layout(layout, one_to_one=True, within=layout.span("m"))
        assert proof, proof


def test_many_replicas_are_compared_and_named_briefly():
    everywhere = "(2):(1) + R(1024,2):(1@tid,2)"
    assert lw.prove_layout(everywhere, equals="(2):(1) + R(2,32,32):(2,1L,1@warpid)")
    proof = lw.prove_layout(everywhere, equals="(2):(1) + R(1024,2):(1@tid,4)")
    assert "thread 0, slot 2 and 2047 more places in the first" in str(proof)


def test_a_divisor_is_assumed_not_to_be_zero():
    proof = lw.prove_layout("(4,2):(16 // p,1)", assume="p <= 8")
    assert proof and "p != 0" in proof.assumptions
    assert "p != 0" not in lw.prove_layout("(4,2):(16 // p,1)", assume="1 <= p <= 8").assumptions
