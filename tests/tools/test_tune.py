import json
from dataclasses import replace

import onnx
import pytest
from support import (
    assert_close,
    compiled,
    graph_model,
    needs_gpu,
    needs_nvcc,
    normal,
    offered,
    onnxruntime_run,
    write_tuning,
)

import nncc
from nncc.backends import toolchain
from nncc.backends.session import Session
from nncc.base.options import parse_options
from nncc.compiler.kernels.common.tuning import Tuning, read_tuning
from nncc.plan.manifest import read_manifest
from nncc.tools import tune
from nncc.tools.bench import Benchmark, Hardware, LaunchTiming, Timing

SHAPE = (1, 16, 48, 48)  # too much work for one launch


def network(seed=0):
    weights = {"a": normal(32, 16, 3, 3, seed=seed) / 12, "b": normal(64, 32, 1, 1, seed=seed) / 6}
    nodes = "t = Conv<pads = [1, 1, 1, 1]>(x, a)  u = Relu(t)  y = Conv(u, b)"
    return graph_model(nodes, {"x": SHAPE}, initializers=weights)


def timer_of(cost, whole=lambda plan, total: total):
    """A timer for a made-up GPU, on which a launch takes `cost(launch)`."""

    def timer(directory, runs, backend):
        plan = read_manifest(directory)
        launches = {launch.name: LaunchTiming(cost(launch), None) for launch in plan.launches}
        total = whole(plan, sum(timing.median_us for timing in launches.values()))
        run = Timing(total, total, runs)
        return Benchmark(plan.name, "0", Hardware("Made-up", 0, 0), {}, run, run, launches, run)

    return timer


def files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory): path.read_bytes() for path in paths}


@pytest.fixture
def model(tmp_path):
    onnx.save(network(), tmp_path / "net.onnx")
    return tmp_path / "net.onnx"


@pytest.fixture
def pinned():
    """Not the likeliest: F2 for the first layer, and every second-best tile."""
    [methods] = offered(network(), "method")
    return [x for x in methods if x.configuration.method == "f2"] + [
        x[1] for x in offered(network())
    ]


def winograd_wins(launch):
    return 1 if launch.kind.startswith("winograd") else 10


def test_each_key_gets_its_own_fastest_configuration(model, tmp_path, monkeypatch):
    monkeypatch.setitem(tune.CANDIDATES, "tile", 2)
    [methods] = offered(network(), "method")
    [method] = (x for x in methods if x.configuration.method == "f4")
    f4 = compiled(network(), [method]).program
    product, last = (launch.choices[-1] for launch in f4.launches[1::2])
    product = replace(product, configuration=f4.rankings[product.key][1])
    fast = {x.kind: x.tile for x in compiled(network(), [method, product, last]).plan.launches}

    def cost(launch):
        slowness = 2 if "F(2x2" in launch.reason else 1
        return (
            winograd_wins(launch)
            * slowness
            * (0.9 if launch.tile and fast[launch.kind] == launch.tile else 1)
        )

    file, seen = tmp_path / "tuning.json", []
    result = tune.tune(
        model, file, parse_options(model), "cpu", timer_of(cost), lambda *step: seen.append(step)
    )
    assert read_tuning(file) == result.tuning == Tuning().adding([method, product, last])
    assert result.after_us == pytest.approx(11.9) and result.before_us > 15
    assert seen[-1] == ("tiles", 2, 3) and json.loads(file.read_text())["device"] == "Made-up"


def test_what_slows_the_whole_model_is_left_out(model, tmp_path, monkeypatch):
    monkeypatch.setitem(tune.CANDIDATES, "tile", 0)
    file, earlier = (
        tmp_path / "tuning.json",
        Tuning((({"about": "tile", "m": 7}, {"m": 16}),)),
    )
    file.write_bytes(earlier.to_file("Made-up"))
    timer = timer_of(winograd_wins, whole=lambda plan, total: len(plan.launches))
    result = tune.tune(model, file, parse_options(model, tuning=file), "cpu", timer)
    assert read_tuning(file) == earlier and result.before_us == result.after_us == 2


def test_a_candidate_that_changes_the_outputs_is_passed_over(model, tmp_path, monkeypatch, caplog):
    class Faulty(Session):
        def run(self, inputs):
            wrong = any("F(4x4" in launch.reason for launch in self.plan.launches)
            return {name: array + wrong for name, array in super().run(inputs).items()}

    monkeypatch.setitem(tune.CANDIDATES, "tile", 0)
    monkeypatch.setattr(tune, "Session", Faulty)
    timer = timer_of(lambda launch: winograd_wins(launch) / (1 + ("F(4x4" in launch.reason)))
    result = tune.tune(model, tmp_path / "tuning.json", parse_options(model), "cpu", timer)
    assert [chosen for _, chosen in result.tuning.entries] == [{"method": "f2"}]
    assert '"y" changed' in caplog.text


def test_layers_that_share_a_launch_share_its_time():
    weights = {"a": normal(64, 256, 1, 1), "b": normal(48, 256, 1, 1)}
    model = graph_model("y = Conv(x, a)  z = Conv(x, b)", {"x": (1, 256, 16, 16)}, "yz", weights)
    run = Timing(6, 6, 1)
    times = Benchmark("", "0", Hardware("", 0, 0), {}, run, run, {"y": LaunchTiming(6, None)}, run)
    assert list(tune.Trial(Tuning(), compiled(model).program, times).costs.values()) == [3, 3]


