"""Offers a 1x1 or dense layer in the launch of the layer that computes its input."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from nncc.compiler.ir.algebra import high
from nncc.compiler.ir.program.choices import Choice, TuningKey
from nncc.compiler.ir.program.launch import Launch
from nncc.compiler.ir.program.stage import Stage
from nncc.compiler.kernels.chain.forgone import forgone_time, saves_a_read
from nncc.compiler.kernels.chain.functor import chained
from nncc.compiler.kernels.chain.hosts import Host, HostTile, hosts_of
from nncc.compiler.kernels.chain.pattern import Chain, chains_ending_with
from nncc.compiler.kernels.chain.tiles import ChainTile, Layer, Problem, chain_tile, usage
from nncc.compiler.kernels.common.candidate import Candidate, Context, Offers
from nncc.compiler.kernels.common.cost import Resources, Time
from nncc.compiler.kernels.common.product import Gemm
from nncc.compiler.kernels.common.tile import round_up
from nncc.compiler.kernels.common.tuning import method_choice, tuning_key


def candidates(stage: Stage, context: Context) -> Offers:
    target, known = context.target, {}
    for chain in chains_ending_with(stage, context):
        if not saves_a_read(chain, context):
            continue
        problem = _problem(chain)
        if chain.own.stage not in known:
            known[chain.own.stage] = [*hosts_of(chain.own, context)]
        for host in known[chain.own.stage]:
            stages = (*host.stages, *(x.stage for x in chain.parts[1:]), stage)
            stages = tuple(sorted(stages, key=context.program.stages.index))
            key, name = _key(chain, host), f"{host.kind}_chain"
            method, apart = method_choice(key, name), method_choice(key, "apart")
            key = TuningKey(**vars(key), kernel=host.kind)
            forgone = forgone_time(chain, stages, context)
            for first in host.tiles:
                # A pool still reads its own shared memory while it writes its results.
                offset, held = first.usage.shared_bytes * bool(host.pool), first.tile.registers
                tile = chain_tile(problem, first.rows, first.tile.threads, offset, held)
                if tile.shared_bytes > target.shared_bytes:
                    continue
                used = usage(first.usage, tile, held, target)
                build = partial(_launches, chain, stages, host, first, tile, used)
                choices, block = (method, Choice(key, first.tile.configuration)), (used.threads, 1)
                cost = Time(used.time(target) + forgone)
                cost.usage = used
                yield Candidate(name, stages, cost, build, choices, block=block, apart=apart)


def _key(chain: Chain, host: Host) -> TuningKey:
    """Its fields are its own, so that no entry for one of its layers alone holds for it."""
    first, last, beside = host.gemm.key, chain.next.key, chain.beside and chain.beside[1].key
    return tuning_key(
        rows=last.m_axes,
        first=(first.m, first.n, *first.k_axes),
        beside=(beside.n, *beside.k_axes) if beside else (),
        next=(last.n, *last.k_axes),
        pool=host.pool,
        stages=len(host.stages),
        stores_first=not chain.own.is_private,
        mmas=(first.mma, last.mma),
    )


def _problem(chain: Chain) -> Problem:
    def layer(gemm: Gemm, first: int = 0) -> Layer:
        k = round_up(gemm.key.k_vectors, 2) * gemm.mma.vector
        return Layer(gemm.mma, k, gemm.key.n, gemm.storing(), first)

    gemm, own, beside = chain.next, chain.own, None
    last, layouts, vector = layer(gemm), gemm.context.layouts, gemm.mma.vector
    before, after = chain.rest[0].stop // vector, last.vectors - chain.rest[1].start // vector
    copies = []
    for channels, vectors in zip(chain.rest, (before, after), strict=True):
        if channels:
            a, axis = chain.reading(channels)
            copies.append((gemm.copying(a, (axis,), gemm.form.m), vectors))
    if chain.beside:
        part, other = chain.beside
        beside, stored = layer(other, part.first), layouts.bytes(other.target)
        moved = beside.epilogue.dram_bytes - stored
        epilogue = replace(
            beside.epilogue, dram_bytes=moved, l2_bytes=moved / high(other.target.size)
        )
        beside = replace(beside, epilogue=replace(epilogue, lines=gemm.mma.a.itemsize / 64))
        copies.append((other.copying(other.form.a, other.form.k, other.form.m), beside.vectors))
    unstored = layouts.bytes(own.load.tensor) * own.is_private
    return Problem(last, beside, own.first, own.count, unstored, before, after, tuple(copies))


def _launches(
    chain: Chain,
    stages: Sequence[Stage],
    host: Host,
    first: HostTile,
    tile: ChainTile,
    used: Resources,
) -> list[Launch]:
    [launch], target = first.build(), chain.next.context.target
    functor = replace(chained(launch.functors[0], host.finish, chain, tile), usage=used)
    layers = [chain.next, *(chain.beside[1:] if chain.beside else ())]
    fused = replace(
        launch,
        functors=(functor,),
        targets=launch.targets * (not chain.own.is_private) + chain.next.stage.targets,
        nodes=tuple(dict.fromkeys(node for stage in stages for node in stage.nodes)),
        operations=launch.operations + sum(x.operations for x in layers),
        shared_bytes=used.shared_bytes,
        resident_blocks=used.resident_blocks(target),
        tile=f"{launch.tile}{tile}",
    )
    return [fused]
