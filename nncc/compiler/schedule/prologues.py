"""Prologue fusion: a normalisation or an activation moves into the GEMVs or GEMMs that read it.

Every block computes its own rows again. A GEMV does that while its weights are being loaded, and a
GEMM only if it costs less than the launch did. A GEMM can also store the rows for later readers.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from nncc.compiler.ir.algebra import high
from nncc.compiler.ir.persistent import Persistent, memory_of
from nncc.compiler.ir.program import Program
from nncc.compiler.ir.program.launch import Launch
from nncc.compiler.ir.program.stage import Stage
from nncc.compiler.ir.scalar import Product, Reduce, walk
from nncc.compiler.kernels.common.cost import Resources
from nncc.compiler.kernels.common.target import Target
from nncc.compiler.schedule.operands import reads, with_prologue

MOST_BLOCKS = 256  # for each multiprocessor, that may repeat the work
MOST_VALUES = 40  # in the stage's formula


def fuse_prologues(program: Program, target: Target) -> Program:
    kept = dict(enumerate(program.launches))
    for number, launch in enumerate(program.launches):
        if not (stage := _movable_stage(launch, program)):
            continue
        readers = {n: x for n, x in kept.items() if n > number and _is_reader(x, stage)}
        first = dict([*readers.items()][:1])
        ways = [_hosts(readers, stage, program, target, keeps=False)]
        if len(readers) > 1 and all(x.when == launch.when for x in first.values()):
            ways.append(_hosts(first, stage, program, target, keeps=True))
        added = [
            (sum(x.time(target) - kept[n].time(target) for n, x in hosts.items()), hosts)
            for hosts in ways
            if 0 < sum(high(x.blocks) for x in hosts.values()) <= MOST_BLOCKS * target.processors
        ]
        cost, hosts = min(added, key=lambda way: way[0], default=(0, {}))
        if hosts and cost <= launch.time(target):
            kept.update(hosts)
            del kept[number]
    return replace(program, launches=tuple(kept.values()))


def could_be_prologue(stage: Stage, program: Program) -> bool:
    """Whether it is a short elementwise stage or normalisation, whose result only products read."""
    tensor = stage.targets[0]
    must_be_stored = tensor in program.dense or tensor in program.placed
    if stage.call or must_be_stored or program.counts_of(stage):
        return False
    values, axes = [*walk(*stage.bodies)], stage.bodies[0].symbols.intersection(tensor.axes)
    is_short = len(values) <= MOST_VALUES and not any(isinstance(x, Product) for x in values)
    reads_state = any(isinstance(memory_of(x), Persistent) for x in stage.sources)
    pools = any(isinstance(x, Reduce) and axes <= x.symbols for x in values)
    feeds_products = all(x.form for x in program.readers.get(tensor, ()))
    return is_short and feeds_products and not (reads_state or pools)


def _movable_stage(launch: Launch, program: Program) -> Stage | None:
    if not launch.is_generic or len(launch.targets) > 1:
        return None
    stages = program.writers.get(launch.targets[0], ())
    return next((x for x in stages if could_be_prologue(x, program)), None)


def _is_reader(launch: Launch, stage: Stage) -> bool:
    return any(reads(x.functions.values(), stage.targets[0]) for x in launch.functors)


def _hosts(
    readers: Mapping[int, Launch], stage: Stage, program: Program, target: Target, keeps: bool
) -> dict[int, Launch]:
    """The readers with the stage in them, or nothing if one of them cannot take it."""
    hosts = {}
    for number, host in readers.items():
        functors = [*host.functors]
        using = [n for n, x in enumerate(functors) if reads(x.functions.values(), stage.targets[0])]
        for n in using:
            functor = with_prologue(functors[n], stage, program.layouts, keeps and n == using[0])
            if functor is None:
                return {}
            functors[n] = functor
        nodes = tuple(dict.fromkeys(stage.nodes + host.nodes))
        targets = stage.targets * keeps + host.targets
        used = (x.usage for x in functors if isinstance(x.usage, Resources))
        registers = max((x.counts.registers for x in used), default=0) or 64
        held = target.resident_blocks(host.threads, host.shared_bytes, registers)
        host = replace(host, nodes=nodes, targets=targets, functors=tuple(functors))
        hosts[number] = replace(host, resident_blocks=min(held, host.resident_blocks))
    return hosts
