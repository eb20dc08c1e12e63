"""The median of each window along the last axis, as a CUDA kernel of our own.

python moving_median.py
nncc build moving_median.onnx -o out/median --plugin moving_median.py --dim samples=5..200
nncc verify out/median
"""

import math

import numpy as np

import nncc
from nncc.primitives import Tensor, ceil_div, kernel, require_at_least

THREADS = 128

SOURCE = """
// A thread sorts one window by insertion, in its own slice of the workspace.
template <class T>
__device__ void moving_median(const T* x, T* y, T* workspace, int rows, int length, int window) {
  const int windows = length - window + 1;
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= rows * windows) return;
  const T* first = x + index / windows * length + index % windows;
  T* sorted = workspace + index * window;
  for (int next = 0; next < window; ++next) {
    int place = next;
    for (; place > 0 && sorted[place - 1] > first[next]; --place) sorted[place] = sorted[place - 1];
    sorted[place] = first[next];
  }
  y[index] = sorted[window / 2];
}
"""


def reference(x, *, window=3):
    return np.median(np.lib.stride_tricks.sliding_window_view(x, window, axis=-1), axis=-1)


@nncc.op("MovingMedian", domain="com.example", reference=reference)
def moving_median(x: Tensor, *, window: int = 3) -> Tensor:
    if window < 1 or window % 2 == 0:
        raise ValueError(f"the window must be positive and odd, not {window}")
    *outer, length = x.shape
    require_at_least(length, window, "length")
    rows, windows = math.prod(outer), length - window + 1
    y, _workspace = kernel(
        SOURCE,
        "moving_median",
        inputs=[x],
        outputs=[((*outer, windows), x.dtype), ((rows * windows, window), x.dtype)],
        blocks=ceil_div(rows * windows, THREADS),
        threads=THREADS,
        arguments=[rows, length, window],
        template=[x.dtype],
    )
    return y


if __name__ == "__main__":
    import onnx

    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 21, "com.example" : 1]>
        denoise (float[batch, 3, samples] signal) => (float[batch, 3, windows] level) {
            magnitude = Abs(signal)
            median = com.example.MovingMedian<window = 5>(magnitude)
            level = Sqrt(median)
        }""")
    onnx.save(model, "moving_median.onnx")
