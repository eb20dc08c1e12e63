"""Runs of small layers, as mobile networks have them, at awkward sizes."""

import numpy as np

from benchmarks.models.graphs import graph_model, normal
from benchmarks.models.layers import weights

SAME = "pads = [1, 1, 1, 1]"


def network(text, shape, outputs, **filters):
    """Each keyword is the shape of a filter, and gives a bias too, whose name ends in `b`."""
    known = {name: weights(*size) for name, size in filters.items()}
    known |= {f"{name}b": normal(size[0], seed=1) / np.float32(4) for name, size in filters.items()}
    known["more"] = np.int64([0, 0, 0, 0, 0, 10, 0, 0])
    used = {
        name: array for name, array in known.items() if f"{name})" in text or f"{name}," in text
    }
    return graph_model(text, {"x": shape}, outputs, used)


def first_layers(shape):
    """As in BlazeFace: three channels at stride 2, a residual, and one that is pooled."""
    return network(
        "a = Conv<strides = [2, 2], pads = [1, 1, 2, 2]>(x, w1, w1b) b = Relu(a) "
        f"c = Conv<group = 20, {SAME}>(b, w2, w2b) d = Conv(c, w3, w3b) e = Add(d, b) f = Relu(e) "
        "g = Conv<group = 20, strides = [2, 2], pads = [0, 0, 0, 0]>(f, w4) h = Conv(g, w5, w5b) "
        "p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(f) q = Pad(p, more) i = Add(h, q) "
        f"y = Conv<{SAME}>(i, w6)",
        shape,
        ["y"],
        w1=(20, 3, 5, 5),
        w2=(20, 1, 3, 3),
        w3=(20, 20, 1, 1),
        w4=(20, 1, 2, 2),
        w5=(30, 20, 1, 1),
        w6=(4, 30, 3, 3),
    )


def inverted_residuals(shape):
    """As in MobileNetV3: a gate and two blocks, with a result between that is needed again."""
    return network(
        "a = Conv(x, w0) m = GlobalAveragePool(a) s = Sigmoid(m) b = Mul(a, s) "
        "c = Conv(b, w1, w1b) d = Conv(c, w2, w2b) e = HardSwish(d) "
        "f = Conv<group = 40, pads = [2, 2, 2, 2]>(e, w3, w3b) g = Sigmoid(f) h = Conv(g, w4) "
        "i = Add(h, c) j = Conv(i, w5, w5b) k = Softplus(j) "
        "l = Conv<group = 56, pads = [1, 2, 0, 2], dilations = [1, 2], strides = [2, 1]>(k, w6) "
        "n = Conv(l, w7) y = Softmax<axis = 3>(n) z = Softmax<axis = 2>(c)",
        shape,
        ["y", "z"],
        w0=(24, shape[1], 1, 1),
        w1=(11, 24, 1, 1),
        w2=(40, 11, 1, 1),
        w3=(40, 1, 5, 5),
        w4=(11, 40, 1, 1),
        w5=(56, 11, 1, 1),
        w6=(56, 1, 2, 3),
        w7=(16, 56, 1, 1),
    )


def pooled_blocks(shape):
    """As in YuNet, with a dense 3x3 layer too. The pool leaves out an odd last row or column."""
    return network(
        f"a = Conv<{SAME}>(x, w1, w1b) b = Tanh(a) c = Conv<group = 8, {SAME}>(b, w2, w2b) "
        "d = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(c) e = Conv(d, w3, w3b) "
        f"f = Conv<group = 24, {SAME}>(e, w4) g = Relu(f) h = Conv<{SAME}>(g, w5, w5b) "
        "y = Softmax<axis = 3>(h) z = Softmax<axis = 2>(c)",
        shape,
        ["y", "z"],
        w1=(8, shape[1], 3, 3),
        w2=(8, 1, 3, 3),
        w3=(24, 8, 1, 1),
        w4=(24, 1, 3, 3),
        w5=(10, 24, 3, 3),
    )


def grouped(shape):
    """Groups of eight and of six channels, four filters for each channel, and one for a group."""
    return network(
        f"a = Conv(x, w1, w1b) b = Conv<group = 3, {SAME}>(a, w2, w2b) c = Relu(b) "
        f"d = Conv<group = 4>(c, w3) e = Conv<group = 16, {SAME}>(d, w4, w4b) "
        "f = Conv<group = 2>(e, w5, w5b) y = Softmax<axis = 3>(f)",
        shape,
        ["y"],
        w1=(24, shape[1], 1, 1),
        w2=(24, 8, 3, 3),
        w3=(16, 6, 1, 1),
        w4=(64, 1, 3, 3),
        w5=(2, 32, 1, 1),
    )


def squeezed(shape):
    """As late in an EfficientNet: many channels on few pixels, and then their means."""
    return network(
        "a = Conv(x, w0) b = Conv(a, w1, w1b) c = HardSwish(b) "
        "d = Conv<group = 148, pads = [2, 2, 2, 2]>(c, w2, w2b) e = HardSwish(d) "
        "m = GlobalAveragePool(e) s = Sigmoid(m) f = Mul(e, s) g = Conv(f, w3) y = Add(g, a)",
        shape,
        ["y"],
        w0=(24, shape[1], 1, 1),
        w1=(148, 24, 1, 1),
        w2=(148, 1, 5, 5),
        w3=(24, 148, 1, 1),
    )


def focused(shape):
    """As in YOLOX, the first layer reads four slices of the image, joined along the channels."""
    corners = {f"corner{n}": np.int64(divmod(n, 2)) for n in range(4)}
    slices = "".join(f"p{n} = Slice(x, corner{n}, ends, axes, steps) " for n in range(4))
    known = {"ends": np.int64(shape[2:]), "axes": np.int64([2, 3]), "steps": np.int64([2, 2])}
    known |= {"w1": weights(16, 4 * shape[1], 3, 3), "w2": weights(16, 1, 3, 3)}
    return graph_model(
        f"{slices} a = Concat<axis = 1>(p0, p1, p2, p3) b = Conv<{SAME}>(a, w1) c = Relu(b) "
        f"d = Conv<group = 16, strides = [2, 2], {SAME}>(c, w2) y = Softmax<axis = 3>(d)",
        {"x": shape},
        ["y"],
        known | corners,
    )


def one_row(shape):
    """Two causal blocks of a network for sound, with more channels than a block has warps for."""
    return network(
        "a = Conv(x, w1, w1b) b = Conv<group = 296, pads = [6, 0]>(a, w2, w2b) c = Conv(b, w3) "
        "d = Relu(c) e = Conv<group = 16, pads = [4, 0], dilations = [2]>(d, w4) f = Conv(e, w5) "
        "g = Add(f, d) y = Softmax<axis = 2>(g)",
        shape,
        ["y"],
        w1=(296, shape[1], 1),
        w2=(296, 1, 7),
        w3=(16, 296, 1),
        w4=(16, 1, 3),
        w5=(16, 16, 1),
    )
