"""Matrix products."""

from nncc.compiler.functions import matmul
from nncc.compiler.registry import op
from nncc.compiler.tensor import Tensor


@op
def MatMul(a: Tensor, b: Tensor) -> Tensor:
    return matmul(a, b)


@op
def Gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 1,
) -> Tensor:
    if b.rank != 2:
        raise ValueError(f"Gemm multiplies by a matrix, not by {b}")
    if transA and a.rank > 1:
        a = a.transpose(*range(a.rank - 2), a.rank - 1, a.rank - 2)
    y = matmul(a, b.transpose(1, 0) if transB else b)
    y = y if alpha == 1 else y * alpha
    if c is None or beta == 0:
        return y
    if c.rank > y.rank or any(
        m == 1 != n for m, n in zip(y.shape[::-1], c.shape[::-1], strict=False)
    ):
        raise ValueError(f"cannot add {c} to {y}")
    return y + (c if beta == 1 else c * beta)
