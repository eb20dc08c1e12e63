"""What the report runs: one small project of each kernel family, and a few whole networks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from benchmarks.incremental import ROOT
from benchmarks.models import chains, networks, stacks, statistics
from benchmarks.models.architectures import Architecture, decoder
from benchmarks.models.decoders import STATES, llama, merged
from benchmarks.models.detectors import pyramid_pools, yolo11_head
from benchmarks.models.graphs import graph_model, normal
from benchmarks.models.layers import overlapping_pools, separable_layers, two_convolutions, weights
from benchmarks.models.quantised import (
    E5M2,
    float8_layer,
    four_bit_product,
    integer_products,
    levels,
    scales,
    with_qdq,
)


@dataclass(frozen=True)
class Recipe:
    name: str
    model: Callable[[], onnx.ModelProto | Path]
    shows: str = ""  # a pattern in src/kernels.cuh. A target that gives none lacks the family.
    options: Mapping[str, object] = field(default_factory=dict)  # for nncc.build
    tile: Mapping[str, object] = field(default_factory=dict)  # to take, whatever it costs


def convolutions() -> onnx.ModelProto:
    return two_convolutions(("batch", 4, 13, 9), 96, 40)


def picture() -> onnx.ModelProto:
    """A first layer with three channels, one with many, a transposed one, and three filters."""
    shapes = {"w1": (64, 3, 5, 5), "w2": (64, 64, 3, 3), "w3": (64, 16, 3, 3), "w4": (3, 16, 5, 5)}
    return graph_model(
        "a = Conv<strides = [2, 2], pads = [2, 2, 2, 2]>(x, w1) b = Relu(a) "
        "c = Conv<pads = [1, 1, 1, 1]>(b, w2) d = Add(c, b) "
        "e = ConvTranspose<strides = [2, 2]>(d, w3) y = Conv(e, w4)",
        {"x": ("batch", 3, 21, 26)},
        initializers={name: weights(*shape) for name, shape in shapes.items()},
    )


def pooled() -> onnx.ModelProto:
    return graph_model(
        "a = Erf(x) b = Conv<strides = [2, 2]>(a, w) "
        "y = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(b)",
        {"x": ("batch", 3, 45, 38)},
        initializers={"w": weights(24, 3, 3, 3)},
    )


def one_layer(channels: int, filters: int, taps: int) -> onnx.ModelProto:
    text = f"c = Conv<pads = {[taps // 2] * 4}>(x, w) y = Relu(c)"
    given = {"w": weights(filters, channels, taps, taps)}
    return graph_model(text, {"x": ("batch", channels, 9, 21)}, initializers=given)


def product(rows: int, columns: int, depth: int = 1352) -> onnx.ModelProto:
    inputs, w = {"x": (rows, depth), "r": (rows, columns)}, weights(columns, depth).T
    return graph_model("p = MatMul(x, w) y = Add(p, r)", inputs, initializers={"w": w})


def encoder_layer(rows: int | str = 150, width: int = 88) -> onnx.ModelProto:
    """As in BERT, a normalised tensor is both the next layer's input and a residual."""
    shapes = {"u": (24, width), "v": (width, 600), "w": (600, width)}
    given = {name: weights(*shape[::-1]).T for name, shape in shapes.items()}
    return graph_model(
        "a = MatMul(x, u) n = LayerNormalization(a, gain, shift) b = MatMul(n, v) c = Relu(b) "
        "d = MatMul(c, w) y = Add(d, n)",
        {"x": (rows, 24)},
        initializers=given | {"gain": normal(width), "shift": normal(width, seed=1)},
    )


def normalised_for_bytes() -> onnx.ModelProto:
    """A LayerNorm before 8-bit weights that have zero points."""
    given = {"w": levels(256, 200), "z": levels(200), "s": scales(200, size=1e-3), "g": normal(256)}
    text = "a = LayerNormalization(x, g) b = DequantizeLinear(w, s, z) y = MatMul(a, b)"
    return graph_model(text, {"x": (250, 256)}, initializers=given)


