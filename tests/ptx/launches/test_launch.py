import ml_dtypes
import numpy as np
import pytest

import lanewise as lw
from lanewise.ptx.launches.memory_image import allocations, pack_parameters
from lanewise.ptx.launches.values import Scratch
from support.ptx_text import kernel_of

POINTERS = kernel_of(parameters=".param .u64 a, .param .u64 b")
X = np.zeros((64, 64), np.float32)


def packed(launch, spacing=1 << 20):
    memory = allocations(launch)
    addresses = [spacing * (index + 1) + allocation.skew for index, allocation in enumerate(memory)]
    return pack_parameters(launch, memory, addresses, lambda _, address: address.to_bytes(128, "little"))


def one_argument(declaration, value):
    return lw.Launch(kernel_of(parameters=f".param {declaration}"), 1, 1, [value])


@pytest.mark.parametrize(
    ("declaration", "value", "expected"),
    [
        (".u32 n", -1, np.int32(-1)),
        (".s32 n", 2**32 - 1, np.int32(-1)),
        (".u64 n", np.int8(-2), np.int64(-2)),
        (".u8 n", True, np.uint8(1)),
        (".f32 n", 3, np.float32(3)),
        (".f32 n", np.float64(0.1), np.float32(0.1)),
        (".b32 n", 0.1, np.float32(0.1)),
        (".f64 n", float("-inf"), np.float64("-inf")),
        (".u16 n", ml_dtypes.bfloat16(1.5), ml_dtypes.bfloat16(1.5)),
        (".align 2 .b8 n[2]", np.float16(1.5), np.float16(1.5)),
        (".b8 n[4]", b"\1\0\0\0", np.int32(1)),
        (".u64 n", None, np.uint64(0)),
    ],
)
def test_scalars_take_the_parameters_type(declaration, value, expected):
    assert packed(one_argument(declaration, value)) == expected.tobytes()


@pytest.mark.parametrize(
    ("declaration", "value", "kind", "cause"),
    [
        (".u32 n", 2**32, ValueError, "does not fit"),
        (".u32 n", -(2**31) - 1, ValueError, "does not fit"),
        (".f32 n", 1e39, ValueError, "too large"),
        (".u32 n", 1.0, TypeError, "is an integer"),
        (".b16 n", 1.0, TypeError, "does not say its float type"),
        (".u32 n", X, TypeError, "not a pointer"),
        (".f64 n", None, TypeError, "not a pointer"),
        (".u64 .ptr .global n", 4096, TypeError, "is a pointer"),
        (".u64 n", [1, 2], TypeError, "cannot take a list"),
        (".u64 n", np.array([None]), TypeError, "dtype object"),
        (".u64 n", X.astype(">f4"), TypeError, "big-endian"),
        (".b8 n[8]", b"abc", TypeError, "takes 8 bytes"),
    ],
)
def test_a_wrong_argument_names_its_parameter(declaration, value, kind, cause):
    with pytest.raises(kind, match=rf"parameter 0 \(n: .*{cause}") as error:
        one_argument(declaration, value)
    assert isinstance(error.value, lw.LanewiseError)


@pytest.mark.parametrize(
    ("directives", "given", "cause"),
    [
        ("", {"args": [X]}, r"takes 2 arguments, not 1: nothing is given for parameter 1 \(b"),
        ("", {"args": X}, "args is a list"),
        ("", {"grid": 0}, r"grid\.x must be from 1"),
        ("", {"grid": (1, 65536)}, r"grid\.y must be from 1 to 65535"),
        ("", {"grid": 2.0}, "grid is an integer"),
        ("", {"block": (64, 32)}, "2048 threads"),
        ("", {"shared_bytes": 1 << 20}, "shared_bytes must be"),
        ("", {"grid": 3, "cluster": 2}, "not a whole number of clusters"),
        (".reqntid 128", {"block": (64, 2)}, r"\.reqntid requires \(128, 1, 1\)"),
        (".maxntid 16", {}, r"\.maxntid allows 16"),
        (".reqnctapercluster 2", {"cluster": 4}, r"\.reqnctapercluster requires"),
        (".explicitcluster", {}, "cluster must be given"),
    ],
)
def test_a_wrong_launch_is_refused(directives, given, cause):
    kernel = kernel_of(parameters=".param .u64 a, .param .u64 b", directives=directives)
    with pytest.raises(lw.LanewiseError, match=cause):
        lw.Launch(kernel, **{"grid": 4, "block": 32, "args": [X, X], **given})


