"""Gradients of real models: against the reference, and finite differences of onnxruntime."""

import numpy as np
import onnx
import pytest
from support import compiled, minilm_path, normal, onnxruntime_run, real_model, trained_resnet18
from support.training_project import assert_descends, opened

import nncc
from nncc.tools.verify import verify


def shipped(name):
    path, inputs = real_model(name)
    return onnx.load(path), inputs


def resnet18():
    model = trained_resnet18(size=64)
    return model, {model.graph.input[0].name: normal(1, 3, 64, 64)}


def minilm():
    words = np.random.default_rng(0).integers(1000, 9000, (1, 12))
    inputs = {"input_ids": words, "attention_mask": words // words, "token_type_ids": words * 0}
    return onnx.load(minilm_path()), inputs


@pytest.mark.parametrize(
    "name",
    [
        "lenet5_keras",
        *(
            pytest.param(x, marks=pytest.mark.slow)
            for x in ("resnet18", "yolox_nano", "minilm", "gtcrn_denoise")
        ),
    ],
)
def test_early_middle_and_late_gradients(tmp_path, name):
    made = {"resnet18": resnet18, "minilm": minilm}
    model, inputs = made[name]() if name in made else shipped(name)
    output, value = next(iter(onnxruntime_run(model, inputs).items()))
    target = normal(*value.shape) * value.std()
    options = {"shapes": {name: x.shape for name, x in inputs.items()}}
    options |= {"train": ["*"], "criteria": {output: "mse"}, "device": "orin-nano"}
    plan = nncc.build(model, tmp_path / "p", **options).plan
    verify(tmp_path / "p", "cpu").raise_for_failure()
    with opened(tmp_path / "p", plan) as net:
        net.call("backward", inputs | {f"{output}.target": target})
        masters, gradients = net.read("masters"), net.read("gradients")
    used = [x for node in model.graph.node for x in node.input if x in masters]
    chosen = {used[n]: gradients[used[n]] for n in np.linspace(0, len(used) - 1, 7, dtype=int)}
    assert all(x.any() for x in chosen.values())
    assert_descends(model, inputs, {output: target}, masters, chosen)


@pytest.mark.parametrize("everything", [pytest.param(False, marks=pytest.mark.slow), True])
def test_what_training_resnet18_costs(everything):
    model, options = trained_resnet18(), {"precision": "fp16", "device": "orin-nano"}
    inference = compiled(model, **options).plan
    options["train"] = ["*"] if everything else [*model.graph.node[-1].input[1:]]
    plan = compiled(model, criteria={model.graph.output[0].name: "cross-entropy"}, **options).plan
    step = [x for entry in plan.entries for x in entry.launches]
    launches, before = len(step) + 2, len(inference.launches)  # the solver has two
    if everything:
        arithmetic = [sum(x.operations for x in found) for found in (step, inference.launches)]
        assert launches <= 4 * before and arithmetic[0] <= 3.5 * arithmetic[1]
    else:
        # Only inference takes the average pool into the last convolution's epilogue.
        pools = sum(x.name.startswith("avgpool") for x in step)
        assert launches - pools <= before + 6
        assert plan.workspace_bytes <= 1.1 * inference.workspace_bytes
