"""What a plan may assume of the GPUs that it is built for."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import product
from math import ceil

from nncc.base.devices import ARCHITECTURES, DEVICES, Architecture, Device, architecture
from nncc.base.options import Options, Winograd
from nncc.errors import NnccError
from nncc.plan import Plan


@dataclass(frozen=True)
class Target:
    capability: int
    device: Device  # steers only speed: the code runs on any
    shared_bytes: int  # the most for one block
    largest_cluster: int
    strong_tf32: bool
    winograd: Winograd = "auto"

    @property
    def architecture(self) -> Architecture:
        return architecture(self.capability)

    @property
    def processors(self) -> int:
        return self.device.processors

    @property
    def tensor_cores(self) -> bool:
        return self.architecture.tensor_cores

    def resident_blocks(self, threads: int, shared_bytes: int, registers: float = 64) -> int:
        """The blocks that a multiprocessor holds at once. Each takes 1 KB more shared memory."""
        fitting = self.architecture.processor_shared_kb * 1024 // (shared_bytes + 1024)
        return max(1, min(16, 1536 // threads, fitting, threads_with(registers) // threads))


def threads_with(registers: float) -> int:
    """The most on a multiprocessor. Each of four schedulers gives its warps registers in eights."""
    return 4 * 32 * (512 // (8 * ceil(min(registers, 255) / 8)))


def target_for(options: Options) -> Target:
    """The least that every named architecture offers, or else every one with tensor cores."""
    named = [architecture(int(arch.removeprefix("sm_"))) for arch in options.archs]
    archs = named or [arch for arch in ARCHITECTURES.values() if arch.tensor_cores]
    # More than 48 KB buys more pipeline stages, whose copies are asynchronous only from sm_80 on.
    shared_kb = min(arch.block_shared_kb if arch.tensor_cores else 48 for arch in archs)
    return Target(
        capability=options.capability,
        device=DEVICES.get(options.device or "", architecture(options.capability).device),
        shared_bytes=shared_kb * 1024,
        largest_cluster=min(arch.largest_cluster for arch in archs),
        strong_tf32=all(arch.strong_tf32 for arch in archs),
        winograd=options.winograd,
    )


def require_fit(plan: Plan, options: Options) -> None:
    """Refuses what no choice of kernels can mend: a plugin's demands, and the model's size."""
    for arch, launch in product(options.archs, plan.all_launches):
        most = architecture(int(arch.removeprefix("sm_"))).block_shared_kb * 1024
        if launch.shared_bytes > most:
            raise NnccError(
                f"a block needs {launch.shared_bytes:,} bytes of shared memory, "
                f"and {arch} allows {most:,}",
                node=launch.nodes[0],
            )
    needed = plan.weights_bytes + plan.workspace_bytes + plan.persistent_bytes
    if options.device and needed > (memory := DEVICES[options.device].memory_gb) << 30:
        raise NnccError(
            f"the project needs {needed / 2**30:.1f} GB, and --device {options.device} has "
            f"at most {memory}",
            hint=f"{plan.weights_bytes / 2**30:.1f} GB are weights, which a lower --precision "
            "shrinks; the rest grows with the upper bounds of --dim",
        )
