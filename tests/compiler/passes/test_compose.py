"""Two layers with no activation between them become one, if that needs less arithmetic."""

import numpy as np
import pytest
from support import assert_matches_onnxruntime, compiled, graph_model, normal

import nncc
from nncc.tools.verify import verify

ORIN = {"device": "orin-nano", "precision": "fp16"}
INPUTS = {"x": normal(1, 16, 8, 10)}


def layers(middle, between="Identity", size=1, scale=1, outputs=("y",)):
    text = f"s = Conv<pads = {[size // 2] * 4}>(x, w0, b)  t = {between}(s)  y = Conv(t, w1)"
    weights = {
        "w0": normal(middle, 16, size, size) * np.float32(scale / 4 / size),
        "b": normal(middle),
        "w1": normal(32, middle, 1, 1) * np.float32(scale / 8),
    }
    return graph_model(text, INPUTS, outputs, weights)


def is_one_layer(model, size=1):
    work = sum(launch.operations for launch in compiled(model, **ORIN).plan.launches)
    return work == 2 * 80 * 16 * size**2 * 32


@pytest.mark.parametrize("size", [1, 3])
def test_two_linear_layers_become_one(size, tmp_path):
    model = layers(64, size=size)
    assert is_one_layer(model, size)
    nncc.build(model, tmp_path / "p", **ORIN)
    verify(tmp_path / "p", "cpu").raise_for_failure()


@pytest.mark.parametrize(
    "model",
    [layers(8), layers(64, "Relu"), layers(64, scale=1e-3), layers(64, outputs=("y", "t"))],
    ids=["a bottleneck", "an activation", "weights too small for fp16", "a second reader"],
)
def test_layers_stay_apart(model):
    assert not is_one_layer(model)


def dense_layers(first, second):
    """The factors scale each input of the first layer, and each filter of the second."""
    weights = {"w0": normal(16, 64) * np.float32(first)[..., None], "w1": normal(64, 32) * second}
    weights = {name: np.float32(x) for name, x in weights.items()}
    return graph_model("s = MatMul(x, w0)  y = MatMul(s, w1)", {"x": (80, 16)}, ["y"], weights)


@pytest.mark.parametrize(
    ("first", "second"), [([2e-4] * 8 + [10] * 8, 2e-4), (2e-4, np.array([2e-4] * 31 + [10]))]
)
def test_layers_stay_apart_if_the_weights_of_one_input_or_filter_would_underflow(first, second):
    assert not is_one_layer(dense_layers(first, second))


def test_dead_inputs_and_filters_do_not_change_the_plan():
    fading = 10.0 ** -np.arange(32)
    assert is_one_layer(dense_layers(fading[::2] / 4, np.append(fading[:8], np.ones(24)) / 8))


def test_a_dense_layer_on_tokens_joins_the_layer_after_a_resize():
    """As in SegFormer's head."""
    text = """s = MatMul(x, w0)  t = Add(s, b)  u = Transpose<perm = [0, 2, 1]>(t)
        v = Reshape(u, shape)  large = Resize<mode = "linear">(v, , twice)  y = Conv(large, w1)"""
    weights = {"w0": normal(16, 64) / 4, "b": normal(64), "w1": normal(32, 64, 1, 1) / 8}
    weights |= {"shape": np.array([1, 64, 8, 10]), "twice": np.float32([1, 1, 2, 2])}
    model = graph_model(text, inputs := {"x": normal(1, 80, 16)}, ["y"], weights)
    assert compiled(model, **ORIN).plan.weights_bytes < 2 * 16 * 64
    assert_matches_onnxruntime(model, inputs, **ORIN)
