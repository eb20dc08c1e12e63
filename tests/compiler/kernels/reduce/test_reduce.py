"""Maps and reductions in every arrangement, long rows in parts, and small stages as steps."""

import numpy as np
import pytest
from support import (
    assert_close,
    assert_matches_onnxruntime,
    compile_and_run,
    compiled,
    graph_model,
    normal,
    offered,
    onnxruntime_run,
    write_tuning,
)

import nncc
from benchmarks.models.layers import weights
from nncc.compiler.ir.program.choices import Choice, Configuration, TuningKey
from nncc.tools.verify import verify

ORIN = {"device": "orin-nano"}


def check(folder, model, *cases, **options):
    """Holds every case to onnxruntime, and verifies each launch in both orders of its threads."""
    plan = nncc.build(model, folder / "project", **ORIN, **options).plan
    with nncc.load(folder / "project", "cpu") as session:
        for inputs in cases:
            assert_close(session.run(inputs), onnxruntime_run(model, inputs), plan.precision)
    verify(folder / "project", "cpu").raise_for_failure()
    return plan


def kinds(plan):
    return [launch.kind for launch in plan.launches]


def between_convolutions(text, shape, channels, **initializers):
    """So that `text`, from a to b, reads and writes channels last."""
    initializers |= {"w": weights(channels, shape[1], 1, 1), "v": weights(16, channels, 1, 1)}
    initializers |= {"gain": normal(channels), "shift": normal(channels, seed=1)}
    return graph_model(f"a = Conv(x, w) {text} y = Conv(b, v)", {"x": shape}, (), initializers)


NORMALISATIONS = {
    "instance": "b = InstanceNormalization(a, gain, shift)",
    "group": "b = GroupNormalization<num_groups = 3>(a, gain, shift)",
    "group as PyTorch exports it": "g = Reshape(a, groups) s = Shape(a) "
    "n = InstanceNormalization(g, ones, zeros) r = Reshape(n, s) b = Relu(r)",
}
GROUPS = {"groups": [0, 3, -1], "ones": np.ones(3, np.float32), "zeros": np.zeros(3, np.float32)}


@pytest.mark.parametrize("name", NORMALISATIONS)
def test_a_large_image_is_normalised_in_two_launches(name):
    model = between_convolutions(NORMALISATIONS[name], (1, 8, 203, 317), 48, **GROUPS)
    methods = (x for found in offered(model, "method", precision="fp16", **ORIN) for x in found)
    apart = [x for x in methods if "statistic" in x.key.data and str(x.configuration) == "apart"]
    plan = compiled(model, apart, precision="fp16", **ORIN).plan
    assert kinds(plan)[1:-1] == ["reduce_parts", "reduce"]


@pytest.mark.parametrize(
    ("name", "precision"), [("instance", "fp16"), ("group as PyTorch exports it", "fp32")]
)
def test_parts_at_every_size_of_a_range(tmp_path, name, precision):
    model = between_convolutions(NORMALISATIONS[name], ("n", 2, "h", 53), 24, **GROUPS)
    cases = [{"x": normal(n, 2, h, 53)} for n, h in [(1, 1), (2, 7), (1, 61)]]
    options = {"dims": {"n": "1..2", "h": "1..61"}, "precision": precision}
    parts = [x for choices in offered(model, "method", **ORIN, **options) for x in choices]
    tuning = write_tuning(
        tmp_path / "tuning.json", [x for x in parts if str(x.configuration) == "parts"]
    )
    assert "reduce_parts" in kinds(check(tmp_path, model, *cases, tuning=tuning, **options))


def test_one_pass_keeps_a_small_variance_beside_a_large_mean_or_an_outlier():
    x = normal(1, 3, 301, 299)
    x[0, 0] += 1000
    x[0, 1, 0, 0] = 3000
    x[0, 2] = 5
    model = graph_model(
        "y = InstanceNormalization(x, one, one)", {"x": x}, (), {"one": np.ones(3, np.float32)}
    )
    assert kinds(compiled(model, **ORIN).plan) == ["reduce_parts", "reduce"]
    exact = x.astype(float) - x.mean((2, 3), float, keepdims=True)
    exact = exact / np.sqrt(exact.var((2, 3), keepdims=True) + 1e-5) + 1
    np.testing.assert_allclose(compile_and_run(model, {"x": x}, **ORIN)["y"], exact, 1e-5, 3e-4)


def test_a_reduction_that_waits_for_another_takes_another_launch(tmp_path):
    model = graph_model("y = Softmax(x)", {"x": (1, 150_001)})
    plan = check(tmp_path, model, {"x": normal(1, 150_001)})
    assert kinds(plan) == ["reduce_parts", "reduce_parts", "reduce"]