def inverted_residual() -> onnx.ModelProto:
    window = ((3, 3), "pads = [1, 1, 1, 1]", "y = Relu(s)")
    layers = (44, "", "y = Relu(s)"), window, (24, "", "y = Add(s, first)")
    return separable_layers(("batch", 24, 19, 13), *layers)


def halving() -> onnx.ModelProto:
    window = ((5, 5), "pads = [2, 2, 2, 2], strides = [2, 2]", "y = Relu(s)")
    return separable_layers(("batch", 12, 61, 43), (44, "", "y = Relu(s)"), window)


def attention() -> onnx.ModelProto:
    heads = (1, 3, "length", 32)
    return graph_model(
        "t = Transpose<perm = [0, 1, 3, 2]>(k) s = MatMul(q, t) c = Mul(s, scale) "
        "m = Where(mask, c, hidden) p = Softmax(m) y = MatMul(p, v)",
        dict.fromkeys("qkv", heads) | {"mask": (bool, (1, 1, "length", "length"))},
        initializers={"scale": np.float32(0.7), "hidden": np.float32(-np.inf)},
    )


def masked_rows() -> onnx.ModelProto:
    """A wholly masked row is NaN if x * c - max(x * c) is computed by a fused multiply-add."""
    mask = np.float32([[0], [-1e30], [0]])
    text = "a = Add(x, mask) b = Mul(a, scale) y = Softmax(b)"
    return graph_model(text, {"x": (3, 77)}, (), {"mask": mask, "scale": np.float32(0.3)})


def rows() -> onnx.ModelProto:
    """Groups of one thread, of part of a warp and of a block, along memory and across it."""
    return graph_model(
        "m = ReduceMean(x, last) d = Sub(x, m) y = Softmax(d) n = LayerNormalization(s, gain) "
        "t = Transpose(n) z = ReduceMax(n, first) e = Erf(x)",
        {"x": (2, 40001), "s": (67, 5, 12)},
        ["y", "t", "z", "e"],
        {"last": [1], "first": [0], "gain": normal(12)},
    )


def normalisation() -> onnx.ModelProto:
    """Interleaved thread groups, over a channels-last image whose rows are cut into parts."""
    given = {"w": weights(24, 2, 1, 1), "v": weights(8, 24, 1, 1), "gain": normal(24)}
    text = "a = Conv(x, w) b = InstanceNormalization(a, gain, gain) y = Conv(b, v)"
    return graph_model(text, {"x": ("batch", 2, 61, 53)}, (), given)


def squeeze_and_excite() -> onnx.ModelProto:
    return graph_model(
        "p = GlobalAveragePool(x) c = Conv(p, down) r = Relu(c) e = Conv(r, up) s = Sigmoid(e) "
        "y = Mul(x, s)",
        {"x": (1, 40, 11, 13)},
        initializers={"down": weights(7, 40, 1, 1), "up": weights(40, 7, 1, 1)},
    )


def small_branches() -> onnx.ModelProto:
    """Independent steps, with many small weights whose sizes are no whole vectors."""
    widths = {"a": 5, "b": 7, "c": 9, "d": 3}
    text = "".join(f"{x}0 = Gemm(x, w{x}, b{x}) {x} = Tanh({x}0) " for x in widths)
    given = {f"w{x}": weights(21, n) for x, n in widths.items()}
    given |= {f"b{x}": normal(n) for x, n in widths.items()} | {"w": weights(24, 5)}
    text += "all = Concat<axis = 1>(a, b, c, d) y = Gemm(all, w)"
    return graph_model(text, {"x": (3, 21)}, initializers=given)


def recurrence() -> onnx.ModelProto:
    """Chains that are a block, with weights on and off the chip; that share a warp; and as rows."""
    return graph_model(
        'all, h, c = LSTM<hidden_size = 171, direction = "bidirectional">(x, w, r) '
        "y = GRU<hidden_size = 5>(x, u, v) z = LSTM<hidden_size = 1>(x, p, q)",
        {"x": ("length", 3, 20)},
        ["all", "c", "y", "z"],
        {"w": normal(2, 684, 20) / 4, "r": normal(2, 684, 171) / 13}
        | {"u": normal(1, 15, 20) / 4, "v": normal(1, 15, 5) / 2}
        | {"p": normal(1, 4, 20) / 4, "q": normal(1, 4, 1)},
    )


