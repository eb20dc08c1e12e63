"""An infinity, a NaN or a huge value reaches just the outputs that the model's formula gives it.

Each seed draws a layer's sizes, a tile of the family under test, and where the values lie.
NNCC_NON_FINITE_SEEDS=20 tries that many seeds of each case.
"""

import itertools
import os
import random
from dataclasses import replace

import numpy as np
import pytest
from support import compile_and_run, compiled, graph_model, needs_nvcc, normal, onnxruntime_run
from support.ptx.driver import assert_passes_on_ptx
from support.quantised import noise_for

import nncc
from benchmarks.models.layers import separable_layers, weights
from benchmarks.models.quantised import four_bit_product, levels, scales
from nncc.backends.session import Session
from nncc.compiler.kernels.common.candidate import Candidate, Family
from nncc.compiler.kernels.families import FAMILIES
from nncc.project.files import write_project

LARGEST = float(np.finfo(np.float32).max)
TOLERANCES = {"fp32": 1e-4, "tf32": 5e-3, "fp16": 1e-2}


def gemm(pick):
    """Both operands are activations, and the bias has a column that is masked."""
    m, k, n = pick([5, 37, 70]), pick([9, 40, 200]), pick([12, 33, 64])
    bias = np.where(np.arange(n) == 3, -np.inf, normal(n)).astype(np.float32)
    inputs = {"x": (m, k), "w": (k, n)}
    return graph_model("y = Gemm<alpha = 0.125>(x, w, b)", inputs, (), {"b": bias})


def convolution(pick, channels=(1, 3, 12, 16), **fixed):
    group, each, filters = pick([1, 1, 2]), pick(channels), pick([4, 6, 20])
    taps, strides = [pick([1, 3]), pick([2, 3, 5])], [pick([1, 2]), pick([1, 2, 3])]
    drawn = {"strides": strides, "dilations": [pick([1, 2]), pick([1, 1, 2])], "group": group}
    drawn |= {"kernel_shape": taps, "pads": [pick([0, 1, 2]) for _ in range(4)]} | fixed
    group, text = drawn["group"], ", ".join(f"{name} = {x}" for name, x in drawn.items())
    given = {"w": weights(group * filters, each, *drawn["kernel_shape"])}
    given["b"], shape = normal(group * filters), (pick([1, 2]), group * each, pick([7, 10]), 19)
    return graph_model(f"y = Conv<{text}>(x, w, b)", {"x": shape}, (), given)


def first_layer(pick):
    return convolution(pick, [1, 3], dilations=[1, 1], group=1)


def three_by_three(pick):
    plain = {"kernel_shape": [3, 3], "strides": [1, 1], "dilations": [1, 1], "group": 1}
    return convolution(pick, [16, 48], **plain)


def pooled(pick):
    text = """c = Conv<strides = [2, 2], pads = [2, 2, 2, 2]>(x, w)
        y = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(c)"""
    return graph_model(text, {"x": (1, 3, 21, pick([20, 37]))}, (), {"w": weights(16, 3, 5, 5)})


def transposed(pick):
    group, each, stride = pick([1, 1, 2]), pick([1, 4, 16]), pick([2, 2, 3])
    taps, dilation, pad = pick([2, 3, 4, 5]) + (stride == 2), pick([1, 1, 2]), pick([0, 1])
    text = f"strides = [2, {stride}], dilations = [1, {dilation}], pads = {[pad] * 4}"
    given = {"w": weights(group * each, pick([1, 4, 5]), 3, taps) / np.float32(4)}
    shape = (1, group * each, pick([3, 6]), 9)
    return graph_model(f"y = ConvTranspose<{text}, group = {group}>(x, w)", {"x": shape}, (), given)


def depthwise(pick):
    size, spacing = (
        pick([3, 5]),
        pick(["strides = [2, 2]", "dilations = [2, 2]", "strides = [1, 1]"]),
    )
    layer = (size, size), f"pads = [2, 1, 2, 2], {spacing}", ""
    return separable_layers((1, pick([8, 12, 24]), 11, 13), layer)


