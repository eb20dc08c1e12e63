"""Which nodes a launch runs, what it moves and what it rounds, for reports and checks."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from nncc.base.dtypes import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    SIXTEEN_BITS,
    DType,
    computed_as,
    is_byte,
    is_float,
)
from nncc.compiler.arithmetic import product_nodes, product_origins
from nncc.compiler.ir import algebra
from nncc.compiler.ir.algebra import Dim, high
from nncc.compiler.ir.calls import Length
from nncc.compiler.ir.node import Node
from nncc.compiler.ir.persistent import Persistent, Update
from nncc.compiler.ir.products import product_in, volume
from nncc.compiler.ir.program import Program
from nncc.compiler.ir.program.labels import Labels
from nncc.compiler.ir.program.launch import Launch
from nncc.compiler.ir.program.stage import Stage
from nncc.compiler.ir.program.traversal import reachable
from nncc.compiler.ir.quantised.blocks import rounded_rows_in
from nncc.compiler.ir.scalar import Lookup, Reduce, as_scaled, reduces, walk
from nncc.compiler.ir.tensor import Input, Load, Map, Merged, Pinned, Tensor, loads
from nncc.compiler.kernels.common.footprints import (
    Box,
    boxes_read,
    bytes_touched,
    in_buffer,
    whole_box,
)
from nncc.plan import Format, Rounding

_FORMATS: dict[DType, Format] = {FLOAT16: "float16", BFLOAT16: "bfloat16", FLOAT32: "tf32"}


@dataclass(frozen=True)
class Accounts:
    program: Program
    labels: Labels

    def bytes_moved(self, launch: Launch) -> int:
        functions = [f for functor in launch.functors for f in functor.functions.values()]
        read, layouts = self._usual_reads(launch), self.program.layouts
        rare = {layouts[x.tensor].buffer for x in loads(*(f.value for f in functions if f.rare))}
        # Of a cache or the result of an If, it writes its own part and not the largest.
        own = {self.program.whole(x): x for x in launch.targets if self.program.whole(x) is not x}
        own = {x: part for x, part in own.items() if isinstance(x, Update | Merged)}
        sizes = {
            x: self._bytes_of(own[x], []) if x in own else self._bytes_of(x, read[x])
            for x in launch.buffers
            if x in read or x not in rare
        }
        for x, boxes in self._boxes(launch).items():
            if x in sizes and x not in own and not isinstance(x, Persistent | Update):
                sizes[x] = min(sizes[x], bytes_touched(x, boxes, self.program))
        return sum(sizes.values())

    def _boxes(self, launch: Launch) -> dict[Tensor, list[Box]]:
        """By buffer, what its stages read and write. A functor's own indices span whole tiles."""
        program, found = self.program, defaultdict(list)
        stages = {x for functor in launch.functors for x in program.stages_of(functor)}
        stages.update(x for target in launch.targets for x in program.writers.get(target, ()))
        boxes = [*boxes_read(body for stage in stages for body in stage.bodies)]
        used = {x.tensor for reads in self._usual_reads(launch).values() for x in reads}
        entire = {*launch.targets, *(launch.call.inputs if launch.call else ())}
        entire |= used.difference(x for x, _ in boxes)
        for x, box in (*boxes, *((x, whole_box(x)) for x in entire)):
            if x in used or x in entire:
                found[program.whole(x)].append(in_buffer(x, box, program))
        return found

    def nodes(self, launch: Launch) -> list[Node]:
        """Those that it runs. Winograd and split reductions give one stage several launches."""
        program, stages = self.program, self.program.scratch_stages
        parts = [stages[x] for x in launch.buffers if x in stages]
        idle = set[Node]()
        for stage in parts:
            reducing = [node for node in stage.nodes if node in self._reducing]
            before = _ancestors(reducing, stage.nodes)
            if stage.targets[0] not in launch.targets:  # a later launch has the epilogue
                idle.update(set(stage.nodes).difference(reducing, before))
            summed = loads(*(x for x in walk(*stage.bodies) if isinstance(x, Reduce)))
            inputs = {program.layouts[x.tensor].buffer for x in summed if not x.tensor.steady}
            if inputs.isdisjoint(self._usual_reads(launch)):  # an earlier one has the prologue
                idle.update(before)
        return [node for node in launch.nodes if node not in idle] or [*launch.nodes]

    def roundings(self, launch: Launch) -> tuple[Rounding, ...]:
        """Its products in reduced precision, and what it holds in 16 bits with no view of it."""
        operands = {node: self._reduced[node] for node in launch.nodes if node in self._reduced}
        results: dict[Node, Format] = {}
        viewed = self.labels.titles.keys() & launch.targets
        passing = (x for node in launch.nodes for x in self._unstored.get(node, ()))
        for tensor in (x for x in (*launch.targets, *launch.on_chip, *passing) if x not in viewed):
            dtype = self.program.layouts[tensor].dtype
            if tensor.origin and dtype != computed_as(dtype):
                results[tensor.origin] = _FORMATS[dtype]
        for x in (x for x in launch.buffers if isinstance(x, Pinned) and x in self.program.retyped):
            to = _FORMATS.get(self.program.retyped[x], "float16")
            operands |= {y: to for y in launch.nodes if x.names.intersection(y.inputs)}
        masked = {x.origin for x in self.program.clamped.difference(viewed) if x in launch.targets}
        stages = (x for target in launch.targets for x in self.program.writers.get(target, ()))
        blocks = dict(self._blocks[x] for x in stages if x in self._blocks)

        def rounding(x: Node, to: Format) -> Rounding:
            more = self._scaled.get(x, ()), blocks.get(x, 0)
            return Rounding(str(x), to, x in masked, x in operands, x in results, *more)

        return tuple(rounding(*pair) for pair in (operands | results).items())

    def _usual_reads(self, launch: Launch) -> defaultdict[Tensor, list[Load]]:
        """By buffer, all its accesses but those that recompute a result which is not finite."""
        functions = (f for functor in launch.functors for f in functor.functions.values())
        found = defaultdict(list)
        for load in loads(*(x for f in functions if not f.rare for x in f.roots)):
            found[self.program.layouts[load.tensor].buffer].append(load)
        return found

    @cached_property
    def _reducing(self) -> set[Node]:
        maps = (x for x in reachable(self.program.results) if isinstance(x, Map))
        found = (x.origin for x in maps if reduces(x.body))
        return {node for node in found if node}

    def _bytes_of(self, buffer: Tensor, read: list[Load]) -> int:
        """All of it, unless data, a KV cache's length or an image's pitch picks what is read."""
        layouts = self.program.layouts
        used = (algebra.symbols(*load.index) for load in read)
        picked = all(any(isinstance(x, Lookup | Length) for x in some) for some in used)
        if not read or not (picked or (isinstance(buffer, Input) and is_byte(buffer.dtype))):
            return layouts.bytes(buffer)
        count = sum(map(self._elements_read, set(read)))
        return min(count * layouts[buffer].dtype.itemsize, layouts.bytes(buffer))

    def _elements_read(self, load: Load) -> int:
        """At most one for each value of its variables, and at most the size of each axis."""

        def count(index: Sequence[Dim]) -> int:
            moving = Load(load.dtype, tuple(index), load.tensor).symbols
            return high(
                volume(
                    moving.difference(
                        self.program.dimensions, self.program.lengths, self.program.rings
                    )
                )
            )

        sizes = zip(load.index, load.tensor.shape, strict=True)
        return min(count(load.index), math.prod(min(count([i]), high(n)) for i, n in sizes))

    @cached_property
    def _unstored(self) -> dict[Node | None, list[Tensor]]:
        """The results of integer products that a launch keeps to itself, by their origins."""
        stored, found = self.program.stored, defaultdict(list)
        exact = (x for x in self.program.stages if x.form and not is_float(x.form.a.dtype))
        for x in (stage.targets[0] for stage in exact if stage.targets[0] not in stored):
            found[x.origin].append(x)
        return found

    @cached_property
    def _reduced(self) -> dict[Node, Format]:
        """The sums of 8-bit floats count as TF32, since some tensor cores keep 13 bits of them."""
        products = product_nodes(self.program)
        return {
            node: _FORMATS[SIXTEEN_BITS.get(precision, FLOAT32)]
            for stage, precision in self.program.precisions.items()
            for node in products.intersection(stage.nodes)
        }

    @cached_property
    def _blocks(self) -> dict[Stage, tuple[Node, int]]:
        """For a product whose activations become bytes, its node and how many share a scale."""
        products = ((x, product_in(x.bodies[0])) for x in self.program.stages if x.form)
        found = [(x, y, rounded_rows_in(y)) for x, y in products if y is not None]
        sizes = [(x, y.variables, rows.block) for x, y, rows in found if rows is not None]
        origins = product_origins(self.program) if sizes else {}
        return {stage: (origins[k], block) for stage, k, block in sizes}

    @cached_property
    def _scaled(self) -> dict[Node, tuple[str, ...]]:
        """By reduced product, the float tensors that it loads with a scale."""
        found, titles = dict[Node, tuple[str, ...]](), self.labels.titles
        for stage in (x for x in self.program.precisions if x.form):
            factors = (stage.form.a, stage.form.b) if stage.form else ()
            read = (x.tensor for x in loads(*(x for x in factors if as_scaled(x))))
            floats = (x for x in read if self.program.layouts[x].dtype == FLOAT32 and not x.steady)
            names = tuple(titles[x] for x in floats if x in titles)
            found |= {node: names for node in stage.nodes if node in self._reduced}
        return found


def _ancestors(last: Sequence[Node], nodes: Sequence[Node]) -> set[Node]:
    """The other `nodes` from which the `last` ones compute. The nodes are in running order."""
    needed, found = {name for node in last for name in node.inputs}, set()
    for node in reversed(nodes):
        if node not in last and needed.intersection(node.outputs):
            found.add(node)
            needed.update(node.inputs)
    return found
