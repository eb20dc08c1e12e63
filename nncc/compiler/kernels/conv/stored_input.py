"""A convolution that computes its input also stores it, if later layers read that too.

An example is a normalisation with a residual sum, which the next block's sum needs again.
"""

from __future__ import annotations

from nncc.compiler.ir import algebra, scalar
from nncc.compiler.ir.algebra import Symbol
from nncc.compiler.ir.products import volume
from nncc.compiler.ir.program.launch import Function
from nncc.compiler.ir.program.stage import Stage
from nncc.compiler.ir.rewrite import spread, substitute
from nncc.compiler.ir.scalar import Value
from nncc.compiler.ir.tensor import Load, loads
from nncc.compiler.kernels.common.functors import elements, given, in_vectors
from nncc.compiler.kernels.common.mma import Mma
from nncc.compiler.kernels.common.planes import BEYOND
from nncc.compiler.kernels.common.product import Gemm
from nncc.compiler.kernels.conv.filter import Filter


def shared_source(load: Load, gemm: Gemm) -> Stage | None:
    """The stage that writes what `load` reads, if this layer is the first of several readers.

    One that follows a product is left alone, since it may become a store of that one's epilogue.
    """
    program, tensor = gemm.context.program, load.tensor
    stage = next((x for x in program.writers.get(tensor, ()) if x.targets == (tensor,)), None)
    if not stage or tensor in program.dense or tensor in program.placed or program.counts_of(stage):
        return None
    latest = max(program.producers(stage), key=program.stages.index, default=None)
    is_first = program.readers[tensor][0] is gemm.stage
    if any(x.tensor is tensor for x in loads(gemm.epilogue, gemm.form.b)):
        return None
    return stage if is_first and not (latest and latest.form) else None


def stored_place(load: Load, window: Filter, gemm: Gemm) -> Value | None:
    """Where each pixel of the padded image belongs, if the windows cover the whole tensor."""
    tensor, mma, index = load.tensor, gemm.mma, list(load.index)
    if gemm.context.layouts[tensor].dtype != mma.a or volume(window.channels) % mma.vector != 0:
        return None
    pixel, others = window.pixel, {n for n, size in enumerate(tensor.shape) if size != 1}
    for axis in window.axes:
        if axis.overlap < 0 or not (found := _unpadded(load, axis.coordinate)):
            return None
        n, padding = found
        inside = scalar.variable("y", tensor.shape[n]).dim + padding
        pixel = substitute(pixel, {axis.coordinate: inside})
        index[n], others = axis.coordinate.dim - padding, others - {n}
    own = {(x.dim, x.extent) for x in (*window.images, *window.channels) if x.top != 0}
    is_whole = len(own) == len(others) and own == {(index[n], tensor.shape[n]) for n in others}
    return tensor.at(*index) if is_whole and isinstance(pixel, Load) else None


def _unpadded(load: Load, coordinate: Symbol) -> tuple[int, int] | None:
    """The axis that it runs along, and the padding before that, whether zeros or a reflection."""
    for n, (index, axis) in enumerate(zip(load.index, load.tensor.axes, strict=True)):
        spare = algebra.low(coordinate.extent - axis.extent)
        for padding in range(spare + 1 if coordinate in algebra.symbols(index) else 0):
            if algebra.substitute(index, {coordinate: axis.dim + padding}) == axis.dim:
                return n, padding
    return None


def storing(place: Value, window: Filter, mma: Mma) -> Function:
    """Stores one vector of a pixel, unless that is padding."""
    element, count = elements(mma.vector), volume(window.channels)
    channel = in_vectors("k", count + mma.vector, element)
    target = substitute(place, window.inputs(BEYOND) | spread(window.channels, channel))
    assert isinstance(target, Load)
    guard = target.inside & scalar.holds(count - 1 - channel)
    return Function(given("pixel", mma.a, element), element, target=target, guard=guard)
