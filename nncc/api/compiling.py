"""What a build and a weight update share."""

import gc
import logging
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from nncc.errors import NnccError
from nncc.plan import Plan
from nncc.precision.search import Planned, Search
from nncc.project.emit import with_layout_hash
from nncc.project.golden.make import Golden, check_expected_outputs, golden_files
from nncc.project.weights import is_linked_in

_LISTED = 3  # layers in a note

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Built:
    plan: Plan
    notes: tuple[str, ...]  # what the user should be told
    paths: tuple[Path, ...]  # the project's folder, or the files of a weight update
    warnings: tuple[str, ...] = ()  # what the golden inputs showed to be amiss


@contextmanager
def managing_memory() -> Iterator[None]:
    """Full collections walk the whole graph again and again, so only young objects get any."""
    thresholds = gc.get_threshold()
    gc.set_threshold(20_000, 4, 1 << 30)
    try:
        yield
    except (MemoryError, SystemError) as error:
        # Python 3.11 sets no exception when it cannot allocate a frame, and later says so.
        if isinstance(error, SystemError) and not re.search("without.* exception", str(error)):
            raise
        detail = error if isinstance(error, MemoryError) else ""
        problem = f"there is not enough memory for this model. {detail}".strip()
        hint = "narrow the ranges of --dim, or build on a larger machine: the project is the same"
        raise NnccError(problem, hint=hint) from None
    finally:
        gc.set_threshold(*thresholds)


def hashed(planned: Planned) -> Plan:
    return with_layout_hash(planned.plan, planned.compiled.sources)


def with_golden_data(search: Search, planned: Planned) -> tuple[Planned, Golden]:
    """Its inputs may be noise that takes a layer out of fp16's range. Then both are made again."""
    check_expected_outputs(planned.plan, search.reference, search.golden)
    if len(kept := search.golden.kept(planned.plan)) < (given := len(search.golden)):
        log.info("the project keeps %d of the %d files of --golden", len(kept), given)
    cases = [*kept.arrays(planned.plan)]
    while True:
        golden = golden_files(
            hashed(planned), planned.model, planned.options, cases, search.progress
        )
        if search.golden:  # which the search has seen
            return planned, golden
        before, planned = planned, search.within_range(planned, golden.cases, golden.peaks)
        if planned is before:
            return planned, golden


def notes_of(planned: Planned) -> tuple[str, ...]:
    """The compiler's, and then what became of the precision that was asked for."""
    plan, reasons = planned.plan, defaultdict[tuple[str, str], list[str]](list)
    for layer in plan.raised:
        reasons[layer.to, layer.reason].append(layer.name)
    notes = [f"the arithmetic is {plan.shares}"] if plan.max_error and plan.arithmetic else []
    for (precision, reason), names in reasons.items():
        count = f"{len(names)} layers run" if names[1:] else "1 layer runs"
        more = ", and more that README.md lists" * (len(names) > _LISTED)
        notes.append(f"{count} in {precision} because {reason}: {', '.join(names[:_LISTED])}{more}")
    if not planned.measured and any(x.block for y in plan.launches for x in y.roundings):
        notes.append(
            "activations are rounded to bytes, and only noise has tested that: add --golden"
        )
    if not is_linked_in(plan):
        reading = f"give weights.bin to {plan.name}_create_streamed"
        notes.append(f"the weights are too large to link into the library: {reading}")
    return *planned.notes, *notes, *planned.measured
