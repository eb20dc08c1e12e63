"""The parameters that a template passes to its generated functions, and formulas over them."""

from collections.abc import Sequence

from nncc.base.dtypes import FLOAT32, DType, computed_as
from nncc.compiler.ir import scalar
from nncc.compiler.ir.algebra import Dim, Symbol, divide, intern, only_atom, unflatten
from nncc.compiler.ir.products import volume
from nncc.compiler.ir.rewrite import spread, substitute
from nncc.compiler.ir.scalar import ElementIndex, Operand, Value, Variable
from nncc.compiler.ir.tensor import Load

Place = dict[Symbol, Dim]  # a formula's axes, in terms of a function's parameters


def vector_width(extent: Dim, widest: int) -> int:
    """The widest vector, a power of two, that provably divides the extent."""
    return widest if extent % widest == 0 else vector_width(extent, widest // 2)


def parameter(name: str, extent: Dim) -> Symbol:
    return intern(Symbol, name, 0, extent - 1)


def elements(width: int) -> ElementIndex:
    return intern(ElementIndex, "e", 0, width - 1)


def in_vectors(name: str, count: Dim, element: ElementIndex) -> Dim:
    """The index of one of `count` elements, given a parameter that counts whole vectors."""
    return parameter(name, count // element.extent).dim * element.extent + element.dim


def flat(**named: Sequence[Symbol]) -> Place:
    """Each group of axes as the digits of one parameter."""
    groups = (spread(axes, parameter(name, volume(axes)).dim) for name, axes in named.items())
    return {axis: dim for group in groups for axis, dim in group.items()}


def flat_vectors(axes: Sequence[Symbol], element: ElementIndex) -> Place:
    """The axes as the digits of the parameter `vector` and an element of that vector."""
    return spread(axes, in_vectors("vector", volume(axes), element))


def given(name: str, dtype: DType, element: ElementIndex, convert: bool = False) -> Value:
    """A vector that the template passes to the function."""
    text = f"{name}[{'e' if element.top else 0}]"
    # It must depend on some symbol, or it would be taken for a constant.
    moves = element if element.top else parameter(name, 2)
    widened = convert and computed_as(dtype) == FLOAT32
    return Variable(dtype, f"float({text})" if widened else text, (moves.dim,))


def padded(x: Value, axes: Sequence[Symbol], position: Dim, fill: Operand = 0) -> Value:
    """`x` at a position along the axes, and the fill past their end."""
    inside = scalar.holds(volume(axes) - 1 - position)
    return scalar.where(inside, substitute(x, spread(axes, position)), fill)


def picked(choice: Dim, options: Sequence[Value]) -> Value:
    """The option with this number."""
    result = options[0]
    for n, option in enumerate(options[1:], 1):
        result = scalar.where(scalar.holds(choice - n), option, result)
    return result


def inlined(body: Value, load: Load) -> Value:
    """The formula of a tensor, at the element that `load` reads."""
    return substitute(body, dict(zip(load.tensor.axes, load.index, strict=True)))


def axes_at(whole: Value, other: Value) -> Place | None:
    """Where `whole` walks a tensor with one axis for each of its own, those at `other`."""
    if not isinstance(whole, Load) or not isinstance(other, Load):
        return None
    found = {}
    for index, extent, wanted in zip(whole.index, whole.tensor.shape, other.index, strict=True):
        axis = only_atom(index)
        if isinstance(axis, Symbol) and axis.extent == extent and axis not in found:
            found[axis] = wanted
        elif extent != 1:
            return None
    return found


def in_fragments(k: Dim, element: ElementIndex, warp_n: int, width: int) -> tuple[Dim, Dim, Dim]:
    """Which weight is an element of a warp's k-th vector, for one step of the mma loop.

    That is its column, which of the step's two vectors along K it is in, and its place there.
    """
    # A lane gets a word from each vector of the pair, for one column in each of two n8 tiles.
    sixteen, holder, held, word = unflatten(k, (warp_n // 16, 4, 2, 4))
    half, second, in_word = unflatten(element.dim, (2, 2, per_word := element.extent // 4))
    # The lane `holder` of each four gets two accumulators of an n8 tile, and wants neighbours.
    own, within = divide(4 * sixteen + 2 * half + held, width)
    return (4 * own + holder) * width + within, second, word * per_word + in_word
