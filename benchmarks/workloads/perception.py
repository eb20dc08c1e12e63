"""Parts of perception networks that a compiler can easily plan badly."""

import numpy as np

from .graph import Graph


def lift_splat(g: Graph) -> str:
    """Six cameras' features, weighed by depth, are summed into a bird's-eye grid."""
    depth = g.Softmax(g.input("depth", g.normal(6, 41, 16, 44)), axis=1)
    features = g.Transpose(g.input("features", g.normal(6, 64, 16, 44)), perm=[0, 2, 3, 1])
    points = g.Reshape(g.Mul(g.Unsqueeze(depth, [4]), g.Unsqueeze(features, [1])), [-1, 64])
    cells = g.input("cells", g.random.integers(128 * 128, size=(6 * 41 * 16 * 44, 1)))
    canvas = g.floats(np.zeros((128 * 128, 64)))
    sums = g.ScatterElements(canvas, g.Expand(cells, [1, 64]), points, reduction="add")
    return g.Reshape(g.Transpose(sums), [1, 64, 128, 128])


def pillars(g: Graph) -> str:
    """PointPillars' encoder, its scatter onto a canvas of zeros, and the first layer after it."""
    points = g.MatMul(g.input("points", g.normal(12000, 32, 10)), g.normal(10, 64, scale=0.3))
    pooled = g.ReduceMax(g.Relu(g.Add(points, g.normal(64))), [1], keepdims=0)
    cells = g.input("cells", g.random.permutation(496 * 432)[:12000, None])
    canvas = g.ScatterND(g.Expand(0.0, [496 * 432, 64]), cells, pooled)
    return g.Relu(g.conv(g.Reshape(g.Transpose(canvas), [1, 64, 496, 432]), 64, 64, strides=[2, 2]))


def odd_channels(g: Graph) -> str:
    """RAFT's recurrent unit reads 242 channels."""
    x = g.Relu(g.conv(g.input("input", g.normal(1, 16, 32, 40)), 16, 242, 1))
    return g.conv(g.Relu(g.conv(x, 242, 96)), 96, 2)


def pyramid_head(g: Graph) -> str:
    """SegFormer enlarges four maps, joins them, and mixes them by a 1x1 layer."""
    maps = [
        g.conv(g.input(f"level{n}", g.normal(1, channels, 128 >> n, 128 >> n)), channels, 256, 1)
        for n, channels in enumerate((32, 64, 160, 256))
    ]
    enlarged = (g.Resize(x, "", "", [1, 256, 128, 128], mode="linear") for x in maps)
    return g.conv(g.Relu(g.conv(g.Concat(*enlarged, axis=1), 1024, 256, 1)), 256, 19, 1)


def squeeze_excite(g: Graph) -> str:
    """Four of EfficientNet-B0's blocks."""
    x = g.conv(g.input("input", g.normal(1, 80, 14, 14)), 80, 112, 1)
    for _ in range(4):
        wide = g.silu(g.conv(g.silu(g.conv(x, 112, 672, 1)), 672, 672, 5, group=672))
        squeezed = g.silu(g.conv(g.GlobalAveragePool(wide), 672, 28, 1))
        gate = g.Sigmoid(g.conv(squeezed, 28, 672, 1))
        x = g.Add(x, g.conv(g.Mul(wide, gate), 672, 112, 1))
    return x


def attention_on_a_map(g: Graph) -> str:
    """YOLO11 attends over a 20x20 map, with keys half as wide as the values."""
    x = g.conv(g.input("input", g.normal(1, 128, 20, 20)), 128, 128, 1)
    heads = g.Reshape(g.conv(x, 128, 256, 1), [1, 2, 128, 400])
    q, k, v = g.Split(heads, [32, 32, 64], axis=2, outputs=3)
    odds = g.Softmax(g.Mul(g.MatMul(g.Transpose(q, perm=[0, 1, 3, 2]), k), 32**-0.5), axis=-1)
    mixed = g.Reshape(g.MatMul(v, g.Transpose(odds, perm=[0, 1, 3, 2])), [1, 128, 20, 20])
    positions = g.conv(g.Reshape(v, [1, 128, 20, 20]), 128, 128, group=128)
    return g.conv(g.Add(mixed, positions), 128, 128, 1)
