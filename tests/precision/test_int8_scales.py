"""Models that one scale for each tensor would ruin stay in int8, as onnxruntime runs them."""

import numpy as np
import onnx
import pytest
from support import graph_model, normal, onnxruntime_run

import nncc
from benchmarks.compiling import compiled
from benchmarks.models.layers import weights
from nncc.api import pack_weights
from nncc.precision.int8.compensation import Covariance
from nncc.precision.int8.layers import Layer
from nncc.precision.int8.ranges import Extremes, best_range
from nncc.precision.int8.units import units_of
from nncc.tools.verify import verify

SAME = "pads = [1, 1, 1, 1]"
GAINS = np.geomspace(0.05, 20, 32).astype(np.float32)


def perceptron(gains=1.0):
    given = {"w1": (weights(64, 32) / np.float32(gains)).T, "w2": weights(16, 64).T}
    return graph_model("a = MatMul(x, w1) b = Relu(a) y = MatMul(b, w2)", {"x": (8, 32)}, (), given)


def one_outlier():
    data = normal(256, 32)
    data[200, 3] = 999
    return perceptron(), data, normal(8, 32)


def features_of_mixed_scale():
    gains = np.float32([1e5, 1e3] + [1] * 30)
    return perceptron(gains), normal(256, 32) * gains, normal(8, 32) * gains


def outliers_after_a_layer_norm():
    gains = np.where(np.arange(64) % 36 == 5, 60, 1).astype(np.float32)
    text = "n = LayerNormalization(x, g) a = MatMul(n, w1) b = Relu(a) y = MatMul(b, w2)"
    given = {"g": gains, "w1": (weights(128, 64) / gains).T, "w2": weights(16, 128).T}
    return graph_model(text, {"x": (2, 16, 64)}, (), given), normal(32, 16, 64), normal(2, 16, 64)


def channels_of_unlike_range():
    text = f"""a = Conv(x, w1) b = Relu(a) c = Conv<group = 32, {SAME}>(b, w2) d = Relu(c)
        y = Conv(d, w3)"""
    each = GAINS[:, None, None, None]
    given = {"w1": weights(32, 16, 1, 1) * each, "w2": weights(32, 1, 3, 3) / each}
    model = graph_model(text, {"x": (1, 16, 12, 12)}, (), given | {"w3": weights(16, 32, 1, 1)})
    return model, normal(16, 16, 12, 12), normal(1, 16, 12, 12)


def parts_of_a_concat():
    text = f"""a = Conv(x, w1) b = Conv(x, w2) p = MaxPool<kernel_shape = [3, 3], {SAME}>(b)
        c = Concat<axis = 1>(a, p) y = Conv(c, w3)"""
    gains = np.float32([640] * 16 + [1] * 16)[:, None, None]
    given = {"w1": 640 * weights(16, 16, 1, 1), "w2": weights(16, 16, 1, 1)[::-1]}
    given["w3"] = weights(8, 32, 1, 1) / gains
    model = graph_model(text, {"x": (1, 16, 8, 8)}, (), given)
    return model, normal(32, 16, 8, 8), normal(1, 16, 8, 8)


@pytest.mark.parametrize(
    "make",
    [
        one_outlier,
        features_of_mixed_scale,
        outliers_after_a_layer_norm,
        channels_of_unlike_range,
        parts_of_a_concat,
    ],
)
def test_every_layer_stays_in_int8(make, tmp_path):
    model, data, held_out = make()
    np.savez(path := tmp_path / "data.npz", x=data)
    options = {"precision": "int8", "calibrate": path, "device": "orin-nano"}
    plan = nncc.build(model, tmp_path / "p", **options).plan
    assert not plan.raised and plan.shares == "100% int8"
    quantised = onnx.load(tmp_path / "p/reference/model.onnx")
    got, want = (onnxruntime_run(x, {"x": held_out})["y"] for x in (quantised, model))
    assert np.linalg.norm(got - want) < 0.04 * np.linalg.norm(want)
    if make in (outliers_after_a_layer_norm, parts_of_a_concat):
        verify(tmp_path / "p", "cpu").raise_for_failure()


