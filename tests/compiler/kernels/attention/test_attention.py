"""Fused attention at awkward sizes, on the cpu back end."""

import numpy as np
import pytest
from support import (
    compiled,
    graph_model,
    normal,
    offered,
    write_tuning,
)
from support.kernel_checks import TARGETS, check

from benchmarks.models.layers import attention_model, weights


def attention_inputs(length, width):
    mask = np.ones((2, 1, 1, length), np.float32)
    mask[1, ..., : length // 2] = 0  # the first tile of keys may be wholly hidden
    return {"x": normal(2, length, width), "mask": mask}


@pytest.mark.parametrize(("arch", "precision", "math"), TARGETS[1:])
def test_attention(tmp_path, arch, precision, math):
    head = 20 if arch == "sm_53" else 32
    model, cases = (
        attention_model("length", head),
        [attention_inputs(n, 3 * head) for n in (1, 67, 150)],
    )
    np.savez(tmp_path / "golden.npz", **cases[1])
    options = {"arch": [arch], "precision": precision, "golden": [tmp_path / "golden.npz"]}
    plan = check(tmp_path, model, *cases, dims={"length": "1..150"}, **options)
    [launch] = [launch for launch in plan.launches if launch.kind == "attention"]
    assert math in launch.tile


@pytest.mark.parametrize(
    ("arch", "precision", "head", "keys", "warps", "rows"),
    [
        ("sm_87", "fp16", 40, 203, (3, 2), 16),
        ("sm_87", "fp16", 40, 203, (2, 2), 32),
        ("sm_87", "fp16", 128, 34, (1, 4), 16),
        ("sm_87", "fp32", 72, 150, (2, 4), 16),
        ("sm_53", "fp32", 20, 77, (1, 2), 16),
    ],
)
def test_warps_divide_the_keys(tmp_path, arch, precision, head, keys, warps, rows):
    """The first of them find only hidden keys, and the last may find none at all."""
    inputs = {"q": normal(2, 53, head), "k": normal(2, head, keys), "v": normal(2, keys, head - 3)}
    inputs["mask"] = np.where(np.arange(keys) < keys // 2, -np.inf, normal(53, keys)).astype("f")
    text = "a = Div(q, root) s = MatMul(a, k) m = Add(s, mask) p = Softmax(m) y = MatMul(p, v)"
    model = graph_model(text, inputs, (), {"root": np.float32(head**0.5)})
    options = {"arch": [arch], "precision": precision}
    [tiles] = (x for x in offered(model, **options) if hasattr(x[0].key, "heads"))
    tiles = (x for x in tiles if x.configuration.m == rows * warps[0])
    chosen = min(
        (x for x in tiles if x.configuration.warps[::2] == warps),
        key=lambda x: x.configuration.k,
    )
    np.savez(tmp_path / "golden.npz", **inputs)
    options |= {
        "golden": [tmp_path / "golden.npz"],
        "tuning": write_tuning(tmp_path / "t", [chosen]),
    }
    [launch] = check(tmp_path, model, inputs, **options).launches
    assert "{}x1x{} warps".format(*warps) in launch.tile


@pytest.mark.parametrize(
    "text",
    [
        "t = Transpose<perm = [0, 1, 3, 2]>(k) s = MatMul(q, t) a = Add(s, mask) p = Softmax(a) "
        "n = IsNaN(p) w = Where(n, zero, p) y = MatMul(w, v)",
        "y = Attention(q, k, v, mask)",
    ],
)
def test_a_hidden_row_of_fused_attention_is_zero(tmp_path, text):
    inputs = {name: normal(2, 3, 70, 24, seed=ord(name)) / 2 for name in "qkv"}
    inputs["mask"] = np.where(normal(2, 1, 70, 70) > 0, 0, -np.inf).astype(np.float32)
    inputs["mask"][1, 0, 5] = -np.inf
    model = graph_model(text, inputs, initializers={"zero": np.float32(0)}, opset=23)
    np.savez(tmp_path / "golden.npz", **inputs)
    plan = check(tmp_path, model, golden=[tmp_path / "golden.npz"])
    assert "attention" in [launch.kind for launch in plan.launches]
    assert not np.load(tmp_path / "project/golden/case0.npz")["y"][1, :, 5].any()


@pytest.mark.parametrize("head", [64, 128])
def test_a_warp_of_a_long_attention_takes_32_queries(head):
    text = "t = Transpose<perm = [0, 2, 1]>(k) s = MatMul(q, t) p = Softmax(s) y = MatMul(p, v)"
    model = graph_model(text, dict.fromkeys("qkv", (np.float16, (16, 1500, head))))
    [launch] = compiled(model, device="orin-nano").plan.launches
    assert int(launch.tile.partition("x")[0]) == launch.threads


def test_scaled_slices_of_a_packed_gemm_are_read_in_place(tmp_path):
    model = graph_model(
        "all = MatMul(x, w) q, k, v = Split<axis = 2, num_outputs = 3>(all) a = Mul(q, s) "
        "t = Transpose<perm = [0, 2, 1]>(k) b = Mul(s, t) c = MatMul(a, b) p = Softmax(c) "
        "y = MatMul(p, v)",
        {"x": (3, 77, 32)},
        initializers={"w": weights(32, 96), "s": np.float32([0.6])},
    )
    plan = check(tmp_path, model, {"x": normal(3, 77, 32)}, precision="fp16")
    assert [launch.kind for launch in plan.launches][1:] == ["attention"]
