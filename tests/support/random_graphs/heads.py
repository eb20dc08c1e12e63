"""The ends of detectors: pyramids of pools, and the decoding of the last layers' results."""

import numpy as np


def layer(draft, x, filters, size=1, stride=1):
    channels = draft.shape(x)[1]
    given = draft.noise(filters, channels, size, size, scale=channels * size**2)
    window = {"pads": [size // 2] * 4, "strides": [stride] * 2}
    return draft.add("Conv", x, given, draft.noise(filters), **window)


def pyramid(draft, x, shape):
    """Max pools in a chain, side by side, or both."""
    pick = draft.rng.choice
    parts = [layer(draft, x, pick([16, 20, 32]))]
    for _ in range(pick([2, 3])):
        sizes = [pick([3, 5])] * 2 if draft.rng.random() < 0.8 else [3, 7]
        pads = [n // 2 for n in sizes] * 2
        parts.append(
            draft.add("MaxPool", pick([parts[0], parts[-1]]), kernel_shape=sizes, pads=pads)
        )
    return draft.share(layer(draft, draft.add("Concat", *parts, axis=1), 8), *parts)


def decoded(draft, x, shape):
    """Two levels of boxes and scores, whose sides are the expectations of some bins."""
    pick, known = draft.rng.choice, dict(draft.shapes)
    bins, classes, levels, inner = pick([4, 7, 16]), pick([1, 5, 8]), [], []
    for stride in (1, 2):
        inner += [layer(draft, x, n, pick([1, 3]), stride) for n in (4 * bins, classes)]
        both = draft.add("Concat", *inner[-2:], axis=1)
        levels.append(draft.add("Reshape", both, draft.constant([0, 0, 1, -1])))
    joined, sizes = draft.add("Concat", *levels, axis=3), draft.constant([4 * bins, classes])
    sides, logits = draft.add("Split", joined, sizes, axis=1, results=2)
    shares = draft.add("Reshape", sides, draft.constant([0, 4, bins, -1]))
    shares = draft.add("Softmax", draft.add("Transpose", shares, perm=[0, 2, 1, 3]), axis=1)
    steps = draft.constant(np.linspace(0, 1, bins, dtype=np.float32).reshape(1, bins, 1, 1))
    if draft.rng.random() < 0.6:
        lengths = draft.add("Conv", shares, steps)
    else:
        lengths = draft.add("ReduceSum", draft.add("Mul", shares, steps), draft.constant([1]))
    lengths = draft.add("Reshape", lengths, draft.constant([0, 4, 1, -1]))
    near, far = draft.add("Split", lengths, draft.constant([2, 2]), axis=1, results=2)
    parts = draft.add("Sub", far, near), draft.add("Add", far, near), draft.add("Sigmoid", logits)
    result = draft.add("Concat", *parts, axis=1)
    draft.shapes = known | {result: draft.shapes[result]}
    draft.outputs.add(result)
    return draft.share(result, shares, lengths, *inner) if draft.rng.random() < 0.5 else result


def pooled_parts(draft, x, shape):
    """As in a SqueezeNet, a max pool follows the Concat of a 1x1 and a 3x3 layer."""
    x = draft.add("Tile", x, draft.constant([1, 1, 30 // shape[2] + 1, 30 // shape[3] + 1]))
    known = dict(draft.shapes)
    parts = [draft.add("Relu", layer(draft, x, draft.rng.choice([16, 24]), n)) for n in (1, 3)]
    both, size = draft.add("Concat", *parts, axis=1), draft.rng.choice([2, 3])
    draft.shapes = known
    pooled = draft.add("MaxPool", both, kernel_shape=[size] * 2, strides=[2, 2])
    return draft.share(layer(draft, pooled, 8), *parts, both)


def side_by_side(draft, x, shape):
    """Independent layers of unlike kinds and sizes, which may share a launch."""
    pick, results = draft.rng.choice, []
    for _ in range(pick([2, 3, 6])):
        if draft.rng.random() < 0.25:
            results.append(draft.pool(x, shape))
        else:
            results.append(layer(draft, x, pick([4, 16, 48, 80]), pick([1, 3]), pick([1, 2])))
    draft.outputs.update(results)
    return results[-1]


def _has(*counts):
    def happened(plan):
        operators = (
            [node.split()[0] for node in x.nodes]
            for x in plan.launches
            if x.kind != "megakernel_steps"
        )
        return any(all(found.count(name) >= n for name, n in counts) for found in operators)

    return happened


FUSIONS = {
    side_by_side: lambda plan: any(";" in x.tile for x in plan.launches),
    pyramid: lambda plan: any("vectors" in x.tile and x.kind == "pool" for x in plan.launches),
    decoded: _has(("Conv", 1), ("Split", 1), ("Sigmoid", 1)),
    pooled_parts: _has(("Conv", 1), ("Concat", 1), ("MaxPool", 1)),
}