def policy(width: int) -> onnx.ModelProto:
    return graph_model(
        "a = Gemm(x, w1) b = Elu(a) c = Gemm(b, w2) d = Tanh(c) e = Gemm(d, w3) y = Softmax(e)",
        {"x": ("batch", 45)},
        initializers={"w1": weights(45, width), "w2": weights(width, 100), "w3": weights(100, 7)},
    )


def branches() -> onnx.ModelProto:
    return graph_model(
        "a = MatMul(x, w1) b = MatMul(x, w2) c = Erf(z)",
        {"x": (13, 2048), "z": (5, 12)},
        ["a", "b", "c"],
        {"w1": weights(15, 2048).T, "w2": weights(16, 2048).T},
    )


def siblings() -> onnx.ModelProto:
    """Two layers of unlike widths, whose input is too large for the L2 cache."""
    shapes = {"stem": (64, 3), "u": (32, 64), "v": (96, 64)}
    return graph_model(
        "t = Conv(x, stem) a = Conv(t, u) y = Relu(a) z = Conv(t, v)",
        {"x": (1, 3, 96, 96)},
        ["y", "z"],
        {name: weights(*shape, 1, 1) for name, shape in shapes.items()},
    )


def sort() -> onnx.ModelProto:
    return graph_model(
        "all, order = TopK(x, most) best, places = TopK(x, k) "
        'y = ScatterElements<axis = 1, reduction = "add">(x, to, best)',
        {"x": (2, 2500)},
        ["all", "places", "y"],
        {"most": [2000], "k": [70], "to": np.arange(140).reshape(2, 70) % 9},
    )


def scatters() -> onnx.ModelProto:
    """Sums of rows whose channels lie first, and rows that replace a few of many."""
    return graph_model(
        'rows = Transpose(x) sums = ScatterND<reduction = "add">(old, near, rows) '
        "last = ScatterND(canvas, far, rows)",
        {"x": (8, 1100), "old": (30, 8)} | dict.fromkeys(("near", "far"), (np.int64, (1100, 1))),
        ["sums", "last"],
        {"canvas": np.zeros((1200, 8), np.float32)},
    )


def scan() -> onnx.ModelProto:
    return graph_model(
        "y = CumSum(x, axis) positive = Relu(x) places = NonZero(positive)",
        {"x": (2, "length")},
        ["y", "places"],
        {"axis": 1},
    )


def suppression() -> onnx.ModelProto:
    return graph_model(
        "y = NonMaxSuppression(boxes, scores, most, overlap, floor)",
        {"boxes": (1, 2500, 4), "scores": (1, 3, 2500)},
        initializers={"most": [20], "overlap": np.float32([0.4]), "floor": np.float32([0.1])},
    )


def regions() -> onnx.ModelProto:
    boxes = np.float32([[0, 1, 2, 9, 7], [1, -3, 4, 20, 12], [1, 5, 5, 5, 5]])
    return graph_model(
        "y = RoiAlign<output_height = 3, output_width = 2>(x, boxes, owners) "
        "z = MaxRoiPool<pooled_shape = [2, 3]>(x, owned)",
        {"x": (2, 5, 11, 13)},
        ["y", "z"],
        {"boxes": boxes[:, 1:], "owners": boxes[:, 0].astype(np.int64), "owned": boxes},
    )


def stream() -> onnx.ModelProto:
    return graph_model(
        "a = MatMul(x, w) b = MatMul(h, u) c = Add(a, b) next = Tanh(c) y = MatMul(next, v)",
        {"x": (5, 64), "h": (5, 160)},
        ["y", "next"],
        {"w": weights(64, 160), "u": weights(160, 160), "v": weights(160, 12)},
    )


def noise() -> onnx.ModelProto:
    """As many numbers as the data decides."""
    return graph_model(
        "n = ReduceSum<keepdims = 0>(x) steps = Range(zero, n, one) "
        "y = RandomNormalLike<dtype = 1>(steps)",
        {"x": (np.int64, [400])},
        initializers={"zero": 0, "one": 1},
    )


