"""Each fusion in the midst of a random graph, with fixed sizes and ranges, and in each precision.

A module of support/random_graphs takes part if it has FUSIONS. That maps each move to a test of a
plan, which says whether the fusion happened.
"""

import importlib
import pkgutil
from functools import cache

import numpy as np
import pytest
from support import assert_close, compiled, graph_model, onnxruntime_run, random_graphs
from support.random_graphs.draft import MOVES, Draft, grow, seeds

import nncc
from nncc.backends.session import Session
from nncc.project.files import write_project
from nncc.tools.verify import verify

FUSIONS = {
    move: happened
    for module in pkgutil.iter_modules(random_graphs.__path__, f"{random_graphs.__name__}.")
    for move, happened in getattr(importlib.import_module(module.name), "FUSIONS", {}).items()
}
SETTINGS = [  # the precision, the device, and whether the batch is a range
    ("fp16", "orin-nano", False),
    ("fp16", "thor", True),
    ("int8", "orin-nano", False),
    ("fp32", "orin-nano", True),
    ("fp16", "orin-nano", True),
    ("bf16", "h100", False),
    ("tf32", "thor", False),
]
each_fusion = pytest.mark.parametrize("move", FUSIONS, ids=lambda move: move.__name__)


@cache
def draw(move, seed):
    draft = Draft(seed)
    moves = [move, *draft.rng.choices(MOVES, k=draft.rng.randint(0, 3))]
    outputs = grow(draft, draft.rng.sample(moves, len(moves)))
    precision, device, ranged = SETTINGS[seed % len(SETTINGS)]
    options, declared = {"precision": precision, "device": device}, dict(draft.inputs)
    if ranged:
        declared["x"], options["dims"] = ("n", *draft.shapes["x"][1:]), {"n": "1..3"}
    return graph_model(draft.nodes, declared, outputs, draft.weights), draft.inputs, options


def check(move, seed, folder):
    model, inputs, options = draw(move, seed)
    if options["precision"] == "int8":  # whose rounding only nncc's own reference knows
        np.savez(data := folder / "data.npz", **inputs)
        nncc.build(model, folder / "p", calibrate=data, **options)
        verify(folder / "p", "cpu").raise_for_failure()
        return
    write_project(compiled(model, **options), folder)
    with Session(folder, "cpu", runs=1) as session:
        assert_close(session.run(inputs), onnxruntime_run(model, inputs), options["precision"])


@each_fusion
def test_the_first_graph_in_which_a_fusion_happens(move, tmp_path):
    def happens(seed):
        model, _, options = draw(move, seed)
        suits = (options["precision"] == "int8") == hasattr(move, "needs_int8")
        return suits and FUSIONS[move](compiled(model, **options).plan)

    seed = next(filter(happens, range(30)), None)
    assert seed is not None, "no graph reaches the fusion"
    check(move, seed, tmp_path)


@pytest.mark.slow
@each_fusion
@pytest.mark.parametrize("seed", seeds(4))
def test_a_fusion_in_a_random_graph(move, seed, tmp_path):
    check(move, seed, tmp_path)
