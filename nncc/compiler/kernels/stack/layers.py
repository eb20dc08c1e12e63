"""Reads a stage as a layer that can run on a patch of an image: a convolution or a max pool."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

from nncc.base.dtypes import BFLOAT16, FLOAT16
from nncc.compiler.ir import algebra, scalar
from nncc.compiler.ir.algebra import Dim, Symbol, high
from nncc.compiler.ir.products import Axes, volume
from nncc.compiler.ir.program.stage import Stage
from nncc.compiler.ir.program.storage import Layouts, main_load
from nncc.compiler.ir.rewrite import spread, substitute
from nncc.compiler.ir.scalar import Apply, ElementIndex, Reduce, Test, Value
from nncc.compiler.ir.tensor import Load, Tensor, loads
from nncc.compiler.kernels.common.candidate import Context
from nncc.compiler.kernels.common.functors import elements, flat_vectors, vector_width
from nncc.compiler.kernels.common.planes import channelwise_window
from nncc.compiler.kernels.common.product import Gemm, with_packed_weights
from nncc.compiler.kernels.common.window import Window, WindowAxis, window_axis, window_of
from nncc.compiler.kernels.conv.filter import Filter, packed

Kind = Literal["dense", "grouped", "depthwise", "pool"]
VECTOR = 8  # the channels in 16 bytes
MOST_TAPS, LONGEST_STRIDE = 49, 4


class Pixel(NamedTuple):
    """The index or the shape of a tensor of images whose channels lie last."""

    image: Dim
    y: Dim
    x: Dim
    channel: Dim


@dataclass(frozen=True, eq=False)
class Layer:
    """All its values are over the window's axes and `n`."""

    stage: Stage
    kind: Kind
    window: Window
    n: Symbol  # the channel that it writes
    place: Load
    layouts: Layouts
    gemm: Gemm | None = None
    groups: int = 1
    holes: int = 0  # a bit for each element in a row of the window that has no weight

    @property
    def target(self) -> Tensor:
        return self.stage.targets[0]

    @cached_property
    def source(self) -> Load | None:
        """What lies under the window, if that is a whole tensor with zeros around it."""
        match self.window.pixel:
            case Load() as load:
                pass
            case Apply(_, "where", (Test() as test, Load() as load, fill)):
                if not scalar.is_number(fill, 0) or {*test.dims} != {*load.inside.dims}:
                    return None
            case _:
                return None
        window, index = self.window, pixel_of(load.index, load.tensor, self.layouts)
        if not index or load.children or load.tensor.steady:
            return None
        shape, extents = shape_of(load.tensor, self.layouts), [x.extent for x in window.channels]
        channel = algebra.flatten([x.dim for x in window.channels], extents)
        pads = _origin(window.y) - index.y, _origin(window.x) - index.x
        same = index.image, index.channel, shape.channel, shape.image
        own = self.index.image, channel, volume(window.channels), volume(window.images)
        return load if same == own and all(isinstance(x, int) for x in pads) else None

    @property
    def index(self) -> Pixel:
        index = pixel_of(self.place.index, self.target, self.layouts)
        assert index is not None
        return index

    @cached_property
    def pads(self) -> tuple[int, int]:
        """The rows above and the columns to the left of its source."""
        source, (y, x) = self.source, self.window.axes
        index = source is not None and pixel_of(source.index, source.tensor, self.layouts)
        return (high(_origin(y) - index.y), high(_origin(x) - index.x)) if index else (0, 0)

    @property
    def reads_padding(self) -> bool:
        return self.source is not None and not scalar.is_number(self.source.inside, 1)

    @cached_property
    def others(self) -> list[Load]:
        """The activations that its epilogue reads."""
        return [x for x in loads(self.gemm.epilogue) if not x.tensor.steady] if self.gemm else []

    def is_residual(self, load: Load) -> bool:
        """Whether it reads the very pixel and channel that the layer writes."""
        return pixel_of(load.index, load.tensor, self.layouts) == self.index


