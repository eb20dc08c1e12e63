"""Direct convolutions at awkward sizes, on the cpu back end."""

import re

import numpy as np
import pytest
from support import (
    assert_close,
    compiled,
    graph_model,
    normal,
    offered,
    onnxruntime_run,
    write_tuning,
)

import nncc
from benchmarks.models.layers import weights
from nncc.compiler.kernels.common.tuning import describes
from nncc.tools.verify import verify

ORIN = {"device": "orin-nano", "precision": "fp16", "winograd": "off"}
SAME, HALVED = "pads = [1, 1, 1, 1]", "strides = [2, 2]"
STORED = "a = Conv(x, mix) "  # a tensor of the model's own, and so with its channels last
CONSTANTS = {
    "border": [0, 0, 3, 2, 0, 0, 1, 4],
    "gain": normal(20, 1, 1),
    "twice": np.float32([1, 1, 2, 2]),
}


def tile_of(fold, rows, warp_n, warps, phases=1):
    """A warp has `rows` of 8 pixels. The warps lie down, across, along N and along K."""
    down, across, along_n, along_k = warps
    shape = {"m": 8 * rows * down * across, "n": warp_n * along_n, "width": 8 * across}
    return shape | {"warps": [down * across, along_n, along_k], "fold": fold, "phases": phases}


# The nodes, the shapes of the input and of the weights, and the tile.
LAYERS = {
    "first": (
        f"c = Conv<{HALVED}, pads = [3, 3, 3, 3]>(x, w) y = Relu(c)",
        ((1, 3, 29, 22), (20, 3, 7, 7), tile_of(1, 4, 32, (2, 2, 1, 1))),
    ),
    "first_of_odd_width": (
        f"y = Conv<{HALVED}>(x, w)",
        ((2, 3, 11, 39), (6, 3, 3, 3), tile_of(2, 2, 16, (2, 1, 1, 1))),
    ),
    "grey": (
        "y = Conv<pads = [2, 2, 2, 2]>(x, w)",
        ((1, 1, 9, 37), (8, 1, 5, 5), tile_of(8, 2, 64, (2, 1, 1, 1))),
    ),
    "unrolled_rows": (
        "c = Conv<pads = [4, 4, 4, 4]>(x, w, b) y = Relu(c)",
        ((2, 3, 9, 21), (10, 3, 9, 9), tile_of(2, 4, 32, (2, 1, 1, 1)) | {"k": 144}),
    ),
    "unrolled_and_strided": (
        f"y = Conv<{HALVED}, pads = [1, 2, 2, 1]>(x, w)",
        ((1, 3, 12, 23), (24, 3, 5, 5), tile_of(1, 2, 32, (2, 1, 1, 1)) | {"k": 80}),
    ),
    "eighty_filters": (
        STORED + f"y = Conv<{SAME}>(a, w, b)",
        ((1, 32, 7, 9), (80, 32, 3, 3), tile_of(1, 4, 16, (1, 1, 5, 2))),
    ),
    "folded_by_five": (
        STORED + "y = Conv<pads = [2, 2, 2, 2]>(a, w)",
        ((1, 16, 5, 43), (3, 16, 5, 5), tile_of(5, 2, 16, (2, 1, 1, 1))),
    ),
    "twelve_channels": (
        STORED + f"y = Conv<{SAME}>(a, w)",
        ((1, 12, 7, 19), (16, 12, 3, 3), tile_of(1, 4, 16, (1, 2, 1, 1))),
    ),
    "last": (
        STORED + "c = Conv<pads = [4, 4, 4, 4]>(a, w) y = Tanh(c)",
        ((1, 16, 9, 21), (3, 16, 9, 9), tile_of(4, 8, 16, (2, 1, 1, 1))),
    ),
    "residual_in_layers": (
        STORED + f"c = Conv<{SAME}>(a, w, b) y = Add(c, a)",
        ((2, 64, 15, 9), (64, 64, 3, 3), tile_of(1, 14, 32, (1, 1, 2, 4))),
    ),
    "strided": (
        STORED + f"y = Conv<{HALVED}, {SAME}>(a, w, b)",
        ((1, 40, 13, 20), (44, 40, 3, 3), tile_of(1, 4, 16, (1, 2, 2, 1))),
    ),
    "dilated_groups": (
        STORED + "y = Conv<dilations = [3, 2], group = 2, pads = [3, 0, 1, 2]>(a, w, b)",
        ((2, 48, 10, 13), (18, 24, 3, 3), tile_of(1, 8, 16, (1, 2, 1, 1))),
    ),
    "one_row": (
        STORED + "y = Conv<pads = [0, 3, 0, 3]>(a, w)",
        ((1, 8, 5, 12), (17, 8, 1, 7), tile_of(1, 2, 16, (2, 1, 2, 1))),
    ),
    "upsampled_and_reflected": (
        STORED + 'u = Resize(a, "", twice) p = Pad<mode = "reflect">(u, border) y = Conv(p, w)',
        ((1, 16, 5, 6), (24, 16, 3, 3), tile_of(1, 4, 32, (2, 2, 1, 1))),
    ),
    "transposed": (
        STORED + f"y = ConvTranspose<{HALVED}, {SAME}, output_padding = [1, 0]>(a, w)",
        ((1, 32, 7, 9), (32, 12, 3, 3), tile_of(1, 4, 32, (1, 1, 2, 2))),
    ),
    "transposed_by_phases": (
        STORED + f"c = ConvTranspose<{HALVED}, {SAME}>(a, w) y = Mul(c, gain)",
        ((2, 16, 5, 9), (16, 20, 4, 4), tile_of(1, 4, 32, (2, 1, 1, 1), phases=4)),
    ),
    "pooled": (
        f"c = Conv<{HALVED}>(x, w, b) p = MaxPool<kernel_shape = [3, 3], {HALVED}, {SAME}>(c) "
        "y = Tanh(p)",
        ((2, 3, 23, 36), (24, 3, 3, 3), tile_of(1, 4, 16, (2, 2, 2, 1))),
    ),
    "centred_and_pooled": (
        STORED + "m = GlobalAveragePool(a) s = Conv(m, mix) g = Sub(a, s) e = Relu(g) "
        f"c = Conv<{SAME}>(e, w) "
        f"y = MaxPool<kernel_shape = [2, 2], {HALVED}, ceil_mode = 1>(c)",
        ((1, 32, 9, 19), (20, 32, 3, 3), tile_of(1, 4, 32, (1, 2, 1, 2))),
    ),
    "shuffled": (
        STORED + f"c = Conv<{SAME}>(a, w, b) y = DepthToSpace<blocksize = 3>(c)",
        ((1, 16, 6, 11), (9, 16, 3, 3), tile_of(2, 2, 32, (2, 1, 1, 1))),
    ),
}


