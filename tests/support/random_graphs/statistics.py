"""Reductions over the pixels or rows of a layer's result."""

import numpy as np


def _layer(draft, x, shape):
    """On a map that is large enough for tiles, and for the reduction to be worth moving."""
    pick, scale = draft.rng.choice, 48 // max(shape[2:]) + 1
    x = draft.add("Resize", x, "", draft.constant(np.float32([1, 1, scale, scale])))
    filters, kernel = pick([8, 12, 24]), pick([1, 3, 3])
    if draft.rng.random() < 0.2:
        made = draft.add("ConvTranspose", x, draft.noise(shape[1], filters, 3, 3), strides=[2, 2])
    else:
        weights = draft.noise(filters, shape[1], kernel, kernel, scale=shape[1] * kernel**2)
        made = draft.add("Conv", x, weights, draft.noise(filters))
    if draft.rng.random() < 0.4:
        weights = draft.noise(filters, 1, 3, 3, scale=9)
        made = draft.add("Conv", draft.add("Relu", made), weights, group=filters, pads=[1] * 4)
    return made, filters


def normalise_layer(draft, x, shape):
    """Its result may feed a convolution and then a residual sum."""
    made, filters = _layer(draft, x, shape)
    gains = draft.noise(filters), draft.noise(filters)
    noisy = draft.add("Add", made, draft.noise(*draft.shape(made)[1:]))  # so that no variance is 0
    if draft.rng.random() < 0.5:
        normal = draft.add("InstanceNormalization", noisy, *gains)
    else:
        normal = draft.add("GroupNormalization", noisy, *gains, num_groups=4)
        draft.types[normal] = draft.types[noisy]  # ONNX infers no shape for it
    weights = draft.noise(filters, filters, 3, 3, scale=9 * filters)
    last = draft.add("Conv", normal, weights, pads=[1] * 4)
    if draft.rng.random() < 0.5:
        last = draft.add("Add", draft.add("Conv", last, weights, pads=[1] * 4), normal)
    return draft.share(last, noisy, normal)


def pool_layer(draft, x, shape):
    made, filters = _layer(draft, x, shape)
    made, axes = draft.activate(made, None), draft.constant(draft.rng.choice([[2, 3], [2, 3], [3]]))
    pooled = draft.add(draft.rng.choice(["ReduceMean", "ReduceMax"]), made, axes)
    gate = draft.add("Conv", pooled, draft.noise(filters, filters, 1, 1, scale=filters))
    if draft.rng.random() < 0.5:
        gate = draft.add("Conv", draft.add("Mul", made, gate), draft.noise(8, filters, 1, 1))
    return gate


def _reduces(plan):
    return any("statistic" in launch.tile for launch in plan.launches)


FUSIONS = {normalise_layer: _reduces, pool_layer: _reduces}
