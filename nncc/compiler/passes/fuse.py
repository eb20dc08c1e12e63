"""Decides which tensors are stored, and composes all the others into their users.

Tensors are visited from the outputs back, so all the uses of one are known when its turn comes.
`_Fuser.fuses` is the rule, and `recompute_norms` then removes some of the stages that it leaves.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from nncc.base.dtypes import is_byte
from nncc.compiler.ir import algebra, scalar
from nncc.compiler.ir.algebra import Shape, Symbol
from nncc.compiler.ir.calls import Kernel, Recurrence, Result
from nncc.compiler.ir.functions import replaced
from nncc.compiler.ir.persistent import Update
from nncc.compiler.ir.products import (
    arrange,
    product_in,
    reads_only_constants,
    split_digits,
    volume,
)
from nncc.compiler.ir.program import Program
from nncc.compiler.ir.program.stage import Stage
from nncc.compiler.ir.program.traversal import reachable, sources_of
from nncc.compiler.ir.quantised.levels import dequantised, fill_of
from nncc.compiler.ir.rewrite import expand, substitute
from nncc.compiler.ir.scalar import Apply, Literal, Product, Reduce, Report, Test, Value
from nncc.compiler.ir.segments import terms_of
from nncc.compiler.ir.tensor import Input, Load, Map, Merged, Tensor, copy, loads
from nncc.compiler.passes import concats
from nncc.compiler.passes.norms import recompute_norms

MOST_LOADS = 160  # in one kernel, which bounds its code and its parameters
REPEATS = 4  # how often arithmetic may be redone to save a launch
FREE_WORK = 1 << 14  # or up to this many evaluations, which take less time than any launch


def fuse(program: Program) -> Program:
    tensors = reachable(program.results)
    readers = [x for x in tensors if not isinstance(x, Result) or x is x.call.results[0]]
    users = Counter(source for tensor in readers for source in sources_of(tensor))
    users.update(program.results)

    def own(x: Tensor) -> Tensor:
        """An output has the caller's layout and type, so it is a copy if anything reads it."""
        alone = isinstance(x, Map | Result) and users[x] == 1
        return x if alone or isinstance(x, Update) else copy(x)

    program = replace(program, outputs=tuple((name, own(x)) for name, x in program.outputs))
    # What follows a stored reduction is plain arithmetic, but only a trial shows which are stored.
    tensors = reachable(program.results)
    trial = _Fuser(tensors, set(program.results), set()).run()
    stored = {stage.targets[0] for stage in trial if scalar.reduces(*stage.bodies)}
    fuser = _Fuser(tensors, set(program.results), stored)
    return recompute_norms(replace(program, stages=fuser.run(), placed=fuser.placed))


@dataclass(frozen=True)
class _Traits:
    latest: tuple[int, int] = (0, 0)  # depth and serial of the deepest matrix product before it
    epilogue: bool = False  # it is that product, or an elementwise function of it
    statistic: bool = False  # it is a reduction, or an elementwise function of one
    decodes: bool = False  # it only unpacks constants or an 8-bit input


@dataclass(eq=False)
class _Group:
    """The kernel that will store `targets`, as it grows."""

    targets: tuple[Tensor, ...]
    bodies: tuple[Value, ...]
    call: Recurrence | Kernel | None = None
    definitions: dict[Value, Value] = field(default_factory=dict)
    members: list[Tensor] = field(default_factory=list)
    row: frozenset[Symbol] | None = None  # the axes on which its reductions depend
    loads: int = 0

    def row_of(self, load: Load) -> frozenset[Symbol]:
        return load.symbols.intersection(self.targets[0].axes)


@dataclass(frozen=True)
class _Use:
    group: _Group
    evaluations: int
    operand: bool  # of a matrix product or a recurrence, which loads each element many times
    weighted: bool = False  # that product's other factor is weights


