import os

import pytest

# Workers already fill the cores, where the idle threads of BLAS and PyTorch would only spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")

pytest.register_assert_rewrite("support")
pytest_plugins = ["pytester", "support.skips"]


def pytest_addoption(parser):
    explanation = "run the cpu back end with multiply-adds fused, as nvcc fuses them"
    parser.addoption("--fused", action="store_true", help=explanation)


@pytest.hookimpl(tryfirst=True)  # before any other reason to skip
def pytest_runtest_setup(item):
    from nncc.backends.toolchain import gpu_capability

    if item.get_closest_marker("gpu") and not gpu_capability():
        pytest.skip("there is no NVIDIA GPU")


@pytest.fixture
def fused(monkeypatch):
    """The cpu back end fuses multiply-adds, as nvcc does."""
    from support import fuse_multiply_adds

    fuse_multiply_adds(monkeypatch)


@pytest.fixture
def unchained(monkeypatch):
    """No 1x1 layer joins the GEMM or the convolution before it, whose result is then stored."""
    monkeypatch.setattr("nncc.compiler.kernels.chain.pattern.MOST_WEIGHTS", 0)


@pytest.fixture(autouse=True)
def _fused_on_request(request):
    from support import needs_nvcc

    # A project's Makefile names CXX to nvcc, which takes no flags there.
    if request.config.getoption("fused") and needs_nvcc.mark not in request.node.iter_markers():
        request.getfixturevalue("fused")


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process, and returns its exit status, stdout and stderr."""
    from nncc.cli import main

    def run(*arguments: object) -> tuple[int, str, str]:
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return stop.value.code, *capsys.readouterr()

    return run
