"""Independent layers share a launch if that is cheaper, with tiles that suit the whole of it."""

from dataclasses import replace

import pytest
from support import compiled, graph_model, normal
from support.kernel_checks import check

from benchmarks.models.layers import weights
from nncc.base.options import parse_options
from nncc.compiler.kernels.common.cost import Counts, Resources, together
from nncc.compiler.kernels.common.target import target_for

ORIN = {"device": "orin-nano", "precision": "fp16"}
TARGET = target_for(parse_options(**ORIN))


def projections(count):
    given = {f"w{n}": weights(384, 384) * (n + 1) for n in range(count)}
    text = "a = Erf(x) " + " ".join(f"y{n} = MatMul(a, w{n})" for n in range(count))
    return graph_model(text, {"x": (128, 384)}, [f"y{n}" for n in range(count)], given)


def test_three_projections_take_larger_tiles_than_one_and_fill_the_gpu_once():
    alone, shared = (compiled(projections(n), **ORIN).plan.launches[-1] for n in (1, 3))
    assert len(shared.nodes) == 3
    assert shared.grid[0] <= TARGET.processors < 3 * alone.grid[0]


def test_every_block_of_a_shared_launch_pays_for_the_largest_and_the_longest():
    light = Resources(64, 128, 0, Counts(400, dependent_loads=1, registers=40))
    heavy = Resources(4, 128, 0, Counts(400, dependent_loads=30, registers=250), 90 << 10)
    both = together([light, heavy], TARGET)
    assert (both.blocks, both.waves(TARGET)) == (68, 9)
    assert both.time(TARGET) > light.time(TARGET) + heavy.time(TARGET)
    few = replace(light, blocks=4)
    assert together([few, heavy], TARGET).time(TARGET) < few.time(TARGET) + heavy.time(TARGET)


def test_many_short_blocks_stay_apart_from_a_few_long_ones():
    text = "y = MatMul(x, w) z = Tanh(u)"
    given, shapes = {"w": weights(4096, 128)}, {"x": (512, 4096), "u": (128, 256)}
    plan = compiled(graph_model(text, shapes, "yz", given), **ORIN).plan
    assert [x.kind for x in plan.launches] == ["gemm", "map"]


@pytest.mark.parametrize(("registers", "blocks"), [(100, 5), (160, 5), (208, 3)])
def test_the_bound_on_registers_is_the_loosest_that_keeps_the_estimated_waves(registers, blocks):
    usage = Resources(40, 64, 0, Counts(registers=registers))
    assert usage.resident_blocks(TARGET) == blocks


def test_six_heads_of_unlike_sizes_share_a_launch(tmp_path):
    shapes = {f"x{n}": ("batch", 16, 12 >> n, 16 >> n) for n in range(3)}
    given = {"box": weights(4, 16, 1, 1), "score": weights(10, 16, 1, 1)}
    text = " ".join(f"{w}{n} = Conv(x{n}, {w})" for n in range(3) for w in given)
    model = graph_model(text, shapes, [f"{w}{n}" for n in range(3) for w in given], given)
    cases = ({x: normal(batch, *shape[1:]) for x, shape in shapes.items()} for batch in (1, 2))
    assert len(check(tmp_path, model, *cases, dims={"batch": "1..2"}, **ORIN).launches) == 1


def siblings(shape, filters):
    """The two 1x1 layers at the start of a CSP block."""
    text = "t = Conv(x, stem)  a = Conv(t, u)  y = Relu(a)  z = Conv(t, v)"
    shapes = {"stem": (64, shape[1]), "u": (32, 64), "v": (filters, 64)}
    known = {x: weights(*size, 1, 1) for x, size in shapes.items()}
    return graph_model(text, {"x": shape}, "yz", known)


@pytest.mark.parametrize("batch", [1, "batch"])
def test_long_siblings_alternate_their_blocks_and_read_their_input_once(batch):
    dims = {"batch": "1..2"} if batch != 1 else {}
    result = compiled(siblings((batch, 3, 160, 160), 32), dims=dims, **ORIN)
    [(launch, planned)] = [
        pair
        for pair in zip(result.program.launches, result.plan.launches, strict=True)
        if pair[0].turns
    ]
    assert launch.turns == (1, 1)
    assert planned.bytes < 1.01 * (1 + len(dims)) * 160 * 160 * (2 * 64 + 4 * 32 + 4 * 32)


def test_alternating_blocks_of_unlike_numbers_cover_both_layers(tmp_path):
    model = siblings((1, 3, 96, 96), 96)
    turns = [x.turns for x in compiled(model, **ORIN).program.launches if x.turns]
    assert turns and max(turns[0]) > 1
    check(tmp_path, model, {"x": normal(1, 3, 96, 96)}, **ORIN)
