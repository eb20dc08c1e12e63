"""Runs of small layers that share a launch, and keep their results in shared memory."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from support import assert_close, compiled, normal, offered, onnxruntime_run, write_tuning

import nncc
from benchmarks.models import stacks
from nncc.backends.session import Session
from nncc.compiler.kernels.common.candidate import Family
from nncc.compiler.kernels.families import FAMILIES
from nncc.compiler.kernels.stack import family, tiles
from nncc.errors import NnccError
from nncc.project.files import write_project
from nncc.tools.verify import verify

ORIN = {"device": "orin-nano", "precision": "fp16"}
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture
def longest(monkeypatch):
    """Makes the longest stacks win, with tiles of this height and width."""

    def candidates(stage, context):
        context = replace(context, least={})
        for x in family.candidates(stage, context):
            yield replace(x, cost=x.cost - 1000 * len(x.stages) ** 2)

    def force(*rectangle, slices=1):
        monkeypatch.setattr(tiles, "SLICES", (slices,))

        def clipped(images, size, processors):
            return [tuple(map(min, size, rectangle))]

        monkeypatch.setattr(tiles, "_rectangles", clipped)
        monkeypatch.setattr(family, "search", tiles.search.__wrapped__)
        families = [x for x in FAMILIES if x.candidates is not family.candidates]
        families.append(Family(candidates))
        monkeypatch.setattr("nncc.compiler.schedule.candidates.FAMILIES", families)

    return force


def layers_of(plan):
    """The convolutions and pools in each stack."""
    stacked = (x.nodes for x in plan.launches if x.kind == "stack")
    return [sum(node.startswith(("Conv", "MaxPool")) for node in nodes) for nodes in stacked]


@pytest.mark.parametrize(
    ("network", "shape", "tile", "layers"),
    [
        (stacks.first_layers, (2, 3, 45, 38), (5, 4), [6]),
        (stacks.inverted_residuals, (1, 5, 10, 13), (9, 6), [7]),
        slow(stacks.pooled_blocks, (1, 3, 14, 18), (9, 9), [6]),
        (stacks.pooled_blocks, (1, 3, 15, 18), (3, 5), [2, 4]),  # the pool would not reach a row
        (stacks.grouped, (1, 4, 9, 11), (5, 7), [5]),
        slow(stacks.focused, (1, 3, 26, 30), (4, 5), [2]),
        slow(stacks.one_row, (2, 12, 50), (1, 21), [5]),
    ],
)
def test_layers_share_a_launch(tmp_path, longest, network, shape, tile, layers):
    longest(*tile)
    model, inputs = network(shape), {"x": normal(*shape)}
    assert layers_of(nncc.build(model, tmp_path, **ORIN).plan) == layers
    with nncc.load(tmp_path, "cpu") as session:
        assert_close(session.run(inputs), onnxruntime_run(model, inputs), "fp16")
    verify(tmp_path, "cpu").raise_for_failure()


@pytest.mark.parametrize(("precision", "tile"), [("fp16", (4, 16)), slow("bf16", (16, 3))])
def test_ranges_of_sizes(tmp_path, longest, precision, tile):
    longest(*tile)
    model = stacks.first_layers(("batch", 3, "height", "width"))
    dims = {"batch": "1..2", "height": "4..40", "width": "4..34"}
    result = compiled(model, **ORIN | {"precision": precision, "dims": dims})
    assert layers_of(result.plan) == [6]
    write_project(result, tmp_path)
    with Session(tmp_path, "cpu", runs=1) as session:
        for shape in (2, 3, 40, 34), (1, 3, 4, 5), (1, 3, 23, 18):
            inputs = {"x": normal(*shape)}
            assert_close(session.run(inputs), onnxruntime_run(model, inputs), precision)


@pytest.mark.parametrize(("tile", "slices"), [slow((7, 7), 4), ((4, 5), 2)])
def test_blocks_divide_the_channels_and_pool_them(tmp_path, longest, tile, slices):
    longest(*tile, slices=slices)
    model, inputs = stacks.squeezed(shape := (2, 5, 7, 7)), {"x": normal(*shape)}
    [launch] = (x for x in nncc.build(model, tmp_path, **ORIN).plan.launches if x.kind == "stack")
    assert f"n_blocks {slices}" in launch.tile and "with a statistic" in launch.tile
    with nncc.load(tmp_path, "cpu") as session:
        assert_close(session.run(inputs), onnxruntime_run(model, inputs), "fp16")
    verify(tmp_path, "cpu").raise_for_failure()


@pytest.mark.parametrize("reader", ["InstanceNormalization(c, w2b, w3b)", slow("GlobalMaxPool(c)")])
def test_a_statistic_leaves_out_what_lies_past_the_image(tmp_path, longest, reader):
    longest(8, 12)
    model = stacks.network(
        f"a = Conv(x, w1) b = Conv<group = 16, {stacks.SAME}>(a, w2) c = Conv(b, w3, w1b) "
        f"n = {reader} y = Conv<group = 16, {stacks.SAME}>(n, w2)",
        shape := (2, 4, 45, 50),
        ["y"],
        w1=(16, 4, 1, 1),
        w2=(16, 1, 3, 3),
        w3=(16, 16, 1, 1),
    )
    result, inputs = compiled(model, **ORIN), {"x": normal(*shape)}
    assert any(x.kind == "stack" and "with a statistic" in x.tile for x in result.plan.launches)
    write_project(result, tmp_path)
    with Session(tmp_path, "cpu", runs=1) as session:
        assert_close(session.run(inputs), onnxruntime_run(model, inputs), "fp16")


def test_an_overflow_between_two_layers_is_a_fault(tmp_path, longest):
    longest(4, 4)
    write_project(compiled(stacks.first_layers(shape := (1, 3, 30, 30)), **ORIN), tmp_path)
    with Session(tmp_path, "cpu", runs=1) as session, pytest.raises(NnccError, match="for fp16"):
        session.run({"x": np.full(shape, 6e4, np.float32)})


def test_an_infinity_reaches_only_what_the_model_gives_it_to(tmp_path, longest):
    """B has zeros for a tap of the first layer, for padded channels, and for other groups."""
    longest(4, 5)
    model = stacks.network(
        f"a = Conv<strides = [2, 2], {stacks.SAME}>(x, w1) t = Mul(a, gates) r = Relu(t) "
        f"b = Conv<group = 12, {stacks.SAME}>(r, w2) c = Conv<group = 4>(b, w3) "
        f"d = Conv<group = 8, {stacks.SAME}>(c, w4) y = Conv<group = 16>(d, w5)",
        shape := (1, 3, 24, 28),
        ["y"],
        w1=(12, 3, 3, 3),
        gates=(12, 1, 1),
        w2=(12, 1, 3, 3),
        w3=(8, 3, 1, 1),
        w4=(16, 1, 3, 3),
        w5=(16, 1, 1, 1),
    )
    result = compiled(model, **ORIN)
    assert layers_of(result.plan) == [4]
    write_project(result, tmp_path)
    with Session(tmp_path, "cpu", runs=1) as session:
        for place in (0, 0, 6, 8), (0, 1, 12, 13), (0, 2, 23, 27):
            x = normal(*shape)
            x[place] = np.inf
            got, want = session.run({"x": x})["y"], onnxruntime_run(model, {"x": x})["y"]
            finite = np.isfinite(want)
            np.testing.assert_array_equal(got[~finite], want[~finite])
            assert_close(got[finite], want[finite], "fp16")


@pytest.mark.parametrize("method", ["stack", "separable", "apart"])
def test_a_tuning_file_chooses_among_the_methods(tmp_path, method):
    model = stacks.network(
        f"a = Conv(x, w1) s = Softmax<axis = 1>(a) b = Conv<group = 32, {stacks.SAME}>(s, w2) "
        "c = Conv(b, w3) y = Softmax<axis = 1>(c)",
        (1, 8, 40, 40),
        ["y"],
        w1=(32, 8, 1, 1),
        w2=(32, 1, 3, 3),
        w3=(24, 32, 1, 1),
    )
    methods = offered(model, "method", **ORIN)
    [choices] = (x for x in methods if "stack" in {str(y.configuration) for y in x})
    chosen = [x for x in choices if str(x.configuration) == method]
    plan = compiled(model, tuning=write_tuning(tmp_path / "tuning.json", chosen), **ORIN).plan
    assert {x.kind for x in plan.launches} & {"stack", "separable"} == {method} - {"apart"}


def test_the_first_layers_result_is_never_stored():
    plan = compiled(stacks.first_layers((1, 3, 256, 256)), **ORIN).plan
    first_result = 20 * 128 * 128 * 2
    assert len(plan.launches) <= 3
    assert sum(x.bytes for x in plan.launches) < 3 * 256 * 256 * 4 + 3 * first_result


@pytest.mark.parametrize(
    "options",
    [{"precision": "fp32"}, {"precision": "tf32"}, {"device": "xavier-nx"}, {"keep_fp32": ["*"]}],
)
def test_only_halves_on_tensor_cores_are_stacked(options):
    assert not layers_of(compiled(stacks.first_layers((1, 3, 32, 32)), **ORIN | options).plan)
