"""`nncc inspect`, and its page as a browser lays it out."""

import html
import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import graph_model, models_folder, normal, real_model

import nncc
from benchmarks.models.decoders import llama, merged
from nncc.tools.bench import bench
from nncc.tools.inspect import inspect_model, inspect_project
from nncc.tools.verify import verify

LENET = Path(__file__).parents[2] / "examples" / "lenet5" / "lenet5.onnx"
needs_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="there is no chromium")
MEASURE = """<script>
const all = selector => [...document.querySelectorAll(selector)];
document.body.dataset.found = JSON.stringify({
  rows: all("#launches tr[id]").length,
  boxes: all(".arena a").map(box => box.getBoundingClientRect()),
  charts: all(".bars").map(chart => [chart.id, chart.children.length]),
  unlinked: all("a").filter(link => !document.querySelector(link.getAttribute("href"))).length,
  overflow: document.documentElement.scrollWidth > innerWidth,
  text: document.body.innerText,
});
</script>"""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(*arguments, file="model.onnx"):
    onnx.save(graph_model(*arguments), file)
    return Path(file)


def rendered(page):
    """What Chromium makes of a page. The copy lifts the page's ban on scripts, to measure it."""
    text = Path(page).read_text("utf-8").replace("default-src 'none';", "")
    (copy := Path("measured.html").resolve()).write_text(text + MEASURE, "utf-8")
    flags = "--headless --no-sandbox --disable-background-networking --window-size=1280,900"
    command = ["chromium", *flags.split(), "--user-data-dir=profile", "--dump-dom", copy.as_uri()]
    document = subprocess.run(command, capture_output=True, timeout=120, check=True).stdout.decode()
    return json.loads(html.unescape(re.search('data-found="(.*?)"', document)[1]))


def test_shapes_are_symbolic_and_the_command_builds(cli):
    nodes = "c = Conv<strides = [2]>(x, w)  y = Relu(c)"
    path = saved(nodes, {"x": (None, 2, "it's long")}, (), {"w": normal(4, 2, 3)}, file="a $b.onnx")
    status, output, _ = cli("inspect", path, "--json", "s.json", "--html", "s.html")
    summary = json.loads(Path("s.json").read_text())
    batch, length = summary["dimensions"]
    assert status == 0 and list(summary["dimensions"].values()) == ["x[0]", "it's long"]
    assert summary["outputs"][0]["shape"][:2] == [batch, 4]
    assert eval(summary["outputs"][0]["shape"][2], {length: 11}) == 5
    assert [tensor["name"] for tensor in summary["tensors"]] == ["c", "y"]
    [constraint] = summary["constraints"]
    for text in (output, html.unescape(Path("s.html").read_text("utf-8"))):
        assert constraint["condition"] in text and summary["command"] in text
    assert cli(*shlex.split(summary["command"])[1:])[0] == 0


def test_the_command_fits_what_the_model_needs():
    fixed = saved("y = MatMul(x, w)", {"x": (1, "n")}, (), {"w": normal(300, 2)})
    assert inspect_model(fixed).command.endswith("--dim n=300")
    long = saved("y = MaxPool<kernel_shape = [400]>(x)", {"x": (1, 1, "n")})
    assert inspect_model(long).command.endswith("--dim n=400..48000")
    text = "p = MaxPool<kernel_shape = [8], strides = [8]>(x)  u = Tile(p, k)  y = Add(u, x)"
    pyramid = saved(text, {"x": ("n", 1, "w")}, (), {"k": np.int64([1, 1, 8])})
    assert inspect_model(pyramid).command.endswith("--dim n=1..8 --dim w=8..640/8")
    cell = saved("y = Relu(x)  hOut = Add(h_in, x)", {"x": (2,), "h_in": (2,)}, ["y", "hOut"])
    assert inspect_model(cell).command.endswith("--state hOut=h_in")
    volume = saved("y = Relu(x)", {"x": ("n", 4, "d", "h", "w")})
    assert inspect_model(volume).problem is None


def test_a_model_that_does_not_lower_is_still_described(cli):
    path = saved("a = Relu(x)  b = my.Thing(a)  y = Relu(b)", {"x": ("n", 3)})
    status, output, _ = cli("inspect", path, "--html", "s.html")
    assert status == 0 and re.search(r"my.Thing +1 +UNSUPPORTED", output)
    assert re.search(r"Relu +2 *\n", output) and "[n, 3]" in output and "--plugin" in output
    assert "unsupported operator: my.Thing" in Path("s.html").read_text("utf-8")
    path = saved("y = Reshape(x, to)", {"x": (6,), "to": (np.int64, (2,))})
    assert inspect_model(path).command.endswith("--const to=VALUE")
    path = saved(
        "s = Shape(x)  f = Cast<to = 1>(s)  r = Sqrt(f)  y = Resize(x, , r)", {"x": ("n", 3)}
    )
    assert inspect_model(path).command.endswith("--dim n=1")


