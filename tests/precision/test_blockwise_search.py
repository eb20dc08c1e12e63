"""Layers with quantised weights go back to fp16 if bytes would take the outputs out of bound."""

import numpy as np
import pytest
from support import graph_model, normal

import nncc
from benchmarks.models.quantised import levels, scales
from nncc.api.weights import pack_weights
from nncc.compiler.passes import blockwise
from nncc.errors import NnccError
from nncc.tools.verify import verify

INT8 = {"precision": "int8", "device": "orin-nano"}
ROWS, WIDTH = 48, 64


@pytest.fixture(autouse=True)
def however_small(monkeypatch):
    monkeypatch.setattr(blockwise, "LEAST_SAVING", -np.inf)


def two_layers(gain=1):
    """The second ignores the first channel of each block, which is multiplied by `gain`."""
    given = {
        "w": levels(WIDTH, 2, 16),
        "v": levels(WIDTH, 2, 16),
        "s": scales(WIDTH * 2, size=0.02),
    }
    given["v"][..., 0], given["gain"] = 0x88, np.where(np.arange(WIDTH) % 32, 1, gain).astype("f")
    layer = f"com.microsoft.MatMulNBits<K = {WIDTH}, N = {WIDTH}, block_size = 32>"
    text = f"y = {layer}(x, w, s) scaled = Mul(u, gain) z = {layer}(scaled, v, s)"
    return graph_model(text, dict.fromkeys("xu", (ROWS, WIDTH)), ["y", "z"], given)


def raised(built):
    return [(x.name, x.to) for x in built.plan.raised]


def test_with_no_data_harmless_layers_are_int8_and_the_build_says_what_was_tested(tmp_path):
    built = nncc.build(two_layers(), tmp_path, **INT8)
    assert built.plan.shares == "100% int8" and any("only noise" in x for x in built.notes)


def test_with_no_data_a_layer_that_fails_on_noise_is_raised(tmp_path):
    built = nncc.build(two_layers(gain=300), tmp_path / "p", **INT8)
    assert raised(built) == [('MatMulNBits "z"', "fp16")]
    verify(tmp_path / "p", "cpu").raise_for_failure()
    nncc.build(two_layers(gain=300), tmp_path / "p", check=True, **INT8)


@pytest.mark.parametrize("flag", ["golden", "calibrate"])
def test_outliers_in_the_data_raise_only_the_layer_that_they_harm(tmp_path, flag):
    inputs = {"x": normal(ROWS, WIDTH), "u": normal(ROWS, WIDTH, seed=1)}
    inputs["u"][:, ::32] *= 300
    np.savez(data := tmp_path / "data.npz", **inputs)
    built = nncc.build(two_layers(), tmp_path / "p", **INT8, **{flag: data})
    assert raised(built) == [('MatMulNBits "z"', "fp16")]
    assert not any("no effect" in x or "only noise" in x for x in built.notes)


def test_new_weights_that_break_the_bound_are_refused(tmp_path):
    np.savez(data := tmp_path / "data.npz", x=normal(ROWS, WIDTH), u=normal(ROWS, WIDTH, seed=1))
    nncc.build(two_layers(2), tmp_path / "p", golden=data, **INT8)
    with pytest.raises(NnccError, match="--max-error"):
        pack_weights(two_layers(300), tmp_path / "p", tmp_path / "weights.bin")