def learner() -> onnx.ModelProto:
    """Gradients that have kernels of their own: of a table, a recurrence and regions."""
    boxes = np.float32([[0, 1, 2, 9, 6], [2, 0, 0, 4, 4]])
    return graph_model(
        "e = Gather(table, words) h = GRU<hidden_size = 12>(e, u, v) "
        "a = RoiAlign<output_height = 2, output_width = 2>(h, boxes, owners) "
        "b = MaxRoiPool<pooled_shape = [2, 2]>(h, owned) y = Add(a, b)",
        {"words": (np.int64, (3, 7))},
        initializers={"table": normal(19, 8), "u": normal(1, 36, 8) / 3, "v": normal(1, 36, 12) / 3}
        | {"boxes": boxes[:, 1:], "owners": [0, 2], "owned": boxes},
    )


FP16, BF16, TF32, INT8 = ({"precision": name} for name in ("fp16", "bf16", "tf32", "int8"))
SEPARABLE = {"method": "separable"}
BATCH, LENGTH = {"dims": {"batch": "1..3"}}, {"dims": {"length": "1..150"}}
DIRECT = BATCH | {"winograd": "off"}
DECODER = {"states": STATES, "dims": {"seq": 1, "past": "0..299", "total": "past+seq"}}
PROMPTS = {"states": STATES, "dims": {"seq": "1..9", "past": "0..20", "total": "past+seq"}}
HYBRID = Architecture(("linear", "window"), heads=2, kv_heads=1, head=256)
EXPERTS = Architecture(("attention",), hidden=256, inner=256, experts=4, four_bits=True)
MERGED = {"seq": "1..3", "frames": "1..40", "past": "0..20", "heard": "0..40", "cached": "0..1"}
TRAIN = {"train": ["*"], "criteria": {"y": "mse"}}
WHOLE = {"split_k": 1}
SIMT, LARGE = WHOLE | {"mma": "Simt<float>"}, WHOLE | {"m": 128, "n": 128}
THREE_ALONG_N, FIVE_ALONG_N = {"fold": 1, "warps": [2, 3, 1]}, {"fold": 1, "warps": [1, 5, 2]}
UNROLLED = {"fold": 2, "k": 144}

