"""Runs each node's operator, which turns an ONNX graph into tensors."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import combinations
from typing import Any

from nncc.base.dtypes import FLOAT32, INT64, is_float8
from nncc.base.limits import MAX_UNROLLED_NODES
from nncc.base.type_rules import conversion
from nncc.compiler.ir import algebra, context, scalar
from nncc.compiler.ir.algebra import Shape, Symbol
from nncc.compiler.ir.calls import Count, Result
from nncc.compiler.ir.context import Context
from nncc.compiler.ir.functions import retyped
from nncc.compiler.ir.node import Node
from nncc.compiler.ir.persistent import Objective, Trained, masters
from nncc.compiler.ir.program import Program
from nncc.compiler.ir.quantised.nibbles import FourBits, weight
from nncc.compiler.ir.tensor import Input, Map, Tensor, compute, table
from nncc.compiler.onnx import loader
from nncc.compiler.onnx.branches import assuming, merged
from nncc.compiler.onnx.counts import with_own_counts
from nncc.compiler.onnx.faults import checked_labels, with_faults
from nncc.compiler.onnx.graph import Graph, Model, Reference, Size
from nncc.compiler.onnx.ports import Ports
from nncc.compiler.onnx.ranks import for_each_rank, with_fixed_rank
from nncc.compiler.onnx.registry import Registry
from nncc.compiler.onnx.scores import resolved
from nncc.compiler.onnx.states import KvCaches, find_kv_caches, with_state
from nncc.compiler.onnx.tables import Tables
from nncc.errors import NnccError
from nncc.plan import Dimension, LossTerm, Port

MOST_BRANCHES = 16
# What an operator raises for a node that it cannot lower. ValueError means an invalid node.
_REFUSALS = ValueError, NotImplementedError, TypeError, LookupError, ArithmeticError, AttributeError


def lower(model: Model, registry: Registry) -> Program:
    """Lowers the model. It starts again if two dimensions prove equal, or a state is a KV cache."""
    kv_caches: KvCaches | None = None
    while True:
        try:
            program, inputs_by_name = _lower(model, registry, kv_caches or KvCaches())
        except NnccError:
            _refuse_unsupported(model, registry)
            raise
        if kv_caches is None and (alike := _unify(program)):
            model = model.resized(alike)
        elif (kv_caches or KvCaches()) != (
            found := find_kv_caches(program, model.states, inputs_by_name, kv_caches)
        ):
            kv_caches = found
        else:
            return with_faults(with_state(program, model.states, inputs_by_name))


def unsupported(model: Model, registry: Registry) -> list[Node]:
    """The nodes, in branches and functions too, for which there is no operator."""

    def visit(body: Graph) -> Iterator[Node]:
        for node in body.nodes:
            defined = registry.find(node) or (node.domain, node.operator) in model.functions
            if not defined and not loader.has_function(node):
                yield node
            for attribute in node.attributes.values():
                yield from visit(attribute) if isinstance(attribute, Graph) else ()

    return [node for body in (model.graph, *model.functions.values()) for node in visit(body)]


@dataclass(frozen=True)
class Body:
    """A branch or a loop's body, as an operator receives it: call it with the body's inputs."""

    graph: Graph
    scope: _Scope

    def __call__(self, *inputs: Any) -> list[Any]:
        own, margins = dict[str, Any](), context.current.get().margins
        results = replace(self.scope, values=ChainMap(own, self.scope.values)).run(
            self.graph, inputs
        )
        for name, x in own.items() if self.scope.caller is None else ():
            self.scope.lowering.inner.setdefault(name, []).append((x, margins))
        return _with_fixed_ranks(self.graph, results)

    def repeated(self, iterations: int) -> Body:
        """The same body, known to be lowered `iterations` times. This enforces the limit early."""
        repeats = self.scope.repeats * iterations
        self.scope.lowering.require_below_limit(repeats * len(self.graph.nodes))
        return replace(self, scope=replace(self.scope, repeats=repeats))


@dataclass
class _Lowering:
    model: Model
    registry: Registry
    nodes: int = 0
    # The values of branches and loops, each with the margins under which it is computed.
    inner: dict[str, list[tuple[Any, Shape]]] = field(default_factory=dict)
    constants: dict[Graph, dict[str, Tensor | FourBits]] = field(default_factory=dict)

    @cached_property
    def tables(self) -> Tables:
        return Tables(self.model.kept)

    @cached_property
    def nested(self) -> dict[str, Any]:
        """The values inside branches and loops by name, or None where a name has several."""
        firsts = ((name, found[0][0], found) for name, found in self.inner.items())
        return {name: x if all(x is y for y, _ in found) else None for name, x, found in firsts}

    def branch_names(self) -> dict[Tensor, tuple[str, Shape]]:
        """Tensors that share a name, but lie in branches of which a run takes at most one."""
        return {
            x: (name, margins)
            for name, found in reversed(self.inner.items())
            if 1 < len(found) <= MOST_BRANCHES
            if all(any(-1 - m in b for m in a) for (_, a), (_, b) in combinations(found, 2))
            for x, margins in found
            if isinstance(x, Map | Result) and self.nested[name] is None
        }

    def require_below_limit(self, nodes: int) -> None:
        if self.nodes + nodes > MAX_UNROLLED_NODES:
            limit = f"the limit of {MAX_UNROLLED_NODES:,} nodes"
            raise NnccError(f"unrolled, the model is past {limit}")


@dataclass(frozen=True)
class _Scope:
    lowering: _Lowering
    values: MutableMapping[str, Any]
    caller: Mapping[str, Any] | None = None  # inside a function, the attributes of its call
    repeats: int = 1  # how many more times the enclosing loops are certain to lower it

    def run(self, body: Graph, inputs: Sequence[Any]) -> list[Any]:
        if body not in self.lowering.constants:
            self.lowering.constants[body] = {k: weight(v) for k, v in body.constants.items()}
        self.values.update(self.lowering.constants[body])
        self.values.update(zip(body.inputs, [*inputs, *[None] * len(body.inputs)], strict=False))
        state = context.current.get()
        outer = state.node
        for node in body.nodes:
            state.node = node if self.caller is None else outer
            self.run_node(node)
        state.node = outer
        return [self.values.get(name) for name in body.outputs]

    def run_node(self, node: Node) -> None:
        inputs = [self.values[name] if name else None for name in node.inputs]
        results = for_each_rank(partial(self.results_of, node), inputs)
        self.values.update(zip(node.outputs, results, strict=False))

    def results_of(self, node: Node, inputs: Sequence[Any]) -> list[Any]:
        try:
            self.lowering.require_below_limit(1)
            self.lowering.nodes += 1
            bound = replace(node, attributes=self.attributes(node))
            results = self.lowering.tables.lowered(bound, inputs, partial(self.call, bound, inputs))
            results = list(results) if type(results) in (list, tuple) else [results]
            if any(node.outputs[len(results) :]):
                raise NotImplementedError(
                    f"{node.operator} with {len(node.outputs)} outputs is not supported"
                )
        except NnccError as error:
            error.node = error.node or str(context.current.get().node)
            raise
        except _REFUSALS as error:
            origins = (
                _describe(*pair) for pair in zip(node.inputs, inputs, strict=True) if pair[0]
            )
            place = str(context.current.get().node)
            raise NnccError(str(error), node=place, hint="; ".join(origins)) from error
        return results

    def attributes(self, node: Node) -> dict[str, Any]:
        resolved = {
            name: (self.caller or {}).get(given.name) if isinstance(given, Reference) else given
            for name, given in node.attributes.items()
        }
        return {name: given for name, given in resolved.items() if given is not None}

    def call(self, node: Node, inputs: Sequence[Any]) -> Any:
        """Applies ONNX's type rules first, except to a model's functions and plugins' operators."""
        key, operator = (node.domain, node.operator), self.lowering.registry.find(node)
        own = operator.reference if operator else self.lowering.model.functions.get(key)
        types = tuple(x.dtype if isinstance(x, Tensor) else None for x in inputs)
        if own or not (casts := conversion(*key, node.version, types)):
            return self.apply(node, inputs)
        pairs = zip(inputs, casts.inputs, strict=True)
        results = self.apply(node, [x if to is None else x.cast(to) for x, to in pairs])
        return results if casts.result is None else results.cast(casts.result)

    def apply(self, node: Node, inputs: Sequence[Any]) -> Any:
        if operator := self.lowering.registry.find(node):
            bodies = {k: Body(v, self) for k, v in node.attributes.items() if isinstance(v, Graph)}
            return operator(node, inputs, {**node.attributes, **bodies})
        body = self.lowering.model.functions.get((node.domain, node.operator))
        types = [None if x is None else x.dtype for x in inputs]
        shapes = [() if x is None else x.shape for x in inputs]
        if not (body := body or loader.function_body(node, types, shapes)):
            raise NnccError(f"the operator {node.operator} is not supported")
        scope = replace(self, values={}, caller={**body.defaults, **node.attributes})
        return scope.run(body, inputs)


