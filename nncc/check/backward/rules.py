"""Evaluates a node again on variables, by the first method that suits its operator."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from onnx import NodeProto, helper

from nncc.check.backward import quantised
from nncc.check.backward.formulas import FORMULAS
from nncc.check.backward.functions import smooth
from nncc.check.backward.numeric import of_equal_size, probed
from nncc.check.backward.variable import (
    Variable,
    derived,
    has_gradient,
    moved,
    plain,
    recorded,
    variables,
)
from nncc.check.reference.nodes import Operation
from nncc.check.reference.registry import OPERATORS, Array, filled

_STEPPED = """Floor Ceil Round Sign Hardmax Binarizer EyeLike ConstantOfShape RandomNormalLike"""
_RESHAPING = "Reshape", "Flatten", "Squeeze", "Unsqueeze"
_MOVING = """Identity Transpose Slice Split Concat Expand Tile Pad Gather GatherElements
    GatherND Compress DepthToSpace SpaceToDepth Trilu ReverseSequence CenterCropPad Crop
    MaxUnpool TensorScatter ArrayFeatureExtractor SequenceConstruct SequenceInsert SequenceErase
    SequenceAt SplitToSequence ConcatFromSequence Optional OptionalGetElement"""
_SMOOTH = """Sin Cos Tan Sinh Cosh Asin Acos Atan Asinh Acosh Atanh Erf Expm1 Log1p Softplus
    Softsign Mish Celu Swish"""


def has_slope(operation: Operation) -> bool:
    return bool(operation.plugin) or operation.node.op_type not in _STEPPED.split()


def passes_quantised(operation: Operation, first: Array) -> bool:
    """Whether the gradient goes back to quantised operands. `first` is the node's first result."""
    name = "" if operation.plugin else operation.node.op_type
    moves = name in (*_RESHAPING, *_MOVING.split(), *quantised.LIMITING)
    return name == "DequantizeLinear" or (moves and is_integer(first))