def _origin(axis: WindowAxis) -> Dim:
    return axis.coordinate.dim if axis.coordinate.top != 0 else 0


def pixel_of(index: tuple[Dim, ...], tensor: Tensor, layouts: Layouts) -> Pixel | None:
    """A tensor with three axes has one row of pixels."""
    ordered = [index[axis] for axis in layouts[tensor].order]
    if len(ordered) == 3:
        ordered.insert(1, 0)
    return Pixel(*ordered) if len(ordered) == 4 else None


def shape_of(tensor: Tensor, layouts: Layouts) -> Pixel:
    last = pixel_of(tuple(n - 1 for n in tensor.shape), tensor, layouts)
    assert last is not None
    return Pixel(*(n + 1 for n in last))


def piece_of(pixel: Value, channels: Axes, layouts: Layouts) -> int:
    """The most channels that one load brings, of each activation in the formula."""

    def is_vector(load: Load, element: ElementIndex) -> bool:
        start = layouts.offset(load) - element.dim
        moving = algebra.symbols(start) | load.inside.symbols
        return element not in load.symbols or (
            start % element.extent == 0 and element not in moving
        )

    width = vector_width(volume(channels), VECTOR)
    while width > 1:
        element = elements(width)
        read = loads(substitute(pixel, flat_vectors(channels, element)))
        if all(x.tensor.steady or is_vector(x, element) for x in read):
            break
        width //= 2
    return width


def layer_of(stage: Stage, context: Context) -> Layer | None:
    if stage.call or len(stage.targets) > 1 or stage.targets[0].rank not in (3, 4):
        return None
    if context.program.counts_of(stage) or context.program.updated(stage):
        return None
    layer = _product(stage, context) if stage.form else _pool(stage, context.layouts)
    if layer is None:
        return None
    (y, x), (_, rows, columns, _) = layer.window.axes, layer.index
    aligned = all(
        (a.position.dim if a.position.top != 0 else 0) == b for a, b in ((y, rows), (x, columns))
    )
    small = y.taps * x.taps <= MOST_TAPS and max(y.stride, x.stride) <= LONGEST_STRIDE
    return layer if aligned and small else None


def _axes(place: Value, layouts: Layouts) -> tuple[Axes, Axes, Axes, Symbol] | None:
    """The symbols of the image, the row and the column, each if there is one, and the channel's."""
    if not isinstance(place, Load) or not place.tensor.capacity:
        return None
    index, found = pixel_of(place.index, place.tensor, layouts), list[Axes]()
    for dim, extent in zip(index or (), shape_of(place.tensor, layouts), strict=True):
        axis = algebra.only_atom(dim)
        if isinstance(axis, Symbol) and axis.extent == extent and extent != 1:
            found.append((axis,))
        elif extent == 1:
            found.append(())
    if len(found) < 4 or not found[3] or algebra.symbols(found[3][0].extent):
        return None
    return found[0], found[1], found[2], found[3][0]


def _pool(stage: Stage, layouts: Layouts) -> Layer | None:
    [target], [body] = stage.targets, stage.bodies
    place = target.at(*target.index)
    if not isinstance(body, Reduce) or body.operator != "maximum" or not isinstance(place, Load):
        return None
    if not isinstance(body.body, Load) or not (axes := _axes(place, layouts)):
        return None
    images, rows, columns, n = axes
    taps = layouts.sorted(body.variables, body.body)
    window = channelwise_window(body.body, (*rows, *columns), taps, (n,))
    layer = window and Layer(stage, "pool", replace(window, images=images), n, place, layouts)
    return layer if layer and layer.source is not None and not layer.reads_padding else None


