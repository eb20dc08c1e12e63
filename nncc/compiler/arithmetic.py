"""How much of a program's multiplying is done in each type, and which layers were raised."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from nncc.base.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32, computed_as
from nncc.base.options import Options, Precision, Raised
from nncc.compiler.ir import algebra, scalar
from nncc.compiler.ir.node import Node
from nncc.compiler.ir.products import Axes, volume
from nncc.compiler.ir.program import Program
from nncc.compiler.ir.program.stage import Stage
from nncc.compiler.ir.program.traversal import reachable
from nncc.compiler.ir.quantised.blocks import rounded_rows_in
from nncc.compiler.ir.quantised.levels import dequantised
from nncc.compiler.ir.scalar import Product
from nncc.compiler.ir.tensor import Map
from nncc.plan import Arithmetic


def arithmetic_of(program: Program) -> tuple[Arithmetic, ...]:
    """The model's own products, at the dimensions' upper bounds, from the largest share down."""
    counts = Counter[Precision]()
    for stage in program.stages:
        for target, body in zip(stage.targets, stage.bodies, strict=False):
            for product in (x for x in scalar.walk(body) if isinstance(x, Product)):
                outputs = volume(product.symbols.intersection(target.axes))
                if precision := _precision(program, stage, product):
                    counts[precision] += 2 * algebra.high(outputs) * algebra.high(product.extent)
    return tuple(Arithmetic(*pair) for pair in counts.most_common() if pair[1])


def precisions_by_node(program: Program) -> dict[Node, list[Precision]]:
    """For each node that has a matrix product, the precisions of the products in its stages."""
    layers, found = product_nodes(program), defaultdict[Node, list[Precision]](list)
    for stage in program.stages:
        products = (x for x in scalar.walk(*stage.bodies) if isinstance(x, Product))
        precisions = [own for x in products if (own := _precision(program, stage, x))]
        for node in layers.intersection(stage.nodes):
            found[node] += precisions
    return dict(found)


def loosest_precision(programs: Sequence[Program], options: Options) -> Precision:
    """What was asked for, unless the model's own types are coarser."""
    stored = {p.layouts[x].dtype for p in programs for launch in p.launches for x in launch.buffers}
    if options.precision in ("int8", "bf16"):
        return options.precision
    return "bf16" if BFLOAT16 in stored else "fp16" if FLOAT16 in stored else options.precision


def raised_layers(program: Program, options: Options) -> tuple[Raised, ...]:
    """In running order. Only the build's search knows why a layer is not int8."""
    halves = {x.name: x for x in options.raised if x.to != "fp32"}
    layers = product_nodes(program) if halves or program.raised else set()

    def raised() -> Iterator[Raised]:
        for stage in program.stages:
            for name in (str(node) for node in stage.nodes if node in layers):
                if stage in program.raised:
                    yield Raised(name, "fp32", program.raised[stage])
                elif name in halves:
                    yield halves[name]

    return tuple({x.name: x for x in raised()}.values())


def product_nodes(program: Program) -> set[Node]:
    maps = (x for x in reachable(program.results) if isinstance(x, Map))
    found = {x.origin for x in maps if any(isinstance(y, Product) for y in scalar.walk(x.body))}
    found |= {x.origin for stage in program.stages if stage.call for x in stage.targets}
    return {node for node in found if node}


def product_origins(program: Program) -> dict[Axes, Node]:
    """The node of each product, by the variables of its sum, which fusion leaves as they are."""
    maps = (x for x in reachable(program.results) if isinstance(x, Map))
    found = ((y, x.origin) for x in maps for y in scalar.walk(x.body))
    return {y.variables: node for y, node in found if isinstance(y, Product) and node}


def _precision(program: Program, stage: Stage, product: Product) -> Precision | None:
    """None for doubles and wide integers, which no flag changes."""
    if product.dtype == INT32:
        return "int8" if all(map(dequantised, product.factors)) else None
    if rounded_rows_in(product) is not None:
        return "int8"
    return program.precisions.get(stage, "fp32") if computed_as(product.dtype) == FLOAT32 else None
