"""State spaces, bad addresses, and what a failed run leaves behind."""

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import lanewise as lw
from lanewise.sim.engine import atomics, lanes, memory, spaces
from lanewise.sim.engine.staging import PAGE, StagedRegion
from lanewise.sim.instructions.atomic import TYPES_OF
from lanewise.specs.types import TYPES
from support.paths import RECORDINGS
from support.snippets import line_of, snippet, words

SEEDED = settings(derandomize=True, max_examples=30, deadline=None, database=None)


@pytest.mark.parametrize(
    ("access", "kind", "words_of_message"),
    [
        ("ld.global.u32 %r0, [%w0+4];", "out-of-bounds", ["arg0+512", "CTA (1, 0, 0), warp 1, lane 31"]),
        ("st.global.u32 [%w0+-4], 1;", "out-of-bounds", ["arg0-4", "CTA (0, 0, 0), warp 0, lane 0"]),
        ("ld.global.v2.u32 {%r0, %r1}, [%w0];", "out-of-bounds", ["reads 8 bytes at arg0+508"]),
        ("ld.global.u32 %r0, [%a0+2];", "misaligned", ["arg0+2", "not a multiple of 4"]),
        ("mov.u64 %d0, 0; ld.u32 %r0, [%d0];", "out-of-bounds", ["address 0x0", "in no allocation"]),
        (".shared .u32 s[8]; st.shared.u32 [s+32], 1;", "out-of-bounds", ["s+32", "32 bytes of shared memory"]),
        (".local .u32 own[2]; ld.local.u32 %r0, [own+8];", "out-of-bounds", ["own+8"]),
        (".shared .u32 s; cvta.shared.u64 %d0, s; ld.global.u32 %r0, [%d0];", "out-of-bounds", ["in no allocation"]),
        ("cvta.param.u64 %d0, arg0; st.u32 [%d0], 1;", "invalid-operand", ["read-only"]),
    ],
)
def test_a_bad_access_names_its_place_and_changes_nothing(access, kind, words_of_message):
    out = np.zeros(128, np.uint32)
    launch = snippet(f"st.global.u32 [%w0], 5;\n{access}", out, grid=2, block=64)
    with pytest.raises(lw.LanewiseError, match=kind) as error:
        lw.simulate(launch)
    for text in (*words_of_message, f"PTX line {line_of(launch, access)}"):
        assert text in str(error.value)
    assert not out.any()


def test_a_read_only_array_can_be_read_but_not_written():
    source, out = np.arange(32, dtype=np.uint32), np.zeros(32, np.uint32)
    source.flags.writeable = False
    lw.simulate(snippet("ld.global.u32 %r0, [%w0]; st.global.u32 [%w1], %r0;", source, out))
    assert np.array_equal(out, source)
    with pytest.raises(lw.LanewiseError, match="arg0 is read-only"):
        lw.simulate(snippet("st.global.u32 [%w0], 1;", source))


def test_views_alias_and_keep_their_alignment():
    whole = np.zeros(40, np.uint32)
    lw.simulate(
        snippet(
            "st.global.u32 [%w0], %t; bar.sync 0; ld.global.u32 %r0, [%a1]; st.global.u32 [%a1+128], %r0;",
            whole,
            whole[3:],
        )
    )
    assert whole[35] == 3
    with pytest.raises(lw.LanewiseError, match="misaligned"):
        lw.simulate(snippet("ld.global.v2.u32 {%r0, %r1}, [%a0];", whole[1:]))


def test_one_generic_access_reaches_a_different_space_in_each_lane():
    out = words(
        """.shared .u32 s; .local .u32 own; st.shared.u32 [s], 11; st.local.u32 [own], %t; bar.sync 0;
        cvta.shared.u64 %d0, s; cvta.local.u64 %d1, own; cvta.const.u64 %d2, k; mov.u64 %d3, pointer; ld.u64 %d3, [%d3];
        and.b32 %r1, %t, 1; and.b32 %r2, %t, 2; setp.eq.u32 %p0, %r1, 0; setp.eq.u32 %p1, %r2, 0;
        selp.b64 %d0, %d0, %d1, %p0; selp.b64 %d2, %d2, %d3, %p0; selp.b64 %d0, %d0, %d2, %p1;
        ld.u32 %r0, [%d0]; st.u32 [%w0], %r0;""",
        module=".const .u32 k = 33; .global .u32 v[2] = {1, 44}; .global .u64 pointer = generic(v) + 4;",
    )
    assert out.tolist() == [value for t in range(0, 32, 4) for value in (11, t + 1, 33, 44)]


def test_narrow_loads_extend_by_their_type():
    out = np.array([0x80FF, 0, 0, 0], np.uint32)
    body = "ld.global.s8 %r0, [%a0+1]; ld.global.u8 %r1, [%a0+1]; ld.global.s16 %r2, [%a0]; bar.sync 0;"
    lw.simulate(snippet(body + "st.global.v4.u32 [%a0], {%r0, %r1, %r2, 7}; st.global.u8 [%a0+13], %r2;", out, block=1))
    assert out.tolist() == [0xFFFFFF80, 0x80, 0xFFFF80FF, 0xFF07]


@pytest.mark.parametrize(
    "name", ["cluster_registers", "cp_async_sizes", "calls", "tma_load_3d_negative", "remote_stores"]
)
def test_the_plain_address_rule_gives_the_recorded_bits_too(name, monkeypatch):
    monkeypatch.setattr(lanes, "resolve", spaces.resolve_plainly)
    launch = lw.Launch.load(RECORDINGS / "engine" / f"{name}.zip")
    lw.simulate(launch)
    lw.assert_same_bits(launch.buffers, launch.recorded)


