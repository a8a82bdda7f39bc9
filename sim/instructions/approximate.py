"""The approximate instructions: ex2, lg2, rcp, rsqrt, sqrt, sin, cos, tanh, div.approx and div.full."""

from __future__ import annotations

from numpy import ndarray as Array

from lanewise.sim.isa.lowering import lowered, lowers
from lanewise.sim.isa.table import Op, pure
from lanewise.sim.llvm.operations import numeric
from lanewise.sim.llvm.outline import outlined
from lanewise.sim.llvm.tables import look_up
from lanewise.sim.numerics import approx, approx_compiled, approx_traced
from lanewise.sim.numerics.elementwise import are_many
from lanewise.sim.numerics.floats import each_element

from .evidence import machine_specific


def _function(op: Op, a: Array) -> approx.Single:
    return getattr(approx_compiled if are_many(a) else approx, op.opcode)


@pure("ex2.approx{.ftz}.f32", "d = a", evidence=machine_specific)
@pure("lg2.approx{.ftz}.f32", "d = a", evidence=machine_specific)
@pure("rcp.approx{.ftz}.f32", "d = a", evidence=machine_specific)
@pure("rsqrt.approx{.ftz}.f32", "d = a", evidence=machine_specific)
@pure("sqrt.approx{.ftz}.f32", "d = a", evidence=machine_specific)
@pure("sin.approx{.ftz}.f32", "d = a", evidence=machine_specific)
@pure("cos.approx{.ftz}.f32", "d = a", evidence=machine_specific)
@pure("tanh.approx.f32", "d = a", evidence=machine_specific)
def single(op: Op, a: Array) -> Array:
    return _function(op, a)(a, bool(op.ftz))


@lowers(single)
def _single(op: Op, a: Array) -> Array:
    if op.opcode in ("ex2", "rcp"):
        return getattr(approx_traced, op.opcode)(a, bool(op.ftz))
    return outlined(getattr(approx, op.opcode), numeric(a), bool(op.ftz))


@pure("div.kind{.ftz}.f32", "d = a, b", kind="approx full", evidence=machine_specific)
def divide(op: Op, a: Array, b: Array) -> Array:
    function = approx_compiled.divide if are_many(a, b) else approx.divide
    return function(a, b, op.ftz, op.kind == "full")


@lowers(divide)
def _divide(op: Op, a: Array, b: Array) -> Array:
    return approx_traced.divide(a, b, bool(op.ftz), op.kind == "full")


@pure("ex2.approx.type", "d = a", type="f16 f16x2", evidence=machine_specific)
@pure("ex2.approx.ftz.type", "d = a", type="bf16 bf16x2", requires="sm_90", evidence=machine_specific)
@pure("tanh.approx.type", "d = a", type="f16 f16x2", evidence=machine_specific)
@pure("tanh.approx.type", "d = a", type="bf16 bf16x2", requires="sm_90", evidence=machine_specific)
@lowered
def narrow(op: Op, a: Array) -> Array:
    return each_element(lambda x, type: look_up(approx.narrow_results(op.opcode, type), x), op.type, a)


@pure("rcp.approx.ftz.f64", "d = a", evidence=machine_specific)
@pure("rsqrt.approx{.ftz}.f64", "d = a", evidence=machine_specific)
def double(op: Op, a: Array) -> Array:
    if "ftz" in op.modifiers:
        return approx.upper_word(_function(op, a), a, is_root=op.opcode == "rsqrt")
    return approx.rsqrt_refined(_function(op, a), a)


@lowers(double)
def _double(op: Op, a: Array) -> Array:
    if "ftz" in op.modifiers:
        return outlined(approx.upper_word, getattr(approx, op.opcode), a, op.opcode == "rsqrt")
    return outlined(approx.rsqrt_refined, approx.rsqrt, a)
