"""--precision int8 on a float model, from the user's data."""

import re

import numpy as np
import pytest
from support import assert_close, graph_model, models_folder, normal, onnxruntime_run, real_model
from support.mutants import Subject

import nncc
from benchmarks.models.layers import weights
from nncc.api import pack_weights
from nncc.errors import MismatchError, NnccError
from nncc.precision import search
from nncc.tools.evaluate import evaluate
from nncc.tools.verify import verify

DATA = normal(12, 3, 20, 20)


def network(first=1.0):
    shapes = {"w1": (32, 3, 3, 3), "w2": (32, 32, 3, 3), "w3": (10, 32, 1, 1)}
    given = {name: weights(*shape) for name, shape in shapes.items()}
    text = """[first] a = Conv<pads = [1, 1, 1, 1]>(x, w1)  b = Relu(a)
        [second] c = Conv<pads = [1, 1, 1, 1]>(b, w2)  d = Add(c, b)  e = Relu(d)
        [third] y = Conv(e, w3)"""
    return graph_model(text, {"x": (1, 3, 20, 20)}, (), given | {"w1": first * given["w1"]})


def build(folder, model=None, data=None, **options):
    np.savez(folder / "data.npz", **({"x": DATA} if data is None else data))
    options |= {"precision": "int8", "calibrate": folder / "data.npz", "device": "orin-nano"}
    return nncc.build(model or network(), folder / "project", **options)


def test_it_stays_near_the_float_model_and_says_how_near(tmp_path):
    steps = []
    built = build(tmp_path, progress=lambda *step: steps.append(step))
    subject = Subject(tmp_path / "project")
    assert subject.passes_verify() and subject.passes_selftest()
    assert {x.dtype for x in built.plan.buffers if x.space == "arena"} == {"uint8"}
    with nncc.load(tmp_path / "project", "cpu") as session:
        got, want = session.run({"x": DATA[:1]}), onnxruntime_run(network(), {"x": DATA[:1]})
    distance = np.linalg.norm(got["y"] - want["y"]) / np.linalg.norm(want["y"])
    said = float(re.search(r'"y" is off by up to ([\d.]+)%', built.notes[-1])[1]) / 100
    assert distance == pytest.approx(said, rel=0.2) and distance < 0.03
    assert "the arithmetic is 100% int8" in built.notes and ("calibrating", 0, 12) in steps
    assert "100% int8" in (tmp_path / "project/README.md").read_text()


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_a_layer_can_be_kept_out(tmp_path, precision):
    plan = build(tmp_path, **{f"keep_{precision}": ["sec*"]}).plan
    assert [(x.name, x.to) for x in plan.raised] == [('Conv "second"', precision)]
    assert {x.precision for x in plan.arithmetic} == {precision, "int8"}


def test_a_tighter_bound_raises_layers_and_check_repeats_the_choice(tmp_path):
    built = build(tmp_path, max_error=0.01)
    assert 0 < len(built.plan.raised) < 3 and "fp16 because int8 would" in built.notes[-2]
    assert built.plan.raised[0].name in (tmp_path / "project/README.md").read_text()
    result = evaluate(tmp_path / "project", {"x": DATA[:4]}, backend="cpu")
    assert 0.001 < result.outputs["y"].error < result.max_error == 0.01
    steps = []
    build(tmp_path, max_error=0.01, check=True, progress=lambda *step: steps.append(step))
    assert not steps  # It has not searched again.
    with pytest.raises(MismatchError, match="drifted"):
        build(tmp_path, check=True)


def test_eval_and_verify_judge_by_the_float_model(tmp_path):
    build(tmp_path, data={"x": 1000 * DATA})
    result = evaluate(tmp_path / "project", {"x": DATA[:2]}, backend="cpu")
    assert result.outputs["y"].error > 0.5
    with pytest.raises(MismatchError, match="agreement, 0,"):
        result.require(None, 0.99, None)
    np.savez(real := tmp_path / "real.npz", x=DATA[:1])
    [failure] = verify(tmp_path / "project", "cpu", inputs=real).failures
    assert "--max-error is 0.05" in failure.problem


