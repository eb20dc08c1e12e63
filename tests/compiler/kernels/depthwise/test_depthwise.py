"""Depthwise layers, alone and with their 1x1 layers, and pools, at awkward sizes."""

import numpy as np
import onnx
import pytest
from support import (
    assert_close,
    compiled,
    graph_model,
    normal,
    offered,
    onnxruntime_run,
    write_tuning,
)

import nncc
from benchmarks.models import networks
from benchmarks.models.layers import separable_layers, weights
from nncc.base.options import parse_options
from nncc.compiler.kernels.common.tuning import describes
from nncc.plan.manifest import read_manifest
from nncc.tools import tune
from nncc.tools.bench import Benchmark, Hardware, LaunchTiming, Timing
from nncc.tools.verify import verify

ORIN = {"device": "orin-nano", "precision": "fp16"}
RELU, SILU, LEAKY = "y = Relu(s)", "t = Sigmoid(s) y = Mul(s, t)", "y = PRelu(s, bias)"
SAME3, SAME5 = ((3, 3), "pads = [1, 1, 1, 1]"), ((5, 5), "pads = [2, 2, 2, 2]")
HALVING3 = ((3, 3), "pads = [0, 1, 1, 1], strides = [2, 2]")
HALVING5 = ((5, 5), "pads = [2, 2, 2, 2], strides = [2, 2]")
SPARSE = ((2, 3), "pads = [1, 2, 0, 2], dilations = [3, 2]")

# The input's shape, and the layers that should share a launch.
CHAINS = {
    "residual": ((2, 24, 19, 13), (72, "", SILU), (*SAME3, SILU), (24, "", "y = Add(s, first)")),
    "halving": ((1, 10, 13, 19), (44, "", "y = Sigmoid(s)"), (*HALVING5, LEAKY), (7, "", "")),
    "projects": ((1, 28, 17, 23), (*HALVING3, "y = Softplus(s)"), (42, "", LEAKY)),
    "expands": ((1, 16, 11, 9), (56, "", RELU), (*SAME5, SILU)),
    "one_channel": ((1, 40, 9, 30), (1, "", ""), (*SPARSE, RELU)),
    "one_row": ((1, 33, 70), ((7,), "pads = [6, 0]", RELU), (33, "", "")),
}


@pytest.fixture(autouse=True)
def without_stacks(monkeypatch):
    """Those could run most of these layers too, and have tests of their own."""
    monkeypatch.setattr("nncc.compiler.kernels.stack.family.stacks", lambda *_: ())


def check(folder, model, shape, choices=(), **options):
    """Holds the outputs to onnxruntime's, and verifies each launch in both orders of threads."""
    tuning = write_tuning(folder / "tuning.json", choices)
    plan = nncc.build(model, folder / "project", tuning=tuning, **options).plan
    inputs = {"x": normal(*shape, dtype=np.dtype(plan.inputs[0].dtype))}
    with nncc.load(folder / "project", "cpu") as session:
        assert_close(session.run(inputs), onnxruntime_run(model, inputs), plan.precision)
    verify(folder / "project", "cpu").raise_for_failure()
    return plan


def kinds(model, **options):
    launches = compiled(model, **options).program.launches
    return [functor.template for x in launches for functor in x.functors]


@pytest.mark.parametrize("name", CHAINS)
def test_layers_share_a_launch(tmp_path, name, unchained):
    shape, *layers = CHAINS[name]
    plan = check(tmp_path, separable_layers(shape, *layers), shape, **ORIN)
    [fused] = [launch for launch in plan.launches if launch.kind == "separable"]
    assert sum(node.startswith("Conv") for node in fused.nodes) == len(layers)


@pytest.mark.parametrize(
    ("name", "tile"),
    [
        ("projects", {"m": 128, "width": 16, "n_blocks": 3, "warps": [4, 1, 1]}),
        ("expands", {"m": 192, "width": 16, "n_blocks": 2, "warps": [4, 1, 1]}),
    ],
)
def test_tall_strips_and_blocks_along_n_at_ranged_sizes(tmp_path, name, tile):
    (_, channels, height, width), *layers = CHAINS[name]
    model = separable_layers(("batch", channels, "height", "width"), *layers)
    options = ORIN | {"dims": {"batch": "1..2", "height": "3..40", "width": "2..37"}}
    chosen = [
        x
        for answers in offered(model, **options)
        for x in answers
        if describes(tile, x.configuration)
    ]
    plan = check(tmp_path, model, (2, channels, height, width), chosen, **options)
    assert chosen and plan.launches[-1].tile.startswith(f"{tile['m']}x")


