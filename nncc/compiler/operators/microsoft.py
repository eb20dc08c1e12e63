"""The fused and quantised operators that onnxruntime's tools leave in models."""

from collections.abc import Callable, Sequence
from typing import Any

from nncc.compiler.functions import concat, matmul, sigmoid
from nncc.compiler.numerics import FLOAT32
from nncc.compiler.operators import activations
from nncc.compiler.operators.convolution import Conv
from nncc.compiler.operators.linear import Gemm
from nncc.compiler.operators.normalisation import LayerNormalization
from nncc.compiler.operators.pooling import AveragePool, GlobalAveragePool
from nncc.compiler.operators.quantisation import DequantizeLinear, QuantizeLinear, centred, saturate
from nncc.compiler.operators.recurrent import activation as named
from nncc.compiler.operators.reductions import Softmax
from nncc.compiler.registry import op
from nncc.compiler.scalar import Value
from nncc.compiler.tensor import Tensor, elementwise

MICROSOFT = "com.microsoft"


def _activate(x: Tensor, name: str, parameters: Sequence[float]) -> Tensor:
    return elementwise(named(name, *[iter(parameters)] * 2), x) if name else x


@op(domain=MICROSOFT)
def FusedConv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **window: Any,
) -> Tensor:
    y = Conv(x, w, bias, **window)
    return _activate(y if residual is None else y + residual, activation, activation_params)


@op(domain=MICROSOFT)
def FusedGemm(
    a: Tensor, b: Tensor, c: Tensor | None = None, *, activation: str = "", **settings: Any
) -> Tensor:
    names = [name for name in ("activation_alpha", "activation_beta") if name in settings]
    parameters = [settings.pop(name) for name in names]
    return _activate(Gemm(a, b, c, **settings), activation, parameters)


@op(domain=MICROSOFT)
def FusedMatMul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def arranged(x: Tensor, swap: int, rows_first: int) -> Tensor:
        if rows_first:
            x = x.transpose(*range(1, x.rank - 1), 0, x.rank - 1)
        return x.transpose(*range(x.rank - 2), x.rank - 1, x.rank - 2) if swap and x.rank > 1 else x

    return matmul(arranged(a, transA, transBatchA), arranged(b, transB, transBatchB)) * alpha


@op("BiasGelu", domain=MICROSOFT)
@op(domain=MICROSOFT)
def Gelu(x: Value, bias: Value | None = None) -> Value:
    return activations.Gelu(x if bias is None else x + bias)


@op(domain=MICROSOFT)
def FastGelu(x: Value, bias: Value | None = None) -> Value:
    return activations.Gelu(x if bias is None else x + bias, approximate="tanh")


@op(domain=MICROSOFT)
def QuickGelu(x: Value, *, alpha: float = 1.702) -> Value:
    return activations.Swish(x, alpha=alpha)


@op(domain=MICROSOFT)
def SkipLayerNormalization(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Tensor]:
    total = x + skip if bias is None else x + skip + bias
    return [*LayerNormalization(total, scale, shift, epsilon=epsilon), total]


def _define_unary(name: str, function: Callable[..., Tensor]) -> None:
    @op(f"QLinear{name}", domain=MICROSOFT)
    def _(
        x: Tensor,
        scale: Tensor,
        zero: Tensor | None = None,
        y_scale: Tensor | None = None,
        y_zero: Tensor | None = None,
        *,
        channels_last: int = 0,
        **settings: Any,
    ) -> Tensor:
        y = DequantizeLinear(x, scale, zero)
        if channels_last:
            y = y.transpose(0, y.rank - 1, *range(1, y.rank - 1))
        y = saturate(function(y, **settings) / y_scale, y_zero, x.dtype)
        return y.transpose(0, *range(2, y.rank), 1) if channels_last else y


def _define_binary(name: str, operator: str) -> None:
    @op(f"QLinear{name}", domain=MICROSOFT)
    def _(*inputs: Tensor) -> Tensor:
        y = DequantizeLinear(*inputs[:3])
        y = y.operate(operator, y, DequantizeLinear(*inputs[3:6]))
        return saturate(y / inputs[6], inputs[7] if inputs[7:] else None, inputs[0].dtype)


_define_unary("Sigmoid", sigmoid)
_define_unary("LeakyRelu", lambda x, alpha=0.01: _activate(x, "LeakyRelu", [alpha]))
_define_unary("AveragePool", AveragePool)
_define_unary("GlobalAveragePool", GlobalAveragePool)
_define_unary("Softmax", lambda x, opset, axis=-1: Softmax(x, axis=axis, version=opset))
_define_binary("Add", "add")
_define_binary("Mul", "multiply")


@op(domain=MICROSOFT)
def QLinearConcat(scale: Tensor, zero: Tensor, *triples: Tensor, axis: int) -> Tensor:
    parts = [DequantizeLinear(*triples[n : n + 3]) for n in range(0, len(triples), 3)]
    return concat([QuantizeLinear(part, scale, zero) for part in parts], axis)


@op(domain=MICROSOFT)
def QGemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    c: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a, b = a.transpose(1, 0) if transA else a, b.transpose(1, 0) if transB else b
    sums = Gemm(centred(a, a_zero), centred(b, b_zero), c).cast(FLOAT32)
    scale = alpha * a_scale * b_scale
    return sums * scale if y_scale is None else saturate(sums * (scale / y_scale), y_zero)
