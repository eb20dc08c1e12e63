"""Snake, x + sin(alpha x)² / alpha, as a composition of primitives. It fuses like any activation.

python snake.py
nncc build snake.onnx -o out/snake --plugin snake.py
nncc verify out/snake
"""

import numpy as np

import nncc
from nncc.primitives import Value, sin


def reference(x, *, alpha=1.0):
    return x + np.sin(alpha * x) ** 2 / alpha


@nncc.op("Snake", domain="com.example", reference=reference)
def snake(x: Value, *, alpha: float = 1.0) -> Value:
    sine = sin(alpha * x)
    return x + sine * sine / alpha


if __name__ == "__main__":
    import onnx

    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 21, "com.example" : 1]>
        snake (float[batch, 64] x) => (float[batch, 32] y) {
            hidden = MatMul(x, weights)
            y = com.example.Snake<alpha = 0.5>(hidden)
        }""")
    weights = np.random.default_rng(0).normal(size=(64, 32)).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "weights"))
    onnx.save(model, "snake.onnx")
