"""The program: what every pass takes and gives back."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from nncc.base.dtypes import DType
from nncc.base.options import Precision
from nncc.compiler.ir.algebra import Dim, Shape, Symbol, symbols
from nncc.compiler.ir.calls import Count, Kernel, Length
from nncc.compiler.ir.context import Check, Condition
from nncc.compiler.ir.node import Node
from nncc.compiler.ir.persistent import Cache, CacheBuffer, Objective, Update, memory_of
from nncc.compiler.ir.program.launch import Functor, Launch
from nncc.compiler.ir.program.selection import Rankings, Selection
from nncc.compiler.ir.program.stage import Stage
from nncc.compiler.ir.program.storage import Layouts
from nncc.compiler.ir.tensor import Constant, Guarded, Input, Load, Tensor, loads
from nncc.plan import Constraint, Dimension


@dataclass(frozen=True, eq=False)
class Program:
    """One entry point. Lowering gives its tensors, and each pass sets the fields under its name."""

    inputs: tuple[Input, ...]
    outputs: tuple[tuple[str, Tensor], ...]
    updates: tuple[Update, ...] = ()  # those that no output needs
    name: str = "run"
    named: Mapping[str, Any] = field(default_factory=dict)  # the graph's values, by ONNX name
    dimensions: Mapping[Symbol, Dimension] = field(default_factory=dict)  # that the caller passes
    counts: tuple[Count, ...] = ()
    caches: tuple[Cache, ...] = ()
    lengths: Mapping[Length, Dimension] = field(default_factory=dict)  # of the caches
    # The row at which each ring of sliding windows begins, with the length of those windows.
    rings: Mapping[Length, Length] = field(default_factory=dict)
    # For inputs that must agree with sizes, such as a sequence's length, values that do.
    usual_values: Mapping[str, Dim] = field(default_factory=dict)
    checks: tuple[Check, ...] = ()
    fault: Update | None = None  # the number of the first check that fails, from 1
    # Where exclusive branches use one name: each one's tensor, the name, and that branch's margins.
    branch_names: Mapping[Tensor, tuple[str, Shape]] = field(default_factory=dict)
    requirements: Mapping[tuple[Condition, ...], Node | None] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    objective: Objective | None = None  # from which the entry points of training are made

    kept: tuple[Update, ...] = ()  # for the next run or the host: caches, lengths and the fault

    # fuse
    stages: tuple[Stage, ...] = ()
    placed: Mapping[Tensor, tuple[Tensor, Shape]] = field(
        default_factory=dict
    )  # parts: whole, corner

    # precision
    precisions: Mapping[Stage, Precision] = field(default_factory=dict)  # of products, if reduced
    retyped: Mapping[Tensor, DType] = field(default_factory=dict)  # stored in another type
    raised: Mapping[Stage, str] = field(default_factory=dict)  # why products stay in float32

    # layout
    layouts: Layouts = field(default_factory=Layouts)

    # padding
    unpadded: Mapping[Tensor, Shape] = field(default_factory=dict)  # the shapes in the model

    # select and horizontal
    selections: tuple[Selection, ...] = ()  # until `deferred` puts their launches in order
    launches: tuple[Launch, ...] = ()
    rankings: Rankings = field(default_factory=dict)

    # masks
    clamped: frozenset[Tensor] = frozenset()  # masked scores, whose fill stays finite in fp16

    # memory
    offsets: Mapping[Tensor, int] = field(default_factory=dict)  # in the arena
    workspace_bytes: int = 0

    def selecting(self, selections: Sequence[Selection]) -> Program:
        """The program with the launches of these selections, in their order."""
        launches = tuple(launch for x in selections for launch in x.launches)
        scratch = {tensor: storage for x in launches for tensor, storage in x.scratch.items()}
        return replace(
            self,
            selections=tuple(selections),
            launches=launches,
            rankings={key: ranked for x in selections for key, ranked in x.rankings.items()},
            layouts=self.layouts.adding(scratch),
        )

    def buffers_of(self, launch: Launch) -> list[Tensor]:
        """The activations that it reads, then its weights, and then what it writes."""
        used = launch.uses(self.layouts)
        used += [x.counter for x in self.stored_sizes if x in used]
        buffers = dict.fromkeys(self.layouts[x].buffer for x in used if isinstance(x, Tensor))
        written = {self.layouts[target].buffer for target in launch.targets}
        return sorted(buffers, key=lambda x: (x in written, isinstance(x, Constant)))

    @property
    def stored_sizes(self) -> tuple[Count, ...]:
        """The symbols whose values a kernel reads from memory."""
        return *self.counts, *self.lengths, *self.rings

    @property
    def constraints(self) -> tuple[Constraint, ...]:
        """The requirements, as a plan gives them."""
        return tuple(
            Constraint(" or ".join(map(str, conditions)), str(node or "the input"))
            for conditions, node in self.requirements.items()
        )

    @property
    def results(self) -> tuple[Tensor, ...]:
        """What a run leaves behind, in memory that is the caller's or the handle's."""
        counters = (count.counter for count in self.counts)
        return *(tensor for _, tensor in self.outputs), *counters, *self.updates, *self.kept

    @cached_property
    def dense(self) -> frozenset[Tensor]:
        """The computed tensors that must be row-major and in their own types."""
        found = {*self.results, *(x for x, _ in self.placed.values() if isinstance(x, Update))}
        for stage in self.stages:
            found.update(stage.targets if stage.call else ())
            found.update(stage.call.inputs if isinstance(stage.call, Kernel) else ())
        return frozenset(x for x in found if not isinstance(memory_of(x), CacheBuffer))

    def wholes(self, tensor: Tensor) -> Iterator[Tensor]:
        """The tensor, and then each concatenation or buffer that it is stored as a part of."""
        yield tensor
        while tensor in self.placed:
            yield (tensor := self.placed[tensor][0])

    def whole(self, tensor: Tensor) -> Tensor:
        return [*self.wholes(tensor)][-1]

    @cached_property
    def writers(self) -> Mapping[Tensor, list[Stage]]:
        found = defaultdict(list)
        for stage in self.stages:
            for tensor in (whole for target in stage.targets for whole in self.wholes(target)):
                found[tensor].append(stage)
        return dict(found)

    @cached_property
    def readers(self) -> Mapping[Tensor, list[Stage]]:
        found = defaultdict(list)
        for stage in self.stages:
            lengths = (x.counter for x in self.counts_of(stage) if isinstance(x, Length))
            for source in (*stage.sources, *lengths):
                found[source].append(stage)
        return dict(found)

    @cached_property
    def stored(self) -> frozenset[Tensor]:
        """What the launches store. A launch that runs several stages may keep some to itself."""
        return frozenset(target for launch in self.launches for target in launch.targets)

    @cached_property
    def scratch_stages(self) -> Mapping[Tensor, Stage]:
        """For each tensor that the launches of one stage pass between them, that stage."""
        found: dict[Tensor, Stage] = {}
        scratch = self.stored.difference(self.writers)
        for launch in reversed(self.launches if scratch else ()):
            for functions in (functor.functions.values() for functor in launch.functors):
                used = scratch & {x.tensor for f in functions for x in loads(*f.roots)}
                for x in (f.target.tensor for f in functions if isinstance(f.target, Load)):
                    if stage := next(iter(self.writers.get(x, ())), found.get(x)):
                        found |= dict.fromkeys(used, stage)
        return found

    def stages_of(self, functor: Functor) -> list[Stage]:
        """Those whose results it keeps to itself, and then those whose results it stores."""
        places = (f.target for f in functor.functions.values() if isinstance(f.target, Load))
        found = [*dict.fromkeys(stage for x in places for stage in self.writers.get(x.tensor, ()))]
        for stage in found:
            kept = (x for x in self.producers(stage) if x.targets[0] not in self.stored)
            found += sorted((x for x in kept if x not in found), key=lambda x: -x.targets[0].serial)
        return found[::-1]

    def private_writer(self, tensor: Tensor) -> Stage | None:
        """The stage that computes a tensor which has one reader, and so need not be stored."""
        if tensor in self.dense or tensor in self.placed or len(self.readers.get(tensor, ())) > 1:
            return None
        return next((s for s in self.writers.get(tensor, ()) if s.targets == (tensor,)), None)

    def counts_of(self, stage: Stage) -> frozenset[Count]:
        """The data-dependent sizes in its formula, and in the addresses of the parts it uses."""
        wholes = {self.whole(x) for x in (*stage.targets, *stage.sources) if x in self.placed}
        parts = [y for x in (*stage.targets, *stage.sources) for y in self.wholes(x)]
        corners = [n for x in parts if x in self.placed for n in self.placed[x][1]]
        sizes = symbols(*corners, *(size for whole in wholes for size in whole.shape))
        return stage.counts.union(x for x in sizes if isinstance(x, Count))

    def counts_of_outputs(self, stage: Stage) -> frozenset[Count]:
        """The data-dependent sizes of its grid. A launch has blocks for their upper bounds."""
        if stage.call:
            return self.counts_of(stage)
        return self.counts_of(stage) & symbols(*stage.targets[0].shape)

    def producers(self, stage: Stage) -> set[Stage]:
        """The other stages whose results it needs."""
        needed = [*stage.sources, *(count.counter for count in self.counts_of(stage))]
        needed += [update.before for update in self.updated(stage)]
        return {writer for tensor in needed for writer in self.writers.get(tensor, ())} - {stage}

    def overwritten(self, stage: Stage) -> set[Stage]:
        """The other stages that read what it overwrites, and so must run before it.

        Those that write the same update are left out: a run takes only one of their branches.
        """
        updates = [update for update in self.updated(stage) if not update.appends]
        readers = {reader for x in updates for reader in self.readers.get(x.before, ())}
        return readers.difference(*(self.writers[x] for x in updates))

    def updated(self, stage: Stage) -> list[Update]:
        return [whole for whole in map(self.whole, stage.targets) if isinstance(whole, Update)]

    def awaited(self, stage: Stage) -> set[Stage]:
        return self.producers(stage) | self.overwritten(stage)

    @cached_property
    def guards(self) -> Mapping[Stage, Shape]:
        """For a stage that only a branch needs, the margins that are not negative when it runs."""
        found: dict[Stage, Shape] = {}
        own: dict[Tensor, Shape] = {x: x.margins for x in self.placed if isinstance(x, Guarded)}
        own |= {x: write.margins for cache in self.caches for x, write in cache.writes.items()}
        users, always = defaultdict(list), set(self.results).difference(own)
        for stage in self.stages if any(own.values()) else ():
            for producer in self.producers(stage):
                users[producer].append(stage)
        for stage in reversed(self.stages if any(own.values()) else ()):
            wholes = [x for target in stage.targets for x in self.wholes(target)]
            needs = [found.get(user, ()) for user in users[stage]]
            needs += [own.get(x, ()) for x in wholes if x in always or isinstance(x, Update)]
            shared = [x for x in needs[0] if all(x in need for need in needs)] if needs else []
            margins = (margin for x in wholes for margin in own.get(x, ()))
            found[stage] = tuple(dict.fromkeys([*shared, *margins]))
        return found

    @cached_property
    def backward(self) -> frozenset[Stage]:
        """The stages that only `updates` need: in training, those that compute gradients."""
        if not self.updates:
            return frozenset()
        given = set(self.results).difference(self.updates)
        last = [stage for x in given for stage in self.writers.get(x, ())]
        return frozenset(self.stages).difference(last, self._before(last))

    @cached_property
    def deferred(self) -> frozenset[Stage]:
        """Of those, the weight gradients and what follows them, which no layer depends on."""
        forms = ((stage, stage.form) for stage in self.backward)
        layers = [stage for stage, form in forms if form and (form.m or form.n)]
        return self.backward - self._before(layers)

    def _before(self, stages: Sequence[Stage]) -> set[Stage]:
        """All the stages that any of them depends on, directly or not."""
        found, pending = set[Stage](), list(stages)
        while pending:
            pending += (fresh := self.awaited(pending.pop()) - found)
            found |= fresh
        return found