def test_a_kernel_may_fix_its_cluster():
    assert lw.Launch(kernel_of(directives=".reqnctapercluster 2, 2"), (4, 2), 1).cluster == (2, 2, 1)


def test_views_of_one_array_are_one_allocation():
    x = np.zeros(100, np.float32)
    launch = lw.Launch(POINTERS, 1, 1, [x[70:80], x[90:74:-2]])
    (allocation,) = allocations(launch)
    assert (allocation.skew, allocation.data.size, allocation.views) == (24, 84, (("a", 0, 40), ("b", 24, 60)))
    assert np.frombuffer(packed(launch, 0), np.uint64).tolist() == [24, 24 + 80]
    allocation.data[0] = 1
    assert x.view(np.uint32)[70] == 1


def test_separate_and_empty_arrays_are_not():
    x = np.zeros(4, np.float32)
    for other in (x.copy(), x[:0], Scratch(64)):
        assert len(allocations(lw.Launch(POINTERS, 1, 1, [x, other]))) == 2


def test_a_copy_has_its_own_memory_with_the_same_aliasing():
    x = np.arange(16, dtype=np.int32)
    launch = lw.Launch(POINTERS, 1, 1, [x[1:], x.reshape(4, 4).T[1:]])
    twin = launch.copy()
    twin.args[0][4] = -1
    assert twin.buffers["b"][0, 1] == -1 and x[5] == 5
    assert packed(twin) == packed(launch)


def test_a_struct_gets_addresses_written_over_it():
    x, tensor_map = np.zeros(4), lw.TensorMap(X[1:], (8, 8))
    launch = one_argument(".align 64 .b8 s[192]", lw.Struct(b"\7" * 192, {8: x}, {64: tensor_map}))
    words = np.frombuffer(packed(launch), np.uint64)
    assert (words[0], words[1], words[8]) == (0x0707070707070707, 1 << 20, 2 << 20)
    with pytest.raises(lw.LanewiseError, match="offset 12 is outside"):
        lw.Struct(bytes(16), {12: x})
    with pytest.raises(lw.LanewiseError, match="overlaps"):
        lw.Struct(bytes(16), {0: x, 4: x})


def test_torch_views_alias_in_every_type():
    torch = pytest.importorskip("torch")
    for name in ("bfloat16", "float8_e4m3fn", "bool", "int64"):
        tensor = torch.ones(8, 8).to(getattr(torch, name))
        launch = lw.Launch(POINTERS, 1, 1, [tensor[1:], tensor.T[3]])
        (allocation,) = allocations(launch)
        assert launch.buffers["a"].dtype.name == name and allocation.skew == 3 * tensor.element_size()
        launch.buffers["b"][2] = 0
        assert tensor.float()[2, 3] == 0


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"array": X.T}, "last stride of 1"),
        ({"array": X[:, 1:]}, "16-byte aligned"),
        ({"array": np.zeros((8, 10), np.float32)}, "not 40 bytes"),
        ({"box": (8,)}, "of 2 dimensions has box"),
        ({"box": (257, 8)}, "box from 1 to 256"),
        ({"box": (256, 256)}, "shared memory cannot hold"),
        ({"box": (8, 2)}, "multiple of 16 bytes, not 8"),
        ({"box": (8, 32), "swizzle": 64}, "cannot have box rows of 128"),
        ({"swizzle": 16}, "swizzle of 0, 32"),
        ({"element_strides": (9, 1)}, "from 1 to 8"),
        ({"dtype": np.int32, "nan_fill": True}, "cannot fill with NaN"),
        ({"dtype": np.float16}, "needs a shape"),
    ],
)
def test_a_tensor_map_is_checked_as_the_driver_checks_it(given, cause):
    with pytest.raises(lw.LanewiseError, match=cause):
        lw.TensorMap(**{"array": X, "box": (8, 8), **given})