def test_a_layer_of_few_rows_keeps_its_8_bit_weights_when_it_is_raised(tmp_path):
    """A few tokens are far larger than the rest, which no scale of a channel can follow."""
    text = "a = MatMul(x, w1) n = LayerNormalization(a, g) y = MatMul(n, w2)"
    given = {"w1": weights(128, 64).T, "g": np.ones(128, np.float32), "w2": weights(64, 128).T}
    model, data = graph_model(text, {"x": (1, 40, 64)}, (), given), normal(16, 40, 64)
    data[:, :2] *= 100
    np.savez(path := tmp_path / "data.npz", x=data)
    options = {"precision": "int8", "calibrate": path, "device": "orin-nano"}
    plan = nncc.build(model, tmp_path / "p", **options).plan
    assert [(x.name, x.to) for x in plan.raised] == [('MatMul "a"', "fp16 with int8 weights")]
    assert plan.weights_bytes < 1.3 * 2 * 128 * 64
    verify(tmp_path / "p", "cpu").raise_for_failure()
    pack_weights(model, tmp_path / "p", again := tmp_path / "again.bin", calibrate=path)
    assert again.read_bytes() == (tmp_path / "p/weights.bin").read_bytes()


@pytest.mark.parametrize(
    ("operator", "shape", "x"),
    [
        ("MatMul", (600, 24), (2000, 600)),
        ("Gemm<transB = 1>", (24, 40), (2000, 40)),
        ("Conv<group = 2, dilations = [1, 2]>", (8, 6, 3, 3), (4, 12, 30, 30)),
        ("Conv<group = 16>", (16, 1, 5), (8, 16, 300)),
    ],
)
def test_rounding_errors_of_weights_cancel_on_correlated_inputs(operator, shape, x):
    values = normal(*x)
    for axis in range(1, len(x)):
        values = values.cumsum(axis)
    levels = 30 * normal(*shape).clip(-4, 4)

    def output(w):
        model = graph_model(f"y = {operator}(x, w)", {"x": x}, (), {"w": np.float32(w)})
        return onnxruntime_run(model, {"x": values})["y"]

    [node] = graph_model(f"y = {operator}(x, w)", {"x": x}).graph.node
    (covariance := Covariance(Layer(node, levels, "w", None, False))).add(values, 4096)
    chosen = covariance.rounded(levels, np.ones(x[1]))
    better, nearest = (np.linalg.norm(output(w - levels)) for w in (chosen, np.rint(levels)))
    assert better < 0.6 * nearest


def test_layers_that_fuse_are_raised_together():
    text = f"""[expand] a = Conv(x, w1) b = Relu(a) [depthwise] c = Conv<group = 32, {SAME}>(b, w2)
        d = Relu(c) [wide] y = Conv<{SAME}>(d, w3)"""
    shapes = {"w1": (32, 16, 1, 1), "w2": (32, 1, 3, 3), "w3": (64, 32, 3, 3)}
    given = {name: weights(*shape) for name, shape in shapes.items()}
    model = graph_model(text, {"x": (1, 16, 56, 56)}, (), given)
    plan = compiled(model, precision="fp16", device="orin-nano").plan
    nodes = (node for node in model.graph.node if node.op_type == "Conv")
    layers = [Layer(node, given[node.input[1]], node.input[1], None, False) for node in nodes]
    units = [{x.node.name for x in unit} for unit in units_of(layers, model.graph, plan)]
    assert sorted(units, key=len) == [{"wide"}, {"expand", "depthwise"}]


def test_one_sample_of_a_pooled_tensor_leaves_room_for_others():
    seen, other = normal(1, 24), normal(24, seed=1)
    extremes = Extremes(seen, seen, np.ones(24), np.ones(24))
    low, high, _ = best_range(extremes, np.ones(1, bool))
    assert np.all((low < other) & (other < high))
