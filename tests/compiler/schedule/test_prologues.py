"""A normalisation or a gate runs in the GEMM that reads it, and a roll is a view."""

import pytest
from support import compiled, graph_model, normal
from support.kernel_checks import check
from support.training_project import assert_descends, opened

import nncc
from benchmarks.gpu_report.projects import encoder_layer
from benchmarks.models.layers import weights

ORIN = {"device": "orin-nano", "precision": "fp16"}


def kinds(plan):
    return [launch.kind for launch in plan.launches]


@pytest.mark.parametrize(("rows", "options"), [(150, {}), ("n", {"dims": {"n": "1..150"}})])
def test_a_gemm_normalises_its_rows_and_stores_them_for_a_residual(rows, options, tmp_path):
    cases = [{"x": normal(150, 24)}, *[{"x": normal(7, 24) + 9}] * bool(options)]
    plan = check(tmp_path, encoder_layer(rows), *cases, **ORIN | options)
    assert set(kinds(plan)) == {"gemm"}
    [host] = [x for x in plan.launches if "n" in [view.name for view in x.results]]
    assert len(host.results) > 1


def test_a_gate_is_multiplied_as_the_next_layer_loads_it(tmp_path):
    text = """h = Conv(x, u)  p = GlobalAveragePool(h)  d = Conv(p, down)  r = Relu(d)
        e = Conv(r, up)  g = Sigmoid(e)  m = Mul(h, g)  y = Conv(m, v)"""
    inputs = {"x": normal(1, 8, 14, 14)}
    given = {"u": weights(672, 8, 1, 1), "v": weights(112, 672, 1, 1)}
    given |= {"down": weights(28, 672, 1, 1), "up": weights(672, 28, 1, 1)}
    plan = check(tmp_path, graph_model(text, inputs, (), given), inputs, **ORIN)
    assert "m" not in [view.name for x in plan.launches for view in x.results]


def test_a_normalisation_keeps_its_launch_where_many_blocks_would_repeat_it():
    text = "a = MatMul(x, u)  n = LayerNormalization(a, g)  y = MatMul(n, w)"
    given = {"u": weights(16, 512), "g": weights(512), "w": weights(512, 4096)}
    model = graph_model(text, {"x": (2000, 16)}, (), given)
    assert kinds(compiled(model, **ORIN).plan) == ["gemm", "reduce", "gemm"]


def rolled(source, result, shift):
    """As PyTorch exports a roll along the axes 1 and 2."""
    step = """{y}_at = Constant<value_ints = [{shift}]>()
        {y}_axis = Constant<value_ints = [{axis}]>()
        {y}_end = Slice({x}, {y}_at, far, {y}_axis)  {y}_start = Slice({x}, zero, {y}_at, {y}_axis)
        {y} = Concat<axis = {axis}>({y}_end, {y}_start) """
    steps = (source, f"{result}_half", 1), (f"{result}_half", result, 2)
    return "".join(step.format(x=x, y=y, axis=axis, shift=shift) for x, y, axis in steps)


def shifted_windows(size=28, width=48):
    """Swin's shifted block, with a mean over each window in place of its attention."""
    count = size // 7
    text = f"""a = MatMul(x, u)  n = LayerNormalization(a, gain)  {rolled("n", "r", 3)}
        split = Reshape(r, grid)  t = Transpose<perm = [0, 1, 3, 2, 4, 5]>(split)
        windows = Reshape(t, rows)  v = MatMul(windows, w)  mixed = Softmax<axis = 1>(v)
        p = MatMul(mixed, w)  back = Reshape(p, tiles)
        joined = Transpose<perm = [0, 1, 3, 2, 4, 5]>(back)  s = Reshape(joined, whole)
        {rolled("s", "home", -3)}  y = Add(a, home)"""
    given = {"u": weights(8, width), "w": weights(width, width), "gain": normal(width)}
    given |= {"grid": [1, count, 7, count, 7, width], "tiles": [1, count, count, 7, 7, width]}
    given |= {"rows": [-1, 49, width], "whole": [1, size, size, width], "zero": [0], "far": [999]}
    inputs = {"x": normal(1, size, size, 8)}
    return graph_model(text, inputs, (), given), inputs


def test_rolls_take_no_launch(tmp_path):
    plan = check(tmp_path, *shifted_windows(), **ORIN)
    assert len(plan.launches) <= 5 and "map" not in kinds(plan)


def test_gradients_pass_through_a_roll(tmp_path):
    given = {"w": normal(1, 5, 6, 3), "zero": [0], "far": [999]}
    inputs, target = {"x": normal(1, 5, 6, 3, seed=1)}, normal(1, 5, 6, 3, seed=2)
    model = graph_model(f"a = Mul(x, w)  {rolled('a', 'y', 2)}", inputs, (), given)
    plan = nncc.build(model, tmp_path / "p", train=["w"], criteria={"y": "mse"}).plan
    with opened(tmp_path / "p", plan) as net:
        net.call("backward", inputs | {"y.target": target})
        assert_descends(model, inputs, {"y": target}, net.read("masters"), net.read("gradients"))
