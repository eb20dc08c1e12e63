"""Where `nncc inspect` says that the time goes, and what it says has missed a fast kernel."""

import json
import re
from pathlib import Path

import pytest
from support import compile_to, graph_model, normal

from nncc.tools.inspect import inspect_project


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_each_launch_has_an_estimated_share_a_bound_and_a_precision_with_its_reason(cli):
    nodes = "wide = MatMul(x, a)  r = Relu(wide)  mixed = MatMul(r, b)  y = Relu(huge)"
    inputs = {"x": (1024, 256), "huge": (1 << 20,)}
    weights = {"a": normal(256, 512), "b": normal(512, 16)}
    model = graph_model(nodes, inputs, ["mixed", "y"], weights)
    options = {"precision": "fp16", "device": "orin-nano", "keep_fp32": ["mixed"]}
    plan = compile_to(Path("out"), model, **options)
    status, output, _ = cli("inspect", "out", "--json", "s.json", "--html", "s.html")
    assert status == 0 and "an estimate by the cost model for orin-nano" in output
    chart = re.search(r'id="estimate">(.*?)</div>', page := Path("s.html").read_text("utf-8"), re.S)
    assert chart[1].count("<a ") == len(plan.launches) and "because of --keep-fp32" in page
    shares = json.loads(Path("s.json").read_text())["shares"]
    assert sum(x["estimated_share"] for x in shares.values()) == pytest.approx(1)
    wide, mixed, relu = (
        next(shares[x.name] for x in plan.launches if node in x.nodes)
        for node in ('MatMul "wide"', 'MatMul "mixed"', 'Relu "y"')
    )
    assert (relu["bound"], relu["precision"]) == ("DRAM", "")
    assert wide["precision"] == "fp16" and "--precision" in wide["why"]
    assert mixed["precision"].startswith("fp32") and mixed["why"] == "of --keep-fp32"
    assert wide["estimated_share"] > mixed["estimated_share"]


@pytest.mark.parametrize(
    ("outputs", "last", "reason"),
    [
        (["y"], "y = MatMul(p, v)", None),
        (["y", "p"], "y = MatMul(p, v)", "attention did not fuse.*needs its scores or its softmax"),
        (["y"], "r = Sqrt(p)  y = MatMul(r, v)", "attention did not fuse.*more than a scale"),
    ],
)
def test_attention_that_did_not_fuse_is_pointed_out(cli, outputs, last, reason):
    inputs = {"q": (4, 256, 32), "k": (4, 32, 256), "v": (4, 256, 32)}
    model = graph_model(f"s = MatMul(q, k)  p = Softmax(s)  {last}", inputs, outputs)
    compile_to(Path("out"), model, precision="fp16", device="orin-nano")
    found = [x.reason for x in inspect_project(Path("out")).misses if "attention" in x.reason]
    assert [bool(re.match(reason, x)) for x in found] == [True] * bool(reason)
    assert all(x in cli("inspect", "out")[1] for x in found)


def test_a_product_that_no_tiled_kernel_takes_is_pointed_out():
    inputs, weights = {"x": (1, 32, 16, 32, 32)}, {"w": normal(32, 1, 3, 3, 3)}
    compile_to(Path("out"), graph_model("y = Conv<group = 32>(x, w)", inputs, (), weights))
    [miss] = inspect_project(Path("out")).misses
    assert "1 output channel in each group" in miss.reason and miss.estimated_share == 1
