"""Each workload as a model, and onnxruntime's result for it."""

from pathlib import Path

import numpy as np
import onnx

from . import detector, perception, vision_language
from .graph import Graph

WORKLOADS = {
    make.__name__: make
    for make in (
        detector.yolov8n,
        vision_language.qwen3vl_vision,
        vision_language.qwen3vl_prefill,
        vision_language.qwen3vl_decode,
        perception.lift_splat,
        perception.pillars,
        perception.odd_channels,
        perception.pyramid_head,
        perception.squeeze_excite,
        perception.attention_on_a_map,
    )
}


def save_workload(name: str, dtype: type, path: Path) -> dict[str, np.ndarray]:
    """Returns an example of its inputs. Its last output is the main one, and is named `output`."""
    g = Graph(dtype)
    g.output("output", WORKLOADS[name](g))
    onnx.save(g.model(), path)
    return g.feeds


def expected_output(path: Path, inputs: dict[str, np.ndarray]) -> np.ndarray:
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return session.run(["output"], inputs)[0]