def layer(name, shape=None):
    nodes, (sizes, filters, _) = LAYERS[name]
    arrays = CONSTANTS | {"w": weights(*filters), "b": normal(filters[0])}
    arrays["mix"] = weights(sizes[1], sizes[1], 1, 1)
    return graph_model(nodes, {"x": shape or sizes}, (), arrays)


def check(folder, model, tile, shapes, **options):
    """Builds with the tile, holds it to onnxruntime, and verifies each launch in both orders."""
    choices = [
        x for found in offered(model, **options) for x in found if describes(tile, x.configuration)
    ]
    tuning = write_tuning(folder / "tuning.json", choices)
    plan = nncc.build(model, folder / "project", tuning=tuning, **options).plan
    shown = rf"{tile['m']}x{tile['n']}x\d+ in rows of {tile['width']} pixels"
    assert choices and any(x.kind == "conv" and re.match(shown, x.tile) for x in plan.launches)
    with nncc.load(folder / "project", "cpu") as session:
        for inputs in ({"x": normal(*shape)} for shape in shapes):
            assert_close(session.run(inputs), onnxruntime_run(model, inputs), plan.precision)
    verify(folder / "project", "cpu").raise_for_failure()


@pytest.mark.parametrize("name", LAYERS)
def test_each_kind_of_layer(tmp_path, name):
    shape, _, tile = LAYERS[name][1]
    check(tmp_path, layer(name), tile, [shape], **ORIN)


@pytest.mark.parametrize(("precision", "name"), [("fp32", "first"), ("tf32", "strided")])
def test_floats(tmp_path, precision, name):
    shape, _, tile = LAYERS[name][1]
    check(tmp_path, layer(name), tile, [shape], **ORIN | {"precision": precision})


def test_ranged_sizes(tmp_path):
    model = layer("first_of_odd_width", ("batch", 3, "height", "width"))
    dims = {"batch": "1..3", "height": "3..20", "width": "3..41"}
    shapes = [(1, 3, 3, 3), (3, 3, 12, 36), (2, 3, 20, 41)]
    check(tmp_path, model, tile_of(2, 2, 16, (2, 1, 1, 1)), shapes, dims=dims, **ORIN)


@pytest.mark.parametrize(
    ("name", "shape"),
    [("first", (1, 3, 224, 224)), ("last", (1, 16, 240, 320))],
)
def test_it_wins_on_large_images(name, shape):
    assert compiled(layer(name, shape), **ORIN).plan.launches[-1].kind == "conv"


@pytest.mark.parametrize(
    ("name", "operators"),
    [("pooled", "Conv MaxPool Tanh"), ("centred_and_pooled", "Sub Relu Conv MaxPool")],
)
def test_its_neighbours_share_its_launch(name, operators):
    last = compiled(layer(name), **ORIN).plan.launches[-1]
    assert [node.split()[0] for node in last.nodes] == operators.split()


def test_a_tuning_file_can_keep_the_pool_apart():
    methods = offered(layer("pooled"), "method", **ORIN)
    apart = [x for found in methods for x in found if x.configuration.method == "apart"]
    assert len(compiled(layer("pooled"), apart, **ORIN).plan.launches) == 2


def test_a_map_with_another_reader_is_stored():
    text, w = f"a = Erf(x) c = Conv<{SAME}>(a, w) y = Add(c, a)", weights(16, 16, 3, 3)
    model = graph_model(text, {"x": (1, 16, 96, 96)}, (), {"w": w})
    assert len(compiled(model, **ORIN).plan.launches) == 2


def test_a_first_layer_loads_vectors_of_floats():
    sources = compiled(layer("first", (1, 3, 224, 224)), **ORIN).sources
    assert re.search(r"load<[24]>\(x\w* \+ ", sources["src/kernels.cuh"])


def test_it_needs_tensor_cores():
    plan = compiled(layer("first", (1, 3, 224, 224)), device="tx2", precision="fp16").plan
    assert [launch.kind for launch in plan.launches] == ["gemm"]
