"""Small stages as the steps of one launch."""

import pytest
from support import (
    compiled,
    graph_model,
    normal,
)
from support.kernel_checks import check

from benchmarks.models.layers import weights


@pytest.mark.parametrize(("arch", "blocks"), [("sm_90", 8), ("sm_87", 1)])
def test_small_model_is_one_launch(tmp_path, arch, blocks):
    width = 211 if blocks > 1 else 37
    model = graph_model(
        "a = Gemm(x, w1) b = Elu(a) c = Gemm(b, w2) d = Tanh(c) e = Gemm(d, w3) y = Softmax(e)",
        {"x": ("batch", 45)},
        initializers={"w1": weights(45, width), "w2": weights(width, 100), "w3": weights(100, 7)},
    )
    cases = [{"x": normal(batch, 45)} for batch in (1, 2, 3)]
    plan = check(tmp_path, model, *cases, arch=[arch], dims={"batch": "1..3"})
    [launch] = plan.launches
    assert (launch.cluster[0], len(launch.results)) == (blocks, 4)


def streaming_denoiser(blocks=3):
    """One frame of 33 bands. Each block filters the frames before it, which the caller keeps, and
    gates its result by one step of a GRU. Then another GRU runs along the bands."""
    text, inputs = "", {"x0": normal(1, 16, 1, 33)}
    given = {"bands": [3], "step": [1, 1, 16], "planes": [1, 16, 1, 1], "rows": [33, 1, 16]}
    for n in range(blocks):
        layer = "ConvTranspose" if n % 2 else "Conv"
        pads = [2 * (n + 1) * (n % 2), 1] * 2
        text += f"""a{n} = Conv(x{n}, first{n})  b{n} = Relu(a{n})
            frames{n} = Concat<axis = 2>(past{n}, b{n})
            c{n} = {layer}<group = 16, dilations = [{n + 1}, 1], pads = {pads}>(frames{n}, taps{n})
            d{n} = Conv(c{n}, last{n})  squares{n} = Mul(d{n}, d{n})
            e{n} = ReduceMean(squares{n}, bands)  f{n} = Reshape(e{n}, step)
            g{n} = GRU<hidden_size = 16, linear_before_reset = 1>(f{n}, w{n}, r{n}, "", "", h{n})
            gate{n} = Reshape(g{n}, planes)  x{n + 1} = Mul(d{n}, gate{n}) """
        inputs |= {f"past{n}": normal(1, 16, 2 * (n + 1), 33), f"h{n}": normal(1, 1, 16, seed=n)}
        shapes = {"first": (16, 16, 1, 1), "taps": (16, 1, 3, 3), "last": (16, 16, 1, 1)}
        shapes |= {"w": (1, 48, 16), "r": (1, 48, 16)}
        given |= {f"{x}{n}": normal(*shape, seed=n + len(x)) / 4 for x, shape in shapes.items()}
    text += f"""moved = Transpose<perm = [3, 0, 2, 1]>(x{blocks})  along = Reshape(moved, rows)
        swept = GRU<hidden_size = 4, direction = "bidirectional">(along, w, r)
        mixed = MatMul(swept, out)  y = Softmax(mixed)"""
    given |= {"w": normal(2, 12, 16) / 4, "r": normal(2, 12, 4) / 2, "out": normal(4, 9)}
    return graph_model(text, inputs, (), given), inputs


def test_a_streaming_model_takes_few_launches():
    plan = compiled(streaming_denoiser(6)[0], device="orin-nano", precision="fp16").plan
    kinds = [launch.kind for launch in plan.launches]
    assert len(kinds) <= 5 and kinds.count("rnn") == 1


def test_a_streaming_model(tmp_path):
    check(tmp_path, *streaming_denoiser(2), device="orin-nano")


def test_independent_steps_take_different_warps_and_share_a_barrier(tmp_path):
    model = graph_model(
        "a = Gemm(x, u)  b = Gemm(x, v)  c = Softmax(a)  d = Softmax(b)  "
        "e = Concat<axis = 1>(c, d)  y = Gemm(e, w)",
        {"x": (2, 20)},
        initializers={"u": weights(20, 9), "v": weights(20, 11), "w": weights(20, 5)},
    )
    code = compiled(model, device="orin-nano").sources["src/kernels.cuh"]
    assert (code.count("all_rows<"), code.count("FirstWarp")) == (4, 1)
    assert code.count("__syncthreads();") == 1 + 2  # after the copies, and between the depths
    check(tmp_path, model, {"x": normal(2, 20)}, device="orin-nano")
