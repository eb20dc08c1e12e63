"""Seeded random graphs against onnxruntime. support/random_graphs says how to draw others."""

import random
from collections import Counter

import numpy as np
import pytest
from onnx import helper, numpy_helper
from support import (
    assert_close,
    compile_to,
    fuse_multiply_adds,
    graph_model,
    normal,
    onnxruntime_run,
)
from support.random_graphs import saved_work
from support.random_graphs.draft import MOVES, Draft, grow, seeds
from support.training_project import assert_descends, opened

import nncc
from benchmarks.models.quantised import with_qdq
from nncc.backends.session import Session
from nncc.compiler.onnx.loader.trained import trainable
from nncc.tools.verify import verify

SAMPLE = 24
RARE = {177}  # a convolution whose input is empty for most of a dimension's range
FEATURES = [Draft.attend, Draft.branch, Draft.recur, Draft.attend, Draft.measure, Draft.scan, None]


def draw(seed):
    """A model, its inputs and the options to build it with. Seeds take the features in turn."""
    draft, feature = Draft(seed), FEATURES[seed % len(FEATURES)]
    rng = draft.rng
    moves = rng.choices(MOVES, k=rng.randint(2, 6) if feature else rng.randint(4, 14))
    for move in [feature, rng.random() < 0.2 and rng.choice(FEATURES)]:
        moves.insert(rng.randint(0, len(moves)), move)
    outputs = grow(draft, filter(None, moves))
    # Forcing Winograd also keeps a small graph from becoming one launch.
    winograd = rng.choice(["f2", "f4", *["auto"] * (feature not in (Draft.attend, Draft.branch))])
    options = {"arch": [rng.choice(["sm_53", "sm_87", "sm_90"])], "winograd": winograd}
    declared = draft.inputs
    if seed % 2:  # the same graph with its sizes known only at run time
        declared = {"x": ("n", "c", "h", "w")}
        options["dims"] = {"n": "1..3", "c": "1..16", "h": "2..20", "w": "1..9"}
    return graph_model(draft.nodes, declared, outputs, draft.weights), draft.inputs, options


@pytest.mark.parametrize("seed", sorted({*seeds(SAMPLE), *RARE}))
def test_random_graph(seed, tmp_path, monkeypatch):
    model, inputs, options = draw(seed)
    wanted = onnxruntime_run(model, inputs)
    compile_to(tmp_path, model, **options)
    with Session(tmp_path, "cpu", runs=1) as session:
        assert_close(session.run(inputs), wanted)
    fuse_multiply_adds(monkeypatch)
    with Session(tmp_path, "cpu", runs=1) as session:
        assert_close(session.run(inputs), wanted)


@pytest.mark.parametrize("seed", seeds(SAMPLE // 3))
def test_random_graph_with_clusters_and_overlap(seed, tmp_path):
    """Tensors are read twice, and KV caches start empty. The cpu back end reports any race."""
    draft = Draft(seed)
    moves = [Draft.remember] * draft.rng.choice([0, 0, 1, 1, 2])
    moves += draft.rng.choices([*MOVES, Draft.reuse, Draft.attend], k=draft.rng.randint(0, 4))
    outputs = grow(draft, [*draft.rng.sample(moves, len(moves)), Draft.reuse])
    declared, names = draft.inputs | draft.caches, [*outputs, *draft.states]
    model = graph_model(draft.nodes, declared, names, draft.weights)
    dims = {shape[2]: f"0..{draft.rng.choice([63, 255])}" for shape in draft.caches.values()}
    device, precision = ["thor", "h100"][seed % 2], ["fp16", "fp32"][seed // 2 % 2]
    compile_to(tmp_path, model, device=device, precision=precision, states=draft.states, dims=dims)

    pasts = {name: np.zeros((a, b, 0, d), "f") for name, (a, b, _, d) in draft.caches.items()}
    with Session(tmp_path, "cpu", runs=1) as session:
        for run in range(3 if pasts else 1):
            inputs = {"x": normal(*draft.shapes["x"], seed=run)}
            wanted = onnxruntime_run(model, inputs | pasts)
            pasts = {past: wanted.pop(present) for present, past in draft.states.items()}
            assert_close(session.run(inputs), wanted, precision)


@pytest.mark.parametrize("seed", seeds(10))
def test_random_graph_with_work_to_save(seed, tmp_path):
    draft = Draft(seed)
    features = saved_work.MOVES
    moves = [features[seed % len(features)], *draft.rng.choices(MOVES, k=draft.rng.randint(1, 3))]
    outputs = grow(draft, draft.rng.sample(moves, len(moves)))
    model = graph_model(draft.nodes, draft.inputs, outputs, draft.weights)
    compile_to(tmp_path, model, arch=["sm_87"], winograd="f2")  # which keeps launches apart
    with Session(tmp_path, "cpu", runs=1) as session:
        assert_close(session.run(draft.inputs), onnxruntime_run(model, draft.inputs))


@pytest.mark.parametrize("seed", seeds(SAMPLE // 2))
def test_random_gradients(seed, tmp_path):
    """A weight scales the input, so that every node lies on a path from a weight."""
    model, inputs, options = draw(seed)
    model.graph.input[0].name, inputs = "given", {"given": inputs["x"]}
    model.graph.initializer.append(numpy_helper.from_array(np.ones((1, 1), "f"), "gain"))
    model.graph.node.insert(0, helper.make_node("Mul", ["given", "gain"], ["x"]))
    for node in model.graph.node:  # Its operand may be zero, where a root has no slope.
        node.op_type = "Tanh" if node.op_type == "Sqrt" else node.op_type
    for x in (x for x in model.graph.initializer if x.data_type == x.FLOAT):
        mild = np.maximum(numpy_helper.to_array(x), np.float32(-9))  # A mask swallows differences.
        x.CopyFrom(numpy_helper.from_array(np.asarray(mild), x.name))
    outputs = onnxruntime_run(model, inputs)
    targets = {y: normal(*x.shape) for y, x in outputs.items() if x.dtype == np.float32}
    options |= {"train": ["gain", *["*"] * bool(trainable(model.graph))]}
    options |= {"criteria": dict.fromkeys(targets, "mse")}
    plan = nncc.build(model, tmp_path / "p", **options).plan
    verify(tmp_path / "p", "cpu").raise_for_failure()
    with opened(tmp_path / "p", plan) as net:
        net.call("backward", inputs | {f"{y}.target": t for y, t in targets.items()})
        assert_descends(model, inputs, targets, net.read("masters"), net.read("gradients"))


@pytest.mark.parametrize("seed", seeds(SAMPLE // 3, 8))
def test_random_quantised_graphs(seed, tmp_path):
    """In turn quantised by hand, in any signs and with floats between, and by calibration."""
    model, inputs, options = draw(seed)
    if seed % 2:
        np.savez(data := tmp_path / "data.npz", **inputs)
        options |= {"precision": "int8", "calibrate": data}
    else:
        model = with_qdq(model, *random.Random(seed).choices([np.int8, np.uint8], k=2))
    nncc.build(model, tmp_path / "p", **options)
    verify(tmp_path / "p", "cpu").raise_for_failure()


def test_the_sample_reaches_the_kernels_that_swallow_values(tmp_path):
    missing = Counter(["attention", "winograd_input", "winograd_output", "rnn"] * 2)
    for seed in range(SAMPLE):
        if missing:
            model, _, options = draw(seed)
            plan = compile_to(tmp_path / str(seed), model, **options)
            missing -= Counter({launch.kind for launch in plan.launches})
    assert not missing
