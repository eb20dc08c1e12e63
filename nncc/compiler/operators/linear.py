"""Matrix products."""

from nncc.compiler import context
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
    if (a.rank, b.rank) != (2, 2):
        raise ValueError(f"Gemm takes matrices, not {a} and {b}")
    y = matmul(a.transpose(1, 0) if transA else a, b.transpose(1, 0) if transB else b)
    y = y if alpha == 1 else y * alpha
    if c is None or beta == 0:
        return y
    if context.broadcast(y.shape, c.shape)[:-2]:
        raise ValueError(f"cannot add {c} to {y}")
    return y + (c if beta == 1 else c * beta)
