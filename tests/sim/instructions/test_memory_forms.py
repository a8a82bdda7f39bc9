"""Loads, stores, atomics, mbarriers and tensor copies: a card's bits, and an error for what a card traps on."""

import json

import numpy as np
import pytest

import lanewise as lw
from lanewise.backend.conform import suite
from support import suite_digests
from support.paths import RECORDINGS
from support.snippets import line_of, snippet

DIGESTS = json.loads(suite_digests.MEMORY_PATH.read_text())
SHARED = ".shared .align 1024 .b8 box[4096]; .shared .align 128 .b8 map[128]; .shared .b64 full;"
SIGNAL = "mbarrier::complete_tx::bytes"
IMAGES = np.arange(1, 2 * 5 * 6 * 8 + 1, dtype=np.uint32).reshape(2, 5, 6, 8)
PADDED = ((-1, -1), (-1, -1))  # a 3 by 3 filter, with one pixel of zeros round each image


def family(name):
    return "_".join(name.split("_")[:2])


def test_the_card_answered_every_memory_kernel_of_the_suite():
    assert list(DIGESTS) == list(suite.memory_kernels(suite_digests.ARCH)), suite_digests.changed("the memory kernels")


@pytest.mark.parametrize("chosen", sorted(set(map(family, DIGESTS))))
def test_the_suites_memory_kernels_give_the_cards_bits(chosen):
    for name, (question, answer) in DIGESTS.items():
        if family(name) == chosen:
            case = suite_digests.memory_case(name)
            assert suite_digests.digest(case, case.launch.buffers) == question, suite_digests.changed(name)
            lw.simulate(case.launch, workers=1)
            assert suite_digests.digest(case, case.launch.buffers) == answer, name


@pytest.mark.parametrize(
    ("before", "instruction", "message"),
    [
        ("", "ld.global.v8.s8 {%r0, %r1, %r2, %r3, %r4, %r5, %r6, %r7}, [%a0];", "moves only the first"),
        ("", "st.global.v8.b16 [%a0], {%h0, %h1, %h2, %h3, %h4, %h5, %h6, %h7};", "moves only the first"),
        ("", "st.global.f32 [%a0], %d0;", "ptxas converts"),
        ("", "st.global.v2.f32 [%a0], {%d0, %d1};", "ptxas converts"),
        (".reg .f32 %f;", "st.global.b16 [%a0], %f;", "ptxas converts"),
        ("add.f32 %r0, %r1, %r2;", "st.global.u8 [%a0], %r0;", "ptxas converts"),
        ("ld.global.v2.f64 {%d0, %d1}, [%a0];", "st.global.b32 [%a0], %d1;", "ptxas converts"),
        ("cvt.rn.bf16.f32 %h0, %r0;", "st.global.b8 [%a0], %h0;", "ptxas converts"),
    ],
)
def test_an_access_that_ptxas_miscompiles_is_refused_by_its_line(before, instruction, message):
    launch = snippet(f"{before}\n{instruction}", np.zeros(32, np.uint32))
    with pytest.raises(lw.LanewiseError, match=message) as error:
        lw.simulate(launch)
    assert f"PTX line {line_of(launch, instruction)}" in str(error.value)


def test_a_remote_atomic_on_a_pair_of_halves_gets_a_note():
    notes = {}
    for name in ("atom_remote_f16x2", "atom_shared_add"):
        notes[name] = [note.kind for note in lw.check(lw.Launch.load(RECORDINGS / "engine" / f"{name}.zip")).notes]
    assert "miscompiled" in notes["atom_remote_f16x2"] and "miscompiled" not in notes["atom_shared_add"]


@pytest.mark.parametrize(
    ("count", "instructions", "block", "message"),
    [
        (8, "mbarrier.arrive.shared.b64 _, [full];", 32, "more arrivals from this warp"),
        (40, "mbarrier.arrive.shared.b64 _, [full];", 64, "more arrivals from this warp"),
        (1, "mbarrier.expect_tx.shared.b64 [full], 600000;", 2, "more than 1048575 bytes"),
        (1, "mbarrier.complete_tx.shared.b64 [full], 600000;", 2, "more than 1048575 bytes"),
    ],
)
def test_what_overruns_an_mbarrier_is_a_fault(count, instructions, block, message):
    body = f"setp.eq.u32 %p0, %t, 0; @%p0 mbarrier.init.shared.b64 [full], {count}; bar.sync 0; {instructions}"
    with pytest.raises(lw.LanewiseError, match=message):
        lw.simulate(snippet(body, block=block, module=SHARED))


