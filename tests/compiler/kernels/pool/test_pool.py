"""Pools whose windows overlap, on the cpu back end."""

import pytest
from support import assert_close, compile_and_run, compiled, graph_model, normal, onnxruntime_run
from support.kernel_checks import check

from benchmarks.models.detectors import pyramid_pools
from benchmarks.models.layers import overlapping_pools, weights


def test_pools_take_two_passes(tmp_path, monkeypatch):
    monkeypatch.setattr("nncc.compiler.kernels.pool.chain.MOST_POOLS", 1)
    model = overlapping_pools(("batch", 5, "height", 23))
    dims = {"batch": "1..3", "height": "9..90"}
    options = {"device": "orin-nano", "precision": "fp16", "dims": dims}
    launches = compiled(model, **options).program.launches
    assert [y.template for x in launches for y in x.functors].count("pool") == 5
    check(tmp_path, model, {"x": normal(2, 5, 19, 23)}, **options)


ORIN = {"device": "orin-nano", "precision": "fp16"}


def templates(model, **options):
    launches = compiled(model, **ORIN | options).program.launches
    return [functor.template for launch in launches for functor in launch.functors]


@pytest.mark.parametrize(("windows", "chained"), [((5, 5, 5), True), ((13, 5, 9), False)])
def test_the_pools_of_a_pyramid_take_one_launch(windows, chained):
    model = pyramid_pools((1, 64, 20, 20), windows, chained, channels=128)
    assert templates(model) == ["gemm", "pool_chain", "gemm"]


@pytest.mark.parametrize(("precision", "chained"), [("fp16", True), ("fp32", False)])
def test_the_pools_of_a_pyramid_at_any_size(tmp_path, precision, chained):
    model = pyramid_pools(("batch", 3, "height", "width"), (3, 7, 5), chained, channels=24)
    options = {
        "precision": precision,
        "dims": {"batch": "1..2", "height": "1..20", "width": "1..20"},
    }
    assert "pool_chain" in templates(model, **options)
    cases = ({"x": normal(*shape)} for shape in ((2, 3, 19, 20), (1, 3, 2, 5)))
    check(tmp_path, model, *cases, **ORIN | options)


def test_a_pool_whose_result_is_needed_before_the_next_stays_apart():
    window = "kernel_shape = [5, 5], pads = [2, 2, 2, 2]"
    text = f"""a = Conv(x, w)  b = MaxPool<{window}>(a)  c = Conv(b, w)  d = MaxPool<{window}>(b)
        e = Concat<axis = 1>(c, d)  y = Conv(e, mix)"""
    known = {"w": weights(32, 32, 1, 1), "mix": weights(8, 64, 1, 1)}
    model = graph_model(text, {"x": (1, 32, 20, 20)}, "y", known)
    assert "pool_chain" not in templates(model)


def test_a_map_too_large_for_shared_memory_takes_a_launch_for_each_pool():
    assert templates(pyramid_pools((1, 8, 80, 80))).count("pool") == 3


def test_later_pools_do_not_read_what_the_launch_of_the_first_keeps_to_itself():
    window = "kernel_shape = [3, 3], pads = [1, 1, 1, 1]"
    text = f"""t = Conv<pads = [1, 1, 1, 1]>(x, w)  a = MaxPool<{window}>(t)  y = Conv(a, v)
        b = MaxPool<{window}>(a)  c = MaxPool<{window}>(b)  e = Concat<axis = 1>(b, c)
        z = Conv(e, mix)"""
    known = {"w": weights(16, 16, 3, 3), "v": weights(16, 16, 1, 1), "mix": weights(8, 32, 1, 1)}
    model, inputs = graph_model(text, {"x": (1, 16, 20, 20)}, "yz", known), normal(1, 16, 20, 20)
    assert "conv_pool" in templates(model)
    got = compile_and_run(model, {"x": inputs}, **ORIN)
    assert_close(got, onnxruntime_run(model, {"x": inputs}), "fp16")