def _lower(
    model: Model, registry: Registry, kv_caches: KvCaches
) -> tuple[Program, dict[str, Tensor]]:
    """The program, and the tensor for each of the model's inputs."""
    state = Context(capacities=model.capacities)
    context.current.set(state)
    scope, ports = _Scope(_Lowering(model, registry), {}), Ports(model, kv_caches)
    try:
        inputs_by_name = {port.name: ports.declare(port) for port in model.inputs}
        trained = _trained(model, scope.lowering)
        if kv_caches.tokens:
            results = _decode_and_prefill(
                Body(model.graph, scope), inputs_by_name, ports.symbols[kv_caches.tokens]
            )
        else:
            results = scope.run(model.graph, [*inputs_by_name.values()])
            results = with_own_counts(_with_fixed_ranks(model.graph, results))
            scope.values.update(zip(model.graph.outputs, results, strict=True))
    except (TypeError, ValueError) as error:
        raise NnccError(str(error)) from error
    outputs = tuple(zip(model.graph.outputs, results, strict=True))
    for name, result in outputs:
        if not isinstance(result, Tensor):
            raise NnccError(f'the output "{name}" is not a tensor')
    for name, port in (*inputs_by_name.items(), *outputs):
        if is_float8(port.dtype):
            problem = f'"{name}" is {port.dtype}, which an input or an output cannot be'
            raise NnccError(
                problem, hint="cut the model at float tensors with --input and --output"
            )
    asked = model.training.terms if model.training else ()
    terms = tuple(resolved(term, model.graph, scope.values) for term in asked)
    program = Program(
        tuple(x for x in inputs_by_name.values() if isinstance(x, Input)),
        outputs,
        named={**scope.lowering.nested, **(scope.values or inputs_by_name | dict(outputs))},
        branch_names=scope.lowering.branch_names(),
        dimensions=ports.dimensions,
        counts=tuple(count for count in state.counts if isinstance(count, Count)),
        lengths=ports.lengths,
        usual_values=state.usual_values,
        checks=tuple(state.checks),
        requirements=state.requirements,
        notes=tuple(state.notes),
    )
    if not (training := model.training):
        return program, inputs_by_name
    with_criteria = [(x, scope.values[x.output]) for x in terms if x.criterion]
    targets = tuple(_target(*pair) for pair in with_criteria)
    checked = [checked_labels(x, *pair) for x, pair in zip(targets, with_criteria, strict=True)]
    [loss] = scope.run(training.loss(terms), checked)
    weights = {name: (x, model.graph.constants[name].dtype) for name, x in trained.items()}
    return replace(program, objective=Objective(loss, targets, weights, terms)), inputs_by_name