def _product(stage: Stage, context: Context) -> Layer | None:
    gemm, layouts = context.analysed(with_packed_weights, stage), context.layouts
    if not gemm or gemm.form.has_gaps or not gemm.mma.kind:
        return None
    # What stays on the chip must be rounded as it would be in memory.
    if gemm.mma.a not in (FLOAT16, BFLOAT16) or layouts[gemm.target].dtype != gemm.mma.a:
        return None
    if len(gemm.form.batch) == 1 and gemm.form.n:
        gemm = _over_one_axis(gemm)
    if not isinstance(gemm.place, Load) or not (axes := _axes(gemm.place, layouts)):
        return None
    form, (images, rows, columns, n) = gemm.form, axes
    if (form.batch, form.n) == ((n,), ()):  # each group has one filter
        indices = (algebra.symbols(i) for load in loads(form.a) for i in load.index)
        if not any(n in x and x.intersection(form.k) for x in indices):
            return _depthwise(gemm, images, (*rows, *columns))
        gemm = _over_one_axis(gemm)
        form, [n] = gemm.form, gemm.form.n
    if form.n != (n,) or form.batch[1:] or not isinstance(gemm.place, Load):
        return None
    window = window_of(form.a, (*rows, *columns), form.k) or _one_tap(gemm, rows, columns)
    window = replace(window, images=images, channels=(*form.batch, *window.channels))
    if form.batch:
        return Layer(stage, "grouped", window, n, gemm.place, layouts, gemm, form.batch[0].high + 1)
    layer = Layer(stage, "dense", window, n, gemm.place, layouts, gemm)
    return layer if layer.source is not None else _packed(layer, gemm)


def _depthwise(gemm: Gemm, images: Axes, pixels: Axes) -> Layer | None:
    form, [n], layouts = gemm.form, gemm.form.batch, gemm.context.layouts
    window = channelwise_window(form.a, pixels, form.k, (n,))
    if window is None or not isinstance(gemm.place, Load):
        return None
    window = replace(window, images=images)
    return Layer(gemm.stage, "depthwise", window, n, gemm.place, layouts, gemm, n.high + 1)


def _over_one_axis(gemm: Gemm) -> Gemm:
    """A grouped layer with all its filters along N. They are zero for another group's inputs."""
    form, [group] = gemm.form, gemm.form.batch
    n = scalar.variable("n", volume((group, *form.n)))
    moved = spread((group, *form.n), n.dim)
    values = form.b, gemm.bias, gemm.epilogue, gemm.place
    b, bias, epilogue, place = (substitute(x, moved) for x in values)
    b = scalar.where(scalar.holds(group.dim - moved[group], moved[group] - group.dim), b, 0)
    return replace(gemm, form=replace(form, n=(n,), b=b), bias=bias, epilogue=epilogue, place=place)


def _one_tap(gemm: Gemm, rows: Axes, columns: Axes) -> Window:
    y, x = (window_axis(next(iter(axes), None)) for axes in (rows, columns))
    pixel = substitute(gemm.form.a, {axis.position: axis.coordinate.dim for axis in (y, x)})
    return Window((), y, x, gemm.form.k, pixel)


def _packed(layer: Layer, gemm: Gemm) -> Layer:
    """If the pixels of a stride fit in one vector, as in a network's first layer, they share it."""
    old, layouts = layer.window, layer.layouts
    count = high(volume(old.channels)) * old.x.stride
    if old.x.stride == 1 or old.x.dilation > 1 or count > VECTOR or old.x.taps > VECTOR:
        return layer
    weights = (layer.n,), gemm.form.b, scalar.holds()
    whole = Filter(old.images, old.y, old.x, old.channels, old.pixel, (), *weights, {})

    def arranged(shift: int) -> Filter:
        window = packed(whole, shift)
        return replace(window, channels=layouts.sorted(window.channels, main_load(window.pixel)))

    def merit(way: Filter) -> tuple[int, int]:
        return -way.x.taps, piece_of(way.pixel, way.channels, layouts)

    window = max(map(arranged, range(old.x.stride)), key=merit)
    holes = sum(
        1 << VECTOR * tap + k
        for tap in range(window.x.taps)
        for k in range(count)
        if scalar.is_number(
            substitute(window.present, {window.x.tap: tap} | spread(window.channels, k)), 0
        )
    )
    gemm = replace(gemm, form=replace(gemm.form, b=window.weight))
    return replace(layer, window=window, gemm=gemm, holes=holes)
