"""No launch copies a part of a Concat, and a launch's bytes are those that it touches."""

import numpy as np
import pytest
from support import assert_matches_onnxruntime, compiled, graph_model, needs_nvcc, normal
from support.ptx.driver import assert_passes_on_ptx

import nncc
from nncc.compiler.ir.program.storage import main_load
from nncc.compiler.kernels.common.copy import copy_of
from nncc.tools.verify import verify

ORIN = {"device": "orin-nano", "precision": "fp16"}
INPUTS = {"x": normal(1, 8, 12, 16)}
PIXELS = 12 * 16


def model_of(text, shape=(1, 8, 12, 16), **layers):
    """Each layer is given by its filters, channels and kernel size."""
    weights = {
        name: normal(filters, depth, size, size, seed=n) / np.float32(size * depth**0.5)
        for n, (name, (filters, depth, size)) in enumerate(layers.items())
    }
    return graph_model(text, {"x": shape}, ["y"], weights | {"twice": np.float32([1, 1, 2, 2])})


def split_block(half, parts="a, b, c", **more):
    text = f"""s = Conv(x, w0)  t = Relu(s)  a, b = Split<axis = 1, num_outputs = 2>(t)
        u = Conv<pads = [1, 1, 1, 1]>(b, w1)  c = Add(u, b)
        joined = Concat<axis = 1>({parts})  y = Conv(joined, w2)"""
    depth = half * len(parts.split(","))
    return model_of(text, w0=(2 * half, 8, 1), w1=(half, half, 3), w2=(24, depth, 1), **more)


def pyramid(size, **more):
    """The skipped map goes to two Concats."""
    text = f"""s = Conv(x, w0)  skip = Relu(s)
        t = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(skip, w1)  small = Relu(t)
        large = Resize(small, , twice)  joined = Concat<axis = 1>(large, skip)
        u = Conv<pads = {[size // 2] * 4}>(joined, w2)  v = Relu(u)
        again = Concat<axis = 1>(v, skip)  y = Conv(again, w3)"""
    layers = {"w0": (16, 8, 1), "w1": (32, 16, 3), "w2": (32, 48, size), "w3": (24, 48, 1)}
    return model_of(text, **layers, **more)


def assert_only_layers(plan):
    assert all(any("Conv" in node for node in launch.nodes) for launch in plan.launches)


def buffers_of(plan):
    return {view.name: view.buffer for launch in plan.launches for view in launch.results}


def test_a_tensor_that_was_split_lies_in_the_concat(unchained):
    plan = compiled(split_block(32), **ORIN).plan
    assert_only_layers(plan)
    assert buffers_of(plan)["t"] == buffers_of(plan)["c"]
    assert_matches_onnxruntime(split_block(32), INPUTS, **ORIN)


def test_parts_that_would_share_sectors_lie_apart(unchained):
    plan = compiled(split_block(8), **ORIN).plan
    assert_only_layers(plan)
    assert buffers_of(plan)["t"] != buffers_of(plan)["c"]


@pytest.mark.parametrize("parts", ["a, c", "b, a, c"])
def test_a_layer_chooses_among_slices(parts):
    assert_only_layers(compiled(split_block(16, parts), **ORIN).plan)
    assert_matches_onnxruntime(split_block(16, parts), INPUTS, **ORIN)


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("shape", [(1, 8, 12, 16), ("n", 8, 12, 16)])
def test_a_layer_copies_an_enlarged_part_asynchronously(size, shape):
    options = ORIN | ({"dims": {"n": "1..3"}} if "n" in shape else {})
    found = compiled(model := pyramid(size, shape=shape), **options)
    assert_only_layers(found.plan)
    assert "return Source{small" in found.sources["src/kernels.cuh"]
    assert_matches_onnxruntime(model, INPUTS, **options)


@pytest.mark.parametrize("model", [split_block(16), pyramid(3)], ids=["split", "pyramid"])
def test_no_launch_copies_bytes(model, tmp_path):
    np.savez(data := tmp_path / "data.npz", **INPUTS)
    options = ORIN | {"precision": "int8", "max_error": 0.2}
    assert_only_layers(nncc.build(model, tmp_path / "p", calibrate=data, **options).plan)
    verify(tmp_path / "p", "cpu").raise_for_failure()


@needs_nvcc
def test_a_choice_of_source_passes_on_its_ptx(tmp_path):
    nncc.build(pyramid(3), tmp_path / "p", **ORIN)
    assert_passes_on_ptx(tmp_path / "p")


@pytest.mark.parametrize(("start", "end", "sectors"), [(16, 48, 2), (8, 16, 1), (8, 24, 2)])
def test_a_reader_of_a_slice_is_charged_for_its_sectors(start, end, sectors):
    text = f"""t = Conv(x, w0)  z = Conv<pads = [1, 1, 1, 1]>(t, w1)
        start = Constant<value_ints = [{start}]>()  end = Constant<value_ints = [{end}]>()
        axis = Constant<value_ints = [1]>()  part = Slice(t, start, end, axis)
        y = ReduceMax(part, axis)"""
    weights = {"w0": normal(64, 8, 1, 1), "w1": normal(16, 64, 3, 3)}
    model = graph_model(text, INPUTS, ["y", "z"], weights)
    launches = compiled(
        model, **ORIN, winograd="f2"
    ).plan.launches  # with which it shares no launch
    [largest] = (x for x in launches if 'ReduceMax "y"' in x.nodes)
    assert largest.bytes == PIXELS * (32 * sectors + 4)


def test_a_separable_block_interpolates_its_part_of_a_concat(tmp_path):
    """The map is so small that a launch for the Resize would cost more than computing it twice."""
    text = """s = Conv(x, w0)  skip = Relu(s)
        t = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(skip, w1)  small = Relu(t)
        large = Resize<mode = "linear">(small, , twice)  joined = Concat<axis = 1>(skip, large)
        u = Conv<group = 80, pads = [1, 1, 1, 1]>(joined, w2)
        v = Conv(u, w3)  last = Relu(v)  y = Conv<pads = [1, 1, 1, 1]>(last, w4)"""
    layers = {"w0": (16, 8, 1), "w1": (64, 16, 3), "w2": (80, 1, 3), "w3": (128, 80, 1)}
    plan = nncc.build(model_of(text, **layers, w4=(32, 128, 3)), tmp_path / "p", **ORIN).plan
    [launch] = (x for x in plan.launches if any("Resize" in node for node in x.nodes))
    assert launch.kind == "stack"
    verify(tmp_path / "p", "cpu").raise_for_failure()


@pytest.mark.parametrize("size", [1, 3])
def test_a_choice_of_source_costs_as_an_asynchronous_copy(size):
    program = compiled(pyramid(size), **ORIN).program
    [stage] = (x for x in program.stages if any("Resize" in str(node) for node in x.nodes))
    channels = program.layouts.sorted(stage.form.k, main_load(stage.form.a))
    copy = copy_of(stage.form.a, channels, stage.form.m, np.dtype(np.float16), program.layouts)
    assert (copy.asynchronous, copy.piece, copy.choices) == (True, 16, 1)
