"""A suite for a machine with an H100."""

import copy
import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl
from kernels import scale, scaled
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.tools.tensor_descriptor import TensorDescriptor

CARD = torch.device("cuda:0")


def test_torch_cuda_describes_the_card():
    assert torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
    assert torch.cuda.get_device_properties(0).multi_processor_count == 132
    with pytest.raises(Exception, match=r"torch\.cuda\.CUDAGraph is not provided"):
        torch.cuda.CUDAGraph()


def test_tritons_cublas_takes_tensors_on_the_card():
    cublas = triton._C.libtriton.nvidia.cublas.CublasLt(torch.empty(1024, device=CARD))
    a, b = (torch.randint(5, shape, device=CARD).half() for shape in ((4, 8), (6, 8)))
    c, d = torch.empty(2, 4, 6, dtype=torch.half, device=CARD)
    cublas.matmul(a, b, c)
    cublas.gemm(a, b, c, d, 2.0, 1.0)
    assert torch.equal(c, a @ b.T) and torch.equal(d, 3 * c)


def test_tensors_stay_on_their_side():
    host = torch.arange(4.0)
    card = host.cuda()
    card += 1
    assert (host.device.type, card.device, card[1:].exp().device, card.cpu().device.type) == ("cpu", CARD, CARD, "cpu")
    assert host.tolist() == [0, 1, 2, 3]
    with pytest.raises(RuntimeError, match="same device"):
        host + card
    with pytest.raises(ValueError, match="cpu tensor"):
        scaled(host)


def test_copies_of_a_module_stay_on_the_card():
    layer, file = torch.nn.Linear(2, 2).cuda(), io.BytesIO()
    torch.save(layer.weight, file)
    file.seek(0)
    assert torch.load(file).device == copy.deepcopy(layer).weight.device == CARD


def test_a_backward_pass_launches_kernels():
    class Double(torch.autograd.Function):
        forward = backward = staticmethod(lambda context, x: scaled(x))

    host = torch.randn(300, requires_grad=True)
    Double.apply(host.cuda()).sum().backward()
    assert host.grad.device.type == "cpu" and host.grad.unique().tolist() == [2]


def test_sums_of_halves_are_rounded_once():
    bias = torch.zeros(8, device=CARD, dtype=torch.bfloat16, requires_grad=True)
    x = torch.randn(4096, 8, device=CARD).bfloat16()
    torch.nn.functional.layer_norm(x, (8,), bias=bias).sum().backward()
    assert bias.grad.unique().tolist() == [4096]
    ones = torch.ones(1, 257, device=CARD, dtype=torch.bfloat16)
    assert torch.mm(ones, ones.T, out_dtype=torch.float32).item() == 257


def test_a_pointer_in_a_tensor_leads_to_its_tensor():
    @triton.jit
    def second(table, out):
        tl.store(out, tl.load(tl.load(table + 1).to(tl.pointer_type(tl.float32))))

    parts, out = [torch.full((1,), float(i), device=CARD) for i in (3, 4)], torch.zeros(1, device=CARD)
    second[(1,)](torch.tensor([part.data_ptr() for part in parts], device=CARD), out)
    assert out.item() == 4


def test_the_trials_of_an_autotuner_leave_no_trace():
    @triton.autotune([triton.Config({}, num_warps=warps) for warps in (1, 2)], key=[], reset_to_zero=["total"])
    @triton.heuristics({"STEP": lambda args: args["n"] * 2})
    @triton.jit
    def add(total, n, STEP: tl.constexpr):
        tl.atomic_add(total, STEP)

    total = torch.ones(1, device=CARD, dtype=torch.int32)
    add[(3,)](total, 5)
    assert total.item() == 30


def test_descriptors():
    @triton.jit
    def move(source, target):
        target.store([0, 0], source.load([16, 0]))

    x, out = torch.randn(32, 64, device=CARD), torch.zeros(16, 64, device=CARD)
    move[(1,)](*(TensorDescriptor.from_tensor(tensor, [16, 64]) for tensor in (x, out)))
    assert torch.equal(out, x[16:])


def test_gluon():
    @gluon.jit
    def count(out):
        at = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
        gl.store(out + at, at)

    out = torch.zeros(128, device=CARD, dtype=torch.int32)
    count[(1,)](out)
    assert out.tolist() == list(range(128))


def test_a_failed_assertion_has_cudas_words():
    @triton.jit(debug=True)
    def positive(x):
        tl.device_assert(tl.load(x) > 0, "not positive")

    with pytest.raises(RuntimeError, match="device-side assert"):
        positive[(1,)](torch.zeros(1, device=CARD))


