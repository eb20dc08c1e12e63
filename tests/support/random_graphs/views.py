"""Concatenations that no launch copies, padded channels, and linear layers that become one."""

from support.random_graphs.draft import Draft


def layer(draft, x, filters, kernel=1, stride=1):
    depth, window = draft.shape(x)[1], {"pads": [kernel // 2] * 4, "strides": [stride] * 2}
    weights = draft.noise(filters, depth, kernel, kernel, scale=depth * kernel**2)
    return draft.activate(draft.add("Conv", x, weights, draft.noise(filters), **window), None)


def split_and_rejoin(draft, x, shape):
    """As in a CSP block, a layer's result is split, and one half or both meet what follows."""
    pick, half = draft.rng.choice, draft.rng.choice([8, 16, 32, 6])
    whole = layer(draft, x, 2 * half)
    first, second = draft.add("Split", whole, axis=1, num_outputs=2, results=2)
    inner = draft.add("Add", second, layer(draft, second, half, 3))
    parts = pick([[first, second, inner], [first, inner], [second, first, inner]])
    joined = draft.add("Concat", *parts, axis=1)
    return draft.share(layer(draft, joined, 16, pick([1, 1, 3])), whole, first, inner, joined)


def enlarge_and_join(draft, x, shape):
    """As in a U-Net or a feature pyramid. The skipped map may go to a second Concat too."""
    pick, sizes = draft.rng.choice, draft.constant([shape[2], shape[3]])
    skipped = layer(draft, x, pick([8, 16, 32]))
    small = layer(draft, skipped, pick([16, 24]), 3, 2)
    large = draft.add("Resize", small, "", "", sizes, axes=[2, 3])
    joined = draft.add("Concat", *draft.rng.sample([large, skipped], 2), axis=1)
    y = layer(draft, joined, 16, pick([1, 3]), pick([1, 1, 2]))
    if draft.shape(y)[2:] == shape[2:] and draft.rng.random() < 0.5:
        y = layer(draft, draft.add("Concat", y, skipped, axis=1), 8)
    return draft.share(y, skipped, small, joined)


def odd_channels(draft, x, shape):
    """Some of the moves that keep a tensor's channels, between two layers."""
    first = y = layer(draft, x, draft.rng.choice([13, 22, 43, 62]))
    moves = [Draft.activate, Draft.combine, Draft.pool, Draft.normalise, Draft.join, depthwise]
    for move in draft.rng.choices(moves, k=draft.rng.randint(0, 2)):
        y = move(draft, y, draft.shape(y))
    return draft.share(layer(draft, y, 16, 3), first, y)


def depthwise(draft, x, shape):
    return draft.add(
        "Conv", x, draft.noise(shape[1], 1, 3, 3, scale=9), group=shape[1], pads=[1] * 4
    )


def linear_layers(draft, x, shape):
    kernel, middle = draft.rng.choice([1, 3]), draft.rng.choice([40, 64])
    x = draft.add("Tile", x, draft.constant([1, 1, 2, 3]))  # too large for a megakernel
    weights = draft.noise(middle, shape[1], kernel, kernel, scale=shape[1] * kernel**2)
    first = y = draft.add("Conv", x, weights, draft.noise(middle), pads=[kernel // 2] * 4)
    if draft.rng.random() < 0.5:
        y = draft.add("Mul", y, draft.noise(middle, 1, 1))
    if draft.rng.random() < 0.3:
        y = draft.add("Transpose", y, perm=[0, 2, 3, 1])
        return draft.add("MatMul", y, draft.noise(middle, 8, scale=middle))
    return draft.share(layer(draft, y, 16, 1, draft.rng.choice([1, 2])), first)


def is_padded(plan):
    views = (x for launch in plan.launches for x in launch.results if len(x.shape) == 4)
    return any(x.strides[1] == 1 and x.shape[1] % 8 and x.strides[3] % 8 == 0 for x in views)


def is_composed(plan):
    gemms = (x for x in plan.launches if x.kind == "gemm" and ";" not in x.tile)
    return any(sum("Conv" in node or "MatMul" in node for node in x.nodes) == 2 for x in gemms)


def only_layers(plan):
    return all(any("Conv" in node for node in launch.nodes) for launch in plan.launches)


FUSIONS = {
    split_and_rejoin: only_layers,
    enlarge_and_join: only_layers,
    odd_channels: is_padded,
    linear_layers: is_composed,
}
