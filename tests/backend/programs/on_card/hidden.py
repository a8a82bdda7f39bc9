"""Each test passes, and hides a fault that a check has to report under that test's name."""

import contextlib

import pytest
import torch
import triton
import triton.language as tl

import lanewise as lw


def zeros(*shape):
    return torch.zeros(shape, device="cuda")


def test_past_a_view():
    @triton.jit
    def fill(out):
        tl.store(out + tl.arange(0, 16), 1.0)

    fill[(1,)](zeros(64)[:8])


def test_between_the_elements_of_a_view():
    @triton.jit
    def fill(out):
        tl.store(out + tl.arange(0, 8), 1.0)

    fill[(1,)](zeros(8, 8)[:, 0])


def test_a_later_fault_that_is_caught():
    @triton.jit
    def scatter(out, index):
        tl.store(out + tl.load(index), 1.0)

    scatter[(1,)](zeros(8), zeros(1).int())
    with contextlib.suppress(RuntimeError):
        scatter[(1,)](zeros(8), zeros(1).int() + 99)


def test_a_later_table_of_pointers():
    @triton.jit
    def number(table):
        tl.store(tl.load(table + tl.program_id(0)).to(tl.pointer_type(tl.float32)), tl.program_id(0))

    a, b = zeros(1), zeros(1)
    for pair in ((a, b), (a, a)):
        number[(2,)](torch.tensor([each.data_ptr() for each in pair], device="cuda"))


def test_a_later_shape_in_another_configuration():
    configs = [triton.Config({"BLOCK": 8}), triton.Config({"BLOCK": 16})]

    @triton.autotune(configs, key=[], do_bench=lambda call, quantiles: triton.testing.do_bench(call))
    @triton.jit
    def fill(out, BLOCK: tl.constexpr):
        tl.store(out + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), 1.0)

    for n in (16, 8):
        fill[lambda chosen, n=n: (triton.cdiv(n, chosen["BLOCK"]),)](zeros(n))


def test_a_summary_inside_the_command():
    @triton.jit
    def collide(out):
        tl.store(out, tl.program_id(0))

    summary = lw.emulate(check=True)
    collide[(2,)](zeros(1))
    assert not summary


def test_not_simulated_for_an_option():
    @triton.jit
    def one(out):
        tl.store(out, 1.0)

    with contextlib.suppress(ValueError):
        one[(1,)](zeros(1), ptx_options="-O1")


def test_not_simulated_in_the_interpreter():
    from triton.runtime.interpreter import InterpretedFunction

    def one(out):
        tl.store(out, 1.0)

    with pytest.raises(ValueError, match="TRITON_INTERPRET"):
        InterpretedFunction(one)[(1,)](zeros(1))


def test_not_finished_after_a_finding():
    @triton.jit(debug=True)
    def stop(out):
        tl.store(out, tl.program_id(0))
        tl.device_assert(tl.program_id(0) < 0)

    with contextlib.suppress(RuntimeError):
        stop[(2,)](zeros(1))
