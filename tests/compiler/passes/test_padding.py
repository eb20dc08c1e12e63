"""Inner tensors with odd channels are padded to 16 bytes, and no result can tell."""

import numpy as np
import pytest
from support import (
    assert_matches_onnxruntime,
    compiled,
    graph_model,
    normal,
)

import nncc
from nncc.backends.session import Session
from nncc.project.files import write_project
from nncc.tools.verify import verify

ORIN = {"device": "orin-nano", "precision": "fp16"}
INPUTS = {"x": normal(1, 8, 10, 12)}
SAME = "<pads = [1, 1, 1, 1]>"


def model_of(text, inputs=INPUTS, **shapes):
    weights = {
        name: normal(*shape, seed=n) / np.float32(np.prod(shape[1:]) ** 0.5)
        for n, (name, shape) in enumerate(shapes.items())
    }
    return graph_model(text, inputs, ["y"], weights)


def two_layers(activation="Relu", channels=43):
    text = f"s = Conv(x, w0, b)  t = {activation}(s)  y = Conv{SAME}(t, w1)"
    return model_of(text, w0=(channels, 8, 1, 1), b=(channels,), w1=(16, channels, 3, 3))


def pitch_of(name, plan):
    """The elements from one pixel or row of the named tensor to the next."""
    [view] = (x for launch in plan.launches for x in launch.results if x.name == name)
    return min(
        stride for stride, n in zip(view.strides, view.shape, strict=True) if 1 not in (stride, n)
    )


@pytest.mark.parametrize(("precision", "pitch"), [("fp16", 48), ("tf32", 44), ("int8", 48)])
def test_a_layer_of_odd_channels_copies_whole_vectors(precision, pitch, tmp_path):
    options = ORIN | {"precision": precision}
    if precision == "int8":
        np.savez(data := tmp_path / "data.npz", **INPUTS)
        options |= {"calibrate": data}
    plan = nncc.build(two_layers(), tmp_path / "p", **options).plan
    [view] = plan.launches[0].results
    assert (view.shape[1], pitch_of(view.name, plan)) == (43, pitch)
    assert f"Source{{{view.buffer}" in (tmp_path / "p/src/kernels.cuh").read_text()
    verify(tmp_path / "p", "cpu").raise_for_failure()


def test_a_few_channels_are_left_as_they_are():
    assert pitch_of("t", compiled(two_layers(channels=3), **ORIN).plan) == 3


@pytest.mark.parametrize("activation", ["Sigmoid", "Relu"])
def test_the_padding_spreads_no_infinity(activation, tmp_path):
    """A channel that was computed, and not set to zero, would make a NaN of each infinity."""
    x = INPUTS["x"].copy()
    x[0, 0, 2, 3], x[0, 1, 7, 8] = np.inf, np.nan
    weights = {"w0": np.abs(normal(43, 8, 1, 1)), "w1": np.abs(normal(16, 43, 1, 1))}
    text = f"s = Conv(x, w0)  t = {activation}(s)  y = Conv(t, w1)"
    model = graph_model(text, INPUTS, ["y"], weights)
    found = compiled(model, device="orin-nano", precision="fp32")
    assert pitch_of("t", found.plan) == 44
    write_project(found, tmp_path)
    with Session(tmp_path, "cpu", runs=1) as session:
        got = session.run({"x": x})["y"]
    s = np.einsum("nchw,fc->nfhw", x, weights["w0"][..., 0, 0])
    t = np.maximum(s, 0) if activation == "Relu" else 1 / (1 + np.exp(-s))
    np.testing.assert_allclose(got, np.einsum("nchw,fc->nfhw", t, weights["w1"][..., 0, 0]), 1e-4)


def test_a_concat_is_padded_by_its_last_part():
    text = f"""a = Conv(x, w0)  s = Conv{SAME}(x, w1)  b = Tanh(s)
        joined = Concat<axis = 1>(a, b)  y = Conv{SAME}(joined, w2)"""
    model = model_of(text, w0=(32, 8, 1, 1), w1=(10, 8, 3, 3), w2=(16, 42, 3, 3))
    assert pitch_of("b", compiled(model, **ORIN).plan) == 48
    assert_matches_onnxruntime(model, INPUTS, **ORIN)


def test_the_padding_passes_through_a_depthwise_layer_and_a_residual():
    text = """s = Conv(x, w0)  t = Relu(s)  u = Conv<group = 30, pads = [1, 1, 1, 1]>(t, w1)
        v = Add(u, t)  y = Conv<pads = [1, 1, 1, 1]>(v, w2)"""
    model = model_of(text, w0=(30, 8, 1, 1), w1=(30, 1, 3, 3), w2=(16, 30, 3, 3))
    assert [x.shape[1] for x in compiled(model, **ORIN).program.unpadded] == [32, 32]
    assert_matches_onnxruntime(model, INPUTS, **ORIN)


def test_a_matmul_of_odd_depth_with_a_range_of_rows(unchained):
    text = "s = MatMul(x, w0)  t = Tanh(s)  y = MatMul(t, w1)"
    model = model_of(text, {"x": ("n", 16)}, w0=(16, 171), w1=(171, 200))
    options = ORIN | {"dims": {"n": "1..400"}}
    assert pitch_of("t", compiled(model, **options).plan) == 176
    assert_matches_onnxruntime(model, {"x": normal(37, 16)}, **options)