def _with_fixed_ranks(body: Graph, results: Sequence[Any]) -> list[Any]:
    return [
        with_fixed_rank(x, f'the output "{name}"')
        for name, x in zip(body.outputs, results, strict=True)
    ]


def _decode_and_prefill(body: Body, inputs: Mapping[str, Tensor], tokens: Symbol) -> list[Any]:
    """Lowers a decoder as two branches: one token needs other kernels than a prompt."""

    def single(x: Tensor) -> Tensor:
        shape = tuple(algebra.substitute(size, {tokens: 1}) for size in x.shape)
        return x if shape == x.shape else replace(compute(shape, x.at), origin=None)

    is_one, margin = scalar.holds(1 - tokens.dim), 1 - tokens.dim
    one = assuming(margin, partial(body, *map(single, inputs.values())), is_one)
    many = assuming(-1 - margin, partial(body, *inputs.values()), ~is_one)
    return [merged(table([is_one], ()), *pair) for pair in zip(one, many, strict=True)]


def _trained(model: Model, lowering: _Lowering) -> dict[str, Trained]:
    """The trained weights. It also records them among the graph's lowered constants."""
    arrays = model.graph.constants
    found = (
        masters({name: arrays[name] for name in model.training.weights}) if model.training else {}
    )
    lowering.constants[model.graph] = {
        name: retyped(found[name], array.dtype) if name in found else weight(array)
        for name, array in arrays.items()
    }
    return found


def _target(term: LossTerm, output: Tensor) -> Input:
    shape = list(output.shape)
    if term.axis is not None:
        del shape[term.axis]
        while len(shape) > 1 and shape[-1] == 1:
            shape.pop()
    return Input(tuple(shape), FLOAT32 if term.axis is None else INT64, term.target)


def _unify(program: Program) -> dict[Size, Size]:
    """Finds a dimension that must equal another or a number, and returns its replacement."""
    whole = {symbol.dim * symbol.scale: found for symbol, found in program.dimensions.items()}
    for condition, *others in program.requirements:
        sides = [whole.get(side, side) for side in (condition.left, condition.right)]
        match sorted(sides, key=lambda side: not isinstance(side, Dimension)):
            case _ if others or condition.relation != "==":
                continue
            case [Dimension(input=Port()), _] | [_, Dimension(input=Port())]:
                continue  # the caller must still pass this input's value
            case [Dimension() as a, int(size)] if size % a.step == 0:
                return {a: size}
            case [Dimension() as a, Dimension() as b]:
                step = math.lcm(a.step, b.step)
                low, high = -(-max(a.low, b.low) // step) * step, min(a.high, b.high) // step * step
                first = min(a, b, key=list(whole.values()).index)
                if low <= high:
                    both = replace(first, low=low, high=high, step=step) if low < high else low
                    return {a: both, b: both}
    return {}


def _describe(name: str, given: Any) -> str:
    if not isinstance(given, Tensor):
        return f'"{name}" is not a tensor'
    source = "an input" if isinstance(given, Input) else "weights" if given.known else None
    return f'"{name}" is {given}, {source or f"from {given.origin}"}'


def _refuse_unsupported(model: Model, registry: Registry) -> None:
    if nodes := unsupported(model, registry):
        kinds = sorted({f"{node.domain}.{node.operator}".lstrip(".") for node in nodes})
        raise NnccError(
            f"unsupported operator{'s' * (len(kinds) > 1)}: {', '.join(kinds)}",
            node=str(nodes[0]),
            hint="define it with --plugin, or cut the model around it with --input and --output",
        )
