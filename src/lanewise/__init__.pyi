"""The public names. docs/reference.md describes them."""

from . import tile as tile
from .backend.compare import assert_same_bits as assert_same_bits
from .backend.compilers.nvrtc import compile_cuda as compile_cuda
from .backend.diff.run import diff as diff
from .backend.gpu.record import record as record
from .backend.gpu.run import run_on_gpu as run_on_gpu
from .backend.programs.hooks import emulate as emulate
from .backend.triton.launch import triton_launch as triton_launch
from .lang.buffers import registers as registers, shared as shared
from .lang.dispatch import copy_variant as copy_variant
from .lang.dispatch.prove import prove_copy as prove_copy
from .lang.program import const as const
from .lang.thread.copying import copy as copy, explain_copy as explain_copy
from .lang.thread.ids import (
    assume as assume,
    cluster_rank as cluster_rank,
    cta_count as cta_count,
    cta_id as cta_id,
    lane_id as lane_id,
    thread_count as thread_count,
    thread_id as thread_id,
    warp_id as warp_id,
    warp_in_warpgroup as warp_in_warpgroup,
    warpgroup_id as warpgroup_id,
)
from .lang.thread.inline import asm as asm
from .lang.thread.kernel import kernel as kernel, unroll as unroll
from .lang.thread.matrix import (
    fragment as fragment,
    ldmatrix as ldmatrix,
    mma_sparse as mma_sparse,
    mma_sync as mma_sync,
    stmatrix as stmatrix,
)
from .lang.thread.mbarriers import mbarrier as mbarrier
from .lang.thread.printing import printf as printf
from .lang.thread.reductions import cta_max as cta_max, cta_min as cta_min, cta_reduce as cta_reduce, cta_sum as cta_sum
from .lang.thread.sparse import sparse_compress as sparse_compress, sparse_metadata as sparse_metadata
from .lang.thread.sync import (
    atomic as atomic,
    ballot as ballot,
    barrier as barrier,
    bulk_wait as bulk_wait,
    cp_async as cp_async,
    cp_async_commit as cp_async_commit,
    cp_async_wait as cp_async_wait,
    elect as elect,
    proxy_fence as proxy_fence,
    shuffle as shuffle,
    shuffle_down as shuffle_down,
    shuffle_up as shuffle_up,
    shuffle_xor as shuffle_xor,
)
from .lang.thread.warpgroups import setmaxnreg as setmaxnreg, wgmma as wgmma, wgmma_wait as wgmma_wait
from .lang.values.arithmetic import cdiv as cdiv, fma as fma, where as where
from .lang.values.dtypes import (
    bf16 as bf16,
    bool_ as bool_,
    e4m3 as e4m3,
    e5m2 as e5m2,
    f16 as f16,
    f32 as f32,
    f64 as f64,
    i8 as i8,
    i16 as i16,
    i32 as i32,
    i64 as i64,
    tf32 as tf32,
    u8 as u8,
    u16 as u16,
    u32 as u32,
    u64 as u64,
)
from .lang.values.elementary import (
    ceil as ceil,
    cos as cos,
    exp as exp,
    exp2 as exp2,
    floor as floor,
    isnan as isnan,
    log as log,
    log2 as log2,
    rsqrt as rsqrt,
    sin as sin,
    sqrt as sqrt,
    tanh as tanh,
)
from .pictures import show as show
from .ptx.kernel import Kernel as Kernel, load_ptx as load_ptx
from .ptx.launches.launch import Launch as Launch
from .ptx.launches.tensor_map import TensorMap as TensorMap
from .ptx.launches.values import Scratch as Scratch, Struct as Struct
from .sim.check.checker import check as check
from .sim.debug import debug as debug, explain_mma as explain_mma
from .sim.device.device import Device as Device
from .sim.matmul import mma as mma
from .sim.simulate import simulate as simulate
from .specs.errors import LanewiseError as LanewiseError
from .specs.layouts.layout import Layout as Layout, Swizzle as Swizzle
from .verify.launches.prove import prove_launch as prove_launch
from .verify.layouts.descriptors import prove_descriptor as prove_descriptor
from .verify.layouts.prove import prove_layout as prove_layout
from .verify.proof import Proof as Proof
from .verify.results.prove import prove_equivalent as prove_equivalent, prove_result as prove_result
