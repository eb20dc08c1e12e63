"""Collects the candidates of the kernel families, and ranks those that run the same stages."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from math import inf

from nncc.compiler.ir.algebra import Shape
from nncc.compiler.ir.program.choices import Choice, Configuration, TuningKey
from nncc.compiler.ir.program.launch import Launch
from nncc.compiler.ir.program.selection import Rankings, Selection, Variant
from nncc.compiler.ir.program.stage import Stage
from nncc.compiler.kernels.common.candidate import Candidate, Context, Declined, Offers
from nncc.compiler.kernels.common.cost import LAUNCH_TIME, Time
from nncc.compiler.kernels.common.tuning import Tuning, describes
from nncc.compiler.kernels.families import FAMILIES

MOST_SLOWDOWN = 3  # of a candidate by itself, if it is to be tried in a shared launch


@dataclass(frozen=True, eq=False)
class Candidates:
    """All the ways to run the same stages."""

    stages: tuple[Stage, ...]
    offered: Sequence[Candidate]
    measured: frozenset[Choice]  # those of their choices that the tuning file names
    guard: Shape  # of the branch that the stages belong to
    declined: Sequence[str] = ()  # why some families offered nothing
    _built: dict[Candidate, tuple[Launch, ...]] = field(default_factory=dict)

    def best(self) -> Candidate:
        """The one that a flag demands, or else that was measured, or else the cheapest."""
        return self._cheapest

    @cached_property
    def _cheapest(self) -> Candidate:
        return min(self._allowed, key=lambda x: x.cost)

    @cached_property
    def _allowed(self) -> list[Candidate]:
        """Those that agree best with the flags and the tuning file."""
        tuned = {choice.key for choice in self.measured}

        def rank(x: Candidate) -> tuple[bool, int, bool]:
            agrees = [c in self.measured for c in x.choices if c.key in tuned] if tuned else []
            return not x.demanded_by, agrees.count(False), not any(agrees)

        first = min(ranks := [*map(rank, self.offered)])
        return [x for x, own in zip(self.offered, ranks, strict=True) if own == first]

    def select(self) -> Selection:
        best = self.best()
        launches = self._launches(best)
        return Selection(self.stages, launches, self._rankings(), best.cost, self._variants)

    def _variants(self) -> list[Variant]:
        best = self.best()
        return [
            Variant((x.cost.usage,), partial(self._select_to_share, x))
            for x in self._allowed
            if x.block and isinstance(x.cost, Time) and x.takes_prologue == best.takes_prologue
            if x.cost <= MOST_SLOWDOWN * best.cost
        ]

    def _select_to_share(self, chosen: Candidate) -> Selection:
        return Selection(self.stages, self._launches(chosen), self._rankings(chosen))

    def _launches(self, best: Candidate) -> tuple[Launch, ...]:
        """Each candidate is built at most once, because building packs its weights."""
        if best not in self._built:
            reason = (why := self._reason(best)) and f"{best.method}: {why}"
            # Tuning charges the time of each launch to all the choices that led to it.
            built = (replace(x, choices=x.choices or best.choices) for x in best.build())
            self._built[best] = tuple(
                replace(x, reason=reason or x.reason, when=self.guard) for x in built
            )
        return self._built[best]

    def _reason(self, best: Candidate) -> str:
        """Why its method was chosen. It is empty if there was nothing to choose from."""
        costs: dict[str, float] = {}
        for x in (x for x in self.offered if x.choices):
            method = _method(x)
            costs[method] = min(x.cost, costs.get(method, x.cost))
        if best.demanded_by or len(costs) < 2:
            return best.demanded_by or "; ".join(self.declined)
        cheapest = min(costs, key=costs.__getitem__)
        if self.measured & {*best.choices} and _method(best) != cheapest:
            return "measured by nncc tune"
        return "estimated " + ", ".join(f"{name} {cost:.1f} us" for name, cost in costs.items())

    def _rankings(self, sharing: Candidate | None = None) -> Rankings:
        """The configurations of each tuning key that has several, by their estimated costs."""
        found: dict[TuningKey, dict[Configuration, None]] = defaultdict(dict)
        demanded = [x for x in self.offered if x.demanded_by]
        for candidate in sorted(demanded or self.offered, key=partial(_rank, sharing)):
            for choice in candidate.choices:
                found[choice.key][choice.configuration] = None
        return {key: tuple(ranked) for key, ranked in found.items() if len(ranked) > 1}


def collect_candidates(context: Context, taken: Set[Stage] = frozenset()) -> list[Candidates]:
    """Those for each stage alone, and for each group of stages that a family can fuse.

    The stages that are `taken` have been selected already.
    """
    found: dict[tuple[Stage, ...], Candidates] = {}
    for stage in (x for x in context.program.stages if x not in taken):
        offers = [*_offers(stage, context)]
        declined = [offer.reason for offer in offers if isinstance(offer, Declined)]
        groups: dict[tuple[Stage, ...], list[Candidate]] = {(stage,): []}
        for offer in (offer for offer in offers if isinstance(offer, Candidate)):
            if taken.isdisjoint(offer.stages):
                groups.setdefault(offer.stages, []).append(offer)
        guard = context.program.guards.get(stage, ())
        for stages, offered in groups.items():
            if choice := next((x.apart for x in offered if x.apart), None):
                offered[:] = (_as_method_of(choice.key, x) for x in offered)
                offered.append(_unfused([found[x,] for x in stages], choice))
            reasons = declined if len(stages) == 1 else ()
            measured = _measured(offered, context.tuning)
            found[stages] = Candidates(stages, offered, measured, guard, reasons)
    return [*found.values()]


def _offers(stage: Stage, context: Context) -> Offers:
    """Each family can see what those before it ask, and spare a search that could not win."""
    for family in FAMILIES:
        yield from (offers := [*family.candidates(stage, context)])
        alone = (x.cost for x in offers if isinstance(x, Candidate) and len(x.stages) == 1)
        context.least[stage] = min([context.least.get(stage, inf), *alone])


def _method(candidate: Candidate) -> str:
    first = candidate.choices[0]
    return str(first.configuration) if first.key.about == "method" else candidate.method


def _rank(sharing: Candidate | None, x: Candidate) -> tuple[bool, float]:
    """One that shares a launch comes first. Others with its block could save that launch too."""
    return x is not sharing, x.cost - LAUNCH_TIME * bool(sharing and x.block == sharing.block)


def _as_method_of(key: TuningKey, x: Candidate) -> Candidate:
    """Families that fuse the same stages share one key, so that `nncc tune` can compare them."""
    if not x.apart or x.apart.key == key:
        return x
    return replace(x, choices=(Choice(key, x.choices[0].configuration), *x.choices[1:]))


def _unfused(alone: Sequence[Candidates], choice: Choice) -> Candidate:
    """Runs each stage by itself, so that `nncc tune` can measure that against their fusion."""

    def build() -> list[Launch]:
        launches = (launch for x in alone for launch in x.select().launches)
        return [replace(launch, choices=(choice, *launch.choices)) for launch in launches]

    stages, cost = tuple(x.stages[0] for x in alone), sum(x.best().cost for x in alone)
    return Candidate(str(choice.configuration), stages, cost, build, (choice,))


def _measured(offered: Sequence[Candidate], tuning: Tuning) -> frozenset[Choice]:
    choices = [choice for x in offered for choice in x.choices] if tuning.entries else []
    stored = {key: tuning.configuration(key) for key in {choice.key for choice in choices}}
    return frozenset(
        x for x in choices if (data := stored[x.key]) and describes(data, x.configuration)
    )
