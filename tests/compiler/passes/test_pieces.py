"""A detector's decoding, and other work that moves through a Concat to the layers before it."""

import re

import numpy as np
import pytest
from support import compiled, graph_model, normal
from support.kernel_checks import check

import nncc
from benchmarks.models.detectors import yolo11_head
from benchmarks.models.layers import weights
from nncc.tools.verify import verify

ORIN = {"device": "orin-nano", "precision": "fp16"}
RANGES = {"batch": "1..2", "height": "32..640", "width": "32..640"}


def running(plan, node):
    return [x for x in plan.launches if any(f'"{node}"' in name for name in x.nodes)]


@pytest.mark.parametrize("dims", [RANGES, {"batch": 2, "height": 640, "width": 640}])
def test_the_last_layers_write_the_scores_and_one_launch_the_boxes(dims):
    result = compiled(yolo11_head(("batch", 3, "height", "width")), dims=dims, **ORIN)
    plan, anchors = result.plan, 2 * 8400
    [boxes] = [x for x in plan.launches if x.kind in ("map", "reduce")]
    assert all(running(plan, x) == [boxes] for x in ("shares", "expected", "boxes"))
    assert boxes.bytes <= anchors * (64 * 2 + 4 * 4) + 8400 * 5 * 4  # with any table of anchors
    for level in range(3):
        [launch] = running(plan, f"logits{level}")
        assert plan.outputs[0].identifier in launch.writes and launch in running(plan, "scores")
    # Each level has its own blocks, in which the bins are whole vectors and meet no seam.
    code = result.sources["src/kernels.cuh"].split(f"{boxes.kernel}(")[0].rsplit('extern "C"', 2)[1]
    assert len(re.findall(r"^struct ", code, re.MULTILINE)) == 3
    assert "load<8>(sides0" in code and not re.search(r"sides\d(_out)?\[", code)


def test_int8_leaves_the_expectation_in_floats(tmp_path):
    model = yolo11_head((1, 3, 64, 64), channels=16, classes=8)
    np.savez(data := tmp_path / "data.npz", x=normal(1, 3, 64, 64))
    options = ORIN | {"precision": "int8", "calibrate": data, "max_error": 1}
    plan = nncc.build(model, tmp_path / "project", **options).plan
    [boxes] = running(plan, "expected")
    assert running(plan, "shares") == [boxes] and running(plan, "box0")[0].mma == "int8"
    assert not any("Quantize" in node and "shares" in node for node in boxes.nodes)


def test_a_head_gives_the_right_boxes_at_any_size(tmp_path):
    model = yolo11_head(("batch", 3, "height", "width"), channels=8, classes=8)
    cases = ({"x": normal(*shape)} for shape in ((2, 3, 61, 90), (1, 3, 32, 32)))
    dims = RANGES | {"height": "32..96", "width": "32..96"}
    check(tmp_path, model, *cases, dims=dims, **ORIN)


def two_levels(last="y = Sigmoid(both)"):
    """The second level's layer waits for the first's input, so each has a launch of its own."""
    text = f"""t = Tanh(x)  a = MatMul(t, u)  h = MatMul(t, mix)  g = MatMul(h, mix)
        b = MatMul(g, v)  both = Concat<axis = 1>(a, b)  {last}"""
    known = {"u": weights(64, 40), "v": weights(64, 24), "mix": weights(64, 64), "k": [3]}
    return graph_model(text, {"x": (1500, 64)}, (), known | {"back": weights(24, 8)})


@pytest.mark.parametrize("last", ["y = Sigmoid(both)", "s = Sigmoid(both) y, at = TopK(s, k)"])
def test_verify_names_the_launch_that_wrote_a_wrong_piece(tmp_path, last):
    plan = nncc.build(two_levels(last), tmp_path, **ORIN).plan
    [first], [second] = running(plan, "a"), running(plan, "b")
    assert first is not second and {*first.writes} & {*second.writes}
    path = tmp_path / "src/kernels.cuh"
    path.write_text(path.read_text().replace("(1.0f + ", "(1.5f + ", 1))
    failed = {x.launch for x in verify(tmp_path, "cpu").checks if x.problem and x.launch}
    assert failed == {first.name}


def test_a_layer_with_another_reader_keeps_its_result():
    model = two_levels("y = Sigmoid(both) z = MatMul(b, back)")
    model.graph.output.add(name="y")
    plan = compiled(model, **ORIN).plan
    stored = {view.name for launch in plan.launches for view in launch.results}
    assert "b" in stored and "a" not in stored


def test_a_pool_after_a_concat_joins_both_convolutions(tmp_path):
    text = """s = Conv(x, squeeze)  a = Conv(s, one)  b = Conv<pads = [1, 1, 1, 1]>(s, three)
        c = Relu(a)  d = Relu(b)  both = Concat<axis = 1>(c, d)
        p = MaxPool<kernel_shape = [3, 3], strides = [2, 2]>(both)  y = Conv(p, last)"""
    shapes = {"squeeze": (16, 3, 1, 1), "one": (64, 16, 1, 1), "three": (64, 16, 3, 3)}
    known = {x: weights(*shape) for x, shape in (shapes | {"last": (8, 128, 1, 1)}).items()}
    model = graph_model(text, {"x": (1, 3, 55, 55)}, (), known)
    plan = check(tmp_path, model, {"x": np.abs(normal(1, 3, 55, 55))}, **ORIN)
    assert sum(x.bytes for x in plan.launches) < 128 * 55 * 55 * 2  # less than the Concat itself


def test_layers_write_rows_that_are_not_aligned_an_element_at_a_time(tmp_path):
    """As in YOLOX, whose output has a box, an objectness and the scores in each row."""
    level = """box# = Conv(x#, u)  odds# = Conv(x#, v)  logits# = Conv(x#, w)
        scores# = Sigmoid(logits#)  all# = Concat<axis = 1>(box#, odds#, scores#)
        flat# = Reshape(all#, rows) """
    text = "".join(level.replace("#", n) for n in "01")
    text += "both = Concat<axis = 2>(flat0, flat1)  y = Transpose<perm = [0, 2, 1]>(both)"
    known = {x: weights(n, 16, 1, 1) for x, n in zip("uvw", (4, 1, 32), strict=True)}
    inputs = {"x0": normal(1, 16, 26, 26), "x1": normal(1, 16, 13, 13)}
    model = graph_model(text, inputs, "y", known | {"rows": [1, 37, -1]})
    program = compiled(model, **ORIN).program
    functors = [x for launch in program.launches for x in launch.functors]
    assert {x.settings["width"] for x in functors if x.sizes.get("N") == 32} == {1}
    plan = check(tmp_path, model, inputs, **ORIN)
    assert plan.workspace_bytes == 0