def test_an_input_without_a_shape_asks_for_one():
    model = graph_model("y = Relu(x)", {"x": (2,)})
    model.graph.input[0].type.tensor_type.ClearField("shape")
    onnx.save(model, "model.onnx")
    summary = inspect_model(Path("model.onnx"))
    assert summary.inputs[0].shape is None and summary.command.endswith("--shape x=SHAPE")


def test_what_is_neither_model_nor_project_is_refused(cli):
    assert cli("inspect", ".")[0] == cli("inspect", "absent.onnx")[0] == 2


def test_a_project_shows_its_launches_and_exact_sizes(cli):
    plan = nncc.build(LENET, "out").plan
    status, output, _ = cli("inspect", "out", "--json", "s.json")
    assert status == 0 and f"{plan.weights_bytes:,} bytes of weights" in output
    for launch in plan.launches:
        assert f"{launch.operations:,}" in output and launch.kind in output
    manifest = json.loads(Path("out/manifest.json").read_text())
    assert json.loads(Path("s.json").read_text()).items() >= manifest.items()


def test_stale_and_damaged_results_are_ignored():
    def build(seed, nodes="y = MatMul(x, w)"):
        nncc.build(graph_model(nodes, {"x": (2, 3)}, (), {"w": normal(3, 3, seed=seed)}), "out")
        return inspect_project(Path("out")).verify

    assert build(0) is None
    verify("out", "cpu")
    assert build(0)["passed"]
    assert build(1) is None  # the same code, with other weights
    assert build(1, "t = MatMul(x, w)  y = Relu(t)") is None
    os.utime("out/build/verify.json")
    assert inspect_project(Path("out")).verify is None
    Path("out/build/verify.json").write_text("[")
    assert inspect_project(Path("out")).verify is None


def test_names_cannot_become_markup(cli):
    name = '"><img src=x>'
    path = saved([onnx.helper.make_node("Relu", [name], ["y"], name)], {name: (name, 2)})
    nncc.build(path, "out")
    for subject in (path, "out"):
        assert cli("inspect", subject, "--html", "s.html")[0] == 0
        page = Path("s.html").read_text("utf-8")
        assert "&lt;img" in page and not re.search("<img|<script|<link|url\\(|https?:", page)


@needs_chromium
def test_the_page_shows_errors_and_times(cli):
    count = len(nncc.build(LENET, "out").plan.launches)
    verify("out", "cpu", tolerance=0)
    bench("out", runs=1, backend="cpu")
    assert cli("inspect", "out", "--html", "s.html")[0] == 0
    page = rendered("s.html")
    assert page["charts"] == [[name, count] for name in ("operations", "bytes", "error", "time")]
    assert page["rows"] == count and not page["unlinked"] and not page["overflow"]
    assert all(word in page["text"] for word in ("failed", "wrong", "µs", "AveragePool"))


@needs_chromium
@pytest.mark.slow
def test_the_page_holds_hundreds_of_launches(cli):
    layers = (f"p{n} = MatMul(t{n}, w)  t{n + 1} = Relu(p{n})" for n in range(200))
    weights = {"w": np.eye(8, dtype=np.float32)}
    model = graph_model("  ".join(layers), {"t0": (4, 8)}, (), weights)
    plan = nncc.build(model, "out", winograd="f2").plan  # which keeps small layers apart
    cli("inspect", "out", "--html", "s.html")
    page = rendered("s.html")
    assert page["rows"] == len(plan.launches) >= 200 and not page["overflow"]
    assert len(page["boxes"]) == sum(buffer.space == "arena" for buffer in plan.buffers)
    for number, a in enumerate(page["boxes"]):
        assert min(a["width"], a["height"]) >= 1
        for b in page["boxes"][:number]:  # buffers that live together never share memory
            across = min(a["right"], b["right"]) - max(a["left"], b["left"])
            assert min(across, min(a["bottom"], b["bottom"]) - max(a["top"], b["top"])) < 0.5


@pytest.mark.parametrize("names", [["silero_vad"], pytest.param(None, marks=pytest.mark.slow)])
def test_the_command_builds_and_verifies_real_models(cli, names):
    for name in names or json.loads((models_folder() / "manifest.json").read_text()):
        summary = inspect_model(real_model(name)[0])
        assert cli(*shlex.split(summary.command)[1:])[0] == 0, summary.command
        assert cli("verify", summary.name, "--backend", "cpu")[0] == 0, summary.command
        assert sum(path.stat().st_size for path in Path(summary.name).glob("golden/*")) < 32e6


