"""Layers whose results a normalisation or a pool reduces."""

import onnx

from benchmarks.models.graphs import graph_model, normal
from benchmarks.models.layers import weights


def normalised_layers() -> onnx.ModelProto:
    """One normalisation also feeds a residual sum, and the other is of a cropped image."""
    shapes = {"u": (24, 8, 3, 3), "v": (24, 24, 3, 3), "w": (24, 16, 3, 3), "out": (8, 16, 1, 1)}
    given = {name: weights(*shape) for name, shape in shapes.items()}
    given |= {"gain": normal(24), "shift": normal(16), "starts": [1, 1], "ends": [-1, 99]}
    return graph_model(
        "a = Conv(x, u) n = InstanceNormalization(a, gain, gain) "
        "b = Conv<pads = [1, 1, 1, 1]>(n, v) r = Relu(b) c = Conv<pads = [1, 1, 1, 1]>(r, v) "
        "s = Add(c, n) t = ConvTranspose<strides = [2, 2]>(s, w) e = Slice(t, starts, ends, sides) "
        "m = InstanceNormalization(e, shift, shift) y = Conv(m, out)",
        {"x": ("batch", 8, 15, 21)},
        initializers=given | {"sides": [2, 3]},
    )


def pooled_layers() -> onnx.ModelProto:
    """The mean of a depthwise layer, and the largest of each group of a GEMM's rows."""
    given = {"u": weights(24, 8, 1, 1), "v": weights(24, 1, 3, 3), "w": weights(40, 10).T}
    return graph_model(
        "a = Conv(x, u) b = Conv<group = 24>(a, v) y = GlobalAveragePool(b) "
        "c = MatMul(points, w) z = ReduceMax(c, one)",
        {"x": (2, 8, 31, 29), "points": (90, 20, 10)},
        ["y", "z"],
        given | {"one": [1]},
    )
