"""Chooses a kernel for each stage."""

from __future__ import annotations

from dataclasses import replace

from nncc.compiler.calls import Kernel
from nncc.compiler.fuse import Fused, Stage
from nncc.compiler.kernels.contraction import is_tiled, take_apart
from nncc.compiler.kernels.rows import rows
from nncc.compiler.kernels.sequences import recurrence, whole_model
from nncc.compiler.kernels.winograd import convolution
from nncc.compiler.layout import form_of
from nncc.compiler.steps import Job, Work


def select(fused: Fused, job: Job, counted: bool) -> list[Work]:
    """`counted` says that the data decides some size, which a single launch could not wait for."""
    whole = None if counted else whole_model(fused, job)
    if whole:
        return [
            _explained(replace(whole, reason="direct: the model is small enough for one launch"))
        ]
    return [_explained(work) for stage in fused.stages for work in _launches(stage, job)]


def _launches(stage: Stage, job: Job) -> list[Work]:
    if isinstance(call := stage.call, Kernel):
        shape = call.blocks, call.threads, 0, call.shared_bytes
        return [Work("custom", (), stage.targets, stage.nodes, *shape, call=call)]
    if call:
        return [recurrence(stage, job)]
    if stage.targets[0].size == 0:
        return []
    form = form_of(stage)
    if form and is_tiled(parts := take_apart(stage, form, job)):
        return convolution(parts, job)
    return [
        replace(rows(stage, job), reason="direct: too few filters in a group, or outputs, to tile")
    ]


def _explained(work: Work) -> Work:
    """Only a convolution needs a word on Winograd."""
    convolves = any("Conv" in node.operator for node in work.nodes)
    return work if convolves or work.kind.startswith("winograd") else replace(work, reason="")
