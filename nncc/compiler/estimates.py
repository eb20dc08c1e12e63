"""For reports: what the cost model makes of each launch, and what missed a fast kernel."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from nncc.base.devices import DEVICES
from nncc.base.options import Precision
from nncc.compiler.arithmetic import precisions_by_node
from nncc.compiler.ir import algebra
from nncc.compiler.ir.node import Node
from nncc.compiler.ir.products import volume
from nncc.compiler.ir.program import Program
from nncc.compiler.ir.program.launch import Launch
from nncc.compiler.ir.program.stage import Stage
from nncc.compiler.ir.scalar import Apply, Product, Reduce, walk
from nncc.compiler.ir.tensor import Load, Tensor, loads
from nncc.compiler.kernels.attention.pattern import LARGEST_HEAD, match
from nncc.compiler.kernels.common.cost import LAUNCH_TIME, RESOURCES
from nncc.compiler.kernels.common.target import Target
from nncc.plan import Estimate

_SMALL_PRODUCT = 1 << 20  # operations, below which no kernel would be much faster than a launch
_MOST_BETWEEN = 3  # stages between a softmax and a product, such as a mask, a cast or a transpose
_MOVES = "cast", "retype", "where", "report"  # the operators of a formula that computes nothing


@dataclass(frozen=True)
class Estimator:
    program: Program
    target: Target

    def estimate(self, launch: Launch, nodes: list[Node], bytes_moved: int) -> Estimate:
        """Layers that share a launch save its overhead, as they did when they were selected."""
        device, time = self.target.device, LAUNCH_TIME
        times = Counter[str]({"launch overhead": LAUNCH_TIME})
        for usage in (usages := [x.usage for x in launch.functors if x.usage]):
            time += usage.time(self.target) - LAUNCH_TIME
            cycles = zip(RESOURCES, usage.cycles(self.target), strict=True)
            times.update({resource: count / device.megahertz for resource, count in cycles})
        if not usages:  # Of a hand-written kernel, only the size of its buffers is known.
            time += bytes_moved / device.gigabytes_per_second / 1e3
        bound = max(times, key=times.__getitem__) if usages else "not modelled"
        precisions = dict.fromkeys(x for node in nodes for x in self._precisions.get(node, ()))
        return Estimate(round(time, 2), bound, tuple(precisions), tuple(self._missed(launch)))

    @cached_property
    def _precisions(self) -> dict[Node, list[Precision]]:
        return precisions_by_node(self.program)

    def _missed(self, launch: Launch) -> Iterator[str]:
        stages = [*dict.fromkeys(x for t in launch.targets for x in self._writers(t))]
        if not launch.calls_templates or not stages:
            return
        run = (x for functor in launch.functors for x in self.program.stages_of(functor))
        reasons = map(self._unfused_attention, dict.fromkeys((*stages, *run)))
        yield from dict.fromkeys(filter(None, reasons))
        if launch.is_generic:
            yield from dict.fromkeys(filter(None, map(self._untiled_product, stages)))
            if all(map(self._only_moves, stages)):
                yield "it only moves data, which no other launch could take over"
        elif launch.kind == "gemm" and not launch.mma and self.target.tensor_cores:
            in_fp32 = all("fp32" in self._precisions.get(x, ["fp32"]) for x in launch.nodes)
            if in_fp32 and launch.operations >= _SMALL_PRODUCT:
                yield "it multiplies without tensor cores, which --precision tf32 or fp16 would use"

    def _writers(self, tensor: Tensor) -> list[Stage]:
        return [*self.program.writers.get(tensor, ())]

    def _unfused_attention(self, softmax: Stage) -> str | None:
        """For a softmax whose scores are stored between two matrix products, why they are."""
        if softmax.form or not _is_softmax(softmax):
            return None
        before, after = self._nearest_product(softmax, False), self._nearest_product(softmax, True)
        if not (before and before.form and after and after.form):
            return None
        if before.targets[0] not in self.program.stored:
            return None
        if any(all(x.tensor.steady for x in loads(form.b)) for form in (before.form, after.form)):
            return None  # A layer with weights, as around a detector's distribution of distances.
        program, heads = self.program, (volume(before.form.k), volume(after.form.n))
        if not all(program.private_writer(x.targets[0]) for x in (before, softmax)):
            why = "something else needs its scores or its softmax too"
        elif not all(isinstance(size, int) for size in heads):
            why = "the size of its heads varies"
        elif (widest := max(map(algebra.high, heads))) > LARGEST_HEAD:
            why = f"its heads have {widest} channels, and the kernel takes up to {LARGEST_HEAD}"
        elif program.precisions.get(before) != program.precisions.get(after):
            why = "its two matrix products differ in precision"
        elif program.counts_of_outputs(after):
            why = "the data decides its sizes"
        elif match(after, program):
            why = "separate launches were estimated or measured to be faster"
        else:
            why = "more than a scale, a mask and a softmax lies between its matrix products"
        return f"attention did not fuse, so its scores go through memory, because {why}"

    def _nearest_product(self, stage: Stage, later: bool) -> Stage | None:
        """It follows only tensors of the stage's own size."""
        size, found = stage.targets[0].size, [stage]
        for _ in range(_MOST_BETWEEN + 1):
            if later:
                found = [y for x in found for y in self.program.readers.get(x.targets[0], ())]
            else:
                sources = (y for x in found for y in x.sources if y.size == size)
                found = [y for x in sources for y in self._writers(x)]
            if product := next((x for x in found if x.form), None):
                return product
            found = [x for x in found if x.targets[0].size == size]
        return None

    def _untiled_product(self, stage: Stage) -> str | None:
        """For a large product in the kernel that runs any formula, why no tiled kernel took it."""
        products = [x for x in walk(*stage.bodies) if isinstance(x, Product)]
        depth = sum(algebra.high(x.extent) for x in products)
        if 2 * depth * stage.targets[0].capacity < _SMALL_PRODUCT:
            return None
        if not stage.form:
            why = "its formula is not a single matrix product"
        elif (n := algebra.high(volume(stage.form.n))) < 4:
            why = f"it has only {n} output channel{'s' * (n > 1)} in each group"
        elif algebra.high(volume(stage.form.m)) <= 2:
            return None  # A few rows have no loads to share.
        else:
            why = "no tiled kernel was estimated to be faster for its shape and type"
        return f"its product runs in the generic kernel, which shares no loads, because {why}"

    def _only_moves(self, stage: Stage) -> bool:
        values = [*walk(*stage.bodies)]
        computes = any(isinstance(x, Apply) and x.operator not in _MOVES for x in values)
        inner = [x for x in loads(*stage.bodies) if x.tensor in self.program.writers]
        is_copy = bool(inner) and not any(isinstance(x, Reduce) for x in values)
        return is_copy and not computes and not any(x.children for x in values if type(x) is Load)


def gpu_in_words(target: Target) -> str:
    device = target.device
    unnamed = (
        f"a GPU with {device.processors} multiprocessors and {device.gigabytes_per_second:g} GB/s"
    )
    return next((name for name, known in DEVICES.items() if known == device), unnamed)


def _is_softmax(stage: Stage) -> bool:
    sums = (x for x in walk(*stage.bodies) if isinstance(x, Reduce) and x.operator == "add")
    return any(isinstance(x.body, Apply) and x.body.operator == "exp" for x in sums)