def test_new_weights_that_break_the_bound_are_refused(tmp_path):
    build(tmp_path)
    first, second, last = (retrained := network()).graph.initializer
    for tensor in (first, second):  # The outputs become small differences of large values.
        array = np.frombuffer(tensor.raw_data, np.float32).reshape(2, -1)
        tensor.raw_data = np.stack([array[0], array[0] + 0.01 * array[1]]).tobytes()
    half = weights(10, 16)
    last.raw_data = np.concatenate([half, -half], 1).tobytes()
    with pytest.raises(NnccError, match=r"precisions of the shipped code.*--max-error is 0.05"):
        pack_weights(
            retrained, tmp_path / "project", tmp_path / "new.bin", calibrate=tmp_path / "data.npz"
        )
    assert not (tmp_path / "new.bin").exists()


def test_new_scales_are_new_weights_for_the_same_code(tmp_path):
    build(tmp_path)
    np.savez(tmp_path / "more.npz", x=(x := 3 * DATA + 2))
    file = tmp_path / "project/weights.bin"
    pack_weights(network(1.5), tmp_path / "project", file, calibrate=tmp_path / "more.npz")
    with nncc.load(tmp_path / "project", "cpu") as session:
        assert_close(session.run({"x": x[:1]}), onnxruntime_run(network(1.5), {"x": x[:1]}), 0.1)


def test_a_tensor_that_never_changes_has_a_scale(tmp_path):
    build(tmp_path, network(first=0.0))
    with nncc.load(tmp_path / "project", "cpu") as session:
        assert not session.run({"x": DATA[:1]})["y"].any()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({}, '"x"'),
        ({"x": DATA[:0]}, 'samples: 0 in "x"'),
        ({"images": DATA, "more": DATA}, '"images"'),
        ({"x": DATA[:, :, :19]}, "19"),
        ({"x": 0 * DATA}, 'every value of "x" is 0'),
        (
            {"x": np.where(DATA[3, 1, 2, 0] == DATA, np.nan, DATA)},
            r"sample 3 .* nan at \[1, 2, 0\]",
        ),
    ],
)
def test_bad_data_is_named(tmp_path, data, message):
    with pytest.raises(NnccError, match=message):
        build(tmp_path, data=data)
    assert not (tmp_path / "project").exists()


def test_what_is_missing_is_shown(tmp_path):
    with pytest.raises(NnccError) as raised:
        nncc.build(network(), tmp_path / "project", precision="int8")
    assert "add --calibrate" in raised.value.hint


def test_lenet_keeps_its_accuracy(tmp_path):
    digits = np.load(models_folder() / "mnist_1000.npz")
    model, [port] = real_model("lenet5_keras")
    images = np.pad(digits["images"], [(0, 0), (2, 2), (2, 2)])[..., None] / np.float32(255)
    build(tmp_path, model, {port: images[:100]}, shapes={port: (100, 32, 32, 1)})
    with nncc.load(tmp_path / "project", "cpu") as session:
        got = np.concatenate(
            [y for x in np.split(images, 10) for y in session.run({port: x}).values()]
        )
    [want] = onnxruntime_run(model, {port: images}).values()
    right, before = (np.mean(y.argmax(1) == digits["labels"]) for y in (got, want))
    assert before > 0.9 and right >= before - 0.01


def test_layers_leave_int8_if_the_plan_misses_what_their_trials_promised(tmp_path, monkeypatch):
    aims, choose = [], search.quantise

    def trusting_at_first(data, options, reducible, aim):
        aims.append(aim)
        return choose(data, options, reducible, aim if aims[1:] else 1)

    monkeypatch.setattr(search, "quantise", trusting_at_first)
    model = graph_model("y = MatMul(x, w)", {"x": (64, 64)}, (), {"w": normal(64, 64)})
    np.savez(data := tmp_path / "data.npz", x=normal(64, 64, seed=1))
    plan = nncc.build(model, tmp_path / "p", precision="int8", calibrate=data, max_error=2e-3).plan
    assert aims[1] < aims[0] and plan.raised
