"""Epilogue fusion: a small elementwise stage becomes a second store of the launch before it.

The pass `fuse` leaves such a stage apart only if its input must be stored too. An example is the
batch norm after a convolution in training, whose gradient needs the convolution's result.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from nncc.compiler.ir.program import Program
from nncc.compiler.ir.program.launch import Function, Launch
from nncc.compiler.ir.program.stage import Stage
from nncc.compiler.ir.rewrite import expand, substitute
from nncc.compiler.ir.scalar import reduces, walk
from nncc.compiler.ir.tensor import Load, Tensor, loads
from nncc.compiler.kernels.common.functors import given
from nncc.compiler.kernels.common.pack import pack

MOST_VALUES = 24  # in the stage's formula, since the accumulators already fill most registers


def fuse_epilogues(program: Program) -> Program:
    """A launch is dropped if each of its stages can move into an earlier launch."""
    kept: list[Launch] = []
    places: dict[Stage, int] = {}  # the launch that completes each stage
    for launch in program.launches:
        stages = [*dict.fromkeys(x for t in launch.targets for x in program.writers.get(t, ()))]
        movable = launch.is_generic and not launch.scratch
        hosts = _hosts(stages, kept, places, program) if movable else {}
        for place, host in hosts.items():
            operations = host.operations + launch.operations // len(hosts)
            kept[place] = replace(host, operations=operations)
        if not hosts:
            kept.append(launch)
        places |= dict.fromkeys(stages, max(hosts, default=len(kept) - 1))
    return replace(program, launches=tuple(kept))


def _hosts(
    stages: Sequence[Stage],
    launches: Sequence[Launch],
    places: Mapping[Stage, int],
    program: Program,
) -> dict[int, Launch]:
    """The launches that take the stages, by their places, or nothing if any stage must stay.

    A stage moves into the last launch that it depends on, of which it may read only one result.
    """
    hosts: dict[int, Launch] = {}
    for stage in stages:
        if not (awaited := program.awaited(stage)) or not awaited <= places.keys():
            return {}
        last = max(places[x] for x in awaited)
        latest = {x for x in awaited if places[x] == last}
        read = [x for x in stage.sources if latest.intersection(program.writers.get(x, ()))]
        if len(read) != 1 or not _is_elementwise(stage, read[0], program):
            return {}
        if not (host := _with_stage(hosts.get(last, launches[last]), stage, read[0], program)):
            return {}
        hosts[last] = host
    return hosts


def _is_elementwise(stage: Stage, source: Tensor, program: Program) -> bool:
    """Whether it is short, and each element needs only the source's element at the same place."""
    if stage.call or len(stage.targets) > 1 or program.updated(stage) or program.counts_of(stage):
        return False
    [target], [body], layouts = stage.targets, stage.bodies, program.layouts
    return (
        (target.shape, layouts[target].order) == (source.shape, layouts[source].order)
        and all(x.index == target.index for x in loads(body) if x.tensor is source)
        and not reduces(body)
        and len([*walk(pack(body, target.axes))]) <= MOST_VALUES
    )


def _with_stage(host: Launch, stage: Stage, source: Tensor, program: Program) -> Launch | None:
    """The launch with the stage added to each function that stores `source`, if that can be."""
    if host.when != program.guards.get(stage, ()) or not host.calls_templates:
        return None
    functors = []
    for functor in host.functors:
        extended = {
            name: _with_epilogue(function, stage)
            for name, function in functor.functions.items()
            if isinstance(function.target, Load) and function.target.tensor is source
        }
        if extended and functor.generic:  # its threads were arranged for its own formula alone
            return None
        functions = {**functor.functions, **extended}
        functors.append(replace(functor, functions=functions) if extended else functor)
    if all(new is old for new, old in zip(functors, host.functors, strict=True)):
        return None
    targets, nodes = host.targets + stage.targets, tuple(dict.fromkeys(host.nodes + stage.nodes))
    return replace(host, functors=tuple(functors), targets=targets, nodes=nodes)


def _with_epilogue(function: Function, stage: Stage) -> Function:
    place = function.target
    assert isinstance(place, Load)
    [target], [body], element = stage.targets, stage.bodies, function.element
    read = (x for x in loads(body) if x.tensor is place.tensor)
    body = expand(body, {x: given("stored", x.dtype, element, convert=True) for x in read})
    value = substitute(pack(body, target.axes), dict(zip(target.axes, place.index, strict=True)))
    epilogue = Function(value, element, target=target.at(*place.index), guard=function.guard)
    stores_first = sorted((*function.epilogues, epilogue), key=lambda x: x.target is None)
    return replace(function, epilogues=(*stores_first,))
