"""A reviewer can follow a generated project: its names, its comments and its header."""

import re

import numpy as np
import onnx
import pytest
from support import ROOT, compiled, graph_model, normal

import nncc
from benchmarks.models.layers import weights
from nncc.api import pack_weights
from nncc.project.emit import host_sources

ORIN = {"device": "orin-nano", "precision": "fp16"}
LENET = ROOT / "examples/lenet5/lenet5.onnx"


def branches(last_weight="11"):
    """As older exporters write it: every tensor is a number, and so is every node."""
    layers = [
        ("Conv", ["x", "1", "2"], "20"),
        ("Relu", ["20"], "21"),
        ("Conv", ["x", "3", "4"], "22"),
        ("Conv", ["21", "5", "6"], "23"),
        ("Concat", ["22", "23"], "24"),
        ("Conv", ["24", last_weight, "12"], "y"),
    ]
    nodes = [
        onnx.helper.make_node(
            kind, read, [made], f"{kind}_{n}", **{"axis": 1} if kind == "Concat" else {}
        )
        for n, (kind, read, made) in enumerate(layers)
    ]
    given = {name: normal(32, 32, 1, 1, seed=int(name)) / 6 for name in "135"}
    given |= {name: normal(32, seed=int(name)) for name in "246"}
    given |= {last_weight: weights(3, 64, 1, 1), "12": normal(3)}
    return graph_model(nodes, {"x": (1, 32, 40, 40)}, (), given)


def identifiers(plan, space):
    return {x.identifier for x in plan.buffers if x.space == space}


def launch_comments(plan):
    """By launch, the lines between its heading and its call."""
    source = host_sources(plan, golden=False)["src/model.cu"]
    return dict(re.findall(r"  // \d+\. (\w+):.*\n((?:  //    .*\n)*)", source))


def header(model, **options):
    return host_sources(compiled(model, name="net", **options).plan, golden=False)["include/net.h"]


@pytest.mark.usefixtures("unchained")
def test_numbered_tensors_are_named_after_their_layers_and_biases_as_biases():
    result = compiled(branches(), **ORIN)
    assert identifiers(result.plan, "arena") == {"conv_0_out", "concat_4_out"}
    roles = {f"conv_{n}_{role}" for n in (0, 2, 3, 5) for role in ("weights", "bias")}
    assert identifiers(result.plan, "weights") == roles
    np.testing.assert_array_equal(result.weights["conv_2_bias"].ravel(), normal(32, seed=4))


@pytest.mark.usefixtures("unchained")
def test_layers_that_share_a_launch_keep_their_own_names():
    result = compiled(branches(), **ORIN)
    assert {'Conv "Conv_0"', 'Conv "Conv_2"'} <= set(result.plan.launches[0].nodes)
    structs = re.findall(r"^struct (\w+)", result.sources["src/kernels.cuh"], re.MULTILINE)
    assert structs[:2] == ["conv_0_op", "conv_2_op"]


@pytest.mark.usefixtures("unchained")
def test_a_numbered_node_takes_the_name_of_its_weight():
    plan = compiled(branches("head.classes.weight"), **ORIN).plan
    assert plan.launches[-1].name == "head_classes"
    assert {"head_classes_weights", "head_classes_bias"} <= identifiers(plan, "weights")


def test_weights_under_new_names_still_fit_the_code(tmp_path):
    nncc.build(branches("head.weight"), tmp_path / "net")
    pack_weights(branches("module.head.weight"), tmp_path / "net", tmp_path / "new.bin")
    assert (tmp_path / "new.bin").read_bytes() == (tmp_path / "net/weights.bin").read_bytes()


def test_the_constants_of_a_normalisation_are_named_by_their_uses():
    text = "[norm] y = LayerNormalization(x, gain, shift)"
    given = {"gain": normal(64), "shift": normal(64, seed=1)}
    result = compiled(graph_model(text, {"x": (500, 64)}, (), given))
    np.testing.assert_array_equal(result.weights["norm_scale"].ravel(), given["gain"])
    np.testing.assert_array_equal(result.weights["norm_bias"].ravel(), given["shift"])


