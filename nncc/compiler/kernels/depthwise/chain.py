"""Finds a depthwise layer among the stages, and the 1x1 layers that can share its launch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import combinations

from nncc.base.dtypes import FLOAT32, computed_as, is_byte
from nncc.compiler.ir import algebra, scalar
from nncc.compiler.ir.algebra import Dim, Symbol
from nncc.compiler.ir.products import Axes
from nncc.compiler.ir.program.stage import Stage
from nncc.compiler.ir.program.storage import main_load
from nncc.compiler.ir.rewrite import rewrite, substitute
from nncc.compiler.ir.scalar import Apply, Test, Value
from nncc.compiler.ir.tensor import Load
from nncc.compiler.kernels.common.candidate import Context
from nncc.compiler.kernels.common.formulas import terms
from nncc.compiler.kernels.common.functors import axes_at, inlined
from nncc.compiler.kernels.common.planes import channelwise_window
from nncc.compiler.kernels.common.product import Gemm, only_source, with_packed_weights
from nncc.compiler.kernels.common.window import Window

MOST_TERMS = 9  # of a pool that is computed where it is loaded


@dataclass(frozen=True)
class Chain:
    """All values are over the window's axes, but for the K of `expand` and the N of `project`."""

    window: Window
    filter: Gemm
    expand: Gemm | None = None
    project: Gemm | None = None
    absorbed: tuple[Stage, ...] = ()  # computed where the input or the residual is loaded

    @property
    def layers(self) -> list[Gemm]:
        return [x for x in (self.expand, self.filter, self.project) if x]

    @property
    def stages(self) -> list[Stage]:
        return [*self.absorbed, *(x.stage for x in self.layers)]

    @property
    def input(self) -> tuple[Value, Axes]:
        """What it reads at a pixel of the padded image, and the axes of its channels."""
        if self.expand:
            return self.inlined(self.expand.form.a), self.expand.form.k
        return self.inlined(self.window.pixel), self.window.channels

    @property
    def n(self) -> Axes:
        """The channels that it writes."""
        return self.project.form.n if self.project else self.window.channels

    def inlined(self, root: Value) -> Value:
        """With the formulas of the absorbed stages in place of their loads."""
        known = {stage.targets[0]: stage.bodies[0] for stage in self.absorbed}

        def rule(x: Value) -> Value | None:
            if isinstance(x, Load) and x.tensor in known:
                return inlined(known[x.tensor], x)
            return None

        return rewrite(root, rule)


def depthwise(stage: Stage, context: Context) -> Chain | None:
    """The stage as a depthwise layer alone."""
    gemm = _with_weights(stage, context)
    if gemm is None or (gemm.form.n and not gemm.form.batch):
        return None
    form = gemm.form
    window = channelwise_window(form.a, form.m, form.k, (*form.batch, *form.n))
    return Chain(window, gemm) if window else None


def chains(last: Stage, context: Context) -> Iterator[Chain]:
    """Those of two or three layers, on tensor cores, that end with this stage."""
    if not last.form or not context.target.tensor_cores:
        return
    chain = context.analysed(depthwise, last) or _projected(last, context)
    for found in (chain, _expanded(chain, context)) if chain else ():
        if found and found.layers[1:] and _fits_tensor_cores(found, context):
            small = [*_absorbable(found, context)]
            for count in range(len(small) + 1):
                yield from (replace(found, absorbed=x) for x in combinations(small, count))


def _absorbable(chain: Chain, context: Context) -> Iterator[Stage]:
    """A map or a small pool that only gives the input, and one that only gives the residual."""
    formulas = [chain.layers[0].form.a, *(x.epilogue for x in chain.layers)]
    for load in (main_load(formulas[0]), main_load(formulas[-1])):
        stage = load is not None and only_source(load, formulas, context)
        if stage and not (stage.call or stage.form) and terms(stage.bodies[0]) <= MOST_TERMS:
            yield stage


def _fits_tensor_cores(chain: Chain, context: Context) -> bool:
    """What it keeps on chip must be rounded as it would be in memory."""
    mma, alike = chain.filter.mma, len({(x.mma, x.accumulator.dtype) for x in chain.layers}) == 1
    kept = {context.layouts[x.stage.targets[0]].dtype for x in chain.layers[:-1]}
    return alike and not mma.converts and kept == {mma.a} and chain.window.x.stride <= 2


def _with_weights(stage: Stage, context: Context) -> Gemm | None:
    gemm = context.analysed(with_packed_weights, stage)
    usual = gemm and (computed_as(gemm.mma.a) == FLOAT32 or is_byte(gemm.mma.a))
    return gemm if gemm and usual and not gemm.form.has_gaps else None


def _projected(stage: Stage, context: Context) -> Chain | None:
    gemm = _with_weights(stage, context)
    if gemm is None or gemm.form.batch or not isinstance(load := gemm.form.a, Load):
        return None
    before = only_source(load, [load, gemm.epilogue], context)
    chain = before and context.analysed(depthwise, before)
    axes = chain and axes_at(load, chain.filter.place)
    if not chain or not axes or set(axes) != {*gemm.form.m, *gemm.form.k}:
        return None
    if not _keeps_apart(axes, gemm.form.m, gemm.form.k, chain.window):
        return None
    # Tensors of one shape share their axes, so its N axes could pass for the window's channels.
    own = {axis: scalar.variable("column", axis.extent) for axis in gemm.form.n}
    gemm = _moved(gemm, axes | {axis: column.dim for axis, column in own.items()})
    return replace(chain, project=replace(gemm, form=replace(gemm.form, n=(*own.values(),))))


def _expanded(chain: Chain, context: Context) -> Chain | None:
    match chain.window.pixel:
        case (Load() as load) | Apply(_, "where", (Test(), Load() as load, _)):
            before = only_source(load, [load, chain.filter.epilogue], context)
        case _:
            return None
    gemm = before and _with_weights(before, context)
    axes = gemm and axes_at(gemm.place, load)
    if not gemm or not axes or gemm.form.batch or len(gemm.form.k) != 1:
        return None
    if not _keeps_apart(axes, gemm.form.m, gemm.form.n, chain.window):
        return None
    return replace(chain, expand=_moved(gemm, axes))


def _keeps_apart(axes: Mapping[Symbol, Dim], pixels: Axes, channels: Axes, window: Window) -> bool:
    """Whether a 1x1 layer's pixels and channels are the window's pixels and channels."""
    moving = [algebra.symbols(*(axes[axis] for axis in some)) for some in (pixels, channels)]
    return moving[0].isdisjoint(window.channels) and moving[1] <= set(window.channels)


def _moved(gemm: Gemm, axes: Mapping[Symbol, Dim]) -> Gemm:
    values = gemm.form.a, gemm.form.b, gemm.bias, gemm.epilogue, gemm.place
    a, b, bias, epilogue, place = (substitute(x, axes) for x in values)
    form = replace(gemm.form, a=a, b=b)
    return replace(gemm, form=form, bias=bias, epilogue=epilogue, place=place)
