"""From protobuf messages to the compiler's plain values."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, helper

from nncc.base.options import Options
from nncc.base.protos import (
    Body,
    describe,
    input_names,
    name_of,
    notes_of,
    operator_of,
    output_names,
    versions_of,
)
from nncc.compiler.ir.node import Node
from nncc.compiler.onnx.graph import Graph, Model, Reference, Training
from nncc.compiler.onnx.loader import losses
from nncc.compiler.onnx.loader.inputs import bind_inputs, require_tensor
from nncc.compiler.onnx.loader.sharing import Readers
from nncc.compiler.onnx.loader.states import state_pairs
from nncc.compiler.onnx.loader.tensors import array_of
from nncc.compiler.onnx.loader.trained import trained_names
from nncc.errors import NnccError
from nncc.plan import LOSS, LossTerm


def to_model(prepared: ModelProto, options: Options) -> Model:
    inputs, notes = bind_inputs(prepared.graph.input, options)
    for output in prepared.graph.output:
        require_tensor(output, "output")
    versions = versions_of(prepared)
    functions = {operator_of(f): to_graph(f, versions | versions_of(f)) for f in prepared.functions}
    graph = to_graph(prepared.graph, versions)
    notes, states = [*notes_of(prepared), *notes], state_pairs(prepared, options)
    model = Model(graph, inputs, functions, (*notes,), states, capacities=options.capacities)
    model = replace(model, kept=options.keep_fp32)
    return _with_training(model, prepared, options) if options.train else model


def _with_training(model: Model, prepared: ModelProto, options: Options) -> Model:
    versions = versions_of(prepared) | {losses.DOMAIN: 1}

    def loss(terms: Sequence[LossTerm]) -> Graph:
        nodes = losses.loss_nodes(prepared.graph, terms, total := f"{LOSS}/total")
        targets = tuple(term.target for term in terms if term.criterion)
        return Graph(targets, (total,), tuple(_node(node, versions) for node in nodes))

    functions = {operator_of(f): to_graph(f, versions_of(f)) for f in losses.loss_functions()}
    terms = tuple(losses.terms_of(prepared, options))
    names, readers = trained_names(prepared, options), Readers(prepared.graph)
    return replace(
        model,
        functions={**model.functions, **functions},
        notes=(*model.notes, *readers.notes(names)),
        training=Training({name: readers.of(name) for name in names}, terms, loss),
    )


def to_graph(body: Body, versions: Mapping[str, int]) -> Graph:
    ends = tuple(input_names(body)), tuple(output_names(body))
    nodes = tuple(_node(node, versions) for node in body.node)
    if isinstance(body, GraphProto):
        return Graph(*ends, nodes, constants={w.name: array_of(w) for w in body.initializer})
    defaults = {default.name: to_value(default, versions) for default in body.attribute_proto}
    return Graph(*ends, nodes, defaults=defaults)


def _node(node: NodeProto, versions: Mapping[str, int]) -> Node:
    domain, operator = operator_of(node)
    try:
        attributes = {item.name: to_value(item, versions) for item in node.attribute}
    except NnccError as error:
        error.node = error.node or describe(node)
        raise
    ends = tuple(node.input), tuple(node.output)
    return Node(operator, domain, versions[domain], name_of(node), *ends, attributes)


def to_value(attribute: AttributeProto, versions: Mapping[str, int]) -> Any:
    def plain(value: Any) -> Any:
        match value:
            case None:
                raise NnccError(f'attribute "{attribute.name}" has no type')
            case list():
                return tuple(map(plain, value))
            case bytes():
                return value.decode(errors="replace")
            case TensorProto():
                return array_of(value)
            case GraphProto():
                return to_graph(value, versions)
        # What is left describes sequences and optionals, whose operators are refused by name.
        return value if isinstance(value, int | float) else str(value)

    if attribute.ref_attr_name:
        return Reference(attribute.ref_attr_name)
    return plain(helper.get_attribute_value(attribute))
