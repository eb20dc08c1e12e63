"""What nvcc makes of the kernels: the things that no run on a CPU can show."""

import re
import subprocess
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from support import compile_to, graph_model, needs_nvcc, normal

from benchmarks.models.layers import attention_model, two_convolutions
from nncc.backends.toolchain import find_nvcc

pytestmark = needs_nvcc
PARAMETERS = 0x210  # where a kernel's parameters start in its constant bank, on sm_90


def assorted():
    """A first layer, pooling, a depthwise layer, a recurrence, a sort and a normalisation."""
    return graph_model(
        "a = Conv<strides = [2, 2]>(x, w1) p = MaxPool<kernel_shape = [3, 3]>(a) "
        "d = Conv<group = 32>(p, w2) e = Conv(d, w3) r = Reshape(e, steps) "
        "h = GRU<hidden_size = 16>(r, w, u) n = LayerNormalization(h, gain) y, i = TopK(n, k)",
        {"x": (1, 3, 64, 64)},
        initializers={
            "w1": normal(32, 3, 3, 3),
            "w2": normal(32, 1, 3, 3),
            "w3": normal(8, 32, 1, 1),
        }
        | {"steps": [-1, 1, 8], "w": normal(1, 48, 8), "u": normal(1, 48, 16)}
        | {"gain": normal(16), "k": np.array([3])},
    )


def few_filters():
    return graph_model("y = Conv(x, w)", {"x": (1, 16, 200, 200)}, (), {"w": normal(3, 16, 9, 9)})


def policy():
    initializers = {"w1": normal(48, 512), "w2": normal(512, 256), "w3": normal(256, 12)}
    text = "a = Gemm(x, w1) b = Elu(a) c = Gemm(b, w2) d = Elu(c) y = Gemm(d, w3)"
    return graph_model(text, {"x": (1, 48)}, (), initializers)


CASES = {
    "convolutions": (lambda: two_convolutions((1, 32, 14, 14), 256, 256), "fp16", "auto"),
    "large tiles": (lambda: two_convolutions((32, 8, 28, 28), 128, 256), "fp16", "off"),
    "winograd": (lambda: two_convolutions((8, 8, 56, 56), 64, 64), "fp32", "f4"),
    "attention": (lambda: attention_model(197, 64), "fp16", "auto"),
    "assorted": (assorted, "fp16", "auto"),
    "few filters": (few_filters, "fp32", "auto"),
    "one launch": (policy, "fp32", "auto"),
}


def disassemble(folder, arch):
    """Each kernel's instructions, after checking that nvcc neither warned nor spilled."""
    nvcc = Path(find_nvcc())
    tools = [nvcc.resolve().parent, *Path(np.__file__).parents[1].glob("nvidia/*/bin")]
    nvdisasm = next((t / "nvdisasm" for t in tools if (t / "nvdisasm").exists()), None)
    if nvdisasm is None:
        pytest.skip("there is no nvdisasm")
    command = [
        nvcc,
        "-std=c++14",
        f"-arch={arch}",
        "-cubin",
        "-Xptxas=-v",
        "src/model.cu",
        "-o",
        "kernels.cubin",
    ]
    built = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert built.returncode == 0 and "warning" not in built.stderr, built.stderr
    assert set(re.findall(r"(\d+) bytes (?:spill|stack)", built.stderr)) == {"0"}, built.stderr
    text = subprocess.check_output([nvdisasm, "-c", "kernels.cubin"], cwd=folder, text=True)
    parts = re.split(r"^\.text\.(\w+):", text, flags=re.MULTILINE)[1:]
    return {
        name: re.findall(r"(?:/\*[0-9a-f]{4,}\*/\s+|^(?=\.L))([^;\n]+)", code, re.MULTILINE)
        for name, code in zip(parts[::2], parts[1::2], strict=True)
    }


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A case's plan and its kernels' instructions, compiled once for all tests."""

    @cache
    def build(case, arch):
        (model, precision, winograd), folder = CASES[case], tmp_path_factory.mktemp("case")
        plan = compile_to(folder, model(), arch=[arch], precision=precision, winograd=winograd)
        return plan, disassemble(folder, arch)

    return build


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("arch", ["sm_87", "sm_90"])
def test_instructions(built, case, arch):
    plan, kernels = built(case, arch)
    for launch in plan.launches:
        code = "\n".join(kernels[launch.kernel])
        assert ("HMMA" in code) == bool(re.search("F16|Tf32", launch.tile)), launch.name
        if launch.kind in ("gemm", "winograd_gemm", "attention"):
            assert re.search(r"LDGSTS\S*\.128", code), launch.name
        if launch.kind in ("reduce", "megakernel", "conv"):
            assert re.search(r"LDG\S*\.128", code), launch.name


def before_the_wait(code):
    """The instructions that can run before griddepcontrol.wait, in order."""
    reached, pending = set(), [0]
    while pending:
        if (n := pending.pop()) in reached or "ACQBULK" in code[n]:
            continue
        assert not re.search(r"\bEXIT", code[n]), "every block must wait"
        reached.add(n)
        pending += [code.index(f"{label}:") for label in re.findall(r"BRA.*(\.L\w+)", code[n])]
        pending += [n + 1] * (not code[n].startswith("BRA"))
    return [re.sub(r"^@\S+\s+", "", code[n]) for n in sorted(reached)]


def early_parameters(code):
    """Follows each pointer parameter through the registers, to the accesses before the wait."""
    holds, touched = {}, set()
    for line in before_the_wait(code):
        opcode, _, operands = line.partition(" ")
        registers = re.findall(r"\bU?R\d+", operands)
        if re.match("LDG|STG|CCTL|LD\\.|ST\\.", opcode):
            touched |= holds.get(re.findall(r"\[(R\d+)", operands)[-1], {None})
        elif registers and re.match(r"U?R\d", operands):
            offsets = (int(x, 16) - PARAMETERS for x in re.findall(r"c\[0x0\]\[(0x\w+)", operands))
            found = {offset // 8 for offset in offsets if offset >= 0}
            holds[registers[0]] = found.union(*(holds.get(name, ()) for name in registers[1:]))
    return touched


def early_spaces(plan, kernels):
    spaces = {buffer.identifier: buffer.space for buffer in plan.buffers}
    touched = [(x, n) for x in plan.launches for n in early_parameters(kernels[x.kernel])]
    return {spaces[launch.arguments[n]] for launch, n in touched}


@pytest.mark.parametrize("case", CASES)
def test_only_weights_are_touched_before_the_wait(built, case):
    assert early_spaces(*built(case, "sm_90")) == (set() if case == "one launch" else {"weights"})


def test_an_early_activation_would_be_seen(tmp_path):
    plan = compile_to(tmp_path / "p", attention_model(64, 64), arch=["sm_90"], precision="fp16")
    header = tmp_path / "p" / "runtime/kernels/gemm.cuh"
    wait, copy = "  wait_for_previous_kernel();\n", "  Stages::start("
    early = header.read_text().replace(wait, "").replace(copy, f"  copy_a(0);\n{wait}{copy}")
    header.write_text(early)
    assert early_spaces(plan, disassemble(tmp_path / "p", "sm_90")) & {"input", "arena"}