def stacked(pick):
    """The first layer's window has a tap with no weight, and the channels are padded."""
    channels, size = pick([6, 16, 20]), pick([3, 5])
    text = f"""a = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(x, first)  t = Tanh(a)
        d = Conv<group = {channels}, pads = [2, 1, 2, 2]>({pick("at")}, w, b)
        e = Neg(d)  y = Conv<group = 2>(e, last)"""
    given = {"first": weights(channels, 3, 3, 3), "w": weights(channels, 1, size, size)}
    given |= {"b": normal(channels), "last": weights(2, channels // 2, 1, 1)}
    return graph_model(text, {"x": (1, 3, 21, 26)}, ["y"], given)


def separable(pick):
    """A tanh between the layers hides an infinity, and a NaN must not take its place."""
    size, spacing = (
        pick([3, 5]),
        pick(["strides = [2, 2]", "dilations = [2, 2]", "strides = [1, 1]"]),
    )
    channels, expands = pick([12, 16, 40]), pick([False, True])
    text = f"""a = {"Conv(x, mix)" if expands else "Identity(x)"}
        d = Conv<group = {channels}, pads = [2, 1, 2, 2], {spacing}>(a, w, b)
        {"y = Neg(d)" if expands else "t = Tanh(d)  y = Conv(t, mix)"}"""
    given = {"w": weights(channels, 1, size, size), "b": normal(channels)}
    given["mix"] = weights(channels, channels, 1, 1)
    return graph_model(text, {"x": (1, channels, 11, 13)}, (), given)


def attention(pick, queries=(7, 40), keys=(5, 37, 70)):
    rows, keys, head = pick(queries), pick(keys), pick([8, 24])
    hidden = pick(["p = Identity(odds)", "bad = IsNaN(odds)  p = Where(bad, zero, odds)"])
    text = f"s = MatMul(q, k)  m = Add(s, mask)  odds = Softmax(m)  {hidden}  y = MatMul(p, v)"
    mask = np.where(normal(rows, keys) > 1, -np.inf, 0).astype(np.float32)
    shapes = {"q": (2, rows, head), "k": (2, head, keys), "v": (2, keys, pick([6, 16]))}
    return graph_model(text, shapes, (), {"mask": mask, "zero": np.float32(0)})


def long_attention(pick):
    return attention(pick, [2, 3], [333])


def gemv(pick):
    k = pick([37, 203])
    return graph_model("y = MatMul(x, w)", {"x": (2, k)}, (), {"w": weights(70, k).T.copy()})


def eight_bits(pick):
    given = {"w": levels(224, 45, dtype=pick([np.int8, np.uint8])), "s": scales(45) / 64}
    text = "d = DequantizeLinear<axis = 1>(w, s)  y = MatMul(x, d)"
    return graph_model(text, {"x": (2, 224)}, (), given)


def four_bits(pick):
    return four_bit_product(2, 70, pick([100, 256]), pick([16, 32]), pick([False, True]))


def recurrence(pick):
    (kind, gates), units = pick([("RNN", 1), ("GRU", 3), ("LSTM", 4)]), pick([5, 20])
    given = {"w": normal(1, gates * units, 7) / 4, "r": normal(1, gates * units, units) / units}
    return graph_model(f"y = {kind}<hidden_size = {units}>(x, w, r)", {"x": (6, 3, 7)}, (), given)


def case(layer, template, precision, slow=False, tile="", **options):
    """`tile` is a part of the text that the candidate's configurations must have."""
    name = "-".join([layer.__name__, template, precision, *options.values()])
    marks = [pytest.mark.slow] * slow
    return pytest.param(
        layer,
        template,
        tile,
        {"precision": precision, "device": "orin-nano"} | options,
        id=name,
        marks=marks,
    )


CASES = [
    case(gemm, "gemm", "fp32", tile="SplitTf32", device="h100"),
    case(gemm, "gemm", "tf32", slow=True),
    case(gemm, "gemm", "fp16", slow=True),
    case(convolution, "gemm", "fp32", slow=True),
    case(three_by_three, "gemm", "fp16", slow=True, winograd="off"),
    case(three_by_three, "gemm", "fp32", slow=True, winograd="off", device="h100"),
    case(first_layer, "conv", "fp16"),
    case(convolution, "conv", "fp32"),
    case(convolution, "conv", "tf32", slow=True),
    case(convolution, "conv", "fp16", slow=True),
    case(pooled, "conv_pool", "fp16", slow=True),
    case(transposed, "conv", "fp16", slow=True),
    case(transposed, "conv", "fp32", slow=True),
    case(transposed, "gemm", "fp16"),
    case(transposed, "gemm", "fp32", slow=True, device="tx2"),
    case(transposed, "reduce", "fp32"),
    case(three_by_three, "winograd", "fp32", winograd="f4"),
    case(three_by_three, "winograd", "fp32", slow=True, winograd="f2"),
    case(three_by_three, "winograd", "fp16", slow=True, winograd="f2"),
    case(three_by_three, "winograd", "fp16", slow=True, winograd="f4"),
    case(depthwise, "depthwise", "fp32", slow=True),
    case(separable, "depthwise_separable", "fp16"),
    case(stacked, "stack", "fp16"),
    case(attention, "attention", "fp32"),
    case(attention, "attention", "fp16", slow=True),
    case(long_attention, "attention_join", "fp32", slow=True),
    case(gemv, "gemv", "fp32", slow=True),
    case(eight_bits, "gemv", "fp32", slow=True),
    case(four_bits, "gemv", "fp32"),
    case(recurrence, "rnn", "fp32", slow=True),
]


def favour(template, tile, rng, monkeypatch):
    """Makes a random one of the candidates that use the template win. Returns those it made so."""
    favoured = []

    def candidates(stage, context):
        offers = [x for family in FAMILIES for x in family.candidates(stage, context)]
        suited = [x for x in offers if isinstance(x, Candidate) and not x.in_order]
        suited = [
            x for x in suited if tile in str([choice.configuration.data for choice in x.choices])
        ]
        rng.shuffle(suited)
        # Only building a candidate shows its templates, so a few of each method are built.
        tried = {(x.method, x.stages, n % 8): x for n, x in enumerate(suited)}
        for x in tried.values():
            if any(f.template == template for launch in x.build() for f in launch.functors):
                favoured.append(x)
                return [*offers, replace(x, cost=-1e6)]
        return offers

    monkeypatch.setattr("nncc.compiler.schedule.candidates.FAMILIES", [Family(candidates)])
    return favoured


def drawn(folder, layer, template, tile, options, rng, monkeypatch):
    """A layer that the family accepts, compiled into the folder, and usual inputs for it."""
    favoured = favour(template, tile, rng, monkeypatch)
    for _ in range(8):
        result = compiled(model := layer(rng.choice), **options)
        if favoured:
            write_project(result, folder)
            return model, {name: x / np.float32(4) for name, x in noise_for(model).items()}
    pytest.fail("the family accepted none of the layers")


def with_values(array, values, rng):
    """Padding lies beside the last element, so that is worth more tries than any other."""
    places = [rng.choice([-1, *rng.sample(range(array.size), 3)]) for _ in values]
    array = array.copy()
    array.flat[places] = values
    return array


def assert_same_reach(got, want, usual, tolerance):
    """`usual` is the model's output before any value was planted.

    What a huge value reaches is judged at its scale, and the rest at the scale of `usual`.
    """
    finite, size = np.isfinite(want), np.abs(usual[np.isfinite(usual)]).max()
    np.testing.assert_array_equal(np.where(np.isfinite(got), 0, got), np.where(finite, 0, want))
    got, want, usual = (x[finite].astype(float) for x in (got, want, usual))
    scale = np.where(want != usual, np.abs(want).max(initial=size), size)
    assert (np.abs(got - want) / scale).max(initial=0) <= tolerance


@pytest.mark.parametrize("seed", range(int(os.environ.get("NNCC_NON_FINITE_SEEDS", 1))))
@pytest.mark.parametrize(("layer", "template", "tile", "options"), CASES)
def test_reach(tmp_path, monkeypatch, layer, template, tile, options, seed):
    rng, precision = random.Random(f"{layer.__name__} {options} {seed}"), options["precision"]
    model, clean = drawn(tmp_path, layer, template, tile, options, rng, monkeypatch)
    usual = onnxruntime_run(model, clean)
    huge = [3e4] if precision == "fp16" else [1e10, -1e30, LARGEST, -LARGEST]
    if precision == "fp16" and options.get("winograd") == "f4":
        huge = []  # its rounding errors span a whole tile, which is why `auto` never chooses it
    planted = [[x] for x in (np.inf, -np.inf, *huge)]
    if layer is not pooled:  # onnxruntime's MaxPool may pass over a NaN
        planted += [[np.nan], rng.choices([np.nan, np.inf, -np.inf], k=5)]
    with Session(tmp_path, "cpu", runs=1) as session:
        for name, values in itertools.product(clean, planted):
            inputs = clean | {name: with_values(clean[name], values, rng)}
            got = session.run(inputs)
            for y, want in onnxruntime_run(model, inputs).items():
                assert_same_reach(got[y], want, usual[y], TOLERANCES[precision])


@needs_nvcc
@pytest.mark.slow
@pytest.mark.parametrize(("layer", "template", "tile", "options"), CASES)
def test_reach_on_ptx(tmp_path, monkeypatch, layer, template, tile, options):
    """The self-test demands each infinity exactly, and no NaN that the reference lacks."""
    rng = random.Random(f"{layer.__name__} {options}")
    model, inputs = drawn(tmp_path / "drawn", layer, template, tile, options, rng, monkeypatch)
    name = "v" if "v" in inputs else "x"
    inputs[name] = with_values(inputs[name], [-np.inf], rng)
    np.savez(golden := tmp_path / "golden.npz", **inputs)
    nncc.build(model, tmp_path / "p", golden=[golden], **options)
    is_too_old = options["device"] == "tx2"  # for nvcc 13
    assert_passes_on_ptx(tmp_path / "p", "sm_75" if is_too_old else None)


def test_winograds_transform_may_leave_the_range_of_fp16(tmp_path):
    """It adds neighbouring pixels, each of which fits."""
    inputs, given = {"x": normal(1, 16, 9, 10)}, {"w": weights(8, 16, 3, 3)}
    model = graph_model("y = Conv(x, w)", inputs, (), given)
    usual = onnxruntime_run(model, inputs)["y"]
    inputs["x"][0, 3, 4:7, 4:7] = 6e4
    got = compile_and_run(model, inputs, device="orin-nano", precision="fp16", winograd="f2")
    assert_same_reach(got["y"], onnxruntime_run(model, inputs)["y"], usual, TOLERANCES["fp16"])
