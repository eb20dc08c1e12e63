"""What stays float in fp16, by itself or on request."""

import numpy as np
import pytest
from support import assert_close, compile_and_run, compiled, graph_model, normal, onnxruntime_run

from nncc.base.options import Raised
from nncc.errors import NnccError

F, H = np.float32, np.float16
VARIANCE = """m = ReduceMean(c, last)  p = Mul(c, c)  q = ReduceMean(p, last)  r = Mul(m, m)
    v = Sub(q, r)  s = Sqrt(v)  d = Sub(c, m)  n = Div(d, s)"""


def reduced(model, **options):
    """The tensors that are stored in 16 bits, and the nodes that multiply in them."""
    plan = compiled(model, precision="fp16", **options).plan
    halves = {buffer.identifier for buffer in plan.buffers if buffer.dtype == "float16"}
    views = {x.name for launch in plan.launches for x in launch.results if x.buffer in halves}
    return views, {x.node.split('"')[1] for launch in plan.launches for x in launch.roundings}


def layers(tail="y = MatMul(c, w)", **weights):
    text = f"a = MatMul(x, w)  b = MatMul(a, w)  c = MatMul(b, w)  {tail}"
    return graph_model(text, {"x": (512, 64)}, (), {"w": normal(64, 64) / 8} | weights)


def test_plain_layers_are_all_reduced():
    assert reduced(layers()) == ({*"abc"}, {*"abcy"})


@pytest.mark.parametrize(
    ("keep", "tensors", "nodes"),
    [(["y"], "ab", "abc"), (["b"], "", "ay"), (["[cy]"], "a", "ab"), (["*"], "", "")],
)
def test_a_name_keeps_its_node_and_its_tensors_readers(keep, tensors, nodes):
    assert reduced(layers(), keep_fp32=keep) == ({*tensors}, {*nodes})


def test_a_name_that_matches_nothing_is_refused():
    with pytest.raises(NnccError, match='--keep-fp32: the model has no node or tensor "conv\\*"'):
        compiled(layers(), keep_fp32=["conv*"])


def test_a_kept_tensor_of_a_float16_model_is_float():
    weights = {"up": np.eye(64, dtype=H) * 1024, "down": np.eye(64, dtype=H) / -1024}
    text = "m = MatMul(x, up)  a = Neg(m)  y = MatMul(a, down)"  # or the layers would become one
    model = graph_model(text, {"x": (H, (64, 64))}, (), weights)
    x = normal(64, 64, dtype=H) * 1000
    assert_close(compile_and_run(model, {"x": x}, keep_fp32=["a"])["y"], x)
    assert not np.isfinite(compile_and_run(model, {"x": x})["y"]).all()


@pytest.mark.parametrize(
    ("tail", "floats", "exact"),
    [
        ("t = Transpose(c)  d = Add(t, t)  y = Sin(d)", "c", ""),
        ("t = Transpose(c)  i = Cast<to = 7>(t)  y = Gather(thin, i)", "ci", ""),
        ("t = MatMul(c, thin)  u = MatMul(t, turn)  y = Cos(u)", "tu", "u"),
        ("p = Mul(c, c)  m = MatMul(p, w)  y = Log(m)", "pm", "m"),
        ("p = Mul(c, c)  y = MatMul(p, w)", "p", "y"),
        ("n = LayerNormalization(c, gain)  y = MatMul(n, w)", "", ""),
        (f"{VARIANCE}  y = MatMul(n, w)", "", ""),
        ("s = ReduceL1(c, last)  n = Div(c, s)  y = MatMul(n, w)", "", ""),
        ("n = Softsign(c)  y = MatMul(n, w)", "", ""),
        ("n = Softmax(c)  y = MatMul(n, w)", "", ""),
        ("s = Sigmoid(c)  n = Mul(s, c)  y = MatMul(n, w)", "", ""),
    ],
    ids=[
        "angle",
        "index",
        "transform",
        "spectrum",
        "square",
        "variance",
        "moments",
        "norm",
        "softsign",
        "softmax",
        "swish",
    ],
)
def test_what_a_value_feeds_decides(tail, floats, exact):
    weights = {"thin": normal(64, 4), "turn": normal(4, 512), "gain": normal(64), "last": [-1]}
    model = layers(tail, **weights)
    tensors, nodes = reduced(model)
    plan = compiled(model, precision="fp16").plan
    stored = {x.name for launch in plan.launches for x in launch.results} - {"y"}
    products = {node.output[0] for node in model.graph.node if node.op_type == "MatMul"}
    assert (tensors, nodes) == (stored - {*floats}, products - {*exact})
    assert [x.name for x in plan.raised] == [f'MatMul "{name}"' for name in exact]
    assert all(x.to == "fp32" and x.reason.startswith("fp16 has too") for x in plan.raised)


