"""Quantised weights, whose activations become bytes in int8."""

import ml_dtypes
import numpy as np


def multiply_quantised(draft, x, shape):
    """On enough rows to gain from int8, which a norm may write, and which two layers may share."""
    pick, known, rng = draft.rng.choice, dict(draft.shapes), np.random.default_rng(len(draft.nodes))
    block, dtype = pick([32, 64, 128]), pick([ml_dtypes.int4, np.int8])
    rows = draft.add("ReduceMean", draft.add("Tanh", x), draft.constant([1, 2]))
    rows = draft.add("MatMul", rows, draft.noise(shape[3], 256, scale=shape[3]))
    rows = draft.add("Add", rows, draft.noise(pick([150, 201]), 256))
    if draft.rng.random() < 0.7:
        rows = draft.add("LayerNormalization", rows, draft.noise(256))
    results = []
    for _ in range(pick([1, 2])):
        levels = draft.constant(rng.integers(-8, 8, (256, 600)).astype(dtype))
        scales = draft.noise(256 // block, 600, scale=5000)
        weights = draft.add("DequantizeLinear", levels, scales, axis=0, block_size=block)
        results.append(draft.activate(draft.add("MatMul", rows, weights), None))
    few = draft.add("ReduceMean", draft.add("Sum", *results), draft.constant([2]))
    draft.shapes = known
    return draft.add("Slice", few, *(draft.constant([n]) for n in (0, 9, 3)))


multiply_quantised.needs_int8 = True
FUSIONS = {multiply_quantised: lambda plan: any(x.kind == "blockwise" for x in plan.launches)}