def some_places(rng, width):
    """Indices below 128 for ten warps: scattered with gaps, end to end, end to end but for one lane, or absent."""
    places = rng.integers(0, 128 - width, (10, 1)) + np.arange(width)
    places[::3] = rng.integers(-1, 128, places[::3].shape)
    places[1::3, rng.integers(width)] = rng.integers(-1, 2)
    places[5] = -1
    return places


def store_plainly(rows, places, values):
    phase = min(128 // rows[0].nbytes, 32)
    for warp, lane in sorted(np.argwhere(places >= 0).tolist(), key=lambda at: (at[0], at[1] // phase, -at[1])):
        rows[places[warp, lane]] = values[warp, lane]


@pytest.mark.parametrize("width", [1, 32, 44])
@pytest.mark.parametrize("count", [1, 2, 3, 4, 8])
@pytest.mark.parametrize("word", ["u1", "u2", "u4", "u8"])
def test_gather_and_scatter_equal_numpy_indexing(word, count, width):
    rng, size = np.random.default_rng(0), np.dtype(word).itemsize * count
    data, places = rng.integers(0, 256, 128 * size, np.uint8), some_places(rng, width)
    rows, offsets = data.view(word).reshape(-1, count), np.maximum(places * size, memory.ABSENT)
    found = np.ones((count, places.size), word)
    memory.gather(data, offsets.ravel(), found)
    assert np.array_equal(found.T, rows[places.ravel()] * (places >= 0).reshape(-1, 1))
    assert not memory.scatter(data, offsets, found)
    assert not memory.scatter(data, offsets, [row.copy() for row in found])

    values, expected = rng.integers(0, 256, found.shape).astype(word), rows.copy()
    store_plainly(expected, places, values.T.reshape(*places.shape, count))
    assert memory.scatter(data, offsets, values)
    assert np.array_equal(rows, expected)


@pytest.mark.parametrize("size", [4, 8, 16])
def test_a_copy_is_a_load_and_a_store(size):
    rng = np.random.default_rng(0)
    source, rows = rng.integers(0, 256, (2, 128, size), np.uint8)
    origins, places, expected = some_places(rng, 32), some_places(rng, 32), rows.copy()
    store_plainly(expected, places, source[origins] * (origins >= 0)[..., None])
    origins, places = (np.maximum(size * indices, memory.ABSENT) for indices in (origins, places))
    assert memory.copy_across(source.ravel(), origins.ravel(), rows.ravel(), places, size)
    assert np.array_equal(rows, expected)


@pytest.mark.parametrize("spread", ["", "and.b32 %r1, %t, 0; add.u32 %r0, %r0, %r1;"])
def test_the_last_warp_wins_a_place_whether_or_not_its_lanes_are_held_as_one(spread):
    out = np.zeros(1, np.uint32)
    lw.simulate(snippet(f"mov.u32 %r0, %ctaid.x; {spread} st.global.u32 [%a0], %r0;", out, grid=5))
    assert out[0] == 4


@SEEDED
@given(st.integers(0, 1 << 32), st.sampled_from([1, 4, 16, 100, 5000]))
def test_a_staged_region_equals_a_whole_copy_with_a_flag_for_each_byte(seed, size):
    rng = np.random.default_rng(seed)
    original = rng.integers(0, 256, rng.choice([4 * PAGE, 4 * PAGE + 77]), np.uint8)
    before, expected, used = original.copy(), original.copy(), np.zeros((2, original.size), bool)
    region = StagedRegion("a", original, 0, writable=True, marks_reads=True)
    for writes in (False, True, False, True):
        last = original.size - size
        run = np.arange(rng.integers(last), last + 1, size)[: rng.integers(600)]
        offsets = np.concatenate([rng.integers(0, last, 2), [memory.ABSENT], run, [last]])
        touched = (offsets[offsets >= 0, None] + np.arange(size)).ravel()
        region.touch(offsets, size, writes)
        assert np.array_equal(region.bytes[touched], expected[touched])
        used[int(writes), touched] = True
        if writes:
            region.for_writing()[touched] = expected[touched] = ~expected[touched]

    runs, data = region.changes()
    for found, flags in zip((region.runs_read(), runs), used, strict=True):
        assert [at for run in found.tolist() for at in range(*run)] == np.flatnonzero(flags).tolist()
    other = StagedRegion("a", before.copy(), 0, writable=True)
    other.apply(runs, data)
    assert np.array_equal(other.current(), expected) and np.array_equal(original, before)
    original[:] = 0
    region.commit()
    assert np.array_equal(original, expected * used[1])


@SEEDED
@given(st.integers(0, 1 << 32), st.sampled_from(["shared", "global"]))
def test_compiled_atomics_equal_the_reference(seed, unit):
    rng = np.random.default_rng(seed)
    for operation, names in TYPES_OF.items():
        for type in (TYPES[name] for name in names.split() if name[1:] in ("32", "64") and name != "f64"):
            pool = np.concatenate([rng.integers(0, 1 << type.bits, 5, type.raw), np.arange(4, dtype=type.raw)])
            start, b, c = (rng.choice(pool, n).view(type.carrier) for n in (6, 40, 40))
            offsets = np.maximum(rng.integers(-1, 6, 40) * type.size, memory.ABSENT)
            results = []
            for update in (atomics.update, atomics.update_reference):
                data = start.view(np.uint8).copy()
                with np.errstate(all="ignore"):
                    found, changed = update(data, offsets, operation, type, b, c, unit)
                results.append((found.tobytes(), changed, data.tobytes()))
            assert results[0] == results[1], (operation, type)