def test_the_shares_of_the_arithmetic_and_the_reasons_are_in_the_plan():
    plan = compiled(layers(), precision="fp16", keep_fp32=["y"]).plan
    assert plan.shares == "75% fp16, 25% fp32" and plan.arithmetic[1].operations == 2 * 512 * 64**2
    assert plan.raised == (Raised('MatMul "y"', "fp32", "of --keep-fp32"),)


def test_small_layers_store_their_weights_in_fp16():
    weights = {"u": normal(400, 120) / 20, "v": normal(120, 84) / 11}
    model = graph_model(
        "a = MatMul(x, u)  b = Tanh(a)  y = MatMul(b, v)", {"x": (1, 400)}, (), weights
    )
    plan = compiled(model, precision="fp16", device="orin-nano").plan
    assert plan.weights_bytes < 0.55 * sum(x.nbytes for x in weights.values())
    assert close_to_onnxruntime(model, {"x": normal(1, 400)}, 2e-3, precision="fp16")


def close_to_onnxruntime(model, inputs, bound, **options):
    [got], [want] = (
        compile_and_run(model, inputs, **options).values(),
        onnxruntime_run(model, inputs).values(),
    )
    return np.abs(got.astype(float) - want).max() < bound * np.abs(want).max()


def test_a_flow_keeps_its_fractions_across_a_wide_image():
    text = """f = Conv<pads = [1, 1, 1, 1]>(x, w)  p = Add(f, pixels)
        t = Transpose<perm = [0, 2, 3, 1]>(p)  s = Mul(t, scale)  g = Sub(s, one)
        y = GridSample<align_corners = 1>(x, g)"""
    weights = {"w": normal(2, 3, 3, 3) / 9, "scale": F([2 / 1919, 2 / 3]), "one": F(1)}
    weights["pixels"] = np.indices((4, 1920), F)[None, ::-1]
    inputs = {"x": normal(1, 3, 4, 1920)}
    assert close_to_onnxruntime(
        graph_model(text, inputs, (), weights), inputs, 1e-2, precision="fp16"
    )


def test_a_power_spectrum_keeps_its_range():
    text = """re = MatMul(x, u)  im = MatMul(x, v)  a = Mul(re, re)  b = Mul(im, im)  p = Add(a, b)
        m = MatMul(p, bank)  y = Log(m)"""
    weights = {"u": normal(256, 96), "v": normal(256, 96, seed=1), "bank": abs(normal(96, 32))}
    inputs = {"x": normal(30, 256) * 3000}
    assert close_to_onnxruntime(
        graph_model(text, inputs, (), weights), inputs, 1e-3, precision="fp16"
    )


@pytest.mark.parametrize(
    "total",
    [
        "p = Mul(a, a)  s = ReduceSum(p, last)",
        "s = ReduceSumSquare(a, last)",
        "p = Pow(a, two)  s = ReduceMean(p)",
        "p = Mul(a, a)  s = GlobalAveragePool(p)",
    ],
)
def test_a_float16_sum_of_squares_keeps_its_range(total):
    def model(dtype):
        weights = {"w": normal(64, 512, dtype=H).astype(dtype), "last": [-1], "two": F(2)}
        text = f"a = MatMul(x, w)  {total}  n = Sqrt(s)  y = Div(a, n)"
        return graph_model(text, {"x": (dtype, (1, 4, 64))}, (), weights)

    x = normal(1, 4, 64, dtype=H) * 64
    assert_close(compile_and_run(model(H), {"x": x}), onnxruntime_run(model(F), {"x": F(x)}), 5e-3)


@pytest.mark.parametrize("dtype", [F, H])
@pytest.mark.parametrize(
    ("text", "inputs", "weights", "factor"),
    [
        ("a = MatMul(x, w)  y = Mul(a, f)", 0.01, 2, 32768),
        ("a = MatMul(x, w)  y = Div(a, f)", 5000, 0.005, 32768),
        ("a = Mul(x, f)  y = MatMul(a, w)", 1e-3, 2, 16384),
    ],
    ids=["large", "small", "before"],
)
def test_a_factor_is_folded_only_if_the_weights_stay_in_range(dtype, text, inputs, weights, factor):
    given = {"x": dtype(normal(32, 64) * inputs)}
    model = graph_model(text, given, (), {"w": dtype(normal(64, 48) * weights), "f": dtype(factor)})
    assert close_to_onnxruntime(model, given, 3e-3, precision="fp16")


def test_a_mild_factor_is_folded():
    weights = {"w": normal(64, 64) / 8, "f": normal(64) * 3}
    model = graph_model("c = MatMul(x, w)  y = Mul(c, f)", {"x": (512, 64)}, (), weights)
    kernels = compiled(model, precision="fp16").weights.values()
    assert any(x.dtype == H and x.size == 64 * 64 and x.std() > 0.2 for x in kernels)
