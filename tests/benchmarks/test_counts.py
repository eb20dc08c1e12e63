"""What a typical layer of each kernel family asks of an Orin, by its machine code.

The cost model must predict that, and files hold it so that a slow change shows. After a change
that is meant, `NNCC_SNAPSHOTS=write pytest` renews the files: read their diff.
"""

import json
import os
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from support import compiled, graph_model, needs_nvcc, normal

from benchmarks.models.layers import weights
from benchmarks.models.quantised import four_bit_product, with_qdq
from benchmarks.models.stacks import first_layers
from benchmarks.profiler.launches import profile
from benchmarks.profiler.memory import SECTOR
from nncc.project.files import write_project

SNAPSHOTS = Path(__file__).parent / "counts"
SLACK = 0.1  # for another release of nvcc
PREDICTED = 0.25  # how far the cost model's counts may be from the machine code's
SAME = "pads = [1, 1, 1, 1]"


def layer(text, shape, **filters):
    """From a to b, between a map and a sum, so that both are the model's own, channels last."""
    known = {name: weights(*sizes) for name, sizes in filters.items()}
    text = f"a = Erf(x) {text} y = ReduceSum(b, channels)"
    return graph_model(text, {"x": shape}, (), known | {"channels": [1]})


def gemm():
    known = {"w": weights(384, 1536), "bias": normal(1536)}
    text = "a = Erf(x) p = MatMul(a, w) s = Add(p, bias) y = Relu(s)"
    return graph_model(text, {"x": (128, 384)}, (), known)


def attention(queries=128, keys=128):
    text = "t = Transpose<perm = [0, 2, 1]>(k) s = MatMul(q, t) p = Softmax(s) y = MatMul(p, v)"
    heads = 12 if queries == keys else 3
    return graph_model(text, {"q": (heads, queries, 32)} | dict.fromkeys("kv", (heads, keys, 32)))


def gated():
    known = {"u": weights(576, 1536), "v": -weights(576, 1536), "gain": normal(576)}
    text = "n = RMSNormalization(x, gain) a = MatMul(n, u) s = Sigmoid(a) "
    text += "b = MatMul(n, v) y = Mul(s, b)"
    return graph_model(text, {"x": (1, 576)}, (), known, opset=23)


def lstm():
    known = {"w": weights(1, 256, 32), "r": weights(1, 256, 64)}
    return graph_model("y = LSTM<hidden_size = 64>(x, w, r)", {"x": (10, 1, 32)}, (), known)


def layer_norm():
    text = "s = Add(x, r) y = LayerNormalization(s, gain, gain)"
    return graph_model(text, dict.fromkeys("xr", (128, 384)), (), {"gain": normal(384)})


def resize():
    """A 1x1 layer after it would move before it."""
    known = {"twice": np.float32([1, 1, 2, 2]), "w": weights(64, 8, 1, 1)}
    text = 'a = Conv(x, w) b = Resize<mode = "linear">(a, "", twice) y = Conv(b, v)'
    return graph_model(text, {"x": (1, 8, 40, 40)}, (), known | {"v": weights(64, 64, 3, 3)})


def selection():
    return graph_model("y, places = TopK(x, k)", {"x": (1, 8400)}, (), {"k": np.array([100])})


