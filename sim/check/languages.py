"""Advice in the words of the language that a kernel was written in."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from lanewise.ptx.kernel import Kernel


@dataclass(frozen=True)
class Language:
    """The defaults serve CUDA and PTX."""

    barrier: str = "a barrier (__syncthreads, bar.sync)"
    warp_barrier: str = "a warp barrier (__syncwarp, bar.warp.sync)"
    cluster_barrier: str = "a cluster barrier"
    release: str = "put a fence (__threadfence) before it, or make it a release"
    acquire: str = "put a fence (__threadfence) after it, or make it an acquire"
    proxy_fence: str = "fence.proxy.async"
    coherent_load: str = "load it plainly: without __ldg, and not through a const __restrict__ pointer"
    grid_wait: str = "cudaGridDependencySynchronize (griddepcontrol.wait)"
    # By queue: how its operations are committed, if that is a step of its own, and how they are waited for.
    commits: dict[str, str] = field(
        default_factory=lambda: {
            "cp.async": "cp.async.commit_group",
            "wgmma": "wgmma.commit_group",
            "bulk": "cp.async.bulk.commit_group",
        }
    )
    waits: dict[str, str] = field(
        default_factory=lambda: {
            "cp.async": "cp.async.wait_group",
            "wgmma": "wgmma.wait_group",
            "bulk read": "cp.async.bulk.wait_group.read",
            "bulk": "cp.async.bulk.wait_group",
        }
    )
    is_automatic: bool = False  # the compiler lays out shared memory, and issues and awaits the asynchronous operations

    def unless_automatic(self, fix: str) -> str:
        return BY_THE_COMPILER if self.is_automatic else fix


CUDA = Language()
TRITON = replace(
    CUDA,
    barrier="a barrier (tl.debug_barrier)",
    warp_barrier="a barrier (tl.debug_barrier)",
    release='give it sem="release"',
    acquire='make it an atomic with sem="acquire"',
    grid_wait="tl.extra.cuda.gdc_wait",
    is_automatic=True,
)
GLUON = replace(
    TRITON,
    barrier="a barrier (gl.thread_barrier)",
    warp_barrier="a barrier (gl.thread_barrier)",
    proxy_fence="fence_async_shared",
    commits={"cp.async": "async_copy.commit_group"},
    waits={"cp.async": "async_copy.wait_group", "wgmma": "warpgroup_mma_wait"}
    | dict.fromkeys(("bulk read", "bulk"), "tma.store_wait"),
    is_automatic=False,
)
LANEWISE = replace(
    CUDA,
    barrier="a barrier (lw.barrier)",
    warp_barrier='a warp barrier (lw.barrier("warp"))',
    release='give it order="release"',
    acquire='make it an atomic with order="acquire"',
    cluster_barrier='a cluster barrier (lw.barrier("cluster"))',
    proxy_fence="lw.proxy_fence",
    commits={"cp.async": "lw.cp_async_commit"},
    waits={"cp.async": "lw.cp_async_wait", "wgmma": "lw.wgmma_wait"}
    | dict.fromkeys(("bulk read", "bulk"), "lw.bulk_wait"),
)

BY_THE_COMPILER = (
    "Triton's compiler arranges this, so the fault is its own; num_stages=1, other block sizes, or "
    "tl.debug_barrier between the lines may avoid it"
)


def language_of(kernel: Kernel) -> Language:
    if not (kernel.main_file or "").endswith(".py") or "NVIDIA NVVM Compiler" in kernel.ptx[:200]:
        return CUDA
    if "LLVM NVPTX" not in kernel.ptx[:200]:
        return LANEWISE
    return GLUON if "gluon" in kernel.decorator else TRITON
