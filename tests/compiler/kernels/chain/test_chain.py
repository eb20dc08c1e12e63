"""A 1x1 or dense layer in the launch of the layer before it, at awkward sizes."""

import random
from functools import partial

import numpy as np
import pytest
from support import (
    assert_close,
    compile_and_run,
    compiled,
    graph_model,
    normal,
    onnxruntime_run,
    write_tuning,
)
from support.quantised import checked

import nncc
from benchmarks.models import chains
from benchmarks.models.layers import weights
from benchmarks.models.quantised import with_qdq
from nncc.base.options import parse_options
from nncc.compiler.kernels.chain.family import candidates
from nncc.compiler.kernels.common.candidate import Context
from nncc.compiler.kernels.common.target import target_for
from nncc.compiler.kernels.common.tuning import Tuning, method_choice
from nncc.errors import NnccError

ORIN = {"device": "orin-nano", "precision": "fp16"}
RANGES = {"batch": "1..2", "height": "5..40", "width": "6..37"}

# The model, the method, and the nodes with products or pools that must share the launch.
CASES = {
    "strided": (chains.strided, "conv_chain", "b y"),
    "implicit_gemm": (chains.strided, "gemm_chain", "b y"),
    "stored_too": (chains.bottleneck, "conv_chain", "b d"),
    "concat": (chains.partial_stage, "conv_chain", "e f"),
    "concat_first": (partial(chains.partial_stage, order="d, c, a"), "gemm_chain", "e f"),
    "fire": (chains.fire, "conv_chain", "b d f"),
    "stem": (chains.stem, "conv_chain", "b d y"),
    "perceptron": (chains.perceptron, "gemm_chain", "b e"),
}


def layers_of(nodes):
    layers = (str(x) for x in nodes if str(x).startswith(("Conv ", "MatMul", "MaxPool")))
    return " ".join(sorted(x.split('"')[1] for x in layers))


def ways(model, method, layers, **options):
    """The candidates that run those layers in one launch, the cheapest first."""
    program = compiled(model, **options).program
    context = Context(program, target_for(parse_options(**options)), Tuning())
    offers = (x for stage in program.stages for x in candidates(stage, context))
    found = (x for x in offers if layers_of(n for s in x.stages for n in s.nodes) == layers)
    return sorted((x for x in found if x.method == method), key=lambda x: x.cost)


def forced(folder, model, method, layers, pick=lambda found: found[0], **options):
    """The options with which it is built that way."""
    choices = pick(ways(model, method, layers, **options)).choices
    return options | {"tuning": write_tuning(folder / "tuning.json", choices)}


def check(folder, model, method, layers, inputs=None, tolerance=None, step=0, **options):
    options = forced(folder, model, method, layers, **options)
    plan = checked(folder, model, inputs, tolerance, step, **options)
    assert layers in [layers_of(x.nodes) for x in plan.launches]
    return plan


@pytest.mark.parametrize("name", CASES)
def test_layers_share_a_launch(tmp_path, name):
    model, method, layers = CASES[name]
    check(tmp_path, model(), method, layers, **ORIN)


@pytest.mark.parametrize("name", ["fire", pytest.param("stem", marks=pytest.mark.slow)])
def test_ranges_of_sizes_in_bf16(tmp_path, name):
    model, method, layers = CASES[name]
    model, options = model(*RANGES), ORIN | {"precision": "bf16", "dims": RANGES}
    inputs = {"x": normal(2, model.graph.input[0].type.tensor_type.shape.dim[1].dim_value, 13, 19)}
    check(tmp_path, model, method, layers, inputs, "bf16", **options)


@pytest.mark.parametrize("name", ["concat", "stem"])
def test_bytes(tmp_path, name):
    model, method, layers = CASES[name]
    check(tmp_path, with_qdq(model()), method, layers, step=0.05, **ORIN)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", CASES)
def test_other_tiles(tmp_path, name, seed):
    model, method, layers = CASES[name]
    check(tmp_path, model(), method, layers, pick=random.Random(seed).choice, **ORIN)