def test_interleaved_groups_within_a_warp_and_across_warps(tmp_path):
    """One softmax down the columns for each thread group, which a tuning file forces."""
    sizes = [(5, 12), (37, 20), (150, 44), (531, 7), (700, 72)]
    inputs = {f"x{n}": normal(3, *size) for n, size in enumerate(sizes)}
    text = "".join(f"y{n} = Softmax<axis = 1>(x{n}) " for n in range(len(sizes)))
    model = graph_model(text, inputs, [f"y{n}" for n in range(len(sizes))])
    chosen = [
        max(choices, key=lambda x: (x.configuration.interleaved, x.configuration.group_size))
        for choices in offered(model, **ORIN)
    ]
    plan = check(tmp_path, model, inputs, tuning=write_tuning(tmp_path / "tuning.json", chosen))
    tiles = [choice.configuration for choice in chosen]
    assert {tile.group_size * tile.interleaved > 32 for tile in tiles if tile.interleaved > 1} == {
        False,
        True,
    }
    source = (tmp_path / "project/src/kernels.cuh").read_text()
    assert all(
        f"/*Size=*/{x.group_size}, /*Interleaved=*/{x.interleaved}>" in source
        for x in tiles
        if x.interleaved > 1
    )
    assert set(kinds(plan)) == {"reduce"}


def test_what_follows_a_stored_pool_is_one_softmax():
    text = "p = GlobalAveragePool(x) f = Flatten(p) y = Softmax(f)"
    program = compiled(graph_model(text, {"x": (1, 1000, 13, 13)}), **ORIN).program
    assert len(program.stages) == 2


SQUEEZE_AND_EXCITE = (
    "p = GlobalAveragePool(a) c = Conv(p, down) r = Relu(c) e = Conv(r, up, shift) "
    "s = HardSigmoid(e) b = Mul(a, s)"
)


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_blocks_repeat_the_small_steps_and_divide_the_last(tmp_path, precision):
    factors = {"down": weights(7, 40, 1, 1), "up": weights(40, 7, 1, 1)}
    model = between_convolutions(SQUEEZE_AND_EXCITE, (1, 64, "h", 23), 40, **factors)
    cases = [{"x": normal(1, 64, h, 23)} for h in (1, 29)]
    plan = check(tmp_path, model, *cases, dims={"h": "1..29"}, precision=precision)
    [steps] = [launch for launch in plan.launches if launch.kind == "megakernel_steps"]
    assert steps.grid[0] == 8 and len(steps.results) >= 3 and len(plan.launches) <= 4


def test_a_step_waits_for_what_is_too_large_to_join(tmp_path):
    """The wide GEMM reads the first step and feeds the last, so they cannot be one launch."""
    text = """a = MatMul(x, w) t = Tanh(a) wide = MatMul(t, out) r = Relu(wide) n = MatMul(r, back)
        s = Add(n, t) p = Softmax(s) y = MatMul(p, w)"""
    given = {"w": weights(9, 9), "out": weights(9, 40_001), "back": weights(9, 40_001).T}
    plan = check(tmp_path, graph_model(text, {"x": (5, 9)}, (), given), {"x": normal(5, 9)})
    assert kinds(plan)[-1] == "megakernel_steps" and len(plan.launches) >= 3


@pytest.mark.parametrize("name", ["instance", "group"])
def test_a_convolution_normalises_as_it_fetches(tmp_path, name):
    """Its padding must be zeros of the normalised image."""
    given = {"w": weights(24, 2, 1, 1), "v": weights(8, 24, 3, 3), "gain": normal(24)}
    text = f"a = Conv(x, w) {NORMALISATIONS[name]} y = Conv<pads = [1, 1, 1, 1]>(b, v)"
    model = graph_model(text, {"x": ("n", 2, "h", 53)}, (), given | {"shift": 3 + normal(24)})
    options = {"dims": {"n": "1..2", "h": "1..300"}, "precision": "fp16"}
    np.savez(tmp_path / "golden.npz", x=normal(1, 2, 19, 53))
    options["golden"] = [tmp_path / "golden.npz"]
    plan = check(tmp_path, model, {"x": normal(2, 2, 11, 53)}, **options)
    assert kinds(plan)[1:] == ["reduce_parts", "reduce", "conv"] and not plan.launches[2].results


def test_a_detectors_heads_are_gathered_in_pieces():
    sides = {"p": 53, "q": 27, "r": 13}
    text = "".join(f"{x}1 = Reshape({x}, flat) " for x in sides)
    text += "c = Concat<axis = 2>(p1, q1, r1) s = Sigmoid(c) y = Transpose<perm = [0, 2, 1]>(s)"
    inputs = {x: normal(1, 21, side, side) for x, side in sides.items()}
    model = graph_model(text, inputs, (), {"flat": [1, 21, -1]})
    [launch] = compiled(model, **ORIN).program.launches
    assert len(launch.functors) == 3
    assert_matches_onnxruntime(model, inputs, **ORIN)


def test_the_largest_integer_over_two_axes():
    x = (normal(3, 9, 5) * 50).astype(np.int32)
    model = graph_model("y = ReduceMax(x, axes)", {"x": x}, (), {"axes": [1, 2]})
    assert_matches_onnxruntime(model, {"x": x}, **ORIN)


def test_a_pinned_tile_holds_though_the_search_would_not_come_near_it(tmp_path):
    tile = Configuration(width=1, transposed=False, group_size=2, interleaved=1)
    model = graph_model("y = Softmax(x)", {"x": (64, 1024)})
    assert tile not in [x.configuration for found in offered(model, **ORIN) for x in found]
    tuning = write_tuning(tmp_path / "tuning.json", [Choice(TuningKey(about="tile"), tile)])
    [launch] = compiled(model, tuning=tuning, **ORIN).program.launches
    assert launch.choices[-1].configuration == tile
