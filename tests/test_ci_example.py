"""The example workflow's commands, run as a runner would."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.skipif(not shutil.which("make"), reason="there is no make")
def test_the_workflow_passes_and_then_finds_drift(tmp_path):
    workflow = (EXAMPLES / "ci" / "model.yml").read_text()
    settings = dict(re.findall(r"^  ([A-Z_]+): (.*?)(?: #.*)?$", workflow, re.MULTILINE))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    golden, _install, drift, *others = re.findall(r" run: (.*)", workflow)

    def run(command):
        environment = os.environ | settings | {"PATH": path}
        return subprocess.run(command, shell=True, cwd=tmp_path, env=environment).returncode

    (tmp_path / settings["MODEL"]).parent.mkdir()
    shutil.copy(EXAMPLES / "lenet5" / "lenet5.onnx", tmp_path / settings["MODEL"])
    for command in (drift.removesuffix("--check"), golden, drift, *others):
        assert run(command) == 0, command
    (tmp_path / settings["PROJECT"] / "src" / "kernels.cuh").write_text("")
    assert run(drift) == 1