def test_options_of_the_launch():
    x, out = torch.ones(128, device=CARD), torch.zeros(128, device=CARD)
    scale[(0,)](x, out, 128, 2.0, BLOCK=128)
    assert not out.any()
    scale[(1,)](x, out, 128, 2.0, BLOCK=128, launch_pdl=True, launch_cooperative_grid=True)
    assert out.sum() == 256
    with pytest.raises(Exception, match="at once"):
        scale[(100_000,)](x, out, 128, 2.0, BLOCK=128, launch_cooperative_grid=True)


def test_threads_and_child_processes_have_the_card():
    with ThreadPoolExecutor(4) as pool:
        sums = pool.map(lambda i: scaled(torch.ones(9, device=CARD), float(i)).sum().item(), range(8))
    assert list(sums) == [9 * i for i in range(8)]
    program = "import triton; print(triton.runtime.driver.active.get_current_target().arch)"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "90\n"


def test_a_choice_that_is_reused_resets_nothing():
    @triton.autotune([triton.Config({}, num_warps=warps) for warps in (1, 2)], key=[], reset_to_zero=["total"])
    @triton.jit
    def add(total, n):
        tl.atomic_add(total, n)

    total = torch.zeros(1, device=CARD, dtype=torch.int32)
    for n in (2, 3, 3):
        add[(1,)](total, n)
    assert total.item() == 8


def test_autocast_has_cudas_rules_and_keeps_to_the_card():
    x, host, half, full = torch.ones(4, 4, device=CARD, requires_grad=True), torch.ones(4, 4), torch.half, torch.float
    with torch.autocast("cuda"):
        product = x @ x
        widened = [product.softmax(0), product.sum(), product**2, torch.nn.LayerNorm(4, device=CARD)(product)]
        assert [each.dtype for each in (product, x.mv(x[0]), product.relu(), host @ host)] == [half, half, half, full]
        assert {(each.dtype, each.device) for each in widened} == {(full, CARD)}
    widened[1].backward()
    assert (x.grad.device, x.grad.unique().tolist()) == (CARD, [8])
    with torch.autocast("cpu"):
        assert [each.dtype for each in (x @ x, (host @ host).sum())] == [full, torch.bfloat16]


def test_indices_and_lengths_have_their_sides():
    x, at = torch.ones(3, 2, 1, device=CARD), torch.tensor([0])
    assert x[at].device == CARD
    for mixed in (lambda: x.cpu()[at.cuda()], lambda: x.flatten().gather(0, at)):
        with pytest.raises(RuntimeError, match="same device"):
            mixed()
    padded, lengths = torch.nn.utils.rnn.pad_packed_sequence(torch.nn.utils.rnn.pack_padded_sequence(x, [3, 2]))
    assert (padded.device, lengths.device.type) == (CARD, "cpu")


def test_storages_are_copied_between_the_sides():
    x, file = torch.ones(4, device=CARD), io.BytesIO()
    pointer, host = x.data_ptr(), torch.empty(0).set_(x.untyped_storage().cpu())
    assert x.share_memory_().zero_().data_ptr() == pointer
    assert (host.device.type, host.sum()) == ("cpu", 4)
    torch.save(host, file)
    file.seek(0)
    assert torch.load(file, map_location=lambda storage, _: storage.cuda()).device == CARD


def test_streams():
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        assert torch.cuda.current_stream() == stream
        torch.ones(1, device=CARD).record_stream(stream)
    assert torch.cuda.current_stream() == torch.cuda.default_stream() != stream
    start, end = torch.Event(enable_timing=True), torch.Event(CARD, enable_timing=True)
    with torch.Stream(device="cuda") as stream:
        start.record()
        stream.record_event(end)
        assert torch.accelerator.current_stream() == stream
    assert start.elapsed_time(end) > 0 and torch.Stream("cpu").device.type == "cpu"


def test_typed_constructors():
    x = torch.cuda.HalfTensor([[1, 2]])
    assert (x.device, x.dtype, x.tolist(), torch.cuda.LongTensor(2, 3).shape) == (CARD, torch.half, [[1, 2]], (2, 3))
    assert isinstance(x, torch.cuda.HalfTensor) and isinstance(x.type(torch.cuda.IntTensor), torch.cuda.IntTensor)
    assert not isinstance(x.cpu(), torch.cuda.HalfTensor) and not isinstance(x, torch.cuda.FloatTensor)


@pytest.mark.parametrize("side", ["cpu", "cuda"])
def test_data_parallel_over_one_card(side):
    layer, x = torch.nn.Linear(4, 1, device=CARD), torch.ones(2, 4, device=side, requires_grad=True)
    y = torch.nn.DataParallel(layer)(x)
    y.sum().backward()
    assert (y.device, x.grad.device.type) == (CARD, side) and torch.equal(x.grad.cuda()[0], layer.weight[0])
