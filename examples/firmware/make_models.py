"""Writes the example's two models into a folder. Their weights are set by hand, not trained."""

import sys
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper

# The probabilities that a picture is mostly red, green or blue.
COLOUR = """colour (float[1, 3, 48, 64] frame) => (float[1, 3] scores) {
    blurred = Conv<strides = [2, 2]>(frame, blur)
    lit = Relu(blurred)
    mean = GlobalAveragePool(lit)
    flat = Flatten(mean)
    scores = Softmax(flat)
}"""

# A meter for sound, which follows the loudness slowly: each block's counts for a quarter.
METER = """meter (float[1, 160] samples, float[1, 1] before) => (float[1, 1] level, after) {
    size = Abs(samples)
    loudness = ReduceMean(size)
    both = Concat<axis = 1>(loudness, before)
    level = MatMul(both, blend)
    after = Identity(level)
}"""


def save(folder: Path, text: str, **weights: np.ndarray) -> None:
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> {text}')
    for name, array in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(array.astype(np.float32), name))
    onnx.save(model, folder / f"{model.graph.name}.onnx")


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    save(folder, COLOUR, blur=np.eye(3)[..., None, None] * np.ones((3, 3)))
    save(folder, METER, blend=np.array([[0.25], [0.75]]))
