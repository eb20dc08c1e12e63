"""Reductions over pixels or rows in the epilogue of the launch that computes them."""

import re

import numpy as np
import pytest
from support import (
    assert_close,
    compile_and_run,
    compiled,
    graph_model,
    normal,
    offered,
    onnxruntime_run,
)

import nncc
from benchmarks.models.layers import weights
from nncc.backends.session import Session
from nncc.compiler.ir.tensor import loads
from nncc.compiler.kernels.common.tuning import describes
from nncc.errors import MismatchError
from nncc.project.files import write_project
from nncc.tools.verify import verify

ORIN = {"device": "orin-nano", "precision": "fp16", "winograd": "off"}
SAME = "pads = [1, 1, 1, 1]"
NORM = "n = InstanceNormalization(a, gain, gain) y = Conv(n, out)"
GIVEN = {
    "w": weights(24, 16, 3, 3),
    "point": weights(24, 16, 1, 1),
    "thin": weights(24, 3, 3, 3),
    "up": weights(16, 24, 3, 3),
    "each": weights(24, 1, 3, 3),
    "back": weights(24, 24, 1, 1),
    "again": weights(24, 24, 3, 3),
    "border": [0, 0, 1, 1] * 2,
    "out": weights(8, 24, 1, 1),
    "dense": weights(40, 16).T,
    "gain": normal(24),
    "offset": np.full(24, 300, np.float32),
    "one": [1],
    "rows": [-1, 16],
    "twenties": [-1, 20, 40],
    "sides": [2, 3],
    "starts": [1, 2],
    "ends": [-1, 99],
}


def model_of(text, shape, **more):
    used = {name: x for name, x in GIVEN.items() if re.search(rf"\b{name}\b", text)}
    return graph_model(text, {"x": shape} | more, initializers=used)


def kinds_in(built):
    return re.findall(r"Reduction<(\w+),", built.sources["src/kernels.cuh"])


def forcing(model, method, tile, **options):
    """The choices of a method and one of its tiles, with every statistic in an epilogue."""
    methods = [x for found in offered(model, "method", **options) for x in found]
    chosen = [x for x in methods if x.configuration.method == method][:1]
    tiles = (x for found in offered(model, choices=chosen, **options) for x in found)
    chosen += [next(x for x in tiles if describes(tile, x.configuration))] if tile else []
    methods = [x for found in offered(model, "method", choices=chosen, **options) for x in found]
    return chosen + [x for x in methods if x.configuration.method == "epilogue"]


# The nodes, the input's shape, the layer's method and tile, and the kind of the statistic.
CASES = {
    "instance_norm": (
        f"a = Conv<{SAME}>(x, w) {NORM}",
        ((2, 16, 21, 27), "conv", {"warps": [4, 2, 1], "width": 16}, "Moments"),
    ),
    "group_norm_of_a_folded_filter": (
        "a = Conv(x, thin) n = GroupNormalization<num_groups = 3>(a, gain, gain) y = Conv(n, out)",
        ((1, 3, 13, 46), "conv", {"fold": 4}, "Moments"),
    ),
    "cropped_transposed_convolution": (
        f"t = ConvTranspose<strides = [2, 2]>(x, up) a = Slice(t, starts, ends, sides) {NORM}",
        ((2, 16, 9, 11), "conv", {}, "MaskedMoments"),
    ),
    "images_that_share_tiles": (
        f"a = Conv(x, point) {NORM}",
        ((3, 16, 9, 11), "gemm", {"m": 64, "warps": [4, 1, 1]}, "Moments"),
    ),
    "split_k_slices": (
        "a = Conv(x, w) r = Relu(a) p = GlobalMaxPool(r) y = Conv(p, out)",
        ((3, 16, 9, 11), "gemm", {"m": 32, "warps": [1, 1, 4]}, "Maxima"),
    ),
    "squeeze_and_excite": (
        f"e = Conv(x, point) r = Relu(e) a = Conv<group = 24, {SAME}>(r, each) "
        "p = GlobalAveragePool(a) s = Conv(p, back) g = Mul(a, s) y = Conv(g, out)",
        ((2, 16, 19, 13), "separable", {}, "Sums"),
    ),
    "pool_after_a_projection": (
        f"e = Conv(x, point) r = Relu(e) d = Conv<group = 24, {SAME}>(r, each) u = Relu(d) "
        "a = Conv(u, back) p = GlobalAveragePool(a) y = Conv(p, out)",
        ((1, 16, 35, 29), "separable", {}, "Sums"),
    ),
    "largest_of_each_pillar": (
        "a = MatMul(x, dense) y = ReduceMax<keepdims = 0>(a, one)",
        ((21, 32, 16), "gemm", {"m": 128, "warps": [2, 2, 1]}, "Maxima"),
    ),
    "groups_that_a_reshape_makes": (
        "a = MatMul(x, dense) r = Relu(a) g = Reshape(r, twenties) y = ReduceMax(g, one)",
        ((340, 16), "gemm", {"m": 64, "warps": [2, 2, 1]}, "Maxima"),
    ),
    "groups_that_the_input_has": (
        "f = Reshape(x, rows) a = Gemm(f, dense) g = Reshape(a, twenties) y = ReduceMean(g, one)",
        ((17, 20, 16), "gemm", {"m": 64, "warps": [2, 2, 1]}, "Sums"),
    ),
    "largest_of_a_chained_layer": (
        "e = Conv(x, point) r = Relu(e) a = Conv(r, back) p = GlobalMaxPool(a) y = Conv(p, out)",
        ((3, 16, 1, 150), "gemm_chain", {}, "Maxima"),
    ),
    "norm_of_a_chained_layer": (
        f"e = Conv(x, w) r = Relu(e) a = Conv(r, back) {NORM}",
        ((2, 16, 21, 27), "conv_chain", {}, "Moments"),
    ),
    "mean_of_five_rows": (
        "a = MatMul(x, dense) r = Tanh(a) y = ReduceMean(r, one)",
        ((43, 5, 16), "gemm", {"m": 64, "warps": [2, 2, 1]}, "Sums"),
    ),
}


