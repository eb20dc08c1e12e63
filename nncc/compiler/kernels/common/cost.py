"""The cost model: from what a launch asks of the GPU to microseconds, in which families compete."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil, hypot
from typing import NamedTuple

from nncc.compiler.kernels.common.target import Target, threads_with

# In microseconds, the least that a launch adds to a run: when empty, and with a load and a store.
EMPTY_LAUNCH_TIME, LAUNCH_TIME = 0.75, 2.0

# Of one multiprocessor, in cycles. benchmarks/fit_tiles.py holds them against measured times.
INSTRUCTION_RATE = 2  # of warps. It issues four, but an instruction on integers takes two slots.
L2_RATE = 32  # bytes
TENSOR_RATE = 1220  # the most multiply-adds in fp16 that mma.sync reaches, whatever the data sheet
LOAD_LATENCY, STALL = 550, 4  # of global memory, and between two instructions of one warp
CLUSTER_SYNC = 900  # a cluster's barrier and a load behind it: 0.45 us, as measured on an H200
PEER_RATE = 6  # bytes from the shared memory of the other blocks in a cluster

LEAST_REGISTER_BOUND = 128  # estimates are too rough to hold a thread to fewer
SECTOR, LINE = 32, 128  # bytes: the units of the L2 cache, and of the L1 cache
L1_BYTES = 28 << 10  # of that cache, what is left when shared memory takes all that it can

RESOURCES = "instructions", "L2 cache", "shared memory or L1", "tensor cores", "latency", "DRAM"


class Counts(NamedTuple):
    """What one block does, in all or in one part of its kernel."""

    instructions: float = 0  # of all its warps
    l2_bytes: float = 0  # to and from the L2 cache
    wavefronts: float = 0  # through shared memory or the L1 cache, of up to 128 bytes each
    dependent_loads: float = 0  # those for which a warp waits, one after another
    registers: float = 0  # of a thread
    mmas: float = 0  # of the instructions, those on tensor cores
    fmas: float = 0  # and the multiply-adds on floats, which take one slot
    exchanged_bytes: float = 0  # of split-K slices, through shared memory


def total(*parts: Counts) -> Counts:
    return Counts._make(map(sum, zip(*parts, strict=True)))


class Time(float):
    """The microseconds of one launch. It keeps their source, for an estimate of a shared launch."""

    __slots__ = ("usage",)
    usage: Resources


@dataclass(frozen=True)
class Resources:
    """What a launch asks of the GPU."""

    blocks: int
    threads: int
    dram_bytes: float  # each input, weight and output once
    counts: Counts
    shared_bytes: int = 0
    cluster: int = 1
    longest_block: float = 0  # in cycles, if its blocks differ

    @property
    def block_cycles(self) -> float:
        """How long a block takes if nothing else runs."""
        counts = self.counts
        stalls = STALL * (counts.instructions - counts.fmas / 2) * 32 / self.threads
        return self.longest_block or counts.dependent_loads * LOAD_LATENCY + stalls

    def resident_blocks(self, target: Target) -> int:
        """The fewest that give the estimated waves, or else the most that need no spills.

        Without such a bound ptxas takes all the registers that it can use, and adds a wave.
        """
        wanted = ceil(self.blocks / target.processors / max(self.waves(target), 1))
        threads = threads_with(max(self.counts.registers, LEAST_REGISTER_BOUND))
        return max(min(wanted, threads // self.threads), 1)

    def waves(self, target: Target) -> int:
        held = target.resident_blocks(self.threads, self.shared_bytes, self.counts.registers or 64)
        return ceil(self.blocks / (held * target.processors))

    def rereading(self, weight_bytes: float, readers: int, target: Target) -> Resources:
        """Weights that do not stay in the L2 cache come again for each wave of their readers."""
        if stays_in_cache(weight_bytes, target):
            return self
        again = max(min(self.waves(target), readers) - 1, 0)
        return replace(self, dram_bytes=self.dram_bytes + again * weight_bytes)

    def cycles(self, target: Target) -> tuple[float, ...]:
        """How long each of the RESOURCES would take by itself."""
        counts, device = self.counts, target.device
        each, slots = ceil(self.blocks / device.processors), counts.instructions - counts.fmas / 2
        return (
            each * slots / INSTRUCTION_RATE,
            each * counts.l2_bytes / L2_RATE,
            each * counts.wavefronts,
            each * counts.mmas * 2048 / min(target.architecture.rates.fp16 or 1, TENSOR_RATE),
            self.waves(target) * self.block_cycles,
            self.dram_bytes / device.gigabytes_per_second * device.megahertz / 1e3,
        )

    def time(self, target: Target) -> Time:
        """The GPU's units work at once, but not in perfect step, so the busiest counts most."""
        device, cycles = target.device, hypot(*self.cycles(target))
        if self.cluster > 1:  # nothing overlaps with its two barriers and the exchange between them
            exchanged = ceil(self.blocks / device.processors) * self.counts.exchanged_bytes
            cycles += self.waves(target) * 2 * CLUSTER_SYNC + exchanged / PEER_RATE
        time = Time(LAUNCH_TIME + cycles / device.megahertz)
        time.usage = self
        return time


def together(usages: Sequence[Resources], target: Target, saved_bytes: float = 0) -> Resources:
    """One launch with the blocks of several, which have as many threads as each other.

    Every block takes the most registers and shared memory that any needs, and every wave may
    have to wait for the longest block.
    """
    first, blocks = usages[0], sum(x.blocks for x in usages)
    if len(usages) == 1 or not blocks:
        return first
    each = ceil(blocks / target.processors)
    shares = [(x.blocks / blocks, ceil(x.blocks / target.processors) / each) for x in usages]

    def of_busiest(counts: Sequence[float]) -> float:
        """That multiprocessor has its part of all the blocks, or more if they are uneven."""
        mean = sum(n * share for n, (share, _) in zip(counts, shares, strict=True))
        return max(mean, *(n * most for n, (_, most) in zip(counts, shares, strict=True)))

    counts = Counts._make(map(of_busiest, zip(*(x.counts for x in usages), strict=True)))
    moved = [x.dram_bytes for x in usages]
    return replace(
        first,
        blocks=blocks,
        dram_bytes=max(sum(moved) - saved_bytes, *moved),
        counts=counts._replace(registers=max(x.counts.registers or 64 for x in usages)),
        shared_bytes=max(x.shared_bytes for x in usages),
        longest_block=max(x.block_cycles for x in usages),
    )


def stays_in_cache(size: float, target: Target) -> bool:
    """Whether so many bytes outlast what streams through the L2 cache beside them."""
    return size <= target.device.l2_kb * 1024 / 2
