"""Quantised weights against activations that become bytes, in int8 with no calibration."""

import ml_dtypes
import numpy as np
import pytest
from support import compiled, graph_model, normal, offered, onnxruntime_run, write_tuning
from support.decoders import Peer

import nncc
from benchmarks.models.architectures import STATES, Architecture, decoder
from benchmarks.models.decoders import tokens
from benchmarks.models.quantised import four_bit_product, levels, scales
from nncc.backends.session import Session
from nncc.compiler.passes import blockwise
from nncc.plan.arrays import is_taken
from nncc.project.files import write_project
from nncc.tools.verify import verify

INT8 = {"precision": "int8", "device": "orin-nano"}
ROWS, COLUMNS, DEPTH = 150, 164, 384
DECODER = Architecture(("attention",), hidden=256, inner=512, four_bits=True)
PROMPTS = {"states": STATES, "dims": {"seq": "1..128", "past": "0..140", "total": "past+seq"}}


def kinds(plan):
    return [launch.kind for launch in plan.launches]


def exact_in_bytes(rows, depth, block):
    """Rounding leaves these as they are, and each block has another scale."""
    rng = np.random.default_rng(0)
    x = rng.integers(-127, 128, (rows, depth // block, block))
    x[..., 3] = rng.choice([-127, 127], x.shape[:2])
    return np.float32(x * 2.0 ** rng.integers(-9, -3, (*x.shape[:2], 1))).reshape(rows, depth)


def dequantised(dtype, block=0, zeros=False, operator="MatMul(x, b)"):
    """Of K x N weights, or of N x K for a Gemm."""
    k_axis, limits = int("transB" in operator), ml_dtypes.iinfo(dtype)
    shape = np.roll([DEPTH, COLUMNS], k_axis)
    each = np.roll([DEPTH // block, COLUMNS], k_axis) if block else [COLUMNS]
    rng, axis = np.random.default_rng(1), k_axis if block else 1 - k_axis
    given = {"w": rng.integers(limits.min, limits.max + 1, shape).astype(dtype)}
    given["s"] = scales(*each, size=0.3 / limits.max)
    given |= {"z": rng.integers(limits.min, limits.max + 1, each).astype(dtype)} if zeros else {}
    text = f"b = DequantizeLinear<axis = {axis}, block_size = {block}>(w, s{', z' * zeros})"
    return graph_model(f"{text} y = {operator}", {"x": (ROWS, DEPTH)}, (), given, opset=21)


def packed(**more):
    return four_bit_product(ROWS, COLUMNS, DEPTH, **more)


def large(block=128, **more):
    return four_bit_product(512, 1024, 256, block, **more)


def slow(*arguments):
    return pytest.param(*arguments, marks=pytest.mark.slow)


@pytest.fixture
def however_small(monkeypatch):
    """Layers that are too small to gain anything take the kernel too."""
    monkeypatch.setattr(blockwise, "LEAST_SAVING", -np.inf)


def run(folder, model, inputs, **options):
    write_project(built := compiled(model, **INT8 | options), folder / "project")
    with Session(folder / "project", "cpu", runs=1) as session:
        return built.plan, session.run(inputs)


@pytest.mark.parametrize(
    ("model", "block", "tile"),
    [
        (lambda: packed(block=128), 128, (128, 256, 128)),
        (lambda: packed(block=64, zeros=True), 64, (32, 64, 64)),
        (lambda: dequantised(np.int8), 128, None),
        slow(lambda: packed(block=32), 32, (256, 128, 128)),
        slow(lambda: packed(block=256), 128, None),
        slow(lambda: packed(block=128, bits=2), 128, None),
        slow(lambda: packed(block=32, bits=8), 32, (64, 64, 128)),
        slow(lambda: packed(block=128, bits=8, zeros=True), 128, None),
        slow(lambda: dequantised(ml_dtypes.int4, 64), 64, None),
        slow(lambda: dequantised(ml_dtypes.uint4, 64, True, "Gemm<transB = 1>(x, b)"), 64, None),
        slow(lambda: dequantised(np.uint8, zeros=True), 128, None),
        slow(lambda: dequantised(np.int8, 64, zeros=True), 64, None),
    ],
)
@pytest.mark.usefixtures("however_small")
def test_activations_that_are_bytes_already_multiply_exactly(tmp_path, model, block, tile):
    model, options = model(), {}
    inputs = {"x": exact_in_bytes(ROWS, DEPTH, block), "r": normal(ROWS, COLUMNS)}
    inputs = {x.name: inputs[x.name] for x in model.graph.input}
    if tile:
        [tiles] = (x for x in offered(model, **INT8) if hasattr(x[0].key, "bits"))
        fitting = (
            x for x in tiles if (x.configuration.m, x.configuration.n, x.configuration.k) == tile
        )
        options["tuning"] = write_tuning(tmp_path / "tuning", [next(fitting)])
    plan, got = run(tmp_path, model, inputs, **options)
    assert kinds(plan) == ["blockwise_quantise", "blockwise"] and plan.shares == "100% int8"
    assert not tile or plan.launches[1].tile.startswith("{}x{}x{}".format(*tile))
    want = onnxruntime_run(model, inputs)["y"]
    np.testing.assert_allclose(got["y"], want, atol=1e-5 * np.abs(want).max())


@pytest.mark.usefixtures("however_small")
def test_an_outlier_or_a_value_that_is_not_finite_stays_in_its_block_or_its_row(tmp_path):
    model, x = dequantised(np.int8, 32), normal(ROWS, DEPTH)
    weights = next(y for y in model.graph.initializer if y.name == "w")
    weights.raw_data = bytes(32 * COLUMNS) + weights.raw_data[32 * COLUMNS :]
    x[:, 5], x[1], x[2, 40], x[3, 300] = 1e6, 0, np.inf, np.nan  # the first meets only zeros
    got, want = run(tmp_path, model, {"x": x})[1]["y"], onnxruntime_run(model, {"x": x})["y"]
    assert (np.isfinite(got) == np.isfinite(want)).all() and not got[1].any()
    assert np.linalg.norm(got[4:] - want[4:]) < 0.01 * np.linalg.norm(want[4:])


def test_a_layer_norm_writes_the_bytes_for_all_its_readers(tmp_path):
    given = {f"w{n}": levels(96, 3, 32) + np.uint8(n) for n in range(2)}
    given |= {"s": scales(96 * 3, size=0.02), "gain": 1 + normal(192) / 8, "shift": normal(192)}
    layer = "com.microsoft.MatMulNBits<K = 192, N = 96, block_size = 64>"
    text = f"n = LayerNormalization(x, gain, shift) y = {layer}(n, w0, s) z = {layer}(n, w1, s)"
    model = graph_model(text, {"x": ("batch", "length", 192)}, ["y", "z"], given)
    inputs = {"x": 3 + normal(2, 37, 192)}
    plan, got = run(tmp_path, model, inputs, dims={"batch": "1..3", "length": "1..199"})
    assert kinds(plan) == ["blockwise_quantise", "blockwise"]
    for name, want in onnxruntime_run(model, inputs).items():
        assert np.linalg.norm(got[name] - want) < 0.01 * np.linalg.norm(want)


@pytest.mark.usefixtures("however_small")
def test_a_decoder_keeps_one_copy_of_its_weights_and_floats_for_one_token():
    model = decoder(DECODER)
    plan, halves = (
        compiled(model, **INT8 | PROMPTS | {"precision": x}).plan for x in ("int8", "fp16")
    )
    assert plan.weights_bytes < 1.002 * halves.weights_bytes
    one, prompt = (
        {
            x.kind
            for x in plan.launches
            if is_taken(x, {"seq": n, "past": 0, "total": n, "batch": 1})
        }
        for n in (1, 2)
    )
    assert "gemv" in one and not any(kind.startswith("blockwise") for kind in one)
    assert "blockwise" in prompt and "gemm" not in prompt


@pytest.mark.slow
@pytest.mark.usefixtures("however_small")
def test_a_decoder_verifies_and_follows_onnxruntime(tmp_path):
    model = decoder(DECODER)
    nncc.build(model, tmp_path / "project", **INT8, **PROMPTS)
    verify(tmp_path / "project", "cpu").raise_for_failure()
    peer, past = Peer(model), 0
    with nncc.load(tmp_path / "project", "cpu") as session:
        for count in (70, 1, 3):
            inputs, past = tokens(count, past), past + count
            got, want = session.run(inputs)["logits"], peer.run(inputs)["logits"]
            assert np.linalg.norm(got - want) < 0.03 * np.linalg.norm(want)


def test_a_large_layer_takes_bytes():
    assert kinds(compiled(large(), **INT8).plan) == ["blockwise_quantise", "blockwise"]


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (large, {"precision": "fp16"}),
        (large, {"device": None, "arch": ["sm_72"]}),
        (large, {"keep_fp16": ["p"]}),
        (large, {"keep_fp32": ["p"]}),
        (lambda: large(block=16), {}),
        (lambda: four_bit_product(8, 4096, 1024), {}),
        (lambda: packed(block=128), {}),
        (lambda: large(block=32, zeros=True), {}),
        (lambda: four_bit_product(512, 1024, 400), {}),
    ],
)
def test_other_layers_keep_their_floats(model, options):
    plan = compiled(model(), **INT8 | options).plan
    assert "int8" not in plan.shares and not any(x.startswith("blockwise") for x in kinds(plan))
