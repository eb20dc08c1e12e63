"""Parts of detectors, node for node as their exporters write them."""

import numpy as np

from benchmarks.models.graphs import graph_model, normal
from benchmarks.models.layers import weights

BINS, STRIDES = 16, (8, 16, 32)
NUMBERS = {"zero": 0, "one": 1, "two": 2, "three": 3}
LISTS = {"first": [0], "second": [1], "any": [-1], "four": [4], "bins": [BINS], "pairs": [-1, 2]}
FLOATS = {"start": 0, "step": 1, "half": 0.5, "twice": 2}


def yolo11_head(shape, channels=64, classes=80):
    """As ultralytics exports it with dynamic=True, after a strided layer for each level.

    The anchors and the strides are made from the shapes of the maps, so that any size will do.
    """
    known = {name: np.float32(x) for name, x in FLOATS.items()} | NUMBERS | LISTS
    known |= {"column": [-1, 1], "row": [1, -1], "outputs": [4 * BINS + classes]}
    known |= {"both": [4 * BINS, classes], "halves": [2, 2]}
    known["distances"] = np.arange(BINS, dtype=np.float32).reshape(1, BINS, 1, 1)
    lines = []

    def conv(x, name, before, after, size=1, stride=1, group=1, plain=False):
        known[f"{name}_w"] = np.roll(weights(after, before // group, size, size), len(known))
        known[f"{name}_b"] = normal(after, seed=len(known)) / 10
        window = f"pads = {[size // 2] * 4}, strides = {[stride] * 2}, group = {group}"
        lines.append(f"{name} = Conv<{window}>({x}, {name}_w, {name}_b)")
        if plain:
            return name
        lines.append(f"{name}_s = Sigmoid({name})  {name}_y = Mul({name}, {name}_s)")
        return f"{name}_y"

    x, before = "x", shape[1]
    for n, stride in enumerate(STRIDES):
        step = 2 if n else stride
        x, before = conv(x, f"level{n}", before, channels, step + 1, step), channels
        box = conv(x, f"box{n}", channels, channels, 3)
        box = conv(box, f"sides{n}", channels, 4 * BINS, plain=True)
        score = conv(x, f"depthwise{n}", channels, channels, 3, group=channels)
        score = conv(score, f"pointwise{n}", channels, classes)
        score = conv(score, f"logits{n}", classes, classes, plain=True)
        known[f"stride{n}"] = np.float32(stride)
        lines.append(f"head{n} = Concat<axis = 1>({box}, {score})")
        lines.append(_LEVEL.replace("#", str(n)))
    return graph_model(" ".join([*lines, _DECODING]), {"x": shape}, "y", known)


def pyramid_pools(shape, windows=(5, 5, 5), chained=True, channels=32):
    """SPPF, or SPP if the pools are side by side, between its two 1x1 layers."""
    lines, parts = ["p0 = Conv(x, narrow)"], [f"p{n}" for n in range(len(windows) + 1)]
    for n, size in enumerate(windows):
        window = f"kernel_shape = {[size] * 2}, pads = {[size // 2] * 4}"
        lines.append(f"p{n + 1} = MaxPool<{window}>(p{n * chained})")
    lines.append(f"all = Concat<axis = 1>({', '.join(parts)})  y = Conv(all, mix)")
    known = {"narrow": weights(channels, shape[1], 1, 1)}
    known["mix"] = weights(8, channels * len(parts), 1, 1)
    return graph_model(" ".join(lines), {"x": shape}, "y", known)


_LEVEL = """
    shape# = Shape(head#)  h# = Gather(shape#, two)  w# = Gather(shape#, three)
    b# = Gather(shape0, first)  flat_shape# = Concat<axis = 0>(b#, outputs, any)
    flat# = Reshape(head#, flat_shape#)
    hf# = Cast<to = 1>(h#)  ys# = Range(start, hf#, step)  cy# = Add(ys#, half)
    wf# = Cast<to = 1>(w#)  xs# = Range(start, wf#, step)  cx# = Add(xs#, half)
    ny# = Shape(cy#)  nx# = Shape(cx#)  grid# = Concat<axis = 0>(ny#, nx#)
    ry# = Reshape(cy#, column)  gy# = Expand(ry#, grid#)  uy# = Unsqueeze(gy#, any)
    rx# = Reshape(cx#, row)  gx# = Expand(rx#, grid#)  ux# = Unsqueeze(gx#, any)
    stacked# = Concat<axis = -1>(ux#, uy#)  points# = Reshape(stacked#, pairs)
    area# = Mul(h#, w#)  areas# = Unsqueeze(area#, first)  size# = Concat<axis = 0>(areas#, second)
    zeros# = ConstantOfShape(size#)  strides# = Add(zeros#, stride#)"""
_DECODING = """
    heads = Concat<axis = 2>(flat0, flat1, flat2)  sides, logits = Split<axis = 1>(heads, both)
    points = Concat<axis = 0>(points0, points1, points2)  across = Transpose(points)
    strides = Concat<axis = 0>(strides0, strides1, strides2)  scales = Transpose(strides)
    sizes = Shape(sides)  count = Gather(sizes, any)  anchors = Unsqueeze(across, first)
    binned = Concat<axis = 0>(b0, four, bins, count)  by_side = Reshape(sides, binned)
    by_bin = Transpose<perm = [0, 2, 1, 3]>(by_side)  shares = Softmax<axis = 1>(by_bin)
    expected = Conv(shares, distances)  plain = Concat<axis = 0>(b0, four, count)
    lengths = Reshape(expected, plain)  near, far = Split<axis = 1>(lengths, halves)
    low = Sub(anchors, near)  high = Add(anchors, far)  sum = Add(low, high)
    centre = Div(sum, twice)  extent = Sub(high, low)  units = Concat<axis = 1>(centre, extent)
    boxes = Mul(units, scales)  scores = Sigmoid(logits)  y = Concat<axis = 1>(boxes, scores)"""
