import runpy

import ml_dtypes
import numpy as np
import pytest

import lanewise as lw
from lanewise.ptx.ir import Instruction
from lanewise.ptx.launches.values import Scratch

triton = pytest.importorskip("triton")
tl = triton.language
rng = np.random.default_rng(0)


@triton.jit
def scale(x, out, n, factor, negate, bias=None, BLOCK: tl.constexpr = 64):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, at < n) * factor
    if bias is not None:
        value += tl.load(bias)
    tl.store(out + at, tl.where(negate, -value, value), at < n)


@triton.jit
def copy_tile(source, target):
    target.store([0, 0], source.load([16, 0]))


@triton.jit
def copy_tile_by_own_maps(x, out):
    source = tl.make_tensor_descriptor(x, [32, 64], [64, 1], [16, 64])
    tl.make_tensor_descriptor(out, [16, 64], [64, 1], [16, 64]).store([0, 0], source.load([16, 0]))


@triton.jit
def total(pair, N: tl.constexpr):
    tl.store(pair[1], tl.sum(tl.load(pair[0] + tl.arange(0, N))))


@pytest.mark.parametrize(("arch", "start", "n"), [("sm_80", 0, 128), ("sm_90", 1, 101), ("sm_90", 0, 1)])
def test_a_kernel_runs_whatever_triton_specialises_on(arch, start, n):
    x, out = rng.standard_normal(200, np.float32)[start : start + n], np.zeros(n, np.float32)
    launch = lw.triton_launch(scale, lambda meta: (triton.cdiv(n, meta["BLOCK"]),), x, out, n, 0.3, True, arch=arch)
    lw.simulate(launch, arch)
    lw.assert_same_bits(out, -(x * np.float32(0.3)))
    assert list(launch.buffers) == ["x", "out"] and launch.fmad


def test_torch_tensors_are_written_in_place():
    torch = pytest.importorskip("torch")
    x, out = torch.randn(65).bfloat16()[1:], torch.zeros(64, dtype=torch.bfloat16)
    lw.simulate(lw.triton_launch(scale, 1, x, out, 64, 2.0, False))
    assert torch.equal(out, x * 2)


def test_autotuning_takes_the_configuration_that_agrees_with_the_constants():
    configs = [triton.Config({"BLOCK": 32}, num_warps=1), triton.Config({"BLOCK": 64}, num_warps=2)]
    tuned = triton.autotune(configs, ["n"])(triton.heuristics({"negate": lambda a: a["n"] > 9})(scale))
    x, out = np.ones(32, np.float32), np.zeros(32, np.float32)
    assert lw.triton_launch(tuned, 1, x, out, 32, 1.0).block == (32, 1, 1)
    launch = lw.triton_launch(tuned, 1, x, out, 32, 1.0, BLOCK=64, enable_fp_fusion=False)
    lw.simulate(launch)
    assert launch.block == (64, 1, 1) and not launch.fmad and (out == -1).all()


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_tensor_maps_stand_for_descriptors(arch):
    x, out = rng.standard_normal((32, 128)).astype(ml_dtypes.bfloat16), np.zeros((16, 128), ml_dtypes.bfloat16)
    lw.simulate(
        lw.triton_launch(copy_tile, 1, lw.TensorMap(x, (16, 128)), lw.TensorMap(out, (16, 128)), arch=arch), arch
    )
    lw.assert_same_bits(out, x[16:])


def test_tritons_own_descriptors_are_taken():
    torch = pytest.importorskip("torch")
    from triton.tools.tensor_descriptor import TensorDescriptor

    x, out = torch.randn(32, 64), torch.zeros(16, 64)
    lw.simulate(lw.triton_launch(copy_tile, 1, *(TensorDescriptor.from_tensor(t, [16, 64]) for t in (x, out))))
    assert torch.equal(out, x[16:])


def test_maps_made_in_the_kernel_get_scratch_memory():
    x, out = rng.standard_normal((32, 64), np.float32), np.zeros((16, 64), np.float32)
    launch = lw.triton_launch(copy_tile_by_own_maps, 1, x, out)
    lw.simulate(launch)
    lw.assert_same_bits(out, x[16:])
    assert isinstance(launch.args[2], Scratch)


def test_places_in_tritons_library_lead_to_the_users_line():
    x, out = np.arange(128, dtype=np.int32), np.zeros(1, np.int32)
    launch = lw.triton_launch(total, 1, (x, out), N=128)
    lw.simulate(launch)
    body = [s for s in launch.kernel.function.body if isinstance(s, Instruction)]
    inlined = next(i for i in body if i.location and i.location.file.endswith("standard.py"))
    assert "`tl.store(pair[1], tl.sum(" in launch.kernel.describe(inlined)
    assert out[0] == x.sum()


def test_a_copy_of_a_file_is_not_blamed_on_the_first(tmp_path):
    source = "import triton, triton.language as tl\n@triton.jit\ndef fill(x):\n    tl.store(x + 1, 1.0)\n"
    for name in ("first.py", "second.py"):
        (tmp_path / name).write_text(source)
        launch = lw.triton_launch(runpy.run_path(str(tmp_path / name))["fill"], (1,), np.zeros(1, np.float32))
        assert f"{name}:4" in str(lw.check(launch))


def test_mistakes_are_named():
    x = np.zeros(64, np.float32)
    with pytest.raises(lw.LanewiseError, match=r"missing a required argument: 'factor'"):
        lw.triton_launch(scale, 1, x, x, 64)
    with pytest.raises(lw.LanewiseError, match="power of 2"):
        lw.triton_launch(scale, 1, x, x, 64, 1.0, False, BLOCK=48)
    with pytest.raises(lw.LanewiseError, match=r"@triton\.jit"):
        lw.triton_launch(print, 1)