# The model, and the kind of launch that it is there for.
CASES = {
    "gemm": (gemm, "gemm"),
    "winograd": (
        partial(layer, f"b = Conv<{SAME}>(a, w)", (1, 64, 28, 28), w=(64, 64, 3, 3)),
        "winograd_gemm",
    ),
    "conv": (partial(layer, f"b = Conv<{SAME}>(a, w)", (1, 32, 96, 96), w=(32, 32, 3, 3)), "conv"),
    "separable": (
        partial(
            layer,
            f"e = Conv(a, w) d = Conv<{SAME}, group = 144>(e, u) b = Conv(d, v)",
            (1, 24, 56, 56),
            w=(144, 24, 1, 1),
            u=(144, 1, 3, 3),
            v=(24, 144, 1, 1),
        ),
        "separable",
    ),
    "stack": (partial(first_layers, (1, 3, 128, 128)), "stack"),
    "depthwise": (
        partial(
            layer,
            "c = Conv(a, w) d = Conv<pads = [2, 2, 2, 2], group = 96>(c, u) b = Mul(c, d)",
            (1, 8, 56, 56),
            w=(96, 8, 1, 1),
            u=(96, 1, 5, 5),
        ),
        "depthwise",
    ),
    "pool": (
        partial(
            layer,
            "c = Conv(a, w) b = MaxPool<kernel_shape = [13, 13], pads = [6, 6, 6, 6]>(c)",
            (1, 8, 20, 20),
            w=(128, 8, 1, 1),
        ),
        "pool",
    ),
    "gemm_int8": (lambda: with_qdq(gemm()), "gemm"),
    "conv_int8": (
        lambda: with_qdq(layer(f"b = Conv<{SAME}>(a, w)", (1, 32, 96, 96), w=(32, 32, 3, 3))),
        "conv",
    ),
    "gemv": (partial(four_bit_product, 1, 2048, 2048, zeros=True), "gemv"),
    "gemv_gated": (gated, "gemv"),
    "attention_parts": (partial(attention, 4, 4096), "attention_parts"),
    "gemm_four_bits": (partial(four_bit_product, 128, 1536, 384), "gemm"),
    "blockwise": (partial(four_bit_product, 256, 1024, 512, 128), "blockwise"),
    "map": (resize, "map"),
    "attention": (attention, "attention"),
    "reduce": (layer_norm, "reduce"),
    "reduce_parts": (
        partial(
            layer,
            "c = Conv(a, w) n = InstanceNormalization(c, gain, gain) b = Conv(n, v)",
            (1, 8, 200, 200),
            w=(32, 8, 1, 1),
            gain=(32,),
            v=(8, 32, 1, 1),
        ),
        "reduce_parts",
    ),
    "statistic": (
        partial(
            layer,
            f"c = Conv<{SAME}>(a, w) b = InstanceNormalization(c, gain, gain)",
            (1, 32, 100, 100),
            w=(32, 32, 3, 3),
            gain=(32,),
        ),
        "conv",
    ),
    "megakernel": (
        partial(
            layer,
            "c = Conv(a, w) p = GlobalAveragePool(c) d = Conv(p, down) r = Relu(d) e = Conv(r, up) "
            "s = Sigmoid(e) b = Mul(c, s)",
            (1, 64, 14, 14),
            w=(96, 64, 1, 1),
            down=(24, 96, 1, 1),
            up=(96, 24, 1, 1),
        ),
        "megakernel_steps",
    ),
    "rnn": (lstm, "rnn"),
    "wgrad": (
        partial(
            layer,
            f"c = Conv(a, u) d = Conv<{SAME}>(c, w) b = Mul(d, d)",
            (4, 8, 56, 56),
            u=(32, 8, 1, 1),
            w=(64, 32, 3, 3),
        ),
        "wgrad",
    ),
    "selection": (selection, "custom"),
}
OPTIONS = {"winograd": {"winograd": "f2"}, "wgrad": {"train": ["w"], "criteria": {"y": "mse"}}}
OPTIONS["blockwise"] = {"precision": "int8"}


@needs_nvcc
@pytest.mark.parametrize("name", CASES)
def test_a_family_keeps_its_counts_and_predicts_them(tmp_path, monkeypatch, name):
    if name != "stack":  # which could take the layers of several other cases
        monkeypatch.setattr("nncc.compiler.kernels.stack.family.stacks", lambda *_: ())
    if name != "statistic":  # which would leave the reductions of other cases little to do
        monkeypatch.setattr("nncc.compiler.schedule.statistics.statistic_of", lambda *_: None)
    (model, kind), programs = CASES[name], {}
    options = {"device": "orin-nano", "precision": "fp16", "winograd": "off"}
    options |= OPTIONS.get(name, {})
    built = compiled(model(), watch=lambda _, x: programs.update({x.name: x}), **options)
    write_project(built, tmp_path / "net")
    entry = "backward" if "train" in options else "run"
    profiles, problems = profile(tmp_path / "net", entries=[entry])
    assert not problems and kind in [x.launch.kind for x in profiles]
    assert not any(x.counts.spills for x in profiles)
    own = [x for x in profiles if x.launch.kind.split("_")[0] == kind.split("_")[0]]
    for x, launch in zip(profiles, programs[entry].launches, strict=True):
        if x in own and launch.functors:  # a hand-written kernel has no rival, and so no estimate
            usages = [functor.usage for functor in launch.functors if functor.usage]
            each = [np.array([x.counts.instructions, x.counts.l2_bytes]) * x.blocks for x in usages]
            predicted = sum(each, np.zeros(2))
            walked = x.blocks * np.array([x.counts.instructions, x.counts.cache_sectors * SECTOR])
            assert predicted == pytest.approx(walked, rel=PREDICTED), x.launch.name
    found = {
        "launches": len(own),
        "dependent_loads": round(sum(x.counts.dependent_loads for x in own)),
    }
    for count in ("instructions", "cache_sectors", "wavefronts", "conflicts"):
        found[count] = round(sum(getattr(x.counts, count) * x.blocks for x in own))
    if os.environ.get("NNCC_SNAPSHOTS") == "write":
        (SNAPSHOTS / f"{name}.json").write_text(json.dumps(found, indent=2) + "\n")
    held = json.loads((SNAPSHOTS / f"{name}.json").read_text())
    assert found.pop("launches") == held.pop("launches")
    assert found == pytest.approx(held, rel=SLACK, abs=2)
