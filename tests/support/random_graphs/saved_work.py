"""Work that lowering and the first passes save."""

import numpy as np
import onnx
from onnx import helper


def attend_to_map(draft, x, shape):
    """With channels first, as in a detector. Values may be wider than keys."""
    widths, x = draft.rng.choice([[8, 8, 16], [4, 4, 6]]), draft.add("Tanh", x)
    if shape[2] * shape[3] > 150:
        x = draft.add("ReduceMean", x, draft.constant([2]))
    made = draft.add("Conv", x, draft.noise(2 * sum(widths), shape[1], 1, 1, scale=4 * shape[1]))
    heads = draft.add("Reshape", made, draft.constant([0, 2, sum(widths), -1]))
    q, k, v = draft.add("Split", heads, draft.constant(widths), axis=2, results=3)
    if draft.rng.random() < 0.5:
        p = draft.flip(draft.add("Softmax", draft.add("MatMul", draft.flip(q), k)))
    else:
        p = draft.add("Softmax", draft.add("MatMul", draft.flip(k), q), axis=2)
    sizes = draft.constant([0, -1, *draft.shape(x)[2:]])
    return draft.add("Reshape", draft.add("MatMul", v, p), sizes)


def enlarge(draft, x, shape):
    """A 1x1 layer on a Resize, or on a Concat that holds some."""
    pick, parts = draft.rng.choice, []
    scales = draft.constant(np.float32([1, 1, pick([2, 3]), pick([1, 1.5, 2])]))
    for mode in ["linear", *draft.rng.choices(["linear", "cubic", "nearest"], k=pick([0, 2]))]:
        how = {"coordinate_transformation_mode": pick(["half_pixel", "asymmetric"])}
        parts.append(draft.add("Resize", draft.activate(x, None), "", scales, mode=mode, **how))
    joined = draft.add("Concat", *draft.rng.sample(parts, len(parts)), axis=1)
    filters, depth = pick([1, shape[1]]), shape[1] * len(parts)
    weights = draft.noise(filters, depth, 1, 1, scale=depth)
    return draft.share(draft.add("Conv", joined, weights, draft.noise(filters)), parts[0])


def scatter(draft, x, shape):
    """Onto a canvas of one number, at indices that some axes share."""
    axis, size = draft.rng.randrange(4), draft.rng.choice([3, 40])
    own = [n if k == axis or draft.rng.random() < 0.3 else 1 for k, n in enumerate(shape)]
    name = f"places{len(draft.inputs)}"
    draft.inputs[name] = np.random.default_rng(len(draft.nodes)).integers(-size, size, own)
    draft.types[name] = helper.make_tensor_type_proto(onnx.TensorProto.INT64, own)
    draft.shapes.pop(places := draft.add("Expand", name, draft.constant(shape)))
    canvas = np.full([*shape[:axis], size, *shape[axis + 1 :]], draft.rng.choice([0, 0.5]), "f")
    draft.shapes.pop(fill := draft.add("Identity", draft.constant(canvas)))
    reduction = draft.rng.choice(["none", "add", "add", "max"])
    return draft.add("ScatterElements", fill, places, x, axis=axis, reduction=reduction)


def repeat(draft, x, shape):
    """The same layer twice, and a table of sines that depends only on weights."""
    weights = draft.noise(shape[3], 16, scale=shape[3])
    twins = [draft.activate(draft.add("MatMul", x, weights), None) for _ in range(2)]
    angles = draft.add("Mul", draft.noise(*shape[:3], 1), draft.noise(16))
    return draft.add("Sum", *twins, draft.add("Sin", angles))


def correlate(draft, x, shape):
    """Compares two maps at several shifts, and joins the padded results."""
    x, costs = draft.add("Tile", x, draft.constant([1, 1, 1, 16 // shape[3] + 1])), []
    other, width, step = draft.add("Tanh", x), draft.shape(x)[3], draft.rng.choice([1, 2])
    compare, total = draft.rng.choice([("Mul", "ReduceMean"), ("Sub", "ReduceL1")])
    known = dict(draft.shapes)
    for shift in range(0, 7 * step, step):
        a, b = (
            draft.add("Slice", y, *(draft.constant([n]) for n in (start, end, 3)))
            for y, start, end in ((x, shift, width), (other, 0, width - shift))
        )
        cost = draft.add(total, draft.add(compare, a, b), draft.constant([1]))
        costs.append(draft.add("Pad", cost, draft.constant([0, 0, 0, shift, 0, 0, 0, 0])))
    draft.shapes = known
    return draft.add("Concat", *costs, axis=1)


MOVES = attend_to_map, enlarge, scatter, repeat, correlate
