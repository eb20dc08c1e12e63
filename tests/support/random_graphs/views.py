"""Concatenations that no launch copies."""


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


def only_layers(plan):
    return all(any("Conv" in node for node in launch.nodes) for launch in plan.launches)


FUSIONS = {split_and_rejoin: only_layers, enlarge_and_join: only_layers}
