"""Decides which layers of a float model run in int8."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from onnx import ModelProto, NodeProto

from nncc.base import protos
from nncc.base.options import Options, Raised
from nncc.check.accuracy.evaluations import Simulation
from nncc.check.rounding import FORMATS, Roundings
from nncc.compiler.onnx.loader import to_model
from nncc.compiler.pipeline import compile_model, survey
from nncc.errors import NnccError
from nncc.plan import Plan
from nncc.precision.data import Data
from nncc.precision.int8.calibration import Calibration, Raises
from nncc.precision.int8.layers import weighted_products
from nncc.precision.ranking import fewest

_QUANTISERS = ("Quantize", "DynamicQuantize", "QLinear", "QGemm", "QAttention")
_ON_BYTES, _PACKED = ("ConvInteger", "MatMulInteger"), ("Dequantize", "MatMulNBits", "MatMulBnb4")


def is_quantised(model: ModelProto) -> bool:
    return _has(model, (*_QUANTISERS, *_ON_BYTES, *_PACKED))


def quantises_activations(model: ModelProto) -> bool:
    return _has(model, (*_QUANTISERS, *_ON_BYTES))


def _has(model: ModelProto, prefixes: tuple[str, ...]) -> bool:
    return any(x.op_type.startswith(prefixes) for body in protos.bodies(model) for x in body.node)


def needs_calibration(model: ModelProto, options: Options) -> bool:
    if options.precision != "int8" or is_quantised(model):
        return False
    if options.calibrate is None:
        hint = "add --calibrate with typical inputs: a folder of images, or an .npz or .npy file"
        raise NnccError("--precision int8 needs data to quantise a float model", hint=hint)
    return True


def surveyed(model: ModelProto, options: Options) -> tuple[Plan, set[str]]:
    """What is raised to fp32 later has no say here, so new weights get the same layers."""
    return survey(to_model(model, options), replace(options, raised=()))


def quantise(
    data: Sequence[Data], options: Options, reducible: Collection[str], aim: float | None
) -> tuple[ModelProto, Options]:
    """The first data calibrates. With no `aim`, the layers are those that `options` records."""
    given = data[0].baseline.reference
    halves = _named(given.model, "--keep-fp16", options.keep_fp16)
    kept = halves | _named(given.model, "--keep-fp32", options.keep_fp32)
    products = {protos.describe(node): node for node in weighted_products(given)}
    asked = {name for name, node in products.items() if halves.intersection(_names(node))}
    calibration = Calibration(data[0], set(reducible) - asked, kept)

    def error_with(chosen: Sequence[Raises]) -> float:
        assert aim
        reference, worst = calibration.reference(raised := _merged(chosen)), 0.0
        # With no plan yet, the other products are taken to round their operands and results.
        rest = frozenset(reducible) - (
            {protos.describe(x.node) for x in calibration.layers} - {*raised}
        )
        roundings = Roundings({}, dict.fromkeys(rest, FORMATS["float16"]), rest, rest)
        for each in sorted(data, key=lambda x: x.samples):
            simulation = Simulation(reference, roundings, each.baseline.states)
            task = f"trying {len(raised)} of {len(calibration.layers)} layers in fp16"
            worst = max(worst, each.trial(simulation, task, aim))
            if worst > aim:
                break
        return worst

    if aim is None:
        found = {x.name: x.to for x in options.raised if x.to != "fp32"}
    else:
        found = {}
        if calibration.layers and (error := error_with([])) > aim:
            halved = compile_model(to_model(given.model, options), options).plan
            found = _merged(fewest([*calibration.candidates(halved)], error_with, aim, error))
        shallow = products.keys() - {protos.describe(x.node) for x in calibration.layers}
        reasons = dict.fromkeys(shallow, "int8 gains nothing for so few weights a filter")
        reasons |= dict.fromkeys(asked, "of --keep-fp16")
        reasons |= dict.fromkeys(found, "int8 would take the outputs beyond --max-error")
        named = (x for x in products if x in reasons and x in reducible)
        raised = tuple(Raised(x, found.get(x, "fp16"), reasons[x]) for x in named)
        options = replace(options, raised=raised)
    return calibration.draft(found).complete(), options


def _merged(steps: Sequence[Raises]) -> dict[str, str]:
    return {name: precision for step in steps for name, precision in step.items()}


def _named(model: ModelProto, flag: str, patterns: Sequence[str]) -> set[str]:
    nodes = (node for body in protos.bodies(model) for node in body.node)
    known = {name for node in nodes for name in _names(node)}
    return {x for glob in patterns for x in protos.matching(flag, "node or tensor", glob, known)}


def _names(node: NodeProto) -> Iterator[str]:
    return filter(None, (node.name, *node.input, *node.output))