def test_the_wide_tensor_of_a_fire_module_is_never_stored():
    launches = compiled(chains.fire(1, 55, 55), **ORIN).plan.launches
    [fused] = [x for x in launches if layers_of(x.nodes)]
    assert layers_of(fused.nodes) == "b d f" and fused.bytes < 55 * 55 * 112 * 2


def test_a_tuning_file_can_keep_the_layers_apart(tmp_path):
    model = chains.bottleneck(1, 80, 80)
    assert "b d" in [layers_of(x.nodes) for x in compiled(model, **ORIN).plan.launches]
    apart = method_choice(ways(model, "conv_chain", "b d", **ORIN)[0].choices[0].key, "apart")
    tuning = write_tuning(tmp_path / "tuning.json", [apart])
    launches = compiled(model, tuning=tuning, **ORIN).plan.launches
    assert "b" in [layers_of(x.nodes) for x in launches]


@pytest.mark.parametrize("precision", ["fp32", "tf32"])
def test_floats_of_32_bits_stay_apart(precision):
    assert not ways(chains.strided(), "conv_chain", "b y", **ORIN | {"precision": precision})


@pytest.mark.parametrize(
    "text",
    [
        "y = Conv<strides = [2, 2]>(c, v)",  # which reads only some of the pixels
        "d = Conv(c, v) y = Add(d, c)",  # whose residual is the tensor on the chip
        "d = Concat<axis = 1>(c, c) y = Conv(d, wide)",
    ],
)
def test_a_layer_that_reads_the_tile_in_another_way_stays_apart(text):
    known = {"u": weights(16, 8, 3, 3), "v": weights(16, 16, 1, 1), "wide": weights(8, 32, 1, 1)}
    model = graph_model(f"b = Conv(x, u) c = Relu(b) {text}", {"x": (1, 8, 40, 40)}, (), known)
    assert "b" in [layers_of(x.nodes) for x in compiled(model, **ORIN).plan.launches]


def test_an_overflow_on_the_chip_is_a_fault_and_an_infinity_keeps_to_its_pixels(tmp_path):
    text = "b = Conv<pads = [1, 1, 1, 1]>(x, u) c = Abs(b) y = Conv(c, v)"
    known = {"u": np.abs(weights(24, 16, 3, 3)), "v": np.abs(weights(5, 24, 1, 1)) / 64}
    model = graph_model(text, {"x": (1, 16, 9, 11)}, (), known)
    nncc.build(model, tmp_path / "p", **forced(tmp_path, model, "conv_chain", "b y", **ORIN))
    x = normal(1, 16, 9, 11)
    x[0, 3, 4, 10] = np.inf
    with nncc.load(tmp_path / "p", "cpu") as session:
        assert_close(session.run({"x": x}), onnxruntime_run(model, {"x": x}), "fp16")
        with pytest.raises(NnccError, match="too large for fp16") as caught:
            session.run({"x": np.full_like(x, 2e4)})
    assert 'Conv "b"' in str(caught.value.node)


def test_a_chain_and_another_fusion_do_not_each_need_a_result_of_the_other():
    """The layer `a` could compute and store `s`, and `n` could join `o`."""
    text = f"""t = Conv(x, stem)  s = InstanceNormalization(t, gain, gain)
        o = Conv<{chains.SAME}>(t, u)  a = Conv<{chains.SAME}>(s, w)  y = Add(a, o)
        n = Conv(o, v)  z = Add(n, s)"""
    known = {"stem": weights(16, 4, 1, 1), "u": weights(16, 16, 3, 3), "v": weights(16, 16, 1, 1)}
    known |= {"w": 0.7 * known["u"], "gain": normal(16)}
    model, inputs = graph_model(text, {"x": (1, 4, 24, 24)}, "yz", known), normal(1, 4, 24, 24)
    got = compile_and_run(model, {"x": inputs}, winograd="off", **ORIN)
    assert_close(got, onnxruntime_run(model, {"x": inputs}), "fp16")
