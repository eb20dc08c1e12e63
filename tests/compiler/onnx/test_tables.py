"""Position embeddings and rotary tables, as PyTorch exports them, are computed once or never."""

import io
import math
from functools import cache

import numpy as np
import onnx
import pytest
from support import assert_matches_onnxruntime, compiled, graph_model, normal

ORIN = {"device": "orin-nano", "precision": "fp16"}
pytestmark = pytest.mark.filterwarnings("ignore")  # the exporter's own


def exported(forward, layers, inputs, axes):
    import torch

    module, file = type("Net", (torch.nn.ModuleList,), {"forward": forward})(layers), io.BytesIO()
    example = tuple(map(torch.from_numpy, inputs.values()))
    torch.onnx.export(module, example, file, input_names=[*inputs], dynamic_axes=axes, dynamo=False)
    return onnx.load_from_string(file.getvalue()), inputs


@cache
def cameras():
    """As in ACT, each camera's map gets a sinusoidal embedding of its rows and columns."""
    import torch

    def embedding(features, width=16):
        ones, halves = torch.ones_like(features[0, :1]), []
        periods = 10000 ** (2 * (torch.arange(width, dtype=torch.float32) // 2) / width)
        for axis in (1, 2):
            places = ones.cumsum(axis, dtype=torch.float32)
            last = places[:, -1:] if axis == 1 else places[:, :, -1:]
            angles = (places / (last + 1e-6) * 2 * math.pi).unsqueeze(-1) / periods
            pairs = angles[..., 0::2].sin(), angles[..., 1::2].cos()
            halves.append(torch.stack(pairs, -1).flatten(3))
        return torch.cat(halves, 3).permute(0, 3, 1, 2)

    def forward(self, *images):
        maps = [self[0](image) for image in images]
        x, places = (
            torch.cat([y.flatten(2) for y in found], 2).transpose(1, 2)
            for found in (maps, map(embedding, maps))
        )
        for layer in self[1:]:
            x = layer(x + places).relu()
        return x

    layers = [torch.nn.Conv2d(3, 32, 2, 2), torch.nn.Linear(32, 32), torch.nn.Linear(32, 32)]
    inputs = {name: normal(1, 3, 36, 40, seed=ord(name)) for name in "ab"}
    return exported(forward, layers, inputs, {x: {0: "n", 2: "h", 3: "w"} for x in inputs})


@cache
def denoising(style):
    """Each step takes the number of positions from the shape of its own hidden state."""
    import torch

    def forward(self, x, prefix):
        for _ in range(3):
            hidden = self[0](x)
            batch, length = hidden.shape[:2]
            rates = 10000 ** -(torch.arange(8, dtype=torch.float32) / 8)
            if style == "arange":
                angles = torch.arange(length)[:, None].float() @ rates[None]
            else:
                places = prefix.sum(1, keepdim=True) + torch.ones(batch, length).long().cumsum(1)
                angles = places[..., None].float() * rates
            a, b = hidden.split(8, -1)
            sin, cos = angles.sin(), angles.cos()
            x = x - 0.1 * self[1](torch.cat([a * cos - b * sin, b * cos + a * sin], -1))
        return x + prefix[:, :1, None]

    inputs = {"x": normal(2, 20, 12), "prefix": np.int64([[1, 1, 0], [1, 1, 1]])}
    layers = [torch.nn.Linear(12, 16), torch.nn.Linear(16, 12)]
    return exported(forward, layers, inputs, {"x": {0: "n", 1: "length"}, "prefix": {0: "n"}})


def sines(plan):
    return [node for launch in plan.launches for node in launch.nodes if node.startswith("Sin ")]


@pytest.mark.parametrize("batch", [1, "1..4"])
def test_an_embedding_of_fixed_size_is_a_weight(batch):
    plan = compiled(cameras()[0], dims={"n": batch, "h": 36, "w": 40}, **ORIN).plan
    assert not sines(plan) and len(plan.launches) <= 4


def test_an_embedding_over_a_range_of_sizes_is_computed_once_and_with_no_scan():
    (model, inputs), dims = cameras(), {"n": 1, "h": "4..40", "w": "4..48"}
    plan = compiled(model, dims=dims, **ORIN).plan
    assert len(sines(plan)) == 2 and len(plan.launches) <= 5
    assert "custom" not in [launch.kind for launch in plan.launches]
    assert_matches_onnxruntime(model, inputs, dims=dims)


@pytest.mark.parametrize("dims", [{"n": 2, "length": 20}, {"n": "1..2", "length": "1..50"}])
@pytest.mark.parametrize("style", ["arange", "cumsum"])
def test_an_unrolled_loop_computes_its_rotary_tables_once(style, dims):
    plan = compiled(denoising(style)[0], dims=dims, **ORIN).plan
    assert len(sines(plan)) == (style == "cumsum" or dims["length"] != 20)
    assert len(plan.launches) <= 3 * 3 + 1


def test_shared_rotary_tables_give_the_right_values():
    assert_matches_onnxruntime(*denoising("cumsum"), dims={"n": "1..2", "length": "1..50"})


def test_tables_of_sizes_that_are_only_sometimes_equal_stay_apart():
    step = """shape{0} = Shape({0})  size{0} = Gather(shape{0}, zero)
        places{0} = Range(zero, size{0}, one)  sum{0} = ReduceSum(places{0})
        angle{0} = Cast<to = 1>(sum{0})  sine{0} = Sin(angle{0})  y{0} = Mul({0}, sine{0}) """
    weights, inputs = {"zero": 0, "one": 1}, {"a": normal(5), "b": normal(7)}
    text, declared = step.format("a") + step.format("b"), {"a": ["m"], "b": ["n"]}
    model = graph_model(text, declared, ["ya", "yb"], weights)
    assert_matches_onnxruntime(model, inputs, dims={"m": "1..9", "n": "1..9"})