def test_a_pool_and_a_map_are_computed_where_they_are_loaded(tmp_path):
    """As in BlazeFace, the residual is pooled, and has fewer channels than the sum."""
    model = graph_model(
        "a = Conv(x, w1) shown = Neg(a) b = Sigmoid(a) "
        "c = Conv<group = 12, pads = [0, 0, 1, 1], strides = [2, 2]>(b, w2) d = Conv(c, w3) "
        "p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(a) q = Pad(p, more) y = Add(d, q)",
        {"x": (1, 12, 22, 26)},
        ["shown", "y"],
        {"w1": weights(12, 12, 1, 1), "w2": weights(12, 1, 3, 3), "w3": weights(20, 12, 1, 1)}
        | {"more": [0, 0, 0, 0, 0, 8, 0, 0]},
    )
    [fused] = [
        x for x in check(tmp_path, model, (1, 12, 22, 26), **ORIN).launches if x.kind == "separable"
    ]
    assert {'Sigmoid "b"', 'MaxPool "p"', 'Conv "c"', 'Conv "d"'} <= set(fused.nodes)


@pytest.mark.parametrize(("precision", "strip", "width"), [("fp32", 7, 4), ("fp16", 4, 2)])
def test_a_depthwise_layer_alone(tmp_path, precision, strip, width):
    """Its input has the channels first, in the model's input, and then last."""
    model = graph_model(
        "a = Conv<group = 3, pads = [2, 1, 2, 0]>(x, w1) b = Conv(a, w2) c = Relu(b) "
        "d = Conv<group = 12, pads = [1, 2, 2, 2], strides = [2, 3]>(c, w3, bias) y = Tanh(d)",
        {"x": ("batch", 3, "height", 61)},
        ["a", "y"],
        {"w1": weights(6, 1, 5, 3), "w2": weights(12, 6, 1, 1), "w3": weights(12, 1, 5, 5)}
        | {"bias": normal(12)},
    )
    options = ORIN | {"precision": precision, "dims": {"batch": "1..3", "height": "3..90"}}
    wanted = [{"strip": strip, "width": n} for n in (1, width)]
    chosen = [
        x for y in wanted for z in offered(model, **options) for x in z if x.configuration.data == y
    ]
    plan = check(tmp_path, model, (2, 3, 33, 61), chosen, **options)
    tiles = [launch.tile for launch in plan.launches if launch.kind == "depthwise"]
    assert tiles == [f"strip {strip}, width {n}" for n in (1, width)]


def test_only_halves_on_tensor_cores_are_fused():
    shape, *layers = CHAINS["residual"]
    model = separable_layers(shape, *layers)
    assert "depthwise_separable" in kinds(
        separable_layers(shape, *layers, dtype=np.float16), device="orin-nano"
    )
    assert "depthwise_separable" not in kinds(model, device="orin-nano")
    assert "depthwise_separable" not in kinds(model, keep_fp32=["s1"], **ORIN)
    assert "depthwise_separable" not in kinds(model, device="xavier-nx", precision="fp16")


def test_measuring_can_undo_a_fusion(tmp_path, monkeypatch):
    def timer(directory, runs, backend):
        launches = read_manifest(directory).launches
        times = {x.name: LaunchTiming(9 if x.kind == "separable" else 1, None) for x in launches}
        run = Timing(*[sum(x.median_us for x in times.values())] * 2, runs)
        return Benchmark("model", "0", Hardware("Made-up", 0, 0), {}, run, run, times, run)

    shape, *layers = CHAINS["projects"]
    model, file = tmp_path / "model.onnx", tmp_path / "tuning.json"
    onnx.save(separable_layers(shape, *layers), model)
    monkeypatch.setattr(tune, "CANDIDATES", {"method": 2})
    tune.tune(model, file, parse_options(model, **ORIN), "cpu", timer)
    assert "depthwise_separable" in kinds(model, **ORIN)
    assert "depthwise_separable" not in kinds(model, tuning=file, **ORIN)


def test_a_tensor_that_others_need_is_stored():
    shape, *layers = CHAINS["projects"]
    model = separable_layers(shape, *layers)
    model.graph.output.add(name="y0")
    assert "depthwise_separable" not in kinds(model, **ORIN)


@pytest.mark.parametrize("device", ["orin-nano", "h100"])
def test_mobilenet_takes_two_launches_a_block_at_most(device):
    plan = compiled(networks.mobilenet_v2(), device=device, precision="fp16").plan
    assert len(plan.launches) <= 40