@pytest.mark.parametrize("make", [llama, merged])
def test_a_decoder_gets_its_caches(cli, make):
    onnx.save(make(), "decoder.onnx")
    command = inspect_model(Path("decoder.onnx")).command
    assert "--state 'present.*=past.*'" in command
    sizes = ("seq=1..64 ", "total=past+seq") if make is llama else ("seq=1 ", "cached=0..1")
    assert all(size in command for size in sizes)
    assert cli(*shlex.split(command)[1:])[0] == 0, command
    assert cli("verify", "decoder", "--backend", "cpu")[0] == 0


def test_a_size_with_no_bound_gets_a_capacity(cli):
    nodes = """n = ReduceSum<keepdims = 0>(x)  r = Range(zero, n, one)
        y = RandomNormalLike<dtype = 1>(r)"""
    onnx.save(
        graph_model(nodes, {"x": (np.int64, ["n"])}, initializers={"zero": 0, "one": 1}), "m.onnx"
    )
    command = inspect_model(Path("m.onnx")).command
    assert "--capacity r=" in command and "--state" not in command
    assert cli(*shlex.split(command)[1:])[0] == 0, command


def test_a_cache_ends_where_the_table_of_positions_does():
    nodes = """n = Shape<start = 1, end = 2>(past)  m = Add(n, one)  at = Slice(table, n, m)
        y = Add(x, at)  present = Concat<axis = 1>(past, y)"""
    inputs, weights = {"x": (1, 1, 8), "past": (1, "rows", 8)}, {"table": normal(40, 8), "one": [1]}
    onnx.save(graph_model(nodes, inputs, ["y", "present"], weights), "m.onnx")
    assert "--dim rows=0..39 " in inspect_model(Path("m.onnx")).command


def test_a_hybrid_from_onnxruntime_genai_gets_its_state_and_the_width_of_its_heads():
    nodes = """h = Gather(words, input_ids)
        logits, "present.1.key", "present.1.value" = com.microsoft.GroupQueryAttention
            <num_heads = 2, kv_num_heads = 2>(h, h, h, "past_key_values.1.key",
            "past_key_values.1.value", last, total)
        "present.0.conv" = Neg("past.0.conv")  "present.2.conv" = Neg("past.2.conv")"""
    lengths = """count = ReduceSum<keepdims = 0>(mask, one)  less = Sub(count, one)
        last = Cast<to = 6>(less)  shape = Shape(mask)  size = Gather(shape, index)
        total = Cast<to = 6>(size)\n"""
    inputs = {"input_ids": (np.int64, ["batch", "seq"]), "mask": (np.int64, ["batch", "total_"])}
    cache = ["batch", 2, "past_length", "kv_cache_dim"]
    inputs |= {f"past_key_values.1.{x}": cache for x in ("key", "value")}
    inputs["past.0.conv"] = inputs["past.2.conv"] = ["batch", 8, 3]
    outputs = ["logits", "present.1.key", "present.1.value", "present.0.conv", "present.2.conv"]
    given = {"words": normal(10, 48), "one": [1], "index": 1}
    onnx.save(graph_model(lengths + nodes, inputs, outputs, given), "m.onnx")
    words = shlex.split(inspect_model(Path("m.onnx")).command)
    assert {"kv_cache_dim=24", "past_length=0..511", "total_=past_length+seq"} <= {*words}
    assert {"present.*.key=past_key_values.*.key", "present.*.conv=past.*.conv"} <= {*words}


def test_caches_from_dynamo_are_paired_by_their_concatenations(cli):
    nodes = """x = Gather(words, input_ids)  at = Gather(words, cache_position)  h = Add(x, at)
        cat = Concat<axis = 1>(past_key_values_key_0, h)  t = Transpose<perm = [0, 2, 1]>(cat)
        cat_1 = Concat<axis = 1>(past_key_values_value_0, x)
        scores = MatMul(h, t)  linear = MatMul(scores, cat_1)"""
    inputs = {"input_ids": (np.int64, ["s0", "s1"]), "cache_position": (np.int64, ["s1"])}
    inputs["past_key_values_key_0"] = ["s0", "s2", 8]
    inputs["past_key_values_value_0"] = ["s0", "s3", 8]
    onnx.save(
        graph_model(nodes, inputs, ["linear", "cat", "cat_1"], {"words": normal(600, 8)}), "m.onnx"
    )
    command = inspect_model(Path("m.onnx")).command
    assert {"cat=past_key_values_key_0", "s0=1", "s1=1..64", "s2=0..511", "s3=s2"} <= {
        *command.split()
    }
    assert cli(*shlex.split(command)[1:])[0] == 0, command
