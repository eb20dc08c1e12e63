"""A 1x1 or dense layer that can join the launch of the layer before it."""


def _layer(draft, x, filters, kernel=1, **attributes):
    channels = draft.shape(x)[1]
    weights = draft.noise(filters, channels, kernel, kernel, scale=channels * kernel**2)
    pads = [kernel // 2] * 4
    return draft.activate(
        draft.add("Conv", x, weights, draft.noise(filters), pads=pads, **attributes), None
    )


def chained_layers(draft, x, shape):
    """The 1x1 layer reads a layer or its pool, alone or in a Concat, and others may read it too."""
    pick, widths = draft.rng.choice, [8, 16, 16, 32, 48]
    x = _layer(draft, draft.add("Tile", x, draft.constant([1, 1, 3, 3])), pick(widths), 3)
    parts = [first := _layer(draft, x, pick(widths), pick([1, 3, 3]))]
    if (pooled := draft.rng.random() < 0.2) and min(shape[2:]) > 1:
        parts = [draft.add("MaxPool", first, kernel_shape=[3, 2], strides=[2, 2])]
    for _ in range(0 if pooled else pick([0, 1, 1, 2])):
        parts.append(x if draft.rng.random() < 0.4 else _layer(draft, x, pick(widths)))
    read = draft.add("Concat", *draft.rng.sample(parts, len(parts)), axis=1)
    others = [_layer(draft, first, 8, 3)] if draft.rng.random() < 0.3 else []
    last = _layer(draft, read, pick([3, 10, 16, 40, draft.shape(x)[1]]))
    if draft.shape(last) == draft.shape(x):
        last = draft.add("Add", last, x)
    return draft.share(last, x, *others, *parts)


def perceptron(draft, x, shape):
    width, hidden = draft.rng.choice([5, 24, shape[3]]), draft.rng.choice([32, 72, 160])
    x = draft.add("Tile", x, draft.constant([1, 1, 9, 1]))
    wide = draft.activate(
        draft.add("MatMul", x, draft.noise(shape[3], hidden, scale=shape[3])), None
    )
    last = draft.add("MatMul", wide, draft.noise(hidden, width, scale=hidden))
    return draft.share(draft.add("Add", last, x) if width == shape[3] else last, x, wide)


def _is_chained(plan):
    return any(", then " in launch.tile for launch in plan.launches)


FUSIONS = {chained_layers: _is_chained, perceptron: _is_chained}
