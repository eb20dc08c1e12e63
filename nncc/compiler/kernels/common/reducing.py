"""Adds a statistic to the epilogue of a launch, and counts what that costs."""

from __future__ import annotations

from dataclasses import replace
from math import prod

from nncc.base.dtypes import FLOAT32, INT32
from nncc.compiler.ir import scalar
from nncc.compiler.ir.numerics import identity
from nncc.compiler.ir.products import volume
from nncc.compiler.ir.program.launch import Function, Functor, Launch
from nncc.compiler.ir.program.storage import Layouts
from nncc.compiler.ir.tensor import Load
from nncc.compiler.kernels.common.cost import Counts, Resources, total
from nncc.compiler.kernels.common.functors import given
from nncc.compiler.kernels.common.mma import is_narrow
from nncc.compiler.kernels.common.partials import Partials
from nncc.compiler.kernels.common.tile import round_up

MERGE = 12  # instructions, for each pass of a thread over one slot
ABSENT = scalar.bitcast(scalar.literal(0x7F800001, INT32), FLOAT32)  # as in MaskedMoments


def reducing(
    launch: Launch, partials: Partials, keep: Function, stores: bool, layouts: Layouts
) -> Launch | None:
    """The launch that also calls `keep`. Unless it `stores` its result, it does only that."""
    [functor], statistic, tile = launch.functors, partials.statistic, partials.tile
    assert isinstance(keep.target, Load) and isinstance(functor.usage, Resources)
    if not (finish := _finish(functor, partials, stores, layouts)):
        return None
    groups, passes = partials.groups_within(tile.span), min(statistic.numbers, 2)
    offset = 0 if tile.reuses_memory else round_up(launch.shared_bytes, 16)
    shared = max(launch.shared_bytes, offset + partials.slots * tile.n * 4 * passes**2)

    # Each pass takes two instructions for a term, and three shuffles for a warp's column.
    terms, columns = prod(tile.sides) * tile.n, partials.slots * tile.n
    shuffled = columns / 4 * tile.shuffles
    instructions = passes * (2 * terms / 32 + 7 * shuffled + MERGE * columns / 32)
    counts = Counts(instructions, wavefronts=passes * 3 * shuffled)
    moved = layouts.bytes(keep.target.tensor) - layouts.bytes(statistic.source) * (not stores)
    used = replace(
        functor.usage,
        counts=total(functor.usage.counts, counts),
        dram_bytes=functor.usage.dram_bytes + moved,
        shared_bytes=shared,
    )

    settings = {"kind": statistic.kind, "n": tile.n, "slots": partials.slots, "groups": groups}
    settings |= {"width": finish.element.high + 1, "offset": offset}
    sizes = {"group_rows": volume(partials.sides[0].axes)} if len(tile.sides) == 1 else {}
    functions = {tile.finish: finish, "store_partial": keep}
    functor = replace(
        functor,
        settings={**functor.settings, "statistic": settings},
        sizes={**functor.sizes, **sizes},
        functions={**functor.functions, **functions},
        output_tile=None,
        usage=used,
    )
    targets = [x for x in launch.targets if stores or x is not statistic.source]
    targets.append(keep.target.tensor)
    launch = replace(launch, shared_bytes=shared, tile=f"{launch.tile}, with a statistic")
    return replace(launch, functors=(functor,), targets=(*targets,))


def _finish(
    functor: Functor, partials: Partials, stores: bool, layouts: Layouts
) -> Function | None:
    """It returns the terms. Where it stores a result, they are those of the rounded result."""
    finish, statistic = functor.functions[partials.tile.finish], partials.statistic
    place, element, source = finish.target, finish.element, statistic.source
    assert isinstance(place, Load)
    stored = given("stored", source.dtype, element, convert=True)
    present, term = statistic.term(place, stored if stores else finish.value.cast(source.dtype))
    if statistic.kind != "MaskedMoments":
        term = scalar.where(present, term, identity(statistic.operator, FLOAT32))
    elif element in present.symbols:
        return None
    else:
        term = scalar.where(present | scalar.holds(element.dim - 1), term, ABSENT)
    terms = Function(term, element, FLOAT32)
    if stores:
        return replace(finish, epilogues=(*finish.epilogues, terms))
    return replace(terms, rough=is_narrow(layouts[source].dtype))