class _Fuser:
    def __init__(self, tensors: list[Tensor], outputs: set[Tensor], stored: set[Tensor]) -> None:
        self.tensors, self.dense, self.stored = tensors, outputs, stored
        self.traits: dict[Tensor, _Traits] = {}
        self.uses: dict[Tensor, dict[tuple[_Group, Load], _Use]] = defaultdict(dict)
        self.groups: list[_Group] = []
        self.placed: dict[Tensor, tuple[Tensor, Shape]] = {}
        self.chosen: set[Tensor] = set()  # stored, for loads that choose among a Concat's parts
        for tensor in tensors:
            self.traits[tensor] = self.describe(tensor)
            if isinstance(tensor, Result) and isinstance(tensor.call, Kernel):
                self.dense.update(tensor.call.inputs)
            if isinstance(tensor, Update):
                self.placed[tensor.part] = tensor, tensor.corner

    def run(self) -> tuple[Stage, ...]:
        for tensor in reversed(self.tensors):
            uses = self.uses.pop(tensor, {})
            if isinstance(tensor, Result) and tensor is tensor.call.results[0]:
                bodies = tensor.call.bodies if isinstance(tensor.call, Recurrence) else []
                self.open(_Group(tuple(tensor.call.results), tuple(bodies), tensor.call))
            elif not isinstance(tensor, Map):
                continue
            elif tensor in self.dense or tensor in self.placed or not self.fuses(tensor, uses):
                self.store(tensor)
            else:
                for (_, load), use in uses.items():
                    self.inline(tensor, load, use)
        filled = [group for group in self.groups if group.call or group.targets[0].capacity]
        return tuple(map(_close, reversed(filled)))

    def describe(self, tensor: Tensor) -> _Traits:
        sources = {source: self.traits.get(source, _Traits()) for source in sources_of(tensor)}
        latest = max((traits.latest for traits in sources.values()), default=(0, 0))
        if not isinstance(tensor, Map):
            raw = tensor.steady or (isinstance(tensor, Input) and is_byte(tensor.dtype))
            return _Traits(latest, decodes=raw)
        if isinstance(tensor, Merged):
            return _Traits(latest)
        if product_in(tensor.body) is not None:
            return _Traits((latest[0] + 1, tensor.serial), epilogue=True)
        if scalar.reduces(tensor.body):
            return _Traits(latest, statistic=True)
        alike = {s: t for s, t in sources.items() if s.size == tensor.size and s not in self.stored}
        recent = [x for x in loads(tensor.body) if sources[x.tensor].latest == latest]
        follows = all(x.tensor in alike and alike[x.tensor].epilogue for x in recent)
        return _Traits(
            latest,
            epilogue=any(latest) and follows and not any(x.children for x in recent),
            statistic=any(traits.statistic for traits in alike.values()),
            decodes=all(traits.decodes for traits in sources.values()),
        )

    def fuses(self, tensor: Map, uses: dict[tuple[_Group, Load], _Use]) -> bool:
        """Whether to compute the tensor where it is used, and not store it."""
        traits = self.traits[tensor]
        groups = Counter(group for group, _ in uses)
        is_crowded = any(x.loads + count > MOST_LOADS for x, count in groups.items())
        if is_crowded or isinstance(tensor, Merged) or tensor in self.chosen:
            return False
        if len(groups) > 1 and _is_wave(tensor) and not any(x.operand for x in uses.values()):
            return False
        if not uses or traits.decodes or _is_window(tensor.body) or _dequantises(tensor):
            return True
        if _picks_matrices(tensor):
            return True
        if sources := self.choices(tensor, uses):
            self.chosen.update(sources)
            return True
        if any(use.operand for use in uses.values()):  # a scale can leave the sum, unless padded
            whole = all(isinstance(x.inside, Literal) for _, x in uses)
            return whole and not traits.epilogue and _is_mildly_scaled(tensor.body)
        if _is_free(tensor):
            return True
        if len(groups) > 1:
            return False
        (group, load), *others = uses
        root = self.traits[group.targets[0]]
        if traits.epilogue:  # so that a product's epilogue stays in its kernel
            same = root.epilogue and root.latest == traits.latest
            return same and not others and _keeps_shape(tensor, load, group.targets[0])
        if traits.statistic:  # computed once for each row of the kernel's outputs
            row = group.row_of(load)
            looped = any(symbol.serial for symbol in load.symbols) or load.children
            if others or looped or root.epilogue or group.row not in (None, row):
                return False
            return _distinct(load, row) <= tensor.capacity
        evaluations = sum(use.evaluations for use in uses.values())
        return evaluations <= max(REPEATS * tensor.capacity, FREE_WORK)

    def choices(self, tensor: Map, uses: dict[tuple[_Group, Load], _Use]) -> list[Tensor]:
        """The tensors among which the layers that read a Concat should choose by the channel.

        They do if its buffer would need copies of some parts, or be written in parts of sectors.
        """
        operands = [(load, use) for (_, load), use in uses.items() if use.operand]
        if not tensor.parts or not operands:
            return []
        parts, axis = concats.rejoined(tensor), concats.joined_axis(tensor)
        if not all(use.weighted and _sums_over(load, axis) for load, use in operands):
            return []
        free = self.placeable([part for part, _ in parts])
        if sum(map(self.has_kernel, free)) == len(parts) and concats.fills_sectors(tensor, parts):
            return []
        sources = [concats.viewed(part)[0] for part, _ in parts]
        inner = all(type(x) is Map and x not in self.dense and not x.steady for x in sources)
        few = (
            len(parts) <= concats.MOST_SOURCES
            and sum(map(self.has_kernel, sources)) >= len(parts) - 1
        )
        return sources if inner and few and concats.is_copied_in_vectors(tensor, parts) else []

    def placeable(self, parts: list[Tensor]) -> list[Tensor]:
        free = (x for x in parts if x not in self.dense and x not in self.placed)
        return [x for x in free if isinstance(x, Map) and parts.count(x) == 1]

    def has_kernel(self, tensor: Tensor) -> bool:
        """Whether storing it adds no launch."""
        traits, is_joined = self.traits[tensor], isinstance(tensor, Map) and bool(tensor.parts)
        return traits.epilogue or traits.statistic or is_joined

    def inline(self, tensor: Map, load: Load, use: _Use) -> None:
        group = use.group
        if self.traits[tensor].statistic and not _is_free(tensor) and not use.operand:
            group.row = group.row_of(load)
        group.definitions[load] = tensor.inlined(load.index)
        group.members.append(tensor)
        self.record(group.definitions[load], use)

    def store(self, tensor: Map) -> None:
        """A concatenation needs no kernel when its parts' own kernels can write into it."""
        whole: Tensor = tensor
        while whole in self.placed:
            whole = self.placed[whole][0]
        # The other readers of a tensor that was split would not want an output's layout.
        is_inner = tensor.parts and whole not in self.dense and not isinstance(tensor, Merged)
        parts = concats.rejoined(tensor) if is_inner else tensor.parts
        free = self.placeable([part for part, _ in parts])
        stored = sum(map(self.has_kernel, free))
        if not parts or (stored < len(parts) - 1 and not isinstance(tensor, Merged)):
            self.open(_Group((tensor,), (tensor.body,)))
            return
        for part, corner in parts:
            if part not in free:
                part = replace(copy(part), origin=tensor.origin)
                self.traits[part] = _Traits()
                self.open(_Group((part,), (part.body,)))
            self.placed[part] = tensor, corner

    def open(self, group: _Group) -> None:
        self.groups.append(group)
        for target, body in zip(group.targets, group.bodies, strict=False):
            self.record(body, _Use(group, target.capacity, group.call is not None))

    def record(self, body: Value, use: _Use) -> None:
        seen, stack = set(), [(body, use)]
        while stack:
            x, use = stack.pop()
            if (x, use) in seen or x in use.group.definitions:
                continue
            seen.add((x, use))
            if isinstance(x, Load):
                use.group.loads += (use.group, x) not in self.uses[x.tensor]
                earlier = self.uses[x.tensor].get((use.group, x), use)
                self.uses[x.tensor][use.group, x] = earlier if earlier.operand else use
            if isinstance(x, Reduce):
                outer = [s for s in x.symbols if s.serial or s in use.group.targets[0].axes]
                operand = use.operand or isinstance(x, Product)
                weighted = isinstance(x, Product) and any(map(reads_only_constants, x.factors))
                count = _distinct(x, outer) * terms_of(x)
                use = _Use(use.group, count, operand, weighted and not use.group.call)
            stack += [(child, use) for child in x.children]


