"""Scatters of many updates, which are sorted by slot and then combined by a formula."""

import numpy as np
import pytest
from support import assert_matches_onnxruntime, compile_and_run, compiled, graph_model, normal

import nncc
from nncc.backends.session import Session
from nncc.compiler.onnx.operators import scatters
from nncc.project.files import write_project
from nncc.tools.verify import verify

UFUNCS = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}


def lift_splat(cameras, depths, pixels, channels, side):
    """Features, weighed by depth, are summed into a grid. Both have their channels first."""
    text = """odds = Softmax<axis = 1>(depth)  weights = Unsqueeze(odds, last)
        moved = Transpose<perm = [0, 2, 1]>(features)  each = Unsqueeze(moved, one)
        lifted = Mul(weights, each)  points = Reshape(lifted, rows)  all = Expand(cells, width)
        sums = ScatterElements<reduction = "add">(canvas, all, points)
        planes = Transpose(sums)  y = Reshape(planes, grid)"""
    cells = np.random.default_rng(0).integers(side**2, size=(cameras * depths * pixels, 1))
    inputs = {"depth": normal(cameras, depths, pixels), "cells": cells}
    inputs["features"] = normal(cameras, channels, pixels)
    weights = {"last": [3], "one": [1], "rows": [-1, channels], "width": [1, channels]}
    weights |= {"canvas": np.zeros((side**2, channels), "f"), "grid": [1, channels, side, side]}
    return graph_model(text, inputs, (), weights), inputs


def test_the_points_of_a_splat_are_never_stored():
    plan = compiled(lift_splat(6, 41, 704, 64, 128)[0], device="orin-nano").plan
    assert sum(launch.bytes for launch in plan.launches) < 25e6  # the points alone take 44e6
    assert len(plan.launches) <= 11


def test_a_splat():
    assert_matches_onnxruntime(*lift_splat(2, 9, 70, 64, 10), device="orin-nano")


def scattered(folder, reduction, slots, cases, width=3):
    """Runs integer updates at each case's indices, and compares with NumPy exactly."""
    inputs = {"x": (np.int32, (slots, width)), "at": (np.int64, ("n", 1))}
    inputs["updates"] = np.int32, ("n", width)
    model = graph_model(f'y = ScatterND<reduction = "{reduction}">(x, at, updates)', inputs)
    write_project(compiled(model, dims={"n": f"0..{max(map(len, cases))}"}), folder)
    random = np.random.default_rng(0)
    with Session(folder, "cpu", runs=1) as session:
        for at in cases:
            x, updates = (random.integers(-99, 99, (n, width), np.int32) for n in (slots, len(at)))
            got = session.run({"x": x, "at": at[:, None], "updates": updates})["y"]
            if reduction == "none":
                x[at] = updates
            else:
                UFUNCS[reduction].at(x, at, updates)
            np.testing.assert_array_equal(got, x)


def indices(slots, count):
    """Spread ones, ones that all land in the last slot, and few enough to leave blocks idle."""
    spread = np.random.default_rng(1).integers(-slots, slots, count)
    return [spread, np.full(count, slots - 1), spread[:0], spread[:513]]


@pytest.mark.parametrize(("reduction", "slots"), [("none", 5000), ("add", 1024), ("max", 200)])
def test_any_number_of_updates_at_any_slots(reduction, slots, tmp_path):
    scattered(tmp_path, reduction, slots, indices(slots, 1500))


def test_a_block_of_the_sort_takes_several_large_tiles(tmp_path, monkeypatch):
    monkeypatch.setattr(scatters, "RADIX_BLOCKS", 5)
    scattered(tmp_path, "none", 1000, indices(1000, 33_000)[:1], width=1)


def test_constant_indices_are_sorted_by_the_build():
    at = np.random.default_rng(0).integers(300, size=(2000, 1))
    inputs = {"x": normal(300, 8), "updates": normal(2000, 8)}
    model = graph_model('y = ScatterND<reduction = "add">(x, at, updates)', inputs, (), {"at": at})
    assert len(compiled(model).plan.launches) == 1
    assert_matches_onnxruntime(model, inputs)


def test_a_few_updates_are_not_sorted():
    inputs = {"x": (50, 8), "at": (np.int64, (20, 1)), "updates": (20, 8)}
    model = graph_model('y = ScatterND<reduction = "max">(x, at, updates)', inputs)
    assert "custom" not in [launch.kind for launch in compiled(model).plan.launches]


@pytest.mark.parametrize("fill", [0, 1e4])
def test_a_long_segment_of_floats_is_summed_in_order(fill):
    x, updates = np.full((3, 8), fill, "f"), normal(900, 8)
    at = np.random.default_rng(0).integers(3, size=(900, 1)) ** 2 // 2  # which leaves one empty
    text = 'scaled = Neg(updates)  y = ScatterND<reduction = "add">(x, at, scaled)'
    model = graph_model(text, {"updates": updates}, (), {"at": at, "x": x})
    np.subtract.at(x, at[:, 0], updates)
    got = compile_and_run(model, {"updates": updates})["y"]
    np.testing.assert_array_equal(got, x)


def test_the_gradient_of_a_gather_drops_what_it_read_of_padding(tmp_path):
    at = np.random.default_rng(0).integers(60, size=1100)
    text = "padded = Pad(table, pads)  y = Gather(padded, at)"
    model = graph_model(text, {"at": at}, (), {"table": normal(40, 4), "pads": [9, 0, 11, 0]})
    np.savez(data := tmp_path / "at.npz", at=at)
    nncc.build(model, tmp_path / "p", train=["table"], criteria={"y": "mse"}, golden=[data])
    assert "place_digits<" in (tmp_path / "p/src/kernels.cuh").read_text()
    verify(tmp_path / "p", "cpu").raise_for_failure()
