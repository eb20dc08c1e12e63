"""The ways to lay a convolution's window over the K and N axes of the tensor cores."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil

from nncc.compiler.ir import scalar
from nncc.compiler.ir.algebra import Dim, high
from nncc.compiler.ir.products import volume
from nncc.compiler.ir.program.storage import Layouts, main_load
from nncc.compiler.ir.quantised.levels import masked
from nncc.compiler.ir.rewrite import spread, substitute
from nncc.compiler.ir.scalar import ElementIndex, Value
from nncc.compiler.ir.tensor import Load
from nncc.compiler.kernels.common.functors import elements, flat_vectors, parameter, vector_width
from nncc.compiler.kernels.common.mma import Mma
from nncc.compiler.kernels.conv.filter import Filter, folded, packed, phased, unrolled
from nncc.compiler.kernels.conv.layers import Layers

LONGEST_ROW = 4  # in vectors, of a window that is unrolled: one thread gathers all its elements


@dataclass(frozen=True)
class Convolution:
    """Layers, with the window as their kernel slides it."""

    layers: Layers
    window: Filter
    fold: int  # the pixels of the output at one position of that window
    layouts: Layouts

    @property
    def mma(self) -> Mma:
        return self.layers.gemm.mma

    @cached_property
    def vectors(self) -> int:
        """Of 16 bytes in a pixel. An odd number makes one long round, so a large one is padded."""
        count = ceil(high(volume(self.window.channels)) / self.mma.vector)
        return count + count % 2 * (count > 3)

    @property
    def steps(self) -> int:
        """Along K, for one row of the window. Each takes two vectors."""
        return ceil(self.window.x.taps * self.vectors / 2)

    def pixel(self, element: ElementIndex, k: Dim | None = None) -> Value:
        """The k-th piece of a pixel. Padding fills its last vector."""
        if k is None:
            k = parameter("k", self.vectors * self.mma.vector // element.extent).dim
        place, channels = k * element.extent + element.dim, self.window.channels
        pixel = substitute(self.window.pixel, spread(channels, place))
        return masked(scalar.holds(volume(channels) - 1 - place), pixel)

    @cached_property
    def piece(self) -> ElementIndex:
        """The longest piece of a pixel that is one load."""

        def is_vector(element: ElementIndex) -> bool:
            load = main_load(self.pixel(element))
            whole = load is not None and element not in load.inside.symbols
            return whole and self.is_contiguous(load, element)

        return _widest(vector_width(volume(self.window.channels), self.mma.vector), is_vector)

    @property
    def group_size(self) -> int:
        """The threads that copy one pixel: as many as read a cache line of it together."""
        return vector_width(self.vectors, 8) if self.piece.extent == self.mma.vector else 1

    @cached_property
    def place(self) -> Value:
        """The element that the convolution writes."""
        return substitute(self.layers.gemm.place, self.window.replaced)

    @cached_property
    def output_width(self) -> int:
        """The widest vector of the epilogue. None lies across the end of a row of the image."""
        form, inner = self.layers.gemm.form, self.window.n
        if form.m[-1].extent % self.fold != 0:
            [phase] = set(inner).difference(form.n)
            inner = inner[inner.index(phase) + 1 :]

        def is_vector(element: ElementIndex) -> bool:
            place = substitute(self.place, flat_vectors(self.window.n, element))
            return self.is_contiguous(main_load(place), element)

        return _widest(vector_width(volume(inner), 8), is_vector).high + 1

    def is_contiguous(self, load: Load | None, element: ElementIndex) -> bool:
        if load is None:
            return False
        start = self.layouts.offset(load) - element.dim
        return start % element.extent == 0 and element not in scalar.value(start).symbols


def _widest(width: int, works: Callable[[ElementIndex], bool]) -> ElementIndex:
    element = elements(width)
    return element if width == 1 or works(element) else _widest(width // 2, works)


def arrangements(layers: Layers) -> Iterator[Convolution]:
    """As it is, by phases, folded if filters are few, and packed or unrolled if channels are."""

    def arranged(window: Filter, fold: int) -> Convolution:
        """With its channels and its outputs in the order of memory."""
        place = main_load(substitute(layers.gemm.place, window.replaced))
        channels = layouts.sorted(window.channels, main_load(window.pixel))
        window = replace(window, channels=channels, n=layouts.sorted(window.n, place))
        return Convolution(layers, window, fold, layouts)

    window, layouts = layers.window, layers.gemm.context.layouts
    thin = volume(window.channels) % layers.gemm.mma.vector != 0
    filters, dense = high(volume(window.n)), window.x.dilation == 1
    if layers.stored is None and (by_phases := phased(window)):
        yield arranged(by_phases, 1)
    folds = sorted({1, 2, 4, 8, 16 // filters if 2 < filters < 8 else 1})
    for fold in folds if dense and not layers.pool else (1,):
        if fold > 1 and fold * filters > (256 if thin else 32):
            break
        wide = folded(window, fold) if fold > 1 else window
        if thin and dense and wide.x.stride > 1:
            ways = (arranged(packed(wide, shift), fold) for shift in range(min(wide.x.stride, 4)))
            found = min(ways, key=lambda way: (way.window.x.taps, -way.piece.high))
        else:
            found = arranged(wide, fold)
        if layers.pool and found.output_width == 1:  # a pool compares its values in pairs
            continue
        yield found
        if thin and fold <= 2 and wide.x.taps > 1:
            row = arranged(unrolled(wide), fold)
            yield from [row] * (row.steps < found.steps and row.vectors <= LONGEST_ROW)
