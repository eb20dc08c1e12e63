"""What a GEMM computes as it loads its rows."""

import math


def normalised_rows(draft, x, shape):
    """A LayerNorm, a softmax or a gate between two layers. It may be rolled, and read again."""
    pick, width = draft.rng.choice, draft.rng.choice([16, 40, 72])
    if math.prod(shape[:3]) < 300:  # or one block would run it all
        x = draft.add("Tile", x, draft.constant([1, 1, 300 // math.prod(shape[:3]) + 1, 1]))
    rows = draft.add("MatMul", x, draft.noise(shape[3], width, scale=shape[3]))
    match pick(["norm", "norm", "softmax", "gate"]):
        case "norm":
            made = draft.add("LayerNormalization", rows, draft.noise(width), epsilon=0.1)
        case "softmax":
            made = draft.add("Softmax", rows)
        case _:
            gate = draft.add("Sigmoid", draft.add("ReduceMean", rows, draft.constant([1, 2])))
            made = draft.add("Mul", rows, gate)
    read = roll(draft, made, draft.shape(made)) if draft.rng.random() < 0.3 else made
    wide = draft.add("Tanh", draft.add("MatMul", read, draft.noise(width, 520, scale=width)))
    last = draft.add("MatMul", wide, draft.noise(520, width, scale=520))
    return draft.add("Add", last, pick([made, rows]))


def roll(draft, x, shape):
    axis = draft.rng.randrange(1, 3)
    shift = draft.rng.randrange(-shape[axis], shape[axis])
    cuts = ([draft.constant([n]) for n in (*ends, axis)] for ends in ((shift, 9999), (0, shift)))
    known = dict(draft.shapes)
    parts = [draft.add("Slice", x, *cut) for cut in cuts]
    draft.shapes = known
    return draft.add("Concat", *parts, axis=axis)


def _has_prologue(plan):
    products = (x for x in plan.launches if x.kind == "gemm")
    return any("LayerNormalization" in node for x in products for node in x.nodes)


FUSIONS = {normalised_rows: _has_prologue}