def loaded(tensor_map, start, offsets=None, edits=(), size=4096):
    """What one copy leaves in shared memory. The kernel first replaces the fields in `edits`."""
    out, mode = np.zeros(1024, np.uint32), ".im2col" if offsets else ""
    listed = ["{" + ", ".join(map(str, reversed(numbers))) + "}" for numbers in (start, offsets or ())]
    body = f"""mad.wide.u32 %d0, %t, 4, %a1; ld.b32 %r0, [%d0]; mov.u32 %r1, map; mad.lo.u32 %r1, %t, 4, %r1;
        st.shared.b32 [%r1], %r0; setp.eq.u32 %p0, %t, 0; @%p0 mbarrier.init.shared.b64 [full], 1; bar.sync 0;
        {" ".join(f"@%p0 tensormap.replace.tile.{f}.shared::cta.b1024.b{64 if f == 'global_stride' else 32} [map], {v};" for f, v in edits)}
        tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned [%a2], [map], 128;
        @%p0 cp.async.bulk.tensor.{len(start)}d.shared::cluster.global{mode}.{SIGNAL}
            [box], [%a2, {listed[0]}], [full]{f", {listed[1]}" * bool(offsets)};
        @%p0 cp.async.bulk.global.shared::cta.bulk_group [%a0], [box], {size};"""  # noqa: E501
    lw.simulate(snippet(body, out, tensor_map, np.zeros(32, np.uint32), module=SHARED))
    return out[: size // 4]


def test_im2col_loads_one_tap_of_a_convolution_for_every_output_pixel():
    padded = np.pad(IMAGES, ((0, 0), (1, 1), (1, 1), (0, 0)))
    for stride in (1, 2):
        for row, column in ((0, 0), (1, 2), (2, 1)):
            taps = padded[:, row : row + 5 : stride, column : column + 6 : stride].reshape(-1, 8)
            tensor_map = lw.TensorMap(IMAGES, taps.shape, element_strides=(1, stride, stride, 1), im2col=PADDED)
            assert np.array_equal(loaded(tensor_map, (0, -1, -1, 0), (row, column), size=taps.nbytes), taps.ravel())


def test_an_interleaved_box_is_one_slice_of_channels():
    slices = IMAGES.reshape(2, 5, 6, 2, 4).transpose(0, 3, 1, 2, 4).copy()
    wanted = IMAGES[:, 1:4, 2:6, 4:]
    tensor_map = lw.TensorMap(slices, (2, 1, 3, 4), interleave=16)
    assert np.array_equal(loaded(tensor_map, (0, 1, 1, 2), size=wanted.nbytes), wanted.ravel())


TILED, IM2COL = lw.TensorMap(IMAGES, (1, 2, 2, 8)), lw.TensorMap(IMAGES, (16, 8), im2col=PADDED)
ORIGIN = (0, 0, 0, 0)


@pytest.mark.parametrize(
    ("tensor_map", "start", "offsets", "edits", "message"),
    [
        (TILED, ORIGIN, (0, 0), (), "an im2col copy cannot use a tiled"),
        (IM2COL, ORIGIN, None, (), "a tiled copy cannot use an im2col"),
        (IM2COL, (0, -2, 0, 0), (0, 0), (), "must start inside"),
        (IM2COL, (0, 0, 5, 0), (0, 0), (), "must start inside"),
        (IM2COL, ORIGIN, (0, 256), (), "at most 255"),
        (lw.TensorMap(IMAGES, (4, 8), shape=(2**32, 8), strides=(0, 1)), (0, 0), None, (), "more than 2\\^31"),
        (TILED, ORIGIN, None, [("global_dim", "1, 0")], "an extent of 0"),
        (TILED, ORIGIN, None, [("fill_mode", 1)], "integers cannot fill with NaN"),
        (TILED, ORIGIN, None, [("elemtype", 11), ("elemtype", 2)], "no tensor map"),
        (TILED, ORIGIN, None, [("element_stride", "1, 9")], "no tensor map"),
        (TILED, ORIGIN, None, [("box_dim", "0, 16"), ("swizzle_mode", 1)], "cannot have longer rows"),
        (TILED, ORIGIN, None, [("global_stride", "0, 40")], "such multiples"),
    ],
)
def test_a_copy_that_a_map_does_not_allow_is_a_fault(tensor_map, start, offsets, edits, message):
    with pytest.raises(lw.LanewiseError, match=message):
        loaded(tensor_map, start, offsets, edits)


@pytest.mark.parametrize(
    ("instruction", "tensor_map", "message"),
    [
        ("cp.async.bulk.tensor.4d.global.shared::cta.im2col_no_offs", IM2COL, "must lie inside the tensor"),
        (
            "cp.reduce.async.bulk.tensor.4d.global.shared::cta.xor",
            lw.TensorMap(IMAGES.view(np.float32), (1, 1, 1, 8)),
            "cannot take .xor",
        ),
    ],
)
def test_a_store_that_a_map_does_not_allow_is_a_fault(instruction, tensor_map, message):
    with pytest.raises(lw.LanewiseError, match=message):
        lw.simulate(
            snippet(f"{instruction}.bulk_group [%a0, {{0, 0, 0, 0}}], [box];", tensor_map, block=1, module=SHARED)
        )
