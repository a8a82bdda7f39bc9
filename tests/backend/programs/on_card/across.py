"""Faults that span launches and operators, each with its mended twin. A test's name starts with its finding's kind."""

import pytest
import torch
import triton
import triton.language as tl
from kernels import scale, scaled

pytestmark = pytest.mark.parametrize("mended", [False, True], ids=["faulty", "mended"])


@triton.jit
def dependent(x, out, WAITS: tl.constexpr):
    if WAITS:
        tl.extra.cuda.gdc_wait()
    tl.store(out + tl.arange(0, 32), tl.load(x + tl.arange(0, 32)))


def test_uninitialized_tail_reaches_the_host(mended):
    out = torch.empty(40, device="cuda")
    scale[(1,)](torch.ones(40, device="cuda"), out, 39 + mended, 2.0, BLOCK=64)
    out[:39].cpu(), out.cpu()


def test_uninitialized_column_goes_through_operators(mended):
    x = torch.empty(8, 4, device="cuda")
    x[:, :3] = 1
    kept = torch.arange(4, device="cuda") < 4 - mended
    scaled(torch.where(kept, x, 0).half().sum(1).float()).tolist()


def test_uninitialized_sum_is_added_to(mended):
    total = torch.empty(4, device="cuda")
    total.normal_() if mended else total[1:].zero_()
    total += 1
    bool((total > 100).any())


def test_race_across_a_dependent_launch(mended):
    x, out = torch.ones(2, 32, device="cuda")
    dependent[(1,)](scaled(x), out, WAITS=mended, launch_pdl=True)


def test_race_of_a_kernel_with_an_operator(mended):
    x, side = torch.ones(32, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        y = scaled(x)
    if mended:
        torch.cuda.current_stream().wait_stream(side)
    (y + 1).cpu()


def test_race_of_an_operator_with_a_kernel(mended):
    side = torch.cuda.Stream()
    x = torch.rand(32, device="cuda")
    if mended:
        x.sum().item()
    with torch.cuda.stream(side):
        scaled(x)
    torch.cuda.synchronize()


def test_race_with_a_prefetch(mended):
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        x = torch.ones(32).pin_memory().to("cuda", non_blocking=not mended)
    (x * 2).cpu()
    torch.cuda.synchronize()


def test_uninitialized_tensor_that_was_resized(mended):
    x = torch.empty(0, device="cuda").resize_(8)
    x[: 7 + mended] = 1
    x.tolist()