def _close(group: _Group) -> Stage:
    tensors = sorted([*group.members, *group.targets], key=lambda tensor: tensor.serial)
    nodes = dict.fromkeys(tensor.origin for tensor in tensors if tensor.origin)
    bodies = tuple(expand(body, group.definitions) for body in group.bodies)
    return Stage(group.targets, bodies, tuple(nodes), group.call)


def _distinct(x: Value, axes: Iterable[Symbol]) -> int:
    """How many different values `x` has along the axes. A group's channels count as one."""
    dims = [dim for part in scalar.walk(x) for dim in part.dims]
    parts, digits = split_digits(list(axes), dims)
    return algebra.high(volume(substitute(x, digits).symbols.intersection(parts)))


def _sums_over(load: Load, axis: int) -> bool:
    """Whether a loop runs along that axis of the load, and along no other."""
    loop = algebra.only_atom(load.index[axis])
    others = algebra.symbols(*replaced(load.index, axis))
    return (
        isinstance(loop, Symbol) and bool(loop.serial) and not load.children and loop not in others
    )


def _is_window(body: Value) -> bool:
    """Whether it is a view of one tensor, which may be padded."""
    match body:
        case Apply(_, "where", (Test() as test, shown, fill)):
            padding = scalar.is_number(fill, 0) or fill is fill_of(body)
            return padding and not test.children and _is_window(shown)
    return isinstance(body, Load) and not body.children


