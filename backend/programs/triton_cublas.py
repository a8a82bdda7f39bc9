"""Triton's wrapper of cuBLAS, which its tests take as a reference. The real one would be given simulated pointers."""

from __future__ import annotations

from typing import Any

from triton._C.libtriton import nvidia


class CublasLt:
    """Computes with torch's operators, and so without a card's bits. `b` is N × K."""

    def __init__(self, workspace: object) -> None:
        pass

    def matmul(self, a: Any, b: Any, c: Any) -> None:
        c.copy_(a.float() @ b.float().T)

    def gemm(self, a: Any, b: Any, c: Any, d: Any, alpha: float, beta: float) -> None:
        d.copy_(c.float().addmm(a.float(), b.float().T, alpha=alpha, beta=beta))


def install() -> None:
    nvidia.cublas.CublasLt = CublasLt