def test_a_build_follows_the_file_and_can_be_repeated(model, pinned, tmp_path, cli):
    file, first, second = tmp_path / "tuning.json", tmp_path / "first", tmp_path / "second"
    write_tuning(file, pinned)
    for project in (first, second):
        assert cli("build", model, "-o", project, "--tuning", file)[0] == 0
    assert files(first) == files(second)
    _, product, _, last = read_manifest(first).launches
    assert "measured by nncc tune" in product.reason
    tuned, untuned = (compiled(network(), x).plan.launches for x in (pinned, pinned[:1]))
    assert (product.tile, last.tile) == (tuned[1].tile, tuned[3].tile)
    assert product.tile != untuned[1].tile and last.tile != untuned[3].tile
    assert cli("build", model, "-o", first, "--tuning", file, "--check")[0] == 0
    assert cli("build", model, "-o", first, "--check")[0] == 1

    file.unlink()  # the project has its own copy
    onnx.save(network(seed=1), tmp_path / "new.onnx")
    status, _, err = cli("weights", tmp_path / "new.onnx", "--for", first, "-o", tmp_path / "w.bin")
    assert status == 0, err
    (tmp_path / "w.bin").replace(first / "weights.bin")
    inputs = {"x": normal(*SHAPE)}
    with Session(first, "cpu", runs=1) as session:
        assert_close(session.run(inputs), onnxruntime_run(network(seed=1), inputs))


def test_configurations_that_the_target_cannot_run_are_ignored(tmp_path):
    weights = {"w": normal(2048, 64)}
    model = graph_model("y = MatMul(x, w)", {"x": (16, 2048)}, initializers=weights)
    [choices] = offered(model, arch=["sm_90"])
    clustered = next(choice for choice in choices if choice.configuration.split_k > 1)
    assert compiled(model, [clustered], arch=["sm_90"]).plan.launches[0].cluster[0] > 1
    untuned = compiled(model, arch=["sm_87"])
    assert clustered.key in untuned.program.rankings
    for chosen in (clustered.configuration.data, {"m": "nonsense"}, {"unknown": 3}, {}):
        tuning = Tuning(((clustered.key.data, chosen),))
        (tmp_path / "tuning.json").write_bytes(tuning.to_file("Made-up"))
        tuned = compiled(model, arch=["sm_87"], tuning=tmp_path / "tuning.json")
        assert tuned.sources == untuned.sources


def test_products_of_one_size_that_fetch_differently_are_different_keys():
    weights = {"a": normal(64, 32, 3, 3), "b": normal(64, 288, 1, 1)}
    text = "y = Conv<pads = [1, 1, 1, 1]>(x, a)  z = Conv(wide, b)"
    model = graph_model(text, {"x": (1, 32, 40, 40), "wide": (1, 288, 40, 40)}, "yz", weights)
    a, b = (choices[0].key for choices in offered(model, winograd="off"))
    assert (a.m, a.n, a.k_vectors) == (b.m, b.n, b.k_vectors) and a != b


def test_a_file_from_a_windows_editor_is_read(pinned, tmp_path):
    file = write_tuning(tmp_path / "tuning.json", pinned)
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert read_tuning(file) == Tuning().adding(pinned)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read"),
        (b"", "cannot read the tuning file"),
        (b"\xff\x00\x80", "cannot read the tuning file"),
        (b"[1]", "is not a tuning file"),
        (b'{"format_version": 1, "choices": []}', "is not a tuning file"),
        (b'{"format_version": 2, "choices": [{"question": {}}]}', "is not a tuning file"),
        (b'{"format_version": 99, "choices": {}}', "upgrade nncc"),
    ],
)
def test_a_bad_file_is_explained(model, tmp_path, cli, content, message):
    file = tmp_path / "tuning.json"
    if content is not None:
        file.write_bytes(content)
    for command in ("build", "tune"):
        status, _, err = cli(command, model, "-o", tmp_path / "out", "--tuning", file)
        assert status == 2 and message in err and str(file) in err
        assert not (tmp_path / "out").exists()


def test_without_a_gpu_the_status_is_3(model, tmp_path, cli, monkeypatch):
    monkeypatch.setattr(toolchain, "gpu_capability", lambda: None)
    status, out, err = cli("tune", model, "-o", tmp_path / "tuning.json", "--arch", "sm_87")
    assert (status, out) == (3, "") and err.startswith("error: there is no NVIDIA GPU\n  hint: ")
    assert not (tmp_path / "tuning.json").exists()
    assert cli("tune", model, "-o", tmp_path / "missing" / "tuning.json")[0] == 2


def test_the_command_takes_the_options_of_build(model, tmp_path, cli, monkeypatch):
    real, timer = tune.tune, timer_of(winograd_wins)
    monkeypatch.setitem(tune.CANDIDATES, "tile", 1)
    monkeypatch.setattr(tune, "tune", lambda *given, progress: real(*given, "cpu", timer))
    file = tmp_path / "tuning.json"
    status, out, _ = cli("tune", model, "-o", file, "--winograd", "off", "--output", "u")
    assert status == 0 and "a run takes 10.0 us on Made-up" in out
    assert [question["about"] for question, _ in read_tuning(file).entries] == ["tile"]


@needs_gpu
@needs_nvcc
def test_tuning_on_the_gpu(model, tmp_path, cli):
    file, arch = tmp_path / "tuning.json", f"sm_{toolchain.gpu_capability()}"
    status, _, err = cli("tune", model, "-o", file, "--arch", arch)
    assert status == 0 and "warning" not in err
    nncc.build(model, tmp_path / "net", arch=[arch], tuning=file)
    assert cli("verify", tmp_path / "net", "--backend", "cuda")[0] == 0