QUICK = [
    "instance_norm",
    "cropped_transposed_convolution",
    "images_that_share_tiles",
    "split_k_slices",
    "squeeze_and_excite",
    "groups_that_a_reshape_makes",
    "largest_of_a_chained_layer",
]


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[] if x in QUICK else pytest.mark.slow) for x in CASES]
)
def test_a_statistic_in_an_epilogue(name, tmp_path):
    text, (shape, method, tile, kind) = CASES[name]
    model, inputs = model_of(text, shape), {"x": normal(*shape)}
    built = compiled(model, forcing(model, method, tile, **ORIN), **ORIN)
    assert kinds_in(built) == [kind]
    write_project(built, tmp_path)
    with Session(tmp_path, "cpu", runs=1) as session:
        assert_close(session.run(inputs), onnxruntime_run(model, inputs), "fp16")


def test_a_depthwise_layer_alone_takes_rectangles_of_pixels():
    text = f"e = Conv(x, point) a = Conv<group = 24, {SAME}>(e, each) {NORM}"
    model, inputs = model_of(text, (2, 16, 19, 13)), {"x": normal(2, 16, 19, 13)}
    options = ORIN | {"precision": "tf32"}
    choices = forcing(model, "depthwise", {"strip": 4, "width": 2}, **options)
    code = compiled(model, choices, **options).sources["src/kernels.cuh"]
    assert "depthwise_tiled<" in code and "Reduction<Moments" in code
    got = compile_and_run(model, inputs, choices=choices, **options)
    assert_close(got, onnxruntime_run(model, inputs), "tf32")


@pytest.mark.parametrize("filters", ["w", "point"])
def test_ranges_of_sizes(filters, tmp_path):
    model = model_of(f"a = Conv(x, {filters}) {NORM}", ("batch", 16, "height", "width"))
    options = ORIN | {"dims": {"batch": "1..2", "height": "6..64", "width": "6..64"}}
    built = compiled(model, **options)
    assert kinds_in(built) == ["Moments"]
    write_project(built, tmp_path)
    with Session(tmp_path, "cpu", runs=1) as session:
        for inputs in ({"x": normal(*shape)} for shape in [(2, 16, 6, 7), (2, 16, 37, 19)]):
            assert_close(session.run(inputs), onnxruntime_run(model, inputs), "fp16")


def test_a_small_variance_about_a_large_mean_keeps_its_digits():
    """In float32, a sum of squares would leave about one digit of this variance."""
    model = model_of(f"a = Conv(x, point, offset) {NORM}", (1, 16, 40, 40))
    inputs, options = {"x": normal(1, 16, 40, 40) / 4}, ORIN | {"precision": "fp32"}
    choices = forcing(model, "gemm", {}, **options)
    assert kinds_in(compiled(model, choices, **options)) == ["Moments"]
    got = compile_and_run(model, inputs, choices=choices, **options)
    assert_close(got, onnxruntime_run(model, inputs), 2e-3)


def test_a_nan_stays_in_its_own_pillar():
    text, (shape, method, tile, _) = CASES["largest_of_each_pillar"]
    model, x = model_of(text, shape), normal(*shape)
    x[3, 17, 2] = np.nan
    got = compile_and_run(model, {"x": x}, choices=forcing(model, method, tile, **ORIN), **ORIN)
    assert_close(got["y"], (x @ GIVEN["dense"]).max(axis=1), "fp16")


def test_a_result_that_only_a_statistic_reads_is_not_stored():
    model = model_of(CASES["largest_of_each_pillar"][0], (4000, 32, 16))
    [launch] = compiled(model, **ORIN).plan.launches
    assert launch.bytes < 1.01 * 4 * 4000 * (32 * 16 + 40)


