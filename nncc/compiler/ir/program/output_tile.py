"""How the blocks of a kernel divide its result, for those that can reduce it over its rows."""

from __future__ import annotations

from dataclasses import dataclass

from nncc.compiler.ir.products import Axes
from nncc.compiler.ir.scalar import Value


@dataclass(frozen=True)
class OutputTile:
    """A block has some rows and columns of one image."""

    place: Value  # the element that it writes, over the axes below
    images: Axes
    rows: Axes  # a window's y and x, or all of a GEMM's M
    columns: Axes
    sides: tuple[int, ...]  # a tile's height and width, or a GEMM's rows alone
    n: int  # a tile's columns
    span: int  # the rows that a warp reduces at once
    shuffles: bool = True  # else one thread reduces a span
    finish: str = "finish"  # the function that stores the result
    reuses_memory: bool = False  # the warps meet in the shared memory that held the operands
