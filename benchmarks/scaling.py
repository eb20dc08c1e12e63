"""Measures how the time and memory of `nncc build` grow with a model's nodes and weights.

    python benchmarks/scaling.py            900 against 9,000 nodes, 100 MB against 1 GB
    python benchmarks/scaling.py wide 90    one kind, from 90 to 900

Time is CPU time without Python's start. Memory is the whole process's peak.
"""

import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from nncc import api

MOST_TIME, MOST_MEMORY = 12, 4  # times that of a tenth of the size, and times the weights
node = helper.make_node


def model(nodes, shape, weights):
    ports = [helper.make_tensor_value_info("t0", onnx.TensorProto.FLOAT, shape)]
    result = [onnx.ValueInfoProto(name=nodes[-1].output[0])]
    tensors = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, "scaling", ports, result, tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])


def noise(*shape, seed):
    uniform = np.random.default_rng(seed).random(shape, np.float32)
    return (uniform - 0.5) * np.float32(4 / np.sqrt(uniform[0].size))


def elementwise(count):
    nodes = []
    for n in range(count):
        operator = ("Add", "Tanh", "Mul")[n % 3]
        nodes.append(node(operator, [f"t{n}"] + [f"w{n}"] * (operator != "Tanh"), [f"t{n + 1}"]))
    return model(nodes, (4, 64), {f"w{n}": noise(64, seed=n) for n in range(count) if n % 3 != 1})


def convolutions(count):
    nodes = []
    for n in range(count // 2):
        nodes += [node("Conv", [f"t{n}", f"w{n}"], [f"c{n}"], pads=[1] * 4)]
        nodes += [node("Relu", [f"c{n}"], [f"t{n + 1}"])]
    weights = {f"w{n}": noise(8, 8, 3, 3, seed=n) for n in range(count // 2)}
    return model(nodes, (1, 8, 16, 16), weights)


def wide(count):
    """Branches that are all alive at once."""
    nodes, branches = [], range(count // 2)
    for n in branches:
        nodes += [node("MatMul", ["t0", f"w{n}"], [f"p{n}"]), node("Relu", [f"p{n}"], [f"r{n}"])]
    nodes.append(node("Sum", [f"r{n}" for n in branches], ["y"]))
    return model(nodes, (32, 32), {f"w{n}": noise(32, 32, seed=n) for n in branches})


def weights(megabytes):
    """Ten dense layers, which widen."""
    width = int((megabytes * 1e6 / 4 / 10) ** 0.5) // 8 * 8
    nodes = [node("Gemm", [f"t{n}", f"w{n}"], [f"t{n + 1}"], transB=1) for n in range(10)]
    return model(nodes, (1, width), {f"w{n}": noise(width, width, seed=n) for n in range(10)})


KINDS = {kind.__name__: kind for kind in (elementwise, convolutions, wide, weights)}


def save(kind, size, path):
    onnx.save(KINDS[kind](size), path)


def build(kind, path):
    api.build(KINDS[kind](6 if kind != "weights" else 0.1), path.parent / "warm")
    start = time.process_time()
    api.build(path, path.parent / "project")
    return time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def measure(kind, size):
    """Seconds and peak bytes, in a fresh process."""
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(1, context, max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as folder, pool:
        pool.submit(save, kind, size, path := Path(folder, "model.onnx")).result()
        return pool.submit(build, kind, path).result()


def report(kind, size):
    (short, _), (long, peak) = measure(kind, size), measure(kind, 10 * size)
    unit = "MB" if kind == "weights" else "nodes"
    print(
        f"{kind}: {size} {unit} in {short:.2f} s, {10 * size} in {long:.2f} s "
        f"({long / short:.1f} times), peak {peak / 1e6:.0f} MB",
        flush=True,
    )
    return long <= MOST_TIME * short and (unit != "MB" or peak < MOST_MEMORY * 10 * size * 1e6)


if __name__ == "__main__":
    sizes = dict.fromkeys(KINDS, 900) | {"weights": 100}
    chosen = {sys.argv[1]: int(sys.argv[2])} if sys.argv[1:] else sizes
    results = [report(kind, size) for kind, size in chosen.items()]
    sys.exit(not all(results))
