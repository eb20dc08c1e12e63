"""Small models in which a 1x1 or dense layer can join the launch before it."""

from benchmarks.models.graphs import graph_model, normal
from benchmarks.models.layers import weights

SAME = "pads = [1, 1, 1, 1]"
POOL = "MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 0, 0]>"


def _layers(text, shape, outputs=(), **filters):
    """Each filter `w` has a bias `w_bias`. Erf brings the channels last, as a layer would."""
    known = {name: weights(*sizes) for name, sizes in filters.items()}
    known |= {f"{name}_bias": normal(sizes[0], seed=1) for name, sizes in filters.items()}
    used = {name: array for name, array in known.items() if name in text}
    return graph_model(
        f"a = Erf(x) shown = Neg(a) {text}", {"x": shape}, ["shown", "y", *outputs], used
    )


def strided(batch=2, height=37, width=30, last=19):
    """A strided 3x3 layer, and a classifier for each of its pixels."""
    text = f"b = Conv<{SAME}, strides = [2, 2]>(a, u, u_bias) s = Sigmoid(b) c = Mul(b, s) "
    text += "y = Conv(c, v, v_bias)"
    return _layers(text, (batch, 16, height, width), u=(48, 16, 3, 3), v=(last, 48, 1, 1))


def bottleneck(batch=1, height=21, width=19):
    """The 3x3 layer's result has another reader, and the 1x1 layer has a residual."""
    text = f"b = Conv<{SAME}>(a, u, u_bias) c = Relu(b) other = Conv<{SAME}>(c, w) "
    text += "d = Conv(c, v, v_bias) e = Add(d, a) y = Relu(e)"
    filters = {"u": (32, 80, 3, 3), "v": (80, 32, 1, 1), "w": (8, 32, 3, 3)}
    return _layers(text, (batch, 80, height, width), ["other"], **filters)


def partial_stage(batch=1, height=18, width=23, order="a, d, c"):
    """As in a CSP block, the 1x1 layer reads a Concat, of which the last 3x3 layer is one part."""
    text = f"b = Conv<{SAME}>(a, u, u_bias) c = Relu(b) e = Conv<{SAME}>(c, w, w_bias) "
    text += (
        f"d = Add(e, c) joined = Concat<axis = 1>({order}) f = Conv(joined, v, v_bias) y = Tanh(f)"
    )
    filters = {"u": (16, 48, 3, 3), "w": (16, 16, 3, 3), "v": (40, 80, 1, 1)}
    return _layers(text, (batch, 48, height, width), **filters)


def fire(batch=1, height=27, width=22, pooled=False):
    """SqueezeNet's: a 1x1 and a 3x3 layer of one input, their Concat, and a 1x1 layer."""
    text = f"b = Conv(a, u, u_bias) c = Relu(b) d = Conv<{SAME}>(a, w, w_bias) e = Relu(d) "
    text += f"wide = Concat<axis = 1>(c, e) read = {POOL if pooled else 'Identity'}(wide) "
    text += "f = Conv(read, v, v_bias) y = Relu(f)"
    filters = {"u": (48, 16, 1, 1), "w": (64, 16, 3, 3), "v": (24, 112, 1, 1)}
    return _layers(text, (batch, 16, height, width), **filters)


def stem(batch=1, height=45, width=38):
    """A first layer, a max pool and a 1x1 layer."""
    text = f"b = Conv<strides = [2, 2]>(x, u, u_bias) c = Relu(b) d = {POOL}(c) y = Conv(d, v)"
    return _layers(text, (batch, 3, height, width), u=(32, 3, 3, 3), v=(10, 32, 1, 1))


def perceptron(rows=301, width=40, hidden=208):
    """A transformer's MLP, with its LayerNorm and its residual."""
    shapes = {"w": (24, width), "u": (width, hidden), "v": (hidden, width)}
    known = {name: weights(*shape[::-1]).T for name, shape in shapes.items()}
    known |= {"gain": normal(width), "bias": normal(hidden, seed=1)}
    return graph_model(
        "a = MatMul(x, w) n = LayerNormalization(a, gain) b = MatMul(n, u) c = Add(b, bias) "
        "d = Gelu(c) e = MatMul(d, v) y = Add(e, a)",
        {"x": (rows, 24)},
        initializers=known,
    )