def test_a_normalisation_reads_its_layer_only_to_apply_itself():
    model = model_of(f"a = Conv<{SAME}>(x, w) {NORM.replace('out', 'up')}", (1, 16, 200, 200))
    first, statistics, last = compiled(model, **ORIN).plan.launches
    assert (first.kind, last.kind) == ("conv", "conv")
    assert statistics.bytes < 200 * 200 * 24 * 2 / 10


def test_a_tuning_file_can_keep_a_statistic_apart():
    model = model_of(CASES["largest_of_each_pillar"][0], (4000, 32, 16))
    [ranked] = [x for x in offered(model, "method", **ORIN) if "statistic" in x[0].key.data]
    assert [x.configuration.method for x in ranked] == ["epilogue", "apart"]
    launches = compiled(model, ranked[1:], **ORIN).program.launches
    assert [ranked[1] in x.choices for x in launches] == [True, True]


def test_int8_pools_its_rounded_levels(tmp_path):
    model = model_of(CASES["squeeze_and_excite"][0], (1, 16, 33, 35))
    np.savez(data := tmp_path / "data.npz", x=normal(6, 16, 33, 35) + normal(6, 16, 1, 1))
    nncc.build(model, tmp_path / "p", calibrate=data, device="orin-nano", precision="int8")
    assert "Reduction<Sums" in (tmp_path / "p/src/kernels.cuh").read_text()
    verify(tmp_path / "p", "cpu").raise_for_failure()


@pytest.mark.parametrize(
    "layer",
    [
        f"c = Conv<{SAME}>(n, again)",
        'p = Pad<mode = "reflect">(n, border) c = Conv(p, again)',
    ],
    ids=["zeros", "reflection"],
)
def test_a_convolution_stores_the_normalised_input_that_a_residual_needs(layer, tmp_path):
    text = f"a = Conv(x, point) n = InstanceNormalization(a, gain, gain) {layer}"
    model = model_of(f"{text} d = Conv<{SAME}>(c, again) y = Add(d, n)", (2, 16, 45, 51))
    built, inputs = compiled(model, **ORIN), {"x": normal(2, 16, 45, 51)}
    assert "store_pixel" in built.sources["src/kernels.cuh"]
    assert "map" not in [launch.kind for launch in built.plan.launches]
    write_project(built, tmp_path)
    with Session(tmp_path, "cpu", runs=1) as session:
        assert_close(session.run(inputs), onnxruntime_run(model, inputs), "fp16")


def test_verify_allows_for_the_errors_of_the_values_that_a_block_reduced(tmp_path):
    """It corrects the stored result of the layer, but cannot correct the partial results."""
    text = f"a = Conv<{SAME}>(x, w) y = GlobalMaxPool(a) z = Conv(a, out)"
    given = {"w": GIVEN["w"], "out": GIVEN["out"]}
    model = graph_model(text, {"x": (1, 16, 60, 70)}, ["y", "z"], given)
    plan = nncc.build(model, tmp_path / "p", **ORIN).plan
    assert 'GlobalMaxPool "y"' in plan.launches[0].nodes
    verify(tmp_path / "p", "cpu").raise_for_failure()


def test_verify_names_a_wrong_layer_whose_result_is_not_stored(tmp_path):
    model = model_of(f"a = Conv<{SAME}>(x, w) y = GlobalMaxPool(a)", (1, 16, 60, 70))
    nncc.build(model, project := tmp_path / "p", **ORIN)
    code = (kernels := project / "src/kernels.cuh").read_text()
    kernels.write_text(code.replace("= acc[e];", "= 2 * acc[e];"))
    with pytest.raises(MismatchError, match=r'the cause is in "a".*Conv "a"'):
        verify(project, "cpu").raise_for_failure()


@pytest.mark.parametrize(
    "text",
    [
        f"a = InstanceNormalization(t, gain, gain) b = Conv<{SAME}>(a, again)",
        f"a = Conv<{SAME}>(t, again) b = Conv(a, back)",
        f"a = Conv<group = 24, {SAME}>(t, each) b = Conv(a, back)",
    ],
)
def test_a_statistic_does_not_read_what_its_own_launch_stores(text):
    ending = f"c = Mul(b, a) m = ReduceMean(c, sides) d = Conv<{SAME}>(b, again) y = Add(d, m)"
    built = compiled(model_of(f"t = Conv(x, point) {text} {ending}", (1, 16, 64, 64)), **ORIN)
    for launch in built.program.launches:
        values = (f.value for x in launch.functors for f in x.functions.values())
        terms = (
            e.value for x in launch.functors for f in x.functions.values() for e in f.epilogues
        )
        assert {x.tensor for x in loads(*values, *terms)}.isdisjoint(launch.targets)
