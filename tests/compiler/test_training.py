"""What a build with --train makes: the loss, the solver, snapshots, and repacked weights."""

import numpy as np
import pytest
from support import assert_close, compiled, graph_model, mutants, normal, onnxruntime_run
from support.training_project import training_project, with_values

from nncc.base.options import parse_options
from nncc.check.reference import Reference
from nncc.check.solver import Solver
from nncc.compiler.onnx import loader
from nncc.errors import MismatchError, NnccError

F = np.float32


def normalised():
    text = """a = Conv<pads = [1, 1, 1, 1]>(x, w)
        b = BatchNormalization(a, gain, shift, mean, spread)
        c = Relu(b)  y = ConvTranspose<strides = [2, 2]>(c, up)"""
    weights = {name: normal(16, seed=n) for n, name in enumerate(["gain", "shift", "mean"])}
    weights |= {"spread": 1 + normal(16) ** 2, "w": normal(16, 16, 3, 3) / 12}
    return graph_model(text, {"x": (1, 16, 24, 24)}, (), weights | {"up": normal(16, 8, 2, 2) / 4})


@pytest.mark.parametrize(
    ("model", "options", "kinds"),
    [
        (mutants.classifier, {"precision": "fp16"}, {"conv", "separable"}),
        (mutants.classifier, {"precision": "fp16"}, {"stack"}),
        (mutants.transformer, {"precision": "fp16"}, {"attention", "gemm"}),
        (normalised, {"winograd": "f4"}, {"winograd_gemm"}),
    ],
)
def test_a_run_after_a_step_uses_the_new_weights(tmp_path, monkeypatch, model, options, kinds):
    if "stack" not in kinds:
        monkeypatch.setattr("nncc.compiler.kernels.stack.family.stacks", lambda *_: ())
    model = model()
    given = {"train": ["*"], "losses": {"y": 1}, "device": "orin-nano"} | options
    with training_project(tmp_path, model, **given) as net:
        assert kinds <= {launch.kind for launch in net.plan.launches}
        inputs, before = {"x": normal(*net.plan.inputs[0].shape)}, net.read("masters")
        net.call("backward", inputs)
        net.device.update(Solver(0.5, weight_decay=0.4, clip_gradients=1))
        after = net.read("masters")
        assert not any(np.allclose(before[name], after[name], rtol=0.05) for name in before)
        want = onnxruntime_run(with_values(model, after), inputs)
        assert_close(net.call("run", inputs), want, net.plan.precision)


def layer(tail="y = Identity(s)", outputs=()):
    weights = {"w": normal(6, 5), "b": normal(5), "unused": normal(6, 2)}
    text = f"p = MatMul(x, w)  s = Add(p, b)  {tail}"
    return graph_model(text, {"x": ("n", 6)}, outputs, weights)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(1, keepdims=True)


# The model's last node, and of logits and targets: each element's loss, and its slope.
CRITERIA = {
    "cross-entropy": (
        "Softmax",
        lambda s, t: -5 * t * np.log(softmax(s)),
        lambda s, t: 5 * (softmax(s) - t),
    ),
    "bce": (
        "Sigmoid",
        lambda s, t: np.log1p(np.exp(s)) - s * t,
        lambda s, t: 1 / (1 + np.exp(-s)) - t,
    ),
    "mse": ("Identity", lambda s, t: (s - t) ** 2, lambda s, t: 2 * (s - t)),
    "l1": ("Identity", lambda s, t: abs(s - t), lambda s, t: np.sign(s - t)),
}


