"""What the user asks of a build, parsed and checked."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Precision = Literal["fp32", "tf32", "fp16"]
Winograd = Literal["auto", "off", "f2", "f4"]


@dataclass(frozen=True)
class Range:
    """The multiples of `step` in low..high. A fixed size has low == high."""

    low: int
    high: int
    step: int = 1


@dataclass(frozen=True)
class Options:
    name: str = "model"  # a C identifier
    precision: Precision = "fp32"  # fp32 keeps the model's own types
    archs: tuple[str, ...] = ()
    winograd: Winograd = "auto"
    dims: Mapping[str, Range] = field(default_factory=dict)
    shapes: Mapping[str, tuple[Range, ...]] = field(default_factory=dict)

    @property
    def capability(self) -> int:
        """The weakest target, for which the plan is made."""
        return min((int(arch.removeprefix("sm_")) for arch in self.archs), default=80)
