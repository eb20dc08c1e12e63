"""Seeded random graphs, with odd sizes, shared values and layout changes, against onnxruntime."""

import os
import random

import numpy as np
import pytest
from onnx import helper
from support import assert_matches_onnxruntime, graph_model, normal, onnxruntime_run


class Draft:
    """A growing graph. Each method may add a node on the tensor x, or decline with None."""

    def __init__(self, seed):
        self.rng, self.nodes, self.weights = random.Random(seed), [], {}
        sizes = [self.rng.choice(s) for s in ([1, 2], [1, 3, 8, 16], [4, 7, 12], [5, 8, 9])]
        self.inputs = {"x": normal(*sizes, seed=seed)}
        self.shapes = {"x": tuple(sizes)}

    def constant(self, value):
        self.weights[name := f"w{len(self.weights)}"] = value
        return name

    def noise(self, *shape, scale=1):
        return self.constant(normal(*shape, seed=len(self.weights)) / np.float32(scale**0.5))

    def add(self, operator, *inputs, **attributes):
        self.nodes.append(
            helper.make_node(operator, inputs, [name := f"t{len(self.nodes)}"], **attributes)
        )
        self.shapes[name] = onnxruntime_run(self.model([name]), self.inputs)[name].shape
        return name

    def model(self, outputs):
        return graph_model(self.nodes, self.inputs, outputs, self.weights)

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

    def attend(self, x, shape):
        scores = self.add("MatMul", x, self.add("Transpose", x, perm=[0, 1, 3, 2]))
        return self.add("MatMul", self.add("Softmax", self.add("Tanh", scores)), x)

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


MOVES = [
    *[Draft.convolve, Draft.activate, Draft.combine] * 3,
    *[Draft.multiply, Draft.attend, Draft.pool, Draft.reduce, Draft.normalise, Draft.transpose],
    *[Draft.reshape, Draft.cut, Draft.pad, Draft.join, Draft.join, Draft.gather],
]


@pytest.mark.parametrize("seed", range(int(os.environ.get("NNCC_RANDOM_GRAPHS", "30"))))
def test_random_graph(seed):
    draft = Draft(seed)
    rng = draft.rng
    for _ in range(rng.randint(4, 14)):
        small = [name for name, shape in draft.shapes.items() if np.prod(shape) < 20_000]
        x = small[-1] if rng.random() < 0.7 else rng.choice(small)
        rng.choice(MOVES)(draft, x, draft.shapes[x])
    unread = {n.output[0] for n in draft.nodes} - {name for n in draft.nodes for name in n.input}
    outputs = sorted({*unread, rng.choice(draft.nodes).output[0]})
    # Forcing Winograd also keeps a small graph from becoming one launch.
    options = {
        "arch": [rng.choice(["sm_53", "sm_87", "sm_90"])],
        "winograd": rng.choice(["auto", "f2", "f4"]),
    }
    model = draft.model(outputs)
    if seed % 2:  # the same graph with its sizes known only at run time
        model = graph_model(draft.nodes, {"x": ("n", "c", "h", "w")}, outputs, draft.weights)
        options["dims"] = {"n": "1..3", "c": "1..16", "h": "2..20", "w": "1..9"}
    assert_matches_onnxruntime(model, draft.inputs, **options)