@pytest.mark.parametrize("criterion", CRITERIA)
def test_a_criterion_is_a_mean_over_logits_and_its_gradients_add_up(tmp_path, criterion):
    last, loss, slope = CRITERIA[criterion]
    model, options = layer(f"y = {last}(s)"), {"train": ["w", "b"], "dims": {"n": "1..8"}}
    options |= {"criteria": {"y": criterion}, "losses": {"y": 0.5}}
    x, labels = normal(7, 6), np.arange(7) % 5
    t, s = np.eye(5, dtype=F)[labels], x @ normal(6, 5) + normal(5)
    inputs = {"x": x, "y.target": labels if criterion == "cross-entropy" else t}
    with training_project(tmp_path, model, **options) as net:
        for _ in range(2):
            assert_close(net.call("backward", inputs)["loss"], F(loss(s, t).mean() / 2))
        want = {"w": x.T @ slope(s, t) / 35, "b": slope(s, t).sum(0) / 35}
        assert_close(net.read("gradients"), want)
    parsed = parse_options(**options)
    reference = Reference(loader.with_loss(loader.prepare(model, parsed), net.plan.training.terms))
    assert_close(reference.run(inputs)["loss"], F(loss(s, t).mean() / 2))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_bad_label_changes_no_weight_and_a_snapshot_restores_all(tmp_path, precision):
    options = {"train": ["w"], "criteria": {"y": "cross-entropy"}, "optimizer": "adamw"}
    with training_project(tmp_path, layer(), precision=precision, **options) as net:

        def step(label):
            loss = net.call("backward", {"x": normal(1, 6), "y.target": np.array([label])})["loss"]
            net.device.update(Solver(0.1, 0.9))
            return loss, net.read("masters")["w"]

        _, first = step(1)
        snapshot, (_, second) = net.device.save(), step(2)
        for label in (5, -1):
            loss, weights = step(label)
            assert np.isnan(loss) and np.array_equal(weights, second)
        net.device.load(snapshot + b"what a tool adds")
        assert np.array_equal(net.read("masters")["w"], first)
        assert np.array_equal(step(2)[1], second) and not np.array_equal(first, second)
        with pytest.raises(MismatchError, match="checksum"):
            net.device.load(snapshot[:-1] + b"?")


@pytest.mark.parametrize("own", [False, True], ids=["a criterion", "the model's own loss"])
def test_in_fp16_a_residual_keeps_the_range_of_float32(tmp_path, own):
    x, w, t = normal(64, 32), normal(32, 512) / 8, 2e5 + normal(64, 512)
    loss = "r = Sub(y, t)  e = Mul(r, r)  mean = ReduceMean<keepdims = 0>(e)" * own
    model = graph_model(
        f"y = MatMul(x, w)  {loss}", {"x": x, "t": t} if own else {"x": x}, (), {"w": w}
    )
    options = {"losses": {"mean": 1}} if own else {"criteria": {"y": "mse"}}
    with training_project(tmp_path, model, train=["w"], precision="fp16", **options) as net:
        got = net.call("backward", {"x": x, "t" if own else "y.target": t})["loss"]
        assert net.plan.precision == "fp16"
        assert_close(got, np.mean((x @ w - t) ** 2))
        gradient = net.read("gradients")["w"] / net.plan.training.loss_scale
        assert_close(gradient, 2 * x.T @ (x @ w - t) / t.size, "fp16")


def trained(model, *patterns):
    plan = compiled(model, train=patterns, losses={"y": 1}).plan
    return [weight.name for weight in plan.training.weights]


def test_a_glob_passes_over_statistics_settings_and_what_no_loss_needs():
    assert trained(normalised(), "*") == ["gain", "shift", "w", "up"]
    tail = """k = Constant<value = float[5] {1, 2, 3, 4, 5}>()  z = MatMul(x, unused)
        half = Constant<value = float {0.5}>()  t = Mul(s, half)  y = Mul(t, k)"""
    assert trained(layer(tail, ["y", "z"]), "*") == ["w", "b", "k"]
    assert trained(layer(tail, ["y", "z"]), "half") == ["half"]
    masked = layer("m = Constant<value = float[5] {0, 0, 0, -1e9, -1e9}>()  y = Add(s, m)")
    assert trained(masked, "*") == ["w", "b"] and trained(masked, "m") == ["m"]


def test_a_snapshot_fits_another_build_of_its_model_only():
    def signature(model=None, **options):
        given = {"train": ["w"], "losses": {"y": 1}} | options
        return compiled(model or layer(), **given).plan.training.signature

    assert signature() == signature(precision="fp16", device="h100", dims={"n": 4})
    others = signature(layer("y = Relu(s)")), signature(train=["b"]), signature(optimizer="adamw")
    assert len({signature(), *others}) == 4


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"train": ["weight*"]}, 'no float weight "weight'),
        ({"train": ["unused"]}, 'no loss depends on the weight "unused"'),
        ({"losses": {}}, "needs a loss"),
        ({"losses": {"y": "nan"}}, "not finite"),
        ({"criteria": {"q": "mse"}}, 'no output "q"'),
        ({"criteria": {"y": "hinge"}}, "not one of cross-entropy"),
        ({"train": []}, "--loss is for training"),
        ({"losses": {"above": 1}}, "no gradient"),
        ({"criteria": {"above": "mse"}}, "needs floats"),
    ],
)
def test_bad_requests_name_their_cause(options, words):
    model = layer("y = Relu(s)  z = MatMul(x, unused)  above = Greater(s, p)", ["y", "z", "above"])
    with pytest.raises(NnccError, match=words):
        compiled(model, **{"train": ["w"], "losses": {"y": 1}} | options)
