"""Which layers an fp16 build raises to fp32, and why."""

import numpy as np
import pytest
from support import graph_model, normal, onnxruntime_run

import nncc
from benchmarks.models.layers import weights
from benchmarks.models.quantised import four_bit_product
from nncc.api import pack_weights
from nncc.check.backward.numeric import of_equal_size
from nncc.errors import NnccError

PIXELS = np.abs(normal(1, 16, 12, 12)) * 15000


def convolutions(first, second=1.0):
    text = """[first] a = Conv(x, w1) b = Relu(a) [second] c = Conv(b, w2) d = Relu(c)
        [third] e = Conv(d, w3) f = Relu(e) [fourth] y = Conv(f, w4)"""
    given = {"w1": first * weights(32, 16, 3, 3), "w2": second * weights(16, 32, 3, 3)}
    given |= {"w3": weights(64, 16, 3, 3), "w4": weights(64, 64, 3, 3)}
    return graph_model(text, {"x": PIXELS}, (), given)


def cancelling(gap):
    """The second layer subtracts features that differ by `gap` of their size."""
    half, other = weights(32, 64), weights(16, 32)
    given = {
        "w1": np.concatenate([half, half + gap * half[::-1]]).T,
        "w2": np.concatenate([other, -other], 1).T / np.float32(gap),
        "w3": weights(512, 16).T,
        "w4": weights(512, 512),
    }
    text = """[first] a = MatMul(x, w1) b = Relu(a) [second] c = MatMul(b, w2) d = Tanh(c)
        [third] e = MatMul(d, w3) f = Relu(e) [fourth] y = MatMul(f, w4)"""
    return graph_model(text, {"x": (64, 64)}, (), given)


def build(folder, model, x=None, **options):
    if x is not None:
        np.savez(options.setdefault("golden", folder / "golden.npz"), x=x)
    return nncc.build(model, folder / "p", precision="fp16", device="orin-nano", **options)


def error(folder, model, x):
    with nncc.load(folder / "p", "cpu") as session:
        got, want = session.run({"x": x})["y"], onnxruntime_run(model, {"x": x})["y"]
    return np.linalg.norm(got - want) / np.linalg.norm(want)


@pytest.mark.parametrize(
    ("model", "x", "reason"),
    [
        (convolutions(8, 1e-3), PIXELS, "fp16's limit on the golden inputs"),
        (convolutions(1e-4, 1e4), PIXELS * np.float32(2e-8), "beyond --max-error"),
        (cancelling(0.003), normal(64, 64), "beyond --max-error"),
    ],
    ids=["overflow", "underflow", "cancellation"],
)
def test_only_the_layers_that_need_it_are_raised(tmp_path, model, x, reason):
    built = build(tmp_path, model, x)
    assert any(reason in note for note in built.notes)
    assert "fp16" in built.plan.shares and error(tmp_path, model, x) < 0.02
    build(tmp_path, model, x, check=True)


def test_noise_raises_a_layer_only_for_its_range(tmp_path):
    assert not build(tmp_path, cancelling(0.003)).plan.raised
    built = build(tmp_path, convolutions(1e5, 1e-5), force=True)
    assert {x.reason for x in built.plan.raised} == {
        "values come near or past fp16's limit on seeded noise"
    }


def test_a_bound_that_cannot_be_met_names_a_layer(tmp_path):
    with pytest.raises(NnccError, match="even with every layer in fp32") as raised:
        build(tmp_path, cancelling(1e-5), normal(64, 64), max_error=1e-3)
    assert raised.value.node == 'MatMul "first"' and not (tmp_path / "p").exists()


def test_new_weights_keep_the_choices_or_are_refused(tmp_path):
    raised = build(tmp_path, convolutions(8, 1e-3), PIXELS).plan.raised
    new = tmp_path / "new.bin"
    assert pack_weights(convolutions(0.1, 0.1), tmp_path / "p", new).plan.raised == raised
    with pytest.raises(NnccError, match="past fp16's range") as refusal:
        pack_weights(convolutions(8, 10), tmp_path / "p", tmp_path / "wrong.bin")
    assert "ship the code too" in refusal.value.hint and not (tmp_path / "wrong.bin").exists()


def test_weights_replaced_in_place_become_the_projects_model(tmp_path):
    build(tmp_path, convolutions(0.1))
    pack_weights(retrained := convolutions(0.3), tmp_path / "p", tmp_path / "p/weights.bin")
    (tmp_path / "p/weights.golden.bin").unlink()
    build(tmp_path, retrained, check=True)


def test_layers_are_ranked_without_probing_each_element(tmp_path, monkeypatch):
    """MatMulNBits has no formula for its gradient, and probing it takes two runs for each of K."""
    monkeypatch.setattr("nncc.check.backward.rules.probed", lambda *_: pytest.fail("it probed"))
    inputs = {"x": normal(40, 256), "r": normal(40, 64)}
    np.savez(data := tmp_path / "golden.npz", **inputs)
    built = build(tmp_path, four_bit_product(40, 64, 256), golden=data, max_error=1e-5)
    assert [x.to for x in built.plan.raised] == ["fp32"]


def test_a_rough_gradient_has_the_size_of_the_true_one():
    x, w, gradient = normal(30, 64), normal(64, 50), normal(30, 50)
    rough = of_equal_size(lambda at: (at @ w).ravel(), x, gradient.ravel())
    assert np.linalg.norm(rough) == pytest.approx(np.linalg.norm(gradient @ w.T), rel=0.1)
