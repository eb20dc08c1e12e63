"""Joins scheduled entry points into one plan, over one set of weights and one arena."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from nncc.base.dtypes import INT32, Array
from nncc.base.identifiers import Names
from nncc.base.options import Options
from nncc.compiler.accounts import Accounts
from nncc.compiler.arithmetic import loosest_precision
from nncc.compiler.codegen.emit import Emitter
from nncc.compiler.estimates import Estimator, gpu_in_words
from nncc.compiler.ir import algebra, persistent
from nncc.compiler.ir.algebra import Dim, Symbol
from nncc.compiler.ir.calls import Count
from nncc.compiler.ir.persistent import Alias, Persistent, Trained, Update
from nncc.compiler.ir.program import Program
from nncc.compiler.ir.program.labels import Labels
from nncc.compiler.ir.program.launch import Launch
from nncc.compiler.ir.program.roles import constant_roles
from nncc.compiler.ir.tensor import Constant, Input, Load, Map, Piece, Tensor
from nncc.compiler.kernels.common.target import target_for
from nncc.compiler.onnx.loader.losses import LOSS_OPERATORS
from nncc.compiler.passes.memory import aligned
from nncc.plan import (
    HOST_NAMES,
    Buffer,
    Cache,
    Camera,
    Dimension,
    Entry,
    Fault,
    Plan,
    Port,
    Size,
    Space,
    State,
    View,
    gradient_name,
)
from nncc.plan import Launch as PlannedLaunch


@dataclass(frozen=True)
class Compiled:
    plan: Plan
    sources: Mapping[str, str]  # by their paths in the project
    weights: Mapping[str, Array]  # by their buffers' identifiers
    program: Program  # that of `run`, after the last pass


def link(
    programs: Sequence[Program],
    options: Options,
    reserved: Mapping[str, Constant | Persistent] | None = None,
) -> Compiled:
    """The first program is the entry point `run`. `reserved` buffers come first in their spaces."""
    project = _Project(programs, options)
    entries = [_Entry(program, project) for program in programs]
    for label, tensor in (reserved or {}).items():
        entries[0].share(tensor, label)
    run, *others = [entry.describe() for entry in entries]
    plan = Plan(
        name=options.name,
        precision=loosest_precision(programs, options),
        archs=options.archs,
        capability=options.capability,
        dimensions=run.dimensions,
        constraints=run.constraints,
        inputs=run.inputs,
        outputs=run.outputs,
        buffers=tuple(sorted(project.buffers, key=lambda x: x.space not in ("input", "output"))),
        launches=run.launches,
        weights_bytes=project.sizes["weights"],
        workspace_bytes=max(program.workspace_bytes for program in programs),
        states=run.states,
        cameras=tuple(_cameras(programs[0])),
        persistent_bytes=project.sizes["persistent"],
        entries=tuple(others),
        tolerance=options.tolerance,
        caches=tuple(map(entries[0].cache, programs[0].caches)),
        faults=project.faults,
        fault_buffer=project.fault_buffer,
        estimated_for=gpu_in_words(project.target),
    )
    project.emitter.headers.update(["ops/solver.cuh"] * bool(project.sizes["training"]))
    constants = ((x, name) for x, name in project.shared.items() if isinstance(x, Constant))
    weights = {name: programs[0].layouts[x].holding(x.array) for x, name in constants}
    return Compiled(plan, project.emitter.sources(), weights, programs[0])


class _Project:
    """What the entry points share."""

    def __init__(self, programs: Sequence[Program], options: Options) -> None:
        dimensions = (
            symbol.name for x in programs for symbol in (*x.dimensions, *x.lengths, *x.rings)
        )
        self.names, self.labels = Names([*HOST_NAMES.split(), *dimensions]), Names()
        self.emitter, self.target = Emitter(options.name), target_for(options)
        self.buffers: list[Buffer] = []
        self.shared: dict[Tensor, str] = {}  # weights and persistent buffers
        self.inputs: dict[Tensor, Port] = {}
        self.sizes = {"weights": 0, "persistent": 0, "training": 0}
        self.titles = _trained_titles(programs[0])  # by the names that training gives its buffers

        # Each fault has a flag, at the start of persistent memory. Checks of sizes come first.
        run, launches = programs[0], (launch for program in programs for launch in program.launches)
        checks = tuple(Fault(x.message, str(x.node), x.overflow) for x in run.checks)
        self.faults = checks + tuple(fault for launch in launches for fault in launch.faults)
        self.fault_buffer = self.names.take("faults") if self.faults else None
        self.flagged = 0
        if self.fault_buffer:
            size, layout = INT32.itemsize * len(self.faults), str([len(self.faults)])
            self.buffers.append(Buffer(self.fault_buffer, "persistent", "int32", size, 0, layout))
            self.sizes["persistent"] = aligned(size)
        if run.fault is not None:
            self.shared[run.fault.buffer] = self.flags("size", len(checks))

    def flags(self, label: str, count: int) -> str:
        """Declares the buffer that holds the flags of the next `count` faults."""
        name, word = self.names.take(f"{label} faults"), INT32.itemsize
        place = word * count, word * self.flagged, str([count]), self.fault_buffer
        self.buffers.append(Buffer(name, "persistent", "int32", *place))
        self.flagged += count
        return name


class _Entry:
    def __init__(self, program: Program, project: _Project) -> None:
        self.program, self.layouts, self.project = program, program.layouts, project
        self.labels = Labels(program)
        self.accounts = Accounts(program, self.labels)
        sizes = (*program.dimensions, *program.stored_sizes)
        self.estimator = Estimator(program, project.target)
        self.cached = {x.part: (cache, x) for cache in program.caches for x in cache.writes}
        self.identifiers: dict[Tensor | Symbol, str] = {symbol: symbol.name for symbol in sizes}

    def describe(self) -> Entry:
        program = self.program
        counters = [(name, count.counter) for count, name in _public_counts(program).items()]
        for count in (x for x in program.counts if x.counter not in dict(counters).values()):
            label = count.name.rstrip("_")
            self.identifiers[count.counter] = self.share(Persistent((), INT32, label), label)
        inputs = tuple(map(self.input, program.inputs))
        outputs = tuple(self.port(*pair, "output") for pair in (*program.outputs, *counters))
        states = tuple(
            State(name, x.buffer.name, self.share(x.buffer, f"{x.buffer.name} state"))
            for name, x in program.outputs
            if isinstance(x, Update) and x.buffer in program.inputs
        )
        labels = [self.project.labels.take(label) for label in self.labels.launches()]
        launches = tuple(map(self.launch, program.launches, labels))
        found = self.dimensions(), program.constraints, inputs, outputs, launches, states
        return Entry(program.name, *found)

    def declare(
        self, tensor: Tensor, label: str, space: Space, offset: int = 0, within: str | None = None
    ) -> str:
        storage, size = self.layouts[tensor], self.layouts.bytes(tensor)
        name = self.project.names.take(label)
        self.project.buffers.append(
            Buffer(name, space, storage.dtype.name, size, offset, str(storage), within)
        )
        return name

    def share(self, tensor: Constant | Persistent, label: str) -> str:
        project = self.project
        if isinstance(tensor, Trained):
            return self.share(tensor.memory, project.titles[tensor.memory.name])
        if isinstance(tensor, Alias) and tensor not in project.shared:
            name = self.share(tensor.of, label)
            if tensor.shape != tensor.of.shape:
                whole = next(x for x in project.buffers if x.identifier == name)
                offset = whole.offset + tensor.start * tensor.dtype.itemsize
                name = self.declare(tensor, label, whole.space, offset, whole.identifier)
            project.shared[tensor] = name
        if tensor not in project.shared:
            space: Space = "weights" if isinstance(tensor, Constant) else tensor.space
            project.shared[tensor] = self.declare(tensor, label, space, project.sizes[space])
            project.sizes[space] += aligned(self.layouts.bytes(tensor))
        return project.shared[tensor]

    def input(self, tensor: Input) -> Port:
        """Entry points that take the same input give it the same identifier."""
        if tensor not in self.project.inputs:
            self.project.inputs[tensor] = self.port(tensor.name, tensor, "input")
        self.identifiers[tensor] = self.project.inputs[tensor].identifier
        return self.project.inputs[tensor]

    def port(self, name: str, tensor: Tensor, space: Space) -> Port:
        self.identifiers[tensor] = identifier = self.declare(tensor, name, space)
        pitch = str(tensor.pitch) if isinstance(tensor, Input) and tensor.pitch else None
        counts = algebra.symbols(*tensor.shape).intersection(self.program.counts)
        largest = _sizes([algebra.largest(size, counts) for size in tensor.shape] if counts else ())
        node, named = tensor.origin, self.program.named
        loss = bool(
            node
            and node.operator in LOSS_OPERATORS
            and named.get(node.outputs[0]) is named.get(name)
        )
        usual = self.program.usual_values.get(name) if space == "input" else None
        details = pitch, loss, largest, None if usual is None else _size(usual)
        return Port(name, identifier, tensor.dtype.name, _sizes(tensor.shape), *details)

    def identify(self, launch: Launch, label: str, layers: Sequence[str]) -> None:
        """Declares the buffers that no earlier launch has used. `layers` names its functors."""
        roles: dict[Tensor, str] = {}
        for functor, layer in zip(launch.functors, layers, strict=True):
            roles = {x: f"{layer} {role}" for x, role in constant_roles(functor).items()} | roles
        for tensor in (x for x in launch.buffers if x not in self.identifiers):
            match tensor:
                case Constant():
                    name = self.share(tensor, roles.get(tensor, f"{label} constant"))
                case (Persistent() as buffer) | Update(buffer=buffer):
                    name = self.share(buffer, self.project.titles.get(buffer.name, buffer.name))
                case _:
                    title = self.labels.activation(tensor, label)
                    name = self.declare(tensor, title, "arena", self.program.offsets[tensor])
            self.identifiers[tensor] = name

    def launch(self, launch: Launch, label: str) -> PlannedLaunch:
        identifiers = self.identifiers
        layers = [self.labels.functor(functor, launch) for functor in launch.functors]
        self.identify(launch, label, layers)
        written = [self.layouts[target].buffer for target in launch.targets]
        blocks = algebra.largest(launch.blocks, self.program.stored_sizes)
        taken = algebra.product(algebra.clamp(margin + 1, 0, 1) for margin in launch.when)
        named = (x for x in (*launch.targets, *self.completed(launch)) if x in self.labels.titles)
        viewed = (
            x
            for x in named
            if set(self.program.branch_names.get(x, ("", ()))[1]) <= set(launch.when)
        )
        flags = [self.project.flags(label, len(launch.faults))] if launch.faults else []
        nodes, moved = self.accounts.nodes(launch), self.accounts.bytes_moved(launch)
        return PlannedLaunch(
            name=label,
            kernel=self.project.emitter.add(launch, label, layers, self.program, identifiers),
            kind=launch.kind,
            nodes=tuple(dict.fromkeys(map(str, nodes))),
            grid=(f"({blocks}) * ({taken})" if launch.when else _size(blocks), 1, 1),
            threads=launch.threads,
            shared_bytes=launch.shared_bytes,
            cluster=(launch.cluster, 1, 1),
            arguments=(*(identifiers[x] for x in launch.arguments), *flags),
            writes=tuple(identifiers[x] for x in launch.buffers if x in written),
            results=(*map(self.view, viewed), *self.transposed_views(launch)),
            operations=launch.operations,
            bytes=moved,
            tile=launch.tile,
            mma=launch.mma,
            reason=launch.reason,
            roundings=self.accounts.roundings(launch),
            when=" and ".join(algebra.Notation().comparisons(launch.when)),
            estimate=self.estimator.estimate(launch, nodes, moved),
        )

    def completed(self, launch: Launch) -> list[Tensor]:
        """The tensors whose last piece it stores. A launch may also keep a piece to itself."""
        program = self.program
        wholes = [program.placed[x][0] for x in launch.targets if isinstance(x, Piece)]
        later = program.launches[program.launches.index(launch) + 1 :] if wholes else ()
        unfinished = {y for other in later for x in other.targets for y in program.wholes(x)}
        pieces = {x: {y for stage in program.writers[x] for y in stage.targets} for x in wholes}
        return [x for x in pieces if x not in unfinished and pieces[x] <= program.stored]

    def view(self, tensor: Tensor) -> View:
        storage = self.layouts[tensor]
        shape, start = self.program.unpadded.get(tensor, tensor.shape), storage.start
        if (
            tensor in self.cached
        ):  # the model's output is the whole cache, and not only the new rows
            cache, write = self.cached[tensor]
            shape, start = cache.writes[write].shape, 0
        place = _sizes(shape), _sizes(storage.strides), _size(start)
        name, buffer = self.labels.titles[tensor], self.identifiers[storage.buffer]
        return View(name, buffer, *place, clamped=tensor in self.program.clamped)

    def transposed_views(self, launch: Launch) -> Iterator[View]:
        """What the launch stores transposed for a TopK, under its name, so that checks see it."""
        for x in launch.targets:
            for_top_k = x.origin and x.origin.operator == "TopK" and x not in self.labels.titles
            if not (for_top_k and isinstance(x, Map) and isinstance(load := x.body, Load)):
                continue
            source, storage = load.tensor, self.layouts[x]
            others = (other for other in self.program.launches if other is not launch)
            is_new = isinstance(source, Map) and not any(source in y.targets for y in others)
            functors: dict[Dim, Dim] = {0: 0, **dict(zip(x.index, storage.strides, strict=True))}
            is_permuted = source.size == x.size and functors.keys() >= set(load.index)
            if is_new and is_permuted and source in self.labels.titles:
                strides = [functors[i] for i in load.index]
                place = _sizes(source.shape), _sizes(strides), _size(storage.start)
                yield View(self.labels.titles[source], self.identifiers[storage.buffer], *place)

    def cache(self, cache: persistent.Cache) -> Cache:
        memory = cache.before.memory
        assert isinstance(memory, Persistent)
        place = _sizes(cache.before.shape), _sizes(self.layouts[memory].strides)
        ring = cache.before.ring
        starts = (x.counter for x in self.program.rings if ring and x.dim == ring.start)
        return Cache(
            cache.output,
            View(memory.name, self.share(memory, memory.name), *place),
            memory.dtype.name,
            next((self.share(x, x.name) for x in starts), None),
        )

    def dimensions(self) -> tuple[Dimension, ...]:
        counted = (
            Dimension(x.name, x.name, x.low, x.high, counter=self.identifiers[x.counter])
            for x in self.program.counts
        )
        lengths = (
            replace(found, kept=self.share(x.counter, x.counter.name))
            for x, found in self.program.lengths.items()
        )
        return *self.program.dimensions.values(), *lengths, *counted


def _trained_titles(program: Program) -> dict[str, str]:
    if not program.objective:
        return {}
    labels = Labels(program)
    found = {name: labels.parameter(name) for name in program.objective.weights}
    masters = {name: f"{label} master" for name, label in found.items()}
    return masters | {gradient_name(name): f"{label} grad" for name, label in found.items()}


def _public_counts(program: Program) -> dict[Count, str]:
    """The counts that a run returns, each named after the first output that it sizes."""
    names: dict[Count, str] = {}
    taken = {*program.named, *(x.name for x in program.inputs), *dict(program.outputs)}
    for output, x in program.outputs:
        counted = [(axis, algebra.symbols(size)) for axis, size in enumerate(x.shape)]
        counted = [(axis, found) for axis, found in counted if not found.isdisjoint(program.counts)]
        for axis, found in counted:
            for count in (c for c in program.counts if c in found and c not in names):
                name = f"{output}_count" + f"_axis{axis}" * (len(counted) > 1)
                while name in taken:
                    name += "_"
                taken.add(names.setdefault(count, name))
    return {count: names[count] for count in program.counts if count in names}


def _size(dim: Dim) -> Size:
    return dim if isinstance(dim, int) else str(dim)


def _sizes(dims: Sequence[Dim]) -> tuple[Size, ...]:
    return tuple(map(_size, dims))


def _cameras(program: Program) -> Iterator[Camera]:
    origins = (x.origin for x in program.named.values() if isinstance(x, Tensor))
    for node in dict.fromkeys(
        x for x in origins if x and (x.domain, x.operator) == ("nncc", "Frame")
    ):
        name, chroma, *_ = *node.inputs, None
        sizes = zip(node.attributes["scaled"], program.named[name].shape[1:], strict=False)
        scale = [scaled / given for scaled, given in sizes]
        yield Camera(name, chroma, (*scale[::-1],), (*node.attributes["corner"][::-1],))