def _is_wave(tensor: Map) -> bool:
    """Whether it is a table of sines or cosines that the build could not compute."""
    periodic = isinstance(tensor.body, Apply) and tensor.body.operator in ("sin", "cos")
    return periodic and not tensor.steady


def _picks_matrices(tensor: Map) -> bool:
    """Whether it gathers whole matrices of weights, which a product can read where they lie."""
    if not isinstance(load := tensor.body, Load) or not load.children or not load.tensor.steady:
        return False
    return (
        len(load.symbols.intersection(tensor.axes).difference(*(x.symbols for x in load.children)))
        >= 2
    )


def _dequantises(tensor: Map) -> bool:
    """If so, the bytes are stored, and each reader dequantises them."""
    if not (found := dequantised(tensor.body)) or not _is_window(found.levels):
        return False
    return all(x.tensor.capacity < tensor.capacity for x in loads(found.zero, found.scale))


def _is_mildly_scaled(body: Value) -> bool:
    """A large or small scale stays where it is: it may keep the operand within fp16's range."""
    if (scaled := scalar.as_scaled(body)) is None:
        return False
    return not isinstance(scale := scaled[1], Literal) or 2**-8 <= abs(scale.number) <= 2**8


def _is_free(tensor: Map) -> bool:
    """Whether it only picks elements of other tensors, which costs nothing to do again."""
    match tensor.body:
        case Apply(_, "where", (Report(), _, shown)) if _is_window(shown):
            return True  # or reporting would add a launch
    return _is_window(tensor.body) or all(map(_only_moves, scalar.walk(tensor.body)))


def _only_moves(x: Value) -> bool:
    if isinstance(x, Load):
        return not x.children
    return isinstance(x, Test | Literal) or (isinstance(x, Apply) and x.operator == "where")


def _keeps_shape(tensor: Map, load: Load, root: Tensor) -> bool:
    """Whether a matrix product keeps its batch size, seen through the views before `root`."""
    own, seen = product_in(tensor.body), product_in(tensor.inlined(load.index))
    if own is None or seen is own:
        return True
    batch = volume(arrange(own, tensor.axes).batch)
    return seen is not None and volume(arrange(seen, root.axes).batch) == batch
