"""Maps and reductions. They can run any formula, but share no load between outputs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from nncc.base.dtypes import FLOAT32
from nncc.compiler.ir import algebra, scalar
from nncc.compiler.ir.algebra import ceil_div, high
from nncc.compiler.ir.program.choices import Choice, Configuration
from nncc.compiler.ir.program.launch import Launch
from nncc.compiler.ir.program.stage import Stage
from nncc.compiler.ir.scalar import Value
from nncc.compiler.ir.segments import segments_in
from nncc.compiler.ir.tensor import Load, Tensor
from nncc.compiler.kernels.common.candidate import Candidate, Context
from nncc.compiler.kernels.common.cost import LAUNCH_TIME, Resources, together
from nncc.compiler.kernels.common.launch import launch_of
from nncc.compiler.kernels.common.mma import is_narrow, operand_type
from nncc.compiler.kernels.common.tuning import bounds, method_choice, tuning_key
from nncc.compiler.kernels.reduce.arrangement import WARP, Arrangement, Space, formula_of
from nncc.compiler.kernels.reduce.functor import functor_of
from nncc.compiler.kernels.reduce.normalisations import in_one_pass, statistics_apart
from nncc.compiler.kernels.reduce.search import LARGEST_SPAN, best_groups, first, search
from nncc.compiler.kernels.reduce.segments import at_mean_lengths, by_channels, with_rows_copied
from nncc.compiler.kernels.reduce.split import in_parts, in_pieces
from nncc.compiler.kernels.reduce.usage import operations_of, usage

THREADS = 128
BUSY_THREADS = 512  # of a multiprocessor
LARGE_GEMM = 1 << 22  # operations: it is for other families, and not worth a search
HOPELESS = 1.5  # nor is a GEMM whose first guess costs so many times another family's offer
LONG_ROW, SHORTEST_PART = 1024, 64  # in vectors


def candidates(stage: Stage, context: Context) -> Iterator[Candidate]:
    if stage.call:
        return
    if segments_in(*stage.bodies):
        yield from _segmented(stage, context)
        return
    space, threads = context.analysed(space_of, stage), BUSY_THREADS * context.target.processors
    time, count = partial(_time, context), operations_of(stage)

    def whole(rows: Arrangement, cost: float, *choices: Choice) -> Candidate:
        build = partial(_launches, stage, context, [rows])
        return Candidate("reduce", (stage,), cost, build, choices)

    if stage.form:
        cost = time(rows := space.guess(threads, LARGEST_SPAN))
        if count > LARGE_GEMM or cost > HOPELESS * context.least.get(stage, cost):
            yield whole(rows, cost)
            return
    loops = tuple(high(x.extent) for x in space.formula.loops)
    key = tuning_key(axes=bounds(space.formula.axes), loops=loops, operations=count)
    tried = search(space, threads, time, context.tuning.configuration(key))
    rows, least = first(tried)
    if not loops or stage.form:
        yield whole(rows, least)
    else:
        for tile, (rows, cost) in tried.items():
            groups = Choice(key, Configuration(**tile._asdict()))
            yield whole(rows, max(cost, least), method_choice(key, "whole rows"), groups)
        yield from _split(stage, context, method_choice(key, "parts"))
    if not stage.form and least > 2 * LAUNCH_TIME:
        yield from _pieced(stage, context)


def cheapest(stage: Stage, context: Context) -> Candidate:
    """For a stage that another family adds to its own launches."""
    return min(candidates(stage, context), key=lambda x: x.cost)


def as_map(stage: Stage, context: Context) -> tuple[Value, Candidate | None] | None:
    """A formula with no reduction, and for a normalisation the launches that must come first."""
    if not scalar.reduces(*stage.bodies):
        return stage.bodies[0], None
    if not (apart := statistics_apart(stage)):
        return None
    return apart[1], cheapest(apart[0], context)


def space_of(stage: Stage, context: Context) -> Space:
    formula = formula_of(stage.targets[0], stage.bodies[0], context.layouts)
    narrow = operand_type(FLOAT32, context.program.precisions.get(stage, "fp32"))
    # Only bare weights are narrowed, since a scale could take them out of the type's range.
    if stage.form and is_narrow(narrow) and isinstance(stage.form.b, Load):
        formula = replace(formula, narrowed={stage.form.b.tensor: narrow})
    return Space(formula, context.layouts)


def _split(stage: Stage, context: Context, choice: Choice) -> Iterator[Candidate]:
    space, threads = context.analysed(space_of, stage), BUSY_THREADS * context.target.processors
    formula = replace(space.formula, body=in_one_pass(space.formula.body))
    rows = Space(formula, context.layouts).vectors(space.widest, False)
    parts = min(2 * threads // max(high(rows.count), 1), rows.length) // SHORTEST_PART
    if rows.length < LONG_ROW or parts < 2:
        return
    launches, scratch = in_parts(rows, parts)
    best = [best_groups(x, 2 * threads, partial(_time, context)) for x in launches]
    build = partial(_launches, stage, context, [rows for rows, _ in best], scratch)
    yield Candidate("in parts", (stage,), sum(cost for _, cost in best), build, (choice,))


def _pieced(stage: Stage, context: Context) -> Iterator[Candidate]:
    """The pieces take different blocks of one launch."""
    threads, time = BUSY_THREADS * context.target.processors, partial(_time, context)
    for pieces in in_pieces(context.analysed(space_of, stage).formula):
        best = [first(search(Space(x, context.layouts), threads, time)) for x in pieces]
        if all(rows.span <= WARP for rows, _ in best):
            usages = [_usage(context, rows) for rows, _ in best]
            cost = together(usages, context.target).time(context.target)
            build = partial(_side_by_side, stage, context, [rows for rows, _ in best])
            yield Candidate("in pieces", (stage,), cost, build)


def _segmented(stage: Stage, context: Context) -> Iterator[Candidate]:
    """With the rows of its terms where they lie, or copied first so that their loads coalesce."""
    count = operations_of(replace(stage, bodies=(at_mean_lengths(stage.bodies[0]),)))
    lengths = tuple(x.mean_length for x in segments_in(*stage.bodies).values())
    key = tuning_key(axes=bounds(stage.targets[0].axes), segments=lengths)

    def build(copies: Sequence[Candidate], rows: Arrangement, used: Resources) -> list[Launch]:
        grid = ceil_div(rows.threads, THREADS), count
        launch = launch_of("reduce_segments", functor_of(rows), [stage], used, *grid, heavy=False)
        launch = replace(launch, threads=THREADS, fuses_horizontally=not copies)
        return [*(x for copy in copies for x in copy.build()), launch]

    for *before, last in filter(None, ([stage], with_rows_copied(stage, context.layouts))):
        copies, rows = [cheapest(x, context) for x in before], by_channels(space_of(last, context))
        used = _usage(context, replace(rows, body=at_mean_lengths(rows.body)))
        cost = used.time(context.target) + sum(x.cost for x in copies)
        choice = method_choice(key, "copied rows" if copies else "rows in place")
        yield Candidate("segments", (stage,), cost, partial(build, copies, rows, used), (choice,))


def _side_by_side(stage: Stage, context: Context, pieces: Sequence[Arrangement]) -> list[Launch]:
    apart = [_launches(stage, context, [rows])[0] for rows in pieces]
    functors, shares = tuple(x.functors[0] for x in apart), tuple(x.blocks for x in apart)
    return [replace(apart[0], functors=functors, blocks=algebra.total(shares), shares=shares)]


def _usage(context: Context, rows: Arrangement) -> Resources:
    return usage(rows, context.layouts, max(THREADS, rows.span), context.target)


def _time(context: Context, rows: Arrangement) -> float:
    return _usage(context, rows).time(context.target)


def _launches(
    stage: Stage, context: Context, passes: Sequence[Arrangement], scratch: Sequence[Tensor] = ()
) -> list[Launch]:
    """Each but the last writes its tensor of the `scratch`."""
    count, found = operations_of(stage) // len(passes), []
    for rows, target in zip(passes, (*scratch, *stage.targets), strict=True):
        kind = "reduce_parts" if target in scratch else "reduce" if rows.loops else "map"
        threads, used = max(THREADS, rows.span), _usage(context, rows)
        grid = ceil_div(rows.threads, threads), count
        launch = launch_of(kind, functor_of(rows), [stage], used, *grid, heavy=False)
        launch = replace(launch, threads=threads, fuses_horizontally=not scratch)
        found.append(replace(launch, targets=(target,)))
    return found