@pytest.mark.usefixtures("unchained")
def test_a_comment_names_all_that_its_launch_writes():
    plan = compiled(branches(), **ORIN).plan
    comments = launch_comments(plan)
    assert '"21" [1, 32, 40, 40], in conv_0_out' in comments["conv_0"]
    assert '"22" [1, 32, 40, 40], in concat_4_out [1, 40, 40, 64]' in comments["conv_0"]


def test_each_of_winograds_launches_lists_only_its_own_nodes():
    text = "[pad] p = Pad(x, pads)  [conv] c = Conv(p, w)  [relu] y = Relu(c)"
    given = {"w": weights(32, 32, 3, 3), "pads": np.array([0, 0, 1, 1] * 2)}
    plan = compiled(graph_model(text, {"x": (1, 32, 24, 24)}, (), given), winograd="f2").plan
    operators = [[node.split()[0] for node in x.nodes] for x in plan.launches]
    assert operators == [["Pad", "Conv"], ["Conv"], ["Conv", "Relu"]]
    assert all(x.name.startswith("conv_") for x in plan.launches)
    comments = launch_comments(plan)
    assert all(name in comments[x.name] for x in plan.launches for name in x.writes)


def test_the_first_launch_of_a_split_reduction_has_no_epilogue():
    text = "e = Exp(x)  s = ReduceSum(e)  y = Sqrt(s)"
    plan = compiled(graph_model(text, {"x": (1 << 22,)}), device="orin-nano").plan
    operators = [[node.split()[0] for node in x.nodes] for x in plan.launches]
    assert operators == [["Exp", "ReduceSum"], ["ReduceSum", "Sqrt"]]


def test_a_training_project_tells_its_passes_and_its_gradients_apart():
    options = {"train": ["*"], "criteria": {"probabilities": "cross-entropy"}}
    plan = compiled(LENET, name="lenet5", **options).plan
    names = [x.name for x in plan.entry_points["backward"].launches]
    assert names[0] == "conv1_forward" and any(x.endswith("_backward") for x in names)
    assert all(re.search("_forward|_backward|weight_grad", x) for x in names)
    assert {"conv1_weights_grad", "dense2_bias_grad"} <= identifiers(plan, "training")
    assert "dense2_weights_master" in identifiers(plan, "weights")
    comments = launch_comments(plan)
    assert all(name in comments[x.name] for x in plan.all_launches for name in x.writes)


@pytest.mark.parametrize(
    "advice",
    ["--arch", "fp16", "cache", "capacity", "state included", "in use", "largest dim", "AdamW"],
)
def test_a_plain_header_gives_no_advice_for_other_models(advice):
    assert advice not in header(graph_model("y = Relu(x)", {"x": (8,)}), arch=["sm_87"])


def test_a_header_gives_the_advice_that_applies():
    text = "t = MatMul(x, w)  y = MatMul(t, w)  later = Tanh(state)"
    inputs = {"x": ("rows", 256), "state": (1, 256)}
    model = graph_model(text, inputs, ["y", "later"], {"w": weights(256, 256)})
    found = header(model, dims={"rows": "1..300"}, states={"later": "state"}, **ORIN)
    for advice in ("too large for fp16", "faults are: OVERFLOW.", "in use", "largest dimensions"):
        assert advice in found
    assert "NET_ERROR_CACHE_FULL = 16, /* never for this model */" in found


def test_a_quantised_layer_names_its_scales_its_zero_points_and_its_bias():
    text = """a = DequantizeLinear(x, step, zero)  f = DequantizeLinear(w, step)
        [dense] t = MatMul(a, f)  c = DequantizeLinear(b, step)  u = Add(t, c)
        y = QuantizeLinear(u, step, zero)"""
    given = {"step": np.float32(0.05), "zero": np.int8(3), "b": np.arange(16, dtype=np.int8)}
    given["w"] = (20 * normal(32, 16)).astype(np.int8)
    result = compiled(graph_model(text, {"x": (np.int8, (2, 32))}, (), given))
    roles = {re.sub(r"_\d+$", "", name) for name in identifiers(result.plan, "weights")}
    assert {"dense_weights", "dense_bias", "dense_scale", "dense_zero_point"} <= roles
    assert "dense_constant" not in roles
