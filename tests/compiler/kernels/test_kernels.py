"""Every kernel path at awkward sizes, on the cpu back end."""

import json

import pytest
from support import (
    compiled,
    graph_model,
    normal,
)
from support.kernel_checks import check

from benchmarks.models.layers import attention_model, two_convolutions, weights


@pytest.mark.parametrize(("precision", "method"), [("fp16", "off"), ("fp32", "f4")])
def test_dynamic_sizes_keep_the_fast_paths(tmp_path, precision, method):
    model = two_convolutions(("batch", 4, "height", "width"), 16, 24)
    cases = [{"x": normal(*shape)} for shape in [(1, 4, 1, 3), (2, 4, 17, 6), (3, 4, 40, 40)]]
    dims = {"batch": "1..3", "height": "1..40", "width": "3..40"}
    plan = check(tmp_path, model, *cases, dims=dims, precision=precision, winograd=method)
    assert any("F16" in x.tile or x.kind == "winograd_gemm" for x in plan.launches)


def test_query_key_and_value_share_a_launch():
    plan = compiled(attention_model(128, 64, 6), archs=["sm_90"], precision="fp16").plan
    kinds = [launch.kind for launch in plan.launches if launch.kind != "map"]  # of the mask
    assert kinds == ["gemm", "attention", "gemm"]


@pytest.mark.usefixtures("unchained")
def test_concat_split_and_reshape_copy_nothing(tmp_path):
    model = graph_model(
        "a = Conv(x, w1) b = Conv(x, w2) r = Relu(b) c = Concat<axis = 1>(a, r) d = Conv(c, w3) "
        "e, f = Split<axis = 1, num_outputs = 2>(d) g = Conv(f, w4) y = Flatten(g)",
        {"x": (1, 8, 31, 33)},
        initializers={"w1": weights(16, 8, 1, 1), "w2": weights(24, 8, 1, 1)}
        | {"w3": weights(32, 40, 1, 1), "w4": weights(9, 16, 1, 1)},
    )
    plan = check(tmp_path, model, {"x": normal(1, 8, 31, 33)}, precision="fp16")
    assert len(plan.launches) == 3 and "map" not in [launch.kind for launch in plan.launches]


@pytest.mark.parametrize(
    ("shape", "axes"), [((3, 70001), [1]), ((2, 8, 131, 127), [2, 3]), ((67, 5, 12), [0])]
)
def test_long_and_strided_rows(tmp_path, shape, axes):
    model = graph_model(
        "m = ReduceMean(x, axes) d = Sub(x, m) s = Mul(d, d) v = ReduceMax(s, axes) y = Div(d, v)",
        {"x": shape},
        initializers={"axes": axes},
    )
    assert check(tmp_path, model, {"x": normal(*shape)}).launches


def test_output_is_byte_identical_whatever_was_built_before():
    model = two_convolutions(("batch", 4, 9, 9), 16, 24)
    first = compiled(model, dims={"batch": "1..64"})
    compiled(attention_model(9, 8))
    second = compiled(model, dims={"batch": "1..64"})
    assert (first.plan, first.sources) == (second.plan, second.sources)
    assert json.dumps(list(first.weights)) == json.dumps(list(second.weights))
