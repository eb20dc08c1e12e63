"""A detector in the shape of YOLOv8n, for images of 640 by 640."""

import numpy as np

from .graph import Graph

SIDES, BINS, CLASSES = (80, 40, 20), 16, 80
ANCHORS = sum(side**2 for side in SIDES)


def yolov8n(g: Graph) -> str:
    def conv(x: str, channels: int, filters: int, size: int = 3, stride: int = 1) -> str:
        return g.silu(g.conv(x, channels, filters, size, gain=2, strides=[stride] * 2))

    def block(x: str, channels: int, filters: int, count: int = 1, shortcut: bool = False) -> str:
        half = filters // 2
        parts = g.Split(conv(x, channels, filters, 1), [half, half], axis=1, outputs=2)
        for _ in range(count):
            y = conv(conv(parts[-1], half, half), half, half)
            parts.append(g.Add(parts[-1], y) if shortcut else y)
        return conv(g.Concat(*parts, axis=1), half * len(parts), filters, 1)

    def upsampled(x: str, beside: str) -> str:
        how = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return g.Concat(g.Resize(x, "", np.float32([1, 1, 2, 2]), **how), beside, axis=1)

    def head(x: str, channels: int) -> str:
        widths = 4 * BINS, CLASSES
        parts = (g.conv(conv(conv(x, channels, n), n, n), n, n, 1, gain=2) for n in widths)
        return g.Reshape(g.Concat(*parts, axis=1), [1, sum(widths), -1])

    image = g.input("input", g.floats(g.random.random((1, 3, 640, 640))))
    x, levels = conv(image, 3, 16, stride=2), []
    for width, count in ((32, 1), (64, 2), (128, 2), (256, 1)):
        levels.append(x := block(conv(x, width // 2, width, stride=2), width, width, count, True))
    pools = [conv(x, 256, 128, 1)]
    for _ in range(3):
        pools.append(g.MaxPool(pools[-1], kernel_shape=[5, 5], pads=[2] * 4))
    top = conv(g.Concat(*pools, axis=1), 512, 256, 1)
    middle = block(upsampled(top, levels[2]), 384, 128)
    small = block(upsampled(middle, levels[1]), 192, 64)
    medium = block(g.Concat(conv(small, 64, 64, stride=2), middle, axis=1), 192, 128)
    large = block(g.Concat(conv(medium, 128, 128, stride=2), top, axis=1), 384, 256)
    return _decoded(g, g.Concat(head(small, 64), head(medium, 128), head(large, 256), axis=2))


def _decoded(g: Graph, heads: str) -> str:
    """Each side of a box is the mean of a distribution over bins."""
    bins, scores = g.Split(heads, [4 * BINS, CLASSES], axis=1, outputs=2)
    odds = g.Softmax(g.Transpose(g.Reshape(bins, [1, 4, BINS, ANCHORS]), perm=[0, 2, 1, 3]), axis=1)
    sides = g.Conv(odds, g.floats(range(BINS)).reshape(1, BINS, 1, 1))
    near, far = g.Split(g.Reshape(sides, [1, 4, ANCHORS]), [2, 2], axis=1, outputs=2)
    grids = [np.mgrid[:side, :side][::-1].reshape(1, 2, -1) + 0.5 for side in SIDES]
    anchors = g.floats(np.concatenate(grids, 2))
    low, high = g.Sub(anchors, near), g.Add(anchors, far)
    boxes = g.Concat(g.Div(g.Add(low, high), 2.0), g.Sub(high, low), axis=1)
    strides = g.floats(np.repeat([640 // side for side in SIDES], np.square(SIDES)))
    return g.Concat(g.Mul(boxes, strides), g.Sigmoid(scores), axis=1)
