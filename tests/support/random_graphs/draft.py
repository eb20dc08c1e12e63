"""A random graph that grows by moves, with odd sizes, shared values and layout changes.

NNCC_RANDOM_GRAPHS chooses other seeds: "500" is the first 500, and "100..199" those hundred.
"""

import math
import os
import random

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.models.graphs import normal

STEP = """step (old, row) => (new, seen) { decay = Constant<value_float = 0.7>()
    kept = Mul(old, decay)  sum = Add(kept, row)  new = Tanh(sum)  seen = Add(new, READS) }"""


class Draft:
    """A growing graph. Each move adds nodes on the tensor x, and returns the last one's result."""

    def __init__(self, seed):
        self.rng, self.nodes, self.weights = random.Random(seed), [], {}
        sizes = [self.rng.choice(s) for s in ([1, 2], [1, 3, 8, 16], [4, 7, 12], [5, 8, 9])]
        self.inputs, self.outputs = {"x": normal(*sizes, seed=seed)}, set()
        self.types = {"x": helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, sizes)}
        self.shapes = {"x": tuple(sizes)}  # of the tensors that any move may read
        self.caches, self.states = {}, {}  # each past's shape, and each present's past

    def constant(self, value):
        self.weights[name := f"w{len(self.weights)}"] = value = np.asarray(value)
        kind = helper.np_dtype_to_tensor_dtype(value.dtype)
        self.types[name] = helper.make_tensor_type_proto(kind, value.shape)
        return name

    def noise(self, *shape, scale=1):
        return self.constant(normal(*shape, seed=len(self.weights)) / np.float32(scale**0.5))

    def add(self, operator, *inputs, results=1, **attributes):
        names = [f"t{len(self.nodes)}" + "_" * k for k in range(results)]
        self.nodes.append(node := helper.make_node(operator, inputs, names, **attributes))
        data = {n: numpy_helper.from_array(self.weights[n]) for n in inputs if n in self.weights}
        schema, types = onnx.defs.get_schema(operator, 21), self.types | {"": onnx.TypeProto()}
        self.types |= onnx.shape_inference.infer_node_outputs(schema, node, types, data)
        self.shapes |= {name: self.shape(name) for name in names if len(self.shape(name)) == 4}
        return names if results > 1 else names[0]

    def shape(self, name):
        return tuple(size.dim_value for size in self.types[name].tensor_type.shape.dim)

    def share(self, result, *inner):
        """Often gives a second use to a value that a kernel would like to keep to itself."""
        value, use = self.rng.choice(inner), self.rng.choice([None, None, "output", "sum", "max"])
        if use == "output":
            self.outputs.add(value)
        elif use:
            pairs = enumerate(zip(self.shape(value), self.shape(result), strict=True))
            if axes := [axis for axis, (a, b) in pairs if a != b]:
                value = self.add("ReduceMax", value, self.constant(axes))
            return self.add("Add" if use == "sum" else "Max", *self.rng.sample([result, value], 2))
        return result

    def convolve(self, x, shape):
        pick = self.rng.choice
        kernel, group = pick([1, 3, 3, 2]), pick([1, 1, shape[1], 2 - shape[1] % 2])
        filters, depth = group * pick([1, 4, 5, 8] if group < 3 else [1, 2]), shape[1] // group
        options = {"group": group, "strides": [pick([1, 1, 2])] * 2}
        if self.rng.random() < 0.2:
            weights = self.noise(shape[1], filters // group, kernel, kernel, scale=depth * kernel)
            return self.add("ConvTranspose", x, weights, **options)
        weights = self.noise(filters, depth, kernel, kernel, scale=depth * kernel**2)
        return self.add("Conv", x, weights, self.noise(filters), pads=[kernel // 2] * 4, **options)

    def multiply(self, x, shape):
        return self.add(
            "MatMul", x, self.noise(shape[3], self.rng.choice([1, 6, 16]), scale=shape[3])
        )

    def branch(self, x, shape):
        """3x3 convolutions that suit Winograd, and may share their input, weights or result."""
        filters, pads = self.rng.choice([4, 8, 12]), [self.rng.choice([1, 1, 2])] * 4
        first = self.add(
            "Conv", x, self.noise(filters, shape[1], 3, 3, scale=9 * shape[1]), pads=pads
        )
        weights, bias = self.noise(filters, filters, 3, 3, scale=9 * filters), self.noise(filters)
        middle = self.activate(first, None)
        last = self.add("Conv", middle, weights, bias, pads=[1] * 4)
        if self.rng.random() < 0.4:
            other = self.add("Conv", self.rng.choice([first, middle]), weights, pads=[1] * 4)
            last = self.add("Concat", last, other, middle, axis=1)
        return self.share(self.activate(last, None), x, first, middle, last)

    def attend(self, x, shape):
        pick, head = self.rng.choice, self.rng.choice([shape[2], 6, 16])
        x = self.add("Tanh", x)  # large scores would magnify every rounding
        made = [self.add("MatMul", x, self.noise(shape[3], head, scale=shape[3]))]
        for _ in range(pick([0, 1, 2])):
            made.append(self.add("MatMul", x, self.noise(shape[3], head, scale=shape[3])))
        q, k, v = (pick(made) for _ in "qkv")
        scores = logits = self.add("MatMul", q, self.flip(k))
        if masked := self.rng.random() < 0.3:  # with whole rows, which ties their every score
            rows = [[pick([0, 0, np.finfo(np.float32).min])] for _ in range(shape[2])]
            logits = self.add("Add", scores, self.constant(np.float32(rows)))
        scaled = self.add("Mul", logits, self.constant(np.float32(head**-0.5)))
        if self.rng.random() < 0.5:
            p = powers = self.add("Softmax", scaled)
        else:
            shifted = self.add("Sub", scaled, peak := self.along_rows("ReduceMax", scaled))
            powers = self.add("Exp", shifted)
            p = self.add("Div", powers, self.along_rows("ReduceSum", powers))
            self.shapes.pop(peak)
        for huge in (logits, scaled) * masked:
            self.shapes.pop(huge)
        values = self.flip(p) if self.rng.random() < 0.15 else v
        return self.share(self.add("MatMul", p, values), q, k, v, scores, powers, p, p)

    def flip(self, x):
        return self.add("Transpose", x, perm=[0, 1, 3, 2])

    def along_rows(self, operator, x):
        return self.add(operator, x, self.constant([-1]))

    def recur(self, x, shape):
        if math.prod(shape[:3]) > 100:  # the cpu back end is slow at barriers
            x = self.add("ReduceMean", x, self.constant([0, 1] if shape[2] < 30 else [1, 2]))
        operator, gates = self.rng.choice([("RNN", 1), ("GRU", 3), ("LSTM", 4)])
        width, ways = self.rng.choice([3, 8]), self.rng.choice([1, 2])
        steps = self.add("Transpose", x, perm=[2, 0, 1, 3])
        steps = self.add("Reshape", steps, self.constant([0, -1, shape[3]]))
        given = [
            steps,
            *(self.noise(ways, gates * width, n, scale=2 * n) for n in (shape[3], width)),
        ]
        direction = "bidirectional" if ways == 2 else self.rng.choice(["forward", "reverse"])
        options = {"hidden_size": width, "direction": direction, "results": 2}
        y, last = self.add(operator, *given, self.noise(ways, 2 * gates * width), **options)
        first = y
        if self.rng.random() < 0.3:  # once more, from where it ended
            y, _ = self.add(operator, *given, "", "", last, **options)
        return self.share(y, x, first, self.add("Unsqueeze", last, self.constant([0])))

    def scan(self, x, shape):
        """Long enough to be a recurrence, or short enough to be unrolled."""
        axis = self.rng.randrange(4)
        if shape[axis] > 3 or self.rng.random() < 0.5:
            repeats = [16 // shape[axis] + 1 if n == axis else 1 for n in range(4)]
            x = self.add("Tile", x, self.constant(repeats))
        start = self.add("ReduceMean", x, self.constant([axis]), keepdims=0)
        reads = self.rng.choice(["old", "row", "kept", "sum"])
        body = onnx.parser.parse_graph(STEP.replace("READS", reads))
        axes = {"scan_input_axes": [axis], "scan_output_axes": [axis]}
        last, y = self.add("Scan", start, x, body=body, num_scan_inputs=1, results=2, **axes)
        return self.share(y, x, self.add("Unsqueeze", last, self.constant([axis])))

    def measure(self, x, shape):
        """A scaled value's distance from its extreme, whose root is NaN if the two round apart."""
        scaled = self.add("Mul", x, self.constant(np.float32(self.rng.uniform(0.1, 1))))
        axes = self.constant(self.rng.sample(range(4), self.rng.choice([1, 2])))
        if self.rng.random() < 0.5:
            gap = self.add("Sub", scaled, extreme := self.add("ReduceMin", scaled, axes))
        else:
            gap = self.add("Sub", extreme := self.add("ReduceMax", scaled, axes), scaled)
        self.shapes.pop(root := self.add("Sqrt", gap))  # alone, it would magnify roundings near 0
        return self.share(self.add("Mul", root, gap), scaled, extreme)

    def activate(self, x, shape):
        return self.add(self.rng.choice(["Relu", "Sigmoid", "Tanh", "Neg", "HardSwish"]), x)

    def combine(self, x, shape):
        fits = [
            n
            for n, s in self.shapes.items()
            if all(a in (1, b) for a, b in zip(s, shape, strict=True))
        ]
        other = self.rng.choice([*fits, self.noise(shape[1], 1, 1), self.noise(shape[3])])
        return self.add(
            self.rng.choice(["Add", "Sub", "Mul", "Max"]), *self.rng.sample([x, other], 2)
        )

    def pool(self, x, shape):
        operator, strides = (
            self.rng.choice(["MaxPool", "AveragePool"]),
            [self.rng.choice([1, 2])] * 2,
        )
        return self.add(operator, x, kernel_shape=[3, 2], pads=[1, 1, 1, 0], strides=strides)

    def reduce(self, x, shape):
        axes = self.constant(self.rng.sample(range(4), self.rng.choice([1, 2])))
        return self.add(self.rng.choice(["ReduceMean", "ReduceMax"]), x, axes)

    def normalise(self, x, shape):
        if self.rng.random() < 0.5:
            return self.add("Softmax", x, axis=self.rng.randrange(4))
        return self.add(
            "LayerNormalization", x, self.noise(shape[3]), self.noise(shape[3]), epsilon=0.1
        )

    def transpose(self, x, shape):
        return self.add("Transpose", x, perm=self.rng.sample(range(4), 4))

    def reshape(self, x, shape):
        a, b, c, d = shape
        options = [a, b * c, 1, d], [a, 1, b, c * d], [a, b, d, c], [1, a * b, c, d], [d, c, b, a]
        return self.add("Reshape", x, self.constant(self.rng.choice(options)))

    def cut(self, x, shape):
        axis, step = self.rng.randrange(4), self.rng.choice([1, 2, -1])
        start = self.rng.randrange(shape[axis])
        return self.add("Slice", x, *(self.constant([n]) for n in (start, step * 99, axis, step)))

    def pad(self, x, shape):
        pads = self.constant([self.rng.choice([0, 0, 1, 2]) * (n % 4 > 0) for n in range(8)])
        return self.add("Pad", x, pads, self.constant(np.float32(self.rng.choice([0, 0, 1.5]))))

    def join(self, x, shape):
        axis = self.rng.choice([1, 1, 2, 3])
        rest = shape[:axis] + shape[axis + 1 :]
        fits = [n for n, s in self.shapes.items() if s[:axis] + s[axis + 1 :] == rest]
        return self.add("Concat", x, *self.rng.choices(fits, k=self.rng.choice([1, 2])), axis=axis)

    def gather(self, x, shape):
        axis = self.rng.randrange(4)
        picks = [
            self.rng.randrange(-shape[axis], shape[axis]) for _ in range(self.rng.choice([1, 4]))
        ]
        return self.add("Gather", x, self.constant(picks), axis=axis)

    def reuse(self, x, shape):
        """As in a DenseNet or a residual block, a layer's result meets the layer after it."""
        width, stride = self.rng.choice([16, 23, 31]), self.rng.choice([1, 2])
        weights = self.noise(width, shape[1], 1, 1, scale=shape[1])
        first = self.activate(self.add("Conv", x, weights, strides=[stride] * 2), None)
        second = self.add("Conv", first, self.noise(width, width, 1, 1, scale=width))
        both = self.rng.sample([first, self.activate(second, None)], 2)
        return (
            self.add("Concat", *both, axis=1) if self.rng.random() < 0.7 else self.add("Add", *both)
        )

    def remember(self, x, shape):
        """Appends to a KV cache, and attends to it or pools a layer over its rows, old or all."""
        width, past = self.rng.choice([24, 128, 256]), f"past{len(self.caches)}"
        if math.prod(shape[:3]) > 24:
            x = self.add("ReduceMean", x, self.constant([1, 2]))
        new = self.add("Tanh", self.add("MatMul", x, self.noise(shape[3], width, scale=shape[3])))
        self.caches[past] = (*self.shape(new)[:2], f"rows_of_{past}", width)
        self.types[past] = helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, self.caches[past])
        present = self.add("Concat", past, new, axis=2)
        self.states[present] = past
        if self.rng.random() < 0.4:
            odds = self.add("Softmax", self.add("MatMul", new, self.flip(present)))
            result = self.add("MatMul", odds, present)
        else:
            weights = self.noise(width, width, scale=width)
            rows = self.add(
                "Tanh", self.add("MatMul", self.rng.choice([past, past, present]), weights)
            )
            result = self.add("Add", new, self.add("ReduceSum", rows, self.constant([2])))
        self.shapes = {name: sizes for name, sizes in self.shapes.items() if all(sizes)}
        return result


MOVES = [
    *[Draft.convolve, Draft.activate, Draft.combine] * 3,
    *[Draft.multiply, Draft.pool, Draft.reduce, Draft.normalise, Draft.measure, Draft.transpose],
    *[Draft.reshape, Draft.cut, Draft.pad, Draft.join, Draft.join, Draft.gather],
]


def grow(draft, moves):
    """Makes the moves, and returns the graph's outputs."""
    for move in moves:
        small = [n for n, s in draft.shapes.items() if math.prod(s) < 10_000 and max(s) < 150]
        x = small[-1] if draft.rng.random() < 0.7 else draft.rng.choice(small)
        move(draft, x, draft.shapes[x])
    unread = draft.shapes.keys() - {name for node in draft.nodes for name in node.input}
    return sorted({*unread, *draft.outputs, draft.rng.choice([*draft.shapes][1:])})


def seeds(sample, start=0):
    usual = f"{start}..{start + sample - 1}"
    first, _, last = os.environ.get("NNCC_RANDOM_GRAPHS", usual).partition("..")
    return range(int(first), int(last) + 1) if last else range(int(first))
