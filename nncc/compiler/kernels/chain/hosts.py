"""The launches of a GEMM or a convolution in which a block has all the channels of its rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod

from nncc.compiler.ir.program.launch import Launch
from nncc.compiler.ir.program.stage import Stage
from nncc.compiler.kernels.chain.pattern import Part, writes_rows
from nncc.compiler.kernels.common.candidate import Context
from nncc.compiler.kernels.common.cost import Resources
from nncc.compiler.kernels.common.product import Gemm, with_packed_weights
from nncc.compiler.kernels.common.tile import Tile
from nncc.compiler.kernels.conv import tiles as conv_tiles
from nncc.compiler.kernels.conv.convolution import arrangements
from nncc.compiler.kernels.conv.family import convolving
from nncc.compiler.kernels.conv.layers import layers_ending_with
from nncc.compiler.kernels.gemm import tiles as gemm_tiles
from nncc.compiler.kernels.gemm.family import suits_tiles, tiled


@dataclass(frozen=True)
class HostTile:
    tile: Tile
    rows: int  # that a block finishes
    usage: Resources
    build: Callable[[], list[Launch]]


@dataclass(frozen=True)
class Host:
    kind: str
    gemm: Gemm
    stages: Sequence[Stage]
    tiles: Sequence[HostTile]
    pool: tuple[int, ...] = ()  # its window, for a tuning key

    @property
    def finish(self) -> str:
        """The function that stores its result."""
        return "finish_pool" if self.pool else "finish"


def hosts_of(part: Part, context: Context) -> Iterator[Host]:
    yield from _gemms(part, context)
    yield from _convolutions(part, context)


def _gemms(part: Part, context: Context) -> Iterator[Host]:
    gemm = context.analysed(with_packed_weights, part.stage)
    if not gemm or not suits_tiles(gemm) or not writes_rows(gemm, part):
        return
    problem, target = gemm_tiles.problem_of(gemm), context.target
    tiles = [
        HostTile(x, x.m, gemm_tiles.usage(problem, x, target), partial(tiled, gemm, problem, x))
        for x, _ in gemm_tiles.timed(problem, target)
        if x.n >= part.count and x.split_k == 1
    ]
    yield Host("gemm", gemm, [part.stage], tiles)


def _convolutions(part: Part, context: Context) -> Iterator[Host]:
    """An input that they compute must need no launch before theirs, and have no other reader."""
    for layers in layers_ending_with(part.stage, context):
        gemm, pool, target = layers.gemm, layers.pool, context.target
        if pool:
            channels = pool.others.get(part.load.tensor.axes[part.axis])
            in_rows = not gemm.form.batch and [channels] == [axis.dim for axis in gemm.form.n]
        else:
            in_rows = writes_rows(gemm, part)
        if layers.statistics or layers.stored is not None or not in_rows:
            continue
        tiles = []
        for found in (x for x in arrangements(layers) if x.window.n == gemm.form.n):
            problem = conv_tiles.problem_of(found)
            for x in (x for x, _ in conv_tiles.timed(problem, target) if x.n >= part.count):
                rows = prod(conv_tiles.stored(problem, x.m // x.width, x.width))
                used = conv_tiles.usage(problem, x, target)
                tiles.append(HostTile(x, rows, used, partial(convolving, found, problem, x)))
        yield Host("conv", gemm, layers.stages, tiles, pool.window.geometry if pool else ())
