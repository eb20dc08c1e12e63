"""Scatters that sort their indices, and reduce each segment from its formula."""

import numpy as np
import onnx
from onnx import helper


def splat(draft, x, shape):
    """Each pixel, times some weights, lands in as many cells. An input says which."""
    pick, known = draft.rng.choice, dict(draft.shapes)
    pixels, cells = shape[2] * shape[3], pick([(3, 2), (9, 16), (20, 31)])
    depths = pick([300, 1100]) // pixels + 1
    name = f"cells{len(draft.inputs)}"
    size, own = cells[0] * cells[1], (depths, pixels, 1)
    draft.inputs[name] = np.random.default_rng(len(draft.nodes)).integers(-size, size, own)
    draft.types[name] = helper.make_tensor_type_proto(onnx.TensorProto.INT64, own)
    rows = draft.add("Reshape", draft.activate(x, None), draft.constant([0, 0, -1]))
    rows = draft.add("Transpose", rows, perm=[2, 0, 1])
    points = draft.add("Mul", rows, draft.noise(*own, 1, scale=max(depths * pixels / size, 1)))
    canvas = draft.add("ReduceMean", rows, draft.constant([0]))
    canvas = draft.add("Expand", canvas, draft.constant([size, 1, 1]))
    reduction = pick(["add", "add", "max", "min", "none"])
    grid = draft.add("ScatterND", canvas, name, points, reduction=reduction)
    draft.shapes = known
    grid = draft.add("Transpose", grid, perm=[1, 2, 0])
    return draft.add("Reshape", grid, draft.constant([0, 0, *cells]))


FUSIONS = {splat: lambda plan: any(launch.kind == "reduce_segments" for launch in plan.launches)}
