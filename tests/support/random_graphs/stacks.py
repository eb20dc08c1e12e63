"""Runs of small layers, of which some are depthwise."""


def stacked_layers(draft, x, shape):
    """With residuals, pools and strides. Some of their results are needed again."""
    pick, known, made = draft.rng.choice, dict(draft.shapes), []
    for kind in ["dense", "depthwise", *draft.rng.choices(["dense", "depthwise", "pool"], k=3)]:
        _, channels, *sides = draft.shape(x)
        if kind == "pool" and min(sides) > 2:
            x = draft.add("MaxPool", x, kernel_shape=[2, pick([2, 3])], strides=[pick([1, 2])] * 2)
            made.append(x)
            continue
        group = channels if kind == "depthwise" else 1
        filters = channels if group > 1 else pick([8, 11, 20, 24, 48])
        if made[1:] and channels % 4 == 0 and draft.rng.random() < 0.25:
            group = pick([2, 4, channels // 4, channels])
            filters = group * pick([1, 2, 4, 8] if group < 16 else [2])
        taps = [pick([1, 3, 3, 5] if group > 1 else [1, 1, 1, 3]) for _ in sides]
        dilations, strides = ([pick([1, 1, 1, 2]) for _ in sides] for _ in range(2))
        pads = [n // 2 * step for n, step in zip(taps, dilations, strict=True)] * 2
        depth = channels // group
        weights = draft.noise(filters, depth, *taps, scale=depth * taps[0] * taps[1])
        window = {"pads": pads, "dilations": dilations, "strides": strides}
        x = draft.add("Conv", x, weights, draft.noise(filters), group=group, **window)
        if alike := [y for y in made if draft.shape(y) == draft.shape(x)]:
            x = pick([x, draft.add("Add", x, pick(alike))])
        made.append(x := pick([x, draft.activate(x, None)]))
    draft.shapes = known | {y: draft.shape(y) for y in (pick(made), x)}
    return draft.share(draft.add("Softmax", x), *made)


FUSIONS = {stacked_layers: lambda plan: any(x.kind == "stack" for x in plan.launches)}
