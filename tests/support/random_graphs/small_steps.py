"""Independent steps of a megakernel, and tables that only lowering finds to be equal."""

import onnx
from onnx import helper


def gate_twice(draft, x, shape):
    """Two small branches, one with a dilated ConvTranspose, which meet again."""
    pick, channels = draft.rng.choice, shape[1]
    rows = draft.add("ReduceMean", x, draft.constant([3]))
    dilation, pad, width = pick([1, 2, 3]), pick([0, 1]), pick([3, 8])
    taps = draft.noise(channels, width, 3, 1, scale=3 * channels)
    spread = draft.add("ConvTranspose", rows, taps, dilations=[dilation, 1], pads=[pad, 0, 0, 0])
    mixed = draft.add("Conv", rows, draft.noise(width, channels, 1, 1, scale=channels))
    pooled = (draft.add("GlobalMaxPool", draft.activate(y, None)) for y in (spread, mixed))
    weights = draft.noise(channels, width, 1, 1, scale=width)
    gate = draft.add("Sigmoid", draft.add("Conv", draft.add("Add", *pooled), weights))
    return draft.share(draft.add("Mul", x, gate), spread, mixed)


def turn_twice(draft, x, shape):
    """Each turn takes its positions from the Shape of its own input."""
    rates, zero, one = draft.noise(shape[1], 1, 1), draft.constant(0), draft.constant(1)
    offsets = draft.add("ReduceMean", x, draft.constant([1, 2, 3]))
    for _ in range(2):
        x = draft.add("MatMul", x, draft.noise(shape[3], shape[3], scale=shape[3]))
        size = draft.add("Gather", draft.add("Shape", x), draft.constant(3))
        places = draft.add("Range", zero, size, one)
        draft.types[places] = helper.make_tensor_type_proto(onnx.TensorProto.INT64, shape[3:])
        places = draft.add("Add", draft.add("Cast", places, to=onnx.TensorProto.FLOAT), offsets)
        x = draft.add("Mul", x, draft.add("Cos", draft.add("Mul", places, rates)))
    return x


FUSIONS = {
    gate_twice: lambda plan: any(x.kind.startswith("megakernel") for x in plan.launches),
    turn_twice: lambda plan: sum(y.startswith("Cos") for x in plan.launches for y in x.nodes) == 1,
}