# A new kernel family is one more entry here.
FAMILIES = [
    Recipe("fp16", convolutions, r"MmaF16;\n(.*\n){4}  using LoadA", DIRECT | FP16, WHOLE),
    Recipe("fp32", convolutions, "Simt<float>", DIRECT, SIMT),
    Recipe("tf32", convolutions, "MmaTf32", DIRECT | TF32),
    Recipe("split_tf32", convolutions, "SplitTf32", DIRECT, {"mma": "MmaSplitTf32"}),
    Recipe("large_tile", partial(product, 150, 140), "M = 128, N = 128", FP16, LARGE),
    Recipe("narrow_copies", partial(product, 150, 90, 302), r"Bytes=\*/8", tile={"n": 48}),
    Recipe("conv_fp16", picture, " conv<", DIRECT | FP16, {"fold": 1}),
    Recipe("conv_pool", pooled, "conv_pool<", DIRECT | FP16),
    Recipe("conv_folded", picture, " conv<", DIRECT, {"fold": 2}),
    Recipe("conv_3_warps", partial(one_layer, 32, 48, 3), " conv<", DIRECT | FP16, THREE_ALONG_N),
    Recipe("conv_5_warps", partial(one_layer, 32, 80, 3), " conv<", DIRECT | FP16, FIVE_ALONG_N),
    Recipe("conv_unrolled", partial(one_layer, 3, 10, 9), " conv<", DIRECT | FP16, UNROLLED),
    Recipe("cluster_split", partial(product, 37, 44), r"__cluster_dims__\(8", FP16, {"split_k": 8}),
    Recipe("cluster_of_4", partial(product, 37, 44), r"__cluster_dims__\(4", FP16, {"split_k": 4}),
    Recipe("prologue", encoder_layer, "HasPrologue = true", FP16),
    Recipe("chain_fire", partial(chains.fire, "batch"), "struct Beside", BATCH | FP16),
    Recipe("chain_mlp", chains.perceptron, "struct Next", FP16),
    Recipe("chain_int8", lambda: with_qdq(chains.partial_stage()), "struct Next", INT8),
    Recipe("chain_pool_bf16", chains.stem, "struct Next", BF16),
    Recipe("winograd_f2", convolutions, "winograd<", BATCH | FP16 | {"winograd": "f2"}),
    Recipe("winograd_f4", convolutions, "winograd<", BATCH | {"winograd": "f4"}),
    Recipe("inverted_residual", inverted_residual, "Project = Pointwise", BATCH | FP16, SEPARABLE),
    Recipe("expand_and_filter", halving, "Project = Absent", BATCH | FP16, SEPARABLE),
    Recipe(
        "stack", partial(stacks.first_layers, ("batch", 3, 45, 38)), "MaxPoolStep", BATCH | FP16
    ),
    Recipe("depthwise", halving, "depthwise<", BATCH, {"strip": 4, "width": 4}),
    Recipe("pool", partial(overlapping_pools, ("batch", 5, 19, 23)), "pool<", BATCH),
    Recipe("pool_chain", partial(pyramid_pools, ("batch", 3, 13, 11)), "pool_chain<", BATCH | FP16),
    Recipe("detector", partial(yolo11_head, ("batch", 3, 64, 96), 16, 24), "", BATCH | FP16),
    Recipe("attention_fp16", attention, "attention<", LENGTH | FP16, {"m": 48, "warps": [3, 1, 2]}),
    Recipe(
        "attention_32_rows", attention, "attention<", LENGTH | FP16, {"m": 64, "warps": [2, 1, 2]}
    ),
    Recipe("attention_fp32", attention, "attention<", LENGTH, {"warps": [4, 1, 1]}),
    Recipe("bf16", convolutions, "MmaBf16", DIRECT | BF16, WHOLE),
    Recipe("conv_pool_bf16", pooled, "Pooled = bfloat16", DIRECT | BF16),
    Recipe("winograd_bf16", convolutions, "winograd<", BATCH | BF16 | {"winograd": "f2"}),
    Recipe(
        "inverted_residual_bf16", inverted_residual, "Project = Pointwise", BATCH | BF16, SEPARABLE
    ),
    Recipe("stack_grouped", partial(stacks.grouped, (1, 4, 9, 11)), "Outputs = 4,", FP16),
    Recipe(
        "stack_sliced", partial(stacks.squeezed, (2, 5, 7, 7)), "Slices = 4", FP16, {"n_blocks": 4}
    ),
    Recipe(
        "stack_bf16",
        partial(stacks.inverted_residuals, (1, 5, 10, 13)),
        " stack<",
        BF16,
        {"method": "stack"},
    ),
    Recipe(
        "decoder_bf16",
        llama,
        r"Floats<bfloat16(.*\n)*.* attention<",
        BF16 | DECODER,
        {"method": "gemv"},
    ),
    Recipe("training_bf16", convolutions, "wgrad<", BATCH | BF16 | TRAIN),
    Recipe("integer_products", integer_products, "Int8<signed char, unsigned char>"),
    Recipe("conv_int8", lambda: with_qdq(picture()), " conv<", BATCH | INT8, {"fold": 1}),
    Recipe("conv_pool_int8", lambda: with_qdq(pooled()), " conv<|conv_pool<", BATCH | INT8),
    Recipe(
        "inverted_residual_int8",
        lambda: with_qdq(inverted_residual()),
        "depthwise_separable<",
        BATCH | INT8,
    ),
    Recipe("gemv_four_bits", partial(four_bit_product, 1, 700, 1000, zeros=True), "gemv<"),
    Recipe("decoder", llama, "attention_join<", FP16 | DECODER, {"split_k": 3}),
    Recipe("hybrid_decoder", partial(decoder, HYBRID), "linear_attention<", FP16 | PROMPTS),
    Recipe("experts", partial(decoder, EXPERTS), "Routed = true", FP16 | PROMPTS),
    Recipe("merged_decoder", merged, options={"states": STATES, "dims": MERGED}),
    Recipe("gemv_eight_bits", partial(four_bit_product, 1, 700, 1024, bits=8), "EightBits<"),
    Recipe("gemv_integers", lambda: with_qdq(product(1, 700)), "Integers<", INT8),
    Recipe(
        "float8",
        partial(float8_layer, "MatMul", (70, 200), (200, 52), E5M2, axis=1),
        "MmaFloat8",
        tile={"split_k": 1},
    ),
    Recipe(
        "conv_float8",
        partial(float8_layer, "Conv<pads = [1, 1, 1, 1]>", (1, 48, 19, 21), (40, 48, 3, 3)),
        r"MmaFloat8(.*\n)*.* conv<",
    ),
    Recipe(
        "gemv_float8",
        partial(float8_layer, "MatMul", (1, 1024), (1024, 700), None, axis=1),
        "ScaledFloats<",
        tile={"group_size": 16},
    ),
    Recipe("noise", noise, "philox", {"capacities": {"steps": 500}}),
    Recipe("four_bits_tiled", partial(four_bit_product, 150, 264, 416), "gemm<", FP16),
    Recipe("blockwise", partial(four_bit_product, 200, 520, 384, 128), " blockwise<", INT8),
    Recipe("blockwise_eight_bits", normalised_for_bytes, "HasZeros = true", INT8),
    Recipe("reduce", rows, " reduce<"),
    Recipe(
        "statistics",
        statistics.normalised_layers,
        r"(?s)store_pixel.*Reduction<MaskedMoments",
        DIRECT | FP16,
        {"method": "epilogue"},
    ),
    Recipe(
        "statistics_of_pools",
        statistics.pooled_layers,
        r"(?s)Reduction<Sums.*depthwise_tiled<",
        TF32,
        {"strip": 4, "width": 4},
    ),
    Recipe("reduce_split", normalisation, "_parts_op", BATCH | FP16, {"method": "parts"}),
    Recipe("megakernel_blocks", squeeze_and_excite, r"Blocks=\*/8>\(", FP16),
    Recipe("megakernel_branches", small_branches, r"each quarter(.*\n)*.*FirstWarp", FP16),
    Recipe("masked_rows", masked_rows),
    Recipe("rnn", recurrence, " rnn<", {"dims": {"length": "1..9"}}),
    Recipe("megakernel_block", partial(policy, 37), r"SharedTensor<float, /\*Blocks=\*/1>", BATCH),
    Recipe(
        "megakernel_cluster",
        partial(policy, 163),
        r"SharedTensor<float, /\*Blocks=\*/[2-8]>",
        BATCH,
    ),
    Recipe("horizontal_fusion", branches, "horizontal fusion", FP16),
    Recipe("alternating_blocks", siblings, "(?i)horizontal fusion", FP16),
    Recipe("sort", sort, "merge_runs<"),
    Recipe("scatter", scatters, "place_digits<"),
    Recipe("scan", scan, "scan_tiles<", {"dims": {"length": "1..2500"}}),
    Recipe("suppression", suppression, "suppress<"),
    Recipe("regions", regions, "align_regions<"),
    Recipe("state", stream, options={"states": {"next": "h"}}),
    Recipe("training_fp16", convolutions, "wgrad<", BATCH | FP16 | TRAIN),
    Recipe("training_adamw", learner, "align_regions_backward", TRAIN | {"optimizer": "adamw"}),
]

# Large enough to fill a GPU, and made without PyTorch.
NETWORKS = [
    Recipe("lenet5", lambda: ROOT / "examples/lenet5/lenet5.onnx", options={"dims": {"batch": 1}}),
    Recipe("resnet18_fp16", partial(networks.resnet18, trained=False), options=FP16),
    Recipe("resnet18_fp32", partial(networks.resnet18, trained=False)),
    Recipe("resnet18_int8", lambda: with_qdq(networks.resnet18()), options=INT8),
    Recipe("mobilenet_v2_fp16", networks.mobilenet_v2, options=FP16),
]
RECIPES = {recipe.name: recipe for recipe in FAMILIES + NETWORKS}