def is_integer(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.dtype.kind in "iu"


def retraced(operation: Operation, operands: Sequence[Any], results: Sequence[Any]) -> Any:
    """`results` are what the node gave. As in a kernel, some gradients are computed from them."""
    name = "" if operation.plugin else operation.node.op_type
    if name in quantised.LIMITING and is_integer(results[0]):
        return sum(quantised.limited(x, results[0]) for x in variables(operands))
    if name in _RESHAPING:
        return operands[0].reshape(results[0].shape)
    if name in _MOVING.split():
        return moved(lambda *arrays: operation(arrays), *operands)
    if name in _SMOOTH.split():
        return smooth(lambda x: operation([x])[0], operands[0])
    if name in _FROM_RESULTS:
        return _FROM_RESULTS[name](operation, operands, results)
    if name in ("RoiAlign", "MaxRoiPool"):  # whose boxes get no gradient
        operands = [operands[0], *plain(operands[1:])]
    function = (
        operation.plugin or FORMULAS.get(name) or OPERATORS.get((operation.node.domain, name))
    )
    with suppress(TypeError, AttributeError):  # it does what variables cannot follow
        if function:
            return operation.by(function, operands)
    return _by_probing(operation, operands, results)


def _by_probing(operation: Operation, operands: Sequence[Any], results: Sequence[Any]) -> Any:
    exact = [x.astype(np.float64) if has_gradient(x) else x for x in plain(operands)]
    method = of_equal_size if any(x.tape.rough for x in variables(operands)) else probed

    def pull(gradients: Sequence[Array]) -> list[Array]:
        def flat(arrays: Sequence[Array]) -> Array:
            pairs = zip(arrays, gradients, strict=False)
            return np.concatenate([np.ravel(x) for x, gradient in pairs if gradient is not None])

        def varied(n: int, x: Array) -> Array:
            return flat(operation([*exact[:n], x, *exact[n + 1 :]])).astype(np.float64)

        return [
            method(partial(varied, n), plain(x), flat(gradients)) if variables(x) else None
            for n, x in enumerate(operands)
        ]

    return recorded(operands, list(results), pull)


def _softmax(x: Any, y: Array, axes: tuple[int, ...], logarithm: bool = False) -> Any:
    def pull(operands: Sequence[Array]) -> list[Array]:
        g, shares = operands  # which, once rounded, no longer add up to one
        terms = g if logarithm else g * shares
        return [terms - shares * terms.sum(axes, keepdims=True)]

    return derived([x], y, lambda g: x.tape.rounded(pull, [g, np.exp(y) if logarithm else y], 1))


def _along_rows(operation: Operation, operands: Sequence[Any], results: Sequence[Any]) -> Any:
    (x,), flattens = operands, operation.version < 13
    first = operation.settings.get("axis", 1 if flattens else -1) % x.ndim
    axes = tuple(range(first, x.ndim if flattens else first + 1))
    return _softmax(x, results[0], axes, operation.node.op_type == "LogSoftmax")


def _cross_entropy(operation: Operation, operands: Sequence[Any], _: Any) -> Any:
    x, *rest = operands
    values = OPERATORS["", "LogSoftmax"](plain(x), version=13, axis=1)
    logarithms = _softmax(x, values, (1,), logarithm=True)
    return operation.by(OPERATORS["", "NegativeLogLikelihoodLoss"], [logarithms, *rest]), logarithms


def _saturating(operation: Operation, operands: Sequence[Any], results: Sequence[Any]) -> Any:
    (x,), (y,) = operands, results
    top = 1 if operation.node.op_type == "Tanh" else y
    return derived([x], y, lambda g: [g * x.tape.add(np.asarray(top, y.dtype), -y * y)])


def _top_k(operation: Operation, operands: Sequence[Any], results: Sequence[Any]) -> Any:
    return np.take_along_axis(operands[0], results[1], operation.settings.get("axis", -1))


def _attention(operation: Operation, operands: Sequence[Any], _: Any) -> Any:
    """The operator itself gives the probabilities, and with them all that masks do."""
    *given, mask, past_keys, past_values = filled(operands[:6], 6)
    settings, stage = operation.settings, "qk_matmul_output_mode"
    counts = [settings.get(f"{kind}_num_heads") for kind in ("q", "kv", "kv")]
    q, k, v = (
        x if x.ndim == 4 else x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2)
        for x, heads in zip(given, counts, strict=True)
    )
    if past_keys is not None:
        k, v = np.concatenate([past_keys, k], 2), np.concatenate([past_values, v], 2)
    keys, values = (np.repeat(x, q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = [q @ keys.swapaxes(2, 3) * settings.get("scale", q.shape[3] ** -0.5)]
    cap = settings.get("softcap")
    scores.append(cap * np.tanh(scores[0] / cap) if cap else scores[0])
    scores.append(scores[1])
    if isinstance(mask, Variable):
        widths = [*[(0, 0)] * (mask.ndim - 1), (0, k.shape[2] - mask.shape[-1])]
        scores[2] = scores[1] + np.pad(mask, widths)
    node = NodeProto(op_type="Attention", output=["y", "keys", "values", "probabilities"])
    attributes = {**operation.attributes, stage: helper.make_attribute(stage, 3)}
    probabilities = replace(operation, node=node, attributes=attributes)(plain(operands))[3]
    scores.append(_softmax(scores[2], probabilities, (3,)))
    y = scores[3] @ values
    y = y if given[0].ndim == 4 else y.swapaxes(1, 2).reshape(*given[0].shape[:2], -1)
    return y, k, v, scores[settings.get(stage, 0)]


_FROM_RESULTS: dict[str, Callable[[Operation, Sequence[Any], Sequence[Any]], Any]] = {
    "Softmax": _along_rows,
    "LogSoftmax": _along_rows,
    "SoftmaxCrossEntropyLoss": _cross_entropy,
    "Sigmoid": _saturating,
    "Tanh": _saturating,
    "TopK": _top_k,
    "QuantizeLinear": quantised.quantize,
    "Attention": _attention,
}
